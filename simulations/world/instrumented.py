"""The production Replica and Aggregator, which also tell the ledger what their callers asked for and were told."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ...cloud import Aggregator, CloudFlow
from ...edge import Compaction, Erasure, Flow, Lease, LeaseLost, Replica, State
from ...edge.device import Device
from ...proto.errors import UsageError
from ...proto.identity import SIGNATURE_BYTES, Signer
from ...proto.invitations import Invitation
from ...proto.limits import MAX_PARENTS
from ...proto.messages import Message
from ...proto.names import MAIN, is_name
from ...proto.nodes import NodeKind
from ...proto.packing import unpack
from ...sync.document.planning import as_path
from ...sync.flow.writer import FlowWriter
from ..ledger.erasures import Order
from ..ledger.record import CLOUD, Ledger
from ..scheduler import Crashed
from ..violations import NO_SILENT_LOSS


class Machine(Protocol):
    """The simulated device that a replica runs on."""

    name: str
    live: bool
    peers: bool

    def note_asked(self, flows: list[str], patterns: list[str]) -> None: ...


class InstrumentedReplica(Replica):
    def __init__(self, folder: Path, machine: Machine, ledger: Ledger, **options: Any) -> None:
        self._machine, self._ledger, self.open_internal = machine, ledger, partial(_InstrumentedDevice, ledger)
        # A simulated crash never reaches the real disk, so waiting for it would only cost time.
        super().__init__(folder, durability="normal", **options)
        ledger.keys[machine.name] = bytes.fromhex(self.key)

    def flow(self, name: str, **options: Any) -> Flow:
        self._machine.note_asked([name] if options.get("create", True) else [], [])
        return _InstrumentedFlow(super().flow(name, **options), self._machine.name, self._ledger)

    def follow(self, *patterns: str, **options: Any) -> None:
        self._machine.note_asked([], [pattern for pattern in patterns if is_name(pattern)])
        super().follow(*patterns, **options)

    def unfollow(self, *patterns: str) -> None:
        super().unfollow(*patterns)
        self._ledger.faults["pattern unfollowed"] += 1

    def drop(self, name: str, *, discard: bool = False) -> None:
        if discard:
            self._ledger.deletions.discarded.update(self._ledger.held[self._machine.name][name])
        super().drop(name, discard=discard)
        self._ledger.faults["flow dropped"] += 1

    def start_sync(self, *, peers: bool = True) -> None:
        super().start_sync(peers=peers)
        self._machine.live, self._machine.peers = True, peers

    def stop_sync(self) -> None:
        super().stop_sync()
        self._machine.live = False


class _InstrumentedDevice(Device):
    def __init__(self, ledger: Ledger, *arguments: Any) -> None:
        self.ledger = ledger
        super().__init__(*arguments)

    def compact(self, max_bytes: int | None, *arguments: Any) -> Compaction:
        if max_bytes is not None and self.handles:
            gc.collect()  # a flow with a handle is never evicted, and chance must not decide when one goes
        try:
            done = super().compact(max_bytes, *arguments)
        except Crashed:
            self.ledger.faults["crash during compaction"] += 1
            raise
        counts = {"heads joined": done.joined, "node packed": done.packed_nodes, "chunk evicted": done.evicted_chunks}
        counts = {"run": 1, "flow evicted": len(done.evicted_flows), **counts}
        self.ledger.faults.update({f"compaction: {what}": count for what, count in counts.items() if count})
        return done


class InstrumentedAggregator(Aggregator):
    def report_to(self, ledger: Ledger) -> None:
        self.ledger = ledger
        ledger.keys[CLOUD] = self.host.signer.key

    def answer(self, data: bytes) -> list[tuple[str, bytes]]:
        outgoing = self.internal.handle(data)
        self.ledger.restores.answered(_opened(data), [_opened(message) for _, message in outgoing])
        return outgoing

    def flow(self, name: str, branch: str = MAIN, *, create: bool = True) -> CloudFlow:
        return _AggregatorsFlow(super().flow(name, branch, create=create), self.ledger)

    def invite(self, *arguments: Any, **options: Any) -> str:
        token = super().invite(*arguments, **options)
        self.ledger.restores.invitations.add(Signer(Invitation.from_token(token).seed).key)
        return token

    def delete_flows(self, *names: str, **options: Any) -> dict[str, int]:
        ledger, count = self.ledger, len(self.ledger.authored[CLOUD])
        flows = super().delete_flows(*names, **{**options, "dry_run": True})
        if options.get("dry_run"):
            return flows
        nodes = {node for flow in flows for node in ledger.held[CLOUD][flow]}
        ledger.deletions.flows.update(flows)
        try:
            return super().delete_flows(*names, **options)
        finally:  # a crash may have come just after the commit
            if written := ledger.authored[CLOUD][count:]:
                ledger.deletions.made(written[-1], nodes)
                ledger.faults["flow deleted"] += len(flows)

    def confirm_restore(self) -> None:
        self.ledger.restores.confirmed()  # first, since a crash may come just after the commit
        super().confirm_restore()

    def close(self) -> None:
        with suppress(Crashed):  # a simulated machine only ever stops by losing power
            super().close()

    def revoke(self, device: str, *, unseen: bool = False) -> None:
        if unseen:
            raise UsageError("a simulation revokes a forgotten device once it is back: use the simulation's `revoke`")
        with self._recording_revocation(device, None, revokes=True):
            super().revoke(device)

    def readmit(self, device: str, flows: Iterable[str] | None = None) -> dict[str, int]:
        only = None if flows is None else [flows] if isinstance(flows, str) else list(flows)
        with self._recording_revocation(device, only, revokes=False):
            return super().readmit(device, only)

    @contextmanager
    def _recording_revocation(self, device: str, flows: list[str] | None, revokes: bool) -> Iterator[None]:
        ledger, key = self.ledger, self.internal.membership.keys_of(device)[0]
        held = (node for flow, nodes in ledger.held[CLOUD].items() if flows is None or flow in flows for node in nodes)
        known, count = {node for node in held if ledger.headers[node].author == key}, len(ledger.authored[CLOUD])
        try:
            yield
        finally:  # a crash may have come just after the commit
            if nodes := ledger.authored[CLOUD][count:]:
                ledger.revocations.made(nodes, key, known, revokes)
                ledger.note(next(name for name, its in ledger.keys.items() if its == key), _EVENTS[revokes])


_EVENTS = {True: "revoked", False: "set-aside work readmitted"}


def _opened(data: bytes) -> Message:
    """For one whose signature has been checked, or was just made."""
    return Message(*unpack(data[:-SIGNATURE_BYTES], "a message")[1:])


class _InstrumentedWriter(FlowWriter):
    _machine: str
    _ledger: Ledger
    _last_read: str

    def get(self, state_id: str | None = None) -> State:
        state = super().get(state_id)
        if state_id is None:
            self._last_read = state.id
        return state

    def update(self, *arguments: Any, **options: Any) -> str:
        ledger, count = self._ledger, len(self._ledger.authored[self._machine])
        node, key = super().update(*arguments, **options), options.get("key")
        if key is not None and len(ledger.authored[self._machine]) == count:
            ledger.faults["update repeated under its key"] += 1
            return node
        # Only now: while the update waited for a fetch, the handle may have been read again.
        read = sorted(map(bytes.fromhex, set(self._last_read.split("+")) - {"root"}))
        self._returned(node)
        header = ledger.headers.get(bytes.fromhex(node))
        if header and len(arguments) == 1 and len(read) <= MAX_PARENTS and list(header.parents) != read:
            revoked = ledger.revocations.revoked(self._machine)  # what is set aside leaves the base
            if not any(ledger.headers[head].author in revoked for head in read):
                ledger.violate(NO_SILENT_LOSS, f"node {node[:12]} was not built on the state that its writer had read")
        return node

    def rewind(self, *arguments: Any, **options: Any) -> str:
        return self._returned(super().rewind(*arguments, **options))

    def merge(self, branch: str) -> str:
        before, after = self.base, super().merge(branch)
        return after if after == before else self._returned(after)

    def erase(self, text: str | None = None, *, dry_run: bool = False, **options: Any) -> Erasure:
        if isinstance(options.get("paths"), Iterator):
            options["paths"] = list(options["paths"])
        # The dry run checks the arguments and fetches what is needed, so no time passes after it.
        planned = super().erase(text, dry_run=True, **options)
        if dry_run:
            return planned
        self.internal.policy.before_erasure(self.internal)  # the prediction must see the history that this loads
        ledger, machine, certificate = self._ledger, self._machine, self.internal.host.store.own_certificate()
        paths = [options["path"]] if options.get("path") is not None else options.get("paths") or ()
        order = Order(self.name, text, [()] if options.get("everything") else list(dict.fromkeys(map(as_path, paths))))
        any_author = machine == CLOUD or bool(certificate and certificate.may_erase(self.name))
        ledger.erasures.predict(order, machine, self.internal.host, any_author)
        count = len(ledger.authored[machine])
        try:
            erasure = super().erase(text, **options)
        finally:
            nodes = [node for node in ledger.authored[machine][count:] if ledger.headers[node].kind == NodeKind.ERASE]
            for node in nodes:
                ledger.erasures.orders[node] = order
                ledger.note(machine, "erasure")
        if nodes:
            self._returned(nodes[-1].hex())
        elif order.required:
            ledger.erasures.ignored(order, machine)
        return erasure

    def claim(self, *arguments: Any, **options: Any) -> Lease:
        lease: Lease = super().claim(*arguments, **options)  # type: ignore[misc]  # both kinds of handle have it
        update = lease.update

        def recorded(*arguments: Any, **options: Any) -> str:
            try:
                return self._returned(update(*arguments, **options))
            except LeaseLost as error:
                self._returned(error.node or "")
                raise

        lease.update = recorded  # type: ignore[method-assign]
        return lease

    def _returned(self, node: str) -> str:
        self._ledger.returned(self._machine, self.name, bytes.fromhex(node))
        self._last_read = node
        return node


class _AggregatorsFlow(_InstrumentedWriter, CloudFlow):
    def __init__(self, plain: CloudFlow, ledger: Ledger) -> None:
        super().__init__(plain.internal, plain.watchers, plain.arbiter)
        self._machine, self._ledger, self._last_read = CLOUD, ledger, self.base


class _InstrumentedFlow(_InstrumentedWriter, Flow):
    def __init__(self, plain: Flow, machine: str, ledger: Ledger) -> None:
        with plain.internal.host.database.lock:
            super().__init__(plain.replica, plain.internal.flow, plain.branch_name)
        self._machine, self._ledger, self._last_read = machine, ledger, self.base

    def branch(self, name: str, at: str | None = None) -> Flow:
        return _InstrumentedFlow(super().branch(name, at), self._machine, self._ledger)
