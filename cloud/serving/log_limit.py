"""Anyone who reaches the broker can cause a warning, so warnings must not be able to fill the disk."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass

__all__ = ["LogLimit"]

MAX_LINES = 5
WINDOW_S = 10.0


@dataclass
class _Window:
    ends_at: float
    lines: int = 0


class LogLimit(logging.Filter):
    """Passes MAX_LINES warnings or errors from each line of source in WINDOW_S, and then says how many it held back."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, int], _Window] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        source, now = (record.pathname, record.lineno), time.monotonic()
        window = self._windows.get(source)
        if window is None or now >= window.ends_at:
            if window is not None and window.lines > MAX_LINES:
                record.msg = f"{record.msg} ({window.lines - MAX_LINES} such lines were left out before this one)"
            window = self._windows[source] = _Window(now + WINDOW_S)
        window.lines += 1
        return window.lines <= MAX_LINES
