"""Finds the interrupts that two heads answered differently."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Any

from langgraph._internal._constants import NULL_TASK_ID
from langgraph._internal._typing import MISSING
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.types import Interrupt

from ....memory import ERASED
from ....proto.thread_events import Batch, Position, Saved
from ....proto.thread_lineage import Lineage, fold
from ..threads.reading import Reader
from .reducers import same


@dataclass(frozen=True)
class Answer:
    """What one device answered. With durability="exit" LangGraph saves no answers, and `recorded` is False."""

    value: Any
    device: str
    recorded: bool = True


@dataclass(frozen=True)
class ApprovalConflict:
    """One interrupt, answered in more than one way. Each device has already acted on its own answer."""

    interrupt: Interrupt
    answers: tuple[Answer, ...]


@dataclass(frozen=True)
class _Given:
    interrupt: Interrupt
    value: Any
    event: Saved | Batch  # a checkpoint where the run went on and left no answer

    def contradicts(self, other: "_Given") -> bool:
        if self.event == other.event:
            return False
        return isinstance(self.event, Saved) or isinstance(other.event, Saved) or not same(self.value, other.value)


def _answers_at(reader: Reader, line: list[Batch], child: Saved | None) -> dict[tuple[str, int], _Given]:
    """The answers on one checkpoint, by the task's path and a number: a task may ask several times."""
    given: dict[tuple[str, int], _Given] = {}
    waiting: dict[str, Interrupt] = {}
    count: dict[str, int] = {}
    for batch in line:
        # An erased question or answer still counts, so that erasing cannot hide a conflict.
        values = reader.thread.values_of(batch)
        special = {write.channel: values.read(write.ref, reader.serde) for write in fold([batch]) if write.slot < 0}
        special = {name: ERASED if value is MISSING else value for name, value in special.items()}
        task = batch.task
        if task == NULL_TASK_ID:  # holds the value of Command(resume=...)
            if RESUME in special and len(waiting) == 1:
                [(task, interrupt)] = waiting.items()
                given[task, count.get(task, 0)] = _Given(interrupt, special[RESUME], batch)
            continue
        number = count.get(task, 0)
        if task in waiting and isinstance(answers := special.get(RESUME), list) and len(answers) > number:
            given[task, number] = _Given(waiting[task], answers[number], batch)
        if ERROR in special:
            continue
        count[task] = number + ((task, number) in given)
        waiting.pop(task, None)
        match special.get(INTERRUPT):
            case [Interrupt() as interrupt, *_]:
                waiting[task] = interrupt
            case [] | str():
                waiting[task] = Interrupt(ERASED, task)
    if waiting and child and reader.metadata(child).get("source") == "loop":
        for task, interrupt in waiting.items():
            given.setdefault((task, count[task]), _Given(interrupt, None, child))
    paths = {batch.task: batch.path for batch in line if batch.path}
    return {(paths.get(task, task), number): answer for (task, number), answer in given.items()}


def _original(reader: Reader, lineage: Lineage, checkpoint: str) -> str:
    """Time travel asks again on a copy of the checkpoint, under new task ids. It is still the same question."""
    for saved, parent in pairwise(lineage.ancestors(checkpoint)):
        forked = reader.metadata(saved).get("source") == "fork"
        if not forked or reader.header(saved)["channel_versions"] != reader.header(parent)["channel_versions"]:
            break
        checkpoint = parent.id
    return checkpoint


def _answers(reader: Reader, ns: str, head: Position) -> dict[tuple[str, str, int], _Given]:
    lineage = reader.thread.namespaces[ns]
    # Oldest first, so that an answer given again replaces the earlier one.
    steps: list[tuple[str, list[Batch], Saved | None]] = [
        (child.parent, lineage.line_into(child), child) for child in lineage.in_order(lineage.contributors(head[0]))
    ]
    return {
        (_original(reader, lineage, at), *key): given
        for at, line, child in [*steps, (head[0], lineage.line(head), None)]
        for key, given in _answers_at(reader, line, child).items()
    }


def _disputes(reader: Reader, ns: str, heads: list[Position]) -> Iterator[list[_Given]]:
    sides = [_answers(reader, ns, head) for head in heads]
    for key in sorted({key for side in sides for key in side}):
        answers = list({side[key].event.id: side[key] for side in sides if key in side}.values())
        if any(one.contradicts(other) for one, other in combinations(answers, 2)):
            yield answers


def find(reader: Reader, device: bytes) -> list[ApprovalConflict]:
    thread = reader.thread
    found: list[ApprovalConflict] = []
    # A subgraph's interrupt also shows in the graphs around it, so the innermost record goes first.
    for ns in sorted(thread.namespaces, reverse=True):
        heads = thread.namespaces[ns].heads(device)
        inner = {conflict.interrupt.id for conflict in found}
        for dispute in _disputes(reader, ns, heads) if len(heads) > 1 else ():
            if dispute[0].interrupt.id not in inner:
                answers = [Answer(g.value, thread.author(g.event), isinstance(g.event, Batch)) for g in dispute]
                found.append(ApprovalConflict(dispute[0].interrupt, tuple(answers)))
    return found
