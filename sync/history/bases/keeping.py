"""What a device trims: only what the aggregator has signed for, once it is older than the device wants to keep."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from ...graph.ancestry import GENERATION, NEVER, size, top_generation
from ...storage import sync_state
from ...storage.chunks import Trimmed
from ...storage.staging_area import WISH, StagingArea
from ..host import Host
from ..open_flow import OpenFlow
from ..shrinking.compaction import Compactor
from ..verification import acknowledged_tips
from .cuts import Cut, pinned_reads
from .trimming import replay, sweep, trim

EVERY_S = 10.0
"""How often a device looks for old history. Unasked, it also keeps at least that much, for reads that are under way."""
_LEAST_NODES = 64
_FETCHED_S = 600.0
"""History that a read has fetched stays for so long."""


def trim_acknowledged(
    host: Host, flow: OpenFlow, cut: Cut, least_nodes: int = 1, share: float = 1, heeds_pins: bool = True
) -> int:
    """At most that `share` of the generations that are held. Returns how many nodes went."""
    count = 0
    with host.database.lock:
        host.refresh(flow)
        held = {} if flow.evicted or _is_busy(host, flow) else flow.held(flow.graph.unseen(flow.tips()))
        if size(held) < least_nodes:
            return 0
        lowest, top = min(first & GENERATION for first, _ in held.values()), top_generation(flow.tips())
        generation = NEVER if share == 1 else lowest + int(share * (top - lowest))
        cut = cut._replace(generation=generation, within=[sync_state.shared_tips(flow)])
    replay(host, flow, cut)
    with suppress(Trimmed), host.database.write(durable=False):  # sync must not move the receipt meanwhile
        host.refresh(flow)
        if not (flow.evicted or _is_busy(host, flow)):
            signed = list(filter(None, map(flow.position_of, acknowledged_tips(flow, host.fleet))))
            shared = sync_state.shared_tips(flow)  # since it signed, the aggregator may have been found to lack some
            pinned = pinned_reads(host, flow) if heeds_pins else []
            last_reads = known_nodes(flow, (one.last_read_id for one in host.writers if one.flow is flow))
            cut = cut._replace(within=[signed, shared], pinned=pinned, named=[*signed, *shared, *last_reads])
            count = trim(host, flow, cut, least_nodes, if_cheap=True)
    sweep(host)
    return count


def known_nodes(flow: OpenFlow, state_ids: Iterable[str]) -> list[int]:
    """Those of these states' heads that are held, or that the base names."""
    nodes = {node for state_id in state_ids for node in state_id.split("+")} - {"root"}
    return sorted(at for node in nodes for at in flow.starting_with(node))


def _is_busy(host: Host, flow: OpenFlow) -> bool:
    """Whether a read is under way, or a new base on its way."""
    return bool(host.being_read or StagingArea(host.database, flow.number).get(WISH, 0))


class Keeper:
    """Holds each flow to its `keep_s`."""

    def __init__(self, host: Host) -> None:
        self._host, self._looked_at_s = host, -EVERY_S
        self._quiet: dict[str, tuple[float, float]] = {}  # for each flow, from when and how long to leave it alone

    def fetched(self, name: str) -> None:
        self._quiet[name] = self._host.environment.clock(), _FETCHED_S

    def trim(self, compactor: Compactor, at_once: bool) -> int:
        """Unless `at_once`, only when enough has aged, since each trim writes a whole base."""
        host, now_s, count = self._host, self._host.environment.clock(), 0
        if not at_once and abs(now_s - self._looked_at_s) < EVERY_S:
            return 0
        self._looked_at_s = now_s
        sweep(host)
        for name in host.store.names() if sync_state.keeps_any(host.database) else ():
            since_s, quiet_s = self._quiet.get(name, (now_s, 0))
            if (at_once or abs(now_s - since_s) >= quiet_s) and (
                keep_s := sync_state.keep_s(host.database, name)
            ) is not None:
                self._quiet[name] = now_s, keep_s / 8
                before_s = now_s - (keep_s if at_once else max(keep_s, EVERY_S))
                cut = Cut(None if at_once and not keep_s else 1000 * before_s)
                with compactor.flow(name) as flow:
                    count += trim_acknowledged(host, flow, cut, 1 if at_once else _LEAST_NODES)
        return count
