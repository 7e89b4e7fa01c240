"""The answering side's digests of large scopes, kept up so that a comparison costs only what has changed.

Devices with the same follows and rights share one entry.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from itertools import takewhile

from ..history.port import SyncPort
from .range_digests import RangeDigests

MAX_CACHED_FLOWS = 400_000
"""In all entries together."""
_MIN_FLOWS = 16
"""Fewer are read afresh."""
MAX_REMEMBERED_CHANGES = 65_536


class DigestCache:
    """`take_changes` gives the flows that may have changed since it was last called, or None for all of them."""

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
