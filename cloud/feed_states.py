"""The state of a flow at each point of the change feed.

The feed lists spans of nodes. Adding them up in its order gives each branch's heads at any point, and checkpoints of
those heads keep the sum short. They are a cache that readers fill, so the feed of any release has states.
"""

from __future__ import annotations

from contextlib import suppress

from ..proto.errors import Corrupted, StorageError
from ..proto.packing import pack, unpack
from ..sync.flow.branch import ROOT
from ..sync.graph.ancestry import Heads, Spans, within
from ..sync.history.open_flow import OpenFlow

FEED_STATE_TABLES = (
    "CREATE INDEX changes_by_name ON changes (name, number)",
    "CREATE TABLE feed_heads (name TEXT, number INTEGER, heads BLOB NOT NULL, PRIMARY KEY (name, number))",
)
_SPANS_PER_CHECKPOINT = 16
"""Or as many as there are heads, so that the checkpoints never take more room than the spans."""
_SPANS_AT_ONCE = 1000
_VERSION = "SELECT revision, trims FROM flows WHERE id = ?"


def start_heads_at(flow: OpenFlow, heads: dict[str, Heads]) -> None:
    """In the transaction that takes these states' nodes out of the feed."""
    flow.database.run("DELETE FROM feed_heads WHERE name = ?", flow.name)
    stored = flow.database.vault.seal(_place(flow, 0), pack(list(heads.items())))
    flow.database.run("INSERT INTO feed_heads VALUES (?, 0, ?)", flow.name, stored)


def _place(flow: OpenFlow, number: int) -> bytes:
    return b"feed heads %d %b" % (number, flow.name.encode())


class FeedHeads:
    """One flow's heads as the feed goes by, from the span that holds item `item`. Callers hold the database's lock."""

    def __init__(self, flow: OpenFlow, item: int) -> None:
        self._flow, self._database, self._item = flow, flow.database, item
        self._number = self._spans_unsaved = 0
        self._heads: dict[str, set[int]] = {}
        self._ids: dict[int, str] = {}
        self._version = self._database.rows(_VERSION, flow.number)
        self._unsaved: list[tuple[str, int, bytes]] = []
        sql = "SELECT number, heads FROM feed_heads WHERE name = ? AND number < ? ORDER BY number DESC LIMIT 1"
        for number, stored in self._database.rows(sql, flow.name, item):
            self._number = number
            data = self._database.vault.open(_place(flow, number), stored)
            if data is None:
                raise Corrupted(f"the change feed's record of flow {flow.name!r} was altered")
            self._heads = {branch: set(heads) for branch, heads in unpack(data, "the feed's heads")}

    def catch_up(self) -> bool:
        """Add some of the earlier spans. False if more are left, as in a feed that was read without states."""
        sql = """SELECT number, first, last FROM changes WHERE name = ? AND number > ? AND number < ?
                 AND removed_ms IS NULL                 ORDER BY number LIMIT ?"""
        spans = self._database.rows(sql, self._flow.name, self._number, self._item, _SPANS_AT_ONCE)
        for number, first, last in spans:
            self.add(number, first, last)
        return len(spans) < _SPANS_AT_ONCE

    def add(self, number: int, first: int, last: int) -> frozenset[int]:
        """Take the flow's next span. Returns the heads of its branch that are concurrent with it."""
        flow, parents = self._flow, self._flow.graph.parents(first)
        branch = flow.header(first).branch  # a span lies in one segment, which has one branch
        heads = self._heads.setdefault(branch, set())
        others = heads.difference(parents)
        # Only through another branch can a head be an ancestor without being a parent.
        if others and any(flow.header(parent).branch != branch for parent in parents if parent not in heads):
            others = {head for head in others if not flow.graph.includes(parents, [head])}
        self._heads[branch], self._number = others | {last}, number
        self._spans_unsaved += 1
        if self._spans_unsaved >= max(_SPANS_PER_CHECKPOINT, sum(map(len, self._heads.values()))):
            data = pack([[name, sorted(some)] for name, some in self._heads.items()])
            self._unsaved.append((flow.name, number, self._database.vault.seal(_place(flow, number), data)))
            self._spans_unsaved = 0
        return frozenset(others)

    def state_id(self, concurrent: frozenset[int], position: int, node: bytes, aside: Spans) -> str:
        """Of the state with a node and the heads that are `concurrent` with it, less what is set aside."""
        graph, admitted = self._flow.graph, {*concurrent, position}
        self._ids[position] = node.hex()
        if aside and any(within(aside, head) for head in admitted):
            waiting, admitted, entered = list(admitted), set(), set()
            while waiting:
                if not within(aside, at := waiting.pop()):
                    admitted.add(at)
                elif (segment := at >> 32) not in entered:
                    entered.add(segment)
                    waiting += graph.parents(aside[segment][0])
            admitted = set(graph.reduce(admitted))
        self._ids = {head: self._ids.get(head) or self._flow.id_of(head).hex() for head in admitted}
        return "+".join(sorted(self._ids.values())) or ROOT

    def state_of(self, branch: str) -> str:
        heads = self._flow.graph.reduce(self._heads.get(branch, ()))
        return "+".join(sorted(self._flow.id_of(head).hex() for head in heads)) or ROOT

    def save(self) -> None:
        """Without room for the checkpoints, the next reader works them out again."""
        rows, self._unsaved = self._unsaved, []
        if rows:
            with suppress(StorageError), self._database.write(durable=False, flows=[self._flow.name]):
                if self._database.rows(_VERSION, self._flow.number) == self._version:
                    self._database.run_many("INSERT INTO feed_heads VALUES (?, ?, ?) ON CONFLICT DO NOTHING", rows)
