"""One LangGraph thread in one flow.

    events   {life: [packed events]}    a life is one use of the thread id, up to its deletion
    values   {life: {reference: part}}
    deleted  [(lives, checkpoint ids)]
    erased   [life]                     the deleted lives whose content is to be erased, whenever it arrives
    thread   the id, where it is too long for the flow's name

Whatever is added to a deleted life is ignored, so a late write cannot bring a thread back.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from ....edge import (
    DELETE,
    Append,
    AsyncReplica,
    Erasure,
    Flow,
    InvalidValue,
    MalformedMessage,
    Node,
    Redacted,
    Replica,
    State,
)
from ....proto import thread_events as events
from ....proto.thread_events import Batch, Event, Hidden, Position, Saved
from ....proto.thread_lineage import Namespaces
from ..encoding.values import Values

MAX_PREFIX_BYTES = 128
_NAME_BYTES = 256
_NODE_BYTES = 8 << 20
_NODE_PARTS = 50_000
_ENTRY_EVENTS = 1000
_UNSAFE = re.compile("[%\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")

log = logging.getLogger("flowstate.langgraph")


def blocking(replica: Replica | AsyncReplica) -> Replica:
    """LangGraph calls both the sync and the async methods of one object, whichever kind the application holds."""
    if not isinstance(replica, Replica | AsyncReplica):
        raise InvalidValue(f"expected a Replica or an AsyncReplica, not {type(replica).__name__}")
    return replica if isinstance(replica, Replica) else replica.blocking


def flow_name(prefix: str, thread_id: str) -> str:
    escaped = _UNSAFE.sub(lambda m: "".join(f"%{b:02X}" for b in m[0].encode(errors="surrogatepass")), thread_id)
    if len((prefix + escaped).encode()) <= _NAME_BYTES:
        return prefix + escaped
    return f"{prefix}%%{hashlib.sha256(escaped.encode()).hexdigest()}"


def thread_id_of(prefix: str, flow: Flow) -> str | None:
    """None for a flow that `flow_name` did not name."""
    rest = flow.name.removeprefix(prefix)
    try:
        found = flow.peek().get("thread") if rest.startswith("%%") else unquote(rest, errors="surrogatepass")
    except UnicodeDecodeError:
        return None
    return found if isinstance(found, str) and flow_name(prefix, found) == flow.name else None


def view(state: State, kind: type, *path: str) -> Any:
    """What the state holds at a path, if it is of that kind. Any member may have written anything there."""
    found: Any = state
    for key in path:
        if not hasattr(found, "view") or key not in found:
            return None
        found = found.view(key)
    return found if isinstance(found, kind) and not isinstance(found, str | bytes) else None


class Thread:
    """An index of the flow's events, brought up to date by `refresh`."""

    def __init__(self, thread_id: str, flow: Flow) -> None:
        self.id = thread_id
        self.flow = flow
        self.shown: dict[str, Position] = {}  # the last head of each namespace that the application was given
        self.reported_heads = 1
        self.unmerged: object = None  # the last attempt to merge its heads by themselves
        self.was_written = False
        self.deleted_before: set[str] = set()  # checkpoints of an earlier flow of this name, whose runs may go on
        self.last_deleted: set[str] = set()  # this flow's, as last read: they outlast its removal
        self._state_id, self._revision, self._policy = "", flow.revision, flow.replica.redaction
        self._staged: dict[str, list[Event]] | None = None
        self._reset()

    def _reset(self) -> None:
        self.namespaces = Namespaces()
        self.values: dict[str, Values] = {}
        self._lives: dict[tuple[str, str | bytes], str] = {}
        self._read: dict[str, tuple[int, Any]] = {}  # life: how many entries, and the last
        self._deletions = 0
        self._dead_lives: set[str] = set()
        self._dead_checkpoints: set[str] = set()
        self._late: list[str] = []  # the checkpoints of deleted lives that no mark of deletion names

    def refresh(self) -> None:
        if (revision := self.flow.revision) != self._revision:  # any record may be gone
            self._state_id, self._revision = "", revision
            self._reset()
        for values in self.values.values():
            values.settle()
        state = self.flow.peek()
        if state.id != self._state_id:
            for values in self.values.values():
                values.forget()
            self._follow(state)

    def _follow(self, state: State) -> None:
        self._state_id = ""
        deletions = view(state, Sequence, "deleted") or ()
        lives = _names(view(state, Mapping, "events"))
        lists = {life: view(state, Sequence, "events", life) or () for life in lives}
        grew_at_the_end = len(deletions) == self._deletions and all(
            len(lists.get(life, ())) >= count and _is_entry(lists[life][count - 1], last)
            for life, (count, last) in self._read.items()
        )
        if not grew_at_the_end:
            self._reset()
            self._bury(deletions)
        for life, entries in lists.items():
            count = self._read.get(life, (0, None))[0]
            for entry in entries[count:]:
                self._index(life, self._unpack(entry))
                count += 1
                self._read[life] = count, entry
            if life not in self._dead_lives:
                self.values.setdefault(life, Values(self._policy)).stored = view(state, Mapping, "values", life) or {}
        self._state_id, self.last_deleted = state.id, self._dead_checkpoints

    def _bury(self, deletions: Sequence[Any]) -> None:
        self._deletions = len(deletions)
        for deletion in deletions:
            match deletion:
                case (list(lives), list(checkpoints)) if all(isinstance(name, str) for name in lives + checkpoints):
                    self._dead_lives.update(lives)
                    self._dead_checkpoints.update(checkpoints)

    def _unpack(self, entry: Any) -> list[Event]:
        try:
            return events.unpack(entry)
        except MalformedMessage as error:
            log.warning("Skipped an entry of %r: %r", self.flow.name, str(error))
            return []

    def _index(self, life: str, found: Sequence[Event]) -> None:
        for event in found:
            if life not in self._dead_lives:
                self.namespaces.add(event)
                if not isinstance(event, Hidden):
                    self._lives[event.ns, event.id] = life
            elif isinstance(event, Saved) and event.id not in self._dead_checkpoints:
                self._dead_checkpoints.add(event.id)
                self._late.append(event.id)

    def was_deleted(self, ns: str, checkpoint: str) -> bool:
        dead = checkpoint in self._dead_checkpoints or checkpoint in self.deleted_before
        return dead and checkpoint not in self.namespaces[ns].checkpoints

    def values_of(self, event: Saved | Batch) -> Values:
        return self.values[self._lives[event.ns, event.id]]

    def life_for(self, ns: str, checkpoint: str, device: bytes) -> str:
        """The life that an event built on this checkpoint belongs to; a new one in an empty thread."""
        if life := self._lives.get((ns, checkpoint)):
            return life
        if heads := self.namespaces[""].heads(device):
            return self._lives["", heads[0][0]]
        if not self.values:
            self.values[os.urandom(6).hex()] = Values(self._policy)
        return min(self.values)

    @contextmanager
    def in_one_node(self) -> Iterator[None]:
        """Commits inside the block show in the index at once, and are written together at its end."""
        staged: dict[str, list[Event]] = {}
        self._staged = staged
        try:
            yield
            self._staged = None
            if staged:
                self.commit(staged)
        except BaseException:
            self._staged, self._state_id = None, ""
            self._reset()
            raise

    def commit(self, added: Mapping[str, Sequence[Event]]) -> None:
        """Append events to lives in one node. Parts that would overfill it go ahead, and are unused until then."""
        if self._staged is not None:
            for life, found in added.items():
                self._staged.setdefault(life, []).extend(found)
                self._index(life, found)
            return
        entries = {
            life: [events.pack(found[at : at + _ENTRY_EVENTS]) for at in range(0, len(found), _ENTRY_EVENTS)]
            for life, found in added.items()
        }
        base, size = self._state_id, 0
        delta: dict[Any, Any] = {}
        for life in added:
            for ref, part in self.values[life].fresh.items():
                if size > _NODE_BYTES or len(delta) >= _NODE_PARTS:
                    base, size, delta = self._update(base, delta), 0, {}
                delta["values", life, ref] = part
                size += len(part)
        delta |= {("events", life): Append(*packed) for life, packed in entries.items()}
        if "%%" in self.flow.name and "thread" not in self.flow.get(base):
            delta["thread"] = self.id
        saves = any(isinstance(event, Saved) for found in added.values() for event in found)
        node = self._update(base, delta, checkpoint=saves)
        state = self.flow.get(node)
        for life, packed in entries.items():
            self.values[life].fresh.clear()
            self.values[life].stored = view(state, Mapping, "values", life) or {}
            self._read[life] = self._read.get(life, (0, None))[0] + len(packed), packed[-1]
            self._index(life, added[life])
        self._state_id, self.was_written = node, True

    def _update(self, base: str, delta: dict[Any, Any], *, checkpoint: bool = False) -> str:
        return self.flow.update(base, Redacted(delta), checkpoint=checkpoint)

    def delete(self, *, dry_run: bool = False) -> Erasure:
        """The marks of deletion stay, so that a late write is still ignored. The caller finishes the erasure."""
        state = self.flow.get(self._state_id)
        lives = sorted({*self._read, *self._dead_lives, *_names(view(state, Mapping, "values"))})
        if dry_run:
            return self.flow.erase(paths=_paths(lives, with_id=True), dry_run=True)
        delta: dict[Any, Any] = {}
        if new := [life for life in lives if life not in _names(view(state, Sequence, "erased"))]:
            # Other devices' savers notice an erasure, so there is always a record that this one may erase.
            self._state_id = self._update(self._state_id, {("events", new[0]): Append(events.pack([]))})
            delta["erased"] = Append(*new)
        if self._read or new:
            checkpoints = [saved for lineage in self.namespaces.values() for saved in lineage.checkpoints]
            delta |= {"events": DELETE, "values": DELETE, "deleted": Append((lives, checkpoints + self._late))}
            self._update(self._state_id, delta)
        self.refresh()
        self.was_written = True
        return self.erase_deleted()

    def erase_deleted(self) -> Erasure:
        """Of the deleted lives, all that this device holds and may erase."""
        if self._late:  # their run may still be going on, and must not pass for a new conversation
            self._update(self._state_id, {"deleted": Append(([], self._late))})
        lives = _names(view(self.flow.get(), Sequence, "erased"))
        erasure = self.flow.erase(paths=_paths(lives, with_id=not self.namespaces), finish=False)
        self.refresh()
        return erasure

    def refuse_late(self, checkpoint: str) -> None:
        """Remember a checkpoint that came after the deletion, so that the rest of its run is dropped too."""
        log.warning("Thread %r was deleted; a checkpoint that continued it was not saved", self.id)
        if checkpoint not in self._dead_checkpoints:
            self._update(self._state_id, {"deleted": Append(([], [checkpoint]))})
            self._dead_checkpoints.add(checkpoint)

    def copy_from(self, source: "Thread") -> None:
        state = source.flow.get(source._state_id)
        added: dict[str, list[Event]] = {}
        for life, values in source.values.items():
            copy = os.urandom(6).hex()
            found = [event for entry in view(state, Sequence, "events", life) or () for event in _readable(entry)]
            if found:
                added[copy] = found
                self.values[copy] = Values(self._policy)
                self.values[copy].fresh.update(values.stored)
        if added:
            self.commit(added)

    def author(self, event: Saved | Batch) -> str:
        """The device that signed an event: its name, or its key before it has joined a fleet."""
        mark, limit = event.id if isinstance(event.id, bytes) else event.id.encode(errors="surrogatepass"), 16
        while True:
            nodes = self.flow.history(self._state_id, limit=limit)
            is_copy = False  # an erasure wrote it again, and took the original
            for node in reversed(nodes):
                if not is_copy and _appends(node, event, mark) and not (is_copy := "rewritten" in node.meta):
                    return node.author or node.author_key
                if is_copy and node.author_key.startswith(event.writer.hex()):
                    return node.author or node.author_key
            if len(nodes) < limit:
                return event.writer.hex()
            limit *= 8


def _names(found: Iterable[Any] | None) -> list[str]:
    return [name for name in found or () if isinstance(name, str)]


def _paths(lives: Sequence[str], with_id: bool) -> list[tuple[str, ...]]:
    return [(key, life) for life in lives for key in ("events", "values")] + [("thread",)] * with_id


def _appends(node: Node, event: Event, mark: bytes) -> bool:
    entries = (entry for kind, _, entry in node.operations if kind == "append" and isinstance(entry, bytes))
    return any(mark in entry and event in _readable(entry) for entry in entries)


def _is_entry(found: Any, entry: Any) -> bool:
    return isinstance(found, bytes) and isinstance(entry, bytes) and found == entry


def _readable(entry: Any) -> list[Event]:
    try:
        return events.unpack(entry)
    except MalformedMessage:
        return []
