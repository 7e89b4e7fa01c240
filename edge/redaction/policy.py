"""A policy that takes personal data out of an update before anything is stored.

It returns new values and changes none that it is given. What it does not know it passes on, for the write to refuse.
"""

from __future__ import annotations

import hmac
import os
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from ...proto.errors import InvalidValue
from ...proto.limits import MAX_DEPTH
from ...proto.value_types.typed_value import TypedValue
from ...proto.values import Path, measure
from ...sync.document.deltas import DELETE, Add, Discard
from .detectors import DETECTORS, Find
from .walk import REDACTED, Place, Walker, is_json, replaced, unpack_document

MIN_KEY_BYTES = 16

_TAG = re.compile(r"\[([a-z_]+):[a-z]{12}\]")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f]|\x1b(?!\[[0-9;]*+[mK])")  # output may be coloured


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
        if key is not None and (type(key) is not bytes or len(key) < MIN_KEY_BYTES):
            raise InvalidValue(f"a redaction's key must be at least {MIN_KEY_BYTES} bytes")
        self._tagger = _Tagger(key, paths, detectors=detectors, custom=custom)

    @property
    def has_key(self) -> bool:
        return not self._tagger.mark

    def delta(self, delta: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """The delta as it will be stored."""
        if not isinstance(delta, Mapping):
            return delta
        redacted = delta if type(delta) is Redacted else self._entries(delta)
        if self._tagger.mark:
            self._tagger.check_names(dict(redacted), 0)
        return redacted

    def key(self, key: Any) -> Any:
        """A key or a set's element as it is stored: use it to look one up. Raises InvalidValue if that needs `key=`."""
        stored = self._tagger.walk(key, self._tagger.root.key())
        if self._tagger.mark:
            self._tagger.check_name(stored)
        return stored

    def keeps(self, path: Path) -> bool:
        """False if all that is written at this path becomes "[redacted]"."""
        return () not in self._tagger.place(path).rests

    def replacements(self, text: str, path: Path = ()) -> list[tuple[int, int, str]]:
        """(start, stop, placeholder) for each finding in a text at this path."""
        place = self._tagger.place(path)
        found = [] if () in place.rests else self._tagger.find(text, place.label)
        return [(start, stop, self._tagger.replacement(text[start:stop], name, place)) for start, stop, name in found]

    def _entries(self, delta: Mapping[Any, Any]) -> dict[Any, Any]:
        redacted: dict[Any, Any] = {}
        for key, value in delta.items():
            path, place, keys = key if type(key) is tuple else (key,), self._tagger.root, []
            for step in path:
                keys.append(self._tagger.walk(step, place.key()))
                place = place.below(step)
                if () in place.rests:
                    break
            if () in place.rests and (type(value) is Discard or (value is DELETE and len(keys) < len(path))):
                continue  # what it would take out was never stored
            key = tuple(keys) if type(key) is tuple else keys[0]
            redacted.pop(key, None)  # of two writes that became one, the later counts, in its place
            redacted[key] = REDACTED if len(keys) < len(path) else self._tagger.walk(value, place)
        return redacted

    def meta(self, meta: dict[Any, Any]) -> dict[Any, Any]:
        """A node's metadata as it will be stored. To `paths` it lies under the key "meta"."""
        measure(meta, ("meta",))
        redacted = self._tagger.walk(meta, self._tagger.root.below("meta"))
        return {} if type(meta) is dict and type(redacted) is not dict else redacted

    def value(self, value: Any, path: Path = ()) -> Any:
        """A value as it would be stored at `path`. Use it before encoding data in a form that hides it.

        It does not look inside an OrderedDict, or an instance of your own class. `update` does for those in `types`.
        """
        return self._tagger.value(value, path)

    def keyed(self, data: bytes) -> bytes:
        """A hash of `data` that only holders of the tags' key can work out."""
        return self._tagger.keyed(data)

    def packed(self, data: bytes) -> bytes:
        """A msgpack document with its strings redacted, also inside extensions that hold msgpack, as LangGraph's do."""
        try:
            document = unpack_document(data)
        except (ValueError, TypeError) as error:
            raise InvalidValue(f"only msgpack can be redacted in its packed form: {error}") from None
        return self._tagger.repacked(data, document, self._tagger.root)


class _Tagger(Walker):
    """Replaces each finding with its detector's name, and with a tag where different data must stay different."""

    def __init__(self, key: bytes | None, paths: Iterable[str | Path], **detectors: Any) -> None:
        super().__init__(paths, **detectors)
        self._tags_values = key is not None
        self._key = key or os.urandom(32)
        # Without a key, tags mean nothing to another process. They all start alike, so that they can be told.
        self.mark = "" if key else _letters(self.keyed(b"mark")[:4])
        self._passing_tag = re.compile(rf"\[[a-z_]+:{self.mark}[a-z]{{8}}\]")

    def keyed(self, data: bytes) -> bytes:
        return hmac.digest(self._key, b"\0" + data, "sha256")

    def check_names(self, value: Any, level: int) -> None:
        kind = type(value)
        if kind is dict and level < MAX_DEPTH:
            for key, item in value.items():
                self.check_name(key)
                self.check_names(item, level + 1)
        elif kind in (set, Add, Discard):
            for element in value if kind is set else value.items:
                self.check_name(element)

    def check_name(self, name: Any) -> None:
        if (parts := _parts(name)) is not None:
            for part in parts:
                self.check_name(part)
        elif (type(name) is str and self._passing_tag.search(name)) or (
            type(name) is bytes and self.mark.encode() in name
        ):
            raise _needs_key(name)

    def check_distinct(self, before: Container[Any], after: Iterable[Any]) -> None:
        """Keys or elements that were read back with their tags must not get a twin under another tag."""
        if not self.mark:
            return
        tagged = [name for name in after if type(name) is str and ":" in name and _TAG.search(name)]
        earlier = [name for name in tagged if name in before and not self._passing_tag.search(name)]
        for name in tagged if earlier else ():
            self.check_name(name)

    def in_bytes(self, data: bytes, place: Place) -> bytes:
        """Only bytes that are text. They keep their length, in case they are an encoding that looks like text."""
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return data
        if _CONTROL.search(text):
            return data
        if is_json(text):
            return self.in_json(text, place).encode(errors="backslashreplace")

        def blank(found: str, name: str) -> str:
            size = len(found.encode())
            return ((self._tag(found, name) if place.distinct else "*") * size)[:size]

        return replaced(text, self.find(text, place.label), blank).encode()

    def replacement(self, data: str, name: str, place: Place) -> str:
        return f"[{name}:{self._tag(data, name)}]" if place.distinct or self._tags_values else f"[{name}]"

    def _tag(self, data: str, name: str) -> str:
        """Letters, which no detector takes for a number. Keyed, since a phone number's plain hash is soon guessed."""
        digest = hmac.digest(self._key, f"{name}:{data}".encode(errors="surrogatepass"), "sha256")
        return (self.mark + _letters(digest))[:12]


def _parts(name: Any) -> Iterable[Any] | None:
    """Of a key or a set's element that holds others."""
    kind = type(name)
    if kind is TypedValue:
        return [name.data]
    return name.items() if kind is dict else name if kind in (tuple, frozenset, list, set) else None


def has_tag(name: Any) -> bool:
    """Whether a key or a set's element holds a tag."""
    if (parts := _parts(name)) is not None:
        return any(map(has_tag, parts))
    return type(name) is str and _TAG.search(name) is not None


def _letters(data: bytes) -> str:
    return "".join(chr(ord("a") + byte % 26) for byte in data)


def _needs_key(name: str | bytes) -> InvalidValue:
    shown = _TAG.sub(r"[\1]", name) if isinstance(name, str) else "a bytes value"
    return InvalidValue(
        f"a key or a set's element holds personal data ({shown:.80}), and without a key its tag would differ after a "
        "restart and on other devices. Pass Redaction(key=…) with the same secret of 16 bytes or more everywhere"
    )
