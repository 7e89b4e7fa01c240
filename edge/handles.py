"""A replica's handles, made known to every process that may evict from its folder."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from pathlib import Path

from ..sync.flow.reader import FlowReader
from ..sync.history.host import Host
from ..sync.storage.folder.flow_use import FlowUse, open_flow_use


class Handles:
    """A flow is open until its last handle is collected, or the replica closes."""

    def __init__(self, host: Host, folder: Path | None, clock: Callable[[], float]) -> None:
        self._host, self._clock = host, clock
        self.use = open_flow_use(folder)
        self.count_as_use = True
        """False for a tool that only looks, or listing the flows would keep them all from being evicted."""
        self._open: dict[object, int] = {}
        self._close = weakref.finalize(self, _release_all, self.use, self._open)

    def __len__(self) -> int:
        return len(self._open)

    def add(self, handle: FlowReader) -> None:
        flow, key = self._host.existing(handle.name).number, object()
        self.use.hold(flow)
        self._open[key] = flow
        self._note_use(flow)
        # It must not refer to the host, whose listener leads to the watchers and so to handles.
        weakref.finalize(handle, _release, self.use, self._open, key, self._clock if self.count_as_use else None)

    def close(self) -> None:
        for flow in set(self._open.copy().values()):
            self._note_use(flow)
        self._close()

    def _note_use(self, flow: int) -> None:
        if self.count_as_use:
            self.use.note_use(flow, self._clock())


def _release(use: FlowUse, handles: dict[object, int], key: object, clock: Callable[[], float] | None) -> None:
    if (flow := handles.pop(key, None)) is not None:
        if clock:
            use.note_use(flow, clock())
        use.release(flow)


def _release_all(use: FlowUse, handles: dict[object, int]) -> None:
    for key in handles.copy():
        _release(use, handles, key, None)
    use.close()
