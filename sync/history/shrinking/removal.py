"""Removing a flow with its name: from one device, or from every replica once the operator has deleted it.

A deletion is a list of node ids in the fleet's flow: the flow's first nodes and its tips. Every node of the flow
descends from a first node, so whoever holds any of it knows that it is meant, and none of it is admitted again. The ids
tell nobody else the name, and a later flow of the same name has other first nodes.
"""

from __future__ import annotations

import logging

from ....proto.errors import NotAllowed
from ...storage import leftovers, sync_state
from ...storage.relayed import is_relayed
from ..host import Host
from ..open_flow import OpenFlow
from .eviction import LOG_TABLES

log = logging.getLogger("flowstate.store")

_TABLES = *LOG_TABLES, "unlisted_warrants", "snapshots", "pages", "update_keys"
_APPLIED = "deletions applied"


def remove_flow(host: Host, flow: OpenFlow) -> None:
    """In the caller's transaction. Its handles, in every process, raise UnknownFlow from then on.

    `finish_removals` or a scheduled cleanup must follow.
    """
    database, number = host.database, flow.number
    leftovers.delete_rows(host.store, number)
    for table in _TABLES:
        database.run(f"DELETE FROM {table} WHERE flow = ?", number)
    host.listener.flow_removed(flow.name)
    host.store.remove_flow(number)
    database.open_packs.clear()
    flow.forget()
    host.listener.revised()


def apply_deletions(host: Host) -> None:
    """Remove the flows that the operator has deleted. The caller then runs `host.cleanup.finish`."""
    trust, database = host.trust, host.database
    if not (host.listener.applies_deletions and trust.has_deletions) or host.store.setting(_APPLIED) == trust.digest:
        return
    with database.write():
        names = {name for name, node in host.store.first_nodes() if trust.is_deleted(node)}
        names.update(name for name, one in sync_state.evictions(database).items() if trust.deletes(one))
        for flow in map(host.existing, sorted(names)):
            if not _has_unsent_work(host, flow):
                remove_flow(host, flow)
                host.cleanup.schedule()
            elif not flow.deleted:
                database.run("UPDATE flows SET deleted = 1 WHERE id = ?", flow.number)
                flow.revise()
                host.listener.flow_left(flow.name)
                log.warning("%s", kept_error(flow.name))
        for name, dropped in () if host.is_aggregator else sync_state.dropped_flows(database).items():
            if trust.deletes(dropped):
                sync_state.forget_dropped(database, name)
                host.cleanup.schedule()
        host.store.set_setting(_APPLIED, trust.digest)


def _has_unsent_work(host: Host, flow: OpenFlow) -> bool:
    """The operator cannot have meant what the aggregator never had, so a device keeps it for its user to decide."""
    if host.is_aggregator or is_relayed(host.database, flow.name):  # a hub's guests keep their own
        return False
    unsent = host.database.rows("SELECT id FROM heads WHERE flow = ? AND unsent = 1", flow.number)
    return not all(host.trust.is_deleted(tip) for (tip,) in unsent)


def kept_error(name: str) -> NotAllowed:
    return NotAllowed(
        f"the operator deleted the flow {name!r}, in which this device has work that was never acknowledged: "
        "copy or export what you need, then remove it with `flowstate drop --discard`"
    )


def deleted_error(name: str) -> NotAllowed:
    return NotAllowed(f"the operator deleted the flow {name!r}; on FlowState 0.1.0, upgrade to remove it")
