"""The rules for names of flows, branches and devices, for patterns, and for the keys of a path."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import date
from fnmatch import fnmatchcase
from typing import Any
from uuid import UUID

from .errors import InvalidValue
from .limits import MAX_NAME_BYTES
from .values import encode, plain_scalar, show

MAIN = "main"
FLEET_FLOW = "flowstate:fleet"
"""Holds the revocations. Only the fleet key writes to it, every member reads it, and no listing shows it."""

_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]+")
_WILDCARD = re.compile(r"[*?[]")
# No two keys of these types are equal in Python unless they are the same value; 1, 1.0 and True would collide.
_KEY_TYPES = frozenset({str, int, bytes, type(None), UUID, date})


def is_name(name: object) -> bool:
    return type(name) is str and _NAME.fullmatch(name) is not None and len(name.encode()) <= MAX_NAME_BYTES


def check_name(name: str, what: str) -> str:
    if not is_name(name):
        raise InvalidValue(
            f"{show(name)} cannot be a {what}: use text of 1 to {MAX_NAME_BYTES} bytes without control characters"
        )
    return name


def check_flow_name(name: str) -> str:
    if check_name(name, "flow name") == FLEET_FLOW:
        raise InvalidValue(f"the flow name {name!r} is reserved")
    return name


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def literal_start(pattern: str) -> str:
    """What every name that matches starts with."""
    return _WILDCARD.split(pattern, maxsplit=1)[0]


def is_key(key: Any, depth: int = 0) -> bool:
    """Whether `key` can be a step of a path. A dict with any other key is stored as one value."""
    return type(key) in _KEY_TYPES or (type(key) is tuple and depth < 4 and all(is_key(k, depth + 1) for k in key))


def plain_key(key: Any, depth: int = 0) -> Any:
    """A key or path with numpy's integers and strings as Python's, which a dict takes for the same keys."""
    if type(key) is tuple:
        return tuple([plain_key(step, depth + 1) for step in key]) if depth <= 4 else key
    return key if type(key) in _KEY_TYPES else plain_scalar(key)


def with_plain_keys(value: dict[Any, Any]) -> dict[Any, Any] | None:
    """The dict with steps of a path for its keys, or None if it must be stored as one value."""
    if all(map(is_key, value)):
        return value
    plain = {plain_key(key): item for key, item in value.items()}
    return plain if all(map(is_key, plain)) else None


def key_order(key: Any) -> tuple[int, Any]:
    """Dicts are read in this order, which depends on the keys alone and so is the same on every replica."""
    return (0, key) if type(key) is str else (1, key) if type(key) is int else (2, encode(key))
