"""Checks a state's leases against its history, without using the code that merged it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

from ...edge import State
from ...proto import values
from ...proto.claims import Decision, overlap
from ...proto.records import Kind
from ..ledger.ancestry import Ancestry
from ..violations import ONE_OWNER


class _Lease(NamedTuple):
    grant: int
    token: int
    path: tuple[Any, ...]
    enders: list[int]


def _leases(ancestry: Ancestry) -> list[_Lease]:
    decisions, leases = {}, []
    for n, node in enumerate(ancestry.nodes):
        if node.claim:
            found = {kind: values.decode(value) for kind, _, value in node.internal.records if value}
            decisions[n] = decision = Decision(*found[Kind.CLAIM])
            if decision.token == decision.number:
                leases.append(_Lease(n, decision.token, tuple(found.get(Kind.CLAIMED, ())), []))
    for lease in leases:
        lease.enders.extend(n for n, decision in decisions.items() if lease.token in decision.ends)
        later = (one for one in leases if one.token > lease.token and overlap(one.path, lease.path))
        lease.enders.extend(one.grant for one in later if not ancestry.follows(one.grant, lease.grant))
    return leases


def stale_by_history(ancestry: Ancestry) -> int:
    """As a set of `Ancestry`."""
    leases, stale = {one.token: one for one in _leases(ancestry)}, 0
    for n, node in enumerate(ancestry.nodes):
        if node.lease:
            lease = leases.get(node.lease)
            stands = lease and ancestry.follows(n, lease.grant) and all(ancestry.follows(e, n) for e in lease.enders)
            stale |= (not stands) << n
    return stale


def broken_claims(ancestry: Ancestry, stale: int, state: State) -> Iterator[tuple[str, str]]:
    expected = {node.id for n, node in enumerate(ancestry.nodes) if stale >> n & 1}
    for node in sorted(expected ^ {one.node for one in state.stale}):
        yield ONE_OWNER, f"{node[:12]} is {'not ' * (node in expected)}shown as stale, and the history says otherwise"
    for earlier, later in combinations(_leases(ancestry), 2):
        if not ancestry.follows(later.grant, earlier.grant):
            continue
        if later.token <= earlier.token:
            yield ONE_OWNER, f"the token {later.token} was granted after {earlier.token}"
        if overlap(earlier.path, later.path) and not any(ancestry.follows(later.grant, e) for e in earlier.enders):
            yield ONE_OWNER, f"the leases {earlier.token} and {later.token} held {values.show_path(later.path)} at once"
