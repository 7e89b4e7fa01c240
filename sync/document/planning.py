"""From a delta to operations, given the state that its writer had read. Anything impossible is refused here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...proto import values
from ...proto.errors import Evicted, InsufficientShare, InvalidValue, LimitExceeded
from ...proto.limits import INLINE_VALUE_BYTES, MAX_BODY_BYTES, MAX_DEPTH, MAX_EDITED_VERSIONS, MAX_RECORDS
from ...proto.names import is_key, key_order, plain_key, with_plain_keys
from ...proto.records import Kind, Operation, is_amount, is_reference, read_reference
from ...proto.tensors import patchable
from ...proto.values import Path, plain_scalar, show, show_path
from ..graph.ancestry import GENERATION
from . import reading
from .cells import EMPTY, EMPTY_SET, TEXTS, UNWRITTEN, Cell, Shape
from .combining.planning import Owner, patch_records, progress_record, stock_records
from .combining.progress import scale_of
from .delta_checks import too_many_records
from .deltas import (
    DELETE,
    Add,
    Advance,
    Allot,
    Append,
    Atomic,
    Discard,
    Give,
    Increment,
    Insert,
    Max,
    Min,
    Move,
    Patch,
    Remove,
    Spend,
    Stored,
    Text,
)
from .replay import Replay
from .routes.editing import Editors
from .source import ValueSource
from .text.diff import close_splices
from .text.words import by_words

_NONE, _EMPTY_LIST = values.encode(None), values.encode([])
_MAX_EDIT_BYTES = 1 << 20
_WHOLE = frozenset({str, int, float, bool, bytes, type(None), list, tuple})  # they replace whatever is there
_SET = Kind.SET
_NAMED = Shape.DICT, Shape.STOCK, Shape.PROGRESS
_MAX_PLANNED = MAX_RECORDS + MAX_DEPTH  # the marks of the dicts that are being walked may yet be taken back
_KEY_TYPES = "str, int, bytes, None, UUID, date, or a tuple of those"


def as_path(key: Any) -> Path:
    path: Path = plain_key(key if type(key) is tuple else (key,))
    if not path or not all(map(is_key, path)):
        raise InvalidValue(f"{show(key)} cannot be a path: each key must be a {_KEY_TYPES}")
    return path


def plan(
    root: Cell,
    delta: Mapping[Any, Any],
    source: ValueSource,
    owner: Owner,
    editors: Editors,
) -> list[Operation]:
    if type(delta) is not dict and not isinstance(delta, Mapping):
        raise InvalidValue(f"a delta is a dict of changes, not a {type(delta).__name__}")
    planner = _Planner(source, editors, owner)
    started: set[Any] = set()
    applied = 0
    for key, value in delta.items():
        if type(key) is not str:
            path = as_path(key)
        elif type(value) in _WHOLE:
            planner.emit(_SET, path := (key,), values.encode(value, path))
            started.add(key)
            continue
        else:
            path = (key,)
        if path[0] in started:  # so it must see what the earlier entries did
            replay = Replay(source, root)
            replay.apply(UNWRITTEN, map(planner.as_assignment, planner.operations[applied:]))
            root, applied = replay.root(), len(planner.operations)
        started.add(path[0])
        planner.write(root, path, value)
    return planner.operations


def _only_its_keys(cell: Cell) -> bool:
    """Whether nothing would be left of a dict without its keys, as after a deletion that they outlived."""
    return all(write is None if shape is Shape.DICT else shape is Shape.DELETED for shape, write in cell.options())


class _Planner:
    def __init__(self, source: ValueSource, editors: Editors, owner: Owner) -> None:
        self._owner = owner
        self._editors = editors
        self.operations: list[Operation] = []
        self._source = source
        self._inline_bytes = 0
        self._texts: dict[Path, bytes] = {}

    def as_assignment(self, operation: Operation) -> Operation:
        """Text operations need their node's id, which does not exist yet."""
        return (
            Operation(Kind.SET, operation.path, self._texts[operation.path]) if operation.kind in TEXTS else operation
        )

    def write(self, root: Cell, path: Path, value: Any) -> None:
        if len(path) == 1:
            self._assign(root.children.get(path[0], EMPTY), path, value, True)
            return
        cell = root
        for depth, key in enumerate(path[:-1], 1):
            cell = cell.children.get(key, EMPTY)
            if not self._holds(cell, path[:depth], Shape.DICT, path):
                if value is DELETE or type(value) is Discard:
                    return
                self.emit(Kind.DICT, path[:depth])
        child = cell.children.get(path[-1], EMPTY)
        if value is DELETE and cell.shown == 1 and child.visible and _only_its_keys(cell):
            self.emit(Kind.DICT, path[:-1])
        self._assign(child, path, value, named=True)

    def emit(self, kind: Kind, path: Path, value: bytes = b"") -> None:
        """Stops as soon as the node is certain to be too large. `Body` makes the exact check."""
        self.operations.append(tuple.__new__(Operation, (kind, path, value)))  # at half the cost of `Operation`
        if (size := len(value)) <= INLINE_VALUE_BYTES:
            self._inline_bytes += size
        if len(self.operations) > _MAX_PLANNED:
            raise too_many_records()
        if self._inline_bytes > MAX_BODY_BYTES:
            raise LimitExceeded(f"one update writes too many bytes of records; the limit is {MAX_BODY_BYTES}. Split it")

    def _assign(self, cell: Cell, path: Path, value: Any, named: bool) -> bool:
        """Returns whether the result relies on something that is there already."""
        kind = type(value)
        if value is DELETE:
            if named or cell.visible:
                self.emit(Kind.DELETE, path)
            return False
        if kind is dict and (entries := with_plain_keys(value)) is not None:
            return self._assign_dict(cell, path, entries, named)
        if kind in (Increment, Append, Add, Discard):
            self._accumulate(cell, path, value)
            return cell.visible
        if kind in (Insert, Remove, Move):
            self._holds(cell, path, Shape.LIST, kind)
            for operation in self._editors(cell, path).edit(value):
                self.emit(operation.kind, operation.path, operation.value or b"")
            return cell.visible
        if kind in (Allot, Spend, Give, Max, Min, Advance, Patch):
            change = self._patch if kind is Patch else self._progress if kind in (Max, Min, Advance) else self._stock
            change(cell, path, value)
            return cell.visible
        if kind is Text:
            return self._text(cell, path, plain_scalar(value.text), named)
        plain = value.value if kind is Atomic else value
        data = value.reference if kind is Stored else values.encode(plain, path)
        if not named and self._unchanged(cell, data):
            return True
        if kind is set and len(value) > MAX_RECORDS:
            raise too_many_records()
        elements = sorted(values.encode(element, path) for element in value) if kind is set else None
        if (
            elements is not None
            and all(map(values.is_element, value))
            and all(len(element) <= INLINE_VALUE_BYTES for element in elements)
        ):
            self.emit(Kind.SET, path, EMPTY_SET)
            for element in elements:
                self.emit(Kind.ADD, path, element)
        else:
            self.emit(Kind.SET, path, data)
        return False

    def _assign_dict(self, cell: Cell, path: Path, value: dict[Any, Any], named: bool) -> bool:
        if len(path) >= MAX_DEPTH:
            raise LimitExceeded(f"the dict at {show_path(path[:6])}… is over {MAX_DEPTH} levels deep, or holds itself")
        if any(write.kind is Kind.LIST for write in cell.writes):  # its items are no keys of the dict
            self.emit(Kind.DELETE, path)
            cell = EMPTY
        mark = len(self.operations)
        self.emit(Kind.DICT, path)
        keeps = False
        for key, item in value.items():
            keeps |= self._assign(cell.children.get(key, EMPTY), (*path, key), item, named=False)
        for key in sorted((key for key, child in cell.children.items() if key not in value), key=key_order):
            self.emit(Kind.DELETE, (*path, key))
        is_same = not named and len(self.operations) == mark + 1 and cell.total is None
        if is_same and [one.shape for one in cell.options()] == [Shape.DICT]:
            self.operations.pop()
            return True
        if keeps:
            self.operations[mark] = Operation(Kind.KEEP, path, b"")
        return keeps

    def _unchanged(self, cell: Cell, data: bytes) -> bool:
        options = cell.options()
        if len(options) != 1 or options[0].shape is Shape.DICT:
            return False
        patches = cell.total.patches if cell.total else {}
        if any(one.contested or cell.was_replaced(one) or layout != patchable(data) for layout, one in patches.items()):
            return False
        write = options[0].write
        if write and write.kind is Kind.LIST:
            if cell.suspect or is_reference(data):
                return False
            write = None
        if is_reference(data):  # equal content has the same chunks
            return write is not None and write.value == data
        if write and write.value and cell.total is None and cell.items is None and cell.members is None:
            if is_reference(write.value) and read_reference(write.value).size != len(data):
                return False
            # The order of keys is compared too, since it comes back.
            return self._source.value(write.value) == data
        return reading.equal(reading.read(cell, self._source), values.decode(data))

    def _holds(self, cell: Cell, path: Path, shape: Shape, purpose: type | Path) -> bool:
        """Whether the cell holds this shape, or else nothing or None. Raises if it holds something else."""
        options = cell.options()
        for option in options:
            if option.shape is shape:
                return True
        if all(option.shape is Shape.DELETED or (option.write and option.write.value == _NONE) for option in options):
            return False
        held = options[0].shape.value if options[0].shape in _NAMED else type(reading.read(cell, self._source)).__name__
        whole = (
            " that was stored as one value"
            if held == shape.value
            else f", not a {'finite ' * (held == 'float')}{shape.value}"
        )
        remedy = "Delete" if shape is Shape.STOCK else "Assign"
        doing = f"apply {purpose.__name__}" if isinstance(purpose, type) else f"write {show_path(purpose)}"
        raise InvalidValue(f"cannot {doing}: {show_path(path)} holds a {held}{whole}. {remedy} it first")

    def _numpy_number(self, cell: Cell, path: Path) -> bytes | None:
        """The numpy number that the cell holds, encoded as Python's, since the format adds only to those.

        Devices that increment it concurrently assign equal values, so all of their increments count.
        """
        options = cell.options()
        stored = [write.value for shape, write in options if shape is Shape.VALUE and write and write.value]
        if not any(is_amount(plain_scalar(values.decode(one))) for one in stored if not is_reference(one)):
            return None
        found = [plain_scalar(reading.read_option(cell, option, self._source)) for option in options]
        if not all(reading.equal(one, found[0]) for one in found):
            raise InvalidValue(
                f"cannot apply Increment: {show_path(path)} is in conflict, and one side is a numpy number. "
                "Resolve it first"
            )
        return values.encode(found[0])

    def _accumulate(self, cell: Cell, path: Path, change: Increment | Append | Add | Discard) -> None:
        items: tuple[Any, ...]
        if isinstance(change, Increment):
            amount = plain_scalar(change.amount)
            if not is_amount(amount):
                raise InvalidValue(
                    f"cannot increment {show_path(path)} by {show(amount)}: use an int or a finite float"
                )
            kind, shape, items, empty = Kind.INCREMENT, Shape.NUMBER, (amount,), b""
        elif isinstance(change, Append):
            kind, shape, items, empty = Kind.APPEND, Shape.LIST, change.items, _EMPTY_LIST
        else:
            kind = Kind.ADD if isinstance(change, Add) else Kind.DISCARD
            shape, items, empty = Shape.SET, change.items, EMPTY_SET
        if kind is Kind.INCREMENT and (start := self._numpy_number(cell, path)) is not None:
            self.emit(Kind.SET, path, start)
        elif not self._holds(cell, path, shape, type(change)):
            if kind is Kind.DISCARD:
                return
            if not items:
                self.emit(Kind.SET, path, empty)
            elif cell.visible:
                self.emit(Kind.DELETE, path)
        for item in items:
            plain = item.value if type(item) is Atomic else item
            data = item.reference if type(item) is Stored else values.encode(plain, path)
            if len(data) > INLINE_VALUE_BYTES and kind is not Kind.APPEND:
                raise LimitExceeded(f"an element or amount for {show_path(path)} is over {INLINE_VALUE_BYTES} bytes")
            if shape is Shape.SET and not values.is_element(values.decode(data)):
                raise InvalidValue(f"a {type(item).__name__} cannot be an element of the set at {show_path(path)}")
            self.emit(kind, path, data)
            if kind is Kind.DISCARD and cell.members:
                for twin in sorted(cell.members.equal_to(data) - {data}):
                    self.emit(kind, path, twin)

    def _stock(self, cell: Cell, path: Path, change: Any) -> None:
        records = stock_records(change, path, self._owner)
        if not self._holds(cell, path, Shape.STOCK, type(change)):
            if type(change) is not Allot:
                raise InsufficientShare(f"the state that was read has no stock at {show_path(path)}: none is allotted")
            if cell.visible:
                self.emit(Kind.DELETE, path)
        for kind, data in records:
            self.emit(kind, path, data)

    def _progress(self, cell: Cell, path: Path, change: Any) -> None:
        kind, data = progress_record(change, path)
        scale, _ = scale_of(kind, data)
        options, total = cell.options(), cell.total
        starts = [write.value for _, write in options if write and write.value and write.kind is Kind.SET]
        if not (scale in total.progress if total else any(map(scale.place, starts))):
            if total or not all(shape is Shape.DELETED or (one and one.value == _NONE) for shape, one in options):
                fault = "was changed in another way" if total else "holds a value that does not compare with it"
                raise InvalidValue(f"cannot apply {show(change)}: {show_path(path)} {fault}. Assign it first")
            if cell.visible:
                self.emit(Kind.DELETE, path)
        self.emit(kind, path, data)

    def _patch(self, cell: Cell, path: Path, change: Any) -> None:
        write = cell.options()[0].write if cell.visible else None
        made_on = write.position & GENERATION if write and write.position != UNWRITTEN else 0
        try:
            layout = patchable(self._source.head(write.value)) if write and write.value else None
        except Evicted:  # an earlier patch of this array tells its layout too
            patches = cell.total.patches.values() if cell.total and len(cell.writes) == 1 else ()
            if len(known := [one.layout for one in patches if one.made_on == made_on]) != 1:
                raise
            layout = known[0]
        if layout is None:
            raise InvalidValue(f"cannot apply Patch: {show_path(path)} holds no array of numbers. Assign one first")
        for data in patch_records(change, path, layout, made_on):
            self.emit(Kind.PATCH, path, data)

    def _text(self, cell: Cell, path: Path, text: str, named: bool) -> bool:
        if type(text) is not str:
            raise InvalidValue(f"Text at {show_path(path)} takes a str, not a {type(text).__name__}")
        data = self._texts[path] = values.encode(text, path)
        options = cell.options()
        shown = options[0].write if options else None
        if shown is not None and shown.kind in TEXTS:
            if not named and self._unchanged(cell, data):
                return True
            versions = [write for write in cell.writes if write.first == shown.first and write.value is not None]
            old = reading.read(cell, self._source)
            few = max(len(versions), len(shown.hidden)) <= MAX_EDITED_VERSIONS
            editable = type(old) is str and few and not shown.unmerged
            if editable and (changes := close_splices(old, text)) is not None:
                hidden = sorted(map(self._source.id_of, shown.hidden))
                edited = sorted(self._source.id_of(write.position) for write in versions)
                splices = [list(splice) for splice in by_words(old, text, changes)]
                edit = values.encode([shown.first, edited, splices, hidden, True])
                if len(edit) <= _MAX_EDIT_BYTES:
                    self.emit(Kind.EDIT, path, edit)
                    return False
        self.emit(Kind.TEXT, path, data)
        return False
