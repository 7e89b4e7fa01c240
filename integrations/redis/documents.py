"""A flow's state as one JSON text of bounded size."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ...audit import to_json
from ...edge import Evicted, State

MAX_VARIABLE_BYTES = 256 << 10
MAX_STATE_BYTES = 4 << 20
"""Of JSON. Each change writes its flow again, so a long log or a point cloud is named and left out."""
TOO_LARGE, NOT_HERE = "too large", "not here yet"


class _TooLarge(Exception):
    pass


class _Budget:
    """Reads a view only until its JSON is certain to be too long, so that a list of millions costs no more."""

    def __init__(self, size_bytes: int) -> None:
        self._left = size_bytes

    def read(self, value: Any) -> Any:
        self._left -= 2 + (len(value) if isinstance(value, str | bytes) else getattr(value, "size", 0))
        if self._left < 0:
            raise _TooLarge
        if isinstance(value, Mapping):
            get = getattr(value, "view", value.__getitem__)
            return {self.read(key): self.read(get(key)) for key in value}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple):
            if 2 * len(value) > self._left:
                raise _TooLarge
            # Slices that grow, since an item may be a whole scan.
            items: list[Any] = []
            while some := value[len(items) : len(items) + 1 + min(len(items), 255)]:
                items += map(self.read, some)
            return items
        return value


def _text(form: Any) -> str:
    return json.dumps(form, separators=(",", ":"))


def document(state: State) -> tuple[str, bool]:
    """The JSON, and whether a value has yet to reach the aggregator."""
    values, omitted, left = {}, {}, MAX_STATE_BYTES
    for key in state:
        room = min(left, MAX_VARIABLE_BYTES)
        try:
            value = _Budget(room).read(state.view(key))
            if (size_bytes := len(_text(to_json(value)))) > room:
                raise _TooLarge
        except _TooLarge:
            omitted[key] = TOO_LARGE
        except Evicted:
            omitted[key] = NOT_HERE
        except KeyError:  # erased meanwhile, which the feed will tell
            continue
        else:
            values[key], left = value, left - size_bytes
    form = {
        "state": state.id,
        "values": to_json(values),
        "conflicts": [[to_json(key) for key in path] for path in state.conflicts],
        "omitted": to_json(omitted),
    }
    return _text(form), NOT_HERE in omitted.values()
