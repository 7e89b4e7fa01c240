"""Splits a text into pieces, any choice of which can be written out again as something readable.

Prose splits into sentences and program output into lines. JSON splits into the columns of its tables, so that a value
never appears without its key, and the values of one record stay side by side.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..messages.steps import as_text
from ..messages.words import identifiers, shorten

MAX_CHARS = 60_000  # of one text; beyond it the middle is left to `recall`
MAX_PIECES = 600
PIECE_CHARS = 240
GROUP_CHARS = 70
BLOCK_ROWS = 8
GAP = " … "

_SENTENCE_END = re.compile(r"((?<!\s)\s*\n\s*|(?<=[a-z)\"'][.!?]) +(?=[A-Z])|(?<=[。\uff01\uff1f]))")
_SUMMARY_PART = re.compile(r"( … | \| |(?<=[a-z)][.!?]) (?=[A-Z]))")
_SUBPOINT = re.compile(r"(:?) {0,4}\n {2,16}[-*] +")
_DECORATION = re.compile(r"\*\*(?=\w)|(?<=[\w:)])\*\*(?!\w)|^[ \t]{0,16}(?:[-*]|#{2,}) +", re.MULTILINE)


class Excerpt(Protocol):
    pieces: list[str]

    def write(self, chosen: Collection[int]) -> str: ...


def one_line(text: str) -> str:
    return " ".join(text.split())


def _clip(text: str) -> str:
    if len(text) <= MAX_CHARS:
        return text
    return shorten(text, MAX_CHARS * 3 // 4) + "\n" + text[-MAX_CHARS // 4 :].partition(" ")[2]


class Passage:
    """Pieces in a row. A gap is shown where some were left out."""

    def __init__(self, parts: list[tuple[str, str]]) -> None:
        split = [pair for joint, text in parts for pair in self._wrap(joint, text)]
        if len(split) > MAX_PIECES:
            split = [*split[: MAX_PIECES * 3 // 4], (GAP, "…"), *split[-MAX_PIECES // 4 :]]
        self._joints = [joint for joint, _ in split]
        self.pieces = [text for _, text in split]

    @staticmethod
    def _wrap(joint: str, text: str) -> Iterator[tuple[str, str]]:
        while len(text) > PIECE_CHARS:
            at = text.rfind(" ", PIECE_CHARS // 2, PIECE_CHARS)
            if at < 0:
                at = len(shorten(text, PIECE_CHARS)) - 1
                at = at if at > 20 else PIECE_CHARS
            yield joint, text[:at]
            joint, text = " " if text[at] == " " else "", text[at:].lstrip()
        if text:
            yield joint, text

    def write(self, chosen: Collection[int]) -> str:
        out, last = [], -1
        for index in sorted(chosen):
            out += [GAP if index != last + 1 else self._joints[index] if index else "", self.pieces[index]]
            last = index
        return ("".join(out) + (GAP if last + 1 < len(self.pieces) else "")).strip()


def _split(pattern: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    parts = ["", *pattern.split(_clip(text).strip())]
    return list(zip(parts[::2], parts[1::2], strict=True))


def request(text: str) -> Passage:
    """Sentences that keep their line breaks and indentation, since a user's text may hold code."""
    parts = _split(_SENTENCE_END, "\n".join(_clip(text).splitlines()))
    return Passage([(joint[joint.rfind("\n") :][:17] if "\n" in joint else joint[:1], part) for joint, part in parts])


def prose(text: str) -> Passage:
    """Sentences. The points under an item of a list stay with it: a price means nothing apart from its option."""
    joined = _SUBPOINT.sub(lambda match: match.group(1) + (" " if match.group(1) else ", "), _clip(text))
    parts = _split(_SENTENCE_END, _DECORATION.sub("", joined).replace(":,", ":"))
    return Passage([(" ", one_line(part)) for _, part in parts])


def summary_line(text: str) -> Passage:
    return Passage([(joint, one_line(part)) for joint, part in _split(_SUMMARY_PART, text)])


def listing(text: str) -> Passage:
    return Passage([(", ", one_line(name)) for name in _clip(text).split(", ")])


def data(text: str) -> Excerpt:
    """A tool's arguments or output."""
    if text.lstrip()[:1] in ("{", "[") and len(text) <= MAX_CHARS * 16:
        try:
            tables = Tables(json.loads(text, parse_float=str))  # numbers keep their spelling
        except (ValueError, RecursionError):
            pass
        else:
            if tables.pieces:
                return tables
    return _lines(text)


def _lines(text: str) -> Passage:
    """Short lines go together, or an excerpt of source code is confetti."""
    groups: list[str] = []
    for line in filter(None, map(one_line, _clip(text).splitlines())):
        if groups and len(groups[-1]) + len(line) < GROUP_CHARS:
            groups[-1] += " | " + line
        else:
            groups.append(line)
    return Passage([(" | ", group) for group in groups])


@dataclass
class _Block:
    """A few rows of one table. A column whose cells are all the same is written once, as `key=value`."""

    name: str
    rows: list[dict[str, str]]
    joints: list[str]
    columns: dict[int, str] = field(default_factory=dict)  # by piece

    def cells(self, column: str) -> list[str]:
        return [row.get(column, "-") for row in self.rows]

    def write(self, columns: list[str]) -> str:
        varying = [column for column in columns if len(set(self.cells(column))) > 1]
        text = " ".join(f"{column}={self.rows[0][column]}" for column in columns if column not in varying)
        if varying:
            rows = zip(self.joints, zip(*map(self.cells, varying), strict=True), strict=True)
            text += f" ({' '.join(varying)}) " + "".join(joint + " ".join(cells) for joint, cells in rows)[2:].lstrip()
        return f"{self.name}: {text.strip()}" if self.name else text.strip()


def _cell(value: object) -> str:
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return "[" + ", ".join(map(_cell, value[:MAX_PIECES])) + "]"
    text = one_line(as_text(value))
    return f'"{text}"' if isinstance(value, str) and (not text or " " in text) else text


def _flatten(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and value and not _is_index(value):
            yield from _flatten(value, f"{prefix}{one_line(key)}.")
        else:
            yield prefix + one_line(key), value


def _is_index(value: dict[str, Any]) -> bool:
    """Records filed under their own ids."""
    return all(isinstance(record, dict) and key in record.values() for key, record in value.items())


def _records(value: object) -> list[tuple[str, dict[str, Any]]]:
    """The rows of a table, each with what joins it to the row before; nothing if this is no table."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return []
    if all(isinstance(item, dict) for item in value):
        return [("; ", item) for item in value]
    if all(isinstance(group, list) and all(isinstance(item, dict) for item in group) for group in value):
        return [(" + " if index else "; ", item) for group in value for index, item in enumerate(group)]
    return []


class Tables:
    def __init__(self, value: object) -> None:
        self.pieces: list[str] = []
        self._parts: list[_Block | tuple[str, int, Passage]] = []
        self._keys: dict[int, int] = {}
        if isinstance(value, dict) and not _is_index(value):
            self._add_record(value)
        else:
            self._add_table("", _records(value))

    def _add_record(self, record: dict[str, Any]) -> None:
        short, long = {}, []
        for key, value in _flatten(record):
            if _records(value) or len(_cell(value)) > PIECE_CHARS // 2:
                long.append((key, value))
            else:
                short[key] = value
        self._add_table("", [("; ", short)])
        for key, value in long:
            if rows := _records(value):
                self._add_table(key, rows)
            elif len(self.pieces) < MAX_PIECES:
                passage = _lines(value if isinstance(value, str) else _cell(value))
                self._parts.append((key, len(self.pieces), passage))
                self.pieces += passage.pieces

    def _add_table(self, name: str, records: list[tuple[str, dict[str, Any]]]) -> None:
        start = 0
        while start < len(records) and len(self.pieces) < MAX_PIECES:
            end = start + BLOCK_ROWS
            while end < min(len(records), start + 2 * BLOCK_ROWS) and records[end][0] != "; ":
                end += 1
            joints, chunk = zip(*records[start:end], strict=True)
            rows = [{key: shorten(_cell(value), PIECE_CHARS) for key, value in _flatten(row)} for row in chunk]
            block = _Block(name, rows, list(joints))
            for column in list(dict.fromkeys(key for row in rows for key in row))[:MAX_PIECES]:
                cells = block.cells(column)
                block.columns[len(self.pieces)] = column
                self.pieces.append(f"{column}=" + " ".join(cells if len(set(cells)) > 1 else cells[:1]))
            if len(rows) > 1:
                named = {at: len(identifiers(self.pieces[at].partition("=")[2])) for at in block.columns}
                if max(named.values(), default=0) > 1:
                    most = max(named.values())
                    self._keys.update(dict.fromkeys(block.columns, next(at for at in named if named[at] > most * 0.6)))
            self._parts.append(block)
            start = end

    def key_of(self, piece: int) -> int | None:
        """The column that says which record a row is, without which this one means nothing."""
        return self._keys.get(piece)

    def write(self, chosen: Collection[int]) -> str:
        out = []
        for part in self._parts:
            if isinstance(part, _Block):
                if columns := [column for at, column in part.columns.items() if at in chosen]:
                    out.append(part.write(columns))
            else:
                key, first, passage = part
                if own := [at - first for at in chosen if first <= at < first + len(passage.pieces)]:
                    out.append(f"{key}={passage.write(own)}")
        return " | ".join(out) + ("" if len(chosen) == len(self.pieces) else " …" if out else "…")
