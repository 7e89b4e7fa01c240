"""Reading the files that users bring, however their editor or spreadsheet saved them."""

from __future__ import annotations

import codecs
import difflib
from collections.abc import Iterable
from pathlib import Path

from ..proto.errors import UsageError

MAX_FILE_BYTES = 64 << 20


class InvalidScenario(UsageError):
    """A mistake in a scenario or trace file. The message gives its place and its cause."""


def read_text(path: Path) -> str:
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
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\x00" in text:
        raise InvalidScenario(f"{path}: is not a text file")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if data[1:4:2] == b"\x00\x00":
        return "utf-16-le"
    return "utf-16-be" if data[0:4:2] == b"\x00\x00" else "utf-8"


def suggest(word: str, choices: Iterable[str]) -> str:
    known = list(choices)
    close = difflib.get_close_matches(word, known, 1)
    if close:
        return f"did you mean {close[0]!r}?"
    return "choose from " + ", ".join(known[:20]) + (", …" if known[20:] else "")
