"""A document as bytes, for the state cache. Those hold positions, so they never leave their store."""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from rpds import HashTrieMap

from ...proto import values
from ...proto.packing import pack, unpack
from ...proto.records import Kind
from .backlog import Backlog
from .cells import Cell, Write
from .children import children_of
from .combining import totals
from .items import Items, Page, encode_page
from .members import Members

_KINDS = list(Kind)


def encode(root: Cell, backlogs: Sequence[Backlog] = ()) -> tuple[bytes, list[tuple[Page, bytes]]]:
    """The encoded state, and the pages that the store does not have yet. Older pages are only named."""
    new_pages: list[tuple[Page, bytes]] = []

    def lower_page(page: Page) -> list[Any]:
        if (held := page.held) is not None:
            data = encode_page(held)
            page.id = sha256(data).digest()
            new_pages.append((page, data))
        return [page.count, page.last, page.top, page.id]

    def lower(cell: Cell) -> list[Any]:
        total, items, members = cell.total, cell.items, cell.members
        if total is None and items is None and members is None and not len(cell.children):
            return [cell.writes]
        return [
            cell.writes,
            total and totals.lowered(total),
            items and [[lower_page(page) for page in items.pages], *items[1:]],
            None if members is None else sorted(members.items()),
            sorted([values.encode(key), lower(child)] for key, child in cell.children.items()),
        ]

    return pack([None, lower(root), *map(_lower_backlog, backlogs)] if backlogs else lower(root)), new_pages


def decode(data: bytes) -> tuple[Cell, tuple[Backlog, ...]]:
    item = unpack(data, "a cached state")
    return (_raise(item[1]), tuple(map(_raise_backlog, item[2:]))) if item[0] is None else (_raise(item), ())


def _lower_backlog(backlog: Backlog) -> list[Any]:
    return [
        *backlog[:6],
        sorted([values.encode(path), flags] for path, flags in backlog.paths.items()),
        sorted([values.encode(path), view] for path, view in backlog.deletions.items()),
        sorted(map(values.encode, backlog.cleared)),
    ]


def _raise_backlog(item: list[Any]) -> Backlog:
    tip, origin, floor, counted, missed, rewound, paths, deletions, cleared = item
    return Backlog(
        tip,
        origin,
        floor,
        tuple(counted),
        missed,
        rewound,
        HashTrieMap({values.decode(path): flags for path, flags in paths}),
        HashTrieMap({values.decode(path): None if view is None else tuple(view) for path, view in deletions}),
        frozenset(map(values.decode, cleared)),
    )


def _raise(item: list[Any]) -> Cell:
    writes = tuple(
        [
            Write(at, _KINDS[kind], value, first, tuple(hidden), *rest)
            for at, kind, value, first, hidden, *rest in item[0]
        ]
    )
    if len(item) == 1:
        return Cell(writes)
    _, total, items, members, lowered = item
    total = total and totals.raised(total)
    if items is not None:
        items = Items(tuple(Page(*page) for page in items[0]), tuple(map(tuple, items[1])), *items[2:])
    if members is not None:
        members = Members.of((member, tuple(adders)) for member, adders in members)
    children = {values.decode(key): _raise(child) for key, child in lowered}
    shown = sum(child.visible for child in children.values())
    suspects = children_of({key: None for key, child in children.items() if child.suspect})
    return Cell(writes, total, items, members, children_of(children), shown, suspects)
