"""States, nodes and conflicts as people read them, and as JSON. Several commands show each of them."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from ...edge import DELETE, UNREADABLE, Candidate, Node, State
from ...proto.records import Kind
from ...proto.value_types.sizes import BUFFERS
from ...proto.value_types.typed_value import TypedValue
from ...proto.value_types.zones import zone_name
from ...sync.document.combining.wording import phrase
from ...sync.document.json_form import format_path, is_bare
from ...sync.flow.threads.view import summarise as summarise_thread
from . import lanes as graph
from .output import Piece, Styled, format_time, say, say_table
from .values import Path, path_to_json, stand_in, to_json

_SHORT_ID = 8
SHOWN_NUMBERS = 8
_SHOWN_BYTES = 32
_SHOWN_OPERATIONS = 4
_PREVIEW_CHARS = 40
_LINE_CHARS = 72


def short(state_id: str) -> str:
    return "+".join(head[:_SHORT_ID] for head in state_id.split("+"))


def format_value(value: Any) -> str:
    """On one line and whole, but for the inside of bytes and arrays."""
    kind = type(value)
    if value is None or kind in (bool, str, float):
        return json.dumps(value, ensure_ascii=False)
    if kind is int:
        return str(value) if value.bit_length() < 2000 else hex(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_format_key(key)}: {format_value(item)}" for key, item in value.items()) + "}"
    if kind is list:
        return f"[{', '.join(map(format_value, value))}]"
    if tensor := stand_in(value):
        return tensor.text
    if kind is tuple:
        return f"({', '.join(map(format_value, value))})"
    if kind is TypedValue:
        return f"{_format_key(value.name)}({format_value(value.data)})"
    if kind in BUFFERS:
        view = memoryview(value)
        return f"{kind.__name__}[{view.format}]({format_value(view.tobytes())})"
    if kind is datetime and (zone := zone_name(value)):
        return f"{value.isoformat()}[{_format_key(zone[0])}]"
    if kind is set or kind is frozenset:
        return f"{kind.__name__}({', '.join(sorted(map(format_value, value)))})"
    if kind is bytes:
        return repr(value) if len(value) <= _SHOWN_BYTES else format_long_bytes(value, len(value))
    if isinstance(value, date):
        return value.isoformat()
    if kind in (Decimal, UUID, timedelta):
        return str(value)
    if value is DELETE:
        return "(absent)"
    if value is UNREADABLE:
        return "(unreadable)"
    return format_array(value.flat[:SHOWN_NUMBERS], list(value.shape))


def format_long_bytes(start: bytes, length: int) -> str:
    return f"{start[:_SHOWN_BYTES]!r}... ({length:,} bytes)"


def format_array(start: Any, shape: list[int]) -> str:
    """`start` is a flat array of its first items."""
    numbers = ", ".join(map(str, start)) + (", ..." if math.prod(shape) > len(start) else "")
    return f"{start.dtype}{shape or ''}({numbers})"


def _format_key(key: Any) -> str:
    return key if is_bare(key) and not key[0].isdigit() else format_value(key)


def _preview(value: Any) -> str:
    text = format_value(value[:_PREVIEW_CHARS] if type(value) in (str, list) else value)
    return text if len(text) <= _PREVIEW_CHARS else f"{text[: _PREVIEW_CHARS - 3]}..."


def say_values(values: Mapping[Any, Any], conflicted: Mapping[Path, Any], at: Path = (), indent: str = "") -> None:
    for key, value in values.items():
        path, label = (*at, key), f"{indent}{_format_key(key)}:"
        note: Piece = Styled("  (in conflict)", "red") if path in conflicted else ""
        if isinstance(value, Mapping) and value:
            say(label, note)
            say_values(value, conflicted, path, f"{indent}  ")
            continue
        text = format_value(value)
        if type(value) is list and len(text) > _LINE_CHARS:
            say(label, note)
            for item in value:
                say(f"{indent}  - {format_value(item)}")
        else:
            say(f"{label} {text}", note)


def say_conflict(title: str, candidates: Sequence[Candidate], indent: str = "") -> None:
    say(indent, Styled(title, "red"))
    say_table(
        (
            [Styled(short(each.node), "yellow"), Styled(each.author, "cyan"), format_value(each.value)]
            for each in candidates
        ),
        indent=f"{indent}  ",
    )


def conflicts_to_json(state: State) -> list[dict[str, Any]]:
    return [
        {
            "path": path_to_json(path),
            "candidates": [{"value": to_json(c.value), "author": c.author, "node": c.node} for c in candidates],
        }
        for path, candidates in state.conflicts.items()
    ]


def node_to_json(node: Node) -> dict[str, Any]:
    return {
        "id": node.id,
        "parents": list(node.parents),
        "generation": node.generation,
        "author": node.author,
        "author_key": node.author_key,
        "time": node.time.isoformat(),
        "kind": node.kind,
        "branch": node.branch,
        "target": node.target,
        "checkpoint": node.checkpoint,
        "non_deterministic": node.non_deterministic,
        "origin": node.origin,
        "undone": node.undone,
        "claim": node.claim,
        "lease": node.lease,
        "stale": node.stale,
        "skipped": list(node.skipped),
        "erased": node.erased,
        "revoked": node.revoked,
        "meta": to_json(node.meta),
        "operations": [
            {"kind": kind, "path": path_to_json(path), "value": to_json(value)} for kind, path, value in node.operations
        ],
        **({"thread": line} if (line := summarise_thread(node, node.operations)) else {}),
    }


def format_operation(kind: str, path: Path, value: Any) -> str:
    place = format_path(path)
    if kind in ("set", "text"):
        return f"{place} = {_preview(value)}"
    if kind == "increment":
        return f"{place} += {_preview(value)}"
    if kind == "dict":
        return f"{place} = {{}}"
    if kind == "move":
        return f"move {place}[{value[0]}] to {value[1]}"
    if kind in ("insert", "remove"):
        return f"{kind} {place}[{value[0]}:{value[0] + value[1]}]"
    if kind in ("append", "item"):
        return f"{place} += [{_preview(value)}]"
    if kind in ("add", "discard"):
        return f"{place} {'+' if kind == 'add' else '-'}= set({_preview(value)})"
    return phrase(kind, place, value, _preview) or f"{kind} {place}"


def summarise(node: Node) -> str:
    if node.kind == "rewind":
        return f"rewind to {short(node.target or 'root')}"
    if node.kind == "erase":
        return "erase records of earlier nodes"
    if node.kind != "update":
        return node.kind
    if node.claim:
        return node.claim
    if line := summarise_thread(node, node.operations):
        return line
    operations = list(node.operations)
    # A dict's own record says nothing that its leaves do not.
    above = {path[:depth] for _, path, _ in operations for depth in range(1, len(path))}
    operations = [(kind, path, value) for kind, path, value in operations if kind != "dict" or path not in above]
    parts = [
        f"{format_path(path)} = {{...}}"
        if kind == "dict" and _has_unlisted_leaves(node, path)
        else format_operation(kind, path, value)
        for kind, path, value in operations[:_SHOWN_OPERATIONS]
    ]
    if len(operations) > _SHOWN_OPERATIONS:
        parts.append(f"and {len(operations) - _SHOWN_OPERATIONS:,} more")
    return ", ".join(parts) or ("nothing is left" if node.erased else "no change")


def _has_unlisted_leaves(node: Node, at: Path) -> bool:
    """Whether the dict assigned there had leaves that were unchanged, and so not written, or that were erased."""
    return any(
        kind is Kind.KEEP if path == at else path[: len(at)] == at for kind, path, _ in node.internal.records if path
    )


def marks_of(node: Node, *, brief: bool = False) -> list[str]:
    return [
        *(["revoked key"] if node.revoked else []),
        *(["undone"] if node.undone else []),
        *(["stale" if node.stale else f"lease {node.lease}"] if node.lease else []),
        *(["checkpoint"] if node.checkpoint and not brief else []),
        *([f"{node.erased:,} erased"] if node.erased else []),
        *([f"{len(node.skipped)} skipped"] if node.skipped else []),
        *([f"on {node.branch}"] if node.branch != "main" else []),
    ]


def node_line(node: Node, *, author_width: int = 0, brief: bool = False) -> list[Piece]:
    marks, summary = marks_of(node, brief=brief), summarise(node)
    return [
        Styled(short(node.id), "dim" if node.undone else "yellow"),
        Styled("" if brief else f"  {format_time(node.time)}", "dim"),
        Styled(f"  {node.author:<{author_width}}  ", "dim" if node.undone else "cyan"),
        Styled(f"({', '.join(marks)}) " if marks else "", "red" if node.revoked else "bold"),
        Styled(summary, "dim") if node.undone else summary,
    ]


def say_history(nodes: Sequence[Node], *, lanes: bool, brief: bool = False, indent: str = "") -> None:
    """Print nodes, which come oldest first, newest first."""
    author_width = max((len(node.author) for node in nodes), default=0)
    if not lanes:
        for node in reversed(nodes):
            say(indent, *node_line(node, author_width=author_width, brief=brief))
        return
    by_id = {node.id: node for node in nodes}
    rows = list(graph.draw({node.id: _target_first(node) for node in nodes}))
    width = max((len(drawing) for drawing, _ in rows), default=0)
    for drawing, node_id in rows:
        drawing = graph.for_encoding(drawing, sys.stdout.encoding or "utf-8")
        if node_id is None:
            say(indent, drawing)
        else:
            say(indent, f"{drawing:<{width}}  ", *node_line(by_id[node_id], author_width=author_width, brief=brief))


def _target_first(node: Node) -> list[str]:
    """So that the steps which a rewind abandons stand to the side."""
    targets = (node.target or "").split("+")
    return sorted(node.parents, key=lambda parent: parent not in targets)
