"""Turns LangGraph's puts into events, each built on what its run had read and not on what sync brought since."""

import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, ChannelVersions, Checkpoint
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _TranscriptRef, _TranscriptWrite
from langgraph.constants import START

from ....edge import InvalidValue, UsageError
from ....proto.thread_events import Batch, Position, Saved
from . import transcripts
from .reading import Reader
from .thread import Thread

MAX_CURSORS = 20_000
# The rest comes from the application's config, and may be personal.
_OWN_METADATA = frozenset(
    {"source", "step", "parents", "run_id", "counters_since_delta_snapshot", "merged_checkpoints", "resolved_channels"}
)


def _path(channel: str) -> tuple[str, ...]:
    """A graph's input holds its channels by name."""
    return () if channel == START else (channel,)


class Target(NamedTuple):
    """What a config points at, and who is asking."""

    thread_id: str
    ns: str
    checkpoint: str
    run: int | None  # None outside a run: get_state, update_state, or a direct call

    @classmethod
    def of(cls, config: RunnableConfig) -> "Target":
        options = config.get("configurable") or {}
        if options.get("thread_id") is None:
            raise InvalidValue('the config needs a thread: {"configurable": {"thread_id": ...}}')
        # Every call that one run makes carries the same runtime object.
        runtime = options.get("__pregel_runtime")
        return cls(
            str(options["thread_id"]),
            options.get("checkpoint_ns") or "",
            str(options.get("checkpoint_id") or ""),
            None if runtime is None else id(runtime),
        )


@dataclass
class _Cursor:
    """Where one run stands on one checkpoint."""

    tip: bytes = b""
    at_head: bool = True
    leaves: tuple[Position, ...] = ()  # the head that continuing from here gives up: time travel
    child: str = ""
    restarts: bool = False  # the checkpoint was not found, so the run began from nothing


class Recorder:
    def __init__(self, device: bytes) -> None:
        self.device = device
        self._cursors: OrderedDict[Target, _Cursor] = OrderedDict()
        self._last_read: OrderedDict[Target, str] = OrderedDict()  # by parent: a copy is put beside its original

    @staticmethod
    def _remember(table: OrderedDict[Target, Any], target: Target, value: Any) -> None:
        table[target] = value
        table.move_to_end(target)
        if len(table) > MAX_CURSORS:
            table.popitem(last=False)

    @contextmanager
    def undoing_on_error(self, targets: Sequence[Target]) -> Iterator[None]:
        before = {target: replace(self._cursors[target]) for target in targets if target in self._cursors}
        try:
            yield
        except BaseException:
            for target in targets:
                self._cursors.pop(target, None)
            self._cursors.update(before)
            raise

    def _look(self, thread: Thread, ns: str, position: Position) -> _Cursor:
        lineage = thread.namespaces[ns]
        heads = lineage.heads(self.device)
        if position in heads or not heads:
            return _Cursor(position[1])
        # Going back gives up the present head, but never one that arrived without anybody here seeing it.
        known = lineage.end(heads[0]).writer == self.device or (position[0] and thread.shown.get(ns) == heads[0])
        return _Cursor(position[1], at_head=False, leaves=(heads[0],) if known else ())

    def note_read(self, thread: Thread, target: Target, position: Position) -> None:
        saved = thread.namespaces[target.ns].checkpoints[position[0]]
        self._remember(self._cursors, target._replace(checkpoint=saved.id), self._look(thread, target.ns, position))
        self._remember(self._last_read, target._replace(checkpoint=saved.parent), saved.id)

    def note_missing(self, target: Target) -> None:
        if target.run is not None:
            self._remember(self._cursors, target, _Cursor(restarts=True))

    def _cursor(self, thread: Thread, target: Target, *, renew: bool = False) -> _Cursor:
        cursor = None if renew else self._cursors.get(target)
        if cursor is None:
            lineage = thread.namespaces[target.ns]
            cursor = self._look(thread, target.ns, lineage.position(target.checkpoint, self.device))
            if target.checkpoint not in lineage.checkpoints and target.checkpoint:
                cursor = _Cursor(cursor.tip)  # writes can overtake their checkpoint
        self._remember(self._cursors, target, cursor)
        return cursor

    def put(
        self,
        reader: Reader,
        target: Target,
        checkpoint: Checkpoint,
        metadata: Mapping[str, Any],
        changed: ChannelVersions,
    ) -> None:
        thread = reader.thread
        lineage = thread.namespaces[target.ns]
        cursor = self._cursor(thread, target)
        if cursor.child and target.run is None:
            cursor = self._cursor(thread, target, renew=True)
        parent = "" if cursor.restarts else target.checkpoint
        built_on = [(target.ns, checkpoint["id"]), (target.ns, parent), *(metadata.get("parents") or {}).items()]
        if any(thread.was_deleted(*link) for link in built_on):
            thread.refuse_late(checkpoint["id"])
            return
        leaves, near = [*cursor.leaves, *lineage.hidden_ends()], parent
        if metadata.get("source") == "fork" and target.run is None and (original := self._last_read.get(target)):
            copied = self._cursor(thread, target._replace(checkpoint=original))
            leaves, near = [*leaves, (original, copied.tip), *copied.leaves], original
        life, saved = self.describe(reader, target.ns, parent, checkpoint, metadata, changed, near)
        if earlier := lineage.checkpoints.get(saved.id):
            saved = earlier._replace(header=saved.header, metadata=saved.metadata, channels=saved.channels)
        else:
            saved = saved._replace(consumed=cursor.tip, replaces=tuple(leaves))
            if target.run is None:
                saved = self._placed(reader, saved, metadata)
        if saved != earlier:
            thread.commit({life: [saved]})
        cursor.child = saved.id
        made = target._replace(checkpoint=saved.id)
        if made not in self._cursors:
            tip, is_left = lineage.position(saved.id, self.device)[1], (saved.id, b"") in saved.replaces
            child = saved.id if is_left and saved.id in lineage.parents else ""
            self._remember(self._cursors, made, _Cursor(tip, at_head=not is_left, child=child))

    def _placed(self, reader: Reader, saved: Saved, metadata: Mapping[str, Any]) -> Saved:
        """Other savers list a thread newest first, so a copy brings children before their parents.

        There the highest id is the latest. The others are its past, or branches that time travel left.
        """
        spaces = reader.thread.namespaces
        lineage = spaces[saved.ns]
        heads = lineage.heads(self.device)
        is_parent, is_older = saved.id in lineage.parents, bool(heads) and saved.id < heads[0][0]
        if saved.parent == saved.id or (is_older and not (saved.parent or is_parent)):
            step = reader.metadata(lineage.checkpoints[heads[0][0]]).get("step", 0) if heads else 0
            if saved.parent or metadata.get("step", 0) < step:
                raise InvalidValue(
                    f"checkpoint {saved.id!r} was put without its parent. To copy one, "
                    "pass its parent_config to put(), or the thread and namespace if it has none"
                )
        if not is_parent and (not saved.parent or saved.parent in lineage.checkpoints):
            return saved
        clock = spaces.first_clock if is_parent or saved.id < spaces.highest_id else saved.clock
        replaces = [(saved.id, b"")] if is_parent or is_older else heads[:1]
        return saved._replace(clock=clock, replaces=tuple(replaces))

    def describe(
        self,
        reader: Reader,
        ns: str,
        parent: str,
        checkpoint: Checkpoint,
        metadata: Mapping[str, Any],
        changed: ChannelVersions,
        near: str,
    ) -> tuple[str, Saved]:
        """A checkpoint's life and event. Its new parts wait in the life's values for the commit."""
        thread, serde = reader.thread, reader.serde
        lineage = thread.namespaces[ns]
        earlier, before = lineage.checkpoints.get(checkpoint["id"]), lineage.checkpoints.get(parent)
        life = thread.life_for(ns, earlier.id if earlier else parent, self.device)
        values = thread.values[life]
        self._build_on(thread, life, ns, parent)
        versions = reader.header(before).get("channel_versions", {}) if before else {}
        channels, pointers = {}, {}
        for name, value in checkpoint["channel_values"].items():
            same = (
                name not in changed and name in versions and versions[name] == checkpoint["channel_versions"].get(name)
            )
            if isinstance(value, _TranscriptRef | _TranscriptWrite):
                pointers[name] = value
            elif same and before and name in before.channels and values.may_repeat(before.channels[name]):
                channels[name] = before.channels[name]
            else:
                try:
                    channels[name] = values.write(value, serde, _path(name))
                except UsageError as error:
                    raise type(error)(f"channel {name!r}: {error}") from error
        if earlier:
            transcripts.check_replay(thread, earlier, pointers, serde)
            pointers = {}
        header = {key: value for key, value in checkpoint.items() if key not in ("id", "channel_values")}
        own = {key: value for key, value in metadata.items() if key in _OWN_METADATA}
        given = {key: value for key, value in metadata.items() if key not in _OWN_METADATA}
        return life, Saved(
            clock=thread.namespaces.clock + 1,
            writer=self.device,
            ns=ns,
            id=checkpoint["id"],
            parent=parent,
            consumed=b"",
            replaces=(),
            merged=(),
            under=(metadata.get("parents") or {}).get("", ""),
            header=values.write_inline(header),
            metadata=values.write_inline(own, values.write(given, serde, ("meta",)) if given else None),
            channels=channels,
            transcripts=transcripts.write(thread, ns, parent, near, pointers, changed, values, serde),
        )

    def _build_on(self, thread: Thread, life: str, ns: str, checkpoint: str) -> None:
        """A subgraph starts from the state of the graph around it."""
        lineage = thread.namespaces[ns]
        if checkpoint not in lineage.checkpoints:
            lineage = thread.namespaces[""]
            checkpoint = next(iter(lineage.heads(self.device)), ("",))[0]
        if (saved := lineage.checkpoints.get(checkpoint)) and thread.values_of(saved) is thread.values[life]:
            written = [ref for batch in lineage.batches.get(checkpoint, {}).values() for _, _, ref in batch.writes]
            thread.values[life].build_on([*saved.channels.values(), *written])

    def put_writes(
        self,
        thread: Thread,
        target: Target,
        writes: Sequence[tuple[str, Any]],
        task: str,
        path: str,
        serde: SerializerProtocol,
    ) -> None:
        if not target.checkpoint:
            raise InvalidValue("pending writes need the checkpoint_id that they belong to")
        if not writes or thread.was_deleted(target.ns, target.checkpoint):
            return
        cursor = self._cursor(thread, target)
        life = thread.life_for(target.ns, target.checkpoint, self.device)
        self._build_on(thread, life, target.ns, target.checkpoint)
        rows = tuple(
            (WRITES_IDX_MAP.get(channel, slot), channel, thread.values[life].write(value, serde, _path(channel)))
            for slot, (channel, value) in enumerate(writes)
        )
        batch = self.batch(thread, target.ns, (target.checkpoint, cursor.tip))._replace(
            advances=cursor.at_head and not cursor.child, child=cursor.child, task=task, path=path, writes=rows
        )
        last = thread.namespaces[target.ns].batches.get(target.checkpoint, {}).get(cursor.tip)
        if last is None or (last.task, last.writes) != (task, rows):
            thread.commit({life: [batch]})
            cursor.tip = batch.id

    def batch(self, thread: Thread, ns: str, on: Position, replaces: Sequence[Position] = ()) -> Batch:
        """A batch without writes. It makes a new head, so two devices' opposite choices cannot leave none."""
        clock = thread.namespaces.clock + 1
        return Batch(clock, self.device, ns, os.urandom(8), *on, True, "", tuple(replaces), "", "", ())
