"""Splits JSON into pieces, any choice of which is written out again as JSON.

A piece is a field of a record, or a column of a few rows. So a value never appears without its key, and the values of
one record stay side by side. Models copy a value into a call more reliably from JSON than from any shorter notation.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..messages.words import identifiers, shorten
from .excerpts import MAX_CHARS, MAX_PIECES, PIECE_CHARS, Excerpt, Passage, one_line, output_lines

BLOCK_ROWS = 8
KEYED_ROWS = 4  # more rows than this share one list of keys
VERBATIM_CHARS = 100
_NAME = re.compile(r"(?i)(?:name|title)$")

Path = tuple[str, ...]
Row = dict[Path, str]  # each value as JSON


class _Number(str):
    """Keeps its spelling."""


def data(text: str) -> Excerpt:
    """A tool's arguments or output."""
    if text.lstrip()[:1] in ("{", "[") and len(text) <= MAX_CHARS * 16:
        try:
            records = Records(json.loads(text, parse_float=_Number), text)
        except (ValueError, RecursionError):
            pass
        else:
            if records.pieces:
                return records
    return output_lines(text)


def _json(value: object) -> str:
    if isinstance(value, list):
        return "[" + ",".join(map(_json, value[:MAX_PIECES])) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_json(key)}:{_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, _Number):
        return value
    return json.dumps(one_line(value) if isinstance(value, str) else value, ensure_ascii=False)


def _cell(value: object) -> str:
    text = _json(value)
    return text if len(text) <= PIECE_CHARS else _json(shorten(value if isinstance(value, str) else text, PIECE_CHARS))


def _object(fields: Row) -> str:
    inner: dict[str, Row] = {}
    for (key, *rest), value in fields.items():
        inner.setdefault(key, {})[tuple(rest)] = value
    return "{" + ",".join(f"{_json(key)}:{own.get(()) or _object(own)}" for key, own in inner.items()) + "}"


def _flatten(record: dict[str, Any], prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and value and not _rows(value):
            yield from _flatten(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def _rows(value: object) -> list[tuple[int | None, dict[str, Any]]]:
    """The rows of a table, each with the number of its group if they come in groups; nothing if this is no table."""
    match value:
        case {"columns": [*names], "rows": [*rows], **rest} if (
            names and not rest and all(isinstance(n, str) for n in names)
        ):
            if all(isinstance(row, list) and len(row) == len(names) and not isinstance(row[0], list) for row in rows):
                return [(None, dict(zip(names, row, strict=True))) for row in rows]
        case dict() if all(isinstance(row, dict) and key in row.values() for key, row in value.items()):
            return [(None, row) for row in value.values()]  # records filed under their own ids
        case list() if all(isinstance(row, dict) for row in value):
            return [(None, row) for row in value]
        case list() if all(isinstance(group, list) and all(isinstance(r, dict) for r in group) for group in value):
            return [(number, row) for number, group in enumerate(value) for row in group]
    return []


@dataclass
class _Block:
    """A few rows of one table."""

    rows: list[Row]
    groups: list[int | None]
    columns: dict[int, Path] = field(default_factory=dict)  # by piece


def _table(blocks: list[_Block], chosen: Collection[int]) -> str:
    rows = [
        (group, own)
        for block in blocks
        if (columns := [column for at, column in block.columns.items() if at in chosen])
        for group, row in zip(block.groups, block.rows, strict=True)
        if (own := {column: row[column] for column in columns if column in row})
    ]
    if not rows:
        return ""
    names = rows[0][1].keys()
    keyed = len(rows) <= KEYED_ROWS or any(row.keys() != names for _, row in rows)
    groups: dict[int | None, list[str]] = {}
    for group, row in rows:
        cells = ",".join(row.get(name, "") for name in names)
        groups.setdefault(group, []).append(_object(row) if keyed else f"[{cells}]" if len(names) > 1 else cells)
    listed = ",".join(f"[{','.join(group)}]" for group in groups.values())
    listed = listed if None in groups else f"[{listed}]"
    if keyed:
        return listed
    if len(names) == 1:
        return _object(dict.fromkeys(names, listed))
    return f'{{"columns":{_json([".".join(name) for name in names])},"rows":{listed}}}'


class Records:
    def __init__(self, value: object, text: str) -> None:
        self.pieces: list[str] = []  # as each adds to the text, roughly
        self.keys: list[str] = []
        self.values: list[str] = []
        self._verbatim = one_line(text) if len(text) <= VERBATIM_CHARS else ""
        self._parts: dict[Path, tuple[int, str | Passage] | list[_Block]] = {}
        self._identifying: dict[int, list[int]] = {}
        if rows := _rows(value):
            self._add_table((), rows)
        elif isinstance(value, dict):
            for path, item in _flatten(value):
                if len(self.pieces) < MAX_PIECES:
                    self._add_field(path, item)

    def _add(self, piece: str, path: Path, value: str) -> None:
        self.pieces.append(piece)
        self.keys.append(".".join(path))
        self.values.append(value)

    def _add_field(self, path: Path, value: object) -> None:
        if rows := _rows(value):
            self._add_table(path, rows)
        elif len(text := _json(value)) <= PIECE_CHARS // 2:
            self._parts[path] = len(self.pieces), text
            self._add(f"{_json(path[-1])}:{text}", path, text)
        else:
            passage = output_lines(value if isinstance(value, str) else text.replace('","', ", ").replace('"', ""))
            self._parts[path] = len(self.pieces), passage
            for piece in passage.pieces:
                self._add(piece, (), piece)

    def _add_table(self, path: Path, records: list[tuple[int | None, dict[str, Any]]]) -> None:
        blocks = self._parts[path] = list[_Block]()
        start, keyed = 0, len(records) <= KEYED_ROWS
        while start < len(records) and len(self.pieces) < MAX_PIECES:
            end = start + BLOCK_ROWS
            most = min(len(records), start + 2 * BLOCK_ROWS)
            while end < most and records[end][0] is not None and records[end][0] == records[end - 1][0]:
                end += 1
            groups, chunk = zip(*records[start:end], strict=True)
            block = _Block([{key: _cell(value) for key, value in _flatten(row)} for row in chunk], list(groups))
            for column in list(dict.fromkeys(key for row in block.rows for key in row))[:MAX_PIECES]:
                cells, key = [row[column] for row in block.rows if column in row], _json(column[-1])
                block.columns[len(self.pieces)] = column
                piece = ",".join([f"{key}:{cell}" for cell in cells] if keyed else [key, *cells])
                self._add(piece, column, ",".join(dict.fromkeys(cells)))
            named = {at: len(identifiers(self.values[at])) for at in block.columns}
            identifying = [at for at, column in block.columns.items() if _NAME.search(column[-1])][:2]
            if len(chunk) > 1 and (most := max(named.values(), default=0)) > 1:
                identifying.insert(0, next(at for at in named if named[at] > most * 0.6))
            self._identifying |= dict.fromkeys(block.columns, identifying)
            blocks.append(block)
            start = end

    def identifying(self, piece: int) -> list[int]:
        """The columns that say which record a row is, without which this one means nothing."""
        return self._identifying.get(piece, [])

    def write(self, chosen: Collection[int]) -> str:
        if len(chosen) == len(self.pieces) and self._verbatim:
            return self._verbatim
        fields: Row = {}
        for path, part in self._parts.items():
            if isinstance(part, list):
                text = _table(part, chosen)
            elif isinstance(part[1], str):
                text = part[1] if part[0] in chosen else ""
            else:
                first, passage = part[0], part[1]
                own = [at - first for at in chosen if first <= at < first + len(passage.pieces)]
                text = _json(passage.write(own)) if own else ""
            if text:
                fields[path] = text
        text = fields.get(()) or (_object(fields) if fields else "")
        return text if len(chosen) == len(self.pieces) else f"{text} …".lstrip()
