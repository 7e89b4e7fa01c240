"""A value as a line of text that shows its exact type and bits, with none of the library's code.

The frozen files' expected values are stored in this form, so the spelling of a value must never change.
"""

import hashlib
import json
import math
import struct
from datetime import date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import numpy

from flowstate.edge import DELETE

LONGEST_CHARS = 400


def spelled(value):
    text = _spelled(value, in_order=False)
    if len(text) <= LONGEST_CHARS:
        return text
    return f"{text[:60]}... sha256 {hashlib.sha256(text.encode()).hexdigest()}"


def spelled_values(values):
    return {spelled(key): spelled(value) for key, value in values.items()}


def _spelled(value, in_order):
    """A dict has an order of its own only inside a list or tuple."""
    kind = type(value)
    if value is DELETE:
        return "DELETE"
    if value is None or kind in (bool, int):
        return str(value)
    if kind is float:
        return f"nan({struct.pack('>d', value).hex()})" if math.isnan(value) else repr(value)
    if kind is str:
        return ascii(value)
    if kind is bytes:
        return f"bytes({value.hex()})"
    if kind in (list, tuple):
        return ("[{}]" if kind is list else "({})").format(", ".join(_spelled(item, True) for item in value))
    if kind is set:
        return f"set({', '.join(sorted(_spelled(item, True) for item in value))})"
    if kind is dict:
        items = [f"{_spelled(key, True)}: {_spelled(item, in_order)}" for key, item in value.items()]
        return "{" + ", ".join(items if in_order else sorted(items)) + "}"
    if kind is datetime:
        offset = None if value.tzinfo is None else value.utcoffset() // timedelta(microseconds=1)
        return f"datetime({value.replace(tzinfo=None).isoformat()}, {offset}, {value.fold})"
    if kind in (date, Decimal, UUID):
        return f"{kind.__name__}({value})"
    if kind is numpy.ndarray or isinstance(value, numpy.generic):
        dtype = json.dumps(value.dtype.descr) if value.dtype.names else value.dtype.str
        name = "array" if kind is numpy.ndarray else "scalar"
        return f"{name}({dtype}, {list(value.shape)}, {value.tobytes().hex()})"
    raise TypeError(f"no spelling for a {kind.__name__}")
