"""Channel values as trees of content-addressed parts, so that a step stores only what is new.

LangGraph hands over the whole message list at every step. Here a list becomes one part for each item, and
its references are gathered into pages that end where the content says. Equal items and equal runs of items
therefore have equal references wherever they turn up: in a channel, a task's write or a subgraph's input.
"""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgpack
import ormsgpack
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _DeltaSnapshot

from ...proto.errors import LimitExceeded, MalformedMessage

Ref = bytes  # b"#" and the digest of a stored part, or a short part itself

MAX_PARTS = 1_000_000
MAX_VALUE_BYTES = 1 << 29
CACHE_BYTES = 16 << 20
_MAX_DEPTH = 64
_SPLIT_DEPTH = 4
_INLINE_BYTES = 48
_WHOLE_BYTES = 4096
_PAGE_REFS = 64
_MESSAGES = frozenset({AIMessage, HumanMessage, SystemMessage, ToolMessage})
_SCALARS = frozenset({int, float, bool, type(None)})
_PLAIN_ONLY = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_assign = object.__setattr__


def _address(part: bytes) -> Ref:
    return b"#" + hashlib.sha256(part).digest()[:16]


def _all_small(items: Any) -> bool:
    return all(type(item) in _SCALARS or (type(item) is str and len(item) < _INLINE_BYTES) for item in items)


def _likenesses(items: Sequence[Any]) -> list[bytes | None]:
    """Each item's content, packed, where it is plain data or a chat message made of plain data.

    With the item's class, that is as exact as serializing and hashing it, and far cheaper. Identity would
    not do: nodes change items in place.
    """
    contents = [item.__dict__ if type(item) in _MESSAGES and not item.__pydantic_extra__ else item for item in items]
    try:
        return [ormsgpack.packb(content, option=_PLAIN_ONLY) for content in contents]
    except TypeError:
        return [None] if len(items) == 1 else [_likenesses([item])[0] for item in items]


def _revive(cls: Any, packed: bytes, assigned: frozenset[str] | None) -> Any:
    """A new copy of an item that was validated once. Every turn reads the whole conversation again."""
    content = ormsgpack.unpackb(packed)
    if assigned is None:
        return content
    message = cls.__new__(cls)
    _assign(message, "__dict__", content)
    _assign(message, "__pydantic_fields_set__", set(assigned))
    _assign(message, "__pydantic_extra__", {})
    _assign(message, "__pydantic_private__", None)
    return message


class _Budget:
    """Shared parts let a few stored bytes describe a huge value, so reading counts what it expands."""

    def __init__(self, *, reading: bool = False) -> None:
        # Reading counts the pages and headers too, and must never refuse what writing took.
        slack = 4 if reading else 1
        self.parts, self.size = slack * MAX_PARTS, slack * MAX_VALUE_BYTES

    def spend(self, size: int, depth: int = 0, parts: int = 1) -> None:
        self.parts -= parts
        self.size -= size
        if self.parts < 0 or self.size < 0 or depth > _MAX_DEPTH:
            raise LimitExceeded(
                f"a channel's value is limited to {MAX_PARTS:,} parts, {MAX_VALUE_BYTES:,} bytes "
                f"and {_MAX_DEPTH} levels"
            )


class Values:
    """The parts of one conversation. `fresh` holds those that the next commit must store."""

    def __init__(self) -> None:
        self.stored: Mapping[Ref, Any] = {}
        self.fresh: dict[Ref, bytes] = {}
        self._parts: dict[Ref, tuple[str, Any, int]] = {}
        self._present: set[Ref] = set()
        self._refs: dict[tuple[type, bytes | None], Ref] = {}
        self._lists: dict[bytes | None, tuple[list[type], list[bytes | None], list[Ref]]] = {}  # by first item
        self._items: dict[Ref, tuple[type, bytes, frozenset[str] | None]] = {}
        self._pages: dict[tuple[Ref, ...], Ref] = {}
        self._cached_bytes = 0

    def forget(self) -> None:
        """Drop the caches, and whatever was not committed."""
        for cache in (self.fresh, self._parts, self._present, self._refs, self._items, self._pages, self._lists):
            cache.clear()
        self._cached_bytes = 0

    def settle(self) -> None:
        """Call between operations. Parts left over from a failed one must not pass for stored."""
        if self.fresh or self._cached_bytes > CACHE_BYTES:
            self.forget()

    def write(self, value: Any, serde: SerializerProtocol) -> Ref:
        return self._write(value, serde, _Budget(), 0)

    def write_item(self, value: Any, serde: SerializerProtocol) -> Ref:
        """Store a value unsplit, as a list stores its items."""
        return self._write_items([value], serde, _Budget())[0]

    def write_inline(self, value: Any, serde: SerializerProtocol) -> Ref:
        """For what is never the same twice, where a part of its own would only add a record."""
        part: bytes = msgpack.packb(("value", serde.dumps_typed(value)))
        return part if len(part) <= _WHOLE_BYTES else self.write(value, serde)

    def write_list(self, refs: Sequence[Ref]) -> Ref:
        return self._keep("list", self._paginate(refs))

    def read(self, ref: Ref, serde: SerializerProtocol) -> Any:
        try:
            return self._read(ref, serde, _Budget(reading=True), 0)
        except (TypeError, ValueError) as error:
            raise MalformedMessage(f"a stored value has the wrong shape: {error}") from error

    def list_refs(self, ref: Ref) -> list[Ref]:
        return self._members(self._part(ref)[1], _Budget(reading=True), 0)

    def _write(self, value: Any, serde: SerializerProtocol, budget: _Budget, depth: int) -> Ref:
        if depth < _SPLIT_DEPTH:
            if type(value) is list and not _all_small(value):
                return self.write_list(self._write_items(value, serde, budget))
            if type(value) is dict and all(type(key) is str for key in value) and not _all_small(value.values()):
                budget.spend(0, parts=2 * len(value))
                refs = [self._write(half, serde, budget, depth + 1) for pair in value.items() for half in pair]
                return self._keep("dict", self._paginate(refs))
            if isinstance(value, _DeltaSnapshot):
                return self._keep("snapshot", self._write(value.value, serde, budget, depth + 1))
        return self._write_item(value, serde, budget)

    def _write_items(self, items: list[Any], serde: SerializerProtocol, budget: _Budget) -> list[Ref]:
        classes, packed = [type(item) for item in items], _likenesses(items)
        # The usual list is the last one with a few items more.
        old_classes, old_packed, refs = self._lists.get(packed[0], ([], [], []))
        kept = len(refs) if classes[: len(refs)] == old_classes and packed[: len(refs)] == old_packed else 0
        refs, packed[:kept] = refs[:kept], old_packed[:kept]
        budget.spend(sum(map(len, filter(None, packed[:kept]))), parts=len(items))
        for item, likeness in zip(items[kept:], packed[kept:], strict=True):
            if ref := self._refs.get((type(item), likeness)):
                budget.spend(len(likeness or b""), parts=0)
            else:
                ref = self._write_item(item, serde, budget)
            if likeness:
                self._refs[type(item), likeness] = ref
                self._cached_bytes += len(likeness) + 100
            refs.append(ref)
        if len(items) >= 8 and all(packed):
            self._lists[packed[0]] = classes, packed, refs
        return refs

    def _write_item(self, value: Any, serde: SerializerProtocol, budget: _Budget) -> Ref:
        form, data = serde.dumps_typed(value)
        budget.spend(len(data), parts=0)
        if len(data) <= _WHOLE_BYTES or type(value) in _MESSAGES:
            return self._keep("value", (form, data))
        # Fixed pieces are shared by a value that grows at its end. The first is short, as it holds the length.
        step = 2048 if len(data) <= 1 << 17 else 1 << 15
        pieces = [data[:16], *(data[start : start + step] for start in range(16, len(data), step))]
        return self._keep("pieces", (form, self._paginate([self._keep("piece", piece) for piece in pieces])))

    def _paginate(self, refs: Sequence[Ref]) -> list[Ref]:
        """Fold finished runs into pages, level upon level. The unfinished run of each level stays loose."""
        loose: list[Ref] = []
        while refs:
            pages, start = [], 0
            for end, ref in enumerate(refs, 1):
                if end - start == _PAGE_REFS or (end - start >= 4 and zlib.crc32(ref) & 3 == 0):
                    run = tuple(refs[start:end])
                    if run not in self._pages:
                        self._pages[run] = self._keep("page", run)
                    pages.append(self._pages[run])
                    start = end
            loose[:0] = refs[start:]
            refs = pages
        return loose

    def _keep(self, kind: str, content: Any) -> Ref:
        part: bytes = msgpack.packb((kind, content))
        if len(part) <= _INLINE_BYTES:
            return part
        ref = _address(part)
        if ref not in self._present:
            if ref not in self.stored:
                self.fresh[ref] = part
            self._present.add(ref)
            self._cached_bytes += 100
        return ref

    def _part(self, ref: Ref) -> tuple[str, Any, int]:
        if (known := self._parts.get(ref)) is not None:
            return known
        part: Any = ref
        if ref[:1] == b"#":
            part = self.fresh.get(ref) or self.stored.get(ref)
            if not isinstance(part, bytes) or _address(part) != ref:
                raise MalformedMessage("a checkpoint refers to a value that its flow does not hold")
        kind, content = msgpack.unpackb(part, use_list=False)
        if self._cached_bytes <= CACHE_BYTES:
            self._parts[ref] = kind, content, len(part)
            self._cached_bytes += len(part) + 200
        return kind, content, len(part)

    def _members(self, refs: Sequence[Ref], budget: _Budget, depth: int) -> list[Ref]:
        members = []
        for ref in refs:
            if ref not in self._items and (part := self._part(ref))[0] == "page":
                budget.spend(0, depth, parts=len(part[1]))
                members += self._members(part[1], budget, depth + 1)
            else:
                members.append(ref)
        return members

    def _read(self, ref: Ref, serde: SerializerProtocol, budget: _Budget, depth: int) -> Any:
        kind, content, size = self._part(ref)
        budget.spend(size, depth, parts=0)
        if kind == "value":
            return serde.loads_typed(content)
        if kind == "snapshot":
            return _DeltaSnapshot(self._read(content, serde, budget, depth + 1))
        if kind == "pieces":
            pieces = []
            for member in self._members(content[1], budget, depth):
                _, piece, size = self._part(member)
                budget.spend(size)
                pieces.append(piece)
            return serde.loads_typed((content[0], b"".join(pieces)))
        if kind not in ("list", "dict"):
            raise ValueError(f"unknown kind {kind!r}")
        items = self._read_items(self._members(content, budget, depth), serde, budget, depth + 1)
        return items if kind == "list" else dict(zip(items[::2], items[1::2], strict=True))

    def _read_items(self, refs: list[Ref], serde: SerializerProtocol, budget: _Budget, depth: int) -> list[Any]:
        known = [self._items.get(ref) for ref in refs]
        budget.spend(sum(len(item[1]) for item in known if item), parts=len(refs))
        return [
            _revive(*item) if item else self._read_item(ref, serde, budget, depth)
            for ref, item in zip(refs, known, strict=True)
        ]

    def _read_item(self, ref: Ref, serde: SerializerProtocol, budget: _Budget, depth: int) -> Any:
        value = self._read(ref, serde, budget, depth)
        cls = type(value)
        revivable = cls in _MESSAGES or cls is dict or cls is str
        if revivable and self._cached_bytes <= CACHE_BYTES and (likeness := _likenesses([value])[0]):
            self._items[ref] = cls, likeness, frozenset(value.model_fields_set) if cls in _MESSAGES else None
            self._refs[cls, likeness] = ref
            self._cached_bytes += len(likeness) + 500
        return value
