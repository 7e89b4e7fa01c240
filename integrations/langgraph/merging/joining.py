"""Joins a thread's idle heads into one checkpoint.

The merge starts from this device's head and replays the steps that only the other heads contain. A merge
checkpoint is no step itself, so merging again, or on two devices at once, never applies anything twice.
"""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from langgraph._internal._typing import MISSING
from langgraph.channels import AnyValue, BaseChannel, BinaryOperatorAggregate, LastValue, Topic
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import ChannelVersions, Checkpoint
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.types import _DeltaSnapshot, _TranscriptEntry, _TranscriptRef, _TranscriptWrite
from langgraph.constants import END
from langgraph.graph.message import add_messages
from langgraph.pregel import Pregel

from ....edge import UsageError
from ....proto.thread_events import Position, Saved
from ....proto.thread_lineage import fold
from ..threads import transcripts
from ..threads.reading import Reader
from .approvals import ApprovalConflict
from .reducers import Unmergeable, apply, keep_results_beside_calls, repeat, same

Graph = Pregel[Any, Any, Any, Any]


@dataclass(frozen=True)
class ChannelConflict:
    """A channel that the reducers cannot join. `values` and `devices` go head by head, this device's first."""

    reason: str
    values: tuple[Any, ...]
    devices: tuple[str, ...]


class MergeConflict(UsageError):
    """The heads need a decision. Nothing was written."""

    def __init__(
        self,
        message: str,
        *,
        channels: Mapping[str, ChannelConflict] | None = None,
        approvals: Sequence[ApprovalConflict] = (),
    ) -> None:
        super().__init__(message)
        self.channels = dict(channels or {})
        self.approvals = list(approvals)


def next_version(current: Any) -> Any:
    """Threads copied from other savers number their versions in text."""
    if isinstance(current, str):
        return f"{int(current.partition('.')[0]) + 1:032}.0"
    return (current or 0) + 1


def _reduces(spec: Any) -> bool:
    accumulates = isinstance(spec, Topic) and spec.accumulate
    return accumulates or isinstance(spec, BinaryOperatorAggregate | DeltaChannel | TranscriptChannel)


def _is_custom(spec: Any) -> bool:
    """Only its stored form is known, and not how two changes to it combine."""
    return not any(kind is not BaseChannel and kind.__module__.startswith("langgraph.") for kind in type(spec).__mro__)


def state_channels(graph: Graph) -> dict[str, BaseChannel[Any, Any, Any]]:
    """The channels that hold state. Those that schedule nodes are never mixed."""
    return {
        name: spec
        for name, spec in graph.channels.items()
        if isinstance(spec, BaseChannel)
        and name != END
        and (_reduces(spec) or isinstance(spec, LastValue | AnyValue) or _is_custom(spec))
    }


class Merge:
    """The merge of one namespace. Making it writes nothing."""

    def __init__(self, reader: Reader, graph: Graph, ns: str, heads: list[Position]) -> None:
        self.reader, self.ns, self.heads = reader, ns, heads
        self.lineage = reader.thread.namespaces[ns]
        self.specs = state_channels(graph)
        self.ends = [self.lineage.checkpoints[head[0]] for head in heads]
        self.values: dict[str, Any] = {}
        self.resolved: list[str] = []
        self.conflicts: dict[str, ChannelConflict] = {}

    def join(self, resolve: Mapping[str, Any]) -> None:
        for name in self.specs:
            sides = [self._value(end, name) for end in self.ends]
            try:
                value = self._join(name, sides)
            except Unmergeable as error:
                shown = tuple(None if side is MISSING else side for side in sides)
                if name not in resolve:
                    devices = tuple(self.reader.thread.author(end) for end in self.ends)
                    self.conflicts[name] = ChannelConflict(str(error), shown, devices)
                    continue
                value = resolve[name](list(shown)) if callable(resolve[name]) else resolve[name]
                self.resolved.append(name)
            if value is not MISSING and not same(value, self._value(self.ends[0], name)):
                self.values[name] = value

    def _spec(self, name: str) -> BaseChannel[Any, Any, Any]:
        spec = self.specs[name]
        return BinaryOperatorAggregate(list, add_messages) if isinstance(spec, TranscriptChannel) else spec

    def _value(self, saved: Saved | None, name: str) -> Any:
        value, updates = MISSING, []
        if saved and (name in saved.channels or name in saved.transcripts):
            value = self.reader.channel(saved, name)
        elif saved and _reduces(self.specs[name]):
            history = self.reader.delta_history(self.ns, saved.id, [name])[name]
            value, updates = history.get("seed", MISSING), [update for _, _, update in history["writes"]]
        if saved and isinstance(value, _TranscriptRef):
            transcript = transcripts.read(self.reader.thread, self.ns, saved.id, value, self.reader.serde)
            value = [entry.value for entry in transcript.entries]
        if _is_custom(self.specs[name]):
            return value
        channel = self._spec(name).from_checkpoint(value)
        for update in updates:
            channel.update([update])
        return channel.get() if channel.is_available() else MISSING

    def _steps(self, checkpoints: set[str], name: str) -> list[Saved]:
        """Those that changed the channel, oldest first. A merge counts only if the application decided it."""
        steps = []
        for saved in self.lineage.in_order(checkpoints):
            parent = self.lineage.checkpoints.get(saved.parent)
            if saved.merged:
                changed = name in self.reader.metadata(saved).get("resolved_channels", ())
            elif _reduces(self.specs[name]):
                changed = self._version(saved, name) != self._version(parent, name)
            else:
                changed = saved.channels.get(name) != (parent.channels.get(name) if parent else None)
                changed = changed and not same(self._value(saved, name), self._value(parent, name))
            if changed:
                steps.append(saved)
        return steps

    def _version(self, saved: Saved | None, name: str) -> Any:
        return self.reader.header(saved)["channel_versions"].get(name) if saved else None

    def _join(self, name: str, sides: list[Any]) -> Any:
        value, included = sides[0], self.lineage.contributors(self.ends[0].id)
        for end, theirs in zip(self.ends[1:], sides[1:], strict=True):
            contained = self.lineage.contributors(end.id)
            steps = self._steps(contained - included, name)
            if steps and not self._steps(included - contained, name):
                value = theirs
            elif steps and _reduces(self.specs[name]) and not any(step.merged for step in steps):
                value = self._replay(name, value, steps)
            elif steps and not same(value, theirs):
                raise Unmergeable("more than one side set it")
            included |= contained
        return value

    def _replay(self, name: str, value: Any, steps: list[Saved]) -> Any:
        spec = self._spec(name)
        for step in steps:
            writes = fold(self.lineage.line_into(step), rerun_wins=True)
            written = self.reader.writes([write for write in writes if write.channel == name])
            recorded = [update for _, channel, update in written if channel == name]  # an erased one has no channel
            before, after = self._value(self.lineage.checkpoints.get(step.parent), name), self._value(step, name)
            value = repeat(spec, value, before, after, recorded)
        return keep_results_beside_calls(value) if type(value) is list else value

    def checkpoint(self) -> tuple[Checkpoint, dict[str, Any], ChannelVersions]:
        """This device's head with the joined values, and nothing left to run."""
        base = self.reader.checkpoint(self.ns, self.heads[0])
        checkpoint, step = base.checkpoint, base.metadata.get("step", -1) + 1
        versions = checkpoint["channel_versions"]
        changed = dict.fromkeys(self.values, next_version(max(versions.values(), default=None)))
        for name, value in self.values.items():
            checkpoint["channel_values"][name] = self._stored_form(name, value)
            for seen in checkpoint["versions_seen"].values():
                if name in seen:
                    seen[name] = changed[name]
        versions.update(changed)
        checkpoint["id"], checkpoint["ts"] = str(uuid6(clock_seq=step)), datetime.now(UTC).isoformat()
        checkpoint["updated_channels"] = None
        metadata = {
            "source": "update",
            "step": step,
            "parents": base.metadata.get("parents", {}),
            "merged_checkpoints": [end.id for end in self.ends],
            "resolved_channels": self.resolved,
        }
        if counters := base.metadata.get("counters_since_delta_snapshot"):
            metadata["counters_since_delta_snapshot"] = counters
        return checkpoint, metadata, changed

    def _stored_form(self, name: str, value: Any) -> Any:
        if isinstance(self.specs[name], DeltaChannel):
            return _DeltaSnapshot(value)
        if isinstance(self.specs[name], TranscriptChannel):
            messages = apply(self._spec(name), [], [value])
            entries = [_TranscriptEntry(seq, message.id, message) for seq, message in enumerate(messages, 1)]
            return _TranscriptWrite(str(uuid.uuid4()), 0, len(entries), entries)
        return value
