"""A file's JSON values, each with its place, so that a field of the wrong type is refused by name."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..errors import InvalidTranscript

_BLANK = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class Record:
    """One JSON value. A field that is missing or null reads as empty."""

    where: str
    value: Any

    def error(self, cause: str) -> InvalidTranscript:
        return InvalidTranscript(f"{self.where}: {cause}" if self.where else cause)

    def expected(self, what: str) -> InvalidTranscript:
        if isinstance(self.value, dict):
            found = f"an object with {', '.join(list(self.value)[:6]) or 'no keys'}"
        else:
            found = "a list" if isinstance(self.value, list) else json.dumps(self.value, ensure_ascii=False)
        return self.error(f"expected {what}, found {found:.80}")

    def has(self, *keys: str) -> bool:
        return isinstance(self.value, dict) and all(key in self.value for key in keys)

    def get(self, key: str) -> Any:
        return self.value.get(key) if isinstance(self.value, dict) else None

    def first(self, *keys: str) -> Any:
        """The first of these fields that is not null."""
        return next((self.get(key) for key in keys if self.get(key) is not None), None)

    def without(self, *keys: str) -> dict[str, Any]:
        return {key: value for key, value in self.value.items() if key not in keys and value is not None}

    def text(self, key: str) -> str:
        return self._typed(key, str, "text") or ""

    def child(self, key: str) -> Record:
        return Record(self._within(key), self._typed(key, dict, "an object") or {})

    def children(self, key: str, noun: str) -> list[Record]:
        items = Record(self.where, self._typed(key, list, "a list of objects") or []).items(noun)
        for item in items:
            if not isinstance(item.value, dict):
                raise item.expected("an object")
        return items

    def items(self, noun: str) -> list[Record]:
        return [Record(self._within(f"{noun} {number}"), item) for number, item in enumerate(self.value, 1)]

    def _within(self, place: str) -> str:
        return f"{self.where}, {place}" if self.where else place

    def _typed(self, key: str, kind: type, name: str) -> Any:
        if not isinstance(value := self.get(key), kind | None):
            raise self.error(f"{key} must be {name}")
        return value


def parse(raw: bytes) -> list[Record]:
    """The values of a JSON Lines file, the items of a JSON list, or the one value that the file holds."""
    try:
        records: list[Record] = json.loads(raw, cls=_ValuesInARow)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InvalidTranscript(f"line {line}: not {error.encoding.upper()} text; save the file as UTF-8") from None
    if len(records) != 1:
        return records
    whole = Record("", records[0].value)
    if isinstance(whole.value, str):  # a document that was encoded twice
        whole = Record("", embedded(whole.value))
    return whole.items("item") if isinstance(whole.value, list) else [whole]


def embedded(text: str) -> Any:
    """The object or list that `text` spells in JSON, or else the text."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict | list):
            return value
    return text


class _ValuesInARow(json.JSONDecoder):
    def decode(self, s: str, *_: Any) -> list[Record]:
        return list(self._values(s))

    def _values(self, text: str) -> Iterator[Record]:
        at, line = 0, 1
        while (blank := _BLANK.match(text, at)) and blank.end() < len(text):
            line += blank.group().count("\n")
            try:
                value, at = self.raw_decode(text, blank.end())
            except json.JSONDecodeError as error:
                began = f" (in the value that starts on line {line})" if error.lineno != line else ""
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                place = f"line {error.lineno}, column {error.colno}"
                raise InvalidTranscript(f"{place}: not JSON: {cause}{began}") from None
            except (RecursionError, ValueError):
                raise InvalidTranscript(f"line {line}: nested too deeply, or a number is too long") from None
            yield Record(f"line {line}", value)
            line += text.count("\n", blank.end(), at)
