"""How the versions of a store's item merge, field by field. No I/O.

Each put stores the whole item as one record, so an erasure takes it together with its vectors. In the record every
field names the put that set it, and `seen` says which puts the record knows of. A field that another version has seen
and no longer holds was replaced there; every other field stays (an observed-remove map).
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import msgpack
import numpy as np

from ...edge import DELETE, Candidate
from .merging.reducers import same

MAX_PAST_WRITERS = 64  # if more have come and gone while a device was away, what they replaced shows again
_MAX_COUNT = 1 << 62

Path = tuple[Any, ...]
Put = tuple[int, bytes]  # a count above all that its writer had seen, and the writer


class Field(NamedTuple):
    """A leaf of the item's dicts. With the path (), the item's deletion, whose writer is its node's id."""

    path: Path
    value: Any
    put: Put


class Shown(NamedTuple):
    """What a writer has read or written. Its next put replaces no other field."""

    values: dict[Path, bytes]  # their fingerprints
    ids: frozenset[tuple[Path, Put]]
    was_put: bool = False


def is_record(stored: Any) -> bool:
    match stored:
        case {"value": dict(), "created_at": datetime(), "updated_at": datetime()}:
            return bool(stored["updated_at"].tzinfo and stored["created_at"].tzinfo)
    return False


def put_of(record: Any) -> Put | None:
    """The put that wrote a record."""
    seen = Version.of(Candidate(record, "", "")).seen
    return next(((count, writer) for writer, count in reversed(seen.items())), None)


def _leaves(value: Mapping[Any, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, item in value.items():
        if type(item) is dict and item:
            yield from _leaves(item, (*path, key))
        else:
            yield (*path, key), item


def _spelled(value: Any) -> Any:
    """With all of its content, and equal for equal values. The `repr` of a long array is neither."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, dict | list | tuple):
        return type(value), [_spelled(item) for item in (value.items() if isinstance(value, dict) else value)]
    return (set, sorted(map(ascii, value))) if isinstance(value, set | frozenset) else value


def _fingerprints(value: Mapping[Any, Any]) -> dict[Path, bytes]:
    return {path: hashlib.sha256(ascii(_spelled(leaf)).encode()).digest()[:16] for path, leaf in _leaves(value)}


def _ids(fields: Iterable[Field]) -> frozenset[tuple[Path, Put]]:
    return frozenset((each.path, each.put) for each in fields)


def _is_empty(value: Any) -> bool:
    return type(value) is dict and not value


def _losers(fields: Iterable[Field]) -> Iterator[Field]:
    """Those that cannot be in one value with the fields before them. An empty dict only says that there is a dict."""
    taken: dict[Path, Any] = {}
    dicts: set[Path] = set()
    for each in fields:
        above = [each.path[:depth] for depth in range(len(each.path) + _is_empty(each.value))]
        if not each.path or any(path in taken for path in above):
            yield each
        elif _is_empty(each.value):
            dicts.update(above)
        elif each.path in dicts or not same(taken.setdefault(each.path, each.value), each.value):
            yield each
        else:
            dicts.update(above)


def _value_of(fields: Iterable[Field]) -> dict[Any, Any]:
    value: dict[Any, Any] = {}
    for each in fields:
        inner = value
        for key in each.path[:-1]:
            inner = inner.setdefault(key, {})
        inner.setdefault(each.path[-1], {} if _is_empty(each.value) else each.value)
    return value


@dataclass
class Version:
    """An item as one put left it, or several merged."""

    fields: list[Field] = field(default_factory=list)
    seen: dict[bytes, int] = field(default_factory=dict)

    @classmethod
    def of(cls, side: Candidate) -> "Version":
        if not is_record(side.value):
            return cls([Field((), None, (0, bytes.fromhex(side.node)))])
        record = side.value
        leaves = list(_leaves(record["value"]))
        with suppress(KeyError, TypeError, ValueError, IndexError):  # any member may have written anything
            listed, set_by, seen = msgpack.unpackb(record["puts"][1:])
            puts = [(int(count), bytes(writer)) for count, writer in listed]
            every = [*leaves, *((tuple(path), value) for path, value in record.get("others", ()))]
            fields = [Field(*leaf, puts[number]) for leaf, number in zip(every, set_by, strict=True)]
            _ids(fields)  # raises for a path that is none
            return cls(fields, {bytes(writer): min(int(count), _MAX_COUNT) for writer, count in seen})
        writer = record["updated_at"].isoformat().encode()  # format 1 named no puts
        return cls([Field(*leaf, (0, writer)) for leaf in leaves], {writer: 0})

    @classmethod
    def merged(cls, sides: Sequence[Candidate]) -> "Version":
        versions = list(map(cls.of, sides))
        held = [_ids(version.fields) for version in versions]
        fields: dict[tuple[Path, Put], Field] = {}
        seen: dict[bytes, int] = {}
        for version in versions:
            seen |= {writer: max(count, seen.get(writer, 0)) for writer, count in version.seen.items()}
            for each in version.fields:
                count, writer = each.put
                knowing = (
                    ids for other, ids in zip(versions, held, strict=True) if other.seen.get(writer, -1) >= count
                )
                if all((each.path, each.put) in ids for ids in knowing):
                    fields.setdefault((each.path, each.put), each)
        return cls(list(fields.values()), seen)

    @cached_property
    def hidden(self) -> list[Field]:
        """The fields that lose a conflict for now, to the later put."""
        return list(_losers(sorted(self.fields, key=lambda each: each.put, reverse=True)))

    @cached_property
    def visible(self) -> list[Field]:
        hidden = _ids(self.hidden)
        return [each for each in self.fields if (each.path, each.put) not in hidden]

    @property
    def value(self) -> dict[Any, Any]:
        return _value_of(self.visible)

    def sides(self) -> list[tuple[Any, Put]]:
        """The whole value as each side of its conflicts has it, the visible one first. Empty if there are none."""
        if not self.hidden:
            return []
        rivals = [each for each in self.visible if any(_meet(each.path, other.path) for other in self.hidden)]
        winner = max(rivals or self.visible or self.hidden, key=lambda each: each.put)
        found: list[tuple[Any, Put]] = [(self.value, winner.put)]
        for put in dict.fromkeys(each.put for each in self.hidden):
            own = [each for each in self.hidden if each.put == put]
            rest = [each for each in self.visible if not any(_meet(each.path, other.path) for other in own)]
            value = _value_of(rest + own) if own[0].path else DELETE
            found.append((value, put))
        return found

    def shown(self, *, with_conflicts: bool = False) -> Shown:
        return Shown(_fingerprints(self.value), _ids(self.fields if with_conflicts else self.visible))

    def after(self, value: Mapping[Any, Any], shown: Shown, put: Put) -> tuple["Version", Shown]:
        """The item once a writer that was `shown` part of it has put `value`, and what that writer knows then."""
        leaves, prints = dict(_leaves(value)), _fingerprints(value)
        unchanged = {path for path in leaves if shown.values.get(path) == prints[path]}
        hidden = _ids(self.hidden)
        # Only an edit of what was read passes fields on without meaning them. Any other put means every field.
        if shown.was_put or len(unchanged) == len(leaves) == len(shown.values):
            unchanged &= {each.path for each in self.visible if (each.path, each.put) in shown.ids}
        # Keeping a value whose rivals were shown is a decision too, which other devices must hear of.
        unchanged -= {path for path in unchanged for rival, _ in shown.ids & hidden if _meet(path, rival)}
        kept = [each for each in self.fields if each.path in unchanged or (each.path, each.put) not in shown.ids]
        new = [Field(path, leaf, put) for path, leaf in leaves.items() if path not in unchanged]
        order = {path: at for at, path in enumerate(leaves)}
        fields = sorted(new + kept, key=lambda each: order.get(each.path, len(order)))
        known = _ids(new) | {(path, by) for path, by in shown.ids if path in unchanged}
        return Version(fields, self._seen_with(fields, put)), Shown(prints, known, was_put=True)

    def _seen_with(self, fields: list[Field], put: Put) -> dict[bytes, int]:
        """In the order in which the writers last had a field in the item, and this put last."""
        before, present = ({each.put[1] for each in some} for some in (self.fields, fields))
        past = sorted((writer for writer in self.seen if writer not in present), key=lambda writer: writer in before)
        writers = [*past[-MAX_PAST_WRITERS:], *sorted(present & self.seen.keys())]
        return {writer: self.seen[writer] for writer in writers if writer != put[1]} | {put[1]: put[0]}

    def record(self) -> dict[str, Any]:
        value = self.value
        numbers = {put: number for number, put in enumerate(dict.fromkeys(each.put for each in self.fields))}
        by_path = {each.path: each for each in self.visible}
        main = [by_path[path] for path, _ in _leaves(value)]
        in_value = _ids(main)
        others = [each for each in self.fields if (each.path, each.put) not in in_value]
        puts = list(numbers), [numbers[each.put] for each in main + others], list(self.seen.items())
        # Behind a zero byte, so that the erasure of a number does not find it among these.
        record = {"value": value, "puts": b"\0" + msgpack.packb(puts)}
        return record | ({"others": [[each.path, each.value] for each in others]} if others else {})


def _meet(one: Path, other: Path) -> bool:
    return one[: len(other)] == other[: len(one)]
