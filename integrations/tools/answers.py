"""Stored values as JSON for a model, and never more of it than a context can take."""

import json
import math
from collections.abc import Mapping, Sequence, Set
from itertools import islice
from typing import Any

from ...edge import DELETE

MAX_VALUE_CHARS = 16_000
BRIEF_CHARS = 300
MAX_LISTED = 20


def plain(value: Any) -> Any:
    """JSON data. What JSON lacks becomes text, so this is for reading and does not round-trip."""
    if value is DELETE:
        return "<deleted>"
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()  # no transport carries a lone surrogate
    if isinstance(value, int):
        return value if value.bit_length() < 4096 else hex(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(map(plain, value), key=lambda item: (type(item).__name__, str(item)))
    if isinstance(value, Sequence):
        return [plain(item) for item in value]
    if hasattr(value, "dtype"):
        return plain(value.tolist()) if value.size <= 1000 else f"<{value.dtype} array of shape {value.shape}>"
    return str(value)


def dumps(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False)


def brief(value: Any, chars: int = BRIEF_CHARS) -> Any:
    """The value if it is short, else its beginning as text."""
    data = plain(value)
    text = data if isinstance(data, str) else dumps(data)
    return data if len(text) <= chars else f"{text[:chars]}… <cut from {len(text):,} characters>"


def page(value: Any, offset: int) -> dict[str, Any]:
    """As much of a text, list or dict as fits, from `offset` on. `next_offset` is there if more follows."""
    if isinstance(value, Set):
        value = plain(value)
    shown: Any
    if isinstance(value, str):
        shown = value[offset : offset + MAX_VALUE_CHARS]
    elif isinstance(value, Mapping):
        shown, room = {}, MAX_VALUE_CHARS
        for key in islice(value, offset, None):
            item = plain(value[key])
            if len(dumps(item)) > MAX_VALUE_CHARS // 2:
                item = brief(item) + " <add this key to the path to read it>"
            room -= len(dumps([plain(key), item]))
            if room < 0 and shown:
                break
            shown[key] = item
    elif isinstance(value, Sequence) and not isinstance(value, bytes):
        shown, room = [], MAX_VALUE_CHARS
        for index in range(offset, len(value)):
            item = plain(value[index])
            if len(dumps(item)) > MAX_VALUE_CHARS // 2:
                item = brief(item) + f' <add "{index}" to the path to read it>'
            room -= len(dumps(item)) + 2
            if room < 0 and shown:
                break
            shown.append(item)
    else:
        return {"value": brief(value, MAX_VALUE_CHARS)}
    end = offset + len(shown)
    return {"value": plain(shown)} | ({"next_offset": end, "length": len(value)} if end < len(value) else {})
