"""What the flow of a LangGraph thread records. Events are never changed, so two devices' lists unite without conflict.

The saver writes them, and the commands, the inspector and erasure read them without LangGraph. An event's `life` is not
stored in it: it names the list that the event was read from.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgpack

from .errors import InvalidValue, MalformedMessage, UpgradeRequired

Ref = bytes  # a marker, the digest of a stored part and its outline; or a short part itself

FORMAT = 2  # in 1, the addresses of parts were unsalted

# A checkpoint and the last batch written on it (b"" for none). Task ids are deterministic, so two devices
# can give one checkpoint two different sets of writes, and the checkpoint's id alone does not name a state.
Position = tuple[str, bytes]


class Saved(NamedTuple):
    """One checkpoint."""

    clock: int  # above every event that its writer held; no wall clock orders anything
    writer: bytes
    ns: str
    id: str
    parent: str
    consumed: bytes  # the parent's last batch, as the run that wrote this saw it
    replaces: tuple[Position, ...]  # heads that were left on purpose, or merged
    merged: tuple[str, ...]
    under: str  # for a subgraph, the checkpoint of the outermost graph
    header: Ref
    metadata: Ref
    channels: dict[str, Ref]
    transcripts: dict[str, tuple[str, int, Ref]]  # channel: transcript id, head, entries
    life: str = ""


class Batch(NamedTuple):
    """One task's pending writes."""

    clock: int
    writer: bytes
    ns: str
    id: bytes
    checkpoint: str
    after: bytes
    advances: bool  # False where the thread had already left the checkpoint
    child: str  # the checkpoint that overtook these writes on their way here; `checkpoint` itself for all its children
    replaces: tuple[Position, ...]
    task: str
    path: str
    writes: tuple[tuple[int, str, Ref], ...]
    life: str = ""


class Hidden(NamedTuple):
    """Pruned checkpoints, as (namespace, id). Their descendants and merges may still need them."""

    clock: int
    checkpoints: tuple[tuple[str, str], ...]
    life: str = ""


Event = Saved | Batch | Hidden

_KINDS = (Saved, Batch, Hidden)
_TYPES = {
    0: (int, bytes, str, str, str, bytes, tuple, tuple, str, bytes, bytes, dict, dict),
    1: (int, bytes, str, bytes, str, bytes, bool, str, tuple, str, str, tuple),
    2: (int, tuple),
}


def pack(events: Sequence[Event]) -> bytes:
    """Raises InvalidValue for what `unpack` would refuse."""
    try:
        rows = [(_KINDS.index(type(event)), event[:-1]) for event in events]
        entry: bytes = msgpack.packb((FORMAT, rows), unicode_errors="surrogatepass")
        unpack(entry)
    except (TypeError, MalformedMessage) as error:
        raise InvalidValue(f"checkpoint ids, task ids, namespaces and channel names must be text: {error}") from error
    return entry


def unpack(entry: Any, life: str = "", newest: float = FORMAT) -> list[Event]:
    """Raises MalformedMessage, or UpgradeRequired for a format above `newest`."""
    try:
        version, rows = msgpack.unpackb(entry, use_list=False, unicode_errors="surrogatepass")
        if version > newest:
            raise UpgradeRequired(f"this thread was written in format {version}; upgrade FlowState to read it")
        events: list[Any] = []
        for number, fields in rows:
            events.append(event := tuple.__new__(_KINDS[number], (*fields, life)))
            if tuple(map(type, fields)) != _TYPES[number] or not _is_sound(event):
                raise ValueError("a field has the wrong type")
            if not 0 < fields[0] < 1 << 48:
                raise ValueError("its clock is out of range")
    except (LookupError, TypeError, ValueError) as error:
        raise MalformedMessage(f"not a LangGraph event: {error}") from error
    return events


def _is_sound(event: Any) -> bool:
    if type(event) is Hidden:
        return _have(event.checkpoints, str, str)
    if event.replaces and not _have(event.replaces, str, bytes):
        return False
    if type(event) is Batch:
        return _have(event.writes, int, str, bytes)
    names = {*map(type, (*event.merged, *event.channels, *event.transcripts))}
    refs = {*map(type, event.channels.values())}
    return names <= {str} and refs <= {bytes} and _have(event.transcripts.values(), str, int, bytes)


def _have(rows: Iterable[Any], *types: type) -> bool:
    for row in rows:  # noqa: SIM110  # faster than `all`, and opening a thread checks all of its events
        if type(row) is not tuple or tuple(map(type, row)) != types:
            return False
    return True
