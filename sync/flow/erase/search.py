"""Which parts of which nodes an erasure must remove.

A record whose key is erased is skipped, and supersedes nothing. So a key goes only with those of all the records that
it could supersede go too: they are at or below its path, and match whenever it does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ....proto import values
from ....proto.records import LOWERING, Kind, holds_list
from ....proto.value_types.typed_value import TypedValue
from ....proto.values import Path
from ...document.cells import TEXTS
from ...history.open_flow import OpenFlow
from ...history.values import Values
from ..state import State
from .derived import derived
from .stored import Record, content, records
from .strings import Sought
from .texts import TextHistory, Version
from .threads import Threads

_KEY, _VALUE = 0, 1


class Target(NamedTuple):
    position: int
    parts: set[int]
    """Indexes into the body's parts: 2n is the key of record n, and 2n + 1 its value."""
    paths: list[Path]
    """One for each record that matches, in order. Empty for metadata, and for a record that makes no sense."""
    kept: Sequence[Path] = ()
    """The same for each that matches and must stay whole, for the sake of another's record that stays."""


def segment_starts(flow: OpenFlow) -> list[int]:
    return [first for first, _ in flow.held(flow.graph.unseen(flow.tips())).values()]


def locate(
    source: Values,
    *,
    text: str | None = None,
    path: Path | set[Path] | None = None,
    may_erase: Callable[[bytes], bool] | None = None,
) -> list[Target]:
    """The parts that hold `text`, or else those of `path`, or else all. The caller holds the database's lock.

    `may_erase` tells by an author's key whether its records can go. Those that cannot are listed all the same, and the
    keys and discards that supersede them are not, or their values would come back.
    """
    if text is not None:
        found = _holding_or_telling(source, Sought(text), may_erase, Threads())
    elif path is not None:
        found = list(_at(source, path if isinstance(path, set) else {path}))
    else:
        found = [_chosen(record, key=True) for record in records(source.flow)]
    staying = [one for one in found if may_erase and not may_erase(one.author)]
    covering = {one.path[:depth] for one in staying for depth in range(1, len(one.path) + 1)}
    added = {(one.path, one.element) for one in staying if one.kind is Kind.ADD}
    stocked = {one.path for one in staying if one.kind in (Kind.ALLOT, Kind.GIVE)}
    targets: dict[int, Target] = {}
    for one in sorted(found, key=lambda one: (one.position, one.number)):
        keeps_key = one.path in covering and may_erase is not None and may_erase(one.author)
        # Without its value a discard would discard nothing, and a share that another allotted could be spent again.
        is_discard = one.kind is Kind.DISCARD and (one.path, one.element) in added
        if keeps_key and (is_discard or (one.kind in LOWERING and one.path in stocked)):
            target = targets.get(one.position) or Target(one.position, set(), [])
            targets[one.position] = target._replace(kept=[*target.kept, one.path])
        elif parts := {2 * one.number + part for part in one.parts if part == _VALUE or not keeps_key}:
            target = targets.setdefault(one.position, Target(one.position, set(), []))
            target.parts.update(parts)
            target.paths.append(one.path)
    if text is not None or path is not None:
        taken = {(one.position, one.number) for one in found if not may_erase or may_erase(one.author)}
        for record in derived(source, taken, text):
            if not may_erase or may_erase(record.author):
                target = targets.setdefault(record.position, Target(record.position, set(), []))
                target.parts.update(2 * record.number + part for part in _chosen(record, key=True).parts)
    return list(targets.values())


def thread_replacements(
    source: Values, text: str, may_erase: Callable[[bytes], bool], present: State
) -> Iterator[dict[Any, Any]]:
    """The deltas that a LangGraph thread needs in place of the hashes that `locate` takes with a text."""
    threads: Threads[_Chosen] = Threads()
    _holding_or_telling(source, Sought(text), may_erase, threads)
    return threads.replacements(present)


class _Chosen(NamedTuple):
    position: int
    number: int
    author: bytes
    path: Path
    parts: tuple[int, ...]
    kind: Kind | None
    element: bytes | None
    """Of an add or a discard."""


def _chosen(record: Record, key: bool) -> _Chosen:
    parts = (_KEY,) * (key and record.key is not None) + (_VALUE,) * (record.stored is not None)
    kind = record.operation.kind if record.operation else None
    element = record.stored if kind in (Kind.ADD, Kind.DISCARD) else None
    return _Chosen(record.position, record.number, record.author, record.path, parts, kind, element)


def _at(source: Values, paths: set[Path]) -> Iterator[_Chosen]:
    below: dict[Path, list[Path]] = {}
    for path in paths:
        for depth in range(1, len(path)):
            below.setdefault(path[:depth], []).append(path[depth:])
    for record in records(source.flow):
        if record.operation and record.operation.kind is Kind.CLAIMED and record.stored:
            claimed = tuple(values.decode(record.stored))
            if any(claimed[:depth] in paths for depth in range(1, len(claimed))):  # as with a key below the path
                yield _chosen(record, key=False)
        if record.operation is None or not record.path:
            continue
        kind, here, stored = record.operation
        if any(here[:depth] in paths for depth in range(1, len(here))):
            yield _chosen(record, key=True)
        elif here in paths:
            if kind is not Kind.DELETE:
                yield _chosen(record, key=False)
        elif kind is Kind.SET and here in below and stored and not holds_list(stored):
            value = content(source, record)
            if any(_contains(value, rest) for rest in below[here]):
                yield _chosen(record, key=False)


def _contains(value: Any, path: Path) -> bool:
    for key in path:
        value = value.data if type(value) is TypedValue else value
        if type(value) is not dict or key not in value:
            return False
        value = value[key]
    return True


def _holding_or_telling(
    source: Values, sought: Sought, may_erase: Callable[[bytes], bool] | None, threads: Threads[_Chosen]
) -> list[_Chosen]:
    found = {one[:2]: one for one in _holding(source, sought, threads)}
    for one in threads.pieces(sought):
        if _VALUE in one.parts:
            found.setdefault(one[:2], one._replace(parts=(_VALUE,)))
    hashes = list(threads.hashes(lambda one: one[:2] in found and (not may_erase or may_erase(one.author))))
    return list((found | {one[:2]: one for one in hashes}).values())


def _holding(source: Values, sought: Sought, threads: Threads[_Chosen]) -> Iterator[_Chosen]:
    history = TextHistory(source.flow, sought.reach)
    versions: dict[Version, _Chosen] = {}
    holders: set[Version] = set()
    for record in records(source.flow):
        operation = record.operation
        is_named = sought.in_value(record.path if operation else record.key)
        is_thread = record.path[:1] in (("values",), ("events",))
        value = content(source, record) if is_thread or not is_named else None
        if is_thread:
            threads.note(_chosen(record, key=True), record.path, record.stored is None, value)
        if is_named:
            yield _chosen(record, key=True)
            continue
        holds = sought.in_value(value)
        if operation and operation.kind in TEXTS and record.stored:
            version = Version(record.position, record.path)
            if version in holders:  # a node's last text at a path is its version, so this one takes its place
                yield versions[version]
            versions[version] = _chosen(record, key=False)
            if holds:
                holders.add(version)
            whole = values.decode(record.stored) if operation.kind is Kind.EDIT else value
            for passage in history.add(version, operation.kind, whole):
                holders |= history.sources(passage, sought.places)
        elif holds:
            yield _chosen(record, key=False)
    for passage in history.merged(segment_starts(source.flow)):
        holders |= history.sources(passage, sought.places)
    yield from (versions[version] for version in history.built_on(holders))
