"""How a memory lies in its flow's state.

    log       every step, appended and never changed (entries.py)
    _path     the ids of the steps in the context, as keys. Compressing swaps some for their summary's
    _removed  the ids of steps that were taken back
    _keys     for each key that a message was added with, the ids of its steps

Tool calls are listed beside these (recorder/filing.py).

Each part merges without conflict, and `_path` stays small, so no operation but a listing reads the whole log. A key
that starts with an underscore is bookkeeping, which automatic checkpoints ignore. A step's id starts with its place
in the log when it was written: merges shift it, so the place is only where a search begins.
"""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..edge import DELETE, Append, Flow, Redacted, State, UsageError
from .entries import ENTRIES, decode, encode, steps_in
from .messages.neutral import Message
from .messages.steps import Origin, Step, least_trusted
from .redacting import as_stored
from .summaries import SummaryRequest, extract

UPGRADED = "_upgraded"  # a later release has written to a memory in which 0.1 recorded calls
PAGE = 128
MAX_REWRITTEN_DEPTH = 64
MAX_CACHED_STEPS = 4096
MAX_CACHED_PLACES = 100_000


def place_hint(step_id: str) -> int:
    number = step_id.partition("-")[0]
    return int(number) if number.isascii() and number.isdigit() and len(number) < 12 else 0


class Log:
    """Reads the memory at one state after another, within one revision of its flow."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._state: State | None = None
        self._items: Sequence[Any] = ()
        self._places: dict[str, int] = {}
        self._found: dict[str, tuple[int, Step] | None] = {}
        self._rewritten: dict[str, Step] = {}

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
        end, size, seen = len(self), 8, set[str]()
        while end > 0:
            for _, step in reversed(self._page(end - size, end)):
                if step.id not in seen and not self._is_repeat(step):
                    seen.add(step.id)  # two devices that revise apart both carry the user's messages over
                    yield step
            end, size = end - size, min(2 * size, PAGE)

    def _page(self, low: int, high: int) -> list[tuple[int, Step]]:
        low, high = max(low, 0), max(high, 0)
        steps = zip(range(low, high), steps_in(self._items[low : high + 1]), strict=False)
        return [(place, step) for place, step in steps if step]

    def _is_repeat(self, step: Step) -> bool:
        """Devices that were apart may each have added a message under one key. The first in the log counts."""
        ids = self.view("_keys", step.details["key"]) if "key" in step.details else None
        return isinstance(ids, Sequence) and len(ids) > 1 and ids[0] != step.id

    def is_removed(self, step_id: str) -> bool:
        return self.view("_removed", step_id) is not None

    def _find(self, step_id: str) -> tuple[int, Step] | None:
        if step_id not in self._found:
            self._found[step_id] = self._search(step_id)
        return self._found[step_id]

    def _search(self, step_id: str) -> tuple[int, Step] | None:
        start = min(self._places.get(step_id, place_hint(step_id)), len(self))
        if start < len(self) and (step := decode(self._items[start])) and step.id == step_id and not step.erased:
            return start, step
        if len(self._places) > MAX_CACHED_PLACES:
            self._places.clear()
        for distance in range(0, len(self) + PAGE, PAGE):
            for low, high in ((start + distance, start + distance + PAGE), (start - distance - PAGE, start - distance)):
                found = None
                for place, step in self._page(low, high):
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
        return self.ordered(self.restored(filter(None, map(self.get, self.path_ids()))))

    def restored(self, steps: Iterable[Step], depth: int = 0) -> list[Step]:
        """An erased summary must not take with it all else that it stood for.

        An automatic one gives way to its steps, until the next write compresses them. A subgoal's is extracted anew.
        """
        seen, kept, stack = set(), [], list(steps)[::-1]
        while stack:
            step = stack.pop()
            if step.id not in seen:
                seen.add(step.id)
                if step.kind != "summary" or not step.erased:
                    kept.append(step)
                elif "goal" not in step.details:
                    stack += self.covered(step)[::-1]
                else:
                    kept.append(self._rewrite(step, depth))
        return kept

    def _rewrite(self, summary: Step, depth: int) -> Step:
        if summary.id not in self._rewritten and depth < MAX_REWRITTEN_DEPTH:
            self._rewritten[summary.id] = summary  # a faulty writer's summary may cover itself
            steps = self.restored(self.covered(summary), depth + 1)
            goal = steps.pop(0).note if steps and steps[0].kind == "subgoal" else summary.details["goal"]
            note = extract(SummaryRequest(goal, steps))
            self._rewritten[summary.id] = replace(summary, note=note, details={**summary.details, "goal": goal})
        return self._rewritten.get(summary.id, summary)

    def ordered(self, steps: Iterable[Step]) -> list[Step]:
        return sorted({step.id: step for step in steps if not self._is_repeat(step)}.values(), key=self.place)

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
        self._state, self.policy = log.state, flow.replica.redaction
        self.path = log.path()
        self.new: list[Step] = []
        self.delta: dict[Any, Any] = {}

    def redacted(self, value: Any) -> Any:
        return self.policy.value(value, (self.log.key, "log", "says", "content")) if self.policy else value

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
        step_id = f"{len(self.log) + ENTRIES * (len(self.new) + 1) - 1}-{secrets.token_hex(3)}"
        message, note = (None, self.redacted(says)) if isinstance(says, str) else (says, "")
        message = message and as_stored(self._flow.replica, self.log.key, message)
        if not on_path and kind == "message":
            details["hidden"] = True
        device = self._flow.replica.key[:8]
        step = Step(step_id, kind, origin, message, note, non_deterministic, device, details)
        return self.carry(step, on_path=on_path)

    def carry(self, step: Step, *, on_path: bool = True) -> Step:
        """Appends a step that has its id already."""
        step = replace(step, details={**step.details, "base": self._state.id})
        self.new.append(step)
        if "key" in step.details:
            self.delta[self.log.key, "_keys", step.details["key"]] = Append(step.id)
        if on_path:
            self.path.append(step)
        return step

    def swap(self, old: Sequence[Step], new: Sequence[Step]) -> None:
        gone = {step.id for step in old}
        first = next(index for index, step in enumerate(self.path) if step.id in gone)
        self.path[first:] = [*new, *(step for step in self.path[first:] if step.id not in gone)]

    def has_key(self, key: str) -> bool:
        return (self.log.key, "_keys", key) in self.delta or self.log.view("_keys", key) is not None

    def remove(self, step: Step) -> None:
        self.delta[self.log.key, "_removed", step.id] = True
        if "key" in step.details:  # the key is free again, and so no longer hides the copies that other devices added
            ids = self.log.view("_keys", step.details["key"])
            for copy in ids if isinstance(ids, Sequence) else ():
                self.delta[self.log.key, "_removed", str(copy)] = True
            self.delta[self.log.key, "_keys", step.details["key"]] = DELETE

    def commit(self, *, checkpoint: bool | None = None, meta: dict[str, Any] | None = None) -> str:
        key, before, after = self.log.key, set(self.log.path_ids()), {step.id for step in self.path}
        delta = dict(self.delta)
        if self.log.view("_calls") is not None and not self.log.view(UPGRADED):
            delta[key, UPGRADED] = True
        if self.new:
            delta[key, "log"] = Append(*(entry for step in self.new for entry in encode(step)))
        delta.update({(key, "_path", step_id): DELETE for step_id in sorted(before - after)})
        delta.update({(key, "_path", step_id): True for step_id in sorted(after - before)})
        own = [step for step in self.new if "covers" not in step.details or "goal" in step.details]
        node = self._flow.update(
            self._state.id,
            Redacted(delta),
            checkpoint=checkpoint,
            meta=meta,
            origin=least_trusted(step.origin for step in own),
            non_deterministic=any(step.non_deterministic for step in own),
        )
        present = self._flow.peek()
        self.log.at(present, appended=present.id == node)
        return node
