"""Imports that are put off until a call needs them, which keeps a device's start light."""

import sys
import threading
from functools import cache
from importlib import import_module
from types import ModuleType

_begun: set[str] = set()


@cache
def load(name: str) -> ModuleType:
    """Import a package where Ctrl-C cannot cut it off: numpy or asyncio, once half imported, never load again.

    Signal handlers run in the main thread, so another imports while that one waits. The wait can be interrupted.
    """
    # An import that the program began may be this very thread's, and then another would wait for it for ever.
    begun_elsewhere = name in sys.modules and name not in _begun
    if begun_elsewhere or threading.current_thread() is not threading.main_thread():
        return import_module(name)
    _begun.add(name)
    failures: list[BaseException] = []
    busy = threading.Lock()  # an interrupted `join` takes a running thread for ended
    busy.acquire()

    def run() -> None:
        try:
            import_module(name)
        except BaseException as error:
            failures.append(error)
        finally:
            busy.release()

    try:
        threading.Thread(target=run, name="flowstate-import", daemon=True).start()
    except RuntimeError:  # no thread is to be had, as when Python is shutting down
        return import_module(name)
    busy.acquire()
    if failures:
        raise failures[0]
    return sys.modules[name]
