"""Judging a fleet from outside: by the ledger, by the wires, and by what the public API returns."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..edge import State
from ..proto.errors import StorageError
from ..proto.names import FLEET_FLOW, MAIN, matches
from ..sync.link import Link
from ..sync.reader import FlowReader
from .hosts import DeviceHost, Host
from .ledger import CLOUD, Ledger
from .merge_rules import broken_rules, spell
from .violations import ACKNOWLEDGEMENT, AUTHENTICITY, CONVERGENCE, DURABILITY, SILENCE
from .wires import MAX_HELD_BACK_S, UP

if TYPE_CHECKING:
    from .fleet import Fleet

SETTLE_S = 3600.0
SILENCE_S = 60.0
MAX_IDLE_REQUESTS = 5
"""From one device in that time: the heartbeats, whose gaps double."""


def check_acknowledgements(host: DeviceHost, ledger: Ledger) -> None:
    """Run after every message that a device receives."""
    unsent = {flow: len(nodes) for flow, nodes in ledger.never_uploaded[host.name].items() if nodes}
    if unsent and host.up and host.replica:
        admitted = host.replica.status().unacknowledged
        for flow, nodes in unsent.items():
            if admitted.get(flow, 0) < nodes:
                detail = (
                    f"{host.name} was told that nodes of {flow!r} are safe, and the aggregator never committed them"
                )
                ledger.violate(ACKNOWLEDGEMENT, detail)


def settle(fleet: Fleet, timeout_s: float) -> bool:
    start_s = fleet.now
    while True:
        fleet.run(min(max((fleet.now - start_s) / 4, 0.25), 10))
        reason = next(_unsettled(fleet), None)
        if reason is None:
            return True
        if fleet.now - start_s >= timeout_s:
            fleet._ledger.violate(CONVERGENCE, f"after {timeout_s:g} s, {reason}")
            return False


def _stays_away(host: Host) -> bool:
    return host.disk.full or (not host.up and host.down_s == math.inf)


def _unsettled(fleet: Fleet) -> Iterator[str]:
    """What keeps the fleet from being level, among the devices that can sync now or will be able to unaided."""
    if _stays_away(fleet._cloud) or not fleet._broker.running:
        return
    held = fleet._ledger.held
    for host in map(fleet._device, _members(fleet)):
        if not host.live or _stays_away(host) or (host.port.wire.hopeless and host.name not in fleet._flapping):
            continue
        if host.port.site:
            continue
        if not host.up:
            yield f"{host.name} is down"
        for link in (one.machine for one in host.port.connections if isinstance(one.machine, Link)):
            trouble = link.error or next(iter(link.blocked.values()), None)
            why = f" ({str(trouble).replace(str(fleet._root), '')})" if trouble else ""
            if not link.idle:
                yield f"{host.name} is still busy{why}"
            for flow in FLEET_FLOW, *_synced_flows(host, fleet._ledger):
                here, there = held[host.name][flow], held[CLOUD][flow]
                if here != there:
                    lacks = f"lacks {len(there - here)} nodes of {flow!r}"
                    yield f"{host.name} {lacks}, and the aggregator lacks {len(here - there)} of its{why}"


def _members(fleet: Fleet) -> list[str]:
    revoked = fleet._ledger.revocations.revoked(CLOUD)
    return [name for name in fleet.devices if fleet._ledger.keys.get(name) not in revoked]


def _synced_flows(host: DeviceHost, ledger: Ledger) -> list[str]:
    """The flows that the device holds or follows, within its certificate."""
    replica = host.replica
    membership = replica._syncer.known_membership if replica else None
    if replica is None or membership is None:
        return []
    patterns = tuple(text for (text,) in replica._store.database.rows("SELECT text FROM follows WHERE is_pattern"))
    names = {
        *replica.flows(),
        *(name for name, nodes in ledger.held[CLOUD].items() if nodes and matches(name, patterns)),
    }
    return sorted(filter(membership.certificate.may_read, names - {FLEET_FLOW}))


def check(fleet: Fleet) -> None:
    """The fleet has been mended."""
    if settle(fleet, SETTLE_S):
        _check_silence(fleet)
    ledger = fleet._ledger
    synced = {name: [] for name in fleet.devices} | {
        name: _synced_flows(fleet._device(name), ledger) for name in _members(fleet)
    }
    found: dict[str, set[str]] = {}
    for name in fleet.cloud.flows():
        for branch in fleet.cloud.flow(name).branches():
            reader = fleet.cloud.flow(name, branch)
            state = _check_branch(reader, CLOUD, found, ledger)
            expected = _fingerprint(state)
            for device in (device for device, flows in synced.items() if name in flows):
                other = _reader(fleet, device, name, branch)
                if other is None or _fingerprint(other.get()) != expected:
                    ledger.violate(CONVERGENCE, f"{device} and the aggregator read {name!r} ({branch}) differently")
    for device in fleet.devices:
        for name in fleet[device].flows():
            for branch in () if name in synced[device] else fleet[device].flow(name, create=False).branches():
                if private := _reader(fleet, device, name, branch):
                    _check_branch(private, device, found, ledger)
    _check_writes(ledger, synced, found)
    for name, host in fleet._hosts.items():
        ledger.revocations.check(name, host.store, fleet[name].flows())
        ledger.erasures.check(name, host.store, host.folder, fleet[name].flows())
        try:
            fleet[name].verify()
        except StorageError as error:
            ledger.violate(AUTHENTICITY, f"{name} does not verify: {error}")


def _check_writes(ledger: Ledger, synced: dict[str, list[str]], found: dict[str, set[str]]) -> None:
    revoked = ledger.revocations.revoked(CLOUD)
    for node, (device, flow, time_s) in ledger.writes.items():
        shared = device == CLOUD or flow in synced[device] or node in ledger.held[CLOUD][flow]
        keeper = CLOUD if shared else device
        if node.hex() in found.get(keeper, ()) or node in ledger.destroyed:
            continue
        if node in ledger.held[keeper][flow] and node not in ledger.revocations.judge(keeper, flow).admitted:
            continue  # rightly set aside
        holders = {ledger.keys[name] for name in ledger.keys if node in ledger.held[name][flow]}
        if node in ledger.wiped[device] and holders and holders <= revoked:
            continue  # its last copies are where nobody will take them from
        detail = f"{keeper} lacks {node.hex()[:12]}, written to {flow!r} by {device} at {time_s:.1f} s"
        ledger.violate(DURABILITY, detail)


def _reader(fleet: Fleet, device: str, flow: str, branch: str) -> FlowReader | None:
    if flow not in fleet[device].flows():
        return None
    handle = fleet[device].flow(flow, create=False)
    return handle if branch == MAIN else handle.branch(branch) if branch in handle.branches() else None


def _check_branch(reader: FlowReader, machine: str, found: dict[str, set[str]], ledger: Ledger) -> State:
    state = reader.get()
    nodes = reader.history(state.id)
    found.setdefault(machine, set()).update(node.id for node in nodes)
    ledger.erasures.check_untouched(machine, reader.name, nodes)
    for invariant, reason in broken_rules(nodes, state):
        ledger.violate(invariant, f"in {reader.name!r} ({reader.branch_name}) {reason}")
    return state


def _fingerprint(state: State) -> object:
    conflicts = {path: [(one.node, spell(one.value)) for one in sides] for path, sides in state.conflicts.items()}
    return state.id, spell(state.to_dict()), conflicts


def _check_silence(fleet: Fleet) -> None:
    ledger, wires = fleet._ledger, {name: fleet._device(name).port.wire for name in _members(fleet)}
    fleet.run(2 * MAX_HELD_BACK_S)  # stragglers may still prompt a question, or bring a node that was thought lost
    if not settle(fleet, SETTLE_S):
        return
    nodes, before = len(ledger.headers), {name: wire.messages[UP] for name, wire in wires.items()}
    fleet.run(SILENCE_S)
    if len(ledger.headers) != nodes:
        ledger.violate(SILENCE, f"{len(ledger.headers) - nodes} nodes appeared though nobody was writing")
    for name, wire in wires.items():
        if (sent := wire.messages[UP] - before[name]) > MAX_IDLE_REQUESTS:
            ledger.violate(SILENCE, f"{name} sent {sent} requests in {SILENCE_S:g} s with nothing to say")
