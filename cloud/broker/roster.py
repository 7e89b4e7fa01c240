"""Who may log in to the broker, remembered in the fleet's folder apart from the database.

Devices refill a database that was lost or restored, but only if the broker still lets them in. So a device leaves the
roster by revocation alone, and a revoked key never comes back.
"""

from __future__ import annotations

import fcntl
import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import core_schema as schema

from ...proto.errors import LimitExceeded, UsageError
from ...proto.names import check_name
from ...proto.versions import ROSTERS
from ...sync.storage.folder import files
from ..json_files import checked_text, read_json
from .files import replace_file

if TYPE_CHECKING:
    from ..membership import Logins

ROSTER_FILE = "broker.json"
INVITATION_GRACE_S = 7 * 86400
"""How long an invitation stays after the database last listed it. The aggregator still checks its expiry and uses."""
RECOVERY_S = 30 * 86400
MAX_SITES = 10_000

_KEY = schema.no_info_after_validator_function(bytes.fromhex, schema.str_schema(pattern="^[0-9a-fA-F]{64}$"))
_SITE = checked_text(lambda name: check_name(name, "site name"))
_FILE_KEYS = {
    **dict.fromkeys(["devices", "revoked"], schema.frozenset_schema(_KEY)),
    **dict.fromkeys(["sites", "removed_sites"], schema.frozenset_schema(_SITE)),
    "invitations": schema.dict_schema(_KEY, schema.int_schema()),
    "recovery_until": schema.int_schema(),
    "restored_s": schema.with_default_schema(schema.int_schema(), default=0),
}
_log = logging.getLogger("flowstate.cloud")


@dataclass(frozen=True)
class Roster:
    devices: frozenset[bytes] = frozenset()
    revoked: frozenset[bytes] = frozenset()
    invitations: frozenset[tuple[bytes, int]] = frozenset()
    """Each with the time at which it leaves, or 0 while the database lists it."""
    sites: frozenset[str] = frozenset()
    removed_sites: frozenset[str] = frozenset()
    recovery_until: int = 0
    restored_s: int = 0
    """The restore that it last opened the recovery login for. It may be as old as the database, and lack devices."""

    def updated(self, logins: Logins, now: float) -> Roster:
        revoked = self.revoked | logins.revoked
        invitations = {key: until or int(now) + INVITATION_GRACE_S for key, until in self.invitations}
        invitations |= dict.fromkeys(logins.invitations, 0)
        recovery_until = self.recovery_until
        if logins.restored_s not in (0, self.restored_s):
            recovery_until = max(recovery_until, logins.restored_s + RECOVERY_S)
        return replace(
            self,
            devices=(self.devices | logins.devices) - revoked,
            revoked=revoked,
            invitations=frozenset(
                (key, until) for key, until in invitations.items() if key not in revoked and not 0 < until <= now
            ),
            recovery_until=recovery_until if recovery_until > now else 0,
            restored_s=logins.restored_s,
        )

    def with_site(self, name: str) -> Roster:
        if check_name(name, "site name") in self.removed_sites:
            raise UsageError(f"the site {name!r} was removed, and its login with it: choose another name")
        if len(self.sites | {name}) > MAX_SITES:
            raise LimitExceeded(f"a fleet has at most {MAX_SITES} sites")
        return replace(self, sites=self.sites | {name})

    def without_site(self, name: str) -> Roster:
        if name not in self.sites | self.removed_sites:
            raise UsageError(f"there is no site {name!r}; the fleet has {sorted(self.sites)[:20] or 'none'}")
        return replace(self, sites=self.sites - {name}, removed_sites=self.removed_sites | {name})


def check_no_roster(folder: Path) -> None:
    """A new fleet's broker must not let in an earlier fleet's devices. An `init` that was cut short lists none."""
    if os.path.isfile(path := folder / ROSTER_FILE) and _read(path) != Roster():
        raise UsageError(f"{path} holds the logins of an earlier fleet: put its key back, or choose another folder")


def start_roster(folder: Path) -> None:
    """For a new fleet, which could otherwise not be told from one that has lost everything but its key."""
    files.create_once(folder / ROSTER_FILE, _encode(Roster()))


def update_roster(
    folder: Path, logins: Logins, now: float, edit: Callable[[Roster], Roster] = lambda roster: roster
) -> Roster:
    """Take in the database's logins and `edit`, and store the result. Processes take turns."""
    path = folder / ROSTER_FILE
    try:
        lock = os.open(folder / f"{ROSTER_FILE}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise files.disk_error(error, f"lock {path}") from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stored = _read(path)
        lost = stored is None and not logins.devices
        roster = edit((stored or Roster(recovery_until=int(now) + RECOVERY_S if lost else 0)).updated(logins, now))
        if roster != stored:
            replace_file(path, _encode(roster))
    finally:
        os.close(lock)
    if lost and roster.recovery_until:
        _log.warning("%s is missing and no device is known: the recovery login is open, so that they can return", path)
    return roster


def _encode(roster: Roster) -> bytes:
    content = {
        "format": ROSTERS.newest,
        "devices": sorted(key.hex() for key in roster.devices),
        "revoked": sorted(key.hex() for key in roster.revoked),
        "invitations": {key.hex(): until for key, until in sorted(roster.invitations)},
        "sites": sorted(roster.sites),
        "removed_sites": sorted(roster.removed_sites),
        "recovery_until": roster.recovery_until,
        "restored_s": roster.restored_s,
    }
    return json.dumps(content, indent=1).encode() + b"\n"


def _read(path: Path) -> Roster | None:
    if not os.path.lexists(path):
        return None
    found = read_json(path, _FILE_KEYS, ROSTERS, "restore it, or delete it and add the sites again")
    return Roster(**{**found, "invitations": frozenset(found["invitations"].items())})
