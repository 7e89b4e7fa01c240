"""Puts a channel's value together from its stored parts. See `integrations/langgraph/encoding/values.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import msgpack

from ....proto.errors import LimitExceeded, NetworkError
from .objects import CLASS, MAX_DEPTH, NONSENSE, unpack

ERASED, UNREADABLE, NOT_HERE = "[erased]", "[unreadable]", "[large value, not loaded]"
OVERWRITE = "langgraph.types.Overwrite"
MAX_PARTS = 4_000_000
"""Of one value. Shared parts let a few stored bytes describe a huge one."""
MAX_VALUE_BYTES = 2 << 30
SALTED, UNSALTED = b"$", b"#"
"""How an address starts. Format 1 hashed a value as it was, so its addresses can confirm a guess."""
ADDRESS_BYTES = 17
_MESSAGE, _CHAT = 1, 2  # outlines
_OUTLINE_ROLES = ("user", "assistant", "system", "tool", "assistant")


def is_stored(ref: bytes) -> bool:
    return ref[:1] in (SALTED, UNSALTED)


class Parts:
    """`find` gives the part at an address, or None once it is erased. Values that were read share their items."""

    def __init__(self, find: Callable[[bytes], Any]) -> None:
        self._find = find
        self._parts: dict[bytes, tuple[str, Any, int]] = {}
        self._items: dict[bytes, Any] = {}
        self._parts_left = self._bytes_left = 0

    def read(self, ref: bytes) -> Any:
        self._parts_left, self._bytes_left = MAX_PARTS, MAX_VALUE_BYTES
        return self._read(ref, 0)

    def _part(self, ref: bytes, depth: int) -> tuple[str, Any]:
        if ref not in self._parts:
            self._parts[ref] = self._load(ref)
        kind, content, size = self._parts[ref]
        self._parts_left, self._bytes_left = self._parts_left - 1, self._bytes_left - size
        if self._parts_left < 0 or self._bytes_left < 0 or depth > MAX_DEPTH:
            raise LimitExceeded(
                f"a thread's value is shown up to {MAX_PARTS:,} parts, {MAX_VALUE_BYTES:,} bytes and {MAX_DEPTH} levels"
            )
        return kind, content

    def _load(self, ref: bytes) -> tuple[str, Any, int]:
        try:
            packed = self._find(ref[:ADDRESS_BYTES]) if is_stored(ref) else ref
        except NetworkError:
            return "absent", None, 0
        if packed is None:
            return "erased", ref[ADDRESS_BYTES:], 0
        if type(packed) is not bytes:  # a reader's stand-in for a large value
            return "absent", None, 0
        kind, content, *_ = msgpack.unpackb(packed, unicode_errors="surrogatepass")
        return kind, content, len(packed)

    def _read(self, ref: bytes, depth: int) -> Any:
        """Any member may have written anything, and one part that makes no sense must not hide the others."""
        try:
            kind, content = self._part(ref, depth)
            if kind not in ("item", "value"):
                return self._compose(kind, content, depth + 1)
            if ref not in self._items:
                self._items[ref] = unpack(content)[0] if kind == "item" else _typed(*content)
            return self._items[ref]
        except LimitExceeded:
            raise
        except NONSENSE:
            return UNREADABLE

    def _compose(self, kind: str, content: Any, depth: int) -> Any:
        match kind:
            case "key":
                return content
            case "absent":
                return NOT_HERE
            case "erased":
                return _stand_in(content)
            case "snapshot":
                return self._read(content, depth)
            case "overwrite":
                return {CLASS: OVERWRITE, "value": self._read(content, depth)}
            case "send":
                return {CLASS: "langgraph.types.Send", "node": content[0], "arg": self._read(content[1], depth)}
            case "passage":
                return _typed(*content[1])[0][content[0] :]
        members = [self._read(ref, depth) for ref in self._members(content, depth)]
        match kind:
            case "list" | "entry":
                return members
            case "text":
                return "".join(members)
            case "runs":
                return [number for run in members for number in (run if type(run) is list else [run])]
            case "dict":
                return dict((entry[0], entry[1]) if type(entry) is list else (entry, entry) for entry in members)
            case "union":
                return {key: item for each in members if type(each) is dict for key, item in each.items()}
        return UNREADABLE

    def _members(self, refs: list[bytes], depth: int) -> Iterator[bytes]:
        for ref in refs:
            kind, content = self._part(ref, depth)
            yield from self._members(content, depth + 1) if kind == "page" else [ref]


def _typed(form: str, data: bytes) -> Any:
    return unpack(data) if form == "msgpack" else None if form == "null" else data


def _stand_in(outline: bytes) -> Any:
    """An erased message keeps its role and its ids."""
    if not outline:
        return ERASED
    kind, *fields = unpack(outline)
    if kind not in (_MESSAGE, _CHAT):
        return ERASED
    role, message_id, answers, calls = fields
    listed = [{"name": ERASED, "args": {}, "id": call} for call in calls]
    ids = {"id": message_id, "tool_call_id": answers, "tool_calls": listed}
    said = {"role": _OUTLINE_ROLES[role] if kind == _MESSAGE else role, "content": ERASED}
    return said | {key: value for key, value in ids.items() if value}
