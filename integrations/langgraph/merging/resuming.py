"""Sends a resume to the head on which its interrupt waits. On any other, LangGraph would silently do nothing."""

import inspect
from typing import Any

from langgraph._internal._constants import INTERRUPT
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel._utils import is_xxh3_128_hexdigest
from langgraph.types import Command, Interrupt

from ....edge import UsageError
from ....proto.thread_events import Position
from ....proto.thread_lineage import fold
from ..threads.reading import Reader

_FRAMES = 8  # a subclass or a tracer may stand between LangGraph and the saver


def resume_of_caller() -> Any:
    """The `Command(resume=...)` of the run that is asking for the latest checkpoint, or None.

    LangGraph tells a saver nothing of a run's input, and never saves a resume that names its interrupts.
    """
    frame = inspect.currentframe()
    for _ in range(_FRAMES):
        if (frame := frame and frame.f_back) is None:
            break
        if frame.f_code.co_name in ("__enter__", "__aenter__"):
            loop = frame.f_locals.get("self")
            if isinstance(loop, PregelLoop):
                is_addressed = loop.checkpoint_config["configurable"].get("checkpoint_id")
                return loop.input.resume if isinstance(loop.input, Command) and not is_addressed else None
    return None


def _waiting(reader: Reader, head: Position) -> set[str]:
    """The ids of the interrupts that have no answer yet."""
    writes = fold(reader.thread.namespaces[""].line(head))
    done = {write.batch.task for write in writes if write.slot >= 0}
    asked = reader.writes([write for write in writes if write.channel == INTERRUPT and write.batch.task not in done])
    values = (value if isinstance(value, list | tuple) else [value] for _, _, value in asked)
    return {each.id for value in values for each in value if isinstance(each, Interrupt)}


def head_for(reader: Reader, heads: list[Position], resume: Any) -> Position:
    """An answer that names no interrupt may be meant for an earlier question, so it never goes to another head."""
    thread, waiting = reader.thread, {head: _waiting(reader, head) for head in heads}
    if isinstance(resume, dict) and resume and all(type(key) is str and is_xxh3_128_hexdigest(key) for key in resume):
        return next((head for head in heads if waiting[head] & resume.keys()), heads[0])
    other = next((head for head in heads if waiting[head]), heads[0])
    if other != heads[0]:
        raise UsageError(
            f"nothing waits for an answer on this device's head of thread {thread.id!r}, but something does on the "
            f"head from {thread.author(thread.namespaces[''].end(other))!r}. To answer that, name it, as in "
            f"Command(resume={{{min(waiting[other])!r}: ...}}), or invoke with its config from saver.heads()"
        )
    return other
