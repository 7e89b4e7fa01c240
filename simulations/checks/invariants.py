"""Judging a fleet from outside: by the ledger, by the wires, and by what the public API returns."""

from __future__ import annotations

from collections import defaultdict

from ...edge import Flow, State
from ...proto.errors import Evicted, StorageError, UnknownFlow
from ...sync.flow.branch import Branch
from ...sync.flow.reader import FlowReader
from ..ledger.record import CLOUD, Ledger
from ..observing import (
    awaited_chunks,
    held_chunks,
    incomplete_nodes,
    is_evicted,
    observed,
)
from ..violations import ACKNOWLEDGEMENT, AUTHENTICITY, CONVERGENCE, DURABILITY, ONLY_COPY, ONLY_ITS_OWN, SILENCE
from ..world.hosts import DeviceHost, Host
from ..world.wires import MAX_HELD_BACK_S, UP
from ..world.world import World
from .merge_rules import broken_rules
from .one_value import check_states, fingerprint
from .settling import bring_in, confirm_restore, links, members, settle, synced_flows

SETTLE_S = 3600.0
SILENCE_S = 60.0
MAX_IDLE_REQUESTS = 5
"""From one device in that time: the heartbeats, whose gaps double."""


def check_delivery(host: DeviceHost, ledger: Ledger, now: float) -> None:
    """Run after every message that a device receives."""
    if any(link.session.requests.error is None for link in links(host)):
        host.in_touch_s = now
    unsent = {flow: len(nodes) for flow, nodes in ledger.never_uploaded[host.name].items() if nodes}
    if unsent and host.up and host.replica:
        admitted = host.replica.status().unacknowledged
        for flow, nodes in unsent.items():
            if admitted.get(flow, 0) < nodes:
                detail = (
                    f"{host.name} was told that nodes of {flow!r} are safe, and the aggregator never committed them"
                )
                ledger.violate(ACKNOWLEDGEMENT, detail)


def check(world: World) -> None:
    """Call it once every fault has ended."""
    ledger = world.ledger
    settled = settle(world, SETTLE_S)
    # A fleet can be in sync while a restored aggregator still refuses the fetches that reading on demand needs.
    if settled and confirm_restore(world):
        settled = settle(world, SETTLE_S)
    if settled and (ledger.trimmed[CLOUD] or world.aggregator.retention()):
        settled = _end_retention(world)
    if settled:
        _give_up_lost_records(world)
        _check_silence(world)
    check_states(world, in_the_end=True)
    if ledger.trimmed[CLOUD]:  # the rest needs its whole history
        return ledger.violate(CONVERGENCE, "the aggregator's trimmed history did not come back")
    synced: dict[str, list[str]] = {name: [] for name in world.devices}
    synced.update({name: synced_flows(world.device(name), ledger) for name in members(world)})
    handles = _fetch_evicted(world, synced)
    _check_chunks(world)
    _check_nothing_is_relayed(world)
    found: defaultdict[str, set[str]] = defaultdict(set)
    for name in world.aggregator.flows():
        for branch in world.aggregator.flow(name).branches():
            expected = fingerprint(_check_branch(world.cloud, name, branch, found[CLOUD], ledger))
            for device, handle in handles[name].items():
                read = fingerprint(FlowReader(Branch(handle.internal.host, handle.internal.flow, branch)).get())
                if read != expected:
                    ledger.violate(CONVERGENCE, f"{device} and the aggregator read {name!r} ({branch}) differently")
    present = {
        name: [flow for flow in host.store.store.names() if not is_evicted(host.store, flow)]
        for name, host in world.hosts.items()
    }
    for device in world.devices:
        for name in sorted(set(present[device]) - set(synced[device])):
            with observed(world.host(device).store, name) as reader:
                # It is revoked or cut off by a restore, and cannot fetch what it lacks.
                if incomplete_nodes(world.host(device).store, name) or ledger.has_base(device, name):
                    found[device].update(node.hex() for node in ledger.held[device][name])
                    continue
                for branch in reader.branches():
                    _check_branch(world.host(device), name, branch, found[device], ledger)
    _check_writes(ledger, synced, found)
    for name, host in world.hosts.items():
        ledger.deletions.check(name)
        ledger.revocations.check(name, host.store, present[name])
        ledger.erasures.check(name, host.store, host.folder, present[name], world.cloud.store)
        try:
            (world.aggregator if name == CLOUD else world.replica(name)).verify()
        except StorageError as error:
            if name != CLOUD and name not in members(world) and "that a revoked key erased" in str(error):
                continue
            ledger.violate(AUTHENTICITY, f"{name} does not verify: {error}".replace(str(world.root), ""))


def _end_retention(world: World) -> bool:
    """The archive must give back all that was trimmed, and the rest is judged by that whole history."""
    check_states(world)
    for policy in world.aggregator.retention():
        world.aggregator.retain(policy.pattern, None)
    bring_in(world, {world.ledger.headers[node].flow for node in world.ledger.trimmed[CLOUD]})
    return settle(world, SETTLE_S)


def _give_up_lost_records(world: World) -> None:
    """As the operator would, where a revoked key's erasure has reached every member's copy of a record."""
    cloud, ledger = world.cloud.store, world.ledger
    for name in world.aggregator.flows():
        if lost := incomplete_nodes(cloud, name):
            for device in members(world):
                for node in lost & ledger.held[device][name] - incomplete_nodes(world.host(device).store, name):
                    detail = f"{device} has the records of {node.hex()[:12]} that the aggregator waits for"
                    ledger.violate(CONVERGENCE, detail)
            world.faults["records lost to a revoked key"] += 1
            world.aggregator.erase_missing(name)
            settle(world, SETTLE_S)


def _fetch_evicted(world: World, synced: dict[str, list[str]]) -> defaultdict[str, dict[str, Flow]]:
    """Open every flow, which fetches those that were evicted. The handles keep them from being evicted again."""
    ledger, start_s = world.ledger, world.now
    handles: defaultdict[str, dict[str, Flow]] = defaultdict(dict)
    for device, flows in synced.items():
        for name in flows:
            try:
                handles[name][device] = world.replica(device).flow(name, create=False)
            except (Evicted, UnknownFlow) as error:
                lost = ledger.wiped[device] - ledger.held[CLOUD][name]
                if not any(ledger.headers[node].flow == name for node in lost):
                    ledger.violate(CONVERGENCE, f"{device} cannot open {name!r}: {error}")
    if world.now != start_s:
        settle(world, SETTLE_S)
    return handles


def _check_nothing_is_relayed(world: World) -> None:
    """A revoked device cannot learn that the aggregator has what it holds for others."""
    for host in map(world.device, members(world)):
        held = {flow for flow, nodes in world.ledger.held[host.name].items() if nodes}
        held.update(world.replica(host.name).flows(), (flow for flow, _ in held_chunks(host.store.database.rows)))
        for flow in sorted(flow for flow in held if not host.asked_for(flow)):
            world.ledger.violate(ONLY_ITS_OWN, f"{host.name} still has {flow!r}, which it never opened or followed")


def _check_chunks(world: World) -> None:
    """The aggregator may lack only large values that a restore or an erasure destroyed, or that cannot be sent."""
    lacking = awaited_chunks(world.cloud.store.database.rows)
    if lacking:
        world.faults["large value lost with its only copy"] += len({flow for flow, _ in lacking})
    for name in world.devices if lacking else ():
        synced = synced_flows(world.device(name), world.ledger) if name in members(world) else []
        lacking -= {chunk for chunk in held_chunks(world.host(name).store.database.rows) if chunk[0] not in synced}
    for flow in sorted({flow for flow, _ in lacking - world.ledger.wiped_chunks}):
        if not world.ledger.erasures.withdrawn(CLOUD, flow):
            world.ledger.violate(ONLY_COPY, f"nobody has a large value of {flow!r}, and no restore destroyed it")


def _check_writes(ledger: Ledger, synced: dict[str, list[str]], found: dict[str, set[str]]) -> None:
    revoked, destroyed = ledger.revocations.revoked(CLOUD), ledger.destroyed_writes()
    for node, (device, flow, time_s) in ledger.writes.items():
        shared = device == CLOUD or flow in synced[device] or node in ledger.held[CLOUD][flow]
        keeper = CLOUD if shared else device
        if node.hex() in found.get(keeper, ()) or node in destroyed or node in ledger.deletions.given_up:
            continue
        if node in ledger.held[keeper][flow] and node not in ledger.revocations.judge(keeper, flow).admitted:
            continue  # rightly set aside
        holders = [name for name in ledger.keys if node in ledger.held[name][flow]]
        stored = (ledger.stored(name, flow) for name, key in ledger.keys.items() if key not in revoked)
        lost = ledger.with_ancestors(ledger.headers.keys() & {node}).difference(ledger.held[CLOUD][flow], *stored)
        stuck = (ledger.keys[name] in revoked or lost & ledger.trimmed[name] for name in holders)
        if node in ledger.wiped[device] and holders and all(stuck):
            continue  # its last copies are with revoked devices, or build on trimmed history that nobody has
        detail = f"{keeper} lacks {node.hex()[:12]}, written to {flow!r} by {device} at {time_s:.1f} s"
        ledger.violate(DURABILITY, detail)


def _check_branch(host: Host, flow: str, branch: str, found: set[str], ledger: Ledger) -> State:
    with observed(host.store, flow, branch) as reader:
        state = reader.get()
        nodes = reader.history(state.id)
        found.update(node.id for node in nodes)
        ledger.erasures.check_untouched(host.name, flow, nodes)
        for invariant, reason in broken_rules(nodes, state):
            ledger.violate(invariant, f"in {flow!r} ({branch}) {reason}")
    return state


def _check_silence(world: World) -> None:
    ledger, wires = world.ledger, {name: world.device(name).port.wire for name in world.devices}
    world.scheduler.run(
        2 * MAX_HELD_BACK_S
    )  # late messages may still prompt a question, or bring a node that was thought lost
    if not settle(world, SETTLE_S):
        return
    nodes, before = len(ledger.headers), {name: wire.messages[UP] for name, wire in wires.items()}
    world.scheduler.run(SILENCE_S)
    if len(ledger.headers) != nodes:
        ledger.violate(SILENCE, f"{len(ledger.headers) - nodes} nodes appeared though nobody was writing")
    # While a large value is missing, each heartbeat also asks about its flow and its chunks.
    # The same goes for history that a restore took from the aggregator and that a device has trimmed.
    is_lost = any(nodes - ledger.nodes_of(CLOUD) for nodes in list(ledger.trimmed.values()))
    most = MAX_IDLE_REQUESTS * (3 if is_lost or awaited_chunks(world.cloud.store.database.rows) else 1)
    for name, wire in wires.items():
        if (sent := wire.messages[UP] - before[name]) > most:
            ledger.violate(SILENCE, f"{name} sent {sent} requests in {SILENCE_S:g} s with nothing to say")
