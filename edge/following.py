"""Which flows a device receives, how much of their history, and whether their tensors come unasked."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from math import inf
from typing import Literal

from ..proto.errors import DiskFull, InvalidValue, LimitExceeded, UsageError
from ..proto.limits import MAX_FOLLOWED_PATTERNS, MAX_FOLLOWS
from ..proto.names import FLEET_FLOW, matches
from ..sync.history.host import Host
from ..sync.storage import sync_state
from ..sync.storage.relayed import held_for_others, is_relayed, relayed_names, unmark_relayed

Tensors = Literal["all", "on-demand"]


def check_tensors(tensors: Tensors | None) -> None:
    if tensors not in (None, "all", "on-demand"):
        raise InvalidValue(f"tensors must be 'all' or 'on-demand', not {tensors!r:.80}")


def check_keep(keep_s: object) -> None:
    if keep_s is not None and (isinstance(keep_s, bool) or not isinstance(keep_s, int | float) or not keep_s >= 0):
        raise InvalidValue(f"keep_s must be a number of seconds from 0 up, or math.inf for all, not {keep_s!r:.80}")


class Following:
    def __init__(self, host: Host) -> None:
        self._host, self._database = host, host.database

    def add(self, text: str, is_pattern: bool, tensors: Tensors | None, keep_s: float | None = None) -> bool:
        """Returns whether anything changed."""
        host, database = self._host, self._database
        sql = "SELECT 1 FROM follows WHERE is_pattern = ? AND text = ?"
        if (
            tensors is None
            and keep_s is None
            and database.value(sql, is_pattern, text)
            and (is_pattern or host.find(text))
        ):
            return False
        if not is_pattern and (kept := host.find(text)) and kept.deleted:
            return False
        with database.write():
            if not database.value(sql, is_pattern, text):
                if self._is_full() or (is_pattern and len(self._patterns()) >= MAX_FOLLOWED_PATTERNS):
                    raise LimitExceeded(
                        f"a replica follows at most {MAX_FOLLOWS} flows and {MAX_FOLLOWED_PATTERNS} patterns"
                    )
                database.run("INSERT INTO follows (is_pattern, text) VALUES (?, ?)", is_pattern, text)
            if keep_s is not None:
                sql = "UPDATE follows SET keep_s = ? WHERE is_pattern = ? AND text = ?"
                database.run(sql, float(keep_s) if keep_s < 1 << 60 else inf, is_pattern, text)
            if not is_pattern:
                sync_state.forget_dropped(database, text)
            for name in relayed_names(database) if is_pattern else [text]:
                wanted = not is_pattern or (matches(name, [text]) and not sync_state.is_dropped(database, name))
                if wanted and unmark_relayed(database, name):
                    host.ensure(name).chunks.set_on_demand(self._is_on_demand(name))
            names = [name for name in host.store.names() if matches(name, [text])] if is_pattern and tensors else []
            for flow in map(host.ensure, names if is_pattern else [text]):
                if tensors is not None:
                    flow.chunks.set_on_demand(tensors == "on-demand")
            if is_pattern and tensors is not None:
                others = [choice for choice in host.store.setting("on demand") or () if choice[0] != text]
                host.store.set_setting("on demand", [[text, tensors == "on-demand"], *others])
        return True

    def remove(self, patterns: Collection[str]) -> None:
        """The flows that are here are followed by name from now on, so that none goes stale unnoticed."""
        host, database = self._host, self._database
        with database.write():
            followed = self._patterns()
            for pattern in sorted(set(patterns).difference(followed)):
                hint = "it is a flow, which `drop` removes" if host.find(pattern) else f"the patterns are {followed}"
                raise UsageError(f"this replica follows no pattern {pattern!r}: {hint}")
            kept = {name: sync_state.keep_s(database, name) for name in self.names() if matches(name, patterns)}
            database.run_many("DELETE FROM follows WHERE is_pattern = 1 AND text = ?", [[one] for one in patterns])
            left = self._patterns()
            for name, keep_s in kept.items():
                if not matches(name, left) and not self._is_full():
                    database.run("INSERT OR IGNORE INTO follows (is_pattern, text) VALUES (0, ?)", name)
                    sql = "UPDATE follows SET keep_s = coalesce(keep_s, ?) WHERE is_pattern = 0 AND text = ?"
                    database.run(sql, keep_s, name)
            for name in sync_state.dropped_flows(database):
                if not matches(name, left):
                    sync_state.forget_dropped(database, name)
            if choices := host.store.setting("on demand"):
                host.store.set_setting("on demand", [choice for choice in choices if choice[0] not in patterns])
            sync_state.FollowTables(database).note_removal()

    def has_pattern_for(self, name: str) -> bool:
        return matches(name, self._patterns())

    def note_left(self, name: str) -> None:
        """In the transaction after which a flow is no longer synced."""
        self._database.run("DELETE FROM follows WHERE is_pattern = 0 AND text = ?", name)
        tables = sync_state.FollowTables(self._database)
        tables.note_removal()
        tables.drop_all_scopes()  # of a hub's guests, which may name it

    def note_removed(self, name: str) -> None:
        self.note_left(name)
        unmark_relayed(self._database, name)
        self._host.store.set_setting("flows", self._host.store.setting("flows") - 1)

    def names(self) -> list[str]:
        """Of the flows that are this device's own concern."""
        with self._database.moment(FLEET_FLOW):
            relayed = relayed_names(self._database)
            return [name for name in self._host.store.names() if name not in relayed]

    def count(self) -> int:
        sql = "SELECT count(*) FROM flows WHERE name != ? AND name NOT IN (SELECT name FROM relayed)"
        return int(self._database.value(sql, FLEET_FLOW))

    def note_new(self, name: str) -> None:
        """In the transaction that makes a flow. One that a bundle brought would otherwise always differ."""
        database = self._database
        self._host.store.set_setting("flows", (self._host.store.setting("flows") or 0) + 1)  # so that its removal shows
        if name == FLEET_FLOW:
            return
        if not (relayed := is_relayed(database, name)):
            sync_state.forget_dropped(database, name)
        if not relayed and not matches(name, self._patterns()) and not self._is_full():
            database.run("INSERT OR IGNORE INTO follows (is_pattern, text) VALUES (0, ?)", name)
        if relayed or self._is_on_demand(name):
            database.run("UPDATE flows SET on_demand = 1 WHERE name = ?", name)

    def forget_dropped(self) -> None:
        """Remove the names of the flows that were relayed and dropped. Only on opening, and with nobody else there."""
        host, database = self._host, self._database
        if not relayed_names(database) or not database.is_alone():
            return
        with suppress(DiskFull), database.write(durable=False):
            for name in relayed_names(database).difference(held_for_others(database)):
                database.run("DELETE FROM partial_chunks WHERE flow = (SELECT id FROM flows WHERE name = ?)", name)
                if number := host.store.number_of(name):
                    host.store.remove_flow(number)
                    host.store.set_setting("flows", host.store.setting("flows") - 1)
                unmark_relayed(database, name)

    def _is_on_demand(self, name: str) -> bool:
        choices = self._host.store.setting("on demand") or ()  # the newest first
        return next((bool(on_demand) for pattern, on_demand in choices if matches(name, [pattern])), False)

    def _patterns(self) -> list[str]:
        return [str(text) for (text,) in self._database.rows("SELECT text FROM follows WHERE is_pattern = 1")]

    def _is_full(self) -> bool:
        counts = (self._database.value(f"SELECT {how} FROM follows") or 0 for how in ("max(number)", "count(*)"))
        return all(count >= MAX_FOLLOWS for count in counts)  # the first is quick, but includes removed follows
