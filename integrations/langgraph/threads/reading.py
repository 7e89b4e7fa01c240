"""Turns a thread's events back into what LangGraph asks for."""

from collections.abc import Sequence
from typing import Any, cast

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import NO_WRITES, RETURN
from langgraph._internal._typing import MISSING
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple, DeltaChannelHistory, PendingWrite
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _TranscriptRef

from ....edge import MalformedMessage
from ....memory import ERASED
from ....proto.thread_events import Position, Ref, Saved
from ....proto.thread_lineage import Write, fold
from .thread import Thread


def address(thread_id: str, ns: str, checkpoint: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": checkpoint}}


class Reader:
    def __init__(self, thread: Thread, serde: SerializerProtocol) -> None:
        self.thread = thread
        self.serde = serde

    def _dict(self, saved: Saved, ref: Ref) -> dict[str, Any]:
        found = self.thread.values_of(saved).read(ref, self.serde)
        if not isinstance(found, dict):
            raise MalformedMessage(f"checkpoint {saved.id!r} of thread {self.thread.id!r} has the wrong shape")
        return found

    def header(self, saved: Saved) -> dict[str, Any]:
        """The checkpoint without its id and its channels' values."""
        return self._dict(saved, saved.header)

    def metadata(self, saved: Saved) -> dict[str, Any]:
        return self._dict(saved, saved.metadata)

    def channel(self, saved: Saved, name: str) -> Any:
        """MISSING if it was erased."""
        if name in saved.transcripts:
            return _TranscriptRef(*saved.transcripts[name][:2])
        return self.thread.values_of(saved).read(saved.channels[name], self.serde)

    def written(self, write: Write) -> PendingWrite:
        """A task whose output was erased is still done. An erased interrupt or answer is MISSING: it is asked again."""
        values, task = self.thread.values_of(write.batch), write.batch.task
        erased, value = values.erased, values.read(write.ref, self.serde)
        if write.slot < 0 and values.erased != erased:
            value = MISSING
        elif write.channel == RETURN and values.erased != erased and not isinstance(value, BaseMessage):
            value = ERASED  # what is left of a task's result must not pass for all of it
        elif value is MISSING:
            return task, NO_WRITES, None
        return task, write.channel, value

    def writes(self, writes: Sequence[Write]) -> list[PendingWrite]:
        return [written for written in map(self.written, writes) if written[2] is not MISSING]

    def checkpoint(self, ns: str, position: Position) -> CheckpointTuple:
        lineage = self.thread.namespaces[ns]
        saved = lineage.checkpoints[position[0]]
        values = {name: self.channel(saved, name) for name in (*saved.channels, *saved.transcripts)}
        values = {name: value for name, value in values.items() if value is not MISSING}
        return CheckpointTuple(
            config=address(self.thread.id, ns, saved.id),
            checkpoint=cast(Checkpoint, {**self.header(saved), "id": saved.id, "channel_values": values}),
            metadata=cast(CheckpointMetadata, self.metadata(saved)),
            parent_config=address(self.thread.id, ns, saved.parent) if saved.parent else None,
            pending_writes=self.writes(fold(lineage.line(position))),
        )

    def delta_history(self, ns: str, checkpoint: str, channels: Sequence[str]) -> dict[str, DeltaChannelHistory]:
        lineage = self.thread.namespaces[ns]
        histories = {channel: DeltaChannelHistory(writes=[]) for channel in channels}
        unseeded = set(channels)
        for child in lineage.ancestors(checkpoint):
            if not unseeded or (parent := lineage.checkpoints.get(child.parent)) is None:
                break
            for write in reversed(fold(lineage.line_into(child), rerun_wins=True)):
                if write.channel in unseeded and (written := self.written(write))[1] == write.channel:
                    histories[write.channel]["writes"].append(written)
            for channel in unseeded & {*parent.channels, *parent.transcripts}:
                if (seed := self.channel(parent, channel)) is not MISSING:
                    histories[channel]["seed"] = seed
                unseeded.remove(channel)
        for history in histories.values():
            history["writes"].reverse()
        return histories
