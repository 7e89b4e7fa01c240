"""What an erasure must know of a LangGraph thread's records: their texts, and what refers to what.

`..threads` describes the layout. Any member may have written anything there, so what makes no sense is passed over.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgpack

from ....proto.thread_events import Batch, Saved
from ..threads.events import unpack_entry
from ..threads.objects import MAX_DEPTH, NONSENSE
from ..threads.parts import ADDRESS_BYTES, SALTED, is_stored

_SEQUENCES = frozenset({"page", "list", "dict", "runs", "text", "union", "entry"})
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


def read_entry(life: str, data: bytes) -> list[Event]:
    """Whatever format it names: that must not stop an erasure."""
    events = []
    for event in unpack_entry(life, data):
        if isinstance(event, Saved):
            others = event.header, event.metadata, *(entries for _, _, entries in event.transcripts.values())
            events.append(Event(event.id, event.ns, event.id, event.parent, tuple(event.channels.items()), others))
        elif isinstance(event, Batch):
            writes = tuple((channel, ref) for _, channel, ref in event.writes)
            events.append(Event(event.id, event.ns, event.checkpoint, None, writes))
    return events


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
