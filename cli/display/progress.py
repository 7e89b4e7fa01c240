"""One line on standard error that shows a long command is alive. Nothing at all when that is not a terminal."""

from __future__ import annotations

import shutil
import sys
import threading
import time

from .output import is_terminal, safe

_QUIET_S = 0.5
_REDRAW_S = 0.1
_BAR_CELLS = 24


class Progress:
    """A bar when the total is known, otherwise a count or just the time. It is wiped when the work ends."""

    def __init__(self, label: str, total: int | None = None) -> None:
        self._label = safe(label)
        self._shown = 0, total, ""
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._draw, name="flowstate-progress", daemon=True)

    @property
    def visible(self) -> bool:
        return is_terminal(sys.stderr)

    def update(self, done: int, total: int | None = None, note: str = "") -> None:
        """Without `total`, the last one stands."""
        self._shown = done, self._shown[1] if total is None else total, note

    def __enter__(self) -> Progress:
        if self.visible:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        if self._thread.is_alive():
            self._thread.join()

    def _draw(self) -> None:
        started = time.monotonic()
        if self._finished.wait(_QUIET_S):
            return
        while not self._finished.is_set():
            line = f"{self._label} {self._amount()}{time.monotonic() - started:.0f} s"
            print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", file=sys.stderr, flush=True)
            self._finished.wait(_REDRAW_S)
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _amount(self) -> str:
        done, total, note = self._shown
        if not total:
            return f"{safe(note) or f'{done:,}'}  " if done or note else ""
        cells = "#" * min(_BAR_CELLS, _BAR_CELLS * done // total)
        return f"[{cells:<{_BAR_CELLS}}] {safe(note) or f'{done:,}/{total:,}'}  "
