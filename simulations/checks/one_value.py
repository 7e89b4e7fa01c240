"""One state id has one value, on all machines that have heard of the same erasures. It holds at any moment."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress

from ...edge import State
from ...proto.errors import Evicted, StorageError
from ...proto.nodes import NodeKind
from ...sync.flow.branch import ROOT
from ..ledger.record import Ledger
from ..observing import ELSEWHERE, is_evicted, is_unreadable, observed, shown
from ..violations import ONE_VALUE
from ..world.hosts import Host
from ..world.world import World
from .merge_rules import exact_bytes


def check_states(world: World, in_the_end: bool = False) -> None:
    """Every machine reads the present state of every other, if it holds its nodes. It may raise, but not differ.

    In the end the aggregator also reads all that was read from a base, so that each such state meets the whole history.
    """
    ledger, holders = world.ledger, defaultdict[str, list[Host]](list)
    for host in world.hosts.values():
        for flow in host.store.store.names() if host.up else ():
            if not is_evicted(host.store, flow):
                holders[flow].append(host)
    for flow, hosts in holders.items():
        erase_nodes = {
            node for node, header in ledger.headers.items() if header.flow == flow and header.kind == NodeKind.ERASE
        }
        alike = defaultdict[frozenset[bytes], list[Host]](list)
        for host in hosts:
            if (known := _erasures_in_force(ledger, host.name, flow, erase_nodes)) is not None:
                alike[known].append(host)
        for known, group in alike.items():
            present = {one for host in group for one in _present_states(host, flow)}
            if group[1:] or ledger.has_base(group[0].name, flow):
                for state_id in sorted(present):
                    _compare(ledger, group, (flow, known, state_id))
            for reading in list(ledger.readings) if in_the_end and world.cloud in group else ():
                if reading[:2] == (flow, known) and reading[2] not in present:
                    _compare(ledger, [world.cloud], reading)


def _erasures_in_force(ledger: Ledger, machine: str, flow: str, erase_nodes: set[bytes]) -> frozenset[bytes] | None:
    """None if it lacks one that it would obey, since nodes with erased records can arrive before their erase node."""
    held, revoked = ledger.held[machine][flow], ledger.revocations.revoked(machine)
    if any(ledger.headers[node].author not in revoked for node in erase_nodes - held):
        return None
    return frozenset((erase_nodes & held) - ledger.revocations.judge(machine, flow).flagged if erase_nodes else ())


def _present_states(host: Host, flow: str) -> list[str]:
    with suppress(Evicted), observed(host.store, flow) as reader:
        stored = reader.internal.flow
        return [
            "+".join(sorted(stored.id_of(at).hex() for at in stored.heads(one))) or ROOT for one in reader.branches()
        ]
    return []  # its base is void


def _compare(ledger: Ledger, hosts: list[Host], reading: tuple[str, object, str]) -> None:
    flow, _, state_id = reading
    is_kept = any(ledger.has_base(host.name, flow) for host in hosts)
    first = ledger.readings.setdefault(reading, {}) if is_kept else ledger.readings.get(reading, {})
    read = {}
    for host in hosts:
        if ledger.held[host.name][flow].issuperset(map(bytes.fromhex, state_id.split("+"))):
            with suppress(Evicted, StorageError), observed(host.store, flow) as reader:
                read[host.name] = shown(reader.get(state_id))
    for name, values in read.items():
        for key in {key for other in (first, *read.values()) for key in other}:
            if (value := values.get(key)) is not ELSEWHERE and not is_unreadable(value):
                other, expected = first.setdefault(key, (name, encoded := key in values and exact_bytes(value)))
                if encoded != expected:
                    ledger.violate(
                        ONE_VALUE, f"{other} and {name} read the state {state_id[:12]} of {flow!r} differently"
                    )


def fingerprint(state: State) -> tuple[object, ...]:
    values = {
        key: value is ELSEWHERE or is_unreadable(value) or exact_bytes(value) for key, value in shown(state).items()
    }
    conflicts = state.conflicts
    if is_unreadable([one.value for sides in conflicts.values() for one in sides]):
        return state.id, values  # with one tensor missing no other is fetched, so machines show different sides
    return (
        state.id,
        values,
        {path: [(one.node, exact_bytes(one.value)) for one in conflicts[path]] for path in conflicts},
    )
