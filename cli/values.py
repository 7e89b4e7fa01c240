"""Users' values and paths on the command line, in the JSON form of sync/json_values.py.

That module is imported on first use, so that `--help` loads none of the library.
"""

from __future__ import annotations

import json
from typing import Any

from .mistakes import Mistake

Path = tuple[Any, ...]


def is_absent(value: Any) -> bool:
    from ..edge import DELETE

    return value is DELETE


def is_unreadable(value: Any) -> bool:
    from ..edge import UNREADABLE

    return value is UNREADABLE


def to_json(value: Any) -> Any:
    from ..sync import json_values

    return json_values.to_json(value)


def parse_value(text: str) -> Any:
    from ..sync.json_values import from_json

    try:
        form = json.loads(text)
    except (ValueError, RecursionError):
        raise Mistake(f"{text!r:.80} is not JSON", "put text in double quotes, as in '\"H-17\"'") from None
    try:
        return from_json(form)
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, SyntaxError, RecursionError) as error:
        raise Mistake(f"{text!r:.80} is not a value ({error!s:.80})", "write it as --json prints it") from None


def is_bare(key: Any) -> bool:
    from ..sync import json_values

    return json_values.is_bare(key)


def format_path(path: Path) -> str:
    from ..sync import json_values

    return json_values.format_path(path)


def path_to_json(path: Path) -> list[Any]:
    return [to_json(key) for key in path]


def parse_path(text: str) -> Path:
    from ..proto.names import is_key

    path = tuple(parse_value(text) if text.startswith("[") else text.split("."))
    if not text or not path or not all(map(is_key, path)):
        raise Mistake(
            f"{text!r:.80} is not a path", "write hotel.id, or a JSON array of keys such as '[\"seats\", 12]'"
        )
    return path
