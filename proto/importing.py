"""Imports that are put off until a call needs them, which keeps a device's start light."""

import _imp
import _thread
import sys
import threading
from functools import cache
from importlib import import_module
from types import ModuleType

_begun: set[str] = set()


@cache
def load(name: str) -> ModuleType:
    """Import a package where Ctrl-C cannot cut it off: numpy or asyncio, once half imported, never load again.

    Signal handlers run in the main thread, so another imports while that one waits. What a handler raises comes out
    when the import has ended, or at once if it raises again.
    """
    if threading.current_thread() is not threading.main_thread() or _would_wait_for_ever(name):
        return import_module(name)
    _begun.add(name)
    outcome: list[BaseException | None] = []
    busy = threading.Lock()
    busy.acquire()

    def run() -> None:
        try:
            import_module(name)
            outcome.append(None)
        except BaseException as error:
            outcome.append(error)
        finally:
            busy.release()

    try:
        try:
            _thread.start_new_thread(run, ())  # `Thread.start` can be interrupted halfway
        except RuntimeError:  # no thread is to be had
            run()
        busy.acquire()
    finally:
        if not outcome:  # or the program's own imports, and its forks, would find the package half made
            busy.acquire()
    if outcome[0] is not None:
        raise outcome[0]
    return sys.modules[name]


def _would_wait_for_ever(name: str) -> bool:
    """A signal handler may be running inside one of this thread's own imports. At exit, no other thread runs."""
    return (name in sys.modules and name not in _begun) or _imp.lock_held() or sys.is_finalizing()
