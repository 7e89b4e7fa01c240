"""The aggregator's side of membership: enrolment, revocation and readmission."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple

from ..proto.errors import Corrupted, InvalidToken, InvalidValue, PeerError, Revoked, UsageError
from ..proto.identity import Certificate, check_signature
from ..proto.invitations import ENROLMENT, SUCCESSION, Grant
from ..proto.message_bodies import EnrolRequest
from ..proto.names import FLEET_FLOW, MAIN, check_name
from ..proto.nodes import NodeKind
from ..proto.packing import pack
from ..proto.values import Path
from ..sync.document.deltas import Add
from ..sync.flow.writable import WritableBranch, WritePolicy
from ..sync.flow.writer import FlowWriter
from ..sync.history.authoring import Author, Draft
from ..sync.history.erasing.erasure import apply_revocations
from ..sync.history.host import Host
from ..sync.history.open_flow import OpenFlow
from ..sync.history.revocations import heads_path, newest_by, revoked_path
from ..sync.storage.store import AGGREGATOR_NAME
from .device_status import DeviceStatus
from .lost_records import erase_accepted_gaps
from .restores import read_restore_state

MEMBERSHIP_TABLES = (
    "CREATE TABLE invitations (key BLOB PRIMARY KEY, expires INTEGER NOT NULL) WITHOUT ROWID",
    """CREATE TABLE enrolments (
        invitation BLOB, device BLOB, name TEXT, PRIMARY KEY (invitation, device, name)) WITHOUT ROWID""",
)
LOGIN_GRACE_S = 7 * 86400
"""An expired invitation can still reach the aggregator for so long, to be told that it has expired."""
_FLOWS_AT_ONCE = 1000


@dataclass(frozen=True)
class Device:
    name: str
    key: str
    allow: tuple[str, ...]
    may_erase: bool
    revoked: bool
    cloned: bool
    """Whether its key was seen writing from two places in the last week."""
    last_contact: datetime | None
    backlog: int | None
    """The nodes that it had yet to send, as last reported."""
    read: tuple[str, ...] = ()
    """The flows that it may read, besides those of `allow`."""


class Logins(NamedTuple):
    """The public keys that the broker should let in, and those that it must not."""

    devices: frozenset[bytes]
    invitations: frozenset[bytes]
    revoked: frozenset[bytes]
    restored_s: int = 0
    """When the latest restore was noticed. The database may lack devices that enrolled before then."""


class Membership:
    """Callers hold the database's lock."""

    def __init__(self, host: Host) -> None:
        self._host, self._database, self._fleet = host, host.database, host.signer
        self._keys: tuple[int, frozenset[bytes]] = -1, frozenset()

    def invited(self, grant: Grant, now: float) -> None:
        with self._database.write():
            self._database.run("DELETE FROM invitations WHERE expires < ?", int(now) - LOGIN_GRACE_S)
            self._database.run(
                "INSERT INTO invitations VALUES (?, ?) ON CONFLICT DO NOTHING", grant.key, grant.expires_s
            )

    def enrol(self, device: bytes, request: EnrolRequest, now: float) -> Certificate:
        """Asking again gives the same certificate and takes no further use of the invitation."""
        name, succession = request.name, request.succession
        try:
            grant = Grant.unseal(self._fleet.key, request.grant)
            check_signature(grant.key, request.proof, ENROLMENT, pack([device, name]), "the enrolment")
        except PeerError as error:
            raise InvalidToken("the invitation was not issued by this fleet") from error
        former = succession[:32]
        if succession:
            check_signature(former, succession[32:], SUCCESSION, self._fleet.key + pack([device, name]), "the old key")
        database = self._database
        with database.write(flows=[FLEET_FLOW]):
            self._check_not_revoked(device)
            sql = "SELECT 1 FROM enrolments WHERE invitation = ? AND device = ? AND name = ?"
            if database.value(sql, grant.key, device, check_name(name, "device name")):
                for certificate in self._host.store.certificates(self._fleet.key, device):
                    if (certificate.name, certificate.write, certificate.read_only) == (name, grant.allow, grant.read):
                        return certificate
            if now > grant.expires_s:
                raise InvalidToken("the invitation has expired: ask for a new one")
            if not database.value("SELECT 1 FROM invitations WHERE key = ?", grant.key):
                raise InvalidToken("the invitation is void, since the aggregator was restored: ask for a new one")
            if database.value("SELECT count(*) FROM enrolments WHERE invitation = ?", grant.key) >= grant.uses:
                raise InvalidToken(f"the invitation is used up (it allowed {grant.uses}): ask for a new one")
            if former != device and former in self._members_named(name):
                self.revoke(former)
            database.run("INSERT INTO enrolments VALUES (?, ?, ?) ON CONFLICT DO NOTHING", grant.key, device, name)
            return self.certify(device, name, grant.allow, grant.may_erase, grant.read)

    def certify(
        self, device: bytes, name: str, allow: tuple[str, ...], may_erase: bool, read: tuple[str, ...] = ()
    ) -> Certificate:
        with self._database.write(flows=[FLEET_FLOW]):
            self._check_not_revoked(device)
            if check_name(name, "device name") == AGGREGATOR_NAME or self._members_named(name) - {device}:
                raise InvalidValue(f"another device is already named {name!r}: choose another name")
            if (state := read_restore_state(self._host.store)) and name in state.revoked_names:
                raise InvalidValue(f"every device named {name!r} is revoked: choose another name")
            held = self._host.store.certificates(self._fleet.key, device)
            rights = allow + read, allow, allow * may_erase
            if held and not all(map(_includes, rights, (held[0].read, held[0].write, held[0].erase))):
                raise InvalidValue(
                    f"{held[0].name!r} has rights that this leaves out, and its certificate would stay valid: "
                    "give it a new key with `flowstate rekey`"
                )
            certificate = Certificate.issue(
                self._fleet, held[0].serial + 1 if held else 1, name, device, allow, may_erase, read
            )
            self._host.store.add_certificate(certificate)
        return certificate

    def devices(self, contacts: dict[bytes, DeviceStatus]) -> list[Device]:
        self._host.refresh()
        devices = []
        for key in self._all_keys():
            if not (held := self._host.store.certificates(self._fleet.key, key)):
                raise Corrupted("the list of certificates was altered")
            newest, contact = held[0], contacts.get(key)
            revoked = key in self._host.trust.revoked
            last, backlog = (datetime.fromtimestamp(contact.heard_s, UTC), contact.backlog) if contact else (None, None)
            cloned = bool(contact and contact.cloned and not revoked)
            standing = bool(newest.erase), revoked, cloned
            devices.append(Device(newest.name, key.hex(), newest.write, *standing, last, backlog, newest.read_only))
        return sorted(devices, key=lambda device: (device.name, device.revoked, device.key))

    def logins(self, now: float) -> Logins:
        self._host.refresh()
        rows = self._database.rows("SELECT key FROM invitations WHERE expires >= ?", int(now) - LOGIN_GRACE_S)
        revoked = self._host.trust.revoked
        return Logins(self._all_keys() - revoked, frozenset(key for (key,) in rows), revoked)

    def has_forgotten(self, key: bytes) -> bool:
        """For a key that the fleet has certified."""
        if self._database.value("SELECT 1 FROM certificates WHERE key = ?", key):
            return False
        self._host.refresh()
        return key not in self._host.trust.revoked

    def keys_of(self, device: str, *, unseen: bool = False) -> list[bytes]:
        """By name, or by the start of a key in hexadecimal. A name can have had several keys.

        With `unseen`, the database need not know it, and a whole key stands for itself.
        """
        self._host.refresh()
        keys = self._named(check_name(device, "device name"))
        if unseen and is_whole_key(device):
            return [bytes.fromhex(device)]
        if re.fullmatch(r"[0-9a-fA-F]{8,64}", device):
            if unseen and not keys:
                raise UsageError(f"{device} may be the start of a key: give all its 64 digits")
            starting = {key for key in self._all_keys() if key.hex().startswith(device.lower())}
            if len(starting) > 1:
                raise UsageError(f"several keys start with {device}: give more digits")
            # A device chooses its name, and must not be able to stand in for another's key.
            if starting and len(device) == 64:
                return list(starting)
            if keys and starting - keys:
                raise UsageError(f"{device} is one device's name and the start of another's key: give the whole key")
            keys = keys or starting
        if not keys and not unseen:
            restored = (state := read_restore_state(self._host.store)) is not None and state.noticed_s > 0
            hint = "; `revoke --unseen` takes one that enrolled after the backup" * restored
            raise UsageError(f"the fleet has no device {device!r}: see `flowstate cloud devices`{hint}")
        return sorted(keys)

    def revoke(self, key: bytes) -> None:
        with self._database.write(flows=[FLEET_FLOW]):
            self._host.refresh()
            if key == self._fleet.key:
                raise UsageError("that is the fleet's own key, and no device's")
            if key not in self._host.trust.revoked:
                self._name_heads(key, None)  # first, so that no replica sets aside what it would take back
                self._write({revoked_path(key): True})
                apply_revocations(self._host)
                sql = "SELECT name FROM flows WHERE id IN (SELECT flow FROM incomplete) ORDER BY name"
                for (name,) in self._database.rows(sql):
                    erase_accepted_gaps(self._host, self._host.ensure(name), key)

    def set_aside(self, keys: Collection[bytes]) -> dict[str, int]:
        counts = {}
        for flow in {flow.name: flow for key in keys for flow in self._written_by(key)}.values():
            spans = self._host.trust.aside(flow).values()
            if count := sum(header.author in keys for span in spans for _, _, header in flow.headers(*span)):
                counts[flow.name] = count
        return dict(sorted(counts.items()))

    def readmit(self, keys: Collection[bytes], flows: Collection[str] | None) -> dict[str, int]:
        with self._database.write(flows=[FLEET_FLOW]):
            self._host.refresh()
            revoked = self._host.trust.revoked.intersection(keys)
            if not revoked:
                raise UsageError("that device is not revoked, so none of its work is set aside")
            counts = {name: count for name, count in self.set_aside(revoked).items() if flows is None or name in flows}
            before = {flow: flow.head_table.admitted() for flow in map(self._host.ensure, counts)}
            for key in sorted(revoked):
                self._name_heads(key, flows)
            apply_revocations(self._host)
            for flow, known in before.items():
                flow.check_here()  # rather refuse than void its base
                self._join_readmitted(flow, known)
        return counts

    def forget(self) -> None:
        """The database may have come back without its last certificates."""
        self._keys = -1, frozenset()

    def _join_readmitted(self, flow: OpenFlow, before: Collection[int]) -> None:
        """A new node on each branch that has changed, or the change feed would never tell of its new state."""
        for branch in sorted({branch for head, branch in flow.head_table.admitted().items() if head not in before}):
            Author(self._host).write(flow, branch, flow.heads(branch), Draft(NodeKind.JOIN))

    def _name_heads(self, key: bytes, only: Collection[str] | None) -> None:
        def entries() -> Iterator[tuple[Path, Add]]:
            for flow in self._written_by(key):
                if only is None or flow.name in only:
                    named = self._host.trust.named(key, flow.name)
                    if new := [node for node in newest_by(flow, key) if node not in named]:
                        yield heads_path(key, flow.name), Add(*new)

        remaining = entries()
        while delta := dict(islice(remaining, _FLOWS_AT_ONCE)):
            self._write(delta)

    def _write(self, delta: dict[Path, Any]) -> None:
        FlowWriter(WritableBranch(self._host, self._host.ensure(FLEET_FLOW), MAIN, WritePolicy())).update(delta)

    def _written_by(self, key: bytes) -> Iterator[OpenFlow]:
        sql = "SELECT name FROM writers JOIN flows ON flows.id = flow WHERE key = ? ORDER BY name"
        return (self._host.ensure(name) for (name,) in self._database.rows(sql, key))

    def _check_not_revoked(self, key: bytes) -> None:
        self._host.refresh()
        if key in self._host.trust.revoked:
            raise Revoked("this device's key is revoked: give it a new one with `flowstate rekey`")

    def _named(self, name: str) -> set[bytes]:
        return {key for (key,) in self._database.rows("SELECT key FROM certificates WHERE name = ?", name)}

    def _members_named(self, name: str) -> set[bytes]:
        return self._named(name) - self._host.trust.revoked

    def _all_keys(self) -> frozenset[bytes]:
        count = self._database.value("SELECT count(*) FROM certificates")  # rows are only ever added
        if count != self._keys[0]:
            self._keys = count, frozenset(key for (key,) in self._database.rows("SELECT key FROM certificates"))
        return self._keys[1]


def is_whole_key(device: str) -> bool:
    return re.fullmatch(r"[0-9a-fA-F]{64}", device) is not None


def _includes(patterns: Collection[str], others: Collection[str]) -> bool:
    """It may say no where the answer is yes, but never the reverse."""
    starts = tuple(one[:-1] for one in patterns if re.fullmatch(r"[^*?[]*\*", one))
    return all(one in patterns or one.startswith(starts) for one in others)
