"""Dropping a flow from this device alone."""

from __future__ import annotations

from ..proto.errors import UnknownFlow, UsageError
from ..sync.history.host import Host
from ..sync.history.open_flow import OpenFlow
from ..sync.history.shrinking.compaction import is_acknowledged
from ..sync.history.shrinking.eviction import eviction_of
from ..sync.history.shrinking.removal import kept_error, remove_flow
from ..sync.storage import sync_state
from ..sync.storage.chunks import Held
from ..sync.storage.leftovers import finish_removals
from ..sync.storage.relayed import is_relayed
from .following import Following


def drop_flow(host: Host, following: Following, name: str, discard: bool) -> None:
    database = host.database
    with database.write():
        flow = _droppable(host, name, discard)
        if following.has_pattern_for(name) and not flow.deleted and (flow.evicted or flow.tips()):
            record = sync_state.evictions(database)[name] if flow.evicted else eviction_of(flow)
            sync_state.note_dropped(database, name, record)
        remove_flow(host, flow)
        if flow.deleted:
            host.cleanup.schedule()
    host.listener.clear_indexes()
    finish_removals(host.store)
    host.cleanup.finish()
    database.shrink()  # no erasure reaches the flow here any more, so nothing of it may stay in the log


def _droppable(host: Host, name: str, discard: bool) -> OpenFlow:
    flow = host.find(name)
    if flow is None or is_relayed(host.database, name):
        raise UnknownFlow(f"there is no flow {name!r} here")
    if discard:
        return flow
    if flow.deleted:
        raise kept_error(name)
    if flow.evicted:  # some of it may be back, from a peer
        sql = "SELECT 1 FROM heads WHERE flow = ? AND unsent = 1"
        safe = not (host.database.value(sql, flow.number) or flow.chunks.listed(Held.UNSENT, 0, 1))
    else:
        safe = not flow.tips() or is_acknowledged(flow, host.fleet)
    if not safe:
        raise UsageError(
            f"the flow {name!r} has work that the aggregator has not acknowledged: sync first, "
            "or give that work up with discard=True (--discard)"
        )
    return flow
