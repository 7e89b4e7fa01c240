import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from flowstate.edge import Append, Increment, Replica

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "examples" / "real_run.py"
DATA = ROOT.parent / "shared" / "data"


def run(cwd, *arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], cwd=cwd, capture_output=True, text=True)


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the public data folder")
def test_real_runs_and_flights_survive_a_killed_broker(tmp_path):
    done = run(tmp_path, DATA, "--runs", "12", "--poses", "200")
    assert done.returncode == 0, done.stdout + done.stderr
    lines = (DATA / "booking.jsonl").read_bytes().splitlines()[:12]
    messages = sum(len(json.loads(line)["messages"]) for line in lines)
    assert "killed nats-server" in done.stdout and "7 replicas verified" in done.stdout
    assert done.stdout.endswith(f"OK: {messages} messages and 400 poses were read back exactly\n")


@pytest.mark.parametrize(
    ("stored", "same"),
    [
        ([{"n": 1}, np.zeros(2)], True),
        ([{"n": 1}], False),
        ([np.zeros(2), {"n": 1}], False),
        ([{"n": True}, np.zeros(2)], False),
        ([{"n": 1}, -np.zeros(2)], False),
    ],
)
def test_its_check_notices_an_item_that_is_lost_moved_or_changed(stored, same):
    differences = runpy.run_path(str(SCRIPT))["differences"]
    with Replica(":memory:") as replica:
        replica.flow("f").update({"log": Append(*(("s", item) for item in stored)), "count": Increment(2)})
        found = list(differences(replica, {"device": [("f", "s", {"n": 1}), ("f", "s", np.zeros(2))]}))
    assert found == ([] if same else ["f is not what was written"])


def test_bad_input_is_named_with_its_line(tmp_path):
    (tmp_path / "booking.jsonl").write_text('\ufeff{"id": "a", "messages": []}\r\n\r\n{"id": "b"}\r\n', "utf-8")
    done = run(tmp_path, tmp_path)
    assert done.returncode == 2 and "booking.jsonl, line 3" in done.stderr
