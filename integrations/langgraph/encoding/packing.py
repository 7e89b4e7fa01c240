"""Values as msgpack, in the extension types of LangGraph's serializer, but with nothing turned into something else.

An object is an extension that holds (module, class name, content), and its code says how to build it.
"""

import dataclasses
import inspect
import re
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import datetime
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

import msgpack
import numpy as np
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.types import _DeltaSnapshot, _TranscriptRef, _TranscriptWrite
from langgraph.types import Send
from pydantic import BaseModel

from .classes import Classes, TypeNotAllowed, name_of

ARGUMENT, ARGUMENTS, KEYWORDS, METHOD, PYDANTIC_1, PYDANTIC_2, ARRAY, SNAPSHOT, TRANSCRIPT = range(9)  # LangGraph's
SUBCLASS, BIG_INT, SCALAR = range(32, 35)
AS_THEY_WERE = "fields"  # marks a model whose fields are stored as they were, and not as `model_dump` gave them
BASES = (str, bytes, int, float, list, tuple, dict, set, frozenset)
FACTORIES = {cls.__name__: cls for cls in (*BASES, bool, Counter, OrderedDict, deque)}

_LANGGRAPHS = jsonplus.JsonPlusSerializer()


class Packer:
    """Raises TypeError for what cannot be stored, and TypeNotAllowed for what could not be read again."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes

    def pack(self, value: Any) -> bytes:
        data: bytes = msgpack.packb(value, default=self._object, strict_types=True, unicode_errors="surrogatepass")
        return data

    def _extension(self, code: int, *fields: Any) -> msgpack.ExtType:
        return msgpack.ExtType(code, self.pack(list(fields)))

    def _named(self, code: int, value: Any, *content: Any) -> msgpack.ExtType:
        return self._extension(code, *self._classes.check(type(value)), *content)

    def _object(self, value: Any) -> Any:
        cls = type(value)
        if isinstance(value, BaseModel):
            return self._model(value)
        if cls in (tuple, set, frozenset):
            return self._named(ARGUMENT, value, list(value))
        if cls in (Counter, OrderedDict):
            return self._named(ARGUMENT, value, dict(value))
        if cls is defaultdict:
            return self._named(ARGUMENTS, value, [self._factory(value.default_factory), dict(value)])
        if cls is deque:
            return self._named(ARGUMENTS, value, [list(value), value.maxlen])
        if cls is int:
            return self._extension(BIG_INT, str(value))
        if cls is datetime:
            zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
            return self._named(METHOD, value, value.isoformat(), "fromisoformat", zone, value.fold)
        if cls is Send:
            return self._named(ARGUMENTS, value, [value.node, value.arg, value.timeout])
        if cls is _DeltaSnapshot:
            return msgpack.ExtType(SNAPSHOT, self.pack(value.value))
        if cls is np.ndarray or isinstance(value, np.generic):
            if value.dtype.hasobject:
                raise TypeError("an array of Python objects: make it a list")
            dtype = np.lib.format.dtype_to_descr(value.dtype)
            code = ARRAY if cls is np.ndarray else SCALAR
            return self._extension(code, dtype, list(value.shape), "C", np.asarray(value).tobytes())
        if isinstance(value, Enum):
            return self._named(ARGUMENT, value, value.value)
        if isinstance(value, BaseException):
            return repr(value)  # LangGraph saves a failed task's error, whatever its class, and shows this text
        if isinstance(value, _TranscriptRef | _TranscriptWrite):
            return self._as_langgraph_does(value)
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self._named(KEYWORDS, value, dict(value._asdict()))
        if dataclasses.is_dataclass(cls):
            _check_attributes(value)
            names = [field.name for field in dataclasses.fields(cls) if hasattr(value, field.name)]
            return self._named(KEYWORDS, value, {name: getattr(value, name) for name in names})
        if base := next((base for base in BASES if isinstance(value, base)), None):
            return self._subclass(value, base)
        if isinstance(value, datetime | np.ndarray) or (isinstance(value, deque) and value.maxlen is not None):
            raise TypeError(f"a {cls.__name__}, which would not come back as it is: convert it to its base class")
        packed = self._as_langgraph_does(value)
        if cls is not re.Pattern:
            self._classes.check(cls)
        return packed

    def _as_langgraph_does(self, value: Any) -> Any:
        return msgpack.unpackb(_LANGGRAPHS.dumps_typed(value)[1])

    def _factory(self, factory: Any) -> Any:
        if factory is None or factory in FACTORIES.values():
            return factory and factory.__name__
        if not isinstance(factory, type):
            raise TypeError(f"a defaultdict of {factory!r}: give it a class, such as list or int, or make it a dict")
        return list(self._classes.check(factory))

    def _subclass(self, value: Any, base: type) -> Any:
        plain = str.__str__(value) if base is str else base(value)
        if name_of(type(value))[0].startswith(("langchain_core.", "langgraph.")):
            return plain  # such as the str of `message.text`, which stands for the plain value
        if isinstance(value, defaultdict) or vars(type(value)).get("__slots__"):
            raise TypeError(f"a {type(value).__name__}, whose state is not all in its items and attributes")
        return self._named(SUBCLASS, value, plain, getattr(value, "__dict__", {}))

    def _model(self, model: BaseModel) -> msgpack.ExtType:
        declared = type(model).model_fields
        fields = {name: value for name, value in vars(model).items() if name in declared and not declared[name].exclude}
        # A patch is applied with `exclude_unset`. Equal messages are stored once, however they were made.
        unset = [] if isinstance(model, BaseMessage) else sorted(fields.keys() - model.model_fields_set)
        marks = [AS_THEY_WERE, unset] if unset else [AS_THEY_WERE]
        try:
            return self._named(PYDANTIC_2, model, fields | (model.__pydantic_extra__ or {}), *marks)
        except TypeNotAllowed:
            if not isinstance(model, BaseMessage):
                raise
            # A provider's client puts its own models there, which the application cannot be asked to know.
            fields |= model.model_dump(include={"additional_kwargs", "response_metadata"})
            return self._named(PYDANTIC_2, model, fields | (model.__pydantic_extra__ or {}), AS_THEY_WERE)
        except TypeError as error:
            # The model may have serializers and validators of its own for such a field.
            dumped = model.model_dump()
            try:
                comes_back = type(model)(**dumped) == model
            except (TypeError, ValueError):
                comes_back = False
            if not comes_back:
                raise TypeError(f"in a {type(model).__name__}: {error}") from error
            return self._named(PYDANTIC_2, model, dumped, "model_validate_json")


def _check_attributes(value: Any) -> None:
    """Only a dataclass's fields are stored, so its other attributes must be ones that it works out from those."""
    cls, fields = type(value), {field.name for field in dataclasses.fields(value)}
    others = [name for name in getattr(value, "__dict__", ()) if name not in fields and not name.startswith("__")]
    lost = [name for name in others if not hasattr(getattr(cls, name, None), "__get__")]  # such as a cached_property
    if lost and not (hasattr(cls, "__post_init__") and inspect.signature(cls).parameters.keys() <= fields):
        raise TypeError(f"a {cls.__name__}, whose attribute {lost[0]!r} would be lost: make it a field")
