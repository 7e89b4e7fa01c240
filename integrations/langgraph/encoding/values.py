"""Channel values as trees of content-addressed parts, so that a step stores only what is new.

LangGraph hands over the whole message list at every step. Here a list becomes one part for each item, and
its references are gathered into pages that end where the content says. Equal items and equal runs of items
therefore have equal references wherever they turn up: in a channel, a task's write or a subgraph's input.

Whatever could be personal is a part of its own, whole and uncompressed, so erasure finds it and takes nothing else.
Such a part carries a random salt, which goes when it is erased, so its address confirms no guess. Its equal is
therefore found among the parts that were built on or written, and not by its address.
"""

import hashlib
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgpack
from langgraph._internal._typing import MISSING
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.types import Overwrite, Send

from ....edge import LimitExceeded, MalformedMessage, Redaction
from ....memory import ERASED
from ....proto.thread_events import Ref
from .likeness import MESSAGES, Template, likenesses
from .redacting import Path, dump, hides, redact_key
from .stand_ins import is_chat_message, is_tool_call, outline, stand_in

MAX_PARTS = 1_000_000
MAX_VALUE_BYTES = 1 << 29
CACHE_BYTES = 16 << 20
_MAX_DEPTH = 64
_SPLIT_DEPTH = 4
_INLINE_BYTES = 48
_ADDRESS_BYTES = 17
_SALTED, _UNSALTED = b"$", b"#"  # the markers of formats 2 and 1
_SALT_BYTES = 16
_PAGE_REFS = 64
_RUN_NUMBERS = 256
_LONG_CHARS = 1024
_OVERLAP_CHARS = 256  # what a text gains repeats this much of its end, for `scan` to see across the join
_ONE_ITEM = b"\x91"  # makes any msgpack a list, which is what `erase` and `scan` look into
_LANGGRAPHS = JsonPlusSerializer()
_LEAVES = frozenset({"value", "item", "key", "passage", "erased"})
_NUMBERS = frozenset({int, float, bool, type(None)})


def _digest(part: bytes) -> bytes:
    return hashlib.sha256(part).digest()[:16]


def _inner_refs(kind: str, content: Any) -> Sequence[Ref]:
    if kind in _LEAVES:
        return ()
    return (content,) if kind in ("snapshot", "overwrite") else content[1:] if kind == "send" else content


def _says_nothing(value: Any) -> bool:
    kind = type(value)
    return value is None or (kind in (int, bool) and 0 <= value < 10) or (kind in (str, list, dict) and not value)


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

    def __init__(self, policy: Redaction | None) -> None:
        self._policy = policy
        self.erased = 0  # how often a read has met an erased part
        self._was_read = False  # a thread that is read only once is not worth preparing for the next read
        self.stored: Mapping[Ref, Any] = {}
        self.fresh: dict[Ref, bytes] = {}
        self._parts: dict[Ref, tuple[str, Any, int]] = {}
        self._present: set[Ref] = set()
        self._refs: dict[tuple[type, bytes | None, Path | None], Ref] = {}
        self._lists: dict[Any, tuple[list[type], list[bytes | None], list[Ref]]] = {}  # by first item
        self._texts: dict[str, tuple[str, list[Ref]]] = {}  # by their beginning
        self._items: dict[Ref, Template] = {}
        self._paged: dict[Ref, tuple[list[Ref], list[Ref]]] = {}  # by first reference: finished runs, and their pages
        self._flat: dict[Ref, list[Ref]] = {}  # a page's members
        self._cached_bytes = 0
        self._addresses: dict[bytes, Ref] = {}  # of salted parts, by the digest of their content
        self._salted: dict[Ref, bool] = {}

    def forget(self) -> None:
        """Drop the caches, and whatever was not committed."""
        for cache in (self.fresh, self._parts, self._present, self._refs, self._items, self._lists):
            cache.clear()
        self._texts, self._paged, self._flat = {}, {}, {}
        self._cached_bytes = 0

    def settle(self) -> None:
        """Call between operations. Parts left over from a failed one must not pass for stored."""
        if self.fresh or self._cached_bytes > CACHE_BYTES:
            self.forget()

    def build_on(self, refs: Iterable[Ref]) -> None:
        """Get to know these values' parts, so that a write shares them."""
        with suppress(TypeError, ValueError, IndexError, MalformedMessage):  # reading them will say so
            for ref in refs:
                self._learn(ref, 0)

    def may_repeat(self, ref: Ref) -> bool:
        """Whether a new event may refer to a value that was passed to `build_on`. It must spread no unsalted hash."""
        return self._salted.get(ref, False)

    def _learn(self, ref: Ref, depth: int) -> bool:
        if ref not in self._salted and depth <= _MAX_DEPTH:
            kind, content, _ = ("erased", None, 0) if ref[:1] == _UNSALTED else self._part(ref)
            if kind in _LEAVES and kind != "erased" and ref[:1] == _SALTED:
                self._addresses[_digest(msgpack.packb((kind, content)))] = ref[:_ADDRESS_BYTES]
            salted = [self._learn(each, depth + 1) for each in _inner_refs(kind, content)]
            self._salted[ref] = all(salted) and ref[:1] != _UNSALTED
        return self._salted.get(ref, False)

    def write(self, value: Any, serde: SerializerProtocol, path: Path) -> Ref:
        """`path` is where the replica's redaction takes the value to be."""
        return self._write(value, serde, _Budget(), 0, path)

    def write_item(self, value: Any, serde: SerializerProtocol, path: Path) -> Ref:
        """Store a value unsplit, as a list stores its items."""
        return self._write_items([value], serde, _Budget(), path)[0]

    def write_inline(self, value: Any, beside: Ref | None = None) -> Ref:
        """For LangGraph's own bookkeeping, which is never the same twice. A dict is read together with `beside`."""
        part: bytes = msgpack.packb(("value", _LANGGRAPHS.dumps_typed(value)))
        return part if beside is None else msgpack.packb(("union", (part, beside)))

    def write_list(self, refs: list[Ref]) -> Ref:
        return self._keep("list", self._paginate(refs))

    def read(self, ref: Ref, serde: SerializerProtocol) -> Any:
        """MISSING if the value was erased and nothing stands in for it."""
        try:
            return self._read(ref, serde, _Budget(reading=True), 0)
        except (TypeError, ValueError, IndexError) as error:
            raise MalformedMessage(f"a stored value has the wrong shape: {error}") from error
        finally:
            self._was_read |= len(self._parts) > _PAGE_REFS

    def list_refs(self, ref: Ref) -> list[Ref]:
        kind, content, _ = self._part(ref)
        return self._members(content, _Budget(reading=True), 0) if kind == "list" else []

    def _write(self, value: Any, serde: SerializerProtocol, budget: _Budget, depth: int, path: Path) -> Ref:
        kind = type(value)
        if depth < _SPLIT_DEPTH and not _says_nothing(value):
            if kind is list and not all(type(item) in _NUMBERS for item in value):
                return self.write_list(self._write_items(value, serde, budget, path))
            if kind is list and len(value) > _RUN_NUMBERS and not (self._policy and hides(self._policy, path)):
                runs = (value[start : start + _RUN_NUMBERS] for start in range(0, len(value), _RUN_NUMBERS))
                return self._keep("runs", self._paginate([self._write_item(run, serde, budget, path) for run in runs]))
            if (
                kind is dict
                and all(type(key) is str for key in value)
                and not (is_chat_message(value) or is_tool_call(value))
            ):
                return self._write_dict(value, serde, budget, depth, path)
            if kind is _DeltaSnapshot or kind is Overwrite:
                inner = self._write(value.value, serde, budget, depth + 1, path)
                return self._keep("snapshot" if kind is _DeltaSnapshot else "overwrite", inner)
        if kind is str and len(value) >= _LONG_CHARS:
            return self._write_text(value, serde, budget, path)
        return self._write_item(value, serde, budget, path)

    def _write_dict(
        self, value: dict[str, Any], serde: SerializerProtocol, budget: _Budget, depth: int, path: Path
    ) -> Ref:
        budget.spend(0, parts=2 * len(value))
        refs = []
        for key, item in () if self._policy and hides(self._policy, path) else value.items():
            named = self._keep("key", redact_key(self._policy, key), inline=False)
            refs.append(msgpack.packb(("entry", (named, self._write(item, serde, budget, depth + 1, (*path, key))))))
        return self._keep("dict", self._paginate(refs))

    def _write_text(self, text: str, serde: SerializerProtocol, budget: _Budget, path: Path) -> Ref:
        """A text that has grown at its end is its earlier parts and one more."""
        text = self._policy.value(text, path) if self._policy else text
        budget.spend(len(text))
        before, refs = self._texts.get(text[:_LONG_CHARS], ("", []))
        if not text.startswith(before):
            before, refs = "", []
        if text != before:
            start = max(len(before) - _OVERLAP_CHARS, 0)
            refs = [
                *refs,
                self._keep("passage", (len(before) - start, serde.dumps_typed([text[start:]])), inline=False),
            ]
            self._remember_text(text, refs)
        return self._keep("text", self._paginate(refs))

    def _remember_text(self, text: str, refs: list[Ref]) -> None:
        self._cached_bytes += len(text) - len(self._texts.get(text[:_LONG_CHARS], ("",))[0])
        self._texts[text[:_LONG_CHARS]] = text, refs

    def _write_items(self, items: list[Any], serde: SerializerProtocol, budget: _Budget, path: Path) -> list[Ref]:
        classes, packed = list(map(type, items)), likenesses(items)
        scope = path if self._policy else None  # redaction depends on where a value is
        # The usual list is the last one with a few items more.
        old_classes, old_packed, refs = self._lists.get((packed[0], scope), ([], [], []))
        kept = len(refs) if classes[: len(refs)] == old_classes and packed[: len(refs)] == old_packed else 0
        refs, packed[:kept] = refs[:kept], old_packed[:kept]
        budget.spend(sum(map(len, filter(None, packed[:kept]))), parts=len(items))
        for item, likeness in zip(items[kept:], packed[kept:], strict=True):
            if ref := self._refs.get((type(item), likeness, scope)):
                budget.spend(len(likeness or b""), parts=0)
            else:
                ref = self._write_item(item, serde, budget, path)
            if likeness:
                self._refs[type(item), likeness, scope] = ref
                self._cached_bytes += len(likeness) + 100
            refs.append(ref)
        if len(items) >= 8 and all(packed):
            self._lists[packed[0], scope] = classes, packed, refs
        return refs

    def _write_item(self, value: Any, serde: SerializerProtocol, budget: _Budget, path: Path) -> Ref:
        if type(value) is Send and value.timeout is None:  # its argument is often the whole state
            return self._keep("send", (value.node, self._write(value.arg, serde, budget, 1, ())), outline(value))
        form, data = dump(value, serde, self._policy, path)
        budget.spend(len(data), parts=0)
        if form == "msgpack" and not _says_nothing(value):
            return self._keep("item", _ONE_ITEM + data, outline(value), inline=False)
        return self._keep("value", (form, data), outline(value), inline=_says_nothing(value))

    def _paginate(self, refs: list[Ref]) -> list[Ref]:
        """Fold finished runs into pages, level upon level. The unfinished run of each level stays loose."""
        loose: list[Ref] = []
        while refs:
            done, pages = self._paged.get(refs[0], ([], []))
            start, pages = (len(done), list(pages)) if refs[: len(done)] == done else (0, [])
            for end, ref in enumerate(refs[start:], start + 1):
                if end - start == _PAGE_REFS or (end - start >= 4 and zlib.crc32(ref) & 3 == 0):
                    pages.append(self._keep("page", refs[start:end]))
                    start = end
            if pages:
                self._cached_bytes += 8 * (start - len(done))
                self._paged[refs[0]] = refs[:start], pages
            loose[:0] = refs[start:]
            refs = pages
        return loose

    def _keep(self, kind: str, content: Any, shape: bytes = b"", *, inline: bool = True) -> Ref:
        part: bytes = msgpack.packb((kind, content))
        if inline and len(part) <= _INLINE_BYTES:
            return part
        if kind in _LEAVES:
            digest = _digest(part)
            if (ref := self._addresses.get(digest)) and (ref in self._present or ref in self.stored):
                return ref + shape
            part = msgpack.packb((kind, content, os.urandom(_SALT_BYTES)))
            ref = self._addresses[digest] = _SALTED + _digest(part)
            self._salted[ref + shape] = True
        else:
            ref = _SALTED + _digest(part)
        if ref not in self._present:
            if ref not in self.stored:
                self.fresh[ref] = part
            self._present.add(ref)
            self._cached_bytes += 100
        return ref + shape

    def _part(self, ref: Ref) -> tuple[str, Any, int]:
        if (known := self._parts.get(ref)) is not None:
            return known
        part: Any = ref
        if ref[:1] in (_SALTED, _UNSALTED):
            address = ref[:_ADDRESS_BYTES]
            if (part := self.fresh.get(address) or self.stored.get(address)) is None:
                self.erased += 1
                return "erased", ref[_ADDRESS_BYTES:], 0
            if not isinstance(part, bytes) or _digest(part) != address[1:]:
                raise MalformedMessage("a checkpoint refers to a value that its flow does not hold")
        kind, content, *_ = msgpack.unpackb(part, use_list=False)
        if self._cached_bytes <= CACHE_BYTES:
            self._parts[ref] = kind, content, len(part)
            self._cached_bytes += len(part) + 200
        return kind, content, len(part)

    def _members(self, refs: Sequence[Ref], budget: _Budget, depth: int) -> list[Ref]:
        members = []
        for ref in refs:
            if flat := self._flat.get(ref):
                budget.spend(0, depth, parts=len(flat))
                members += flat
            elif ref not in self._items and (part := self._part(ref))[0] == "page":
                budget.spend(0, depth, parts=len(part[1]))
                members += (flat := self._members(part[1], budget, depth + 1))
                if self._cached_bytes <= CACHE_BYTES:
                    self._flat[ref] = flat
                    self._cached_bytes += 8 * len(flat)
            else:
                members.append(ref)
        return members

    def _read(self, ref: Ref, serde: SerializerProtocol, budget: _Budget, depth: int) -> Any:
        kind, content, size = self._part(ref)
        budget.spend(size, depth, parts=0)
        if kind == "value":
            return serde.loads_typed(content)
        if kind == "item":
            return serde.loads_typed(("msgpack", content[1:]))
        if kind == "key":
            return content
        if kind == "entry":
            key, item = (self._read(half, serde, budget, depth + 1) for half in content)
            return MISSING if key is MISSING or item is MISSING else (key, item)
        if kind == "erased":
            return stand_in(content)
        if kind in ("snapshot", "overwrite"):
            value = self._read(content, serde, budget, depth + 1)
            return value if value is MISSING else _DeltaSnapshot(value) if kind == "snapshot" else Overwrite(value)
        if kind == "send":
            value = self._read(content[1], serde, budget, depth + 1)
            return None if value is MISSING else Send(content[0], value)
        if kind not in ("list", "dict", "runs", "text", "union"):
            raise ValueError(f"unknown kind {kind!r}")
        erased, members = self.erased, self._members(content, budget, depth)
        if kind == "text":
            return self._read_text(members, serde, budget)
        items = self._read_items(members, serde, budget, depth + 1)
        if self.erased != erased:
            items = [item for item in items if item is not MISSING]
        if kind == "dict":
            return dict(items)
        if kind == "union":
            return {key: item for each in items for key, item in dict(each).items()}
        return items if kind == "list" else [number for run in items for number in run]

    def _read_text(self, refs: list[Ref], serde: SerializerProtocol, budget: _Budget) -> str:
        passages: list[str] = []
        erased = self.erased
        for kind, content, size in map(self._part, refs):
            budget.spend(size)
            if kind != "erased":
                passages.append(serde.loads_typed(content[1])[0][content[0] :])
            elif passages[-1:] != [ERASED]:
                passages.append(ERASED)
        text = "".join(passages)
        if self.erased == erased and self._cached_bytes <= CACHE_BYTES and all(ref[:1] == _SALTED for ref in refs):
            self._remember_text(text, refs)
        return text

    def _read_items(self, refs: list[Ref], serde: SerializerProtocol, budget: _Budget, depth: int) -> list[Any]:
        known = list(map(self._items.get, refs))
        budget.spend(sum([item.size for item in known if item]), parts=len(refs))
        return [
            item.copy() if item else self._read_item(ref, serde, budget, depth)
            for ref, item in zip(refs, known, strict=True)
        ]

    def _read_item(self, ref: Ref, serde: SerializerProtocol, budget: _Budget, depth: int) -> Any:
        erased, value = self.erased, self._read(ref, serde, budget, depth)
        cls = type(value)
        revivable = self._was_read and (cls in MESSAGES or cls is dict or cls is str) and self.erased == erased
        if revivable and self._cached_bytes <= CACHE_BYTES and (likeness := likenesses([value])[0]):
            self._items[ref] = Template(value, likeness)
            if ref[:1] == _SALTED and self._part(ref)[0] in _LEAVES:
                self._refs[cls, likeness, None] = ref
            self._cached_bytes += 2 * len(likeness) + 500
        return value
