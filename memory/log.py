"""How a memory lies in its flow's state.

    log       every step, appended and never changed
    _path     the ids of the steps in the context, as keys. Compressing swaps some for their summary's
    _removed  the ids of steps that were taken back
    _calls    for each recorded call's name and arguments, the ids of its attempts and outcomes

Each part merges without conflict, and `_path` stays small, so no operation but a listing reads the whole log. A key
that starts with an underscore is bookkeeping, which automatic checkpoints ignore. A step's id starts with its place
in the log when it was written: merges shift it, so the place is only where a search begins.
"""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..edge import DELETE, Append, Flow, InvalidValue, State, UsageError
from .steps import KINDS, ORIGINS, Message, Origin, Step, check_message, least_trusted

PAGE = 64
MAX_CACHED_STEPS = 4096
MAX_CACHED_PLACES = 100_000


def encode(step: Step) -> dict[str, Any]:
    about = {"id": step.id, "kind": step.kind, "origin": step.origin, "device": step.device, **step.details}
    if step.non_deterministic:
        about["non_deterministic"] = True
    return {"says": step.note if step.message is None else step.message, "_": about}


def decode(record: object) -> Step | None:
    """None for anything that is not a step: other writers share the flow, and must not make it unreadable."""
    if not isinstance(record, Mapping) or not isinstance(record.get("_"), Mapping):
        return None
    details, says = dict(record["_"]), record.get("says")
    step_id, kind, origin, device = (details.pop(name, None) for name in ("id", "kind", "origin", "device"))
    flagged = details.pop("non_deterministic", False) is True
    if not isinstance(step_id, str) or not isinstance(kind, str) or kind not in KINDS:
        return None
    if any(not isinstance(details.get(name, kind_of()), kind_of) for name, kind_of in _DETAILS.items()):
        return None
    origin = origin if isinstance(origin, str) and origin in ORIGINS else "untrusted"
    if kind != "message":
        return Step(step_id, kind, origin, None, says, flagged, str(device), details) if isinstance(says, str) else None
    try:
        return Step(step_id, kind, origin, check_message(says), "", flagged, str(device), details)
    except InvalidValue:
        return None


_DETAILS: dict[str, type] = {
    "base": str,  # the state that the step was written on
    "covers": list,  # a summary's steps
    "at": str,  # the first of them, whose place the summary takes
    "chars": int,  # their length
    "goal": str,  # of a summary that closed a subgoal; automatic summaries have none
    "call": dict,
    "outcome": dict,
}


def place_hint(step_id: str) -> int:
    number = step_id.partition("-")[0]
    return int(number) if number.isascii() and number.isdigit() and len(number) < 12 else 0


class Log:
    """Reads the memory at one state after another."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._state: State | None = None
        self._items: Sequence[Any] = ()
        self._places: dict[str, int] = {}
        self._found: dict[str, tuple[int, Step] | None] = {}

    @property
    def state(self) -> State:
        assert self._state is not None
        return self._state

    def at(self, state: State, *, appended: bool = False) -> "Log":
        """`appended` promises that only steps were added since the last state, so that nothing has moved."""
        if self._state is None or state.id != self._state.id:
            self._state = state
            if self.key in state and not isinstance(state.view(self.key), Mapping):
                self._state = None
                raise UsageError(f"the flow's {self.key!r} holds something else; give the Memory another key")
            items = self.view("log")
            self._items = items if isinstance(items, Sequence) and not isinstance(items, str | bytes) else ()
            if not appended or len(self._found) > MAX_CACHED_STEPS:
                self._found.clear()
        return self

    def view(self, *path: str) -> Any:
        try:
            return self.state.view(self.key, *path)
        except KeyError:
            return None

    def __len__(self) -> int:
        return len(self._items)

    def newest_first(self) -> Iterator[Step]:
        for end in range(len(self), 0, -PAGE):
            yield from filter(None, map(decode, reversed(self._items[max(end - PAGE, 0) : end])))

    def is_removed(self, step_id: str) -> bool:
        return self.view("_removed", step_id) is not None

    def _find(self, step_id: str) -> tuple[int, Step] | None:
        if step_id not in self._found:
            self._found[step_id] = self._search(step_id)
        return self._found[step_id]

    def _search(self, step_id: str) -> tuple[int, Step] | None:
        start = min(self._places.get(step_id, place_hint(step_id)), len(self))
        if start < len(self) and (step := decode(self._items[start])) and step.id == step_id:
            return start, step
        if len(self._places) > MAX_CACHED_PLACES:
            self._places.clear()
        for distance in range(0, len(self) + PAGE, PAGE):
            for low, high in ((start + distance, start + distance + PAGE), (start - distance - PAGE, start - distance)):
                found = None
                for place, step in enumerate(map(decode, self._items[max(low, 0) : max(high, 0)]), max(low, 0)):
                    if step:
                        self._places[step.id] = place
                        found = (place, step) if step.id == step_id else found
                if found:
                    return found
        return None

    def get(self, step_id: object) -> Step | None:
        found = self._find(step_id) if isinstance(step_id, str) else None
        return found[1] if found else None

    def place(self, step: Step) -> int:
        anchor = step.details.get("at", step.id)
        found = self._find(anchor)
        return found[0] if found else place_hint(anchor)

    def path_ids(self) -> list[str]:
        ids = self.view("_path")
        return [key for key in ids if isinstance(key, str)] if isinstance(ids, Mapping) else []

    def path(self) -> list[Step]:
        return self.ordered(filter(None, map(self.get, self.path_ids())))

    def ordered(self, steps: Iterable[Step]) -> list[Step]:
        return sorted({step.id: step for step in steps}.values(), key=self.place)

    def covered(self, summary: Step) -> list[Step]:
        return list(filter(None, map(self.get, summary.details.get("covers", ()))))

    def leaves(self, steps: Iterable[Step]) -> list[Step]:
        """The steps, with every summary replaced by all that it stands for."""
        seen, leaves, stack = set(), [], list(steps)[::-1]
        while stack:
            step = stack.pop()
            if step.id not in seen:
                seen.add(step.id)
                if step.kind == "summary":
                    stack += self.covered(step)[::-1]
                else:
                    leaves.append(step)
        return leaves


class Draft:
    """Changes to a memory, to be written as one node."""

    def __init__(self, flow: Flow, log: Log) -> None:
        self._flow, self.log = flow, log.at(flow.peek())
        self._state = log.state
        self.path = log.path()
        self.new: list[Step] = []
        self.delta: dict[Any, Any] = {}

    def step(
        self,
        kind: str,
        origin: Origin,
        says: Message | str,
        *,
        non_deterministic: bool = False,
        on_path: bool = True,
        **details: Any,
    ) -> Step:
        step_id = f"{len(self.log) + len(self.new)}-{secrets.token_hex(3)}"
        message, note = (None, says) if isinstance(says, str) else (says, "")
        if not on_path and kind == "message":
            details["hidden"] = True
        device = self._flow.replica.key[:8]
        step = Step(step_id, kind, origin, message, note, non_deterministic, device, details)
        return self.carry(step, on_path=on_path)

    def carry(self, step: Step, *, on_path: bool = True) -> Step:
        """Appends a step that has its id already."""
        step = replace(step, details={**step.details, "base": self._state.id})
        self.new.append(step)
        if on_path:
            self.path.append(step)
        return step

    def swap(self, old: Sequence[Step], new: Sequence[Step]) -> None:
        gone = {step.id for step in old}
        first = next(index for index, step in enumerate(self.path) if step.id in gone)
        self.path[first:] = [*new, *(step for step in self.path[first:] if step.id not in gone)]

    def remove(self, step: Step) -> None:
        self.delta[self.log.key, "_removed", step.id] = True

    def commit(self, *, checkpoint: bool | None = None, meta: dict[str, Any] | None = None) -> str:
        key, before, after = self.log.key, set(self.log.path_ids()), {step.id for step in self.path}
        delta = dict(self.delta)
        if self.new:
            delta[key, "log"] = Append(*map(encode, self.new))
        delta.update({(key, "_path", step_id): DELETE for step_id in sorted(before - after)})
        delta.update({(key, "_path", step_id): True for step_id in sorted(after - before)})
        own = [step for step in self.new if "covers" not in step.details or "goal" in step.details]
        node = self._flow.update(
            self._state.id,
            delta,
            checkpoint=checkpoint,
            meta=meta,
            origin=least_trusted(step.origin for step in own),
            non_deterministic=any(step.non_deterministic for step in own),
        )
        present = self._flow.peek()
        self.log.at(present, appended=present.id == node)
        return node
