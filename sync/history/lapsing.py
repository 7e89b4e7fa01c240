"""Whether a write under a lease may yet prove stale."""

from __future__ import annotations

from ...proto import values
from ...proto.names import MAIN
from ...proto.records import Kind
from ..document.claims import Claims
from .host import Host
from .open_flow import OpenFlow
from .verification import acknowledged_tips


def may_lapse(host: Host, flow: OpenFlow, own: bytes | None, position: int) -> bool:
    """Of a node, unless its LEASE record has the value `own`. It is safe once the aggregator got it in time."""
    if not flow.may_have_claims() or flow.is_trimmed(position):
        return False
    ((_, records, _),) = flow.operations(position, position)
    lease = next((value for kind, _, value in records if kind is Kind.LEASE and value), None)
    if lease is None or lease == own:
        return False
    claims = Claims(flow.engine.root(flow.heads(MAIN)))
    if position in claims.stale:
        return True
    if host.is_aggregator or values.decode(lease) not in claims.live:
        return False
    sent = [at for (at,) in flow.database.rows("SELECT position FROM heads WHERE flow = ? AND unsent = 0", flow.number)]
    sent += filter(None, map(flow.position_of, acknowledged_tips(flow, host.fleet)))
    return not any(flow.graph.includes((tip,), (position,)) for tip in sent)
