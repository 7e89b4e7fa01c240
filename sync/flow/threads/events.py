"""A thread's checkpoints, batches of writes and heads. Any member may have written anything in their place."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ....proto.errors import MalformedMessage, UpgradeRequired
from ....proto.thread_events import Batch, Event, Position, Saved, unpack


def unpack_entry(life: Any, entry: Any) -> list[Event]:
    """Whatever format it names. No events for what is no entry of a thread."""
    with suppress(MalformedMessage):
        if type(life) is str and type(entry) is bytes:
            return unpack(entry, life, newest=math.inf)
    return []


def read_entry(life: Any, entry: Any) -> list[Event]:
    try:
        return unpack(entry, life) if type(life) is str and type(entry) is bytes else []
    except (MalformedMessage, UpgradeRequired):
        if unpack_entry(life, entry):
            raise
        return []


class Graph:
    """The checkpoints of one namespace: the outermost graph, or one run of a subgraph."""

    def __init__(self) -> None:
        self.checkpoints: dict[str, Saved] = {}
        self.pruned: set[str] = set()
        self._batches: dict[str, dict[bytes, Batch]] = {}
        self._ends: dict[Position, tuple[int, bytes]] = {}
        self._passed: set[Position] = set()

    def add(self, event: Saved | Batch) -> None:
        if isinstance(event, Saved):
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

    def ancestors(self, checkpoint: str) -> Iterator[Saved]:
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
