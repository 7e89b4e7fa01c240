"""Noticing that the database has gone back in time, and holding back its data until it has caught up.

A restored database has forgotten revocations, erasures and uses of invitations. Rules:
- The database stores its place and a count of its progress. It was restored if it is found elsewhere, if its count is
  below one that this process or its folder has seen, or if a device brings what only the fleet key can have signed.
- A restore voids every invitation, and starts a hold: work is taken in, and none is handed out.
- The hold ends when the operator confirms, or when over half of the members that the database knew have reported: they
  have sent all that they hold. Revoked keys do not count.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from ..proto.errors import LimitExceeded, StorageError
from ..proto.names import FLEET_FLOW
from ..proto.nodes import time_of
from ..sync.environment import Environment
from ..sync.history.host import Host
from ..sync.storage.store import Store
from .restore_signs import note_progress, read_progress

REPORTS_TABLE = "CREATE TABLE restore_reports (key BLOB PRIMARY KEY, reported INTEGER NOT NULL) WITHOUT ROWID"
RETURN_S = 30 * 86400
"""For so long after a restore, a device that the database has forgotten is no sign of another."""
MAX_UNSEEN_NAMES = 1000
BACKUP, LOST = b"backup", b"lost"
"""Places that no database is ever in."""
_CAUSES = {BACKUP: "it is a backup", LOST: "its database was lost"}
HELD_UNTIL = (
    "it takes work in and hands none out until its operator runs `flowstate cloud confirm`, "
    "or most of its members have synced"
)
_SETTING, _LOCK = "restores", "\0restores"
_PROGRESS_PER_RESTORE = 1 << 32
"""A restore skips past the counts that other aggregators' folders may hold."""


@dataclass(frozen=True)
class Restore:
    """A restore for which the aggregator holds back its data."""

    noticed: datetime
    cause: str
    members: int
    """Those that the restored database knew, less the revoked."""
    reported: int

    def __str__(self) -> str:
        so_far = f"{self.reported} of {self.members} have" if self.members else "it knows of none"
        return f"the aggregator was restored ({self.cause}): {HELD_UNTIL}; {so_far}"


class RestoreState(NamedTuple):
    """What the database stores about itself."""

    place: bytes
    progress: int = 0
    hold: bytes = b""
    """The id of the restore, until the hold ends."""
    noticed_s: int = 0
    """Of the latest restore; 0 if there was none."""
    cause: str = ""
    revoked_names: tuple[str, ...] = ()
    """Of devices that the operator revoked while the database did not know their keys."""

    @property
    def restores(self) -> int:
        return self.progress // _PROGRESS_PER_RESTORE


def read_restore_state(store: Store) -> RestoreState | None:
    """None in a new database, and in one that the first release wrote."""
    stored = store.setting(_SETTING)
    return stored and RestoreState(*stored)._replace(revoked_names=tuple(stored[-1]))


def set_place(store: Store, place: bytes) -> None:
    """Say where a copy belongs. Anywhere else it counts as restored."""
    store.set_setting(_SETTING, list((read_restore_state(store) or RestoreState(place))._replace(place=place)))


class Restores:
    """Callers hold the database's lock, outside any transaction."""

    def __init__(self, host: Host, folder: Path, place: Callable[[], bytes], environment: Environment) -> None:
        self._host, self._database, self._folder, self._environment = host, host.database, folder, environment
        self._find_place = place
        self._place: bytes | None = None
        self._seen = read_progress(folder)  # before the database is read, which is then never behind by a race
        self._uncounted = False

    def state(self) -> RestoreState:
        """Call it before whatever a restore bears on: this is where one is acted on."""
        state = read_restore_state(self._host.store)
        if state is None or self._sign(state):
            with self._database.write(flows=[FLEET_FLOW, _LOCK]):
                state = read_restore_state(self._host.store) or self._first_state()
                if cause := self._sign(state):
                    state = self._begin(state, cause)
                self._save(state)
        self._saw(state.progress)
        return state

    def suspect(self, cause: str) -> RestoreState:
        """A device has brought something that this database must once have held."""
        state = self.state()
        if self._is_explained(state):
            return state
        with self._changing(FLEET_FLOW) as state:
            if not self._is_explained(state):
                self._save(self._begin(state, cause))
        return self.state()

    def status(self) -> Restore | None:
        """None unless data is held back. It writes nothing, so looking at a backup leaves it as it is."""
        state = read_restore_state(self._host.store) or self._first_state()
        self._host.refresh()
        revoked = self._host.trust.revoked
        if cause := self._sign(state):
            members = {key for (key,) in self._database.rows("SELECT key FROM certificates")} - revoked
            return Restore(time_of(int(self._environment.clock()) * 1000), cause, len(members), 0)
        if not state.hold:
            return None
        listed, reported = self._database.rows("SELECT count(*), count(nullif(reported, 0)) FROM restore_reports")[0]
        for key in revoked:
            for (did,) in self._database.rows("SELECT reported FROM restore_reports WHERE key = ?", key):
                listed, reported = listed - 1, reported - did
        return Restore(time_of(state.noticed_s * 1000), state.cause, listed, reported)

    def recount(self) -> RestoreState:
        """End the hold if a report or a revocation has made those who have reported the majority."""
        hold, status = self.state().hold, self.status()
        if status is not None and 2 * status.reported > status.members:
            with self._changing() as state:
                if state.hold == hold:
                    self._end(state)
        return self.state()

    def report(self, key: bytes, hold: bytes) -> None:
        """A member has sent all that it holds, in a round that began during `hold`."""
        with self._changing() as state:
            if hold == state.hold:
                self._database.run("UPDATE restore_reports SET reported = 1 WHERE key = ?", key)

    def confirm(self) -> None:
        with self._changing() as state:
            self._end(state)

    def revoke_name(self, name: str) -> None:
        with self._changing() as state:
            names = tuple(sorted({*state.revoked_names, name}))
            if len(names) > MAX_UNSEEN_NAMES:
                raise LimitExceeded(f"at most {MAX_UNSEEN_NAMES} devices can be revoked by name unseen: give its key")
            self._save(state._replace(revoked_names=names))

    def committed(self) -> None:
        """Something was stored that a restore would lose. `count` follows soon."""
        self._uncounted = True

    def count(self) -> None:
        """Raise the progress if anything was committed, so that the copies from before are behind."""
        if self._uncounted:
            with suppress(StorageError):  # the next call tries again
                with self._changing() as state:
                    self._save(state._replace(progress=state.progress + 1))
                self._uncounted = False
                self._saw(state.progress + 1)

    def reconnected(self) -> None:
        """It may be another server."""
        self._place = None

    def _here(self) -> bytes:
        self._place = self._place or self._find_place()
        return self._place

    def _first_state(self) -> RestoreState:
        return RestoreState(LOST if self._seen else self._here(), 1)

    def _sign(self, state: RestoreState) -> str | None:
        if state.place != self._here():
            return _CAUSES.get(state.place, "its database is a copy")
        return "its database is older than it was" if state.progress < self._seen else None

    def _is_explained(self, state: RestoreState) -> bool:
        recent = state.noticed_s and abs(self._environment.clock() - state.noticed_s) < RETURN_S
        return bool(state.hold or recent)

    def _begin(self, state: RestoreState, cause: str) -> RestoreState:
        self._database.run("DELETE FROM invitations")
        self._database.run("DELETE FROM restore_reports")
        self._database.run("INSERT INTO restore_reports SELECT DISTINCT key, 0 FROM certificates")
        return state._replace(
            place=self._here(),
            progress=(max(state.progress, self._seen) // _PROGRESS_PER_RESTORE + 1) * _PROGRESS_PER_RESTORE,
            hold=self._environment.random(8),
            noticed_s=max(int(self._environment.clock()), 1),
            cause=cause,
        )

    def _end(self, state: RestoreState) -> None:
        self._database.run("DELETE FROM restore_reports")
        self._save(state._replace(hold=b""))

    @contextmanager
    def _changing(self, *flows: str) -> Iterator[RestoreState]:
        before = self.state()
        with self._database.write(flows=[*flows, _LOCK]):
            yield read_restore_state(self._host.store) or before

    def _save(self, state: RestoreState) -> None:
        self._host.store.set_setting(_SETTING, list(state))

    def _saw(self, progress: int) -> None:
        if progress > self._seen:
            self._seen = progress
            note_progress(self._folder, progress)
