"""An agent's memory as it was at any state: its tree, and the context that it would have handed to the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn, cast

from .. import memory
from ..edge import Flow
from ..memory.entries import decode
from ..proto.errors import UsageError
from ..sync.flow.reader import FlowReader
from ..sync.flow.state import ListView, State
from .models import Call, Context, MemoryTree, Step
from .previews import UnknownPath
from .text import clip, visible

_STEP_CHARS, _CALLS = 4000, 32
_SEARCHED_KEYS = 1000


class _Pinned(FlowReader):
    """A read-only flow that always gives one state, for a Memory."""

    def __init__(self, reader: FlowReader, state: State) -> None:
        super().__init__(reader.internal)
        self._pinned = state

    def peek(self) -> State:
        return self._pinned

    def matches(self, *_: object) -> None:
        """Only a replica can check a digest, so signed thinking is left out."""

    def update(self, *_: object, **__: object) -> NoReturn:
        raise UsageError("the inspector does not write to a memory")


def _keys(state: State) -> list[str]:
    root = state.internal.root
    keys = [key for key, _ in zip(state, range(_SEARCHED_KEYS), strict=False) if type(key) is str and key.strip()]
    return [key for key in keys if root.at((key, "log")).items and visible(key) == key and _is_memory(state, key)]


def _is_memory(state: State, key: str) -> bool:
    with suppress(KeyError):
        log = state.view(key, "log")
        return isinstance(log, ListView) and any(map(decode, log[-2:]))
    return False


def _open(reader: FlowReader, state: State, key: str) -> memory.Memory:
    return memory.Memory(cast(Flow, _Pinned(reader, state)), key=key)


def _show(step: memory.Step, chars: int = _STEP_CHARS, **more: Any) -> Step:
    message = step.message or {}
    answers = message.get("name") or step.results[0].call_id if step.results else None
    return Step(
        id=clip(step.id, 80),
        kind=step.kind,
        role=step.role,
        origin=step.origin,
        erased=step.erased,
        text=visible(step.content[:chars]),
        cut=max(len(step.content) - chars, 0),
        calls=[
            Call(name=clip(call.name, 200), arguments=visible(_cut(call.arguments, chars)))
            for call in step.calls[:_CALLS]
        ],
        result_of=clip(answers, 80) if isinstance(answers, str) else None,
        **more,
    )


def _cut(text: str, chars: int) -> str:
    return text if len(text) <= chars else f"{text[:chars]}…"


def stored_step(record: object) -> Step | None:
    step = decode(record)
    return _show(step) if step else None


def headline(step: Step) -> str:
    if step.calls:
        return "calls " + ", ".join(f"{call.name} {call.arguments}" for call in step.calls)
    return f"{step.role or step.kind}: {step.text or '(empty)'}"


class Memories:
    """Keeps the last tree that was built, since its pages are asked for one after another."""

    def __init__(self) -> None:
        self._last: tuple[object, list[tuple[memory.Step, dict[str, Any]]]] = None, []

    def tree(self, reader: FlowReader, state: State, key: str | None, start: int | None, limit: int) -> MemoryTree:
        keys = _keys(state)
        if (key := _choose(keys, key)) is None:
            return MemoryTree(keys=[], key=None, total=0, start=0, steps=[])
        mark, rows = self._last
        if mark != (wanted := (reader.name, state.id, key, reader.revision)):
            path = state.view(key).get("_path")
            rows = list(_flatten(_open(reader, state, key).tree(), path if isinstance(path, Mapping) else {}))
            self._last = wanted, rows
        start = max(len(rows) - limit, 0) if start is None else start
        steps = [_show(step, **more) for step, more in rows[start : start + limit]]
        return MemoryTree(keys=keys, key=key, total=len(rows), start=start, steps=steps)

    def context(self, reader: FlowReader, state: State, key: str | None, budget: int) -> Context:
        if (key := _choose(_keys(state), key)) is None:
            raise UnknownPath("this state holds no memory")
        context = _open(reader, state, key).context(budget)
        messages = []
        for number, message in enumerate(context.messages):
            shown = _show(memory.Step(str(number), "message", "agent", message), len(context.text))
            digest = context.steps[number] is None
            messages.append(shown.model_copy(update={"origin": None, "kind": "memory" if digest else "message"}))
        return Context(tokens=context.tokens, budget=budget, text=visible(context.text), messages=messages)


def _choose(keys: list[str], key: str | None) -> str | None:
    if key is not None and key not in keys:
        raise UnknownPath(f"this state has no memory under the key {key!r:.80}")
    return key or ("memory" if "memory" in keys else next(iter(keys), None))


def _flatten(root: memory.Subgoal, path: Mapping[Any, Any]) -> Iterator[tuple[memory.Step, dict[str, Any]]]:
    work = [(child, 0) for child in reversed(root.children)]
    while work:
        item, depth = work.pop()
        if isinstance(item, memory.Subgoal):
            yield memory.Step(item.id or "", "subgoal", "agent", note=item.goal), {"depth": depth, "open": item.open}
            work += [(child, depth + 1) for child in reversed([*item.children, *filter(None, [item.summary])])]
        else:
            yield item, {"depth": depth, "compressed": item.id not in path}
