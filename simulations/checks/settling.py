"""Whether all that can sync has: with the aggregator, and among the devices that it is out of reach of."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

from ...proto.errors import DiskFull
from ...proto.names import FLEET_FLOW, matches
from ...sync.protocol.device import DeviceSync
from ..ledger.record import CLOUD, Ledger
from ..observing import awaited_chunks, held_chunks, incomplete_nodes, is_evicted, left_flows
from ..scheduler import Crashed
from ..violations import CONVERGENCE
from ..world.hosts import DeviceHost, Host
from ..world.network import Site
from ..world.world import World

OPERATOR_S = 120.0
"""After waiting this long, the operator confirms a restore that most members have not reported on."""


def settle(world: World, timeout_s: float) -> bool:
    start_s = world.now
    while True:
        world.scheduler.run(min(max((world.now - start_s) / 4, 0.25), 10))
        if world.cloud.up and world.ledger.late:
            bring_in(world, {work.flow for work in world.aggregator.late_work()})
        reason = next(_unsettled(world), None)
        if reason is None:
            return True
        if world.now - start_s >= OPERATOR_S and world.cloud.up:
            confirm_restore(world)
            bring_in(world, _lacking_trimmed_records(world))
        if world.now - start_s >= timeout_s:
            world.ledger.violate(CONVERGENCE, f"after {timeout_s:g} s, {reason.replace(str(world.root), '')}")
            return False


def confirm_restore(world: World) -> bool:
    """As the operator would. Returns whether the aggregator was holding its data back."""
    with suppress(DiskFull, Crashed):
        if world.aggregator.restore_status():
            world.aggregator.confirm_restore()
            world.cloud.note("restore confirmed")
            return True
    return False


def bring_in(world: World, flows: Collection[str]) -> None:
    """As the operator would, from the archive."""
    for flow in sorted(flows):
        with suppress(DiskFull, Crashed):
            if world.cloud.up:
                world.aggregator.bring_in(flow, [world.archive])


def _lacking_trimmed_records(world: World) -> set[str]:
    """The flows in which a device waits for records that a revoked key erased, and that only the archive has."""
    trimmed, hosts = world.ledger.trimmed[CLOUD], [host for host in map(world.host, members(world)) if host.up]
    flows = {world.ledger.headers[node].flow for node in trimmed}
    return {flow for flow in flows if any(trimmed & incomplete_nodes(host.store, flow) for host in hosts)}


def members(world: World) -> list[str]:
    """The devices that the aggregator has not revoked."""
    revoked = world.ledger.revocations.revoked(CLOUD)
    return [name for name in world.devices if world.ledger.keys.get(name) not in revoked]


def synced_flows(host: DeviceHost, ledger: Ledger, source: str = CLOUD) -> list[str]:
    """The flows that the device holds, or follows and `source` holds, within its certificate."""
    replica = host.replica
    membership = replica.internal.syncer.known_membership if replica else None
    if replica is None or membership is None:
        return []
    patterns = tuple(text for (text,) in replica.host.database.rows("SELECT text FROM follows WHERE is_pattern"))
    followed = (name for name, nodes in ledger.held[source].items() if nodes and matches(name, patterns))
    names = {*replica.flows(), *followed} - {FLEET_FLOW, *left_flows(host.store)}
    if source == CLOUD:  # what a restore took from the aggregator cannot come back from a base
        names -= {ledger.headers[node].flow for node in ledger.trimmed[host.name] - ledger.nodes_of(CLOUD)}
    return sorted(filter(membership.certificate.may_read, names))


def _stays_unavailable(host: Host) -> bool:
    return host.disk.full or (not host.up and host.down_s == math.inf)


def links(host: DeviceHost) -> list[DeviceSync]:
    return [one.machine for one in host.port.connections if isinstance(one.machine, DeviceSync)]


def _unsettled(world: World) -> Iterator[str]:
    """What keeps the fleet from being in sync, among the devices that can sync now or will be able to unaided."""
    cloud, member_names = world.cloud, set(members(world))
    sites: defaultdict[Site | None, list[DeviceHost]] = defaultdict(list)
    for host in map(world.device, world.devices if world.broker.running else ()):
        if not host.live or _stays_unavailable(host) or (host.port.wire.unusable and host.name not in world.flapping):
            continue
        if not host.up:
            yield f"{host.name} is down"
        elif host.port.site or (not cloud.up and _stays_unavailable(cloud)):
            sites[host.port.site] += [host] * (host.peers and bool(links(host)))
        elif not cloud.up:
            yield "the aggregator is down"
        elif host.name in member_names and not cloud.disk.full:
            for link in links(host):
                trouble = link.session.requests.error or next(iter(link.session.tasks.blocked.values()), None)
                why = f" ({trouble})" if trouble else ""
                if not link.session.idle:
                    yield f"{host.name} is still busy{why}"
                flows = synced_flows(host, world.ledger)
                yield from (reason + why for reason in _differences(host, cloud, flows, world.ledger))
    for hosts in sites.values():
        yield from _unsettled_site(hosts, world.ledger)


def _unsettled_site(hosts: list[DeviceHost], ledger: Ledger) -> Iterator[str]:
    revoked = {key for host in hosts for key in ledger.revocations.revoked(host.name)}
    hosts = [host for host in hosts if ledger.keys[host.name] not in revoked]
    evicted = {flow for host in hosts for flow in host.store.store.names() if is_evicted(host.store, flow)}
    # Only the aggregator can give a base, or what lies below one.
    evicted.update(ledger.headers[node].flow for host in hosts for node in ledger.trimmed[host.name])
    evicted.update(flow for host in hosts for flow in left_flows(host.store))
    # Devices with the same rights always share a hub. It is enough to compare each with the first that has the flow.
    first: dict[tuple[object, str], DeviceHost] = {}
    for host in hosts:
        for flow in FLEET_FLOW, *host.store.store.names():
            if ledger.held[host.name][flow] and host.asked_for(flow):
                first.setdefault((_rights(host), flow), host)
                first.setdefault((("*",), flow), host)
    for host in hosts if hosts[1:] else ():
        if not all(link.peers.idle for link in links(host)):
            yield f"{host.name} is still busy with its peers"
        for (rights, flow), other in first.items():
            if other is host or rights != _rights(host) or flow in evicted:
                continue
            if flow == FLEET_FLOW or (flow in synced_flows(host, ledger, other.name) and matches(flow, _rights(other))):
                yield from _differences(host, other, [flow], ledger)


def _rights(host: DeviceHost) -> tuple[str, ...]:
    return links(host)[0].own.certificate.read


def _differences(host: DeviceHost, other: Host, flows: list[str], ledger: Ledger) -> Iterator[str]:
    name = "the aggregator" if other.name == CLOUD else other.name
    for flow in FLEET_FLOW, *flows:
        here, there = ledger.held[host.name][flow], ledger.held[other.name][flow]
        if is_evicted(host.store, flow):  # it need not come back, but what a peer has brought must go up
            there = there & here
        elif here == there:
            lacking = incomplete_nodes(host.store, flow) ^ incomplete_nodes(other.store, flow)
            if lacking and other.name == CLOUD:
                yield f"only one of {host.name} and {name} has the records of {len(lacking)} nodes of {flow!r}"
        if here != there:
            yield f"{host.name} lacks {len(there - here)} nodes of {flow!r}, and {name} {len(here - there)} of its"
    flows = [flow for flow in flows if not is_evicted(host.store, flow)]
    for one, another in (host, other), (other, host):
        awaited = {chunk for chunk in awaited_chunks(one.store.database.rows) if chunk[0] in flows}
        if awaited and (there_now := awaited & held_chunks(another.store.database.rows)):
            yield f"{one.name} waits for {len(there_now)} chunks that {another.name} holds"
