"""What makes two calls the same call: their arguments, and the instance or closure that they are made on."""

import dis
import functools
import hashlib
import inspect
import logging
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from secrets import token_hex
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from ...edge import AsyncFlow, Flow

MAX_OWNER_PARTS = 10_000  # of one object; a larger one is the same only as itself
MAX_OWNER_DEPTH = 12
MAX_HELD_OBJECTS = 256
_REMEMBERED_DEPTH = 2
_OPAQUE = "?"  # starts the digest of what cannot be looked into, such as an open connection, or holds such a thing
_HEAP_TYPE = 1 << 9

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event, threading.Semaphore)


def fingerprint(value: object) -> str:
    """Equal for equal arguments in every process, before and after they are stored. A repr is not."""
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{fingerprint(k)}:{fingerprint(v)}" for k, v in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "set(" + ",".join(sorted(map(fingerprint, value))) + ")"
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}(" + ",".join(map(fingerprint, value)) + ")"
    if type(value) is int:
        return hex(value)
    if type(value) is datetime:  # a flow keeps the offset, and not the zone
        return value.isoformat()
    if _is_array(value):
        array: Any = value
        if array.dtype.names:  # the bytes between its fields are not stored
            return "fields" + fingerprint([(name, array[name]) for name in array.dtype.names])
        return f"{array.dtype}{array.shape}{_hash(array.tobytes())}"
    return ascii(value)


def _is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return type(value).__module__.startswith("numpy") and isinstance(value, (numpy.ndarray, numpy.generic))  # type: ignore[union-attr]


def _hash(data: str | bytes) -> str:
    return hashlib.sha256(data if isinstance(data, bytes) else data.encode(errors="surrogatepass")).hexdigest()[:32]


@dataclass(frozen=True)
class Owner:
    """The function, with its instance, its closure's variables and a partial's positional arguments."""

    kind: str
    """The instance's class, or empty."""
    digest: str
    holds_data: bool
    """Whether any text or number went into the digest, which must then not be stored as it is."""


def owner_of(function: Callable[..., Any], receiver: object | None) -> Owner:
    """`receiver` is the first argument of a method that was decorated in its class's body."""
    held: list[object] = []
    while isinstance(function, functools.partial):
        held += function.args
        function = function.func
    bound_to = getattr(function, "__self__", None)
    if inspect.ismethod(function):
        function, receiver = function.__func__, bound_to
    elif inspect.isbuiltin(function):
        receiver = None if isinstance(bound_to, ModuleType) else bound_to
    elif not isinstance(function, FunctionType | type):
        function, receiver = type(function).__call__, function
    reader = _Reader()
    parts = [reader.read(part, 0) for part in (function, receiver, *held)]
    kind = "" if receiver is None else (receiver if isinstance(receiver, type) else type(receiver)).__name__
    return Owner(kind, _hash(",".join(text for text, _ in parts)), any(data for _, data in parts))


_Reading = tuple[str, bool]  # a digest, and whether any text or number went into it


class _FirstReadings:
    """A call changes its instance, and a replay does not. So an object counts as this process first saw it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._weak: dict[int, tuple[object, _Reading]] = {}
        self._held: OrderedDict[int, tuple[object, _Reading]] = OrderedDict()  # kept alive, so that no id is reused

    def get(self, value: object) -> _Reading | None:
        with self._lock:
            if id(value) in self._held:
                self._held.move_to_end(id(value))
            found = self._weak.get(id(value)) or self._held.get(id(value))
        return found[1] if found else None

    def put(self, value: object, reading: _Reading) -> None:
        key, weak = id(value), self._weak
        with self._lock:
            try:
                weak[key] = weakref.ref(value, lambda _: weak.pop(key, None)), reading
            except TypeError:  # a list or a dict
                self._held[key] = value, reading
                if len(self._held) > MAX_HELD_OBJECTS:
                    self._held.popitem(last=False)


_first = _FirstReadings()


class _TooLarge(Exception):
    pass


class _Reader:
    def __init__(self) -> None:
        self._parts = 0
        self._open: set[int] = set()

    def read(self, value: Any, depth: int) -> _Reading:
        self._parts += 1
        if value is None or type(value) in (bool, int, float, str, bytes):
            return _hash(fingerprint(value)), value is not None and type(value) is not bool
        if id(value) in self._open:
            return "cycle", False
        if isinstance(value, FunctionType):  # its variables may be bound anew, so it is read each time
            return self._inside(value, depth)
        if known := _first.get(value):
            return known
        parts = self._parts
        try:
            reading = self._inside(value, depth)
        except Exception:  # it is too large, or a proxy that refuses to be looked into
            if depth > 0:
                raise
            self._parts, reading = parts, (token_hex(16), False)
        if depth == 0 and reading[0].startswith(_OPAQUE):
            reading = token_hex(16), False  # another may differ just there, so it is the same only as itself
        if depth < _REMEMBERED_DEPTH:
            _first.put(value, reading)
        return reading

    def _inside(self, value: Any, depth: int) -> _Reading:
        if depth > MAX_OWNER_DEPTH or (depth and self._parts > MAX_OWNER_PARTS):
            raise _TooLarge
        self._open.add(id(value))
        try:
            label, children, ordered = _contents(value)
            if children is None:
                return _OPAQUE + label, False
            below = depth if isinstance(value, FunctionType | CellType) else depth + 1
            readings = [self.read(child, below) for child in children]
        finally:
            self._open.discard(id(value))
        texts = [text for text, _ in readings]
        digest = _hash(f"{label}({','.join(texts if ordered else sorted(texts))})")
        return _OPAQUE * any(text.startswith(_OPAQUE) for text in texts) + digest, any(data for _, data in readings)


def _contents(value: Any) -> tuple[str, list[Any] | None, bool]:
    """What it is, what it holds if that can be read, and whether their order counts."""
    kind = type(value)
    if isinstance(value, FunctionType):
        code = value.__code__
        body = _code_text(code) if code.co_name == "<lambda>" else ""
        # A variable that the function assigns is read as a cell, and so counts with its first value.
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        variables = [cell if name in _assigned(code) else _content(cell) for name, cell in cells]
        return f"{value.__module__}.{value.__qualname__}{body}", variables, True
    if isinstance(value, CellType):
        return "cell", [_content(value)], True
    if isinstance(value, type | ModuleType):
        return value.__name__, [], True
    if inspect.ismethod(value) or inspect.isbuiltin(value):
        return value.__name__, [value.__self__], True
    if isinstance(value, functools.partial):
        return "partial", [value.func, value.args, value.keywords], True
    if isinstance(value, Flow | AsyncFlow):
        return f"flow {value.name}", [], True
    if isinstance(value, (logging.Logger, *_LOCKS)) or kind.__module__.startswith(("flowstate.", "asyncio.")):
        return kind.__name__, [], True  # machinery, which says nothing of whose call it is
    if isinstance(value, dict):
        return "dict", list(value.items()), False
    if isinstance(value, list | tuple | deque | set | frozenset):
        return kind.__name__, list(value), not isinstance(value, set | frozenset)
    if _is_array(value):
        return "array", [value.tolist() if value.dtype.hasobject else fingerprint(value)], True
    slots = [name for base in kind.__mro__ for name, slot in vars(base).items() if inspect.ismemberdescriptor(slot)]
    written_in_python = all(base is object or base.__flags__ & _HEAP_TYPE for base in kind.__mro__)
    if written_in_python and (hasattr(value, "__dict__") or hasattr(kind, "__slots__")):
        fields = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
        return f"{kind.__name__}{sorted(map(str, fields))}", [fields[name] for name in sorted(fields, key=str)], True
    shown = repr(value)
    return kind.__name__, None if " at 0x" in shown else [shown], True


def _content(cell: CellType) -> object:
    with suppress(ValueError):  # it is not bound yet
        return cell.cell_contents
    return None


@functools.lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> frozenset[str]:
    return frozenset(one.argval for one in dis.get_instructions(code) if one.opname == "STORE_DEREF")


def _code_text(code: CodeType) -> str:
    """Lambdas share one name, so they are told apart by what they do."""
    constants = [_code_text(one) if isinstance(one, CodeType) else fingerprint(one) for one in code.co_consts]
    return f"{code.co_code.hex()}{code.co_names}{constants}"
