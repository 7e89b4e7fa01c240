"""What reading a flow returns: a state, lazy views into it, and its conflicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar, overload

from ...proto.errors import Corrupted, DamagedCache, Evicted
from ...proto.names import is_key, plain_key
from ...proto.values import Path, show
from ..document import reading
from ..document.cells import Cell, Shape
from ..document.claims import stale_nodes
from ..graph.ancestry import Heads
from ..history.values import IfAbsent, Values
from ..storage.chunks import Absent, Trimmed
from .branch import ROOT, Branch

T = TypeVar("T")


@dataclass(frozen=True)
class Candidate:
    """One side of a conflict."""

    value: Any
    author: str
    node: str


@dataclass(frozen=True)
class StaleWrite:
    """An update under a lease that had passed on. `flow.node(node).operations` has what it would have changed."""

    node: str
    author: str
    token: int


class StateCells:
    """One state's cells, shared by its views. Large values and old list items are loaded on each read."""

    def __init__(self, branch: Branch, heads: Heads) -> None:
        flow = self.flow = branch.flow
        self.host, self._fetching = branch.host, branch.fetching
        self.ids = sorted(map(flow.id_of, heads))
        self._heads, self._revision, self._root = heads, flow.revision, flow.engine.root(heads)
        self._trims = flow.trims

    @property
    def root(self) -> Cell:
        if self._revision != self.flow.revision:  # what has been erased since must not be read from memory
            self._fetching(self._load)
        return self._root

    def at(self, path: Path) -> Cell:
        """As it is now: another process may have erased from it."""
        self.host.refresh_if_open(self.flow)
        return self.root.at(path)

    def _load(self) -> None:
        with self.flow.database.late_read():
            try:
                self._heads = self.flow.positions(self.ids)
                self._revision, self._root = self.flow.revision, self.flow.engine.root(self._heads)
            except Trimmed as error:
                error.reads.append("+".join(node.hex() for node in self.ids))
                raise
            self._trims = self.flow.trims

    def read(self, path: Path, reader: Callable[[Cell, Values], T], fetch: bool = True) -> T:
        def attempt() -> T:
            self.host.refresh_if_open(self.flow)
            source = Values(self.flow, IfAbsent.COLLECT)
            try:
                found = reader(self.root.at(path), source)
            except (Trimmed, DamagedCache):
                if self._trims == self.flow.trims:
                    raise
                self._load()  # its pages or large values may have gone with a trim
                found = reader(self._root.at(path), source)
            if fetch and source.absent:
                chunks = dict.fromkeys(chain.from_iterable(source.absent.values()))
                raise Absent(f"a large value of flow {self.flow.name!r} is not here", chunks)
            return found

        try:
            return self._fetching(attempt)
        except Corrupted as error:
            with self.flow.database.late_read():
                self.host.refresh(self.flow)
                if self._revision == self.flow.revision:
                    if not isinstance(error, DamagedCache):
                        raise
                    self._root = self.flow.engine.rebuild(self._heads)
            return self._fetching(attempt)

    def conflicts(self, fetch: bool, below: Path = ()) -> dict[Path, list[Candidate]]:
        flow = self.flow
        if not self.root.suspect:
            return {}

        def candidate(value: Any, position: int) -> Candidate:
            author = self.host.store.author_name(flow.header(position).author)
            value = self.host.loaded(value if fetch else reading.without_unfetched(value))
            return Candidate(value, author, flow.id_of(position).hex())

        def read(cell: Cell, source: Values) -> dict[Path, list[Candidate]]:
            with flow.database.late_read():
                return {
                    path: [candidate(*one) for one in found] for path, found in reading.conflicts(cell, source, below)
                }

        return self.read(below, read, fetch)


class DictView(Mapping[Any, Any]):
    """A dict inside a state. It decodes only the keys that are read."""

    def __init__(self, cells: StateCells, path: Path) -> None:
        self.internal = cells
        """For FlowState's own tools. It is no part of the API."""
        self._path = path

    def __getitem__(self, key: Any) -> Any:
        def read(cell: Cell, source: Values) -> Any:
            if not cell.visible:
                raise KeyError(key)
            return reading.read(cell, source)

        if not is_key(step := plain_key(key)):
            raise KeyError(key)
        return self.internal.host.loaded(self.internal.read((*self._path, step), read))

    def __contains__(self, key: object) -> bool:
        return is_key(step := plain_key(key)) and self.internal.at((*self._path, step)).visible

    def __iter__(self) -> Iterator[Any]:
        return iter(reading.keys(self.internal.at(self._path)))

    def __len__(self) -> int:
        return self.internal.at(self._path).shown

    def to_dict(self) -> dict[Any, Any]:
        """A plain copy, which the caller may change."""
        found = {}
        for key in self:
            with suppress(KeyError):  # it was erased meanwhile
                found[key] = self[key]
        return found

    def view(self, *path: Any) -> Any:
        """What is at `path`, without decoding it: a Mapping for a dict, a Sequence for a list, otherwise the value.

        Raises KeyError if nothing is there.
        """
        if not path:
            return self
        if path[0] not in self:
            raise KeyError(path[0])
        here = (*self._path, plain_key(path[0]))
        shape = self.internal.root.at(here).options()[0].shape
        if shape is Shape.DICT:
            return DictView(self.internal, here).view(*path[1:])
        if len(path) == 1:
            return ListView(self.internal, here) if shape is Shape.LIST else self[path[0]]
        value = self[path[0]]
        for key in path[1:]:
            if type(value) is not dict:
                raise KeyError(key)
            value = value[key]
        return value

    def shares(self, *path: Any) -> dict[str, int]:
        """Each device's share of the stock at `path`: `state.shares("bolts")`. Raises KeyError if none is there."""
        steps = plain_key(path)
        total = self.internal.at((*self._path, *steps)).total if all(map(is_key, steps)) else None
        if not (total and total.stock):
            raise KeyError(path[0] if len(path) == 1 else path)
        return total.stock.shares()

    def __repr__(self) -> str:
        return repr(self.to_dict())


def cell_of(view: DictView, key: Any) -> Cell:
    return view.internal.root.at((*view._path, key))


class ListView(Sequence[Any]):
    """A list inside a state. Of its appended items, it loads only those that are read."""

    def __init__(self, cells: StateCells, path: Path) -> None:
        self.internal = cells
        self._path = path
        self._counted = -1, 0  # the flow's revision, and the length of the assigned list then

    def _assigned(self) -> list[Any]:
        def read(cell: Cell, source: Values) -> list[Any]:
            return reading.first_items(cell, cell.options()[0], source) if cell.visible else []

        return self.internal.read(self._path, read)

    @property
    def _assigned_count(self) -> int:
        revision = self.internal.flow.revision
        if self._counted[0] != revision:
            self._counted = revision, len(self._assigned())
        return self._counted[1]

    def __len__(self) -> int:
        items = self.internal.at(self._path).items
        return self._assigned_count + (items.length if items else 0)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        wanted = range(len(self))[index]
        if isinstance(wanted, int):
            return self._between(wanted, wanted + 1)[0]
        if not wanted:
            return []
        return self._between(min(wanted[0], wanted[-1]), max(wanted[0], wanted[-1]) + 1)[:: wanted.step]

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), 512):
            yield from self[start : start + 512]

    def __reversed__(self) -> Iterator[Any]:
        for stop in range(len(self), 0, -64):
            yield from reversed(self[max(stop - 64, 0) : stop])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | ListView) and self[:] == other[:]

    def _between(self, start: int, stop: int) -> list[Any]:
        count = self._assigned_count
        bounds = max(start - count, 0), max(stop - count, 0)
        appended = self.internal.read(self._path, lambda cell, source: reading.appended(cell, source, *bounds))
        return self.internal.host.loaded((self._assigned()[start:stop] if start < count else []) + appended)

    def __repr__(self) -> str:
        return repr(self[:])


class State(DictView):
    """A flow's variables at one state. Only an erasure changes it, and every value read from it is a fresh copy."""

    def __init__(self, branch: Branch, heads: Heads) -> None:
        super().__init__(StateCells(branch, heads), ())
        self._id = "+".join(node.hex() for node in self.internal.ids) or ROOT

    @property
    def heads(self) -> tuple[str, ...]:
        """The ids of the state's newest nodes."""
        return () if self._id == ROOT else tuple(self._id.split("+"))

    @property
    def id(self) -> str:
        """It means the same on every replica."""
        return self._id

    @property
    def conflicts(self) -> dict[Path, list[Candidate]]:
        """Each path with concurrent values. The first candidate is the one that the state shows.

        A tensor that is not here and cannot be fetched shows as UNREADABLE.
        """
        try:
            return self.internal.conflicts(fetch=True)
        except Evicted:
            return self.internal.conflicts(fetch=False)

    @property
    def stale(self) -> list[StaleWrite]:
        """The updates that came too late for their lease, by token. They are no part of any value."""
        flow, name_of = self.internal.flow, self.internal.host.store.author_name

        def read(root: Cell, _: Values) -> list[StaleWrite]:
            with flow.database.late_read():
                found = [(token, flow.header(at), flow.id_of(at).hex()) for at, token in stale_nodes(root).items()]
                found.sort(key=lambda one: (one[0], one[1].generation, one[2]))
                return [StaleWrite(node, name_of(header.author), token) for token, header, node in found]

        return self.internal.read((), read)

    def __repr__(self) -> str:
        keys = ", ".join(show(key) for key in list(self)[:8]) + (", …" if len(self) > 8 else "")
        return f"<State {'+'.join(head[:12] for head in self.heads) or ROOT} of {self.internal.flow.name!r}: {keys}>"
