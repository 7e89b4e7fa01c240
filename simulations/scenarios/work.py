"""What the devices of a scenario file do: declared writes, or the user's own agent code."""

from __future__ import annotations

import math
import re
import runpy
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ...edge import DELETE, Add, Append, Discard, Flow, Increment, Replica, Text
from ...proto.errors import DiskFull, Evicted, Revoked, UnknownFlow, UsageError
from ..files import suggest
from ..ledger.record import CLOUD
from ..simulation import Simulation
from .tables import Place, Seconds, Table, Texts, Whole

MAX_WRITES = 50_000
"""Of one table. Checking n nodes of a flow takes n²/16 bytes."""
MAX_BLOB_BYTES = 64 << 20
_OPERATIONS: dict[str, Callable[[Any], Any]] = {
    "set": lambda value: value,
    "increment": Increment,
    "append": Append,
    "add": Add,
    "discard": Discard,
    "text": Text,
    "blob": bytes,
}
_PLACEHOLDER = re.compile(r"\{(device|step|time)\}")
Keys = tuple[str, ...]
_Write = tuple[str, Keys, Any]
"""Its kind, path and value."""


def _leaves(tree: object, nested: bool = True, path: Keys = ()) -> list[tuple[Keys, Any]]:
    """Dots and nested tables both spell paths."""
    if not isinstance(tree, dict):
        raise ValueError(f"must be a table of paths and values, not {tree!r:.60}")
    found: list[tuple[Keys, Any]] = []
    for key, value in tree.items():
        keys = (*path, *key.split("."))
        found += _leaves(value, True, keys) if nested and value and isinstance(value, dict) else [(keys, value)]
    return found


_Values = Annotated[list[tuple[Keys, Any]], BeforeValidator(_leaves)]
_Size = Annotated[Whole, Field(le=MAX_BLOB_BYTES)]


class Work(Table):
    flow: str
    devices: Texts = Field(["*"])
    at_s: Seconds = Field(0, alias="at")
    every_s: Seconds = Field(0, alias="every", ge=0.001)
    until_s: Seconds = Field(math.inf, alias="until")
    siblings: Whole = Field(1, ge=1, le=MAX_WRITES)
    rewind: Whole = Field(0, le=MAX_WRITES)
    set: _Values = Field([])
    increment: _Values = Field([])
    append: Annotated[list[tuple[Keys, Any]], BeforeValidator(lambda tree: _leaves(tree, nested=False))] = Field([])
    """What is appended is taken whole, so that it can be a record."""
    add: _Values = Field([])
    discard: _Values = Field([])
    text: _Values = Field([])
    blob: Annotated[list[tuple[Keys, _Size]], BeforeValidator(_leaves)] = Field([])
    delete: Texts = Field([])
    erase: Texts = Field([])
    erase_path: Texts = Field([])


class Agent(Table):
    run: str
    devices: Texts = Field(["*"])


def plan_work(place: Place, work: Work, names: list[str], duration_s: float) -> Callable[[Simulation], None]:
    flow, at_s, every_s, until_s = work.flow, work.at_s, work.every_s, min(work.until_s, duration_s)
    if at_s > until_s:
        place.fail("at", f"is after {'until' if until_s < duration_s else 'the end'}, which is at {until_s:g} s")
    if work.has("until_s") and not every_s:
        place.fail("until", "needs the key 'every' beside it")
    if len(names) * work.siblings * ((until_s - at_s) / every_s if every_s else 1) > MAX_WRITES:
        place.fail("every" if every_s else "siblings", f"makes more than {MAX_WRITES:,} writes")
    writes: list[_Write] = [("delete", tuple(path.split(".")), None) for path in work.delete]
    writes += [(kind, path, value) for kind in _OPERATIONS for path, value in getattr(work, kind)]
    paths = [path for _, path, _ in writes]
    for kind, path, _ in writes:
        if paths.count(path) > 1:
            place.fail(kind, f"{'.'.join(path)} is written twice in one update")
    erasures: list[tuple[str, dict[str, Any]]] = [("erase", {"text": text}) for text in work.erase]
    erasures += [("erase_path", {"path": path.split(".")}) for path in work.erase_path]
    _try_out(place, flow, names[0], writes, erasures)

    def write(sim: Simulation, name: str, steps: list[int]) -> None:
        if name not in (CLOUD, *sim.devices) or not sim.is_up(name):  # a clone may not exist yet
            return
        steps[0] += 1
        words = {"device": name, "step": steps[0], "time": round(sim.now, 3)}
        try:
            handle = sim[name].flow(_fill(flow, words, text=True))
            if work.rewind:
                key = sim.internal.ledger.keys[name].hex()
                own = [node for node in handle.history() if node.author_key == key][-work.rewind :]
                if own:
                    handle.rewind("+".join(own[0].parents) or "root")
            if writes:
                base = handle.base
                handle.update(_delta(writes, words, sim.random.randbytes))
                for _ in range(work.siblings - 1):
                    steps[0] += 1
                    handle.update(base, _delta(writes, {**words, "step": steps[0]}, sim.random.randbytes))
            for _, erasure in erasures:
                _erase(handle, erasure, words)
        except (DiskFull, Evicted, Revoked, UnknownFlow):
            return  # refused: a fault did that, or the aggregator does not hold the flow yet

    def schedule(sim: Simulation) -> None:
        for name in names:
            if name in sim.devices and not re.search(r"\{(step|time)\}", flow):
                sim[name].flow(_fill(flow, {"device": name}, text=True))  # so it hears of what others write first
            action = partial(write, sim, name, [0])
            if every_s:
                sim.every(every_s, action, start_s=at_s + sim.random.random() * every_s, until_s=until_s)
            else:
                sim.at(at_s, action)

    return schedule


def _fill(value: Any, words: dict[str, Any], text: bool = False) -> Any:
    if isinstance(value, dict):
        return {_fill(key, words, text=True): _fill(item, words) for key, item in value.items()}
    if isinstance(value, list):
        return [_fill(item, words) for item in value]
    if not isinstance(value, str):
        return value
    whole = _PLACEHOLDER.fullmatch(value)
    return words[whole[1]] if whole and not text else _PLACEHOLDER.sub(lambda match: str(words[match[1]]), value)


def _delta(writes: list[_Write], words: dict[str, Any], noise: Callable[[int], bytes]) -> dict[Any, Any]:
    delta = {}
    for kind, path, value in writes:
        filled = noise(value) if kind == "blob" else _fill(value, words, text=kind == "text")
        keys = tuple(_fill(key, words, text=True) for key in path)
        delta[keys] = DELETE if kind == "delete" else _OPERATIONS[kind](filled)
    return delta


def _erase(handle: Flow, erasure: dict[str, Any], words: dict[str, Any]) -> None:
    if "text" in erasure:
        handle.erase(_fill(erasure["text"], words, text=True))
    else:
        handle.erase(path=tuple(_fill(key, words, text=True) for key in erasure["path"]))


def _try_out(
    place: Place, flow: str, device: str, writes: list[_Write], erasures: list[tuple[str, dict[str, Any]]]
) -> None:
    """Let the library check the names and values now, when its error can be given a line."""
    words = {"device": device, "step": 1, "time": 0.0}
    key: str | None = "flow"
    with Replica(":memory:") as replica:
        try:
            replica.flow(_fill(flow, words, text=True))
            for number, write in enumerate(writes):
                key = write[0]
                replica.flow(f"trial {number}").update(_delta([write], words, lambda size: b""))
            for number in range(len(erasures)):
                key, erasure = erasures[number]
                _erase(replica.flow("trial"), erasure, words)
            key = None
            if writes:
                replica.flow("trial").update(_delta(writes, words, lambda size: b""))
        except UsageError as error:
            place.fail(key, str(error))


def plan_agent(place: Place, run: str, names: list[str]) -> Callable[[Simulation], None]:
    file, _, function = run.replace("\\", "/").rpartition(":")
    path = place.path.parent / file
    if not file or not function.isidentifier():
        place.fail("run", 'must name a file and a function, as in "agent.py:main"')
    if not path.is_file():
        place.fail("run", f"there is no file {path}")

    def load() -> dict[str, Any]:
        try:
            return runpy.run_path(str(path), run_name="flowstate_agent")
        except Exception as error:
            place.fail("run", f"loading {path} raised {type(error).__name__}: {error}")

    functions = [name for name, value in load().items() if callable(value) and not name.startswith("_")]
    if function not in functions:
        place.fail("run", f"{file} has no function {function!r}; {suggest(function, functions)}")

    def schedule(sim: Simulation) -> None:
        agent = load()[function]  # anew for each run, or one seed's globals would leak into the next
        for name in names:
            sim.spawn(name, agent)

    return schedule
