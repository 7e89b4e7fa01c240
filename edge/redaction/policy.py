"""A policy that takes personal data out of an update before anything is stored.

It returns new values and changes none that it is given. What it does not know it passes on, for the write to refuse.
"""

from __future__ import annotations

import hmac
import json
import os
import re
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import msgpack

from ...proto.errors import InvalidValue, LimitExceeded
from ...proto.limits import MAX_DEPTH
from ...proto.tensors import check_streamed, is_streamed
from ...proto.values import Path, measure, numpy_of, show
from ...sync.document.deltas import DELETE, Add, Append, Atomic, Discard, Text
from ...sync.flow.erase.strings import leaves, unpacked, windows
from . import paths as redaction_paths
from .detectors import DETECTORS, Detector, Find
from .paths import Rests, after_item, after_key

REDACTED = "[redacted]"
MIN_KEY_BYTES = 16

_NAME = re.compile(r"[a-z][a-z_]{0,31}")
_TAG = re.compile(r"\[([a-z_]+):[a-z]{12}\]")
_ESCAPE = re.compile(r"\\[\\nrt]|\x1b\[[0-9;]*+[mK]")
_CONTROL = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f]|\x1b(?!\[[0-9;]*+[mK])"
)  # a command's output may be coloured
_JSON_START = re.compile(r'\s*+[\[{"]')
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]|[^\s,:\[\]{}"]++')
_MAX_LEVELS = 3 * MAX_DEPTH  # above any path with a value below it
_LEAST_NUMBER, _MOST_NUMBER = 10**6, 10**19
_MAX_QUOTED = 4
"""JSON in a string in JSON, and so on. Deeper than this it is searched as plain text."""
REACH = 4096
"""The longest finding that is seen across the edge of an edit, or of a piece of a large binary value."""
Found = tuple[str, str]
"""A detector's name, and the text that it found."""


class _Place(NamedTuple):
    rests: Rests = frozenset()
    label: str = ""
    """The nearest key above."""
    distinct: bool = False
    """Whether it is in a key or a set's element, where different data must stay different."""
    level: int = 0
    quoted: int = 0

    def below(self, key: Any) -> _Place:
        label = key if isinstance(key, str) else ""
        return _Place(after_key(self.rests, key), label, self.distinct, self.level + 1, self.quoted)

    def item(self, distinct: bool = False) -> _Place:
        return _Place(after_item(self.rests), self.label, self.distinct or distinct, self.level + 1, self.quoted)

    def key(self) -> _Place:
        return _Place(distinct=True, level=self.level + 1, quoted=self.quoted)


class Redacted(dict[Any, Any]):
    """A delta that no policy changes. Its writer has passed the data in it through `replica.redaction` itself."""


class Redaction:
    """For `Replica(path, redact=Redaction())`.

    What is written at or below one of `paths` becomes "[redacted]". What one of the `detectors` finds in a string
    becomes its name, as in "[email]". `custom` adds detectors by name: a regular expression, or a function from a text
    to (start, stop) pairs. With a secret `key`, equal data gets an equal tag on every device: "[email:kqzhwmbtrela]".
    Without one, an update is refused if a finding is in a path or a set's element, which later updates must name again.
    """

    def __init__(
        self,
        paths: Iterable[str | Path] = (),
        *,
        detectors: Iterable[str] = tuple(DETECTORS),
        custom: Mapping[str, str | re.Pattern[str] | Find] | None = None,
        key: bytes | None = None,
    ) -> None:
        for name, given in ("paths", paths), ("detectors", detectors):
            if isinstance(given, str | bytes) or not isinstance(given, Iterable):
                raise InvalidValue(f"{name} takes a list, not a {type(given).__name__}")
        if key is not None and (type(key) is not bytes or len(key) < MIN_KEY_BYTES):
            raise InvalidValue(f"a redaction's key must be at least {MIN_KEY_BYTES} bytes")
        if not isinstance(custom, Mapping | None):
            raise InvalidValue(f"custom takes a dict of detectors by name, not a {type(custom).__name__}")
        self._root = _Place(redaction_paths.parse(paths))
        self._detectors = {name: _built_in(name) for name in detectors}
        self._detectors |= {name: _custom(name, find) for name, find in (custom or {}).items()}
        self._tags_values = key is not None
        self._key = key or os.urandom(32)
        # Without a key, tags mean nothing to another process. They all start alike, so that they can be told.
        self._mark = "" if key else _letters(self.keyed(b"mark")[:4])
        self._passing_tag = re.compile(rf"\[[a-z_]+:{self._mark}[a-z]{{8}}\]")
        self._placeholder = re.compile(rf"\[(?:{'|'.join(['redacted', *self._detectors])})(?::[a-z]{{12}})?\]")

    @property
    def has_key(self) -> bool:
        return self._tags_values

    def delta(self, delta: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """The delta as it will be stored."""
        if not isinstance(delta, Mapping):
            return delta
        redacted = delta if type(delta) is Redacted else self._entries(delta)
        if self._mark:
            self._check_names(dict(redacted), 0)
        return redacted

    def _check_names(self, value: Any, level: int) -> None:
        kind = type(value)
        if kind is dict and level < MAX_DEPTH:
            for key, item in value.items():
                self._check_name(key)
                self._check_names(item, level + 1)
        elif kind in (set, Add, Discard):
            for element in value if kind is set else value.items:
                self._check_name(element)

    def _check_name(self, name: Any) -> None:
        if type(name) is tuple:
            for part in name:
                self._check_name(part)
        elif (type(name) is str and self._passing_tag.search(name)) or (
            type(name) is bytes and self._mark.encode() in name
        ):
            raise _needs_key(name)

    def _check_distinct(self, before: Container[Any], after: Iterable[Any]) -> None:
        """Keys or elements that were read back with their tags must not get a twin under another tag."""
        tagged = [name for name in after if type(name) is str and ":" in name and _TAG.search(name)]
        earlier = [name for name in tagged if name in before and not self._passing_tag.search(name)]
        for name in tagged if earlier else ():
            self._check_name(name)

    def key(self, key: Any) -> Any:
        """A key or a set's element as it is stored: use it to look one up. Raises InvalidValue if that needs `key=`."""
        stored = self._walk(key, self._root.key())
        if self._mark:
            self._check_name(stored)
        return stored

    def keeps(self, path: Path) -> bool:
        """False if all that is written at this path becomes "[redacted]"."""
        return () not in self._place(path).rests

    def replacements(self, text: str, path: Path = ()) -> list[tuple[int, int, str]]:
        """(start, stop, placeholder) for each finding in a text at this path."""
        place = self._place(path)
        found = [] if () in place.rests else self._find(text, place.label)
        return [(start, stop, self._name(text[start:stop], name, place)) for start, stop, name in found]

    def _place(self, path: Path) -> _Place:
        place = self._root
        for key in path if isinstance(path, tuple | list) else (path,):
            place = place if () in place.rests else place.below(key)
        return place

    def _entries(self, delta: Mapping[Any, Any]) -> dict[Any, Any]:
        redacted: dict[Any, Any] = {}
        for key, value in delta.items():
            path, place, keys = key if type(key) is tuple else (key,), self._root, []
            for step in path:
                keys.append(self._walk(step, place.key()))
                place = place.below(step)
                if () in place.rests:
                    break
            if () in place.rests and (type(value) is Discard or (value is DELETE and len(keys) < len(path))):
                continue  # what it would take out was never stored
            key = tuple(keys) if type(key) is tuple else keys[0]
            redacted.pop(key, None)  # of two writes that became one, the later counts, in its place
            redacted[key] = REDACTED if len(keys) < len(path) else self._walk(value, place)
        return redacted

    def meta(self, meta: dict[Any, Any]) -> dict[Any, Any]:
        """A node's metadata as it will be stored. To `paths` it lies under the key "meta"."""
        measure(meta, ("meta",))
        redacted = self._walk(meta, self._root.below("meta"))
        return {} if type(meta) is dict and type(redacted) is not dict else redacted

    def value(self, value: Any, path: Path = ()) -> Any:
        """A value as it would be stored at `path`. Use it before encoding data in a form that hides it.

        It does not look inside what a flow cannot store, such as an OrderedDict or a dataclass.
        """
        (check_streamed if is_streamed(value) else measure)(value, ())
        return self._walk(value, self._place(path))

    def keyed(self, data: bytes) -> bytes:
        """A hash of `data` that only holders of the tags' key can work out."""
        return hmac.digest(self._key, b"\0" + data, "sha256")

    def packed(self, data: bytes) -> bytes:
        """A msgpack document with its strings redacted, also inside extensions that hold msgpack, as LangGraph's do."""
        try:
            document = _unpacked(data)
        except (ValueError, TypeError) as error:
            raise InvalidValue(f"only msgpack can be redacted in its packed form: {error}") from None
        return self._repacked(data, document, self._root)

    def _repacked(self, data: bytes, before: Any, place: _Place) -> bytes:
        after = self._walk(before, place)
        return data if after == before else bytes(msgpack.packb(after, unicode_errors="surrogatepass"))

    def _find(self, text: str, label: str = "") -> list[tuple[int, int, str]]:
        """(start, stop, detector) for each finding in a text, in order. `label` is the key that it is under."""
        # Blanked, or the n of an escaped line break, or the m of a colour, would count as the start of the next word.
        plain = _ESCAPE.sub(lambda match: " " * len(match[0]), text) if "\\" in text or "\x1b" in text else text
        spans = []
        for name, (find, labelled) in self._detectors.items():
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

    def _walk(self, value: Any, place: _Place) -> Any:
        kind = type(value)
        if () in place.rests:
            return value if value is None or value is DELETE else REDACTED
        if kind is str:
            return self._string(value, place)
        if kind is int and place.label and _LEAST_NUMBER <= value < _MOST_NUMBER:
            return self._number(value, place)
        if place.level > _MAX_LEVELS:
            raise LimitExceeded(f"a value is nested more than {MAX_DEPTH} levels deep, or holds itself")
        if kind is dict:
            entries = {self._walk(key, place.key()): self._walk(item, place.below(key)) for key, item in value.items()}
            if self._mark:
                self._check_distinct(value, entries)
            return entries
        if kind in (list, tuple, set):
            inner = place.item(kind is set)
            items = kind(self._walk(item, inner) for item in value)
            if self._mark and kind is set:
                self._check_distinct(value, items)
            return items
        if kind in (Append, Add, Discard):
            inner = place.item(kind is not Append)
            return kind(*(self._walk(item, inner) for item in value.items))
        if kind is Text or kind is Atomic:
            return kind(self._walk(value.text if kind is Text else value.value, place._replace(level=place.level + 1)))
        if kind is bytes:
            return self._bytes(value, place)
        if kind is msgpack.ExtType:
            try:
                document = _unpacked(value.data)
            except (ValueError, TypeError):
                return value
            return kind(value.code, self._repacked(value.data, document, place.item()))
        numpy = numpy_of(kind)
        if numpy and kind in (numpy.ndarray, numpy.memmap, numpy.str_, numpy.bytes_, numpy.void):
            return self._array(numpy, value, place)
        return value

    def _number(self, number: int, place: _Place) -> int | str:
        """Only under a key that says what it is, since one long id in ten passes for a card."""
        for name, (_, labelled) in self._detectors.items():
            if labelled and name in ("phone", "card") and labelled(place.label, str(number)):
                return self._name(str(number), name, place)
        return number

    def _array(self, numpy: Any, value: Any, place: _Place) -> Any:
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
        after = self._walk(before, place._replace(rests=frozenset()))
        return value if after == before else numpy.array(after) if kind is numpy.ndarray else kind(after)

    def _string(self, text: str, place: _Place) -> str:
        found = self._find(text, place.label)
        if (found or place.rests or "\\" in text or '":' in text) and place.quoted < _MAX_QUOTED and _is_json(text):
            return self._json(text, place)
        return _replaced(text, found, lambda data, name: self._name(data, name, place)) if found else text

    def _json(self, text: str, place: _Place) -> str:
        """Token by token, so that it stays JSON and all else in it stays as it was written."""
        changes: list[tuple[int, int, str]] = []
        stack: list[tuple[_Place, bool]] = []  # each open container, and whether it is an object
        due: _Place | None = place._replace(quoted=place.quoted + 1)  # of the next value; None where a key is next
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
                after = self._string(before, due or stack[-1][0].key())
                if after != before:
                    changes.append((start, stop, json.dumps(after, ensure_ascii=word.isascii())))
                if due is None:
                    due = stack[-1][0].below(before)
                    continue
            due = stack[-1][0].item() if stack and not stack[-1][1] else None
        return _replaced(text, changes, lambda _, new: new)

    def _bytes(self, data: bytes, place: _Place) -> bytes:
        """Only bytes that are text. They keep their length, in case they are an encoding that looks like text."""
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return data
        if _CONTROL.search(text):
            return data
        if _is_json(text):
            return self._json(text, place).encode(errors="backslashreplace")

        def blank(found: str, name: str) -> str:
            size = len(found.encode())
            return ((self._tag(found, name) if place.distinct else "*") * size)[:size]

        return _replaced(text, self._find(text, place.label), blank).encode()

    def _name(self, data: str, name: str, place: _Place) -> str:
        return f"[{name}:{self._tag(data, name)}]" if place.distinct or self._tags_values else f"[{name}]"

    def _tag(self, data: str, name: str) -> str:
        """Letters, which no detector takes for a number. Keyed, since a phone number's plain hash is soon guessed."""
        digest = hmac.digest(self._key, f"{name}:{data}".encode(errors="surrogatepass"), "sha256")
        return (self._mark + _letters(digest))[:12]


def has_tag(name: Any) -> bool:
    """Whether a key or a set's element holds a tag."""
    if type(name) is tuple:
        return any(map(has_tag, name))
    return type(name) is str and _TAG.search(name) is not None


class Finder(Redaction):
    """It walks a value as a redaction would, and looks into binary data too, since it changes nothing."""

    _found: list[Found]

    @property
    def detectors(self) -> Container[str]:
        return self._detectors

    def find(self, text: str) -> list[tuple[int, int, str]]:
        return self._find(text)

    def inside(self, value: Any, path: Path = ()) -> list[Found]:
        self._found = []
        self.value(value, path)
        return self._found

    def _walk(self, value: Any, place: _Place) -> Any:
        if type(value).__module__ == "numpy":
            super()._walk(list(leaves(value)), place)
            return value
        return super()._walk(value, place)

    def _name(self, data: str, name: str, place: _Place) -> str:
        self._found.append((name, data))
        return data

    def _bytes(self, data: bytes, place: _Place) -> bytes:
        # Read as text, msgpack's length bytes would stick to the numbers that follow them.
        inner = data if place.quoted else unpacked(data)
        if inner is not data:
            self._walk(inner, place._replace(level=0, quoted=1))
            return data
        for text in windows(data, REACH):
            self._string(text, place)
        return data


def _letters(data: bytes) -> str:
    return "".join(chr(ord("a") + byte % 26) for byte in data)


def _needs_key(name: str | bytes) -> InvalidValue:
    shown = _TAG.sub(r"[\1]", name) if isinstance(name, str) else "a bytes value"
    return InvalidValue(
        f"a key or a set's element holds personal data ({shown:.80}), and without a key its tag would differ after a "
        "restart and on other devices. Pass Redaction(key=…) with the same secret of 16 bytes or more everywhere"
    )


def _replaced(text: str, spans: list[tuple[int, int, str]], by: Callable[[str, str], str]) -> str:
    parts: list[str] = []
    done = 0
    for start, stop, name in spans:
        parts += text[done:start], by(text[start:stop], name)
        done = stop
    return "".join(parts) + text[done:]


def _unpacked(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, strict_map_key=False, unicode_errors="surrogatepass")


def _is_json(text: str) -> bool:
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
