"""Finding the flows in which two replicas differ, by comparing digests over ranges of their names' hashes."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable
from hashlib import sha256
from itertools import takewhile

from ...proto.limits import DIGEST_BYTES
from ...proto.message_bodies import RangeContent
from ..history.port import SyncPort

_LISTED_FLOWS = 64
"""A range with more flows than this is split 256 ways."""
MAX_CACHED_FLOWS = 400_000
"""In all entries together."""
_MIN_FLOWS = 16
"""Fewer are read afresh."""
MAX_REMEMBERED_CHANGES = 65_536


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


class DigestCache:
    """The answering side's digests of large scopes, kept up so that a comparison costs only what has changed.

    Devices with the same follows and rights share one entry. `take_changes` gives the flows that may have changed
    since it was last called, or None for all of them.
    """

    def __init__(self, port: SyncPort, take_changes: Callable[[], Collection[str] | None]) -> None:
        self._port, self._take_changes = port, take_changes
        self._entries: OrderedDict[Hashable, tuple[RangeDigests, int]] = OrderedDict()
        self._changes: OrderedDict[str, int] = OrderedDict()  # each with the number of the call that took it
        self._calls = self._forgotten_to = self._flows = 0

    def clear(self) -> None:
        self._entries.clear()
        self._changes.clear()
        self._flows = 0

    def get(self, key: Hashable, read: Callable[[], RangeDigests]) -> RangeDigests:
        if key in self._entries:
            self._note_changes()
        digests, as_of = self._entries.get(key, (None, 0))
        self._drop(key)
        if digests is None or as_of < self._forgotten_to:
            # Changes from before this reading may be taken later too, which does no harm.
            if len(digests := read()) < _MIN_FLOWS:
                return digests
            if not self._calls:  # the first call starts the watch, and the reading must come after that
                self._note_changes()
                digests = read()
        else:
            newer = takewhile(lambda name: self._changes[name] > as_of, reversed(self._changes))
            if names := list(filter(digests.counts, newer)):
                digests.update(names, self._port.summaries(names, ()))
        self._entries[key] = digests, self._calls
        self._flows += len(digests)
        while self._flows > MAX_CACHED_FLOWS:
            self._drop(next(iter(self._entries)))
        return digests

    def _drop(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self._flows -= len(entry[0])

    def _note_changes(self) -> None:
        self._calls += 1
        if (names := self._take_changes()) is None:
            return self.clear()
        for name in names:
            self._changes[name] = self._calls
            self._changes.move_to_end(name)
        while len(self._changes) > MAX_REMEMBERED_CHANGES:
            self._forgotten_to = self._changes.popitem(last=False)[1]
