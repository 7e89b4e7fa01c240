"""The aggregator's answers to a device that wants a base, and the nodes between that and what it had."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain

from ....proto.errors import Evicted, LimitExceeded, PeerError, UnknownFlow
from ....proto.message_bodies import BaseReply, BaseRequest, Depth, PastReply, PastRequest
from ....proto.parcels import Parcel
from ...graph.ancestry import NEVER, Heads, size, spans_after, top_generation
from ...storage.staging_area import StagingArea
from ..host import Host
from ..open_flow import OpenFlow
from ..parcels import NODE_OVERHEAD_BYTES, offer_nodes, offer_pieces
from .cuts import Cut, Plan, plan, state_of

_PART_BYTES = 128 << 10
_ADVANCES = 4
_KEPT_BASES = 16
"""Of one flow, for the devices that are in the middle of one."""


def answer_base(host: Host, request: BaseRequest, room_bytes: int) -> BaseReply:
    with host.database.lock:
        if (flow := host.find(request.flow)) is None:
            if request.holds:
                raise UnknownFlow(f"the aggregator does not have the flow {request.flow!r}")
            return BaseReply(not request.reads)
        staged = StagingArea(host.database, flow.number)
        number, at = divmod(request.offset, _PART_BYTES)
        if request.base and (part := staged.get(request.base, number)):
            return BaseReply(True, request.base, offset=request.offset, data=part[at : at + room_bytes])
        if request.depth < Depth.WHOLE and not _is_worked_out(flow):
            return BaseReply(True, offset=1)
        reply, sealed = _new_base(host, flow, request)
    if len(sealed) > room_bytes:
        with host.database.write(durable=False, flows=[flow.name]):
            host.refresh(flow)
            if flow.revision != int.from_bytes(reply.base[8:]):
                return answer_base(host, request, room_bytes)  # it may hold what was erased meanwhile
            for name in staged.names()[: 1 - _KEPT_BASES]:
                staged.remove(name)
            for number, start in enumerate(range(0, len(sealed), _PART_BYTES)):
                staged.put(reply.base, number, sealed[start : start + _PART_BYTES])
    return reply._replace(data=sealed[:room_bytes])


def _is_worked_out(flow: OpenFlow) -> bool:
    """A flow that nobody has read here is replayed over many requests, so that other devices get their turns."""
    tallest = max(map(flow.heads, flow.branches()), key=top_generation, default=())
    with suppress(Evicted):
        return any(flow.engine.advance(tallest) for _ in range(_ADVANCES))
    return True


def _new_base(host: Host, flow: OpenFlow, request: BaseRequest) -> tuple[BaseReply, bytes]:
    holds = known_tips(host, flow, request.holds)
    reads = [state_of(flow, state_id) for state_id in request.reads]
    if None in reads and flow.trims:
        raise flow.trimmed()
    if None in reads:
        return BaseReply(False), b""
    wanted = [state for state in reads if state]
    found = _plan(host, flow, request, holds, wanted)
    if found and request.is_optional and not flow.trims:
        missed = flow.graph.unseen({line.last for line in found.base.lines}, holds)
        found = found if size(missed) > host.environment.tuning.base_slack else None
    target = [*holds, *chain(*wanted)]
    if found is None:
        return BaseReply(True, target=list(map(flow.id_of, flow.graph.reduce(target)))), b""
    base, fleet = found.base, host.signer.key
    sealed = base.seal(
        host.signer, flow.name, [one.sealed for key in base.writers for one in host.store.certificates(fleet, key)]
    )
    floor = {line.last for line in base.lines}.difference(at for line in base.lines for at in line.parents)
    target += chain(floor, *(state.heads for state in base.states))
    name = (int(host.environment.clock()) % (1 << 32)).to_bytes(4) + host.environment.random(4)
    floor_ids, target_ids = (sorted(map(flow.id_of, some)) for some in (floor, flow.graph.reduce(target)))
    return BaseReply(True, name + flow.revision.to_bytes(8), len(sealed), 0, b"", floor_ids, target_ids), sealed


def known_tips(host: Host, flow: OpenFlow, nodes: Sequence[bytes]) -> list[int]:
    """A device drops these and their ancestors for the base, so each must be here, or have been trimmed."""
    positions = {node: flow.position_of(node) for node in nodes}
    if not all(position or host.listener.has_trimmed(flow, node) for node, position in positions.items()):
        raise PeerError(f"the aggregator lacks nodes of flow {flow.name!r} that it had acknowledged")
    return list(filter(None, positions.values()))


def _plan(host: Host, flow: OpenFlow, request: BaseRequest, holds: list[int], reads: list[Heads]) -> Plan | None:
    writes = [state for state_id in request.writes if (state := state_of(flow, state_id)) is not None]
    pinned = [(branch, state) for branch, state_id in request.pinned if (state := state_of(flow, state_id))]
    outside = list(filter(None, map(flow.position_of, request.outside)))
    present = Cut(
        None, request.generation, outside=outside, reads=reads, writes=writes, pinned=pinned, named=holds, slack=False
    )
    before_ms = host.environment.clock() * 1000 - request.keep_ms if request.keep_ms else None
    kept = present._replace(before_ms=before_ms, slack=True)
    cuts = {
        Depth.KEPT: [kept],
        Depth.PRESENT: [present],
        Depth.BELOW_ALL: [kept._replace(within=[*reads, *writes, *([holds] if holds else [])])],
    }.get(Depth(request.depth), [])
    if flow.trims:  # it has no root to start from
        cuts += [
            present._replace(within=[next(iter(flow.base_states), ())]),
            present,
            present._replace(pinned=(), generation=NEVER),
        ]
    for cut in cuts:
        with suppress(Evicted, LimitExceeded):
            if found := plan(host, flow, cut):
                return found
    if flow.trims:
        raise flow.trimmed()
    return None


def answer_past(host: Host, request: PastRequest, room_bytes: int) -> PastReply:
    with host.database.lock:
        flow = host.existing(request.flow)
        if request.wants:
            return PastReply(offer_pieces(flow, request.wants, room_bytes).parcel, True)
        spans = flow.graph.unseen(_positions(flow, request.target), _positions(flow, request.floor))
        if request.after:
            spans = spans_after(flow.graph, spans, _positions(flow, [request.after])[0])
        for first, last in flow.graph.in_order(spans)[: room_bytes // NODE_OVERHEAD_BYTES]:
            while flow.node(last).signature is None:  # a run cannot be split
                last += 1
            spans[first >> 32] = first, last
        if not spans:
            return PastReply(Parcel.empty(), False)
        offer = offer_nodes(host, flow, host.signer.key, spans, room_bytes)
        return PastReply(offer.parcel, offer.more)


def _positions(flow: OpenFlow, nodes: Iterable[bytes]) -> list[int]:
    positions = [flow.position_of(node) or 0 for node in nodes]
    if not all(positions):
        raise flow.trimmed()
    return positions
