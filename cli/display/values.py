"""Users' values and paths on the command line, in the JSON form of sync/document/json_form.py."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...proto.names import is_key
from ...sync.document import json_form
from ..errors import CommandError

Path = tuple[Any, ...]

_MARK = os.urandom(16)


class StandIn(NamedTuple):
    """For a tensor that was not loaded."""

    text: str
    size_bytes: int
    here: bool
    identity: bytes

    def wrap(self) -> tuple[Any, ...]:
        """As a plain value, which the library can compare. No stored value can hold this process's mark."""
        return _MARK, *self


def stand_in(value: Any) -> StandIn | None:
    return StandIn(*value[1:]) if type(value) is tuple and value and value[0] is _MARK else None


def to_json(value: Any) -> Any:
    if tensor := stand_in(value):
        return {"$elsewhere": tensor.size_bytes}
    if type(value) is list:
        return list(map(to_json, value))
    if not isinstance(value, Mapping):
        return json_form.to_json(value)
    frame, items = json_form.to_json(dict.fromkeys(value)), map(to_json, value.values())
    if pairs := frame.get("$dict"):
        return {"$dict": [[key, item] for (key, _), item in zip(pairs, items, strict=True)]}
    return dict(zip(frame, items, strict=True))


def parse_value(text: str) -> Any:
    try:
        form = json.loads(text)
    except (ValueError, RecursionError):
        raise CommandError(f"{text!r:.80} is not JSON", "put text in double quotes, as in '\"H-17\"'") from None
    try:
        return json_form.from_json(form)
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, SyntaxError, RecursionError) as error:
        raise CommandError(f"{text!r:.80} is not a value ({error!s:.80})", "write it as --json prints it") from None


def path_to_json(path: Path) -> list[Any]:
    return [to_json(key) for key in path]


def parse_path(text: str) -> Path:
    path = tuple(parse_value(text) if text.startswith("[") else text.split("."))
    if not text or not path or not all(map(is_key, path)):
        raise CommandError(
            f"{text!r:.80} is not a path", "write hotel.id, or a JSON array of keys such as '[\"seats\", 12]'"
        )
    return path
