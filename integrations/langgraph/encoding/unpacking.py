"""Builds values from what `packing`, or LangGraph's own serializer, stored: the value, or an error that names it."""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import msgpack
import numpy as np
from langgraph.checkpoint.serde.types import _DeltaSnapshot, _TranscriptRef
from langgraph.types import Send
from pydantic import BaseModel, ValidationError

from ....edge import FlowStateError, InvalidValue
from . import packing
from .classes import Classes, TypeNotAllowed
from .likeness import MESSAGES, message_of


def _hashable(value: Any) -> Any:
    """LangGraph's serializer stored a tuple as a list, also in a set or as a key."""
    return tuple(map(_hashable, value)) if type(value) is list else value


def _with_tuple_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    return {_hashable(key): value for key, value in pairs}


class Unpacker:
    """Raises TypeNotAllowed or InvalidValue for a class, and ValueError or TypeError for bytes that make no sense."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes

    def unpack(self, data: bytes, **options: Any) -> Any:
        try:
            return msgpack.unpackb(
                data, ext_hook=self._object, strict_map_key=False, unicode_errors="surrogatepass", **options
            )
        except TypeError as error:
            if options or "unhashable" not in str(error):
                raise
            return self.unpack(data, object_pairs_hook=_with_tuple_keys)

    def _object(self, code: int, data: bytes) -> Any:
        fields = self.unpack(data)
        if code == packing.SNAPSHOT:
            return _DeltaSnapshot(fields)
        if code == packing.TRANSCRIPT:
            return _TranscriptRef(*fields)
        if code == packing.BIG_INT:
            return int(*fields)
        if code in (packing.ARRAY, packing.SCALAR):
            dtype, shape, order, raw = fields
            array = np.ndarray(shape, _dtype(dtype), bytearray(raw), order=order)
            return array if code == packing.ARRAY else array[()]
        module, name, content, *rest = fields
        cls = self._classes.find(module, name)
        try:
            return self._build(code, cls, content, rest)
        except FlowStateError:
            raise
        except Exception as error:  # the class's own code has run
            raise InvalidValue(f"a stored {module}.{name} does not fit that class as it is now: {error}") from error

    def _build(self, code: int, cls: Any, content: Any, rest: list[Any]) -> Any:
        if code == packing.PYDANTIC_2:
            return _model(cls, content, rest[:1] == [packing.AS_THEY_WERE], *rest[1:])
        if code == packing.ARGUMENT:
            return cls(map(_hashable, content)) if cls in (set, frozenset) else cls(content)
        if code == packing.ARGUMENTS and cls is defaultdict:
            return defaultdict(self._factory(content[0]), content[1])
        if code == packing.ARGUMENTS and cls is Send:
            return Send(content[0], content[1], timeout=content[2] if content[2:] else None)
        if code == packing.ARGUMENTS:
            return cls(*content)
        if code == packing.KEYWORDS and dataclasses.is_dataclass(cls):
            return _dataclass(cls, content)
        if code in (packing.KEYWORDS, packing.PYDANTIC_1):
            return cls(**content)
        if code == packing.METHOD:
            if cls is not datetime or rest[0] != "fromisoformat":
                raise TypeNotAllowed(f"a stored value names the method {cls.__name__}.{rest[0]}, which is never called")
            zone, fold = rest[1:] or (None, 0)
            time = datetime.fromisoformat(content).replace(fold=fold)
            return time.replace(tzinfo=ZoneInfo(zone)) if zone else time
        if code == packing.SUBCLASS:
            return _subclass(cls, content, *rest)
        raise ValueError(f"unknown extension type {code}")

    def _factory(self, name: Any) -> Any:
        return self._classes.find(*name) if type(name) is list else name and packing.FACTORIES[name]


def _dtype(description: Any) -> Any:
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of Python objects")
    return dtype


def _model(cls: type[BaseModel], fields: dict[str, Any], as_they_were: bool, unset: Sequence[str] = ()) -> BaseModel:
    """Validators may change a value each time that they run, so they run only if the fields no longer fit."""
    is_whole = fields.keys() >= cls.model_fields.keys()
    if cls in MESSAGES and is_whole and len(fields) == len(cls.model_fields):
        return message_of(cls, fields)
    lacking = [field for name, field in cls.model_fields.items() if name not in fields]
    has_room = fields.keys() <= cls.model_fields.keys() or cls.model_config.get("extra") == "allow"
    fits = has_room and not any(field.is_required() for field in lacking)
    if fits and as_they_were:
        return cls.model_construct(_fields_set=fields.keys() - unset, **fields)
    try:
        given = fields["root"] if as_they_were and cls.__pydantic_root_model__ else fields
        return cls.model_validate(given, by_name=True)
    except ValidationError as error:
        # `model_dump` gave names where the class takes aliases, or redaction put a text in place of a number.
        if fits and is_whole and not any(type(value) in (dict, list) and value for value in fields.values()):
            return cls.model_construct(**fields)
        reasons = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise ValueError("; ".join(reasons)) from None  # pydantic's message would quote the values


def _dataclass(cls: Any, stored: dict[str, Any]) -> Any:
    fields = {field.name: field for field in dataclasses.fields(cls)}
    if unknown := stored.keys() - fields.keys():
        raise ValueError(f"it has no field {min(unknown)!r}")
    try:
        built = cls(**{name: value for name, value in stored.items() if fields[name].init})
    except Exception:
        if stored.keys() != fields.keys():
            raise
        built = cls.__new__(cls)  # its `__init__` takes other arguments than its fields
    for name, value in stored.items():  # `__post_init__` may have changed them a second time
        object.__setattr__(built, name, value)
    return built


def _subclass(cls: Any, plain: Any, attributes: dict[str, Any]) -> Any:
    base: Any = OrderedDict if issubclass(cls, OrderedDict) else type(plain)
    if base in (list, dict, OrderedDict, set):
        built = base.__new__(cls)
        base.__init__(built, plain)
    else:
        built = base.__new__(cls, plain)
    if attributes:
        vars(built).update(attributes)
    return built
