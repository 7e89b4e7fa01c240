"""Finding the flows in which two replicas differ, by comparing digests over ranges of their names' hashes."""

from __future__ import annotations

from bisect import bisect_left
from hashlib import sha256
from typing import Any

from ...proto.errors import MalformedMessage
from ...proto.names import is_name
from ...proto.packing import array_of, fields

DIGEST_BYTES = 16
_LISTED_FLOWS = 64
"""A range with more flows than this is split 256 ways."""


def marked(digest: bytes, lacking: int) -> bytes:
    """A flow's digest, changed by the fingerprint of any bulk chunks that the answering side lacks."""
    return sha256(digest + lacking.to_bytes(8, signed=True)).digest() if lacking else digest


class Inventory:
    """A range is the flows whose name's hash starts with a prefix."""

    def __init__(self, digests: dict[str, bytes]) -> None:
        self._entries = sorted(
            (sha256(name.encode()).digest(), name, one[:DIGEST_BYTES]) for name, one in digests.items()
        )

    def _range(self, prefix: bytes) -> list[tuple[bytes, str, bytes]]:
        return self._entries[
            bisect_left(self._entries, (prefix,)) : bisect_left(self._entries, (prefix + b"\xff" * 33,))
        ]

    def digest(self, prefix: bytes) -> bytes:
        return sha256(b"".join(entry[2] for entry in self._range(prefix))).digest()[:DIGEST_BYTES]

    def answer(self, prefix: bytes, digest: bytes) -> list[Any] | None:
        """None if the range is the same here; otherwise [its flows and their digests, or else its parts' digests]."""
        if digest == self.digest(prefix):
            return None
        entries = self._range(prefix)
        if len(entries) <= _LISTED_FLOWS:
            return [[entry[1:] for entry in entries], []]
        return [[], [self.digest(prefix + bytes([byte])) for byte in range(256)]]

    def compare(self, prefix: bytes, answer: Any) -> tuple[dict[str, bytes], list[bytes]]:
        """The flows that differ, each with its digest there or else nothing, and the ranges to ask about next."""
        if answer is None:
            return {}, []
        listing, parts = fields(answer, "a range", list, list)
        if array_of(parts, "a range's parts", bytes, 256):
            prefixes = (prefix + bytes([byte]) for byte in range(256))
            return {}, [part for part, digest in zip(prefixes, parts, strict=False) if digest != self.digest(part)]
        theirs = {tuple(fields(entry, "a listed flow", str, bytes)) for entry in listing}
        if not all(is_name(name) for name, _ in theirs):
            raise MalformedMessage("a listed flow has an impossible name")
        names = {name for name, _ in theirs ^ {entry[1:] for entry in self._range(prefix)}}
        there = dict(sorted(theirs))
        return {name: there.get(name, b"") for name in sorted(names)}, []
