"""How the LangGraph saver lays a thread out in a flow, as far as an erasure must know it.

An erasure also runs where LangGraph is not installed, as on the aggregator, so this reads the stored bytes itself.

    ("events", life)            appended entries, each a msgpack list of checkpoints and batches of writes
    ("values", life, address)   a part: a msgpack (kind, content), and after them a salt if it holds users' data

A reference is an address and an outline, or else a short part itself. Any member may have written anything there, so
what makes no sense is passed over.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgpack

SALTED, UNSALTED = b"$", b"#"
"""How an address starts. Format 1 hashed a value as it was, so its addresses can confirm a guess."""
ADDRESS_BYTES = 17
MAX_DEPTH = 64
NONSENSE = ValueError, TypeError, LookupError, AttributeError
_SEQUENCES = frozenset({"page", "list", "dict", "runs", "text", "union", "entry"})
_CHECKPOINT, _BATCH = 0, 1
_MODEL = 5  # the extension type of a pydantic model: (module, class, fields)

Ref = bytes


class Part(NamedTuple):
    kind: str
    refs: tuple[Ref, ...] = ()
    text: str | None = None
    """Of a key, a passage, a value that is a str, or the content of a message."""
    repeated: int = 0
    """How many characters a passage repeats of the one before it."""
    message_id: str | None = None
    """Empty for a message without one."""


class Event(NamedTuple):
    id: str | bytes
    ns: str
    checkpoint: str
    parent: str | None
    """None for a batch of writes."""
    channels: tuple[tuple[str, Ref], ...]
    other_refs: tuple[Ref, ...] = ()


UNKNOWN = Part("")


def address_of(part: bytes) -> bytes:
    return SALTED + hashlib.sha256(part).digest()[:16]


def with_salt(part: bytes, salt: bytes) -> bytes:
    return bytes(msgpack.packb((*_unpack(part)[:2], salt), unicode_errors="surrogatepass"))


def is_stored(ref: Ref) -> bool:
    return ref[:1] in (SALTED, UNSALTED)


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, strict_map_key=False, unicode_errors="surrogatepass")


def _item(packed_list: bytes) -> Part:
    (value,) = _unpack(packed_list)
    if type(value) is msgpack.ExtType and value.code == _MODEL:
        value = _unpack(value.data)[2]
    text, name = (value.get("content"), value.get("id") or "") if type(value) is dict else (value, None)
    return Part("item", text=text if type(text) is str else None, message_id=name if type(name) is str else None)


def read_part(data: bytes) -> Part:
    with suppress(*NONSENSE):
        kind, content, *_ = _unpack(data)
        if kind == "item":
            return _item(content)
        if kind == "key":
            return Part(kind, text=str(content))
        if kind == "passage":
            return Part(kind, text=_item(content[1][1]).text, repeated=int(content[0]))
        refs = tuple(content) if kind in _SEQUENCES else (content[1],) if kind == "send" else (content,)
        if all(type(ref) is bytes for ref in refs):
            return Part(kind, refs)
    return UNKNOWN


def read_entry(data: bytes) -> list[Event]:
    events = []
    with suppress(*NONSENSE):
        for kind, row in _unpack(data)[1]:
            if kind == _CHECKPOINT:
                others = row[9], row[10], *(transcript[2] for transcript in row[12].values())
                events.append(Event(row[3], row[2], row[3], row[4], tuple(row[11].items()), others))
            elif kind == _BATCH:
                events.append(Event(row[3], row[2], row[4], None, tuple((name, ref) for _, name, ref in row[11])))
        hash(tuple(events))
        if all(type(ref) is bytes for ref in refs_of(events)):
            return events
    return []


def as_format_2(entry: bytes) -> bytes:
    """So that a reader that knows only unsalted addresses asks for an upgrade."""
    return b"\x92\x02" + entry[2:] if entry.startswith(b"\x92\x01") else entry


def refs_of(events: list[Event]) -> tuple[Ref, ...]:
    return tuple(ref for event in events for ref in (*(ref for _, ref in event.channels), *event.other_refs))


def addresses_in(refs: tuple[Ref, ...], depth: int = 0) -> Iterator[bytes]:
    """Those that the references name themselves, also from inside short parts."""
    for ref in refs:
        if is_stored(ref):
            yield ref[:ADDRESS_BYTES]
        elif depth < MAX_DEPTH:
            yield from addresses_in(read_part(ref).refs, depth + 1)
