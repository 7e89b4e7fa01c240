"""One state id has one value, on all machines that have heard of the same erasures. It holds at any moment."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Any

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


def check_states(world: World) -> None:
    """Every machine reads the present state of every other, if it holds its nodes. It may raise, but not differ."""
    ledger, holders = world.ledger, defaultdict[str, list[Host]](list)
    for host in world.hosts.values():
        for flow in host.store.store.names() if host.up else ():
            if not is_evicted(host.store, flow):
                holders[flow].append(host)
    for flow, hosts in holders.items():
        erase_nodes = {
            node for node, header in ledger.headers.items() if header.flow == flow and header.kind == NodeKind.ERASE
        }
        alike = defaultdict[object, list[Host]](list)
        for host in hosts:
            if (known := _erasures_in_force(ledger, host.name, flow, erase_nodes)) is not None:
                alike[known].append(host)
        for group in alike.values():
            for state_id in sorted({one for host in group for one in _present_states(host, flow)}) if group[1:] else ():
                _compare(ledger, group, flow, state_id)


def _erasures_in_force(ledger: Ledger, machine: str, flow: str, erase_nodes: set[bytes]) -> frozenset[bytes] | None:
    """None if it lacks one that it would obey, since nodes with erased records can arrive before their erase node."""
    held, revoked = ledger.held[machine][flow], ledger.revocations.revoked(machine)
    if any(ledger.headers[node].author not in revoked for node in erase_nodes - held):
        return None
    return frozenset((erase_nodes & held) - ledger.revocations.judge(machine, flow).flagged if erase_nodes else ())


def _present_states(host: Host, flow: str) -> list[str]:
    with observed(host.store, flow) as reader:
        stored = reader.internal.flow
        return [
            "+".join(sorted(stored.id_of(at).hex() for at in stored.heads(one))) or ROOT for one in reader.branches()
        ]


def _compare(ledger: Ledger, hosts: list[Host], flow: str, state_id: str) -> None:
    first: dict[Any, tuple[str, object]] = {}  # for each key, who read it first, and what as
    read = {}
    for host in hosts:
        if ledger.held[host.name][flow].issuperset(map(bytes.fromhex, state_id.split("+"))):
            with suppress(Evicted, StorageError), observed(host.store, flow) as reader:
                read[host.name] = shown(reader.get(state_id))
    for name, values in read.items():
        for key in {key for other in read.values() for key in other}:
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
