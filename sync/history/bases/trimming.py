"""Shortening a history in place, while it is being read and written.

One short transaction makes the log start from a new base. The nodes that stay keep their positions, and no state reads
differently, so handles and states go on as they are. The trimmed nodes' rows then go in small steps.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress

from ....proto.bases import Base
from ....proto.errors import Evicted
from ....proto.names import FLEET_FLOW
from ....proto.nodes import SealedNode
from ....proto.packing import pack
from ...graph.ancestry import GENERATION, NEVER, Spans, size, top_generation
from ...storage.chunks import Held, Trimmed
from ...storage.flow_log import chunks_of
from ...storage.held_base import save_base
from ...storage.nodes import PACK_NODES
from ..host import Host
from ..open_flow import OpenFlow
from .cuts import Cut, plan

_REPLAYED_NODES = 1024
"""With more nodes left than this, the base holds the present too, which spares working it out again."""
_SMALL_BASE_BYTES, _BASE_BYTES_PER_NODE = 16 << 10, 1 << 10
_NODES_AT_ONCE = 128
_GIVE_WAY_S = 0.0002
"""Between steps. A thread that takes the lock again at once would keep it from those that wait."""


def replay(host: Host, flow: OpenFlow, cut: Cut) -> None:
    """Work out the states up to about the cut, and then the present, in short steps. Writers wait for the rest."""
    with host.database.lock:
        firsts = [first & GENERATION for first, _ in flow.held(flow.graph.unseen(flow.tips())).values()]
        top = top_generation(flow.tips())
        cached = flow.database.value("SELECT max(generation) FROM snapshots WHERE flow = ?", flow.number) or 0
        known = max([cached, *map(top_generation, flow.base_states)])
    step = max(_NODES_AT_ONCE, len(firsts) // 8)  # each step walks the lines above it
    generation, highest = min(firsts, default=top), min([cut.generation, *map(top_generation, cut.within)])
    while (generation := generation + step) < top:
        with host.database.lock, suppress(Evicted):
            host.refresh(flow)
            for heads in map(flow.heads, flow.branches()):
                flow.engine.root(state := flow.graph.without(heads, flow.graph.unseen(heads, floor=generation)))
                is_newer = cut.before_ms is not None and any(flow.header(at).time_ms > cut.before_ms for at in state)
                if is_newer or generation > highest:
                    generation = max(generation, known)
        time.sleep(_GIVE_WAY_S)


def trim(host: Host, flow: OpenFlow, cut: Cut, least_nodes: int = 1, if_cheap: bool = False) -> int:
    """Returns how many nodes went: none if they are too few, or if the present would need them. `sweep` must follow."""
    nested = host.database.is_writing()  # then it is for the caller to catch Trimmed, and so to roll back
    with suppress(*([] if nested else [Trimmed])), host.database.write(durable=False, flows=[flow.name]):
        host.refresh(flow)
        if flow.evicted or flow.name == FLEET_FLOW:
            return 0
        last_reads = host.last_reads(flow)
        cut = cut._replace(writes=[*cut.writes, *filter(None, last_reads)])
        held = size(flow.held(flow.graph.unseen(flow.tips())))
        if held < least_nodes or (found := plan(host, flow, cut)) is None:
            return 0
        if (count := size(gone := flow.held(found.spans))) < least_nodes:
            return 0
        if held - count > _REPLAYED_NODES:
            found = plan(host, flow, cut, [*map(flow.heads, flow.branches()), *last_reads]) or found
        if if_cheap and not _is_cheap(found.base, count):
            return 0
        _switch(flow, found.base, gone)
        flow.check_present()
        return count
    return 0


def _is_cheap(base: Base, count: int) -> bool:
    """Writing a base costs its size, so it must not be done for each few nodes of a long list."""
    return len(pack(base)) <= _SMALL_BASE_BYTES + _BASE_BYTES_PER_NODE * count


def _switch(flow: OpenFlow, base: Base, gone: Spans) -> None:
    database, number = flow.database, flow.number
    kept = {line.start >> 32 for line in base.lines}
    before = set(flow.base.lasts if flow.base else ()).union(gone)
    rest = [flow.graph.segment(one) for one in sorted(flow.graph.unseen(flow.tips())) if one not in before]
    database.run_many("DELETE FROM segments WHERE flow = ? AND id = ?", [(number, one) for one in before - kept])
    database.run_many("INSERT INTO unswept VALUES (?, ?, ?)", [(number, *span) for span in gone.values()])
    sql = "DELETE FROM warrants WHERE flow = ? AND erase_node BETWEEN ? AND ?"
    if base.warrants:
        database.run_many(sql, [(number, *span) for span in gone.values()])
    released = [chunk for chunk, _ in flow.base.content.chunks] if flow.base else []
    start_from(flow, base, flow.chunks.listed(Held.UNSENT, 0, NEVER))
    for segment in rest:  # their depths in the tree of anchors have changed
        flow.file_segment(flow.graph.placed(*segment[:5]))
    flow.head_table.count_segments(len(kept) + len(rest))
    flow.chunks.release(released)
    flow.chunks.drop_unused(released)


def start_from(flow: OpenFlow, base: Base, unsent: Iterable[tuple[int, bytes]]) -> None:
    """In the caller's transaction: store a base and its lines. It holds on to the chunks that are still to be sent."""
    base = base._replace(chunks=list(({chunk: True for _, chunk in unsent} | dict(base.chunks)).items()))
    flow.chunks.use(dict(base.chunks), acknowledged=True)
    save_base(flow.database, flow.number, flow.name, base)
    flow.state_cache.delete_all()
    flow.forget()
    for line in base.lines:
        flow.file_segment(flow.graph.placed(line.start, line.parents, None, NEVER, line.anchor))


def sweep(host: Host) -> None:
    """Delete the rows of trimmed nodes. It goes on where an earlier call, or a process that died, has left off."""
    database = host.database
    while name := database.value("SELECT name FROM flows WHERE id IN (SELECT flow FROM unswept) LIMIT 1"):
        with database.write(durable=False, flows=[name]):
            database.skip_zeroing()
            if flow := host.find(name):
                _sweep_some(flow, min(database.rows_at_once() or _NODES_AT_ONCE, _NODES_AT_ONCE))
        time.sleep(_GIVE_WAY_S)


def _sweep_some(flow: OpenFlow, most: int) -> None:
    database, number = flow.database, flow.number
    has_chunks = database.value("SELECT 1 FROM chunks WHERE flow = ? LIMIT 1", number)
    sql = "SELECT position, last FROM unswept WHERE flow = ? ORDER BY position LIMIT ?"
    for first, last in database.rows(sql, number, most):
        stop = min(last, first + min(most, PACK_NODES) - 1)
        removed = flow.nodes.remove(first, stop, flow.is_trimmed)
        for node in removed if has_chunks else ():
            _release(flow, node)
        database.run("DELETE FROM unswept WHERE flow = ? AND position = ?", number, first)
        if stop < last:
            database.run("INSERT INTO unswept VALUES (?, ?, ?)", number, stop + 1, last)
        if (most := most - max(len(removed), 1)) <= 0:
            return


def _release(flow: OpenFlow, node: SealedNode) -> None:
    chunks = chunks_of(node.body, flow.body(node, by_tag=True)[0])
    flow.chunks.release(chunks)
    flow.chunks.drop_unused(chunks)
