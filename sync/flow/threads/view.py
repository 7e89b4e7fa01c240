"""A thread at one checkpoint as a dict, which is shown, followed by a path and compared like any state."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import Any

from ....proto.errors import UnknownState
from ....proto.thread_events import Batch, Event, Hidden, Position, Saved
from ....proto.thread_lineage import Lineage, Namespaces, fold
from ....proto.values import Path
from ...document.reading import Marker, equal
from ..branch import Branch
from ..node import Node
from ..reader import Difference, FlowReader
from ..state import State
from .events import read_entry
from .objects import CLASS, as_json, as_messages, calls_of, speaker, text_of
from .parts import OVERWRITE, Parts

_CHECKPOINT_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f-]+")
_LIFE = re.compile("[0-9a-f]{12}")  # so that nothing of another flow's `events` is loaded
_TRIGGERS = ("branch:", "join:", "start:")
_SPECIAL = {"__start__": "input", "__interrupt__": "interrupt", "__resume__": "answer", "__error__": "error"}
_SPECIAL |= {"__pregel_tasks": "sends", "__return__": "result"}
_STORED = ("events", "values", "deleted", "erased", "thread")
_REMOVE_ALL = "__remove_all__"
_PHRASE_CHARS = 80
_NO_DEVICE = b""  # a view favours no writer's line

Operations = Iterable[tuple[str, Path, Any]]


def _lists(state: State) -> Iterator[tuple[Any, Sequence[Any]]]:
    events = state.view("events") if "events" in state else None
    for life in events if isinstance(events, Mapping) else ():
        is_life = type(life) is str and _LIFE.fullmatch(life) and hasattr(events, "view")
        entries = state.view("events", life) if is_life else None
        if isinstance(entries, Sequence) and not isinstance(entries, str | bytes | tuple):
            yield life, entries


def is_thread(state: State) -> bool:
    """By its shape, since the application chooses the flow's name."""
    return any(len(entries) and read_entry(life, entries[0]) for life, entries in _lists(state))


def is_deleted_thread(state: State) -> bool:
    """Whether a saver has deleted the thread, and no conversation has been started under its id since."""
    marks = state.get("deleted") if set(state) <= set(_STORED) else None
    if not isinstance(marks, list) or not marks:
        return False
    dead = []
    for mark in marks:
        match mark:
            case (list(lives), list()):
                dead += lives
            case _:
                return False
    events = state.view("events") if "events" in state else {}
    return isinstance(events, Mapping) and all(life in dead for life in events)


def _find(states: Sequence[Callable[[], State]], life: str, address: bytes) -> Any:
    for state in states:
        with suppress(KeyError):
            return state().view("values", life, address)
    return None


class ThreadView:
    """`checkpoint` is one of LangGraph's ids, or its start. Without it the view is of the thread's heads."""

    def __init__(self, state: State, checkpoint: str | None = None) -> None:
        self._parts: dict[str, Parts] = {}
        self._state, self._unread = state, 0
        self._graphs = Namespaces()
        for life, entries in _lists(state):
            self._parts[life] = Parts(partial(_find, [lambda: state], life))
            events = [read_entry(life, entry) for entry in entries[:]]
            self._unread += events.count([])
            for event in chain.from_iterable(events):
                self._graphs.add(event)
        self._chosen = None if checkpoint is None else self._named(checkpoint)

    def _named(self, start: str) -> Saved:
        every = (saved for graph in self._graphs.values() for saved in graph.checkpoints.values())
        found = [saved for saved in every if saved.id.startswith(start)]
        if len(found) != 1:
            raise UnknownState(f"the thread has {'several checkpoints' if found else 'no checkpoint'} {start}")
        return found[0]

    def to_dict(self) -> dict[str, Any]:
        """Whatever else the application keeps in the flow is there too."""
        if saved := self._chosen:
            heads = [self._at(saved.ns, self._graphs[saved.ns].position(saved.id, _NO_DEVICE))]
        else:
            graph = self._graphs[""]
            newest = sorted(graph.heads(_NO_DEVICE), key=lambda head: (graph.end(head)[:2], head), reverse=True)
            heads = [self._at("", head) for head in newest]
        more = {"other_heads": heads[1:], "unread_entries": self._unread}
        others = {key: self._state[key] for key in self._state if key not in _STORED}
        return others | (heads[0] if heads else {}) | {key: value for key, value in more.items() if value}

    def _at(self, ns: str, position: Position) -> dict[str, Any]:
        graph = self._graphs[ns]
        saved = graph.checkpoints[position[0]]
        read = self._parts[saved.life].read
        header, metadata = (found if type(found := read(ref)) is dict else {} for ref in (saved.header, saved.metadata))
        metadata = dict(metadata)
        values = {name: read(ref) for name, ref in saved.channels.items()}
        values |= {name: _entries(read(ref), head) for name, (_, head, ref) in saved.transcripts.items()}
        counters = metadata.pop("counters_since_delta_snapshot", None)
        replayed = [str(name) for name in counters if name not in values] if type(counters) is dict else []
        values |= {name: self._replay(graph, saved, name) for name in replayed}
        shown = {
            "checkpoint": saved.id,
            "subgraph": ns,
            "step": metadata.pop("step", None),
            "time": header.get("ts"),
            "metadata": {key: value for key, value in metadata.items() if key != "parents"},
            "channels": {name: value for name, value in values.items() if not _is_internal(name)},
            "replayed": replayed,
            "input": values.get("__start__"),
            "next": [name.removeprefix("branch:to:") for name in values if name.startswith("branch:to:")],
            "sends": values.get("__pregel_tasks"),
            "pending": [
                {"node": _node(batch), "channel": _SPECIAL.get(name, name), "value": self._parts[batch.life].read(ref)}
                for batch, _, name, ref in fold(graph.line(position))
                if name in _SPECIAL or not _is_internal(name)
            ],
            "subgraphs": {} if ns else self._subgraphs(saved),
        }
        return {key: value for key, value in shown.items() if key == "channels" or not _is_nothing(value)}

    def _subgraphs(self, outer: Saved) -> dict[str, Any]:
        """The newest checkpoint of each subgraph, at any depth, that ran from this one."""
        found = {}
        for ns, graph in self._graphs.items():
            if ns and (ran := [saved for saved in graph.checkpoints.values() if saved.under == outer.id]):
                found[ns] = self._at(ns, graph.position(max(ran, key=lambda saved: saved.clock).id, _NO_DEVICE))
                del found[ns]["subgraph"]
        return found

    def _replay(self, graph: Lineage, saved: Saved, channel: str) -> Any:
        """A DeltaChannel stores writes, and its reducer is the application's. Messages merge by id, as is usual."""
        steps, start = [], None
        for child in graph.ancestors(saved.id):
            if channel in child.channels:
                start = self._parts[child.life].read(child.channels[channel])
                break
            writes = fold(graph.line_into(child), rerun_wins=True)
            steps.append([self._parts[batch.life].read(ref) for batch, _, name, ref in writes if name == channel])
        updates = [value for step in reversed(steps) for value in step]
        for number, value in reversed(list(enumerate(updates))):
            if type(value) is dict and type(value.get(CLASS)) is str and value[CLASS] == OVERWRITE:
                start, updates = value.get("value"), updates[number + 1 :]
                break
        lists = [as_messages(value) for value in ([] if start is None else [start]) + updates]
        if any(messages is None for messages in lists):
            return {"snapshot": start, "writes_since": updates} if updates else start
        return _merged(message for messages in lists for message in messages or ())


def _is_internal(channel: str) -> bool:
    return channel.startswith(("__", *_TRIGGERS))


def _is_nothing(value: Any) -> bool:
    return value is None or (type(value) in (str, list, dict) and not value)


def _entries(stored: Any, head: int) -> Any:
    """A transcript lists each message after its id."""
    return stored[1 : 2 * head : 2] if type(stored) is list else stored


def _merged(messages: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    merged: dict[object, dict[str, Any]] = {}
    for number, message in enumerate(messages):
        key = message["id"] if type(message.get("id")) is str else number
        if message["role"] != "remove":
            merged[key] = message
        elif key == _REMOVE_ALL:
            merged.clear()
        else:
            merged.pop(key, None)
    return list(merged.values())


def _node(batch: Batch) -> str:
    """A task's path ends in its node's name, or in a number if a Send made it."""
    return batch.path.rpartition(", ")[2] if "__pregel_pull" in batch.path else f"task {batch.task[:8]}"


def is_checkpoint_id(text: str) -> bool:
    """A state's id has no hyphen."""
    return bool(_CHECKPOINT_ID.fullmatch(text))


def view_of(state: State) -> ThreadView | None:
    return ThreadView(state) if is_thread(state) else None


def open_state(reader: FlowReader, at: str | None) -> tuple[State, ThreadView | None]:
    """The state with this id, and its view if it is a thread. `at` may also be the id of one of its checkpoints."""
    if at is not None and is_checkpoint_id(at) and is_thread(state := reader.get()):
        return state, ThreadView(state, at)
    state = reader.get(at)
    return state, view_of(state)


def root_for(path: Path, state: State, view: ThreadView | None) -> Mapping[Any, Any]:
    """Where a path starts: in the view, unless it names something that is stored, such as `events`."""
    return state if view is None or (path and path[0] in state) else view.to_dict()


def compare(reader: FlowReader, before: str, after: str | None) -> dict[Path, Difference]:
    """As `reader.diff`, but of the views where either state is a thread."""
    (old, old_view), (new, new_view) = open_state(reader, before), open_state(reader, after)
    if not old_view and not new_view:
        return reader.diff(old.id, new.id)
    return dict(_differences((), (old_view or old).to_dict(), (new_view or new).to_dict()))


def _differences(path: Path, old: Any, new: Any) -> Iterator[tuple[Path, Difference]]:
    if all(type(side) is dict or side is Marker.DELETE for side in (old, new)) and len(path) < 2:
        old, new = ({} if side is Marker.DELETE else side for side in (old, new))
    if type(old) is type(new) is dict:
        for key in {**new, **old}:
            yield from _differences((*path, key), old.get(key, Marker.DELETE), new.get(key, Marker.DELETE))
    elif not equal(old, new):
        yield path, Difference(old, new)


def _added(node: Node, operations: Operations) -> Iterator[tuple[Event, Callable[[bytes], Any]]]:
    """Each event that a node adds, and what reads its values."""
    # The present has the parts, unless they were rewound or deleted, and is the cheaper state to read.
    read = node.internal.branch
    reader = FlowReader(Branch(read.host, read.flow, node.branch, read.fetches))
    states = [cache(reader.get), cache(partial(reader.get, node.id))]
    for kind, path, entry in operations:
        if kind == "append" and len(path) == 2 and path[0] == "events":
            for event in read_entry(path[1], entry):
                yield event, Parts(partial(_find, states, event.life)).read


def messages_written(node: Node, operations: Operations) -> list[dict[str, Any]]:
    written = (read(w[2]) for event, read in _added(node, operations) if isinstance(event, Batch) for w in event.writes)
    return [message for value in written for message in as_messages(value) or ()]


def summarise(node: Node, operations: Operations) -> str:
    """One line on what a node adds to a thread. It is empty if the node adds nothing to one."""
    phrases = []
    for event, read in _added(node, operations):
        if isinstance(event, Hidden):
            phrases.append(f"pruned {len(event.checkpoints):,} checkpoints")
            continue
        within = f" in {'/'.join(part.partition(':')[0] for part in event.ns.split('|'))}" if event.ns else ""
        if isinstance(event, Saved):
            step = metadata.get("step") if type(metadata := read(event.metadata)) is dict else None
            phrases.append(f"{'merge' if event.merged else 'step'} {step}{within}, checkpoint {event.id}")
        else:
            writes = [(name, ref) for _, name, ref in event.writes if name in _SPECIAL or not _is_internal(name)]
            said = ", ".join(_phrase(_SPECIAL.get(name, name), read(ref)) for name, ref in writes)
            phrases.append(f"{_node(event)}{within}: {said or 'no output'}" if event.writes else "chose this head")
    return "; ".join(phrases)


def _phrase(channel: str, value: Any) -> str:
    if not (messages := as_messages(value)):
        return f"{channel} = {_cut(as_json(value))}"
    earlier = f"{len(messages) - 1:,} more and " if messages[1:] else ""
    role, text = speaker(messages[-1]), text_of(messages[-1])
    calls = [f"calls {name} {_cut(arguments)}" for name, arguments in calls_of(messages[-1])]
    return " ".join([f"{earlier}{role}", *([as_json(_cut(text))] if text else []), *calls])


def _cut(text: str) -> str:
    return text if len(text) <= _PHRASE_CHARS else f"{text[: _PHRASE_CHARS - 3]}..."
