"""Erasing for everybody what a revoked key kept from the aggregator, so that no replica waits for it in vain.

It is never a record that the aggregator had, nor a member's record that a key erased once it was revoked. A device may
still hold those, so giving them up is left to the operator. Everything here runs in the caller's transaction.
"""

from __future__ import annotations

from ..proto.names import MAIN
from ..proto.warrants import write_warrants
from ..sync.history.authoring import Author
from ..sync.history.erasing.recovery import missing_parts
from ..sync.history.erasing.warrants import Warrants
from ..sync.history.host import Host
from ..sync.history.open_flow import OpenFlow


def erase_late_work(host: Host, flow: OpenFlow) -> None:
    """The gaps in nodes that a revoked key itself wrote, and that the aggregator had not seen when it revoked."""

    def is_late(position: int) -> bool:
        key = flow.header(position).author
        # An aggregator that is being refilled cannot tell until it has the nodes that the revocation names.
        can_tell = all(map(flow.position_of, host.trust.named(key, flow.name)))
        return can_tell and not host.trust.covers(flow, position, key)

    _erase(host, flow, list(filter(is_late, flow.incomplete)))


def erase_accepted_gaps(host: Host, flow: OpenFlow, key: bytes) -> None:
    """On revoking a key: what it erased as a member, where the shortened nodes have come but the erase node has not."""
    warrants = Warrants(host, flow)

    def is_by_key(position: int) -> bool:
        listed = flow.body(flow.node(position))[0].warrants
        return all(warrants.get(one).key == key or warrants.in_force(one) for one in listed)

    _erase(host, flow, list(filter(is_by_key, flow.incomplete)))


def _erase(host: Host, flow: OpenFlow, positions: list[int]) -> None:
    if targets := [(flow.id_of(position), parts) for position, parts in missing_parts(host, flow, positions)]:
        # On the empty state, so that it admits nothing that is set aside.
        Author(host).erase(flow, MAIN, (), list(write_warrants(host.signer, b"", flow.name, targets)))
