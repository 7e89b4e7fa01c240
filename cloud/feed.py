"""The change feed: every node of the fleet once, in one order, parents first.

Its readers number the nodes, so a fleet without readers pays nothing. A flow's `shared` tips say how far its nodes are
numbered, and its `unsent` heads that there are more. The feed holds no values, so an erasure leaves nothing in it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from ..proto.errors import Corrupted, InvalidValue, UnknownFlow
from ..proto.names import MAIN
from ..proto.nodes import NodeKind, time_of
from ..proto.packing import pack, unpack
from ..proto.versions import NODES
from ..sync.graph.ancestry import GENERATION, Heads, Spans
from ..sync.history.host import Host
from ..sync.history.open_flow import OpenFlow
from ..sync.storage.chunks import Trimmed
from ..sync.storage.store import AGGREGATOR_NAME
from .feed_states import FeedHeads, start_heads_at

CHANGES_TABLE = """CREATE TABLE changes (
    number INTEGER PRIMARY KEY, name TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL,
    mark BLOB NOT NULL)"""
"""A span of nodes. `number` is that of its last node in the feed. `mark` is random and part of each cursor, so a
restored database, which may give the same numbers to other nodes, knows that a cursor is not its own."""
MAX_PAGE = 1000
MAX_PAGE_STATE_BYTES = 4 << 20
"""A state's id grows with its heads, so a page ends early once its ids take this much."""
REMOVALS_COLUMN = "ALTER TABLE changes ADD removed_ms INTEGER"
"""Set in a row that stands for the trimming, or without a name the deletion, of the flow with the id `first`."""
_IS_ITEM = "(name != '' OR removed_ms IS NOT NULL)"
_FLOWS_AT_ONCE = 32
FEED_LOCK = "\0changes"


@dataclass(frozen=True)
class Committed:
    cursor: str
    """Give it as `after` to go on from here."""
    flow: str
    branch: str
    node: str
    state: str
    """The merged state of the flow's branch, with this node and all before it in the feed. Read this one."""
    parents: tuple[str, ...]
    author: str
    kind: str
    time: datetime
    """By its author's clock."""
    revoked: bool
    """Its author had been revoked, and it has not been readmitted, as of this reading."""
    flow_id: int
    """No other flow ever has it. An item of the kind "deleted" has no name, and one of the kind "trimmed" no node."""

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "parents": list(self.parents), "time": self.time.isoformat()}


class _Span(NamedTuple):
    """A row of `changes`."""

    number: int
    name: str
    first: int
    last: int
    mark: bytes
    removed_ms: int | None


def remove_from_feed(host: Host, name: str) -> None:
    """Its spans stay without a name, so that every cursor still works."""
    database, flow_id = host.database, host.store.number_of(name)
    database.run("DELETE FROM feed_heads WHERE name = ?", name)
    if database.run(
        "UPDATE changes SET name = '', removed_ms = NULL WHERE name = ?", name
    ):  # or no reader has heard of it
        now_ms = _note_removal(host)
        row = database.value("SELECT max(number) FROM changes") + 1, flow_id, flow_id, database.random(6), now_ms
        database.run("INSERT INTO changes VALUES (?, '', ?, ?, ?, ?)", *row)


def _note_removal(host: Host) -> int:
    """Readers that are in the middle of a page start it again. Returns the time."""
    database = host.database
    if not database.run("UPDATE counters SET value = value + 1 WHERE name = 'feed removals'"):
        database.run("INSERT INTO counters VALUES ('feed removals', 1)")
    return max(int(host.environment.clock() * 1000), 0)


@contextmanager
def skipping_trimmed(host: Host, flow: OpenFlow, cut: Sequence[Heads]) -> Iterator[None]:
    """Around a trim, in its transaction, which holds FEED_LOCK. The feed then leaves out all up to the `cut`."""
    _number(host, [flow.name])
    graph, trims = flow.graph, flow.trims
    heads = {one: _last_within(flow, cut, flow.heads(one)) for one in flow.branches()}
    below = graph.unseen({head for state in cut for head in state})
    yield
    if flow.trims != trims:
        _replace_spans(host, flow, heads, lambda first: below.get(first >> 32, (0, 0))[1])


def _last_within(flow: OpenFlow, states: Sequence[Heads], heads: Heads) -> Heads:
    return flow.graph.reduce(head for state in states if flow.graph.includes(heads, state) for head in state)


@contextmanager
def restarting_feed(host: Host, flow: OpenFlow) -> Iterator[None]:
    """The same around a change that gives all the flow's nodes new positions. The feed goes on after them."""
    _number(host, [flow.name])
    yield
    _replace_spans(host, flow, {one: flow.heads(one) for one in flow.branches()}, lambda first: first | GENERATION)
    _note_numbered(flow)


def _replace_spans(host: Host, flow: OpenFlow, heads: dict[str, Heads], last_gone: Callable[[int], int]) -> None:
    """One item of the kind "trimmed" takes the place of the last that goes, so only readers that missed some see it."""
    database, newest = host.database, None
    spans = map(_Span._make, database.rows("SELECT * FROM changes WHERE name = ? ORDER BY number", flow.name))
    for number, _, first, last, mark, removed_ms in spans:
        gone = last if removed_ms is not None else min(last_gone(first), last)
        if gone == last:
            database.run("UPDATE changes SET name = '', removed_ms = NULL WHERE number = ?", number)
        elif gone >= first:
            database.run("UPDATE changes SET first = ? WHERE number = ?", gone + 1, number)
        if gone >= first:
            newest = number - (last - gone), mark
    now_ms = _note_removal(host)
    if newest:
        database.run("DELETE FROM changes WHERE number = ?", newest[0])
        row = newest[0], flow.name, flow.number, flow.number, newest[1], now_ms
        database.run("INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?)", *row)
    start_heads_at(flow, heads)


def _number(host: Host, names: list[str]) -> None:
    database, rows = host.database, []
    with database.write(flows=[FEED_LOCK, *names]):
        number = database.value("SELECT max(number) FROM changes") or 0
        for flow in filter(None, map(host.find, names)):
            stored = database.value("SELECT shared FROM flows WHERE id = ?", flow.number)
            for first, last in flow.graph.in_order(
                flow.graph.unseen(flow.tips(), unpack(stored or b"\x90", "the feed"))
            ):
                number += last - first + 1
                rows.append((number, flow.name, first, last, database.random(6)))
            _note_numbered(flow)
        database.run_many("INSERT INTO changes VALUES (?, ?, ?, ?, ?, NULL)", rows)


def _note_numbered(flow: OpenFlow) -> None:
    flow.database.run("UPDATE flows SET shared = ? WHERE id = ?", pack(list(flow.tips())), flow.number)
    flow.database.run("UPDATE heads SET unsent = 0 WHERE flow = ? AND unsent = 1", flow.number)


class Feed:
    def __init__(self, host: Host) -> None:
        self._host, self._database = host, host.database
        self._waiting: list[str] = []  # the rest of a pass over the flows, so that busy ones starve no other

    def page(self, after: str | None, limit: int) -> list[Committed]:
        if type(limit) is not int or not 1 <= limit <= MAX_PAGE:
            raise InvalidValue(f"a page of changes holds 1 to {MAX_PAGE}")
        with self._database.lock:
            self._host.refresh()
            number = 0 if after is None else self._number_of(after)
        sql = f"SELECT number - (last - first) FROM changes WHERE number > ? AND {_IS_ITEM} ORDER BY number LIMIT 1"
        while True:
            self._number_up_to(number + limit)
            length = self._length()
            if (start := self._database.value(sql, number)) is None:
                if length <= number:
                    return []
                number = length
            elif start > number + 1:  # those in between were deleted
                number = start - 1
            else:
                layout = self._layout()
                try:
                    if (page := self._read(number, limit)) and self._layout() == layout:
                        return page
                except (UnknownFlow, Trimmed, Corrupted):
                    if self._layout() == layout:
                        raise  # otherwise a flow was deleted or trimmed while the page was read

    def _layout(self) -> object:
        return self._database.value("SELECT value FROM counters WHERE name = 'feed removals'")

    def _spans(self, after: int, limit: int) -> list[_Span]:
        sql = f"SELECT * FROM changes WHERE number > ? AND {_IS_ITEM} ORDER BY number LIMIT ?"
        spans = map(_Span._make, self._database.rows(sql, after, limit))
        return [span for span in spans if span.number - (span.last - span.first) <= after + limit]

    def _number_up_to(self, number: int) -> None:
        looked = False
        while True:
            with self._database.lock:  # and no longer, since requests wait for it
                if self._length() >= number or (looked and not self._waiting):
                    return
                if not self._waiting:
                    self._waiting, looked = self._host.store.unsent(), True
                some, self._waiting = self._waiting[:_FLOWS_AT_ONCE], self._waiting[_FLOWS_AT_ONCE:]
                if some:
                    _number(self._host, some)

    def _number_of(self, cursor: str) -> int:
        found = re.fullmatch(r"([1-9][0-9]{0,17})-([0-9a-f]{12})", cursor) if isinstance(cursor, str) else None
        if found is None:
            raise InvalidValue(f"{cursor!r:.80} is not a cursor of the change feed")
        sql = "SELECT mark FROM changes WHERE number >= ? ORDER BY number LIMIT 1"
        if self._database.value(sql, int(found[1])) != bytes.fromhex(found[2]):
            raise InvalidValue(
                f"the feed has no change {cursor}: it is another fleet's, or the database was restored. "
                "Read it again from the start, and skip the nodes that you have"
            )
        return int(found[1])

    def _length(self) -> int:
        return self._database.value("SELECT max(number) FROM changes") or 0

    def _read(self, after: int, limit: int) -> list[Committed]:
        wanted = self._spans(after, limit)
        heads = {name: self._heads_before(name, after + 1) for name in sorted({one.name for one in wanted} - {""})}
        page, size_bytes = [], 0
        with self._database.lock:
            for change in self._items(wanted, heads, after + 1, after + limit):
                page.append(change)
                if (size_bytes := size_bytes + len(change.state)) > MAX_PAGE_STATE_BYTES:
                    break
            for one in heads.values():
                one.save()
        return page

    def _heads_before(self, name: str, item: int) -> FeedHeads:
        with self._database.lock:
            heads = FeedHeads(self._host.existing(name), item)
        while True:
            with self._database.lock:
                if heads.catch_up():
                    return heads
                heads.save()

    def _items(self, spans: list[_Span], heads: dict[str, FeedHeads], start: int, end: int) -> Iterator[Committed]:
        host, authors, aside = self._host, dict[bytes, str](), dict[str, Spans]()
        for number, name, first, last, mark, removed_ms in spans:
            if removed_ms is not None:
                branch, kind = (MAIN, "trimmed") if name else ("", "deleted")
                state, cursor = heads[name].state_of(MAIN) if name else "", f"{number}-{mark.hex()}"
                yield Committed(
                    cursor, name, branch, "", state, (), AGGREGATOR_NAME, kind, time_of(removed_ms), False, first
                )
                continue
            flow, offset = host.existing(name), number - last
            if name not in aside:
                aside[name] = host.trust.aside(flow) if host.trust.revoked else {}
            concurrent = heads[name].add(number, first, last)
            for position, node, header in flow.headers(max(first, start - offset), min(last, end - offset)):
                if header.author not in authors:
                    authors[header.author] = host.store.author_name(header.author)
                yield Committed(
                    f"{position + offset}-{mark.hex()}",
                    name,
                    header.branch,
                    node.hex(),
                    heads[name].state_id(concurrent, position, node, aside[name]),
                    tuple(parent.hex() for parent in header.parents),
                    authors[header.author],
                    NodeKind(header.kind).name.lower() if header.version <= NODES.newest else "unknown",
                    time_of(header.time_ms),
                    not host.trust.covers(flow, position, header.author),
                    flow.number,
                )
