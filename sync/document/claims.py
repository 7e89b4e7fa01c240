"""Which leases are live in a state, and which writes came too late for theirs.

A write under a lease is *stale* unless it has seen the grant, and every decision that ends the lease has seen it. A
stale node is left out, but for what it spends or gives of its author's share.

No rewind undoes a decision. All this is kept as writes of the root cell, which has no
others, so it is in the state cache and in bases.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations, pairwise
from typing import NamedTuple

from ...proto import values
from ...proto.claims import Decision, overlap
from ...proto.limits import MAX_CLAIMS, REMEMBERED_CLAIMS
from ...proto.records import CLAIM_KINDS, Kind, Operation
from ...proto.values import Path
from ..graph.ancestry import GENERATION, NEVER, within
from .cells import Cell, Write
from .replay import Step
from .source import Source
from .window import Window


class Grant(NamedTuple):
    """A live lease."""

    position: int
    token: int
    path: Path
    """Empty once erased."""
    holder: bytes
    ticket: bytes
    expires_ms: int
    name: str

    def covers(self, path: Path) -> bool:
        """Whether it is in the way of a claim. An erased path may have been any."""
        return overlap(self.path, path) or not self.path


class _Decided(NamedTuple):
    position: int
    decision: Decision
    path: Path

    @property
    def is_grant(self) -> bool:
        return self.decision.token == self.decision.number


@lru_cache(maxsize=MAX_CLAIMS)
def _grant_of(write: Write) -> Grant:
    token, path, holder, ticket, expires_ms, name = values.decode(write.value or b"")
    return Grant(write.position, token, tuple(path), holder, ticket, expires_ms, name)


@lru_cache(maxsize=MAX_CLAIMS)
def _write_of(grant: Grant) -> Write:
    return Write(grant.position, Kind.CLAIMED, values.encode([grant.token, list(grant.path), *grant[3:]]))


def stale_nodes(root: Cell) -> dict[int, int]:
    """The token of each, by its position."""
    return {one.position: values.decode(one.value or b"") for one in root.writes if one.kind is Kind.LEASE}


class Claims:
    """A root cell's, to be read or changed."""

    def __init__(self, root: Cell) -> None:
        grants = (_grant_of(one) for one in root.writes if one.kind is Kind.CLAIMED)
        self.live = {grant.token: grant for grant in grants}
        self.stale = stale_nodes(root)
        self._recent = next((one for one in root.writes if one.kind is Kind.CLAIM), None)

    @property
    def recent(self) -> list[tuple[int, bytes]]:
        """The number and ticket of the latest decisions, oldest first."""
        data = (self._recent and self._recent.value) or b""
        return [(int.from_bytes(data[at : at + 8], "big"), data[at + 8 : at + 24]) for at in range(0, len(data), 24)]

    @property
    def top(self) -> int:
        return int.from_bytes(self._recent.value[-24:-16], "big") if self._recent and self._recent.value else 0

    def onto(self, root: Cell) -> Cell:
        stale = (Write(position, Kind.LEASE, values.encode(token)) for position, token in sorted(self.stale.items()))
        live = (_write_of(self.live[token]) for token in sorted(self.live))
        return root.with_writes((*filter(None, [self._recent]), *live, *stale))

    def step(self, source: Source, position: int, operations: Sequence[Operation]) -> bool:
        """Take a node that has seen all the others. Returns whether it stands."""
        decided, token = _read(source, position, operations)
        if token and token not in self.live:
            self.stale[position] = token
        if decided:
            self._decide(decided)
        return position not in self.stale

    def merge(self, source: Source, window: Window, records: Iterable[Step]) -> int:
        """Take a window's incoming nodes. Returns NEVER, or the generation of an applied node that is now stale."""
        decisions, leased = list[_Decided](), dict[int, int]()
        for position, operations in records:
            decided, token = _read(source, position, operations)
            decisions += [decided] if decided else []
            if token and position not in window.undone and position not in self.stale:
                leased[position] = token
        decisions.sort(key=lambda one: one.decision.number)
        enders = _enders(decisions, window)
        granted = {token: grant.position for token, grant in self.live.items()}
        for one in decisions:
            if within(window.incoming, one.position):
                granted.update({one.decision.token: one.position} if one.is_grant else {})
                self._decide(one)
        for token in enders:
            self.live.pop(token, None)
        ceiling = NEVER
        for position, token in leased.items():
            is_late = not all(window.sees(ender, position) for ender in enders.get(token, ()))
            if not within(window.incoming, position):
                ceiling = min(ceiling, position & GENERATION) if is_late else ceiling
            elif is_late or token not in granted or not window.sees(position, granted[token]):
                self.stale[position] = token
        return ceiling

    def _decide(self, decided: _Decided) -> None:
        position, (number, token, holder, ticket, expires_ms, ends, name), path = decided
        if decided.is_grant:
            self.live[token] = Grant(position, token, path, holder, ticket, expires_ms, name)
        elif (grant := self.live.get(token)) and grant.expires_ms:
            self.live[token] = grant._replace(expires_ms=max(grant.expires_ms, expires_ms))
        for ended in ends:
            self.live.pop(ended, None)
        entry, last = number.to_bytes(8, "big") + ticket, self._recent
        data = (last and last.value) or b""
        if last is None or entry > data[-24:]:
            data += entry
        else:  # a restored aggregator had forgotten it
            position = last.position
            data = b"".join(sorted([entry, *(data[at : at + 24] for at in range(0, len(data), 24))]))
        self._recent = Write(position, Kind.CLAIM, data[-24 * REMEMBERED_CLAIMS :])


def _read(source: Source, position: int, operations: Sequence[Operation]) -> tuple[_Decided | None, int]:
    """A node's decision, and the token that it was written under or 0. Of each kind of record the first counts."""
    found = {kind: values.decode(value) for kind, _, value in reversed(operations) if kind in CLAIM_KINDS and value}
    if Kind.CLAIM in found and source.is_by_fleet(position):
        return _Decided(position, Decision(*found[Kind.CLAIM]), tuple(found.get(Kind.CLAIMED, ()))), 0
    return None, found.get(Kind.LEASE, 0)


def _enders(decisions: list[_Decided], window: Window) -> dict[int, list[int]]:
    """For each token, the window's nodes that end its lease."""
    enders: dict[int, list[int]] = defaultdict(list)
    for one in decisions:
        for token in one.decision.ends:
            enders[token].append(one.position)
    grants = [one for one in decisions if one.is_grant]
    # Only a restored aggregator makes a grant that has not seen an earlier one.
    is_line = all(window.sees(later.position, earlier.position) for earlier, later in pairwise(grants))
    pairs: Iterable[tuple[_Decided, _Decided]] = () if is_line else combinations(grants, 2)
    for earlier, later in pairs:
        if overlap(earlier.path, later.path) and not window.sees(later.position, earlier.position):
            enders[earlier.decision.token].append(later.position)
    return enders


def check_claims(root: Cell) -> bool:
    """Whether the root of a state that came from elsewhere has only writes that `Claims` can read."""
    try:
        claims = Claims(root)
    except (TypeError, ValueError):
        return False
    numbers = [*claims.stale.values(), *claims.live, *(one.expires_ms for one in claims.live.values())]
    is_sound = all(type(one.ticket) is bytes and type(one.name) is str for one in claims.live.values())
    return is_sound and all(type(one) is int for one in numbers) and all(one.kind in CLAIM_KINDS for one in root.writes)
