"""What must go from a LangGraph thread beside the records that hold a text: its pieces, and its unsalted hashes.

In format 1 a value's address is its plain hash. The address stands in the part's key, in the lists and dicts around it,
whose own addresses follow from it, and in the checkpoints. All those go, and are written again with an address that
says nothing. It has the same length, so the rest of their bytes stays as it is.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ....proto.values import Path
from ...document.deltas import Append
from ..state import State
from ..threads.objects import MAX_DEPTH
from ..threads.parts import ADDRESS_BYTES, UNSALTED, is_stored
from . import thread_layout as layout
from .strings import Sought
from .thread_layout import Event, Part
from .thread_pieces import pieces_of

R = TypeVar("R", bound=Hashable)

_RECORDS_IN_A_NODE = 500


@dataclass
class _Life(Generic[R]):
    parts: dict[bytes, Part] = field(default_factory=dict)
    containers: dict[bytes, bytes] = field(default_factory=dict)
    records: dict[bytes, list[R]] = field(default_factory=lambda: defaultdict(list))
    entries: dict[R, tuple[bytes, list[Event]]] = field(default_factory=dict)
    tainted: dict[bytes, bool] = field(default_factory=dict)
    stale: set[bytes] = field(default_factory=set)
    """The entries that must be written again."""

    def confirms(self, address: bytes, depth: int = 0) -> bool:
        """Whether the address follows from the plain hash of a value that is gone."""
        if address not in self.tainted:
            self.tainted[address] = False
            if address not in self.parts:
                self.tainted[address] = address.startswith(UNSALTED)
            elif depth < MAX_DEPTH:
                inner = layout.addresses_in(self.parts[address].refs)
                self.tainted[address] = any(self.confirms(each, depth + 1) for each in inner)
        return self.tainted[address]


class _Rewriter(Generic[R]):
    """Copies every list and dict that an entry reaches, so that another device's erasure cannot take one from it."""

    def __init__(self, life: _Life[R], salt: bytes) -> None:
        self.parts: dict[bytes, bytes] = {}
        self._life, self._salt = life, salt
        self._renamed: dict[bytes, bytes] = {}

    def rewritten(self, data: bytes, refs: tuple[bytes, ...], depth: int = 0) -> bytes:
        for address in layout.addresses_in(refs):
            if address not in self._renamed:
                self._renamed[address] = address
                self._rename(address, depth)
            data = data.replace(address, self._renamed[address])
        return data

    def _rename(self, address: bytes, depth: int) -> None:
        life = self._life
        if address not in life.parts:
            self._renamed[address] = layout.address_of(self._salt + b"%d" % len(self._renamed))
        elif address in life.containers and depth < MAX_DEPTH:
            part = self.rewritten(life.containers[address], life.parts[address].refs, depth + 1)
            part = layout.with_salt(part, self._salt)
            self._renamed[address] = layout.address_of(part)
            self.parts[self._renamed[address]] = part


class Threads(Generic[R]):
    """Is shown a flow's records, and keeps those that belong to a thread."""

    def __init__(self) -> None:
        self._lives: dict[str, _Life[R]] = defaultdict(_Life)

    def note(self, record: R, path: Path, is_erased: bool, value: Any) -> None:
        match path:
            case ("values", str(name), bytes(address)) if len(address) == ADDRESS_BYTES:
                life = self._lives[name]
                if is_stored(address):
                    life.records[address].append(record)
                if is_stored(address) and not is_erased:
                    life.parts[address] = part = layout.read_part(value) if type(value) is bytes else layout.UNKNOWN
                    if part.refs:
                        life.containers[address] = value
            case ("events", str(name)) if type(value) is bytes and (events := layout.read_entry(name, value)):
                self._lives[name].entries[record] = value, events

    def pieces(self, sought: Sought) -> Iterator[R]:
        for life in self._lives.values():
            events = [event for _, found in life.entries.values() for event in found]
            for address in pieces_of(sought, life.parts, events):
                yield from life.records[address]

    def hashes(self, goes: Callable[[R], bool]) -> Iterator[R]:
        """The records, keys and all, that could confirm a guess at what `goes` now or was erased before."""
        for life in self._lives.values():
            for address, records in life.records.items():
                if records and all(map(goes, records)):
                    life.parts.pop(address, None)
            for address, records in life.records.items():
                if life.confirms(address):
                    yield from records
            for record, (entry, events) in life.entries.items():
                if not goes(record) and any(map(life.confirms, layout.addresses_in(layout.refs_of(events)))):
                    life.stale.add(entry)
                    yield record

    def replacements(self, present: State) -> Iterator[dict[Any, Any]]:
        """Deltas that keep the thread whole when `hashes` go. They repeat only what the present holds, so what was
        deleted or rewound does not come back.
        """
        salt = hashlib.sha256(present.id.encode()).digest()[:16]  # it need only differ from other erasures'
        for name, life in self._lives.items():
            rewriter = _Rewriter(life, salt)
            entries = [
                layout.as_format_2(rewriter.rewritten(entry, layout.refs_of(events)))
                for entry, events in (_to_repeat(name, _entries(present, name), life.stale) if life.stale else ())
            ]
            parts = [(("values", name, address), part) for address, part in rewriter.parts.items()]
            for start in range(0, len(parts), _RECORDS_IN_A_NODE):
                yield dict(parts[start : start + _RECORDS_IN_A_NODE])
            for start in range(0, len(entries), _RECORDS_IN_A_NODE):
                yield {("events", name): Append(*entries[start : start + _RECORDS_IN_A_NODE])}


def _entries(state: State, life: str) -> Sequence[Any]:
    with suppress(KeyError):
        if isinstance(entries := state.view("events", life), Sequence):
            return entries
    return ()


def _to_repeat(life: str, entries: Sequence[Any], stale: set[bytes]) -> Iterator[tuple[bytes, list[Event]]]:
    """Of two events with one id the later counts, and it must still be the later."""
    read = [(entry, layout.read_entry(life, entry)) for entry in entries if type(entry) is bytes]
    last = {(event.ns, event.id): at for at, (_, events) in enumerate(read) for event in events}
    repeated: set[tuple[str, str | bytes]] = set()
    for at, (entry, events) in enumerate(read):
        ids = {(event.ns, event.id) for event in events}
        if any(last[each] == at for each in ids) and (entry in stale or ids & repeated):
            repeated |= ids
            yield entry, events
