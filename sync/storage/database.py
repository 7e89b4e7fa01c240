"""What the store needs from a database. SQLite (sqlite/) and PostgreSQL (cloud/postgres/) each provide it.

Statements use `?` placeholders and the SQL that both understand. Every failure comes out as a StorageError.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ...proto.errors import UsageError
from ...proto.values import show
from .folder.room import Purpose, Space
from .vault import Vault


class Database(Protocol):
    path: str
    """The file, or the URL without its login."""
    vault: Vault
    random: Callable[[int], bytes]
    lock: threading.RLock
    """Threads share the one connection, and hold this while they use it."""
    open_packs: dict[tuple[int, int], Any]
    """Kept here for the node tables, so that all flows share one bound on their memory."""

    def rows(self, sql: str, *parameters: Any) -> list[Any]: ...

    def value(self, sql: str, *parameters: Any) -> Any:
        """The first column of the first row, or None."""

    def run(self, sql: str, *parameters: Any) -> int:
        """Run a statement while holding the lock; returns the number of rows changed."""

    def run_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def next_number(self, table: str) -> int:
        """A row's number that was never used before, taken in the caller's transaction."""

    def write(self, durable: bool = True, flows: Collection[str] = ()) -> AbstractContextManager[None]:
        """A transaction; inside another, part of that one. What can be worked out again need not be `durable`.

        `flows` names those that it changes, for a database with several writers. The fleet's flow stands for all.
        """

    def optional_write(self, flow: str) -> AbstractContextManager[None]:
        """A transaction for a cache, in the middle of a read. It raises StorageError rather than wait long."""

    def update_lock(self) -> AbstractContextManager[object]:
        """To be taken before `lock`, so that no handle's write starts while another is waiting for its turn."""

    def moment(self, flow: str) -> AbstractContextManager[None]:
        """Reads that all see one state of `flow`, whatever other processes commit meanwhile."""

    def late_read(self) -> AbstractContextManager[None]:
        """Reading that may come after `close`: a state loads its large values only when they are asked for."""

    def foreign_commits(self) -> tuple[int, int]:
        """It changes when another process may have committed."""

    def is_locked(self) -> bool:
        """Whether this thread holds the lock."""

    def is_writing(self) -> bool:
        """Whether this thread is inside a transaction."""

    def is_alone(self) -> bool:
        """Whether nobody else has it open, just now."""

    def space(self) -> Space | None:
        """None unless it keeps a reserve, and its disk is low."""

    def rows_at_once(self) -> int | None:
        """How many rows a transaction has the room to change. None if there is no need to count."""

    def spend_on(self, purpose: Purpose) -> None:
        """Say what the transaction under way is for. One that does not is upkeep, and may use the reserve."""

    def skip_zeroing(self) -> None:
        """For a transaction that deletes what nobody has erased. On a low disk, zeroing it would not fit in the log."""

    def used_bytes(self) -> int:
        """What it would take in the folder after `shrink`."""

    def file_bytes(self) -> int:
        """What it takes there now, with its log."""

    def scrub(self) -> bool:
        """Leave no trace of deleted rows in the files. False if a reader in another process is in the way."""

    def rewrite(self) -> None:
        """Remove the copies of moved rows that lie in the gaps of live pages."""

    def shrink(self) -> None:
        """Give free pages back to the file system."""

    def check_integrity(self) -> None: ...

    def check_open(self) -> None: ...

    def close(self) -> None: ...


def check_durability(durability: str) -> None:
    if not isinstance(durability, str) or durability not in ("full", "normal"):
        raise UsageError(f"durability must be 'full' or 'normal', not {show(durability)}")
