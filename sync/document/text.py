"""The value of a text that was edited concurrently, worked out from as little of its history as will do."""

from __future__ import annotations

from collections.abc import Callable
from heapq import heappop, heappush
from typing import NamedTuple

from ...proto import values
from ...proto.records import Kind
from ...proto.values import Path
from ..graph import GENERATION, Heads
from ..rewinds import Undone
from .cells import TEXTS, Cell
from .source import Source
from .weave import Edit, Weave

_CACHED_WEAVES = 64
_KEPT_VERSIONS = 32
"""How far a writer may lag before a weave has to be built again. It then keeps four times as many."""
_LONG_HISTORY = 256
"""Generations beyond which reading the state at a fork is cheaper than replaying a text's edits."""


class _Text(NamedTuple):
    path: Path
    first: bytes
    origin: int


class Weaver:
    """It keeps the latest weaves, so that the next merge only extends them."""

    def __init__(self, source: Source, root_at: Callable[[Heads], Cell]) -> None:
        self._source = source
        self._root_at = root_at
        self._asking = False
        self._weaves: dict[_Text, tuple[Weave, int]] = {}

    def settle(self, cell: Cell, path: Path, heads: Heads) -> Cell:
        """`cell` with the values of its texts filled in, as they are at the state `heads`."""
        writes = list(cell.writes)
        for first in {write.first for write in writes if write.kind in TEXTS and write.first}:
            group = [n for n, write in enumerate(writes) if write.kind in TEXTS and write.first == first]
            versions = [writes[n].position for n in group]
            origin = self._source.position_of(first)
            if origin is None:
                continue  # such an edit has no value to begin with
            graph, floor = self._source.graph, (origin & GENERATION) - 1
            spans = graph.unseen(heads, floor=floor) if self._source.rewound_since(floor) else {}
            undone = Undone(graph, heads, spans)
            weave = self._weave(_Text(path, first, origin), versions, whole=bool(undone))
            standing, hidden = weave.without(weave.view(versions), undone)
            value = values.encode(weave.read(standing))
            for n in group:
                readable = weave.views[writes[n].position] is not None
                writes[n] = writes[n]._replace(value=value if readable else None, hidden=hidden if readable else ())
        return cell.with_writes(tuple(writes))

    def _weave(self, text: _Text, versions: list[int], whole: bool) -> Weave:
        """A weave that knows `versions`. If it must be `whole`, it knows each of the earlier ones too."""
        known, keep = self._weaves.pop(text, (None, _KEPT_VERSIONS))
        weave = None
        if known is not None and not (whole and known.horizon):
            weave = self._extended(known, text, versions, whole, keep)
        while weave is None:
            kind, value = self._record(text.origin, text.path)
            assigned = values.decode(self._source.value(value) or values.encode(None)) if kind is Kind.TEXT else None
            weave = self._extended(
                Weave(text.origin, assigned if type(assigned) is str else None), text, versions, whole, keep
            )
            keep *= 4 if weave is None else 1
        self._weaves[text] = weave, keep
        if len(self._weaves) > _CACHED_WEAVES:
            del self._weaves[next(iter(self._weaves))]
        return weave

    def _extended(self, weave: Weave, text: _Text, versions: list[int], whole: bool, keep: int) -> Weave | None:
        """None if the weave has forgotten a version that is needed."""
        edits: list[tuple[Edit, bool]] = []  # newest first; True where all the later ones build on it alone
        queue: list[tuple[int, int]] = []
        queued: set[int] = set()
        reached_weave = False
        edit = Edit(0, versions)
        while True:
            for version in set(edit.edited) - queued:
                queued.add(version)
                if version in weave.views:
                    reached_weave = True
                else:
                    heappush(queue, (-(version & GENERATION), version))
            if not queue:
                break
            position = heappop(queue)[1]
            alone, generation = not (queue or reached_weave or whole), position & GENERATION
            far = generation - max(weave.horizon, text.origin & GENERATION) > _LONG_HISTORY
            if alone and edits and far and (known := self._text_at(position, text)) is not None:
                weave = Weave(position, known, generation)
                break
            edit = self._edit(position, text)
            whole = whole or bool(edit.hidden)
            if weave.horizon and (whole or generation <= weave.horizon):
                return None
            edits.append((edit, alone))
        for edit, alone in reversed(edits):
            if not all(version in weave.views for version in edit.edited):
                return None
            weave.add(edit, self._source.graph.older)
            if alone:
                view = weave.views[edit.position]
                weave = Weave(edit.position, None if view is None else weave.read(view), edit.position & GENERATION)
            elif not whole:
                weave.fold(keep)
        return weave if all(version in weave.views for version in versions) else None

    def _text_at(self, position: int, text: _Text) -> str | None:
        """A version's text, from its own state. Not from inside such a question, which could nest without bound."""
        if self._asking:
            return None
        self._asking = True
        try:
            writes = self._root_at((position,)).at(text.path).writes
        finally:
            self._asking = False
        for write in writes:
            if (write.position, write.first, write.hidden) == (position, text.first, ()) and write.value:
                return str(values.decode(write.value)) if write.kind is Kind.EDIT else None
        return None

    def _edit(self, position: int, text: _Text) -> Edit:
        kind, value = self._record(position, text.path)
        if kind is Kind.EDIT:
            first, ids, splices, hidden = values.decode(value)
            graph, position_of = self._source.graph, self._source.position_of
            edited = [position_of(node) or 0 for node in ids]
            if first == text.first and all(edited) and graph.includes(graph.parents(position), edited):
                return Edit(position, edited, splices, set(filter(None, map(position_of, hidden))))
        return Edit(position, [])

    def _record(self, position: int, path: Path) -> tuple[Kind | None, bytes]:
        ((_, operations, _),) = self._source.operations(position, position)
        for kind, at, value in reversed(operations):
            if kind in TEXTS and at == path:
                return (None, b"") if value is None else (kind, value)
        return None, b""
