"""A thread's checkpoints, batches of writes and heads. See `integrations/langgraph/events.py`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgpack

from ....proto.errors import UpgradeRequired
from .objects import NONSENSE

FORMAT = 2

Position = tuple[str, bytes]
"""A checkpoint, and the last batch that was written on it."""


class Checkpoint(NamedTuple):
    life: str
    clock: int
    writer: bytes
    ns: str
    id: str
    parent: str
    consumed: bytes
    replaces: tuple[Position, ...]
    merged: tuple[str, ...]
    under: str
    header: bytes
    metadata: bytes
    channels: dict[str, bytes]
    transcripts: dict[str, tuple[str, int, bytes]]


class Batch(NamedTuple):
    life: str
    clock: int
    writer: bytes
    ns: str
    id: bytes
    checkpoint: str
    after: bytes
    advances: bool
    child: str
    replaces: tuple[Position, ...]
    task: str
    path: str
    writes: tuple[tuple[int, str, bytes], ...]


class Pruned(NamedTuple):
    life: str
    clock: int
    checkpoints: tuple[tuple[str, str], ...]


Event = Checkpoint | Batch | Pruned

_KINDS = (Checkpoint, Batch, Pruned)
_TYPES = (
    [int, bytes, str, str, str, bytes, tuple, tuple, str, bytes, bytes, dict, dict],
    [int, bytes, str, bytes, str, bytes, bool, str, tuple, str, str, tuple],
    [int, tuple],
)


def unpack_entry(life: Any, entry: Any) -> tuple[int, list[Event]]:
    """Its format and events. No events for what is no entry of a thread."""
    with suppress(*NONSENSE):
        if type(life) is str and type(entry) is bytes:
            version, rows = msgpack.unpackb(entry, use_list=False, unicode_errors="surrogatepass")
            if type(version) is int and all(list(map(type, fields)) == _TYPES[kind] for kind, fields in rows):
                events: list[Event] = [_KINDS[kind](life, *fields) for kind, fields in rows]
                if all(map(_is_sound, events)):
                    return version, events
    return FORMAT, []


def read_entry(life: Any, entry: Any) -> list[Event]:
    version, events = unpack_entry(life, entry)
    if events and version > FORMAT:
        raise UpgradeRequired(f"this thread was written in format {version}; upgrade FlowState to read it")
    return events


def _is_sound(event: Event) -> bool:
    def have(rows: Any, *types: type) -> bool:
        return all(type(row) is tuple and tuple(map(type, row)) == types for row in rows)

    if isinstance(event, Pruned):
        return have(event.checkpoints, str, str)
    if isinstance(event, Batch):
        return have(event.replaces, str, bytes) and have(event.writes, int, str, bytes)
    transcripts = have(event.transcripts.values(), str, int, bytes)
    return have(event.replaces, str, bytes) and have(event.channels.items(), str, bytes) and transcripts


class Graph:
    """The checkpoints of one namespace: the outermost graph, or one run of a subgraph."""

    def __init__(self) -> None:
        self.checkpoints: dict[str, Checkpoint] = {}
        self.pruned: set[str] = set()
        self._batches: dict[str, dict[bytes, Batch]] = {}
        self._ends: dict[Position, tuple[int, bytes]] = {}
        self._passed: set[Position] = set()

    def add(self, event: Checkpoint | Batch) -> None:
        if isinstance(event, Checkpoint):
            self.checkpoints[event.id] = event
            end, follows = (event.id, b""), (event.parent, event.consumed)
        else:
            self._batches.setdefault(event.checkpoint, {})[event.id] = event
            if not event.advances:
                return
            end, follows = (event.checkpoint, event.id), (event.checkpoint, event.after)
        self._ends[end] = event.clock, event.writer
        self._passed.update([follows, *event.replaces])

    def heads(self) -> list[Position]:
        """Newest first. Where a head was pruned, its nearest ancestor that was not."""
        heads: list[Position] = []
        for end in sorted(self._ends.keys() - self._passed, key=lambda end: (self._ends[end], end), reverse=True):
            kept = next((saved.id for saved in self.ancestors(end[0]) if saved.id not in self.pruned), None)
            if kept == end[0]:
                heads.append(end)
            elif kept and not any(saved.id == kept for head in heads for saved in self.ancestors(head[0])):
                heads.append(self.position(kept))
        return heads

    def position(self, checkpoint: str) -> Position:
        """The checkpoint with its newest writes."""
        batches = self._batches.get(checkpoint, {}).values()
        return checkpoint, max(batches, key=lambda batch: (batch.clock, batch.id)).id if batches else b""

    def ancestors(self, checkpoint: str) -> Iterator[Checkpoint]:
        """The checkpoint and its parents, newest first."""
        seen = set()
        while checkpoint in self.checkpoints and checkpoint not in seen:
            seen.add(checkpoint)
            yield self.checkpoints[checkpoint]
            checkpoint = self.checkpoints[checkpoint].parent

    def writes(self, position: Position, child: str = "") -> list[tuple[Batch, str, bytes]]:
        """Each write's batch, channel and value, in LangGraph's order. With `child`, those that it was made from."""
        batches, tip, line = self._batches.get(position[0], {}), position[1], list[Batch]()
        while tip in batches and len(line) < len(batches):
            line.append(batches[tip])
            tip = batches[tip].after
        tasks: dict[str, dict[int, tuple[Batch, str, bytes]]] = {}
        late = sorted(batch for batch in batches.values() if child and batch.child in (child, position[0]))
        for batch in [*reversed(line), *late]:
            slots = tasks.setdefault(batch.task, {})
            if child and any(slot >= 0 for slot, _, _ in batch.writes):  # a task that ran again
                slots.clear()
            for slot, channel, ref in batch.writes:
                if slot < 0 or slot not in slots:  # the first output counts, and the last interrupt, answer or error
                    slots[slot] = batch, channel, ref
        keyed = {(write[0].path, task, slot): write for task, slots in tasks.items() for slot, write in slots.items()}
        return [keyed[key] for key in sorted(keyed)]
