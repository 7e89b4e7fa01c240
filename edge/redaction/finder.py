"""What the detectors find in one value."""

from __future__ import annotations

from typing import Any

from ...proto.values import Path
from ...sync.flow.erase.strings import leaves, unpacked, windows
from .walk import Place, Walker

REACH = 4096
"""The longest finding that is seen across the edge of an edit, or of a piece of a large binary value."""
Found = tuple[str, str]
"""A detector's name, and the text that it found."""


class Finder(Walker):
    """It walks a value as a redaction would, and looks into binary data too, since it changes nothing."""

    _found: list[Found]

    def inside(self, value: Any, path: Path = ()) -> list[Found]:
        self._found = []
        self.value(value, path)
        return self._found

    def walk(self, value: Any, place: Place) -> Any:
        if type(value).__module__ == "numpy":
            super().walk(list(leaves(value)), place)
            return value
        return super().walk(value, place)

    def replacement(self, data: str, name: str, place: Place) -> str:
        self._found.append((name, data))
        return data

    def in_bytes(self, data: bytes, place: Place) -> bytes:
        # Read as text, msgpack's length bytes would stick to the numbers that follow them.
        inner = data if place.quoted else unpacked(data)
        if inner is not data:
            self.walk(inner, place._replace(level=0, quoted=1))
            return data
        for text in windows(data, REACH):
            self.in_string(text, place)
        return data
