"""Texts. An edit holds splices, in code points, against the versions that it names.

Concurrent edits meet in a weave of every character that was ever inserted. An insertion goes straight after the
character that its writer saw before it; of several there, the newer comes first. This is the RGA order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from ...proto import values
from ...proto.records import Kind
from ...proto.values import Path
from ..graph import GENERATION, Heads
from ..rewinds import Undone
from .cells import TEXTS, Cell
from .source import Source

Splices = Sequence[tuple[int, int, str]]
_CACHED_WEAVES = 16
_LONG_HISTORY = 256
"""Generations beyond which reading the state at a fork is cheaper than replaying a text's edits."""


def spliced(text: str, splices: Splices) -> str | None:
    """None if a splice lies outside the text."""
    parts: list[str] = []
    done = 0
    for at, removed, inserted in splices:
        parts += text[done:at], inserted
        done = at + removed
    return "".join(parts) + text[done:] if done <= len(text) else None


class _Run(NamedTuple):
    text: str
    inserter: int
    removers: tuple[int, ...]


class _Step(NamedTuple):
    position: int
    edited: list[int]
    splices: Splices
    alone: bool
    """All the later versions build on this one alone, so what came before can be flattened."""


class Weave:
    """Versions are numbered as they are added; a set of them is a bit mask."""

    def __init__(self, base: int, text: str | None) -> None:
        self.base = base
        self.views: dict[int, int | None] = {base: None if text is None else 1}  # None: the version is unreadable
        self._positions = [base]
        self._runs = [_Run(text, 0, ())] if text else []

    def add(self, position: int, edited: Sequence[int], splices: Splices, older: Callable[[int, int], bool]) -> None:
        self.views[position] = None
        if not edited or any(self.views[version] is None for version in edited):
            return
        view, number = self.view(edited), len(self._positions)
        visible = self._visibility(view)
        runs: list[_Run] = []
        anchors: list[tuple[int, str]] = []
        rest, offset = self._runs[::-1], 0
        for at, removed, inserted in splices:
            for end, removing in ((at, False), (at + removed, True)):
                while offset < end:
                    if not rest:
                        return
                    run = rest.pop()
                    if visible(run):
                        if len(run.text) > end - offset:
                            rest.append(run._replace(text=run.text[end - offset :]))
                            run = run._replace(text=run.text[: end - offset])
                        offset += len(run.text)
                        run = run._replace(removers=(*run.removers, number)) if removing else run
                    runs.append(run)
                if inserted and not removing:
                    anchors.append((len(runs), inserted))
        runs += reversed(rest)
        for at, inserted in reversed(anchors):
            # Versions may be added in any causal order, so newer insertions can be here already.
            while at < len(runs) and older(position, self._positions[runs[at].inserter]):
                at += 1
            runs.insert(at, _Run(inserted, number, ()))
        self._runs = runs
        self._positions.append(position)
        self.views[position] = view | 1 << number

    def view(self, versions: Iterable[int]) -> int:
        view = 0
        for version in versions:
            view |= self.views[version] or 0
        return view

    def without(self, view: int, undone: Undone) -> int:
        return view & ~sum(1 << number for number, position in enumerate(self._positions) if position in undone)

    def read(self, view: int) -> str:
        return "".join(run.text for run in filter(self._visibility(view), self._runs))

    def _visibility(self, view: int) -> Callable[[_Run], bool]:
        has = [bit == "1" for bit in reversed(f"{view:0{len(self._positions)}b}")]
        return lambda run: has[run.inserter] and not (run.removers and any(has[number] for number in run.removers))


class Weaver:
    """Works out texts from their history, and keeps the latest weaves so that the next merge only extends them."""

    def __init__(self, source: Source, root_at: Callable[[Heads], Cell]) -> None:
        self._source = source
        self._root_at = root_at
        self._asking = False
        self._weaves: dict[tuple[Path, bytes], Weave] = {}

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
            weave = self._weave(path, first, origin, versions, whole=bool(undone))
            view = weave.view(versions)
            standing = weave.without(view, undone) if undone else view
            value = values.encode(weave.read(standing))
            for n in group:
                readable = weave.views[writes[n].position] is not None
                writes[n] = writes[n]._replace(value=value if readable else None, pure=standing == view or not readable)
        return cell.with_writes(tuple(writes))

    def _weave(self, path: Path, first: bytes, origin: int, versions: list[int], whole: bool) -> Weave:
        weave = self._weaves.pop((path, first), None)
        found = None
        if weave is not None and (weave.base == origin or not whole):
            found = self._missing(weave, path, first, origin, versions, whole)
        if found is None:
            kind, value = self._record(origin, path)
            text = values.decode(self._source.value(value) or values.encode(None)) if kind is Kind.TEXT else None
            found = self._missing(
                Weave(origin, text if type(text) is str else None), path, first, origin, versions, whole
            )
        assert found is not None, "a weave that starts at the origin has forgotten nothing"
        weave, steps = found
        for position, edited, splices, alone in reversed(steps):
            weave.add(position, edited, splices, self._source.graph.older)
            if alone:
                view = weave.views[position]
                weave = Weave(position, None if view is None else weave.read(view))
        self._weaves[path, first] = weave
        if len(self._weaves) > _CACHED_WEAVES:
            del self._weaves[next(iter(self._weaves))]
        return weave

    def _missing(
        self, weave: Weave, path: Path, first: bytes, origin: int, versions: list[int], whole: bool
    ) -> tuple[Weave, list[_Step]] | None:
        """A weave to go on from and the versions that it lacks, newest first; None if it has forgotten one."""
        steps: list[_Step] = []
        queue: list[tuple[int, int]] = []
        queued: set[int] = set()
        reached_weave = False
        edited = versions
        while True:
            for version in set(edited) - queued:
                queued.add(version)
                if version in weave.views:
                    reached_weave = True
                else:
                    heappush(queue, (-(version & GENERATION), version))
            if not queue:
                return weave, steps
            position = heappop(queue)[1]
            if weave.base != origin and position & GENERATION <= weave.base & GENERATION:
                return None
            alone = not (queue or reached_weave or whole)
            if alone and steps and (position & GENERATION) - (weave.base & GENERATION) > _LONG_HISTORY:
                text = self._text_at(position, path, first)
                if text is not None:
                    return Weave(position, text), steps
            edited, splices = self._edit(position, path, first)
            steps.append(_Step(position, edited, splices, alone))

    def _text_at(self, position: int, path: Path, first: bytes) -> str | None:
        """A version's text, from its own state. Not from inside such a question, which could nest without bound."""
        if self._asking:
            return None
        self._asking = True
        try:
            writes = self._root_at((position,)).at(path).writes
        finally:
            self._asking = False
        for write in writes:
            if (write.position, write.kind, write.first, write.pure) == (
                position,
                Kind.EDIT,
                first,
                True,
            ) and write.value:
                text: str = values.decode(write.value)
                return text
        return None

    def _edit(self, position: int, path: Path, first: bytes) -> tuple[list[int], Splices]:
        """The versions that a node's edit builds on, and its splices. No versions, if it makes no sense."""
        kind, value = self._record(position, path)
        if kind is Kind.EDIT:
            named_first, ids, splices = values.decode(value)
            edited = [self._source.position_of(node) or 0 for node in ids]
            graph = self._source.graph
            if named_first == first and all(edited) and graph.includes(graph.parents(position), edited):
                return edited, splices
        return [], []

    def _record(self, position: int, path: Path) -> tuple[Kind | None, bytes]:
        ((_, operations, _),) = self._source.operations(position, position)
        for kind, at, value in reversed(operations):
            if kind in TEXTS and at == path:
                return (None, b"") if value is None else (kind, value)
        return None, b""
