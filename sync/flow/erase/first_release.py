"""The unsalted hashes that release 0.1 stored for tool calls. Signed nodes cannot be rewritten, so these stay known.

    (memory, "_calls", hash of name and arguments)  entries [call's step, outcome's step]
    (memory, "_keyed", hash of name and key)        the same, and the hash of the arguments
    a node's metadata, under "once"                 [hash of an idempotency key, hash of the call]

A hash was written in the same node as the data that it is of. It may stay only while that node still shows the data.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ....proto.records import Kind
from ...history.values import Values
from .stored import Record, content, records
from .strings import leaves

_TABLES = ("_calls", "_keyed")
_REDACTED = re.compile(r"\[(?!erased\])[a-z][a-z_]{0,31}(?::[a-z]{12})?\]")


def holds_hash(record: Record) -> bool:
    if record.operation and record.operation.kind is Kind.META:
        return b"\xa4once\x92" in (record.stored or b"")
    return len(record.path) == 3 and record.path[1] in _TABLES


def telling_hashes(
    source: Values, hashes: Sequence[Record], chosen: set[tuple[int, int]], text: str | None
) -> Iterator[Record]:
    """Every copy of each hash whose data is being erased, was erased before, or was redacted."""
    copies: defaultdict[Hashable, list[Record]] = defaultdict(list)
    sources: defaultdict[int, set[Hashable]] = defaultdict(set)
    for record in hashes:
        value = content(source, record)
        if record.path:
            copies[record.path].append(record)
            if type(value) is list and value[1:2] == [None]:  # the call's start, whose node has the arguments
                sources[record.position].add(record.path)
        elif stamp := _stamp(value):
            copies[stamp].append(record)
            sources[record.position].add(stamp)
    if not copies:
        return
    spoilt = {position for position, _ in chosen}
    flow = source.flow
    spoilt.update(position for position in sources if flow.readable(flow.node(position))[0].erased())
    telling: set[Hashable] = set()
    for record in records(flow):
        if record.position in sources and record.position not in spoilt:
            value = content(source, record)
            if any(type(leaf) is str and _REDACTED.search(leaf) for leaf in leaves([record.path, value])):
                spoilt.add(record.position)
            elif text is not None and (name := _tool_name(value)):  # a key was stored nowhere but in its hash
                telling.add((record.path[0], "_keyed", _sha256(f"list({name!a},{text!a})").hex()[:24]))
    for position in spoilt & sources.keys():
        telling |= sources[position]
    key = None if text is None else int.from_bytes(_sha256(json.dumps(text))[:8], "big")
    for hashed, found in copies.items():
        if hashed in telling or (not found[0].path and isinstance(hashed, tuple) and hashed[0] == key):
            yield from found


def _sha256(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _stamp(meta: Any) -> tuple[int, int] | None:
    match meta:
        case {"once": [int(key), int(call)]}:
            return key, call
    return None


def _tool_name(entry: Any) -> str | None:
    match entry:
        case {"_": {"call": {"name": str(name)}}}:
            return name
    return None
