"""Which flows a device receives, and whether their tensors come unasked."""

from __future__ import annotations

from typing import Literal

from ..proto.errors import InvalidValue, LimitExceeded
from ..proto.limits import MAX_FOLLOWED_PATTERNS, MAX_FOLLOWS
from ..proto.names import FLEET_FLOW, matches
from ..sync.storage.store import Store

Tensors = Literal["all", "on-demand"]


def check_tensors(tensors: Tensors | None) -> None:
    if tensors not in (None, "all", "on-demand"):
        raise InvalidValue(f"tensors must be 'all' or 'on-demand', not {tensors!r:.80}")


class Following:
    def __init__(self, store: Store) -> None:
        self._store, self._database = store, store.database

    def add(self, text: str, is_pattern: bool, tensors: Tensors | None) -> bool:
        """Returns whether anything changed."""
        store, database = self._store, self._database
        sql = "SELECT 1 FROM follows WHERE is_pattern = ? AND text = ?"
        if tensors is None and database.value(sql, is_pattern, text) and (is_pattern or store.find(text)):
            return False
        with database.write():
            if not database.value(sql, is_pattern, text):
                if self._is_full() or (is_pattern and len(self._patterns()) >= MAX_FOLLOWED_PATTERNS):
                    raise LimitExceeded(
                        f"a replica follows at most {MAX_FOLLOWS} flows and {MAX_FOLLOWED_PATTERNS} patterns"
                    )
                database.run("INSERT INTO follows (is_pattern, text) VALUES (?, ?)", is_pattern, text)
            names = [name for name in store.names() if matches(name, [text])] if is_pattern and tensors else []
            for flow in map(store.ensure, names if is_pattern else [text]):
                if tensors is not None:
                    flow.chunks.set_on_demand(tensors == "on-demand")
            if is_pattern and tensors is not None:
                others = [choice for choice in store.setting("on demand") or () if choice[0] != text]
                store.set_setting("on demand", [[text, tensors == "on-demand"], *others])
        return True

    def note_new(self, name: str) -> None:
        """In the transaction that makes a flow. One that a peer or a bundle brought would otherwise always differ."""
        if name != FLEET_FLOW and not matches(name, self._patterns()) and not self._is_full():
            self._database.run("INSERT OR IGNORE INTO follows (is_pattern, text) VALUES (0, ?)", name)
        choices = self._store.setting("on demand") or ()  # the newest first
        if name != FLEET_FLOW and next(
            (on_demand for pattern, on_demand in choices if matches(name, [pattern])), False
        ):
            self._database.run("UPDATE flows SET on_demand = 1 WHERE name = ?", name)

    def _patterns(self) -> list[str]:
        return [str(text) for (text,) in self._database.rows("SELECT text FROM follows WHERE is_pattern = 1")]

    def _is_full(self) -> bool:
        return bool((self._database.value("SELECT max(number) FROM follows") or 0) >= MAX_FOLLOWS)
