"""What the devices of a scenario file do: declared writes, or the user's own agent code."""

from __future__ import annotations

import re
import runpy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ...edge import DELETE, Add, Append, Discard, Flow, Increment, Replica, Text
from ...proto.errors import DiskFull, Evicted, Revoked, UnknownFlow, UsageError
from ..files import suggest
from ..ledger.record import CLOUD
from ..simulation import Simulation
from .tables import Table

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


def read_work(table: Table, names: list[str], duration_s: float) -> Callable[[Simulation], None]:
    when = "at", "every", "until", "siblings"
    table.allow("devices", "flow", *when, "delete", "rewind", "erase", "erase_path", *_OPERATIONS)
    flow, at_s = table.text("flow"), table.seconds("at", 0, most=duration_s)
    every_s = table.seconds("every", 0, least=0.001)
    until_s = min(table.seconds("until", duration_s, least=at_s), duration_s)
    if "until" in table.items and not every_s:
        table.fail("until", "needs the key 'every' beside it")
    siblings = table.whole("siblings", 1, MAX_WRITES, 1)
    if len(names) * siblings * ((until_s - at_s) / every_s if every_s else 1) > MAX_WRITES:
        table.fail("every" if every_s else "siblings", f"makes more than {MAX_WRITES:,} writes")
    rewind = table.whole("rewind", 0, MAX_WRITES, 0)
    writes: list[tuple[str, tuple[str, ...], Any]]
    writes = [("delete", tuple(path.split(".")), None) for path in table.texts("delete", [])]
    for kind in _OPERATIONS:
        writes += [(kind, *leaf) for leaf in _leaves(table.get(kind, dict, "a table of paths and values", {}), kind)]
    paths = [path for _, path, _ in writes]
    for kind, path, value in writes:
        if paths.count(path) > 1:
            table.fail(kind, f"{'.'.join(path)} is written twice in one update")
        if kind == "blob" and (type(value) is not int or not 0 <= value <= MAX_BLOB_BYTES):
            table.fail(kind, f"must give a size in bytes, up to {MAX_BLOB_BYTES}")
    erasures: list[tuple[str, dict[str, Any]]] = [("erase", {"text": text}) for text in table.texts("erase", [])]
    erasures += [("erase_path", {"path": path.split(".")}) for path in table.texts("erase_path", [])]
    _rehearse(table, flow, names[0], writes, erasures)

    def write(sim: Simulation, name: str, steps: list[int]) -> None:
        if name not in (CLOUD, *sim.devices) or not sim.is_up(name):  # a clone may not exist yet
            return
        steps[0] += 1
        words = {"device": name, "step": steps[0], "time": round(sim.now, 3)}
        try:
            handle = sim[name].flow(_fill(flow, words, text=True))
            if rewind:
                own = [node for node in handle.history() if node.author_key == sim._ledger.keys[name].hex()][-rewind:]
                if own:
                    handle.rewind("+".join(own[0].parents) or "root")
            if writes:
                base = handle.base
                handle.update(_delta(writes, words, sim.random.randbytes))
                for _ in range(siblings - 1):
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


def _leaves(tree: dict[str, Any], kind: str, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Nested tables spell paths. What is appended is taken whole, so that it can be a record."""
    for key, value in tree.items():
        if isinstance(value, dict) and value and kind != "append":
            yield from _leaves(value, kind, (*path, *key.split(".")))
        else:
            yield (*path, *key.split(".")), value


def _fill(value: Any, words: dict[str, Any], text: bool = False) -> Any:
    if isinstance(value, dict):
        return {_fill(key, words, text=True): _fill(item, words) for key, item in value.items()}
    if isinstance(value, list):
        return [_fill(item, words) for item in value]
    if not isinstance(value, str):
        return value
    whole = _PLACEHOLDER.fullmatch(value)
    return words[whole[1]] if whole and not text else _PLACEHOLDER.sub(lambda match: str(words[match[1]]), value)


def _delta(
    writes: list[tuple[str, tuple[str, ...], Any]], words: dict[str, Any], noise: Callable[[int], bytes]
) -> dict[Any, Any]:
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


def _rehearse(
    table: Table,
    flow: str,
    device: str,
    writes: list[tuple[str, tuple[str, ...], Any]],
    erasures: list[tuple[str, dict[str, Any]]],
) -> None:
    """Let the library judge the names and values now, when its error can be given a line."""
    words = {"device": device, "step": 1, "time": 0.0}
    key: str | None = "flow"
    with Replica(":memory:") as replica:
        try:
            replica.flow(_fill(flow, words, text=True))
            for number, write in enumerate(writes):
                key = write[0]
                replica.flow(f"rehearsal {number}").update(_delta([write], words, lambda size: b""))
            for number in range(len(erasures)):
                key, erasure = erasures[number]
                _erase(replica.flow("rehearsal"), erasure, words)
            key = None
            if writes:
                replica.flow("rehearsal").update(_delta(writes, words, lambda size: b""))
        except UsageError as error:
            table.fail(key, str(error))


def read_agent(table: Table, names: list[str]) -> Callable[[Simulation], None]:
    table.allow("devices", "run")
    file, _, function = table.text("run").replace("\\", "/").rpartition(":")
    path = table.path.parent / file
    if not file or not function.isidentifier():
        table.fail("run", 'must name a file and a function, as in "agent.py:main"')
    if not path.is_file():
        table.fail("run", f"there is no file {path}")

    def load() -> dict[str, Any]:
        try:
            return runpy.run_path(str(path), run_name="flowstate_agent")
        except Exception as error:
            table.fail("run", f"loading {path} raised {type(error).__name__}: {error}")

    functions = [name for name, value in load().items() if callable(value) and not name.startswith("_")]
    if function not in functions:
        table.fail("run", f"{file} has no function {function!r}; {suggest(function, functions)}")

    def schedule(sim: Simulation) -> None:
        agent = load()[function]  # anew for each run, or one seed's globals would leak into the next
        for name in names:
            sim.spawn(name, agent)

    return schedule
