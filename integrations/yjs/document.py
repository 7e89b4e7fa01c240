"""A pycrdt document that takes a client's update only once all of it has been checked."""

from __future__ import annotations

import re
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from math import inf
from typing import Any

import pycrdt

from ...edge import InvalidValue, LimitExceeded, MalformedMessage
from .diff import splices, trimmed
from .encoding import DELETED, NOT_PLAIN, STRING, VALUES, Item, Reader, Update, decode, encode, numbers

MAX_DOCUMENT_BYTES = 4 << 20
MAX_CLOCKS = 8 << 20
"""Characters ever inserted, deleted ones too."""
MAX_APPLY_S = 10

TEXT, STATUS = "text", "flowstate"
_BATCH = 128
_IN_TEXT, _SECOND_HALF, _IN_STATUS = b"t", b"h", b"s"
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")

Clocks = dict[int, int]
Footprint = frozenset[tuple[int, ...]]
"""What a document has, without content: (client, clock) for what was inserted, and the deleted ranges."""


class OutOfStep(MalformedMessage):
    """An update does not fit this document, though its sender's own may be sound."""


class Document:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self.doc: pycrdt.Doc[Any] = pycrdt.Doc()
        self.text: pycrdt.Text = self.doc.get(TEXT, type=pycrdt.Text)
        self.status: pycrdt.Map[str] = self.doc.get(STATUS, type=pycrdt.Map)
        self._places: dict[int, bytearray] = {}  # for each client, what stands at each of its clocks
        self._size = 0  # at least the size of the whole document

    @classmethod
    def of(cls, data: bytes) -> Document:
        """From a client's whole document, which may carry parts that it could not place yet."""
        document = cls()
        document.apply(document.checked(data, whole=True))
        return document

    def checked(self, data: bytes, whole: bool = False) -> Update:
        """What is new in an update, with each item after those that it refers to. It changes nothing."""
        if self._size + len(data) > MAX_DOCUMENT_BYTES:
            self._size = len(self.doc.get_update())
        if len(data) + (0 if whole else self._size) > MAX_DOCUMENT_BYTES:
            raise LimitExceeded(f"the Yjs document would be over {MAX_DOCUMENT_BYTES} bytes")
        self._note_own_edits()
        update, places = decode(data), _Places(self._places)
        items = places.add(update.items, whole)
        deleted = []
        for client, start, stop in update.deleted:
            if stop > places.clock(client) and not whole:
                raise OutOfStep("a Yjs update deletes what the server does not have")
            if start < (stop := min(stop, places.clock(client))):
                places.check_cut(client, start)
                places.check_cut(client, stop)
                deleted.append((client, start, stop))
        return Update(items, deleted)

    def apply(self, update: Update) -> None:
        """Take a checked update. After a LimitExceeded it has only a part, and must be discarded."""
        items, deleted = update
        batches = [encode(items[at : at + _BATCH], ()) for at in range(0, len(items), _BATCH)]
        batches += [encode((), deleted[at : at + _BATCH]) for at in range(0, len(deleted), _BATCH)]
        deadline = time.thread_time() + MAX_APPLY_S
        # Placing items can take quadratic time, and pycrdt holds the interpreter's lock throughout a call.
        for batch in batches:
            if time.thread_time() > deadline:
                raise LimitExceeded(f"a Yjs update takes over {MAX_APPLY_S} s to apply")
            self.doc.apply_update(batch)
            self._size += len(batch)
        self._note(items)

    def show(self, text: str) -> None:
        """Change only what differs, which leaves cursors where they are."""
        if (old := str(self.text)) == text:
            return
        position = offset = 0  # pycrdt counts UTF-8 bytes
        with self.doc.transaction():
            for start, stop, inserted in (trimmed(old, splice) for splice in splices(old, text)):
                offset += len(old[position:start].encode())
                if stop > start:
                    del self.text[offset : offset + len(old[start:stop].encode())]
                if inserted:
                    self.text.insert(offset, inserted)
                position, offset = stop, offset + len(inserted.encode())

    def footprint(self) -> Footprint:
        deleted = decode(self.doc.get_update(self.doc.get_state())).deleted
        return frozenset([*self.clocks().items(), *deleted])

    def clocks(self) -> Clocks:
        reader = Reader(self.doc.get_state())
        return {reader.number(): reader.number() for _ in range(reader.number())}

    def since(self, clocks: Clocks) -> bytes:
        """The update for a document that has come this far."""
        return self.doc.get_update(state_vector(clocks))

    def _note_own_edits(self) -> None:
        noted = {client: len(places) for client, places in self._places.items()}
        if self.clocks() != noted:
            self._size += len(data := self.since(noted))
            self._note(decode(data).items)

    def _note(self, items: list[Item]) -> None:
        places = _Places(self._places)
        places.add(items, False)
        for client, added in places.added.items():
            self._places.setdefault(client, bytearray()).extend(added)


def state_vector(clocks: Clocks) -> bytes:
    return numbers(len(clocks), *(number for pair in clocks.items() for number in pair))


def covers(footprint: Footprint, parts: Iterable[Iterable[int]]) -> bool:
    """Whether a document has these parts of another's footprint."""
    clocks = {part[0]: part[1] for part in footprint if len(part) == 2}
    deleted = sorted(part for part in footprint if len(part) == 3)

    def has(part: tuple[int, ...]) -> bool:
        if len(part) == 2:
            return clocks.get(part[0], 0) >= part[1]
        at = bisect_right(deleted, (*part[:2], inf))
        return at > 0 and deleted[at - 1][0] == part[0] and deleted[at - 1][2] >= part[2]

    return all(has(tuple(part)) for part in parts)


class _Places:
    """What stands at each clock of a document, and of the items that are about to be added to it."""

    def __init__(self, known: dict[int, bytearray]) -> None:
        self._known = known
        self.added: dict[int, bytearray] = {}
        self._total = sum(map(len, known.values()))

    def clock(self, client: int) -> int:
        return len(self._known.get(client, b"")) + len(self.added.get(client, b""))

    def _at(self, client: int, clock: int) -> bytes:
        known = self._known.get(client, b"")
        places, at = (known, clock) if clock < len(known) else (self.added.get(client, b""), clock - len(known))
        return bytes(places[at : at + 1])

    def check_cut(self, client: int, clock: int) -> None:
        """Yjs turns the halves of a character into U+FFFD, while pycrdt loses count."""
        if self._at(client, clock) == _SECOND_HALF:
            raise OutOfStep("a Yjs update cuts a character in two")

    def add(self, items: list[Item], skip_unplaced: bool) -> list[Item]:
        """Returns the new ones, each after those that it refers to."""
        queues: dict[int, deque[Item]] = {}
        for item in items:
            queues.setdefault(item.client, deque()).append(item)
        placed, stuck = [], set()
        for first in queues:
            waiting = {first: None}  # a stack of clients, each of which needs an item of the next
            while waiting:
                client = next(reversed(waiting))
                if not queues[client] or client in stuck:
                    waiting.popitem()
                    continue
                item = queues[client][0]
                needed = [one for one in (item.left, item.right, (client, item.clock - 1)) if one]
                missing = next((other for other, clock in needed if clock >= self.clock(other)), None)
                if missing is None:
                    queues[client].popleft()
                    if item.clock + item.length > self.clock(client):
                        placed.append(self._add(item))
                elif queues.get(missing) and missing not in waiting and missing not in stuck:
                    waiting[missing] = None
                elif skip_unplaced:
                    stuck.add(client)
                else:
                    raise OutOfStep("a Yjs update builds on what the server does not have")
                if missing is None and len(waiting) > 1:
                    waiting.popitem()  # the client below may need no more than that
        return placed

    def _add(self, item: Item) -> Item:
        client, clock = item.client, self.clock(item.client)
        if known := clock - item.clock:
            try:
                content = item.content.decode().encode("utf-16-le")[2 * known :].decode("utf-16-le").encode()
            except UnicodeDecodeError:
                raise OutOfStep("a Yjs update cuts a character in two") from None
            left = client, clock - 1
            item = Item(client, clock, item.length - known, left, item.right, None, None, item.kind, content)
        self._total += item.length
        if self._total > MAX_CLOCKS:
            raise LimitExceeded(f"the Yjs document has seen over {MAX_CLOCKS} characters: open a new one")
        if item.left:
            self.check_cut(item.left[0], item.left[1] + 1)
        if item.right:
            self.check_cut(*item.right)
        in_status = {self._at(*one) == _IN_STATUS for one in (item.left, item.right) if one}
        if item.root is not None and item.root == (TEXT if item.key is None else STATUS):
            in_status = {item.root == STATUS}
        if in_status == {True} and item.kind in (VALUES, DELETED):
            places = _IN_STATUS * item.length
        elif in_status == {False} and item.kind == STRING:
            places = (_IN_TEXT + _SECOND_HALF).join(_IN_TEXT * len(run) for run in _ASTRAL.split(item.content.decode()))
        elif in_status == {False} and item.kind == DELETED:
            places = _IN_TEXT * item.length
        else:
            raise InvalidValue(NOT_PLAIN)
        self.added.setdefault(client, bytearray()).extend(places)
        return item
