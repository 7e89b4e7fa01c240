"""Path patterns, followed one key at a time while a value is walked."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from ...proto.errors import InvalidValue
from ...proto.names import is_key, plain_key
from ...proto.values import Path, show

Rests = frozenset[Path]
"""What is left of each pattern that can still match. The empty one has matched."""


def parse(patterns: Iterable[str | Path]) -> Rests:
    parsed = []
    for pattern in patterns:
        steps = tuple(pattern.split(".")) if type(pattern) is str else plain_key(pattern)
        if type(steps) is not tuple or not steps or not all(map(is_key, steps)) or "" in steps:
            raise InvalidValue(f"{show(pattern)} is not a path: write 'user.*.ssn', or a tuple of keys")
        parsed.append(steps)
    return _opened(parsed)


def after_key(rests: Rests, key: Any) -> Rests:
    if not rests:
        return rests
    whole = _stepped(rests, plain_key(key))
    if not isinstance(key, str) or "." not in key:
        return whole
    for step in key.split("."):  # a flat key such as "user.dob", as logs and traces write them
        rests = rests if () in rests else _stepped(rests, step)
    return whole | rests


def _stepped(rests: Rests, key: Any) -> Rests:
    return _opened(rest if rest[0] == "**" else rest[1:] for rest in rests if rest and _fits(rest[0], key))


def after_item(rests: Rests) -> Rests:
    """A pattern may name a list's items with `*`, or pass over the list."""
    return rests and rests | _opened(rest[1:] for rest in rests if rest[:1] == ("*",))


def _fits(step: Any, key: Any) -> bool:
    if type(step) is not str:
        return type(step) is type(key) and step == key
    if type(key) is int and key.bit_length() <= 64:  # as it would be in JSON
        key = str(key)
    return step in ("*", "**") or (isinstance(key, str) and (key == step or fnmatchcase(key.lower(), step.lower())))


def _opened(rests: Iterable[Path]) -> Rests:
    """`**` may also stand for no key at all, unless it is last."""
    opened = set()
    for rest in rests:
        while rest[:1] == ("**",) and rest[1:]:
            opened.add(rest)
            rest = rest[1:]
        opened.add(("*",) if rest == ("**",) else rest)
    return frozenset(opened)
