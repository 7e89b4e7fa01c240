"""Finding the flows in which two replicas differ, by comparing digests over ranges of their names' hashes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from hashlib import sha256

from ...proto.limits import DIGEST_BYTES
from ...proto.message_bodies import RangeContent

_LISTED_FLOWS = 64
"""A range with more flows than this is split 256 ways."""


def _flow_digest(tips: bytes, lacking: int) -> bytes:
    """It also changes with the bulk chunks that the answering side lacks."""
    return (sha256(tips + lacking.to_bytes(8, signed=True)).digest() if lacking else tips)[:DIGEST_BYTES]


class RangeDigests:
    """A range is the flows whose name's hash starts with a prefix."""

    def __init__(self, summaries: dict[str, tuple[bytes, int]], counts: Callable[[str], bool]) -> None:
        self._entries = sorted(
            (sha256(name.encode()).digest(), name, _flow_digest(*one))
            for name, one in summaries.items()
            if counts(name)
        )

    def _flows(self, prefix: bytes) -> list[tuple[str, bytes]]:
        start, end = (bisect_left(self._entries, (bound,)) for bound in (prefix, prefix + b"\xff" * 33))
        return [(name, digest) for _, name, digest in self._entries[start:end]]

    def digest(self, prefix: bytes) -> bytes:
        return sha256(b"".join(digest for _, digest in self._flows(prefix))).digest()[:DIGEST_BYTES]

    def answer(self, prefix: bytes, digest: bytes) -> RangeContent | None:
        """None if the range is the same here."""
        if digest == self.digest(prefix):
            return None
        if len(flows := self._flows(prefix)) <= _LISTED_FLOWS:
            return RangeContent(flows, [])
        return RangeContent([], [self.digest(prefix + bytes([byte])) for byte in range(256)])

    def compare(self, prefix: bytes, theirs: RangeContent | None) -> tuple[dict[str, bytes], list[bytes]]:
        """The flows that differ, each with its digest there or else nothing, and the ranges to ask about next."""
        if theirs is None:
            return {}, []
        if theirs.parts:
            parts = zip((prefix + bytes([byte]) for byte in range(256)), theirs.parts, strict=False)
            return {}, [part for part, digest in parts if digest != self.digest(part)]
        names = {name for name, _ in set(theirs.flows).symmetric_difference(self._flows(prefix))}
        there = dict(sorted(theirs.flows))
        return {name: there.get(name, b"") for name in sorted(names)}, []
