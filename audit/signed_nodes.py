"""Nodes as an auditor sees them: every record in its place, also those that are erased, withheld or invalid."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from typing import Any, NamedTuple

from ..proto import values
from ..proto.nodes import ORIGINS, Flag, Header, NodeKind, time_of
from ..proto.records import Body, Kind, is_reference
from ..proto.values import Path
from ..proto.versions import NODES
from ..sync.document.json_form import to_json
from .disclosure import records


class Missing(Enum):
    """Stands for a record's value, and says why it is not there."""

    ERASED = "erased"
    WITHHELD = "withheld"
    UNREADABLE = "unreadable"


class Record(NamedTuple):
    kind: str
    """As in the format; or `erased` or `invalid`, and then the path is None."""
    path: Path | None
    value: Any
    """None for the kinds that have none."""


@dataclass(frozen=True)
class SignedNode:
    id: str
    parents: tuple[str, ...]
    generation: int
    branch: str
    author: str
    author_key: str
    revoked: bool
    """Its author's key was revoked before the aggregator had this node."""
    time_ms: int
    """By the author's clock."""
    kind: str
    target: tuple[str, ...] | None
    """The heads of the state that a rewind restores."""
    checkpoint: bool
    non_deterministic: bool
    origin: str
    records: tuple[Record, ...]

    @property
    def time(self) -> datetime:
        return time_of(self.time_ms)


def node_to_json(node: SignedNode) -> dict[str, Any]:
    """As graph.schema.json describes a node."""
    return {
        **vars(node),
        "parents": list(node.parents),
        "target": None if node.target is None else list(node.target),
        "time": node.time.isoformat(timespec="milliseconds"),
        "records": [record_to_json(record) for record in node.records],
    }


def record_to_json(record: Record) -> dict[str, Any]:
    kind, path, value = record
    form: dict[str, Any] = {"kind": kind} if path is None else {"kind": kind, "path": to_json(list(path))}
    if isinstance(value, Missing):
        form["missing"] = value.value
    elif kind not in ("delete", "dict", "keep", "erase", "invalid"):
        form["value"] = to_json(value)
    return form


def check_readable(header: Header) -> None:
    NODES.check(header.version, f"a node of {header.flow!r}")


def read_records(body: Body, large: Callable[[bytes, Any], Any], withheld: Container[int] = ()) -> list[Record]:
    """`large` is as `OpenFlow.large`."""
    listed, absent = [], body.erased()
    for index, operation in records(body):
        if operation is None:
            keyless = index - 1 in absent
            missing = Missing.WITHHELD if index - 1 in withheld else Missing.ERASED
            listed.append(Record(missing.value, None, missing) if keyless else Record("invalid", None, None))
            continue
        kind, path, stored = operation
        if stored is None:
            value: Any = Missing.WITHHELD if index in withheld else Missing.ERASED
        elif not stored or kind is Kind.ERASE:
            value = None
        else:
            value = large(stored, Missing.UNREADABLE) if is_reference(stored) else values.decode(stored)
        listed.append(Record(kind.name.lower(), path, value))
    return listed


def describe(node: bytes, header: Header, author: str, revoked: bool, listed: list[Record]) -> SignedNode:
    check_readable(header)
    return SignedNode(
        id=node.hex(),
        parents=tuple(parent.hex() for parent in header.parents),
        generation=header.generation,
        branch=header.branch,
        author=author,
        author_key=header.author.hex(),
        revoked=revoked,
        time_ms=header.time_ms,
        kind=NodeKind(header.kind).name.lower(),
        target=tuple(head.hex() for head in header.target_ids()) if header.kind == NodeKind.REWIND else None,
        checkpoint=bool(header.flags & Flag.CHECKPOINT),
        non_deterministic=bool(header.flags & Flag.NON_DETERMINISTIC),
        origin=ORIGINS[header.origin],
        records=tuple(listed),
    )
