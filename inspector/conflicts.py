"""A branch's open conflicts, and the inspector's one write."""

from __future__ import annotations

from typing import Any

from ..edge import DELETE
from ..proto.errors import UsageError
from ..sync.document.reading import equal
from ..sync.flow.reader import FlowReader
from ..sync.flow.state import State
from ..sync.flow.writer import as_written
from ..sync.graph.ancestry import GENERATION
from .models import Candidate, Conflict, Conflicts, Node, Resolution
from .nodes import NodeStatus, describe
from .previews import Previewer, UnknownPath
from .source import Source
from .text import path_text, read_path, read_value


class ConflictChanged(UsageError):
    """The conflict is no longer the one that was read."""


def listed(source: Source, reader: FlowReader, start: int, limit: int) -> Conflicts:
    with source.lock:
        state = reader.get()
        revision = reader.internal.flow.revision
        found = list(state.conflicts.items())
        page = found[start : start + limit]
        positions = {side.node: reader.internal.position_of(side.node) for _, sides in page for side in sides}
        status = NodeStatus(
            reader.internal.flow, min((at & GENERATION for at in positions.values()), default=GENERATION)
        )
        nodes = {node: describe(reader, at, status) for node, at in positions.items()}
    items = []
    for path, sides in page:
        previewer = Previewer()
        candidates = [Candidate(node=nodes[side.node], value=previewer.short_preview(side.value)) for side in sides]
        items.append(Conflict(path=path_text(path), candidates=candidates))
    following = start + limit if start + limit < len(found) else None
    return Conflicts(state=state.id, revision=revision, total=len(found), next=following, items=items)


def candidate_value(state: State, conflict: str, number: int) -> Any:
    sides = state.conflicts.get(read_path(conflict), [])
    if number >= len(sides):
        raise UnknownPath(f"that state has no candidate {number} at {conflict!r:.80}")
    return sides[number].value


def resolve(source: Source, asked: Resolution) -> Node:
    """Writes on the state that was read, so whatever has arrived since is kept."""
    path = read_path(asked.path)
    with source.lock:
        reader = source.reader(asked.flow, asked.branch)
        state = reader.get(asked.state)
        seen, now = (one.conflicts.get(path, []) for one in (state, reader.get()))
        if asked.revision not in (None, reader.internal.flow.revision):  # the sides may be numbered differently now
            raise ConflictChanged("an erasure or a revocation has changed this flow since you read it: look again")
        if not seen:
            raise UnknownPath(f"that state has no conflict at {asked.path!r:.80}")
        if not now:
            raise ConflictChanged(f"{path_text(path)} has been resolved meanwhile, so nothing was written")
        if asked.take is not None:
            value = candidate_value(state, asked.path, asked.take)
        else:
            value = DELETE if asked.delete else read_value(asked.value)
        # A side that has grown since merges into a value of its own type, and would conflict with any other.
        if [side.node for side in seen] != [side.node for side in now] or any(
            type(value) is not type(old.value) and not equal(old.value, new.value)
            for old, new in zip(seen, now, strict=True)
        ):
            raise ConflictChanged(f"the conflict at {path_text(path)} has changed since you read it: look again")
        writer = source.writer(reader)
        if asked.take is not None:
            value = as_written(state, path, seen[asked.take])
            inner = next((one for one in state.conflicts if one != path and one[: len(path)] == path), None)
            if inner and type(value) is dict:
                raise UsageError(f"that side holds another conflict, at {path_text(inner)}: resolve it first")
        meta = {"resolves": [side.node for side in seen]}
        position = reader.internal.position_of(writer.update(state.id, {path: value}, meta=meta, origin="user"))
        return describe(reader, position, NodeStatus(reader.internal.flow, position & GENERATION))
