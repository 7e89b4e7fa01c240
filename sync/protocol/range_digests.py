"""Finding the flows in which two replicas differ, by comparing digests over ranges of their names' hashes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable
from hashlib import sha256

from ...proto.limits import DIGEST_BYTES
from ...proto.message_bodies import RangeContent

_LISTED_FLOWS = 64
"""A range with more flows than this is split 256 ways."""


def _flow_digest(tips: bytes, lacking: int) -> bytes:
    """It also changes with the bulk chunks that the answering side lacks."""
    return (sha256(tips + lacking.to_bytes(8, signed=True)).digest() if lacking else tips)[:DIGEST_BYTES]


def _place(name: str) -> bytes:
    return sha256(name.encode()).digest()


class RangeDigests:
    """A range is the flows whose name's hash starts with a prefix."""

    def __init__(self, summaries: dict[str, tuple[bytes, int]], counts: Callable[[str], bool]) -> None:
        self.counts = counts
        entries = sorted((_place(name), name, _flow_digest(*one)) for name, one in summaries.items() if counts(name))
        self._places = [place for place, _, _ in entries]
        self._names = [name for _, name, _ in entries]
        self._digests = bytearray().join(digest for _, _, digest in entries)
        self._whole: bytes | None = None

    def __len__(self) -> int:
        return len(self._names)

    def update(self, names: Iterable[str], summaries: dict[str, tuple[bytes, int]]) -> None:
        """These flows have changed. One without a summary is gone."""
        self._whole = None
        for name in names:
            start = bisect_left(self._places, place := _place(name))
            end, kept = start + (self._names[start : start + 1] == [name]), name in summaries
            self._places[start:end], self._names[start:end] = [place] * kept, [name] * kept
            self._digests[start * DIGEST_BYTES : end * DIGEST_BYTES] = _flow_digest(*summaries[name]) if kept else b""

    def _range(self, prefix: bytes) -> range:
        return range(bisect_left(self._places, prefix), bisect_left(self._places, prefix + b"\xff" * 33))

    def _joined(self, start: int, end: int) -> bytes:
        return bytes(self._digests[start * DIGEST_BYTES : end * DIGEST_BYTES])

    def _flows(self, prefix: bytes) -> list[tuple[str, bytes]]:
        return [(self._names[n], self._joined(n, n + 1)) for n in self._range(prefix)]

    def digest(self, prefix: bytes) -> bytes:
        if prefix or self._whole is None:
            found = self._range(prefix)
            digest = sha256(self._joined(found.start, found.stop)).digest()[:DIGEST_BYTES]
            if prefix:
                return digest
            self._whole = digest
        return self._whole

    def answer(self, prefix: bytes, digest: bytes) -> RangeContent | None:
        """None if the range is the same here."""
        if digest == self.digest(prefix):
            return None
        if len(self._range(prefix)) <= _LISTED_FLOWS:
            return RangeContent(self._flows(prefix), [])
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
