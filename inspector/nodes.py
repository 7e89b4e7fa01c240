"""Nodes as the API shows them: a row's summary, the records, and a signature that is checked on each request."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

from ..edge import Replica
from ..proto.errors import Corrupted, FlowStateError, NetworkError, PeerError
from ..proto.identity import check_signature
from ..proto.nodes import NODE, Header
from ..proto.parcels import continues
from ..proto.records import Kind, Operation, is_reference, read_reference
from ..proto.warrants import read_warrant
from ..sync.document.combining.totals import COMBINING
from ..sync.document.combining.wording import phrase
from ..sync.document.reading import stored_value
from ..sync.document.routes.display import as_written, described
from ..sync.flow import node as reading
from ..sync.flow.reader import FlowReader
from ..sync.flow.threads.view import Operations, messages_written, summarise
from ..sync.graph.ancestry import GENERATION, Spans, within
from ..sync.graph.rewinds import Undone
from ..sync.history.open_flow import OpenFlow
from . import memories, threads
from .models import Node, NodeDetail, Record, Records, Signature, Step
from .outline import headers
from .previews import Previewer, UnknownPath, brief, unavailable, unopened
from .source import Source
from .text import clip, is_bookkeeping, path_text, visible

PAGE_RECORDS = 50
_SUMMARY_CHARS = 140
_SUMMARY_RECORDS = 6
_LOADED_FOR_SUMMARY_BYTES, _LOADED_FOR_NODE_BYTES = 128 << 10, 16 << 20
_SIGNS = {"set": "=", "text": "=", "increment": "+=", "append": "+", "item": "+", "add": "+", "discard": "-"}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def claimed_time(header: Header) -> datetime | None:
    with suppress(OverflowError):
        return _EPOCH + timedelta(milliseconds=header.time_ms)
    return None


def set_aside(flow: OpenFlow) -> Spans:
    return flow.graph.unseen(flow.tips(), flow.head_table.admitted())


class NodeStatus:
    """Whether nodes of generation `lowest` and up are abandoned or set aside. Hold the lock while using it."""

    def __init__(self, flow: OpenFlow, lowest: int) -> None:
        self._flow, self._floor = flow, max(lowest - 1, 0)
        self._rewound = flow.rewound_since(self._floor)
        self._undone: dict[str, Undone] = {}
        self.set_aside = set_aside(flow)

    def undone(self, position: int, branch: str) -> bool:
        if self._rewound and branch not in self._undone:
            graph, heads = self._flow.graph, self._flow.heads(branch)
            self._undone[branch] = Undone(graph, heads, graph.unseen(heads, floor=self._floor))
        return self._rewound and position in self._undone[branch]


def describe(reader: FlowReader, position: int, status: NodeStatus) -> Node:
    """A node whose records cannot be read still has its row."""
    ((_, node_id, header),) = headers(reader.internal.flow, position, position)
    shown = Node(
        id=node_id.hex(),
        parents=[parent.hex() for parent in header.parents],
        generation=header.generation,
        author=reader.internal.host.store.author_name(header.author),
        author_key=header.author.hex(),
        time=claimed_time(header),
        kind="unknown",
        branch=header.branch,
        undone=status.undone(position, header.branch),
        set_aside=within(status.set_aside, position),
        summary="cannot be read",
    )
    try:
        node = reading.describe(reader.internal, reader.internal.flow.node(position), shown.undone)
        copied = ("kind", "target", "checkpoint", "non_deterministic", "origin", "revoked", "erased")
        shown = shown.model_copy(update={name: getattr(node, name) for name in copied})
        shown.skipped = [clip(reason, 200) for reason in node.skipped[:_SUMMARY_RECORDS]]
        shown.summary = "stale, as its lease had passed on: " * node.stale + _summary(node)
        shown.undone |= node.stale
    except FlowStateError as error:
        shown.problem = visible(str(error))
    return shown


def _records(node: reading.Node) -> list[Operation]:
    return [record for record in as_written(node.internal.records) if record.path]


def _load(node: reading.Node, record: Operation) -> tuple[str, Any]:
    """One record's kind and value. `Node.operations` would load them all, however large."""
    if record.value is None:
        return "erased", None
    value = stored_value(record.value, node.internal.flow) if record.value else None
    if record.kind is Kind.LIST and value:
        return described(value)
    kind = "dict" if record.kind is Kind.KEEP else record.kind.name.lower()
    return kind, value[2] if record.kind is Kind.EDIT and value else value


def _size_bytes(record: Operation) -> int:
    return read_reference(record.value).size if record.value and is_reference(record.value) else 0


def _steps(node: reading.Node, max_bytes: int) -> list[Step]:
    """What the node adds to a memory. A step's placeholder comes before it, and shows only once the step is erased."""
    entries = (r for r in node.internal.records if r.kind is Kind.APPEND and r.path[1:] == ("log",) and r.value)
    steps: dict[str, Step] = {}
    for record in islice(entries, 2 * PAGE_RECORDS):
        if _size_bytes(record) > max_bytes:
            if steps and (last := next(reversed(steps.values()))).erased:
                last.erased, last.text = False, _size_text(record)
        elif step := memories.stored_step(_load(node, record)[1]):
            steps[step.id] = step
    return list(steps.values())


def _thread_entries(node: reading.Node) -> Operations:
    entries = (r for r in _records(node) if r.kind is Kind.APPEND and r.path[0] == "events")
    small = (r for r in islice(entries, PAGE_RECORDS) if _size_bytes(r) <= _LOADED_FOR_SUMMARY_BYTES)
    return (("append", record.path, _load(node, record)[1]) for record in small)


def _size_text(record: Operation) -> str:
    return f"({_size_bytes(record) / 1000:,.0f} kB)"


def _summary(node: reading.Node) -> str:
    if node.target is not None:
        return f"rewind to {'+'.join(head[:8] for head in node.target.split('+'))}"
    if node.kind == "erase" and (erased := _erased_nodes(node)):
        return f"erase records of {', '.join(one[:8] for one in erased[:3])}" + (
            f" and {len(erased) - 3:,} more" if erased[3:] else ""
        )
    if node.claim:
        return clip(node.claim, _SUMMARY_CHARS)
    if node.kind != "update":
        return f"start of {node.branch}" if node.kind == "branch" else node.kind
    with suppress(NetworkError):
        if steps := _steps(node, _LOADED_FOR_SUMMARY_BYTES):
            return clip(memories.headline(steps[0]), _SUMMARY_CHARS)
        if line := summarise(node, _thread_entries(node)):
            return clip(line, _SUMMARY_CHARS)
    records = _records(node)
    # A dict's own record is shown only if it is empty: otherwise its leaves show it.
    above = {r.path[:depth] for r in records for depth in range(1, len(r.path))}
    telling = [r for r in records if r.kind is not Kind.KEEP and (r.kind is not Kind.DICT or r.path not in above)]
    telling = telling or records
    telling = [r for r in telling if not is_bookkeeping(r.path)] or telling
    parts = [_phrase(node, record) for record in telling[:_SUMMARY_RECORDS]]
    if len(telling) > _SUMMARY_RECORDS:
        parts.append(f"and {len(telling) - _SUMMARY_RECORDS:,} more")
    return clip(", ".join(parts), _SUMMARY_CHARS) or ("erased" if node.erased else "no change")


def _erased_nodes(node: reading.Node) -> list[str]:
    named: dict[bytes, list[int]] = {}
    for kind, _, value in node.internal.records:
        if kind is Kind.ERASE and value:
            with suppress(PeerError):  # a warrant that every replica skips
                sealed = bytes(node.internal.flow.chunks.content(read_reference(value).chunks[0]))
                named |= read_warrant(sealed, node.internal.branch.host.fleet, node.internal.flow.name).bounds
    return [one.hex() for one in named]


def _phrase(node: reading.Node, record: Operation) -> str:
    path, kind = path_text(record.path), record.kind.name.lower()
    if record.value is None:
        return f"{path} (erased)"
    if kind in ("delete", "edit"):
        return f"{kind} {path}"
    if record.kind in COMBINING and (said := phrase(kind, path, _load(node, record)[1], lambda one: brief(one, 48))):
        return said
    if record.kind is Kind.LIST:
        verb, (index, other) = _load(node, record)
        return f"move {path}[{index}] to {other}" if verb == "move" else f"{verb} {path}[{index}:{index + other}]"
    if kind not in _SIGNS:
        return f"{path} = {{}}" if record.kind is Kind.DICT else f"{path} = {{…}}"
    if _size_bytes(record):
        return f"{path} {_SIGNS[kind]} {_size_text(record)}"
    return f"{path} {_SIGNS[kind]} {brief(_load(node, record)[1], 48)}"


def detail(source: Source, reader: FlowReader, node_id: str) -> NodeDetail:
    with source.lock:
        position = reader.internal.position_of(node_id)
        shown = describe(reader, position, NodeStatus(reader.internal.flow, position & GENERATION))
        empty = Records(total=0, next=None, items=[])
        found = NodeDetail(
            node=shown, signature=signature(source, reader, position), meta=None, tool=None, steps=[], records=empty
        )
        if shown.problem is None:
            node = reading.describe(reader.internal, reader.internal.flow.node(position), False)
            found.records = _page(node, 0, PAGE_RECORDS)
            with suppress(NetworkError):
                found.steps = _steps(node, _LOADED_FOR_NODE_BYTES)
                written = messages_written(node, _thread_entries(node))[-PAGE_RECORDS:]
                found.steps += [threads.as_step(number, message) for number, message in enumerate(written)]
            if node.meta:
                found.meta = Previewer().page(node.meta)
            if type(tool := node.meta.get("tool")) is dict:
                found.tool = _as_texts(tool, ("name", "status", "duration_s"))
        return found


def _as_texts(about: dict[Any, Any], keys: Iterable[str]) -> dict[str, str]:
    present = {key: about[key] for key in keys if about.get(key) is not None}
    return {key: clip(value if type(value) is str else brief(value), 200) for key, value in present.items()}


def _node(reader: FlowReader, node_id: str) -> reading.Node:
    with reader.internal.lock:
        return reading.describe(reader.internal, reader.internal.flow.node(reader.internal.position_of(node_id)), False)


def records(reader: FlowReader, node_id: str, start: int, limit: int) -> Records:
    return _page(_node(reader, node_id), start, limit)


def _page(node: reading.Node, start: int, limit: int) -> Records:
    listed, previewer, items = _records(node), Previewer(), []
    for number, record in enumerate(listed[start : start + limit], start):
        kind = record.kind.name.lower()
        try:
            if (shown := unopened(node.internal.flow, record.value, ())) is None:
                kind, value = _load(node, record)
                shown = None if kind in ("delete", "dict", "erased") else previewer.short_preview(value)
        except NetworkError as error:
            shown = unavailable((), error)
        items.append(Record(number=number, kind=kind, path=path_text(record.path), value=shown))
    return Records(total=len(listed), next=start + limit if start + limit < len(listed) else None, items=items)


def record_value(reader: FlowReader, node_id: str, number: int | None) -> Any:
    """Without a number, the node's metadata."""
    node = _node(reader, node_id)
    if number is None:
        return node.meta
    if number >= len(listed := _records(node)):
        raise UnknownPath(f"node {node.id[:8]} has no record {number}")
    return _load(node, listed[number])[1]


def signature(source: Source, reader: FlowReader, position: int) -> Signature:
    """Hashes the records and the headers up to the next signature, and checks that against the author's key."""
    flow, fleet = reader.internal.flow, source.fleet
    try:
        node = flow.node(position)
        author = node.header.author
        flow.body(node)
        while node.signature is None:
            position += 1
            if not continues(node, node := flow.node(position)):
                raise Corrupted("no signature covers this node")
        check_signature(author, node.signature, NODE, node.id, f"node {node.id.hex()[:8]}")
        certificates = source.host.store.certificates(fleet, author) if fleet else []
    except (Corrupted, PeerError, TypeError) as error:
        return Signature(status="invalid", signed_node=None, certified=False, detail=visible(str(error)))
    certified = any(one.key == author and one.may_write(flow.name) for one in certificates)
    if author == fleet:
        certified, whose = True, "the fleet's own key"
    elif certified and author in source.host.trust.revoked:
        whose = "a key that the fleet certified for this flow, and has since revoked"
    elif certified:
        whose = "a key that the fleet has certified for this flow"
    elif isinstance(source.holder, Replica) and source.holder.key == author.hex() and not fleet:
        whose = "this device's key; the device has not joined a fleet"
    else:
        whose = "a key that has no certificate for this flow"
    return Signature(status="valid", signed_node=node.id.hex(), certified=certified, detail=f"Signed with {whose}")
