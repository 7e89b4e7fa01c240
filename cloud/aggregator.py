"""What an operator does with a fleet: invite, revoke, read and verify. `core.py` answers the devices."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from ..proto.errors import (
    FlowStateError,
    InvalidValue,
    UnknownFlow,
    UsageError,
)
from ..proto.identity import Signer
from ..proto.invitations import Grant, Invitation, check_rights
from ..proto.names import MAIN, check_flow_name, check_name
from ..sync.document.classes import Classes
from ..sync.document.planning import as_path
from ..sync.environment import Environment
from ..sync.flow.branch import Branch
from ..sync.flow.erase.plan import Erasure, plan_erasure
from ..sync.flow.leases import Claim
from ..sync.flow.reader import FlowReader
from ..sync.flow.state import State
from ..sync.flow.watching import Change, Watch
from ..sync.flow.writable import WritableBranch
from ..sync.history.authoring import Author
from ..sync.history.values import IfAbsent, Values
from ..sync.history.verification import Progress, verify_store
from ..sync.nats.address import check_url
from ..sync.storage.database import check_durability
from ..sync.storage.folder import files
from ..sync.storage.folder import key_file as keys
from ..sync.storage.folder.key_file import Keys, Secret
from ..sync.storage.sqlite import FILE_NAME
from . import retention
from .broker.roster import check_no_roster, start_roster
from .core import CLOUD_SCHEMA, Core, open_server
from .deletion import delete_flows
from .feed import FEED_LOCK, Committed, Feed
from .flow import CloudFlow, CloudWritePolicy
from .membership import Device, is_whole_key
from .restore_signs import forget_progress
from .restores import Restore
from .retention import Retained, Retention
from .settings import DATABASE_VARIABLE, KEY_FILE, SETTINGS_FILE, Settings, read_settings
from .trimmed.archive import bundles_in
from .trimmed.bringing_in import by_rewriting, with_history
from .trimmed.late_work import LateWork, list_late_work

__all__ = ["CLOUD_SCHEMA", "Aggregator"]  # the frozen tests of format 1 import the schema from here


class Aggregator:
    """A fleet's folder: its key, its settings and its node store. Threads may share it, and processes the folder.

    The key is the fleet. A database that is lost or restored is filled again by the devices, and hands
    nothing out meanwhile: see `restore_status`.
    For a fleet on PostgreSQL, `database`, or else FLOWSTATE_DATABASE, replaces the URL in its settings.
    `types` is as for a `Replica`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        durability: Literal["full", "normal"] = "full",
        secret: Secret | None = None,
        environment: Environment | None = None,
        database: str | None = None,
        types: Iterable[type] = (),
    ) -> None:
        classes = Classes(types)
        self.folder = folder = files.folder_path(path)
        settings = read_settings(folder)
        self.nats, self.managed = settings.nats, settings.managed
        self._environment = environment = environment or Environment()
        self._keys = keys.read_keys(folder / KEY_FILE, keys.load_secret(secret))
        self._signer = Signer(self._keys.seed)
        if settings.database is None and database is not None:
            raise UsageError(f"{folder} keeps its data in SQLite: move it with `flowstate cloud migrate` first")
        if settings.database is not None and database is None:
            database = os.environ.get(DATABASE_VARIABLE) or settings.database
        self.internal = Core(folder, self._keys, database, durability, environment)
        """For FlowState's own tools, as is `host`. They are no part of the API."""
        self.host = self.internal.host
        self.host.classes = classes or None
        self.fleet = self._signer.key.hex()
        self.database_path = self.host.database.path
        """The file, or the PostgreSQL URL without its login."""
        self._feed = Feed(self.host)

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        nats: str,
        *,
        managed: bool = False,
        durability: Literal["full", "normal"] = "full",
        secret: Secret | None = None,
        environment: Environment | None = None,
        database: str | None = None,
        types: Iterable[type] = (),
    ) -> Aggregator:
        """Make a new fleet. `nats` goes into its tokens; if it is `managed`, serving starts that broker.

        With `database`, a postgresql:// URL, its data is kept there and not in the folder.
        """
        folder = files.folder_path(path)
        classes = Classes(types)
        check_url(nats)
        check_durability(durability)
        secret = keys.load_secret(secret)
        if os.path.exists(folder / "device.key"):
            raise UsageError(f"{folder} is a device's folder: choose another for the aggregator")
        taken = UsageError(f"{folder} holds a fleet already")
        if any(os.path.exists(folder / name) for name in (KEY_FILE, "flowstate.db")):
            raise taken
        check_no_roster(folder)
        new = Keys.new((environment or Environment()).random, secret)
        if database is not None:  # first, so that a wrong URL leaves no folder behind
            open_server(database, new, durability, environment or Environment(), create=True).close()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise files.disk_error(error, f"create {folder}") from error
        (folder / SETTINGS_FILE).unlink(missing_ok=True)  # left by an attempt that never got as far as the key
        files.create_once(folder / SETTINGS_FILE, Settings(nats, bool(managed), database).encode())
        start_roster(folder)
        if not keys.create_keys(folder / KEY_FILE, new):
            raise taken
        forget_progress(folder)
        if database is None:
            files.create_private(str(folder / FILE_NAME))  # or it would count as lost
        aggregator = cls(folder, durability=durability, secret=secret, environment=environment, database=database)
        aggregator.host.classes = classes or None
        aggregator.internal.restores.state()  # which notes the database's place
        return aggregator

    def invite(
        self,
        allow: Iterable[str] | None = None,
        *,
        read: Iterable[str] = (),
        uses: int = 1,
        expires_s: float = 7 * 86400,
        may_erase: bool = False,
        nats: str | None = None,
    ) -> str:
        """A token that enrols up to `uses` devices. They may write the flows that match one of the `allow` globs, and
        only read those that match one of `read`. With neither, they may write all.
        """
        patterns, readable = check_rights(allow, read, may_erase)
        lasts = isinstance(expires_s, int | float) and 0 < expires_s < 1 << 40
        if type(uses) is not int or not 0 < uses < 1 << 32 or not lasts:
            raise InvalidValue("an invitation needs at least one use, and a lifetime in seconds, above zero and finite")
        check_url(nats := nats or self.nats)
        seed, expires = self._environment.random(32), math.ceil(self._environment.clock() + expires_s)
        grant = Grant(Signer(seed).key, patterns, bool(may_erase), uses, expires, readable)
        with self.host.database.lock:
            self.internal.restores.state()  # first, or noticing a restore would void this one too
            self.internal.membership.invited(grant, self._environment.clock())
            self.internal.restores.committed()
        return Invitation(self._signer.key, nats, seed, grant.seal(self._signer)).to_token()

    def flows(self) -> list[str]:
        return self.host.store.names()

    def flow(self, name: str, branch: str = MAIN, *, create: bool = True) -> CloudFlow:
        """A handle on a flow, as a device would see it. It signs with the fleet key.

        It makes the flow if that is not here, or raises UnknownFlow without `create`.
        """
        with self.host.database.lock:
            flow = (self.host.ensure if create and branch == MAIN else self.host.find)(check_flow_name(name))
            if flow is None:
                raise UnknownFlow(f"there is no flow {name!r} here")
            if branch != MAIN and branch not in flow.branches():
                raise UnknownFlow(f"{name!r} has no branch {branch!r}")
            core = self.internal
            return CloudFlow(WritableBranch(self.host, flow, branch, CloudWritePolicy()), core.watchers, core.claims)

    def watch(self, pattern: str, callback: Callable[[Change], object]) -> Watch:
        """Like a handle's `watch`, for the main branch of every flow that matches a glob, now or later."""
        host = self.host
        return self.internal.watchers.add_pattern(
            host,
            check_name(pattern, "pattern"),
            lambda name: FlowReader(Branch(host, host.existing(name), MAIN)),
            callback,
        )

    def claims(self, flow: str | None = None) -> list[Claim]:
        """The leases that are in force, in one flow or in all: not expired, and not a revoked device's."""
        names = self.flows() if flow is None else [check_flow_name(flow)]
        return [claim for name in names for claim in self.internal.claims.listed(name)]

    def break_claim(self, flow: str, path: Any) -> list[Claim]:
        """End the leases at and below `path`, and return them. What their holders have not yet sent is then stale."""
        return self.internal.claims.end(check_flow_name(flow), as_path(path))

    def devices(self) -> list[Device]:
        with self.host.database.lock:
            return self.internal.membership.devices(self.internal.contacts.all(self._environment.clock()))

    def revoke(self, device: str, *, unseen: bool = False) -> None:
        """Refuse a device from now on, by its name or key. What it wrote and the aggregator holds stays admitted.

        `unseen` is for one that a restore has forgotten: give its whole key, or its name, which none may then have.
        """
        with self.host.database.lock:
            self.internal.restores.state()
            for key in self.internal.membership.keys_of(device, unseen=unseen):
                self.internal.membership.revoke(key)
            if unseen and not is_whole_key(device):
                self.internal.restores.revoke_name(device)
            self.internal.restores.recount()
            self.internal.restores.count()
            self.internal.await_standbys()

    def set_aside(self, device: str) -> dict[str, int]:
        """For each flow, how many of a revoked device's nodes have come in since and are not admitted."""
        with self.host.database.lock:
            return self.internal.membership.set_aside(self.internal.membership.keys_of(device))

    def erase_missing(self, flow: str, *, dry_run: bool = False) -> Erasure:
        """Give up, for everybody, the flow's records that a revoked key erased and that no device has brought back."""
        host = self.host
        with host.database.write(flows=[flow]):
            if (found := host.find(check_flow_name(flow))) is None:
                raise UnknownFlow(f"there is no flow {flow!r} here")
            erasure, warrants = plan_erasure(host, Values(found, IfAbsent.COLLECT), None, None, only_missing=True)
            if warrants and not dry_run:
                Author(host).erase(found, MAIN, (), warrants)
        host.cleanup.finish()
        return erasure

    def readmit(self, device: str, flows: Iterable[str] | None = None) -> dict[str, int]:
        """Admit the work that `set_aside` lists, its erasures included, and return that list. The key stays revoked."""
        only = None if flows is None else {flows} if isinstance(flows, str) else set(flows)
        with self.host.database.lock:
            counts = self.internal.membership.readmit(self.internal.membership.keys_of(device), only)
        self.host.cleanup.finish()
        return counts

    def delete_flows(
        self,
        *names: str,
        match: Iterable[str] = (),
        where: Callable[[State], bool] | None = None,
        dry_run: bool = False,
    ) -> dict[str, int]:
        """Delete these flows, and those that `match` a glob, for the whole fleet. Returns how many nodes each had.

        With `where`, only those for whose present state it is true. No write comes between that test and the deletion.
        A device that has unacknowledged work in one keeps it, to be read only. The names may be used again.
        Raises UnknownFlow, and deletes nothing, if one of the `names` is not here.
        """
        patterns = [check_name(one, "pattern") for one in ([match] if isinstance(match, str) else match)]
        with self.host.database.lock:
            self.internal.restores.state()
            counts = delete_flows(self.host, list(map(check_flow_name, names)), patterns, where, dry_run)
            self.internal.restores.count()
            self.internal.await_standbys()
        if counts and not dry_run:
            self.host.cleanup.finish()
            self.compact()
        return counts

    def retain(
        self,
        pattern: str,
        keep_s: float | None,
        *,
        wait_s: float | None = None,
        archive: str | os.PathLike[str] | None = None,
        dry_run: bool = False,
    ) -> list[Retained]:
        """From now on keep only `keep_s` seconds of the history of the flows that match a glob, and trim them now.

        None ends that. For a member that has not synced, history stays up to `wait_s` longer: by default as long again.
        What goes is first written as bundles into the folder `archive`. A service goes on trimming by itself.
        """
        folder = None if archive is None else files.folder_path(archive)
        policy = None if keep_s is None else retention.new_policy(pattern, keep_s, wait_s, folder)
        if not dry_run:
            retention.set_policy(self.host, pattern, policy)
        return self._trim([policy] if policy else [], dry_run)

    def retention(self) -> list[Retention]:
        """The newest first. A flow goes by the first whose pattern matches."""
        return retention.policies(self.host)

    def apply_retention(self, *, stopped: Callable[[], bool] = bool) -> list[Retained]:
        """Trim what is due, as a service does from time to time. It asks `stopped` before each flow."""
        return self._trim(self.retention(), False, stopped)

    def _trim(self, policies: list[Retention], dry_run: bool, stopped: Callable[[], bool] = bool) -> list[Retained]:
        with self.host.database.lock:
            held = self.internal.restores.state().hold  # until then its members may bring older nodes back
        done = retention.apply_retention(
            self.host, policies, dry_run, "the aggregator was restored" if held else None, stopped
        )
        if any(one.nodes for one in done) and not dry_run:
            self.host.database.shrink()
        return done

    def late_work(self) -> list[LateWork]:
        """What has arrived from below the trimmed history, for each flow and author. It is kept, but in no state."""
        with self.host.database.lock:
            return list_late_work(self.host)

    def bring_in(self, flow: str, history: Iterable[str | os.PathLike[str]] = (), *, rewrite: bool = False) -> int:
        """Load a flow's trimmed history again, and merge its late work. Returns the number of late nodes.

        The history comes from its archive, and from the bundles or folders in `history`. With none to be had, `rewrite`
        writes the late updates anew, under the fleet's key, on the oldest state that is kept.
        """
        host = self.host
        given = [history] if isinstance(history, str | os.PathLike) else history
        archives = (one.archive for one in self.retention() if one.archive and os.path.isdir(one.archive))
        with host.database.write(flows=[FEED_LOCK, check_flow_name(flow)]):
            host.refresh(found := host.existing(flow))
            sources = [Path(os.path.expanduser(one)) for one in dict.fromkeys([*archives, *given])]
            count = by_rewriting(host, found) if rewrite else with_history(host, found, bundles_in(sources, flow))
        host.cleanup.finish()
        return count

    def restore_status(self) -> Restore | None:
        """None, unless the database was restored and the aggregator still hands nothing out.

        That lasts until most members have synced, and so brought back the revocations and erasures that they know.
        """
        with self.host.database.lock:
            return self.internal.restores.status()

    def confirm_restore(self) -> None:
        """Hand data out again without waiting for the members. Repeat later revocations and erasures first."""
        with self.host.database.lock:
            self.internal.restores.confirm()

    def change_secret(self, secret: Secret) -> None:
        """From now on only this secret opens the folder."""
        self._keys = keys.change_secret(self.folder / KEY_FILE, self._keys, secret)

    def verify(self, *, progress: Progress | None = None) -> int:
        """Check all that is stored. Returns the number of nodes; raises Corrupted, naming the node."""
        return verify_store(self.host, progress)

    def compact(self) -> None:
        """Give a SQLite file's free pages back, and rewrite it if erased data may linger. Nothing on PostgreSQL."""
        self.host.cleanup.clear_fragments()
        self.host.database.shrink()

    def changes(self, after: str | None = None, *, limit: int = 100, wait_s: float = 0) -> list[Committed]:
        """The next nodes of the change feed, from its start or `after` the cursor of one.

        At its end it waits up to `wait_s` seconds for more, and is then empty.
        """
        if not isinstance(wait_s, int | float) or not wait_s >= 0:
            raise InvalidValue(f"wait_s must be a number of seconds from 0 up, not {wait_s!r:.80}")
        page: list[Committed] = []

        def has_come() -> bool:
            page[:] = page or self._feed.page(after, limit)
            return bool(page)

        if not has_come() and wait_s:
            self.internal.watchers.wait(has_come, wait_s)
        return page

    def close(self) -> None:
        self.internal.watchers.close()
        try:
            with suppress(FlowStateError), self.host.database.lock:
                self.internal.restores.count()
        finally:
            self.host.database.close()

    def __enter__(self) -> Aggregator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
