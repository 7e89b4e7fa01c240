"""The value of a text that was edited concurrently, worked out from as little of its history as possible."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

from ....proto import values
from ....proto.errors import Evicted
from ....proto.records import Kind, TextEdit
from ....proto.values import Path
from ...graph.ancestry import GENERATION, NEVER, Heads
from ...graph.rewinds import Undone
from ..cells import TEXTS, Cell, Write
from ..source import Source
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


@dataclass
class _Woven:
    weave: Weave
    judged: Heads
    undone: set[int]
    """Of the weave's versions, at the state `judged`."""


class Weaver:
    """It keeps the latest weaves, so that the next merge only extends them."""

    def __init__(self, source: Source, root_at: Callable[[Heads], Cell]) -> None:
        self._source = source
        self._root_at = root_at
        self._asking = False
        self._weaves: dict[_Text, tuple[_Woven, int]] = {}

    def settle(self, path: Path, first: bytes, heads: Heads, cell: Cell) -> Cell:
        """`cell` with the value of one text filled in, as it is at the state `heads`."""
        versions = [write.position for write in cell.writes if write.first == first]
        if not versions or not (origin := self._position(first)):
            return cell  # such an edit has no value to begin with
        if self._source.is_trimmed(origin) and self._is_erased(path, first):
            return cell
        woven = self._woven(_Text(path, first, origin), versions, heads)
        weave = woven.weave
        readable = [version for version in versions if weave.views[version] is not None]
        hidden = weave.without(weave.view(readable), woven.undone)[1]
        merged = weave.merged(readable, woven.undone)
        value = values.encode(merged)
        writes: list[Write] = []
        for write in cell.writes:
            if write.first != first:
                writes.append(write)
            elif write.position not in readable:
                writes.append(Write(write.position, write.kind, None, first, orphan=write.orphan))
            elif not writes or (writes[-1].position, writes[-1].first) != (write.position, first):
                own = [value] if merged is not None else map(values.encode, weave.apart(write.position, woven.undone))
                writes += (Write(write.position, write.kind, text, first, hidden, merged is None) for text in own)
        return cell.with_writes(tuple(writes))

    def _is_erased(self, path: Path, first: bytes) -> bool:
        """Whether the aggregator has erased all of this text from its base, so that no history could give it back."""
        writes = (write for state in self._source.base_states for write in self._root_at(state).at(path).writes)
        return any(write.first == first and write.unmerged and write.value is None for write in writes)

    def _woven(self, text: _Text, versions: list[int], heads: Heads) -> _Woven:
        """A weave that knows `versions`, and which of its own are undone at `heads`."""
        known, keep = self._weaves.pop(text, (None, _KEPT_VERSIONS))
        woven = known and self._extended(known, text, versions, heads, keep)
        if woven is None and self._source.is_trimmed(text.origin):
            woven = self._from_base(text, versions, heads)
        while woven is None:
            kind, value = self._record(text.origin, text.path)
            assigned = values.decode(self._source.value(value) or values.encode(None)) if kind is Kind.TEXT else None
            weave = Weave(text.origin, assigned if type(assigned) is str else None, self._source.graph.older)
            woven = self._extended(_Woven(weave, (text.origin,), set()), text, versions, heads, keep)
            keep *= 4 if woven is None else 1
        self._weaves[text] = woven, keep
        if len(self._weaves) > _CACHED_WEAVES:
            del self._weaves[next(iter(self._weaves))]
        return woven

    def _from_base(self, text: _Text, versions: list[int], heads: Heads) -> _Woven:
        """The text's past is trimmed, so start from the one version of it that a base's state has."""
        source = self._source
        for state in (state for state in source.base_states if source.graph.includes(heads, state)):
            writes = [write for write in self._root_at(state).at(text.path).writes if write.first == text.first]
            if len(writes) != 1 or not (write := writes[0]).value:
                continue
            hidden, by_words = list[bytes](), False
            if write.kind is Kind.EDIT:
                *_, hidden, by_words = TextEdit(*values.decode(source.kept_edit(write.position, text.path)))
            written = values.decode(source.value(write.value) or values.encode(None))
            if type(written) is str and set(hidden) == set(map(source.id_of, write.hidden)):
                for keep in _KEPT_VERSIONS, NEVER:
                    edit = Edit(write.position, [], (), frozenset(write.hidden), by_words)
                    start = _Woven(Weave.at(edit, written, source.graph.older), state, set(write.hidden))
                    if woven := self._extended(start, text, versions, heads, keep):
                        return woven
        raise source.trimmed()

    def _position(self, node: bytes) -> int:
        """0 for a node that an edit names and that does not exist. Above a base that cannot be told."""
        position = self._source.position_of(node)
        if position is None and self._source.base_states:
            raise self._source.trimmed()
        return position or 0

    def _extended(self, woven: _Woven, text: _Text, versions: list[int], heads: Heads, keep: int) -> _Woven | None:
        """None if the weave has forgotten something that is needed."""
        graph, weave = self._source.graph, woven.weave
        edits: list[tuple[Edit, bool]] = []  # newest first; True where all the later ones build on it alone
        queue: list[tuple[int, int]] = []
        queued: set[int] = set()
        reached_weave, reach = False, NEVER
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
            generation = position & GENERATION
            if generation <= weave.horizon:
                return None
            # After each failure, more of the newest versions stay apart.
            alone = not (queue or reached_weave) and len(edits) >= keep - _KEPT_VERSIONS
            far = generation - max(weave.horizon, text.origin & GENERATION) > _LONG_HISTORY
            if alone and edits and far and generation < reach and not self._asking:
                reach = graph.reach(graph.unseen(heads, (position,)))
                if generation < reach and (known := self._woven_at(position, text)):
                    woven, weave = known, known.weave
                    break
            edit = self._edit(position, text)
            edits.append((edit, alone))
        for edit, alone in reversed(edits):
            if not all(version in weave.views for version in edit.edited):
                return None
            if any(weave.views[version] for version in edit.edited) and not weave.suits(edit.hidden):
                return None
            weave.add(edit)
            if alone:
                weave.collapse(edit)
            else:
                weave.fold(keep, edit.hidden)
        if not all(version in weave.views for version in versions):
            return None
        return self._judged(woven, text, heads, min((edit.position & GENERATION for edit, _ in edits), default=NEVER))

    def _judged(self, woven: _Woven, text: _Text, heads: Heads, lowest: int) -> _Woven | None:
        """Look again at the versions from generation `lowest`, and those that rewinds tell the two states apart by."""
        graph, weave, undone = self._source.graph, woven.weave, woven.undone
        origin = text.origin & GENERATION
        if self._source.is_trimmed(text.origin) and any(
            graph.is_contracted(graph.unseen(*pair)) for pair in ((heads, woven.judged), (woven.judged, heads))
        ):
            return None  # a trimmed rewind may tell the two states apart
        if self._source.rewound_since(origin):
            for one, other in (heads, woven.judged), (woven.judged, heads):
                lowest = min(lowest, graph.reach(graph.unseen(one, other)))
            if lowest <= weave.opaque:
                return None
            spans = graph.unseen(heads, floor=max(lowest, origin) - 1)
            undone = {at for at in undone if at & GENERATION < lowest} | weave.among(Undone(graph, heads, spans))
        return _Woven(weave, heads, undone) if weave.suits(undone) else None

    def _woven_at(self, position: int, text: _Text) -> _Woven | None:
        """A version's text, from its own state. Never from inside another such call, which could nest without bound."""
        self._asking, writes = True, tuple[Write, ...]()
        try:
            with suppress(Evicted):
                writes = self._root_at((position,)).at(text.path).writes
        finally:
            self._asking = False
        edit = self._edit(position, text)
        for write in writes:
            own = (write.position, write.first, write.kind) == (position, text.first, Kind.EDIT)
            if own and write.value and edit.hidden == set(write.hidden):  # or it is not the text that was written
                weave = Weave.at(edit, values.decode(write.value), self._source.graph.older)
                return _Woven(weave, (position,), set(write.hidden))
        return None

    def _edit(self, position: int, text: _Text) -> Edit:
        kind, value = self._record(position, text.path)
        if kind is Kind.EDIT:
            first, ids, splices, hidden, by_words = TextEdit(*values.decode(value))
            graph, position_of = self._source.graph, self._position
            edited = list(map(position_of, ids))
            if first == text.first and all(edited) and graph.includes(graph.parents(position), edited):
                return Edit(position, edited, splices, frozenset(filter(None, map(position_of, hidden))), by_words)
        return Edit(position, [])

    def _record(self, position: int, path: Path) -> tuple[Kind | None, bytes]:
        ((_, operations, _),) = self._source.operations(position, position)
        for kind, at, value in reversed(operations):
            if kind in TEXTS and at == path:
                return (None, b"") if value is None else (kind, value)
        return None, b""
