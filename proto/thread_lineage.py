"""The tree of a LangGraph thread's checkpoints and writes, and which of its ends is "latest". No I/O.

- A head is a position that nothing has continued or replaced. The order of arrival does not matter.
- Among several heads a device stays on the line to which it last contributed, so sync never moves a run.
- A checkpoint sees only the parent's writes that its own run saw, so no sibling's writes leak into it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .thread_events import Batch, Event, Hidden, Position, Ref, Saved


class Write(NamedTuple):
    batch: Batch
    slot: int
    channel: str
    ref: Ref


def fold(batches: Iterable[Batch], *, rerun_wins: bool = False) -> list[Write]:
    """The pending writes that a line of batches leaves, in LangGraph's order.

    A saver keeps a task's first output and its last error, interrupt and answer (the negative slots).
    A child checkpoint, though, was made from the last output: that is `rerun_wins`.
    """
    tasks: dict[str, dict[int, Write]] = defaultdict(dict)
    for batch in batches:
        if rerun_wins and any(slot >= 0 for slot, _, _ in batch.writes):
            tasks[batch.task].clear()
        for slot, channel, ref in batch.writes:
            if slot < 0 or slot not in tasks[batch.task]:
                tasks[batch.task][slot] = Write(batch, slot, channel, ref)
    writes = [write for slots in tasks.values() for write in slots.values()]
    return sorted(writes, key=lambda write: (write.batch.path, write.batch.task, write.slot))


class Lineage:
    """One namespace of a thread."""

    def __init__(self) -> None:
        self.checkpoints: dict[str, Saved] = {}
        self.hidden: set[str] = set()
        self.batches: dict[str, dict[bytes, Batch]] = {}
        self.transcript_heads: dict[str, int] = {}
        self.parents: set[str] = set()  # of any checkpoint, also those that are not here yet
        self._ends: set[Position] = set()
        self._passed: set[Position] = set()

    def add(self, event: Saved | Batch) -> None:
        if isinstance(event, Saved):
            self.checkpoints[event.id] = event
            self.parents.add(event.parent)
            for transcript, head, _ in event.transcripts.values():
                self.transcript_heads[transcript] = max(head, self.transcript_heads.get(transcript, 0))
            self._advance((event.id, b""), [(event.parent, event.consumed), *event.replaces])
        else:
            self.batches.setdefault(event.checkpoint, {})[event.id] = event
            if event.advances:
                self._advance((event.checkpoint, event.id), [(event.checkpoint, event.after), *event.replaces])

    def _advance(self, end: Position, passed: list[Position]) -> None:
        self._passed.update(passed)
        self._ends.difference_update(passed)
        if end not in self._passed:
            self._ends.add(end)

    def visible(self, checkpoint: str) -> bool:
        return checkpoint in self.checkpoints and checkpoint not in self.hidden

    def ancestors(self, checkpoint: str) -> Iterator[Saved]:
        """The checkpoint and its parents, newest first, pruned ones included."""
        seen = set()
        while checkpoint in self.checkpoints and checkpoint not in seen:
            seen.add(checkpoint)
            yield self.checkpoints[checkpoint]
            checkpoint = self.checkpoints[checkpoint].parent

    def contributors(self, checkpoint: str) -> set[str]:
        """Its ancestors, and all that was merged into them."""
        found: set[str] = set()
        waiting = [checkpoint]
        while waiting:
            if (saved := self.checkpoints.get(waiting.pop())) and saved.id not in found:
                found.add(saved.id)
                waiting += [saved.parent, *saved.merged]
        return found

    def in_order(self, checkpoints: Iterable[str]) -> list[Saved]:
        """Oldest first, and the same on every device."""
        return sorted((self.checkpoints[key] for key in checkpoints), key=lambda saved: saved[:4])

    def line(self, position: Position) -> list[Batch]:
        """The batches that lead to a position, oldest first."""
        batches, tip = self.batches.get(position[0], {}), position[1]
        line: list[Batch] = []
        while tip in batches and len(line) < len(batches):
            line.append(batches[tip])
            tip = batches[tip].after
        return line[::-1]

    def line_into(self, child: Saved) -> list[Batch]:
        """The parent's batches from which a checkpoint was made."""
        batches = self.batches.get(child.parent, {}).values()
        overtaken = [batch for batch in batches if batch.child in (child.id, child.parent)]
        line = self.line((child.parent, child.consumed))
        return line + sorted(batch for batch in overtaken if batch not in line)

    def end(self, position: Position) -> Saved | Batch:
        return self.batches.get(position[0], {}).get(position[1]) or self.checkpoints[position[0]]

    def hidden_ends(self) -> list[Position]:
        return sorted(end for end in self._ends if end[0] in self.hidden)

    def heads(self, device: bytes) -> list[Position]:
        """Every head, starting with the one that `device` continues."""
        heads = [end for end in self._ends if self.visible(end[0])]
        for end in self.hidden_ends():
            # The newest run was deleted: its nearest surviving ancestor takes over.
            survivor = next((saved.id for saved in self.ancestors(end[0]) if saved.id not in self.hidden), None)
            if survivor and not any(survivor in self.contributors(head[0]) for head in heads):
                heads.append((survivor, self._tip(survivor, device)))
        if len(heads) > 1:
            # Ties go by writer, so that a bystander picks the same device's head in every namespace.
            heads.sort(key=lambda head: (self._last_part(head, device), self.end(head)[1::-1], head), reverse=True)
        return heads

    def position(self, checkpoint: str, device: bytes) -> Position:
        """The checkpoint with the writes that `device` should see on it."""
        heads = self.heads(device)
        if heads and heads[0][0] == checkpoint and len(heads) > 1:
            return heads[0]
        return checkpoint, self._tip(checkpoint, device)

    def _tip(self, checkpoint: str, device: bytes) -> bytes:
        batches = self.batches.get(checkpoint, {})
        tips = batches.keys() - {batch.after for batch in batches.values()}
        if len(tips) <= 1:
            return next(iter(tips), b"")

        def rank(tip: bytes) -> tuple[bool, int, bytes, int, bytes]:
            own = [batch.clock for batch in self.line((checkpoint, tip)) if batch.writer == device]
            return (checkpoint, tip) in self._ends, max(own, default=0), batches[tip].writer, batches[tip].clock, tip

        return max(tips, key=rank)

    def _last_part(self, position: Position, device: bytes) -> int:
        """The clock of the device's last event on the way to a position."""
        for saved in self.ancestors(position[0]):
            events: list[Saved | Batch] = [saved, *self.line(position)]
            if own := [event.clock for event in events if event.writer == device]:
                return max(own)
            position = saved.parent, saved.consumed
        return 0


class Namespaces(dict[str, Lineage]):
    """A thread's lineages: "" for the graph itself, and one for each run of a subgraph."""

    clock = 0
    first_clock = 1 << 48
    highest_id = ""

    def __missing__(self, ns: str) -> Lineage:
        return Lineage()

    def add(self, event: Event) -> None:
        if event.clock > self.clock:
            self.clock = event.clock
        if event.clock < self.first_clock:
            self.first_clock = event.clock
        if isinstance(event, Hidden):
            for ns, checkpoint in event.checkpoints:
                self._open(ns).hidden.add(checkpoint)
            return
        if isinstance(event, Saved) and event.id > self.highest_id:
            self.highest_id = event.id
        (self.get(event.ns) or self._open(event.ns)).add(event)

    def _open(self, ns: str) -> Lineage:
        self[ns] = self[ns]
        return self[ns]

    def order(self, saved: Saved) -> tuple[int, str, int, str]:
        """Causal order. A subgraph's checkpoint can reach the saver before the one that it ran under."""
        outer = self[""].checkpoints.get(saved.under)
        if outer is None:
            return saved.clock, saved.id, 0, saved.id
        return max(saved.clock, outer.clock), outer.id, saved.clock, saved.id
