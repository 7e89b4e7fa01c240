"""Goes through a value, and puts something else in the place of each finding. It changes none that it is given."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from array import array as typed_array
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import msgpack

from ...proto.errors import InvalidValue, LimitExceeded
from ...proto.limits import MAX_DEPTH
from ...proto.tensors import check_streamed, is_streamed
from ...proto.value_types.buffers import buffer_fields, make_buffer
from ...proto.value_types.typed_value import TypedValue
from ...proto.values import Path, measure, numpy_of, show
from ...sync.document.deltas import DELETE, Add, Advance, Append, Atomic, Discard, Insert, Max, Min, Text
from . import paths as redaction_paths
from .detectors import DETECTORS, Detector, Find
from .paths import Rests, after_item, after_key

REDACTED = "[redacted]"

_NAME = re.compile(r"[a-z][a-z_]{0,31}")
_ESCAPE = re.compile(r"\\[\\nrt]|\x1b\[[0-9;]*+[mK]")
_JSON_START = re.compile(r'\s*+[\[{"]')
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]|[^\s,:\[\]{}"]++')
_MAX_LEVELS = 3 * MAX_DEPTH  # above any path with a value below it
_LEAST_NUMBER, _MOST_NUMBER = 10**6, 10**19
_MAX_QUOTED = 4
"""JSON in a string in JSON, and so on. Deeper than this it is searched as plain text."""


class Place(NamedTuple):
    rests: Rests = frozenset()
    label: str = ""
    """The nearest key above."""
    distinct: bool = False
    """Whether it is in a key or a set's element, where different data must stay different."""
    level: int = 0
    quoted: int = 0

    def below(self, key: Any) -> Place:
        label = key if isinstance(key, str) else ""
        return Place(after_key(self.rests, key), label, self.distinct, self.level + 1, self.quoted)

    def item(self, distinct: bool = False) -> Place:
        return Place(after_item(self.rests), self.label, self.distinct or distinct, self.level + 1, self.quoted)

    def key(self) -> Place:
        return Place(distinct=True, level=self.level + 1, quoted=self.quoted)


class Walker(ABC):
    """It takes the arguments of `Redaction`. What it does not know it passes on."""

    def __init__(
        self,
        paths: Iterable[str | Path] = (),
        *,
        detectors: Iterable[str] = tuple(DETECTORS),
        custom: Mapping[str, str | re.Pattern[str] | Find] | None = None,
    ) -> None:
        for name, given in ("paths", paths), ("detectors", detectors):
            if isinstance(given, str | bytes) or not isinstance(given, Iterable):
                raise InvalidValue(f"{name} takes a list, not a {type(given).__name__}")
        if not isinstance(custom, Mapping | None):
            raise InvalidValue(f"custom takes a dict of detectors by name, not a {type(custom).__name__}")
        self.root = Place(redaction_paths.parse(paths))
        self.detectors = {name: _built_in(name) for name in detectors}
        self.detectors |= {name: _custom(name, find) for name, find in (custom or {}).items()}
        self._placeholder = re.compile(rf"\[(?:{'|'.join(['redacted', *self.detectors])})(?::[a-z]{{12}})?\]")

    @abstractmethod
    def replacement(self, data: str, name: str, place: Place) -> str:
        """What takes the place of `data`, which the detector `name` found."""

    @abstractmethod
    def in_bytes(self, data: bytes, place: Place) -> bytes: ...

    def check_distinct(self, before: Container[Any], after: Iterable[Any]) -> None:  # noqa: B027
        """Called with the keys of each dict and the elements of each set."""

    def place(self, path: Path) -> Place:
        place = self.root
        for key in path if isinstance(path, tuple | list) else (path,):
            place = place if () in place.rests else place.below(key)
        return place

    def value(self, value: Any, path: Path = ()) -> Any:
        (check_streamed if is_streamed(value) else measure)(value, ())
        return self.walk(value, self.place(path))

    def repacked(self, data: bytes, before: Any, place: Place) -> bytes:
        after = self.walk(before, place)
        return data if after == before else bytes(msgpack.packb(after, unicode_errors="surrogatepass"))

    def find(self, text: str, label: str = "") -> list[tuple[int, int, str]]:
        """(start, stop, detector) for each finding in a text, in order. `label` is the key that it is under."""
        # Blanked, or the n of an escaped line break, or the m of a colour, would count as the start of the next word.
        plain = _ESCAPE.sub(lambda match: " " * len(match[0]), text) if "\\" in text or "\x1b" in text else text
        spans = []
        for name, (find, labelled) in self.detectors.items():
            if label and labelled and labelled(label, text):
                return [(0, len(text), name)]
            spans += [(start, -stop, name) for start, stop in find(plain if name in DETECTORS else text)]
        if not spans:
            return []
        done = {at for match in self._placeholder.finditer(text) for at in range(*match.span())}
        found: list[tuple[int, int, str]] = []
        for start, negative_stop, name in sorted(spans):
            stop = -negative_stop
            if not 0 <= start <= stop <= len(text):
                raise InvalidValue(f"the detector {name!r} returned {start, stop} for a text of {len(text)} characters")
            if found and start < found[-1][1]:
                found[-1] = found[-1][0], max(stop, found[-1][1]), found[-1][2]
            elif not done.issuperset(range(start, stop)):
                found.append((start, stop, name))
        return found

    def walk(self, value: Any, place: Place) -> Any:
        kind = type(value)
        if () in place.rests:
            return value if value is None or value is DELETE else REDACTED
        if kind is str:
            return self.in_string(value, place)
        if kind is int and place.label and _LEAST_NUMBER <= value < _MOST_NUMBER:
            return self._number(value, place)
        if place.level > _MAX_LEVELS:
            raise LimitExceeded(f"a value is nested more than {MAX_DEPTH} levels deep, or holds itself")
        if kind is dict:
            entries = {self.walk(key, place.key()): self.walk(item, place.below(key)) for key, item in value.items()}
            self.check_distinct(value, entries)
            return entries
        if kind in (list, tuple, set, frozenset):
            inner = place.item(kind in (set, frozenset))
            items = kind(self.walk(item, inner) for item in value)
            if kind in (set, frozenset):
                self.check_distinct(value, items)
            return items
        if kind in (Append, Add, Discard):
            inner = place.item(kind is not Append)
            return kind(*(self.walk(item, inner) for item in value.items))
        if kind is Insert:
            return Insert(value.index, *(self.walk(item, place.item(False)) for item in value.items))
        if kind is Text or kind is Atomic:
            return kind(self.walk(value.text if kind is Text else value.value, place._replace(level=place.level + 1)))
        if kind is Max or kind is Min or kind is Advance:
            fields = list(vars(value).values())
            if any(self.walk(field, place) != field for field in fields if type(field) in (str, int, list, tuple)):
                raise InvalidValue(f"a {kind.__name__} holds personal data, and redacting it would change its order")
            return value
        if kind is bytes:
            return self.in_bytes(value, place)
        if kind is TypedValue:  # its fields are like a dict's keys
            return TypedValue(value.name, self.walk(value.data, place._replace(level=place.level + 1)))
        if kind is bytearray:
            return bytearray(self.in_bytes(bytes(value), place))
        if kind in (memoryview, typed_array) and memoryview(value).format in ("b", "B"):
            code, _, before = buffer_fields(value)
            after = self.in_bytes(before, place)
            return value if after == before else make_buffer(kind is memoryview, code, [len(after)], after)
        if kind is msgpack.ExtType:
            try:
                document = unpack_document(value.data)
            except (ValueError, TypeError):
                return value
            return kind(value.code, self.repacked(value.data, document, place.item()))
        numpy = numpy_of(kind)
        if numpy and kind in (numpy.ndarray, numpy.memmap, numpy.str_, numpy.bytes_, numpy.void):
            return self._array(numpy, value, place)
        return value

    def _number(self, number: int, place: Place) -> int | str:
        """Only under a key that says what it is, since one long id in ten passes for a card."""
        for name, (_, labelled) in self.detectors.items():
            if labelled and name in ("phone", "card") and labelled(place.label, str(number)):
                return self.replacement(str(number), name, place)
        return number

    def _array(self, numpy: Any, value: Any, place: Place) -> Any:
        """Strings and the fields of records. A field is like a key, and is blanked where a path names it."""
        kind, dtype = numpy.ndarray if type(value) is numpy.memmap else type(value), value.dtype
        if dtype.names:
            array = numpy.asarray(value)
            fields = {}
            for name in dtype.names:
                inner = place.item().below(name)
                fields[name] = numpy.zeros_like(array[name]) if () in inner.rests else array[name]
                fields[name] = self._array(numpy, fields[name], inner)
            if all(new.tobytes() == array[name].tobytes() for name, new in fields.items()):
                return value
            changed = numpy.zeros(array.shape, [(n, new.dtype, new.shape[array.ndim :]) for n, new in fields.items()])
            for name, new in fields.items():
                changed[name] = new
            return changed if kind is numpy.ndarray else changed[()]
        if dtype.kind not in "SU":
            return value
        before = value.tolist()
        after = self.walk(before, place._replace(rests=frozenset()))
        return value if after == before else numpy.array(after) if kind is numpy.ndarray else kind(after)

    def in_string(self, text: str, place: Place) -> str:
        found = self.find(text, place.label)
        if (found or place.rests or "\\" in text or '":' in text) and place.quoted < _MAX_QUOTED and is_json(text):
            return self.in_json(text, place)
        return replaced(text, found, lambda data, name: self.replacement(data, name, place)) if found else text

    def in_json(self, text: str, place: Place) -> str:
        """Token by token, so that it stays JSON and all else in it stays as it was written."""
        changes: list[tuple[int, int, str]] = []
        stack: list[tuple[Place, bool]] = []  # each open container, and whether it is an object
        due: Place | None = place._replace(quoted=place.quoted + 1)  # of the next value; None where a key is next
        tokens = _JSON_TOKEN.finditer(text)
        for token in tokens:
            word, (start, stop) = token[0], token.span()
            if word in "]}":
                stack.pop()
            elif due is not None and () in due.rests:
                depth = int(word in "[{")
                while depth:
                    token = next(tokens)
                    depth += (token[0] in "[{") - (token[0] in "]}")
                if word != "null":
                    changes.append((start, token.end(), f'"{REDACTED}"'))
            elif due is not None and word in "[{":
                stack.append((due, word == "{"))
            else:
                before = json.loads(word) if word[0] == '"' else word
                after = self.in_string(before, due or stack[-1][0].key())
                if after != before:
                    changes.append((start, stop, json.dumps(after, ensure_ascii=word.isascii())))
                if due is None:
                    due = stack[-1][0].below(before)
                    continue
            due = stack[-1][0].item() if stack and not stack[-1][1] else None
        return replaced(text, changes, lambda _, new: new)


def replaced(text: str, spans: list[tuple[int, int, str]], by: Callable[[str, str], str]) -> str:
    parts: list[str] = []
    done = 0
    for start, stop, name in spans:
        parts += text[done:start], by(text[start:stop], name)
        done = stop
    return "".join(parts) + text[done:]


def unpack_document(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, strict_map_key=False, unicode_errors="surrogatepass")


def is_json(text: str) -> bool:
    if not _JSON_START.match(text):
        return False
    try:
        json.loads(text, parse_int=len)
    except (ValueError, RecursionError):
        return False
    return True


def _built_in(name: str) -> Detector:
    if type(name) is not str or name not in DETECTORS:
        raise InvalidValue(f"there is no detector {show(name)}: choose from {', '.join(DETECTORS)}, or pass custom=")
    return DETECTORS[name]


def _custom(name: str, find: str | re.Pattern[str] | Find) -> Detector:
    if type(name) is not str or not _NAME.fullmatch(name) or name in DETECTORS:
        raise InvalidValue(f"{show(name)} cannot name a new detector: use up to 32 small letters and underscores")
    if callable(find):
        return Detector(find)
    try:
        pattern = re.compile(find)
        pattern.match("")
    except (re.error, TypeError, OverflowError) as error:
        raise InvalidValue(f"the detector {name!r} is no function or regular expression for text: {error}") from None
    return Detector(lambda text: (match.span() for match in pattern.finditer(text)))
