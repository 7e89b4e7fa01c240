"""Reading the files that users bring, however their editor or spreadsheet saved them."""

from __future__ import annotations

import difflib
import io
import json
from collections.abc import Iterable
from pathlib import Path

from ..proto.errors import UsageError

MAX_FILE_BYTES = 64 << 20


class InvalidScenario(UsageError):
    """A mistake in a scenario or trace file. The message gives its place and its cause."""


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidScenario(f"{path}: cannot be read: {getattr(error, 'strerror', error)}") from error
    if len(data) > MAX_FILE_BYTES:
        raise InvalidScenario(f"{path}: is larger than {MAX_FILE_BYTES >> 20} MB")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InvalidScenario(f"{path}: is a workbook or an archive; save it as text (CSV for a trace)")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidScenario(f"{path}, line {line}: is not Unicode text; save the file as UTF-8") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    known = list(choices)
    close = difflib.get_close_matches(word, known, 1)
    if close:
        return f"did you mean {close[0]!r}?"
    return "choose from " + ", ".join(known[:20]) + (", …" if known[20:] else "")
