"""What a thread's flow records. Events are never changed, so two devices' lists unite without conflict."""

from collections.abc import Sequence
from types import GenericAlias
from typing import Any, NamedTuple

import msgpack
from pydantic import TypeAdapter

from ...edge import InvalidValue, MalformedMessage, UpgradeRequired
from .values import Ref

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


class Hidden(NamedTuple):
    """Pruned checkpoints, as (namespace, id). Their descendants and merges may still need them."""

    clock: int
    checkpoints: tuple[tuple[str, str], ...]


Event = Saved | Batch | Hidden

_KINDS = (Saved, Batch, Hidden)
# Checked as plain tuples, which takes a third of the time: opening a thread unpacks all of its events.
_ROWS: list[Any] = [GenericAlias(tuple, tuple(kind.__annotations__.values())) for kind in _KINDS]
_SHAPES = {number: (_KINDS[number], TypeAdapter(row).validator.validate_python) for number, row in enumerate(_ROWS)}


def pack(events: Sequence[Event]) -> bytes:
    """Raises InvalidValue for what `unpack` would refuse."""
    try:
        rows = [(_KINDS.index(type(event)), tuple(event)) for event in events]
        entry: bytes = msgpack.packb((FORMAT, rows), unicode_errors="surrogatepass")
        unpack(entry)
    except (TypeError, MalformedMessage) as error:
        raise InvalidValue(f"checkpoint ids, task ids, namespaces and channel names must be text: {error}") from error
    return entry


def unpack(entry: bytes) -> list[Event]:
    try:
        version, rows = msgpack.unpackb(entry, use_list=False, unicode_errors="surrogatepass")
        if version > FORMAT:
            raise UpgradeRequired(f"this thread was written in format {version}; upgrade FlowState to read it")
        events: list[Any] = []
        for number, fields in rows:
            kind, check = _SHAPES[number]
            events.append(tuple.__new__(kind, check(fields, strict=True)))
            if not 0 < fields[0] < 1 << 48:
                raise ValueError("its clock is out of range")
    except (KeyError, TypeError, ValueError) as error:
        raise MalformedMessage(f"not a LangGraph event: {error}") from error
    return events
