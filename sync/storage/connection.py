"""What SQLite's database and PostgreSQL's do alike: threads share one connection, until it is closed or they fork."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ...proto.errors import UsageError
from .database import check_durability


class SharedConnection(ABC):
    """A part of a `Database`. For errors, `owner` is what users know it as, and `name` says which one."""

    def __init__(self, durability: str, owner: str, name: str) -> None:
        check_durability(durability)
        self.lock = threading.RLock()
        self.closed = self.writing = self._reopened = False
        self.open_packs: dict[tuple[int, int], Any] = {}
        self._owner, self._name, self._process = owner, name, os.getpid()

    @abstractmethod
    def rows(self, sql: str, *parameters: Any) -> list[Any]: ...

    @abstractmethod
    def reopened(self) -> AbstractContextManager[None]:
        """A connection for one read after `close`."""

    def value(self, sql: str, *parameters: Any) -> Any:
        rows = self.rows(sql, *parameters)
        return rows[0][0] if rows else None

    @contextmanager
    def late_read(self) -> Iterator[None]:
        self.check_process()
        with self.lock:
            if not self.closed or self._reopened:
                yield
                return
            with self.reopened():
                self._reopened = True
                try:
                    yield
                finally:
                    self._reopened = False

    def is_locked(self) -> bool:
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    def is_writing(self) -> bool:
        return self.is_locked() and self.writing

    def check_open(self) -> None:
        self.check_readable()
        self.check_process()

    def check_readable(self) -> None:
        if self.closed and not self._reopened:
            raise self.closed_error()

    def check_process(self) -> None:
        """Before taking the lock: the thread that held it at the fork is not in the child."""
        if os.getpid() != self._process:
            raise UsageError(f"{self._owner} cannot be used across a fork: open its folder again in the new process")

    def closed_error(self) -> UsageError:
        return UsageError(f"{self._name} is closed")
