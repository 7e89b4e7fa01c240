"""What each tool does to one flow. A method here has the name and the arguments of its tool."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from ...edge import DELETE, Add, Append, Discard, Flow, Increment, InvalidValue, Node, State, UsageError
from ...memory import Step, ToolCall
from .._chat import MemoryFactory, Message
from .answers import MAX_LISTED, brief, page, plain
from .idempotency import KeyedFlow
from .snapshots import SEARCHED_NODES, Snapshots

Answer = dict[str, Any]

_OPERATIONS = {"increment": Increment, "append": Append, "add": Add, "discard": Discard}


class Actions:
    def __init__(self, flow: Flow, memory_factory: MemoryFactory, snapshots: Path | None = None) -> None:
        self.keyed = KeyedFlow(flow)
        self._flow = cast(Flow, self.keyed)
        self._memory = memory_factory(self._flow)
        self._snapshots = Snapshots(flow, self._memory, snapshots)
        # Not the handle's base, which the application and the memory move without the model having read anything.
        self._seen = flow.peek().id

    def get(self, path: Sequence[str] = (), state_id: str | None = None, offset: int = 0) -> Answer:
        state = self._flow.peek() if state_id is None else self._flow.get(state_id)
        self._check_path(path)
        answer = {"state_id": state.id, **page(_descend(_Variables(state, self._memory.key), path), offset)}
        if state_id is None:
            self._seen = state.id
        return answer | self._conflicts(state)

    def update(self, changes: list[dict[str, Any]], state_id: str | None = None, label: str | None = None) -> Answer:
        base, present = state_id or self._seen, self._flow.peek().id
        # If only the conversation has moved on, the model has missed nothing, and the history can stay one line.
        if base != present and not any(map(self._changes_variables, self._flow.history(present, since=base))):
            base = present
        delta = self._delta(changes, _Variables(self._flow.get(base), self._memory.key))
        self._seen = self._flow.update(base, delta, meta={"label": label} if label else None)
        return {"state_id": self._seen} | self._conflicts(self._flow.peek())

    def history(self, limit: int = 20) -> Answer:
        window = limit
        while True:
            nodes = self._flow.history(limit=window)
            found = [node for node in nodes if self._changes_variables(node)]
            if len(found) >= limit or len(nodes) < window or window == SEARCHED_NODES:
                return {"states": [self._entry(node) for node in found[-limit:]]}
            window = min(window * 8, SEARCHED_NODES)

    def rewind(self, state_id: str) -> Answer:
        before = self._memory.steps()
        self._flow.get(state_id)  # a mistake is refused before the transaction, whose failure empties every cache
        with self._flow.transaction():
            abandoned = self._memory.rewind(state_id)
            # The request that made the model go back must not go with the steps that it undoes.
            self._memory.extend(_lost_requests(before, self._memory.steps()))
        return self._went_back(abandoned)

    def begin(self, goal: str) -> Answer:
        return {"step_id": self._memory.begin(goal).id}

    def grow(self, action: str, observation: str, untrusted: bool = False) -> Answer:
        return {"step_id": self._memory.grow(action, observation, origin="untrusted" if untrusted else "tool").id}

    def compress(self, summary: str | None = None) -> Answer:
        step = self._memory.compress(summary)
        return {"step_id": step.id, "origin": step.origin, "summary": brief(step.text, 4000)}

    def revise(self, hint: str, to: str | None = None) -> Answer:
        return self._went_back(self._memory.revise(to, hint).abandoned)

    def recall(
        self,
        query: str | None = None,
        step_id: str | None = None,
        limit: int = 5,
        abandoned: bool = False,
        offset: int = 0,
    ) -> Answer:
        if step_id is not None and query is None:
            step = self._memory.step(step_id)
            return {"step_id": step.id, "origin": step.origin, **page(step.text, offset)}
        if query is None or step_id is not None:
            raise InvalidValue("give either query, to search, or step_id, to read one step")
        hits = self._memory.recall(query, limit=limit, abandoned=abandoned)
        return {
            "matches": [
                {"step_id": hit.step.id, "origin": hit.step.origin, "excerpt": brief(hit.excerpt, 700)}
                | ({"abandoned": True} if hit.abandoned else {})
                for hit in hits
            ]
        }

    def context(self, budget: int = 2000) -> Answer:
        context = self._memory.context(budget=budget)
        return {"context": plain(context.text), "tokens": context.tokens}

    def snapshot(self, path: Sequence[str] = (), state_id: str | None = None, step_id: str | None = None) -> Answer:
        if step_id is not None:
            if path or state_id is not None:
                raise InvalidValue("give either step_id, for a step, or path and state_id, for variables")
            step = self._memory.step(step_id)
            return {"step_id": step.id, **page(step.text, 0), **self._snapshots.of_step(step)}
        state = self._flow.peek() if state_id is None else self._flow.get(state_id)
        self._check_path(path)
        variables = _Variables(state, self._memory.key)
        answer = {"state_id": state.id, **page(_descend(variables, path), 0), **self._conflicts(state)}
        if not variables:
            raise UsageError("that state has no variables; give a step_id to prove a step")
        paths = [_stored_path(variables, path, {})] if path else [(key,) for key in variables]
        return answer | self._snapshots.of_values(state.id, paths)

    def _check_path(self, path: Sequence[str]) -> None:
        # The memory holds the origin labels, which a model must not be able to rewrite.
        if path and path[0] == self._memory.key:
            raise UsageError(f"the key {path[0]!r} is reserved for the steps; choose another name for a variable")

    def _delta(self, changes: list[dict[str, Any]], variables: Mapping[Any, Any]) -> dict[Any, Any]:
        gathered: dict[tuple[str, ...], tuple[str, list[Any]]] = {}
        for number, change in enumerate(changes):
            op, path = change["op"], tuple(change["path"])
            self._check_path(path)
            if op != "delete" and "value" not in change:
                raise InvalidValue(f"changes[{number}] needs a value to {op}")
            value = change.get("value")
            if op == "increment" and type(value) not in (int, float):
                raise InvalidValue(f"changes[{number}] needs a number to increment by, not {brief(value, 60)!r}")
            first_op, values = gathered.setdefault(path, (op, []))
            if values and (op != first_op or op not in _OPERATIONS):
                raise InvalidValue(f"changes[{number}] changes {list(path)} a second time; make that a separate call")
            values.append(value)
        shown: dict[tuple[Any, ...], dict[str, Any]] = {}
        return {_stored_path(variables, path, shown): _operation(op, values) for path, (op, values) in gathered.items()}

    def _changes_variables(self, node: Node) -> bool:
        return node.kind in ("rewind", "merge") or any(path[0] != self._memory.key for _, path, _ in node.operations)

    def _entry(self, node: Node) -> Answer:
        changes = [change for change in node.operations if change[0] != "dict" and change[1][0] != self._memory.key]
        entry = {
            "state_id": node.id,
            "device": node.author,
            "label": brief((node.meta or {}).get("label")),
            "rewound_to": node.target,
            "undone": node.undone,
            "changes": [
                {"op": op, "path": brief(path, 120)} | ({} if op == "delete" else {"value": brief(value, 80)})
                for op, path, value in changes[:5]
            ],
            "more_changes": len(changes[5:]),
        }
        return {name: value for name, value in entry.items() if value}

    def _conflicts(self, state: State) -> Answer:
        found = [(path, sides) for path, sides in state.conflicts.items() if path[0] != self._memory.key]
        listed = [
            {"path": plain(path), "values": [{"value": brief(s.value), "device": s.author} for s in sides[:MAX_LISTED]]}
            for path, sides in found[:MAX_LISTED]
        ]
        more = {"more_conflicts": len(found) - MAX_LISTED} if len(found) > MAX_LISTED else {}
        return {"conflicts": listed, **more} if listed else {}

    def _went_back(self, abandoned: Sequence[ToolCall]) -> Answer:
        calls = [
            {"tool": call.name, "arguments": brief(call.arguments), "status": call.status, "output": brief(call.output)}
            for call in abandoned[-MAX_LISTED:]
        ]
        more = {"more_not_undone": len(abandoned) - MAX_LISTED} if len(abandoned) > MAX_LISTED else {}
        return self.get() | {"not_undone": calls, **more}


def _lost_requests(before: list[Step], after: list[Step]) -> list[Message]:
    """Undoing a rewind brings back the originals of the copies that it had made, so those are not lost."""

    def requests(steps: list[Step], others: list[Step]) -> list[Message]:
        shared = {step.id for step in others}
        asked = (s for s in steps if s.origin == "user" and s.role in ("user", "system", "developer"))
        return [step.message for step in asked if step.message and step.id not in shared]

    lost = requests(before, after)
    for restored in requests(after, before):
        if restored in lost:
            lost.remove(restored)
    return lost


def _operation(op: str, values: list[Any]) -> Any:
    if op == "increment":
        try:
            return Increment(sum(values))
        except OverflowError:
            raise InvalidValue("the sum of the increments is too large for a float") from None
    return DELETE if op == "delete" else values[0] if op == "set" else _OPERATIONS[op](*values)


class _Variables(Mapping[Any, Any]):
    """A state without the memory, decoded only as far as it is read."""

    def __init__(self, state: State, hidden: str) -> None:
        self._state, self._keys = state, dict.fromkeys(key for key in state if key != hidden)

    def __getitem__(self, key: Any) -> Any:
        return self._state.view(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _keys_as_shown(value: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(plain(key)): key for key in value}


def _stored_path(value: Any, path: Sequence[str], shown: dict[tuple[Any, ...], dict[str, Any]]) -> tuple[Any, ...]:
    """JSON shows every key as text, so "7" names the key 7 where there is one. `shown` saves listing keys again."""
    stored: tuple[Any, ...] = ()
    for name in path:
        if not isinstance(value, Mapping):
            break
        if stored not in shown:
            shown[stored] = _keys_as_shown(value)
        if name not in shown[stored]:
            break
        stored += (shown[stored][name],)
        value = value[stored[-1]] if len(stored) < len(path) else None
    return (*stored, *path[len(stored) :])


def _descend(value: Any, path: Sequence[str]) -> Any:
    for depth, name in enumerate(path):
        where = f"under {list(path[:depth])}" if depth else "at the top"
        if isinstance(value, Mapping):
            keys = _keys_as_shown(value)
            if name not in keys:
                raise UsageError(f"there is no {name!r} {where}; the keys there are {brief(list(keys), 1000)}")
            value = value[keys[name]]
        elif isinstance(value, Sequence) and not isinstance(value, str | bytes):
            if not (name.isdecimal() and len(name) < 12 and int(name) < len(value)):
                raise UsageError(f"the list {where} has {len(value)} items, counted from 0; there is no {name!r}")
            value = value[int(name)]
        else:
            raise UsageError(f"the value {where} is {brief(value, 100)!r}, which has no {name!r}")
    return value
