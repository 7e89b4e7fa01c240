"""Everything that a command prints goes through here, so no stored control character reaches the terminal."""

from __future__ import annotations

import io
import json
import logging
import os
import re
import sys
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, TextIO

# C0, DEL and C1; line separators; what reverses the direction of text; lone surrogates; what XML refuses.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_SHOWN_NAMES = 8
_SILENCE = logging.NullHandler()


class Styled:
    """Text with a colour. It is not a str, so stored text can never pass for it."""

    def __init__(self, text: str, style: str) -> None:
        self.text, self.code = text, _CODES[style]


Piece = str | Styled


def prepare_streams() -> None:
    # With no handler at all, Python would print the library's warnings as they are, beside the one line of an error.
    logging.getLogger("flowstate").addHandler(_SILENCE)
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # closed by whoever started us
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode, closefd=False))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def drop_unwritable_output() -> None:
    """Python flushes once more at exit, and a failure there would replace the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def safe(text: str) -> str:
    """`text` on one line, with each control character as its JSON escape."""
    return _UNSAFE.sub(lambda match: json.dumps(match[0])[1:-1].replace("\x7f", "\\u007f"), text)


def say(*pieces: Piece, flush: bool = False) -> None:
    """Print one line of results."""
    print(_render(pieces, sys.stdout), flush=flush)


def warn(*pieces: Piece) -> None:
    """Print one line that is not a result, on standard error."""
    print(_render(pieces, sys.stderr), file=sys.stderr, flush=True)


def say_json(document: Any, *, stream: bool = False) -> None:
    """Print plain JSON data; users' values go through `values.to_json` first. `stream` is one line, flushed."""
    indent = 2 if sys.stdout.isatty() and not stream else None
    print(json.dumps(document, indent=indent, allow_nan=False).replace("\x7f", "\\u007f"), flush=stream)


def say_table(rows: Iterable[Sequence[Piece]], *, header: Sequence[str] = (), indent: str = "") -> None:
    """Print aligned columns."""
    table = [[Styled(title, "dim") for title in header], *rows] if header else list(rows)
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
    for row in table:
        pieces: list[Piece] = [indent]
        for cell, width in zip(row, widths, strict=True):
            pieces += cell, " " * (width - _width(cell) + 2)
        while pieces and isinstance(pieces[-1], str) and not pieces[-1].strip(" "):
            pieces.pop()
        say(*pieces)


@contextmanager
def send_logs_to_stderr() -> Iterator[None]:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
            lines = [f"{when} {record.levelname} {record.getMessage()}"]
            if record.exc_info:
                lines += logging.Formatter().formatException(record.exc_info).split("\n")
            with suppress(OSError):  # a closed log must not stop the service
                for line in lines:
                    warn(line)

    logger, handler = logging.getLogger("flowstate"), Handler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_bytes(count: int) -> str:
    power = next((power for power in (1, 2, 3) if count < 999.95 * 1000**power), 4)
    return plural(count, "byte") if count < 1000 else f"{count / 1000**power:,.1f} {' kMGT'[power]}B"


def format_names(names: Sequence[str]) -> str:
    more = len(names) - _SHOWN_NAMES
    return ", ".join(names[:_SHOWN_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def format_time(when: datetime | None) -> str:
    return f"{when:%Y-%m-%dT%H:%M:%SZ}" if when else "never"


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _width(piece: Piece) -> int:
    text = safe(piece if isinstance(piece, str) else piece.text)
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _render(pieces: Sequence[Piece], stream: TextIO) -> str:
    colour = is_terminal(stream) and not os.environ.get("NO_COLOR")
    return "".join(
        safe(piece)
        if isinstance(piece, str)
        else f"\x1b[{piece.code}m{safe(piece.text)}\x1b[0m"
        if colour
        else safe(piece.text)
        for piece in pieces
    )


def describe_rights(allow: Sequence[str], read: Sequence[str], may_erase: bool) -> str:
    return ", ".join(filter(None, [" ".join(allow), "may erase" * may_erase, f"reads {' '.join(read)}" * bool(read)]))
