"""After an erasure: removing the copies that stay behind in local indexes, SQLite's log and its free space."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from ....proto.errors import DiskFull, StorageError
from ...storage.leftovers import finish_removals
from ...storage.store import Store

log = logging.getLogger("flowstate.store")

MAX_REWRITTEN_BYTES = 256 << 20
"""Writers wait while the file is rewritten, and any member can erase."""


class Cleanup:
    def __init__(self, store: Store, clear_indexes: Callable[[], None]) -> None:
        self._store, self._database, self._clear_indexes = store, store.database, clear_indexes
        self._tried = self._rewritten = 0  # the number of the latest erasure for which that was done
        self._unfinished = True

    def schedule(self) -> None:
        """In the transaction that removed something. `finish` must follow it, even after a crash."""
        self._store.set_setting("erasure", self._database.next_number("erasures"))
        self._unfinished = True

    def finish(self, look: bool = False) -> bool:
        """Clear the indexes and the files, holding no lock. With `look`, for another process's erasure too.

        False if it must be tried again, which costs little.
        """
        if not (self._unfinished or look):
            return True
        self._unfinished, first = False, False
        try:
            if (number := self._store.setting("erasure")) is not None:
                first, self._tried = self._tried != number, number
                if first:
                    self._clear_indexes()
                finish_removals(self._store)
                self._scrub(patient=first)
                if self._rewritten != number:
                    self._rewritten = number
                    self._rewrite(number)
                    self._scrub(patient=True)
                self._store.drop_setting("erasure", number, durable=False)
        except StorageError as error:
            if first:
                log.warning("erased data may still be in %s until the next try: %s", self._database.path, error)
            self._unfinished = True
            return False
        return True

    def _scrub(self, patient: bool) -> None:
        for attempts_left in range(20 if patient else 0, -1, -1):
            if self._database.scrub():
                return
            time.sleep(0.05 if attempts_left else 0)
        raise StorageError("a reader in another process holds on to the old pages")

    def _rewrite(self, number: int) -> None:
        with suppress(DiskFull):
            if self._database.used_bytes() <= MAX_REWRITTEN_BYTES:
                return self._database.rewrite()
        log.warning("fragments of erased data may stay in %s until it is compacted", self._database.path)
        self._store.set_setting("fragments", number)

    def clear_fragments(self) -> None:
        """Rewrite a database that was too large for that to be done unasked after an erasure."""
        if (number := self._store.setting("fragments")) is not None:
            self._database.rewrite()
            if self._database.scrub():
                self._store.drop_setting("fragments", number)
