"""Merging the nodes of a writer that never reads, such as a sensor, without reading all that it has missed.

Its line stays concurrent with everything that others write, so its window would grow for ever. A backlog stands in for
that window. The document has the missed records that are live. The backlog adds what the document drops: at which
paths there were deletions, kept dicts and increments. It has an entry for each path and none for a node, and a merge
through it reads no node from before the last one, except from a deletion that the line has not yet contested.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rpds import HashTrieMap

from ...proto.routes import is_item
from ...proto.values import Path
from ..graph.ancestry import GENERATION, Graph, Heads, Spans, size, top_generation, within
from .source import Source
from .window import Group, Index, Key, Window, groups_of

LONG_WINDOW = 32
"""A line gets a backlog once it has missed more nodes than this."""
MAX_BACKLOGS = 256

_KILLED, _CONTESTED, _INCREMENTED, _INCREMENTED_BELOW, _KEPT_BELOW = 1, 2, 4, 8, 16
_ITEMS_EDITED = 32
"""Stands for all the items of a list, whose paths would otherwise pile up."""
_AT_PATH = {Group.KILLS: _KILLED, Group.CONTESTS: _CONTESTED, Group.INCREMENTS: _INCREMENTED}
_AT_PREFIXES = {Group.INCREMENTS: _INCREMENTED_BELOW, Group.KEEPS: _KEPT_BELOW}
_NOTED = {*_AT_PATH, *_AT_PREFIXES, Group.DELETES}

View = tuple[int, ...]
"""Stands for these nodes and their ancestors."""


class Line(NamedTuple):
    """Incoming nodes of which each is the only parent of the next."""

    parent: int
    """The first one's only parent, which is already applied, or 0."""
    spans: Spans
    tip: int


def lines_of(graph: Graph, incoming: Spans) -> list[Line]:
    """None at all if there are too many to keep backlogs for."""
    single = [(sum(parents), span) for span in incoming.values() if len(parents := graph.parents(span[0])) < 2]
    single = [(parent, span) for parent, span in single if not graph.is_rewind(span[0])]
    roots = [(parent, span) for parent, span in single if not within(incoming, parent)]
    children, lines = dict(single), []
    for parent, span in roots if len(roots) <= MAX_BACKLOGS else ():
        spans = {span[0] >> 32: span}
        while span[1] in children:
            span = children[span[1]]
            spans[span[0] >> 32] = span
        lines.append(Line(parent, spans, span[1]))
    return lines


def keys_of(source: Source, spans: Iterable[tuple[int, int]]) -> Iterator[Key]:
    for first, last in spans:
        for _, operations, _ in source.operations(first, last):
            for operation in operations:
                yield from groups_of(operation)


def _prefixes(path: Path) -> Iterator[Path]:
    return (path[:depth] for depth in range(1, len(path) + 1))


class Backlog(NamedTuple):
    """What the nodes in `counted` that `tip` has not seen have done. It holds for any state that includes them."""

    tip: int
    origin: int
    """From this node to the tip, each is the only parent of the next."""
    floor: int
    """The tip has seen every counted node of this generation or lower."""
    counted: View
    missed: int
    """About how many nodes it stands for."""
    rewound: bool
    """Whether some may be undone."""
    paths: HashTrieMap[Path, int] = HashTrieMap()
    deletions: HashTrieMap[Path, View | None] = HashTrieMap()
    """For each deleted path, a view that lacks all its uncontested deletions. None if the line has contested them."""
    cleared: frozenset[Path] = frozenset()
    """Paths that the line has replaced and not incremented since, so that any total there is wholly unseen."""

    @property
    def expiry(self) -> int:
        """The generation from which catching up would cost most of what starting afresh does."""
        return top_generation(self.counted) + 2 * self.missed

    def flags(self, path: Path) -> int:
        return self.paths.get(path, 0)

    def has_seen(self, graph: Graph, position: int) -> bool:
        """Of a counted node."""
        if position & GENERATION <= self.floor:
            return True
        if position & GENERATION >= self.origin & GENERATION:
            return graph.descends(self.tip, position)
        return graph.includes((self.origin,), (position,))

    def caught_up(self, source: Source, heads: Heads) -> Backlog:
        """With all of a state's nodes counted."""
        spans = source.graph.unseen(heads, self.counted)
        floor = min([self.floor, *((first & GENERATION) - 1 for first, _ in spans.values())])
        new = self._replace(floor=floor, counted=heads, missed=self.missed + size(spans))
        if source.graph.rewinds(spans):  # the line's own records may be undone, and what they replaced be back
            uncontested: dict[Path, View | None] = {path: view or () for path, view in self.deletions.items()}
            new = new._replace(rewound=True, deletions=HashTrieMap(uncontested), cleared=frozenset())
        return new.noting(set(keys_of(source, spans.values())), self.counted)

    def noting(self, keys: Iterable[Key], before: View) -> Backlog:
        """With these missed records, none of which is in the view `before`."""
        paths, deletions = self.paths, self.deletions
        for group, path in keys:
            if group in (Group.KILLS, Group.CONTESTS, Group.DELETES) and is_item(path[-1]):
                paths = paths.insert(path[:-1], paths.get(path[:-1], 0) | _ITEMS_EDITED)
                continue
            if group is Group.DELETES and deletions.get(path) is None:
                deletions = deletions.insert(path, before)
            wanted = [(path, _AT_PATH[group])] if group in _AT_PATH else []
            if group in _AT_PREFIXES:
                wanted += [(prefix, _AT_PREFIXES[group]) for prefix in _prefixes(path)]
            for place, flag in wanted:
                if not (flags := paths.get(place, 0)) & flag:
                    paths = paths.insert(place, flags | flag)
        return self._replace(paths=paths, deletions=deletions)

    def suffices(self, keys: Iterable[Key]) -> bool:
        """Whether the line's new records can be merged without the window."""
        return not any(self._needs_window(group, path) for group, path in keys)

    def _needs_window(self, group: Group, path: Path) -> bool:
        if group is Group.CLAIMS:
            return True
        if self.flags(path[:-1]) & _ITEMS_EDITED and is_item(path[-1]):
            return True
        if group is Group.KEEPS:  # it shields what a missed record dropped from the document
            return any(self.flags(prefix) & _KILLED for prefix in _prefixes(path))
        if group is Group.MARKS:  # a total cannot be split into what was seen and what was not
            return bool(self.flags(path) & _INCREMENTED)
        if group is Group.KILLS:
            flags = self.flags(path)
            is_cleared = path in self.cleared and not self.flags(path[:1]) & _KEPT_BELOW
            return bool(flags & _KEPT_BELOW or (flags & _INCREMENTED_BELOW and not is_cleared))
        return group is Group.DELETES and self.rewound and bool(self.flags(path) & _CONTESTED)

    def extended(self, line: Line, keys: Sequence[Key]) -> Backlog:
        """Once the line's new records, in their order, are merged."""
        deletions, cleared = self.deletions, self.cleared
        for group, path in keys:
            if group is Group.CONTESTS and deletions.get(path) is not None:
                deletions = deletions.insert(path, None)
            elif group is Group.KILLS and path not in cleared and self.flags(path) & _INCREMENTED_BELOW:
                cleared |= {path}
            elif group is Group.INCREMENTS and cleared:
                cleared = cleared.difference(_prefixes(path))
        counted = tuple(sorted({*self.counted, line.tip} - {line.parent}))
        return self._replace(tip=line.tip, counted=counted, deletions=deletions, cleared=cleared)


class LineWindow(Window):
    """A line's new nodes, and of those that it missed only the ones since a deletion that it now contests."""

    def __init__(self, source: Source, backlog: Backlog, line: Line, keys: Iterable[Key], heads: Heads) -> None:
        self._graph, self._backlog = source.graph, backlog
        views = {backlog.deletions.get(path) for group, path in keys if group is Group.CONTESTS}
        seen = [(*view, line.parent) for view in views if view is not None]
        spans = source.graph.unseen(heads, *seen) if seen else line.spans
        super().__init__(source, heads, line.spans, spans, Index())
        self.floor = min(self.floor, backlog.floor)

    def has_seen(self, position: int) -> bool:
        return self._backlog.has_seen(self._graph, position)

    def has_seen_total(self, path: Path) -> bool:
        return not self._backlog.flags(path) & _INCREMENTED

    def is_contested(self, path: Path, deletion: int) -> bool:
        if within(self.incoming, deletion) and self._backlog.flags(path) & _CONTESTED:
            return True
        return super().is_contested(path, deletion)


def backlogs_from(graph: Graph, window: Window, lines: Sequence[Line], heads: Heads) -> Iterator[Backlog]:
    """For those lines of a whole window that have missed much of it."""
    if not lines or size(window.spans) - size(window.incoming) <= LONG_WINDOW:
        return
    latest, rewound = list(window.last_records(_NOTED)), bool(window.undone or graph.rewinds(window.spans))
    for _, _, tip in lines:
        missed = sum(last - first + 1 for first, last in window.spans.values() if not window.sees(tip, last))
        if missed > LONG_WINDOW:
            keys = [key for key, nodes in latest if not all(window.sees(tip, node) for node in nodes)]
            yield Backlog(tip, graph.line_start(tip, window.floor), window.floor, heads, missed, rewound).noting(
                keys, ()
            )


def worth_keeping(backlogs: Iterable[Backlog], heads: Heads) -> tuple[Backlog, ...]:
    top = top_generation(heads)
    kept = sorted((one for one in backlogs if one.expiry >= top), key=lambda one: one.expiry)
    return tuple(kept[-MAX_BACKLOGS:])
