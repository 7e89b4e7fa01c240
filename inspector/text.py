"""Stored text and paths, as the API shows and takes them."""

from __future__ import annotations

import json
import re
from typing import Any

from ..proto.errors import InvalidValue
from ..proto.values import Path
from ..sync.document.json_form import format_path, from_json

_HIDDEN = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f"  # controls, but for tab and line ends
    "\u202a-\u202e\u2066-\u2069"  # what reverses the direction of text
    "\u200b\u2060-\u2064\ufeff\U000e0000-\U000e007f"  # what a model reads and a person cannot see
    "\ud800-\udfff]"  # lone surrogates, which are not UTF-8
)


def visible(text: str) -> str:
    return _HIDDEN.sub(lambda match: _escape(ord(match[0])), text)


def _escape(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else json.dumps(chr(code))[1:-1]


def clip(text: str, chars: int) -> str:
    """On one line."""
    line = " ".join(text[: chars * 4].split())
    return visible(line if len(line) <= chars and len(text) <= chars * 4 else f"{line[: chars - 1]}…")


def path_text(path: Path) -> str:
    """As the command line writes it, and empty for the whole value. Its escapes are JSON's, so it can be read back."""
    return visible(format_path(path)) if path else ""


def is_bookkeeping(path: Path) -> bool:
    return any(type(key) is str and key.startswith("_") for key in path)


def read_path(text: str) -> Path:
    if not text.startswith("["):
        return tuple(text.split(".")) if text else ()
    try:
        path = tuple(read_value(json.loads(text)))
        hash(path)
    except (ValueError, TypeError, RecursionError, InvalidValue):
        raise InvalidValue(f"{text!r:.80} is not a path: write hotel.id, or a JSON array of keys") from None
    return path


def read_value(form: object) -> Any:
    try:
        return from_json(form)
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, SyntaxError, RecursionError) as error:
        raise InvalidValue(f"that is not a value ({error!s:.80}): write it as `flowstate show --json` does") from None
