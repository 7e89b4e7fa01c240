"""Documents as a base holds them: in the state cache's encoding, with their pages, and movable to other positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from hashlib import sha256

from rpds import HashTrieMap

from ...proto import values
from ...proto.bases import BaseState
from ...proto.names import is_key
from ...proto.records import Kind, is_reference
from ...proto.routes import is_list_edit, is_place
from ...proto.values import Path
from ..graph.ancestry import Heads
from . import cache_codec
from .backlog import Backlog
from .cells import Cell, Write
from .children import children_of
from .claims import check_claims
from .combining import totals
from .items import NO_ITEMS, Item, Page, decode_page
from .members import IS_SET, Members

_NO_WRITES = Kind.META, *totals.COMBINING, Kind.APPEND, Kind.ADD, Kind.DISCARD, Kind.ERASE
_NAMED_ITEMS = 256
"""A first edit of a list needs the ids of the nodes that appended to it. Of a longer one, it fetches the history."""


class Visitor:
    """`moved` shows it every position and value of a document. This one changes nothing."""

    def __init__(self, items_of: Callable[[Page], Sequence[Item]]) -> None:
        self.items_of = items_of

    def place(self, position: int) -> int:
        """For a node of which only the place in the graph counts."""
        return position

    def name(self, position: int) -> int:
        """For a node whose id or author may be asked for too."""
        return self.place(position)

    def value(self, stored: bytes) -> None:
        """An encoded value, or a reference to chunks."""

    def text(self, path: Path, write: Write) -> None:
        """A live version of a text."""

    def appended(self, path: Path) -> None:
        """A list with appended items."""


def moved(cell: Cell, visitor: Visitor, path: Path = ()) -> Cell:
    """A copy with the visitor's positions, and with all its pages in memory. Each kind of cell must be visited here."""
    name, writes = visitor.name, []
    for write in cell.writes:
        if write.value and write.kind is not Kind.CLAIM:  # which is a table of numbers and tickets, not a value
            visitor.value(write.value)
        if write.first:
            visitor.text(path, write)
        writes.append(write._replace(position=name(write.position), hidden=tuple(map(name, write.hidden))))
    total = cell.total and totals.raised(totals.lowered(cell.total), name)
    items = cell.items
    if items:
        name(items.last)
        visitor.appended(path)
        listed = [item for part in [*map(visitor.items_of, items.pages), items.tail] for item in part]
        for _, value in listed:
            visitor.value(value)
        place = name if len(listed) <= _NAMED_ITEMS else visitor.place
        items = NO_ITEMS.extend((place(position), value) for position, value in listed)
    members = cell.members and Members.of((one, tuple(map(name, adders))) for one, adders in cell.members.items())
    children = {key: moved(child, visitor, (*path, key)) for key, child in cell.children.items()}
    suspects = children_of(dict.fromkeys(cell.suspects))
    return Cell(tuple(writes), total, items, members, children_of(children), cell.shown, suspects)


def _moved_backlog(backlog: Backlog, visitor: Visitor) -> Backlog:
    def place(position: int) -> int:
        return position and visitor.place(position)  # 0 is the root

    return backlog._replace(
        tip=backlog.tip and visitor.name(backlog.tip),
        origin=place(backlog.origin),
        counted=tuple(sorted(map(place, backlog.counted))),
        deletions=HashTrieMap({path: view and tuple(map(place, view)) for path, view in backlog.deletions.items()}),
    )


def encode_state(heads: Heads, root: Cell, backlogs: Sequence[Backlog], visitor: Visitor) -> BaseState:
    data, pages = cache_codec.encode(moved(root, visitor), [_moved_backlog(one, visitor) for one in backlogs])
    return BaseState(sorted(map(visitor.name, heads)), data, [content for _, content in pages])


def pages_of(state: BaseState) -> Callable[[Page], Sequence[Item]]:
    pages = {sha256(data).digest(): data for data in state.pages}
    return lambda page: decode_page(pages[page.id])


def decode_state(state: BaseState) -> tuple[Cell, tuple[Backlog, ...]]:
    root, backlogs = cache_codec.decode(state.document)
    return moved(root, Visitor(pages_of(state))) if state.pages else root, backlogs


def references_of(state: BaseState) -> list[bytes]:
    """To its large values."""
    found: list[bytes] = []

    class Finder(Visitor):
        def value(self, stored: bytes) -> None:
            found.extend([stored] * is_reference(stored))

    moved(cache_codec.decode(state.document)[0], Finder(pages_of(state)))
    return found


def check_state(root: Cell, backlogs: Sequence[Backlog]) -> None:
    """For one that came from elsewhere: what reading and merging take for granted. Raises ValueError or PeerError."""
    numbers = [number for one in backlogs for number in (one.floor, one.missed, *one.paths.values())]
    paths = [path for one in backlogs for path in (*one.paths.keys(), *one.deletions.keys(), *one.cleared)]
    is_sound = all(type(number) is int for number in numbers) and all(type(path) is tuple for path in paths)
    is_sound &= check_claims(root) and not (root.total or root.items or root.members)
    waiting = [root]
    while waiting and is_sound:
        cell = waiting.pop()
        waiting += cell.children.values()
        is_sound = all(map(is_key, cell.children.keys())) and all(map(_is_sound, cell.writes))
        is_sound &= not cell.visible or bool(cell.options())
        is_sound &= cell.total is None or totals.is_sound(cell.total)
        for member, _ in cell.members.items() if cell.members else ():
            hash(member == IS_SET or values.decode_checked(member))
    if not is_sound:
        raise ValueError("a state has an impossible cell or backlog")


def _is_sound(write: Write) -> bool:
    if write.kind in _NO_WRITES or type(write.first) is not bytes or not isinstance(write.value, bytes | None):
        return False
    if not write.value:
        return write.value is None or write.kind in (Kind.DELETE, Kind.DICT, Kind.KEEP)
    if write.kind in (Kind.LIST, Kind.PLACE):
        return (is_place if write.kind is Kind.PLACE else is_list_edit)(values.decode_checked(write.value))
    is_text = write.kind in (Kind.TEXT, Kind.EDIT)
    return not is_text or is_reference(write.value) or type(values.decode_checked(write.value)) is str
