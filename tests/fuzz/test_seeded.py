"""A short run of each fuzzing target with seeded changes, which needs no atheris. `run.py` makes the long one."""

import importlib
import os
import random
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from flowstate.edge import FlowStateError

ROUNDS = int(os.environ.get("FLOWSTATE_TEST_SEEDS", 1))


@pytest.mark.parametrize(("name", "inputs"), [("tokens", 1000), ("messages", 150), ("bundles", 150), ("bases", 100)])
def test_changed_inputs_raise_only_our_own_errors(name, inputs, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    mutate, rng, outcomes = importlib.import_module("fuzz_mutations").mutate, random.Random(name), Counter()
    with closing(importlib.import_module(f"fuzz_{name}").Target(tmp_path)) as target:
        for mode, seed in rng.choices(target.seeds, k=inputs * ROUNDS):
            data = mutate(rng, seed)
            try:
                target.run(mode, data)
                outcomes["taken"] += 1
            except FlowStateError:
                outcomes["refused"] += 1
            except Exception as error:
                error.add_note(f"as a file for run.py: {(bytes([mode]) + data).hex()}")
                raise
    assert outcomes["taken"] and outcomes["refused"]
