"""Bounded descriptions of values of any size. What is left out can be asked for by its path."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterable, Mapping
from datetime import date, datetime
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy

from ..proto.errors import LimitExceeded, NetworkError, UsageError
from ..proto.records import is_reference, read_reference
from ..proto.tensors import layout
from ..proto.value_types.sizes import BUFFERS
from ..proto.value_types.typed_value import TypedValue
from ..proto.value_types.zones import zone_name
from ..proto.values import Path
from ..sync.document.json_form import is_bare
from ..sync.document.reading import Marker
from ..sync.flow.state import DictView, ListView, cell_of
from ..sync.history.open_flow import OpenFlow
from . import tensors
from .models import Entry, Value
from .text import clip, path_text, visible

PAGE_ENTRIES = 100
MAX_EXACT_ELEMENTS = 4_000_000
_INNER_ENTRIES, _INNER_DEPTH, _ENTRIES_AT_ONCE, _TENSORS_AT_ONCE = 12, 2, 300, 12
_PAGE_CHARS, _INNER_CHARS = 20_000, 400
_LOADED_UNASKED_BYTES = 16 << 20
_LISTS = (list, tuple, set, frozenset, ListView)
_BRACKETS: dict[type, tuple[str, str]] = {list: ("[", "]"), tuple: ("(", ")"), set: ("{", "}"), frozenset: ("{", "}")}


class UnknownPath(UsageError):
    """Nothing is stored at this path."""


def _ordered(items: Any) -> Any:
    return sorted(items, key=lambda item: brief(item, 200)) if type(items) in (set, frozenset) else items


def _child(value: Any, key: Any) -> Any:
    return value.view(key) if isinstance(value, DictView) else value[key]


def _fields(value: Any) -> Any:
    return value.data if type(value) is TypedValue and type(value.data) is dict else value


def descend(value: Any, path: Path) -> Any:
    """What is at `path`. In a list, tuple or set, a key is an index."""
    for key in path:
        value = _fields(value)
        if isinstance(value, Mapping) and key in value:
            value = _child(value, key)
        elif isinstance(value, _LISTS) and type(key) is int and -len(value) <= key < len(value):
            value = _ordered(value)[key]
        else:
            raise UnknownPath(f"there is nothing at {path_text(path)}")
    return value


def exact(value: Any) -> Any:
    """A value loaded whole, for JSON, in which an element of a tensor takes some fifty bytes of memory."""
    left = MAX_EXACT_ELEMENTS

    def load(part: Any) -> Any:
        nonlocal left
        if isinstance(part, Mapping):
            return {key: load(item) for key, item in part.items()}
        if type(part) in (list, tuple, ListView):
            return (tuple if type(part) is tuple else list)(map(load, part[:]))
        if type(part) is numpy.ndarray and (left := left - part.size) < 0:
            raise LimitExceeded(
                f"its tensors have over {MAX_EXACT_ELEMENTS:,} elements: ask for a part by its path, or for a snapshot"
            )
        return part

    return load(value)


def as_number(value: Any) -> float | None:
    if isinstance(value, numpy.ndarray | numpy.generic):
        if value.shape or value.dtype.kind not in "iuf":
            return None
    elif type(value) not in (int, float, Decimal):
        return None
    try:
        number = float(value)
    except (OverflowError, ValueError):
        return None
    return number if math.isfinite(number) else None


def brief(value: Any, chars: int = 80) -> str:
    """One line of about this length. It reads nothing that is not loaded yet."""
    kind = type(value)
    if kind is str:
        return json.dumps(value[:chars], ensure_ascii=False)[:-1] + ('…"' if len(value) > chars else '"')
    if value is None or kind is bool:
        return json.dumps(value)
    if kind is int:
        return str(value) if value.bit_length() < 2000 else f"{hex(value)[:chars]}… ({value.bit_length():,} bits)"
    if kind is bytes:
        return repr(value[:chars]) + ("…" if len(value) > chars else "")
    if kind in (dict, list, tuple, set) and not value:
        return repr(value)
    if isinstance(value, DictView):
        return _joined("{", map(key_text, value), "}", chars)
    if isinstance(value, ListView):
        return "[…]" if len(value) else "[]"
    if kind is dict:
        return _joined("{", (f"{key_text(key)}: {brief(item, chars // 2)}" for key, item in value.items()), "}", chars)
    if kind in _LISTS:
        opening, closing = _BRACKETS[kind]
        return _joined(opening, (brief(item, chars // 2) for item in _ordered(value)), closing, chars)
    if kind is TypedValue:
        return f"{value.name[:chars]}({brief(value.data, chars)})"
    if kind in BUFFERS:
        return brief(bytes(value), chars)
    if kind is datetime and (zone := zone_name(value)):
        return f"{value.isoformat()}[{zone[0][:chars]}]"
    if kind is numpy.ndarray:
        return tensors.title(value.shape, value.dtype) if value.shape else str(value)[:chars]
    if kind is Marker:
        return "deleted" if value is Marker.DELETE else "unreadable"
    return value.isoformat() if isinstance(value, date) else str(value)[: max(chars, 40)]


def _joined(opening: str, parts: Iterable[str], closing: str, chars: int) -> str:
    shown: list[str] = []
    for part in parts if chars >= 8 else ["…"]:
        if sum(map(len, shown)) + 2 * len(shown) + len(part) > chars + 8:
            shown.append("…")
            break
        shown.append(part)
    return opening + ", ".join(shown) + closing


def key_text(key: Any) -> str:
    return key if is_bare(key) and not key.isdigit() else brief(key, 200)


class Previewer:
    """Describes the values of one reply, which share its limits on entries and thumbnails."""

    def __init__(self, conflicts: Collection[Path] = ()) -> None:
        self._conflicts = conflicts
        self._entries, self._tensors = _ENTRIES_AT_ONCE, _TENSORS_AT_ONCE

    def page(self, value: Any, path: Path = (), start: int = 0, limit: int = PAGE_ENTRIES) -> Value:
        return self._describe(value, path, start, limit, _PAGE_CHARS, _INNER_DEPTH)

    def short_preview(self, value: Any, path: Path = (), start: int = 0) -> Value:
        return self._describe(value, path, start, _INNER_ENTRIES, _INNER_CHARS, 1)

    def _describe(self, value: Any, path: Path, start: int, limit: int, chars: int, depth: int) -> Value:
        shown = Value(path=path_text(path), type=_type_name(value), text="", conflict=path in self._conflicts)
        stop = start
        if type(value) in (str, bytes):
            stop = start + chars
            shown.text = visible(value[start:stop]) if type(value) is str else repr(value[start:stop])[2:-1]
        else:
            shown.text, shown.number = visible(brief(value)), as_number(value) is not None
        if isinstance(value := _fields(value), (Mapping, *_LISTS)):
            shown.entries = []
            if depth >= 0 and self._entries > 0:
                stop = min(start + limit, len(value))
                self._entries -= max(stop - start, 0)
                parent = _ordered(value)
                shown.entries = [self._entry(parent, path, key, depth) for key in _keys(value, start, stop)]
        elif type(value) is numpy.ndarray and value.shape and self._tensors > 0:
            self._tensors -= 1
            shown.tensor = tensors.describe(value)
        if shown.entries is not None or type(value) in (str, bytes):
            shown.size, shown.start = len(value), start
            shown.next = stop if stop < len(value) else None
        return shown

    def _entry(self, parent: Any, path: Path, key: Any, depth: int) -> Entry:
        name = visible(key_text(key)) if isinstance(parent, Mapping) else str(key)
        try:
            if isinstance(parent, DictView):
                write = cell_of(parent, key).options()[0].write
                if write and (huge := unopened(parent.internal.flow, write.value, (*path, key))):
                    return Entry(key=name, value=huge.model_copy(update={"conflict": (*path, key) in self._conflicts}))
            value = _child(parent, key)
            # A list in a state is loaded only when it is asked for, unless it is short.
            depth = 0 if isinstance(value, ListView) and len(value) > _INNER_ENTRIES else depth
            return Entry(
                key=name, value=self._describe(value, (*path, key), 0, _INNER_ENTRIES, _INNER_CHARS, depth - 1)
            )
        except NetworkError as error:
            return Entry(key=name, value=unavailable((*path, key), error))


def unopened(flow: OpenFlow, stored: bytes | None, path: Path) -> Value | None:
    """The shape and type of a tensor that is too large to load until somebody asks for it."""
    if stored and is_reference(stored) and (reference := read_reference(stored)).size > _LOADED_UNASKED_BYTES:
        found = layout(bytes(flow.chunks.content(reference.chunks[0])), reference.size)
        return Value(path=path_text(path), type="tensor", text=tensors.title(*found)) if found else None
    return None


def unavailable(path: Path, error: NetworkError) -> Value:
    """For a large value that was evicted, or has not arrived yet."""
    return Value(path=path_text(path), type="unavailable", text=clip(str(error), 200))


def _keys(value: Any, start: int, stop: int) -> Iterable[Any]:
    return islice(value, min(start, stop), stop) if isinstance(value, Mapping) else range(start, stop)


def _type_name(value: Any) -> str:
    if isinstance(value, DictView | ListView):
        return "dict" if isinstance(value, DictView) else "list"
    if type(value) is TypedValue:
        return "instance"
    if type(value) is Marker:
        return brief(value)
    if type(value) is numpy.ndarray:
        return "tensor" if value.shape else clip(str(value.dtype), 40)
    return "null" if value is None else type(value).__name__
