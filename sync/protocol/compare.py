"""A device's side of FOLLOW and COMPARE: saying which flows it wants, and finding those that differ."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...proto.errors import Corrupted, MalformedMessage
from ...proto.limits import MAX_FLOWS_PER_MESSAGE
from ...proto.names import is_name
from ...proto.packing import fields
from ..history.host import Host
from ..storage.heads import Eviction
from ..storage.relayed import relayed_names
from .scopes import extend_scope
from ..storage.sync_state import Book
from .range_digests import Inventory, marked


class ScopeLost(Exception):
    """The other side does not know what this device follows, and must be told again."""


class Survey:
    def __init__(self, host: Host, book: Book, may_use: Callable[[str], bool]) -> None:
        self._host, self._book, self._may_use = host, book, may_use
        self.ranges: list[bytes] = []
        """Still to be compared in this round."""

    @property
    def at_start(self) -> bool:
        """Whether a comparison of everything comes next."""
        return self.ranges == [b""]

    def unheard(self, most: int) -> list[tuple[int, int, str]]:
        """The follows that the other side has not heard of."""
        sql = "SELECT number, is_pattern, text FROM follows WHERE number > ? ORDER BY number LIMIT ?"
        rows = self._host.database.rows(sql, self._book.scope[1], most)
        if not all(is_name(text) for _, _, text in rows):
            raise Corrupted("the list of followed flows was altered")
        return rows

    def followed(self, scope: bytes, added: list[list[Any]], last: int, body: Any) -> None:
        if not fields(body, "a reply", bool)[0]:
            self._lose_scope()
        self._book.scope = extend_scope(scope, added), last

    def inventory(self) -> Inventory:
        digests = {
            name: marked(summary.digest, self._book.audited(name, summary))
            for name, summary in self._host.store.summaries().items()
        }
        for name, (digest, _) in self._evicted().items() if self._book.confirms else ():
            if digest:
                digests.setdefault(name, digest)
        relayed = relayed_names(self._host.database)  # which are in no scope, and so would always differ
        return Inventory({name: one for name, one in digests.items() if name not in relayed and self._may_use(name)})

    def questions(self, inventory: Inventory) -> list[list[bytes]]:
        return [[prefix, inventory.digest(prefix)] for prefix in self.ranges[:MAX_FLOWS_PER_MESSAGE]]

    def compared(self, inventory: Inventory, known: bool, answers: list[Any]) -> list[str]:
        """The flows that differ."""
        if not known:
            self._lose_scope()
        if not 0 < len(answers) <= len(self.ranges):
            raise MalformedMessage("a reply does not fit its request")
        ranges, differing = self.ranges[len(answers) :], dict[str, bytes]()
        for prefix, answer in zip(self.ranges, answers, strict=False):
            flows, parts = inventory.compare(prefix, answer)
            ranges += parts
            differing.update(flows)
        if differing and self._book.confirms:
            self._keep_up_with_evicted(differing)
        self.ranges = ranges
        return list(differing)

    def _keep_up_with_evicted(self, differing: dict[str, bytes]) -> None:
        """An evicted flow stays away however it changes, and must not look different in every round."""
        if evicted := {name: tips for name, (_, tips) in self._evicted().items() if name in differing}:
            with self._host.database.write(durable=False):
                for name, tips in evicted.items():
                    sql = "UPDATE flows SET evicted = ? WHERE name = ? AND evicted IS NOT NULL"
                    self._host.database.run(
                        sql, Eviction(differing[name], tips).seal(self._host.database.vault, name), name
                    )

    def _evicted(self) -> dict[str, Eviction]:
        database = self._host.database
        rows = database.rows("SELECT name, evicted FROM flows WHERE evicted IS NOT NULL")
        return {name: Eviction.open(database.vault, name, stored) for name, stored in rows}

    def _lose_scope(self) -> None:
        if not self._book.scope[0]:
            raise MalformedMessage("the other side does not know the empty scope")
        self._book.scope, self.ranges = (b"", 0), [b""]
        raise ScopeLost
