"""Choosing, for each pattern that a device may read, the peer to sync with while the aggregator is away. No I/O.

A device says HELLO only if nobody that it has heard covers all its patterns, so a site usually hears one and forms
one star. Of several that cover a pattern, the widest is chosen, and then the lowest key.
"""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from ...proto.identity import Certificate
from ...proto.names import literal_start


class Peer(NamedTuple):
    certificate: Certificate
    link: bytes

    def rank(self, pattern: str) -> tuple[int, bytes, bytes] | None:
        """Lower is better. None if the peer may not read all that the pattern matches."""
        widths = [len(own.rstrip("*")) for own in self.certificate.read if _covers(own, pattern)]
        return (min(widths), self.certificate.key, self.link) if widths else None


def _covers(wide: str, narrow: str) -> bool:
    if literal_start(narrow) == narrow:
        return fnmatchcase(narrow, wide)
    return wide == narrow or (wide == literal_start(wide) + "*" and narrow.startswith(wide[:-1]))


def best(pattern: str, peers: Iterable[Peer]) -> Peer | None:
    ranked = [(rank, peer) for peer in peers if (rank := peer.rank(pattern))]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None
