"""The filters of a store's search: all that LangGraph's in-memory and SQLite stores match, and a few operators more."""

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ...edge import InvalidValue

Test = Callable[[Any], bool]

_ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_GROUPS = {"$and": all, "$or": any}
_OPERATORS = "$eq", "$ne", *_ORDERINGS, "$in", "$nin", *_GROUPS


def at_key(value: Mapping[Any, Any], key: Any) -> Any:
    """What a dict holds under a key, or None. If it has no such key, dots lead into the dicts below."""
    if key in value or not isinstance(key, str):
        return value.get(key)
    found: Any = value
    for step in key.split("."):
        found = found.get(step) if isinstance(found, Mapping) else None
    return found


def compile_filter(wanted: Any) -> Test:
    """Raises InvalidValue for an operator that is unknown or misused, whatever the store holds."""
    if isinstance(wanted, Mapping):
        tests = [_condition(key, operand) for key, operand in wanted.items()]
        return lambda value: all(test(value) for test in tests) and (bool(tests) or isinstance(value, Mapping))
    if isinstance(wanted, list | tuple):
        tests = list(map(compile_filter, wanted))
        return lambda value: (
            isinstance(value, list | tuple)
            and len(value) == len(tests)
            and all(test(item) for test, item in zip(tests, value, strict=True))
        )
    return lambda value: _equal(value, wanted)


def _condition(key: Any, operand: Any) -> Test:
    if not (isinstance(key, str) and key.startswith("$")):
        test = compile_filter(operand)
        return lambda value: isinstance(value, Mapping) and test(at_key(value, key))
    if key not in _OPERATORS:
        raise InvalidValue(f"unknown filter operator {key!r}; use {', '.join(_OPERATORS)}")
    if key in ("$eq", "$ne"):
        return lambda value: _equal(value, operand) == (key == "$eq")
    if key in _ORDERINGS:
        return lambda value: _ordered(key, value, operand)
    if not isinstance(operand, list | tuple | set):
        raise InvalidValue(f"the filter operator {key} takes a list, not {type(operand).__name__}")
    if key in _GROUPS:
        tests = list(map(compile_filter, operand))
        return lambda value: _GROUPS[key](test(value) for test in tests)
    return lambda value: any(_equal(value, one) for one in operand) == (key == "$in")


def _equal(value: Any, wanted: Any) -> bool:
    return not isinstance(value, np.ndarray) and bool(value == wanted)


def _ordered(name: str, value: Any, operand: Any) -> bool:
    if isinstance(value, str) or isinstance(operand, str):
        with suppress(TypeError, ValueError, OverflowError):  # LangGraph's own store reads "10" as a number
            value, operand = float(value), float(operand)
    try:
        return bool(_ORDERINGS[name](value, operand))
    except (TypeError, ValueError):
        return False
