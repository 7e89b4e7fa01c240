"""Decides which updates are checkpoints: those after which the variables no longer resemble the last checkpoint's.

The vector of a state is its variables' unit vectors (features.py) side by side. Only the `FOCUS` variables that moved
most are compared, or one changed id would vanish among a thousand that stood still. The cosine of two such vectors is
the mean of their variables' cosines, so an update costs only the variables that it writes.

What is kept in memory is a cache. It is rebuilt from the last checkpoint and the nodes since, so a restart changes no
decision. A checkpoint is a flag that the writer signs: replicas with other settings still agree on every state.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import lt
from typing import Any

from ...proto import values
from ...proto.errors import DamagedCache, FlowStateError, InvalidValue, UsageError
from ...proto.records import Kind, Operation, is_reference
from ...proto.routes import is_item
from ...proto.tensors import patchable
from ...proto.values import Path
from ...sync.document import reading
from ...sync.document.cells import EMPTY_SET, UNWRITTEN, Cell, Shape
from ...sync.document.combining.patches import Patches
from ...sync.document.combining.totals import COMBINING
from ...sync.document.replay import Replay
from ...sync.flow.branch import Branch
from ...sync.graph.ancestry import Heads
from ...sync.history.open_flow import OpenFlow
from ...sync.history.values import IfAbsent, Values
from .recovery import MAX_VARIABLES, OF_SETS, Recovery, Variable, is_variable, variables_of
from .similarity import LOG_ITEMS, LOG_WINDOW, Bag, Embedder, Feature, Tensor, cosine, feature, newest_words

DEFAULT_THRESHOLD = 0.85
FOCUS = 4
NEW_MEMBER = 0.5  # the cosine for a key or element that joins or leaves a collection, so that it takes two
MAX_BRANCHES = 256
_RECOVERED_FLOWS = 16
_SET, _APPEND, _LIST, _PATCH = Kind.SET, Kind.APPEND, Kind.LIST, Kind.PATCH
_LEAVES = tuple, Bag  # the features of values with no variables below them


@dataclass(frozen=True)
class Policy:
    threshold: float = DEFAULT_THRESHOLD
    embedder: Embedder | None = None

    def __post_init__(self) -> None:
        if type(self.threshold) not in (int, float) or not 0 <= self.threshold <= 1:
            raise InvalidValue(f"checkpoint_threshold must be a number from 0 to 1, not {values.show(self.threshold)}")
        if self.embedder is not None and not callable(self.embedder):
            raise InvalidValue("an embedder must be a function from a list of texts to their vectors")


class _Drift:
    """How far one branch has moved since its last checkpoint."""

    def __init__(self, flow: OpenFlow, policy: Policy, anchor: Heads) -> None:
        self.flow, self.policy, self._values = flow, policy, Values(flow, IfAbsent.SKIP)
        self.engine = flow.engine  # replaced whenever past states may read differently
        self.head: Heads | None = None  # the state that this describes; None while a write is under way
        self.now: dict[Path, Feature] = {}
        self.restart(anchor)

    def restart(self, anchor: Heads, root: Cell | None = None) -> None:
        self._anchor = anchor
        self._anchor_root = root
        self._before = dict(self.now)
        self._moved: dict[Variable, float] = {}
        self._costly: dict[Path, tuple[Feature, Feature]] = {}  # compared last, and only if it can still matter
        self.unjudged: dict[Variable, None] = {}  # written since, and not yet compared

    def defer(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            if len(self.unjudged) >= MAX_VARIABLES:
                break
            self.now.clear()
            self.unjudged[variable] = None

    def judge(self, base: Heads, operations: Sequence[Operation]) -> bool:
        root = self.flow.engine.root(base)
        if self._anchor_root is None:
            self._anchor_root = root if base == self._anchor else self.flow.engine.root(self._anchor)
        for path, element in self.unjudged:
            if element is not None:
                self._note_element(path, element, element in (root.at(path).members or ()))
            elif len(path) == 1 or root.at(path[:-1]).visible:
                self._note(path, self._read(root, path))
        self.unjudged.clear()
        last = len(operations) - LOG_WINDOW
        for number, (kind, path, data) in enumerate(operations):
            if data is None or not (path in self.now or is_variable(path)):
                continue
            if number < last and kind is _APPEND and operations[number + LOG_WINDOW][:2] == (kind, path):
                continue
            if kind is _LIST:
                self.unjudged[path, None] = None
            elif len(path) > 1 and is_item(path[-1]):
                continue
            elif kind in OF_SETS:
                self._note_element(path, data, kind is Kind.ADD)
            else:
                self._note(path, self._written(root, kind, path, data))
            if number % 256 == 255 and self._is_far():  # a huge update need not be read to its end
                self.now.clear()
                return True
        while not (far := self._is_far()) and self._costly:
            path, (before, now) = self._costly.popitem()
            self._record((path, None), cosine(before, now, self.policy.embedder))
        return far

    def _is_far(self) -> bool:
        worst = sorted(self._moved.values())[:FOCUS]
        if len(self._moved) > MAX_VARIABLES // 8:
            kept = sorted(self._moved.items(), key=lambda entry: entry[1])[: MAX_VARIABLES // 16]
            self._moved = dict(kept)
        return (sum(worst) + FOCUS - len(worst)) / FOCUS < self.policy.threshold

    def _record(self, variable: Variable, similarity: float) -> None:
        if similarity < 1 - 1e-9:
            self._moved[variable] = similarity
        else:
            self._moved.pop(variable, None)

    def _note(self, path: Path, now: Feature) -> None:
        assert self._anchor_root is not None
        if path not in self._before:
            if len(self._before) >= MAX_VARIABLES:
                self._before.clear()
                self.now.clear()
            self._before[path] = self._read(self._anchor_root, path)
        before, self.now[path] = self._before[path], now
        if self._costly:
            self._costly.pop(path, None)
        if type(now) is Bag and type(before) is Bag and now.is_sentence():
            self._moved.pop((path, None), None)
            self._costly[path] = before, now
        elif len(path) > 1 and (before is None) != (now is None):
            self._record((path, None), NEW_MEMBER)
        else:
            self._record((path, None), cosine(before, now, self.policy.embedder))

    def _note_element(self, path: Path, element: bytes, is_there: bool) -> None:
        assert self._anchor_root is not None
        before = self._anchor_root.at(path)
        self._record((path, element), 1.0 if (element in (before.members or ())) == is_there else NEW_MEMBER)
        if not before.visible and is_there:
            self._note(path, True)

    def _forget_below(self, path: Path) -> None:
        """A dict that is replaced counts once, not once for each key."""
        for known in [known for known in self.now if known[: len(path)] == path]:
            del self.now[known]
            self._costly.pop(known, None)
            self._moved.pop((known, None), None)

    def _written(self, root: Cell, kind: Kind, path: Path, data: bytes) -> Feature:
        if kind is _SET and type(self.now.get(path)) in _LEAVES and data != EMPTY_SET:
            return feature(self._value(data), path[-1])
        if kind is _APPEND:
            earlier = self.now[path] if path in self.now else self._read(root, path)
            items = earlier.items if isinstance(earlier, Bag) else []
            return Bag([*items, *newest_words([self._value(data)])][-LOG_ITEMS:])
        if kind is _PATCH and type(array := self.now.get(path) or self._read(root, path)) is Tensor:
            dtype, shape, triples, cells, _ = values.decode(data)
            return array.patched(Patches((dtype, tuple(shape))).patched(UNWRITTEN, triples, cells, lt))
        if kind is Kind.DICT or kind is Kind.KEEP:
            return True
        cell = root.at(path)
        if cell.children:
            self._forget_below(path)
        if kind is Kind.DELETE:
            return None
        if data == EMPTY_SET:
            return True
        if kind in COMBINING and kind is not Kind.INCREMENT:
            replay = Replay(self._values, root)
            replay.apply(UNWRITTEN, [Operation(kind, path, data)])
            return self._read(replay.root(), path)
        value = self._value(data)
        if kind is Kind.INCREMENT or kind is Kind.EDIT:
            held = reading.read(cell, self._values) if cell.visible else None
            if kind is Kind.EDIT:
                splices, value = value[2], held if type(held) is str else ""
                for position, removed, inserted in sorted(splices, reverse=True):
                    value = value[:position] + inserted + value[position + removed :]
            elif type(held) in (int, float):
                with suppress(OverflowError):
                    value += held
        return feature(value, path[-1])

    def _value(self, data: bytes) -> Any:
        return self._values.large(data, None) if is_reference(data) else values.decode(data)

    def _read(self, root: Cell, path: Path) -> Feature:
        cell = root.at(path)
        if not cell.visible:
            return None
        shape, write = cell.options()[0]
        patches = cell.total.patches if cell.total else None
        if patches and write and write.value and type(array := feature(self._value(write.value), path[-1])) is Tensor:
            layout = patchable(self._values.head(write.value))
            return array.patched(patches[layout]) if layout and layout in patches else array
        if shape is Shape.DICT or shape is Shape.SET:
            return True
        if shape is Shape.LIST and cell.items and (length := cell.items.length):
            newest = reading.appended(cell, self._values, max(length - LOG_WINDOW, 0), length)
            return Bag(newest_words(newest))
        return feature(reading.read(cell, self._values), path[-1])


class Checkpoints:
    """One for each replica, used under its lock: `decide` before an update is written, and `wrote` after."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._drifts: dict[tuple[str, str], _Drift] = {}
        self._recoveries: dict[str, Recovery] = {}

    def decide(self, branch: Branch, base: Heads, operations: Sequence[Operation], given: bool | None) -> bool:
        """`given` is the answer if the caller has one. The update then only counts towards later decisions."""
        flow, policy = branch.flow, self._policy
        key = flow.name, branch.name
        drift = self._drifts.pop(key, None)
        if drift and (drift.engine is not flow.engine or drift.head is None):
            drift = None
        if drift and drift.head != base:
            drift.now.clear()  # others have written too; the comparison stays with this replica's last checkpoint
        if given is not None or policy.threshold == 0:
            if drift:
                drift.defer(variables_of(operations))
            answer = bool(given)
        else:
            try:
                drift = drift or self._recover(flow, base)
                answer = drift.judge(base, operations)
            except UsageError:
                raise
            except (FlowStateError, DamagedCache):  # an old value is out of reach, which must not stop a write
                return True
        if drift:
            if len(self._drifts) >= MAX_BRANCHES:
                del self._drifts[next(iter(self._drifts))]
            drift.head, self._drifts[key] = None, drift
        return answer

    def wrote(self, branch: Branch, head: Heads, is_checkpoint: bool) -> None:
        if drift := self._drifts.get((branch.flow.name, branch.name)):
            drift.head = head
            if is_checkpoint:
                try:
                    drift.restart(head, drift.flow.engine.root(head))  # in memory now, and perhaps not later
                except FlowStateError:  # the update is written, and must not seem to have failed
                    drift.restart(head)

    def forget(self, branch: Branch | None = None) -> None:
        """After a rewind the last checkpoint is another. After an erasure no old value may stay in memory."""
        if branch is None:
            self._drifts.clear()
            self._recoveries.clear()
        else:
            self._drifts.pop((branch.flow.name, branch.name), None)

    def _recover(self, flow: OpenFlow, base: Heads) -> _Drift:
        recovery = self._recoveries.pop(flow.name, None)
        if recovery is None or recovery.engine is not flow.engine:
            recovery = Recovery(flow)
        if len(self._recoveries) >= _RECOVERED_FLOWS:
            del self._recoveries[next(iter(self._recoveries))]
        self._recoveries[flow.name] = recovery
        checkpoint, written = recovery.at(base)
        drift = _Drift(flow, self._policy, checkpoint)
        drift.defer(written)
        return drift
