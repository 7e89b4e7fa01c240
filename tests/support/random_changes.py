"""What the tests of documents draw their random histories from."""

import os
import re

import numpy as np
from oracle import canonical

from flowstate.edge import (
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
    Text,
)
from flowstate.sync.document import backlog, engine, items, liveness
from flowstate.sync.document.combining import patches, totals
from flowstate.sync.document.text import merge as text
from flowstate.sync.document.text import weave
from flowstate.sync.flow import writable
from flowstate.sync.graph import ancestry

SEEDS = int(os.environ.get("FLOWSTATE_TEST_SEEDS", 4))
FIRST_SEED = int(os.environ.get("FLOWSTATE_TEST_FIRST_SEED", 0))


def shrink_caches(monkeypatch):
    """So that short histories cross snapshots, slices and pages."""
    monkeypatch.setattr(engine, "SAVE_WEIGHT", 2000)
    monkeypatch.setattr(engine, "SLICE_GENERATIONS", 5)
    monkeypatch.setattr(engine, "CACHED_STATES", 4)
    monkeypatch.setattr(backlog, "LONG_WINDOW", 0)
    monkeypatch.setattr(ancestry, "_PATIENCE", -2)
    monkeypatch.setattr(text, "_LONG_HISTORY", 2)
    monkeypatch.setattr(text, "_KEPT_VERSIONS", 2)
    for module in patches, totals:
        monkeypatch.setattr(module, "TILE_CELLS", 5)
    for check in "check_spending", "check_rewind":  # so that shares are overdrawn, as by a restored device
        monkeypatch.setattr(writable, check, lambda *_: None)
    monkeypatch.setattr(items, "_PAGE_ITEMS", 2)
    monkeypatch.setattr(liveness, "_FEW_CLOCKS", 1)
    monkeypatch.setattr(weave, "_MEASURED_VIEWS", 4)


def edited(rng, text):
    text = text if type(text) is str else "one two é😀 four\nfive 6 seven\neight nine\n"
    if rng.random() < 0.7:  # among few words and lines, so that writers often make equal edits
        parts = re.findall(r"\s*\S+|\s+", text) if rng.random() < 0.6 else text.splitlines(keepends=True)
        at = rng.choice([0, len(parts), rng.randint(0, len(parts))])
        parts[at : at + rng.randrange(2)] = rng.choice([[], [" go"], [" 7"], ["stop\n"], ["stop\n", "wait\n"]])
        return "".join(parts)
    for _ in range(rng.randint(1, 2)):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["", "x", " new ", "ß"]) + text[at + rng.randint(0, 3) :]
    return text


def changed_dict(rng, old, depth=0):
    new = dict(old) if type(old) is dict else {"x": 1, "y": 2}
    key = rng.choice("xyz")
    if rng.random() < 0.2:
        new.pop(key, None)
    else:
        new[key] = (
            changed_dict(rng, new.get(key), depth + 1) if key == "z" and depth < 2 else rng.choice([0, 1, 2, [1]])
        )
    return new


def patched(rng, old):
    if type(old) is not np.ndarray or rng.random() < 0.1:
        return np.full(rng.choice([(3, 4), (3, 4), (4, 3)]), rng.randrange(2), "<i2")
    rows, columns = (rng.choice([rng.randrange(3), slice(rng.randrange(3), None), slice(None, None, 2)]) for _ in "rc")
    return Patch((rows, columns), rng.randrange(4))


def progressed(rng, old):
    if type(old) is str or (old is None and rng.random() < 0.3):
        return Advance(rng.choice("stu"), rng.choice([("s", "t", "u")] * 4 + [("u", "t", "s")]))
    return rng.choice([Max, Max, Max, Min])(rng.choice([0, 1, 1.0, 2, 2.5, 3]))


COMBINING = Advance, Allot, Give, Max, Min, Patch, Spend


def edited_list(rng, old):
    if type(old) is not list or not old:
        return rng.choice([[1, 2, 3, 4], Insert(0, 5, 6, 7)])
    index, to = rng.randrange(len(old)), rng.randrange(len(old))
    return rng.choice([Insert(index, rng.randrange(1000)), Remove(index), Move(index, to), Move(0, to)])


CHANGES = {
    "route": edited_list,
    "stock": lambda rng, old: rng.choice(
        [Allot({"p": 2, "q": 1}), Allot({"p": 5}), Spend(rng.randrange(2)), Give(1, "q")]
    ),
    "progress": progressed,
    "patch": patched,
    "scalar": lambda rng, old: rng.choice([0, 1, True, 2.5, "s", None, [], [7], set(), {1, 2}, Atomic({"k": 1})]),
    "delete": lambda rng, old: DELETE,
    "dict": changed_dict,
    "increment": lambda rng, old: Increment(rng.choice([1, 10, 100, 0.1])),
    "append": lambda rng, old: Append(*(rng.randrange(1000) for _ in range(rng.randint(1, 3)))),
    "set": lambda rng, old: rng.choice([Add, Add, Discard])(rng.randrange(3)),
    "text": lambda rng, old: Text(edited(rng, old)),
}
MIXES = {
    "everything": list(CHANGES),
    "dicts": ["dict", "dict", "dict", "delete", "scalar", "increment", "append"],
    "counters": ["increment"] * 4 + ["delete", "dict"],
    "routes": ["route"] * 14 + ["append"] * 3 + ["delete", "scalar", "dict"],
    "lists": ["append"] * 8 + ["delete"],
    "sets": ["set"] * 6 + ["scalar", "dict", "delete"],
    "totals": ["stock", "progress"] * 4 + ["increment", "scalar", "delete", "dict"],
    "arrays": ["patch"] * 14 + ["delete", "dict"],
    "texts": ["text"] * 14 + ["delete"],
}
PATHS = [("a",), ("a",), ("b",), ("a", "x"), ("a", "z"), ("a", "z", "x")]


def value_at(state, path):
    for key in path:
        state = state.get(key) if hasattr(state, "get") else None
    return state


def assert_matches(oracle, state):
    wanted, conflicts = oracle.state(state.id)
    assert canonical(state.to_dict()) == canonical(wanted)
    found = {path: [canonical(one.value) for one in candidates] for path, candidates in state.conflicts.items()}
    assert found == {path: list(map(canonical, candidates)) for path, candidates in conflicts.items()}
