"""The comparison with the peers runs, measures every row, and notices a contender that cheats. No speed is asserted."""

import importlib
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks" / "peers"
PEERS = ["Loro", "pycrdt", "SqliteSaver", "SqliteSaver, DeltaChannel"]
# For each row, who must be measured beside FlowState, and how many targets it has.
ROWS = {
    "update": ({"floor", "Loro"}, 1),
    "queue": (set(), 2),
    "growth": ({"Loro"}, 1),
    "past": ({"Loro"}, 2),
    "catch-up": ({"bare loop", "Loro"}, 5),
    "disk": ({"JSON", "Loro"}, 1),
    "merge": ({"Loro"}, 2),
    "lagging": (set(), 0),
    "ageing": (set(), 10),
    "siblings": (set(), 1),
    "live": ({"bare round trip", "Loro"}, 1),
    "busy": ({"FlowState, idle"}, 1),
    "reconnect": (set(), 1),
    "link-bulk": ({"bare TCP"}, 2),
    "link-catch-up": ({"bare TCP"}, 4),
    "link-live": ({"bare TCP"}, 2),
    "live-fleet": ({"floor"}, 2),
    "idle-fleet": ({"floor"}, 2),
    "import": ({"required dependencies", "Loro"}, 2),
}


def run(folder, *arguments):
    command = [sys.executable, FOLDER / "run.py", "--scale", "0.001", "--repeats", "1", "--out", "out", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, cwd=folder) as process:
        try:
            return subprocess.CompletedProcess(command, stderr=process.stderr.read(), returncode=process.wait())
        finally:
            process.terminate()  # after a time-out; a kill would leave its servers running


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module
    for path in FOLDER.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_every_row_is_measured(tmp_path):
    """With one peer: each process of LangGraph's takes over a second to start. The others are tried below."""
    messages = [
        {"role": "user", "content": "héllo"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
    ]
    for name in "booking.jsonl", "coding.jsonl":
        (tmp_path / name).write_text(json.dumps({"messages": messages}) + "\r\n\r\n", encoding="utf-8-sig")
    done = run(tmp_path, "--data", ".", "--peers", "loro")
    assert done.returncode == 0, done.stderr
    out = tmp_path / "out"
    assert {path.name for path in out.iterdir()} == {"results.md", "results.json", "results.png"}
    assert (out / "results.png").read_bytes().startswith(b"\x89PNG")
    results, text = json.loads((out / "results.json").read_text()), (out / "results.md").read_text()
    assert results["setting"]["Data, chat"].startswith("booking.jsonl; 2 items")
    assert results["setting"]["Data, flight"].startswith("generated")
    assert {table["row"] for table in results["tables"]} == set(ROWS)
    for row, (others, targets) in ROWS.items():
        tables = [table for table in results["tables"] if table["row"] == row]
        assert {"FlowState", *others} <= set(tables[0]["lines"]), row
        assert tables[0]["lines"]["FlowState"].get("peak memory", math.inf) > 1e7
        assert sum(len(table["targets"]) for table in tables) == targets, row
    for table in results["tables"]:
        assert f"### {table['title']}" in text
        for name, line in table["lines"].items():
            # The kernel counts another process's time in hundredths of a second.
            figures = [figure for column, figure in line.items() if column != "aggregator's CPU"]
            assert figures and all(0 < figure < math.inf for figure in figures), (table["title"], name)
        for target in table["targets"]:
            assert target["value"] in [figure for line in table["lines"].values() for figure in line.values()]
            line = next(line for line in text.splitlines() if line.startswith(f"| {target['measure']} | "))
            assert line.endswith("| yes |" if target["value"] <= target["most"] * target["reference"] else "| **no** |")


@pytest.mark.parametrize("contender", ["FlowState", *PEERS])
def test_a_contender_reads_its_past_and_writes_on_after_it_was_closed(module, tmp_path, contender):
    bench = module("bench").Bench(tmp_path, None, 1, [], 1, 600)
    history = bench.history(contender, 6)
    store = bench.store(contender, history.folder)
    store.start()
    assert all(wall > 0 for wall, _ in store.write_steps(range(6, 8)))
    assert store.read(history.versions[2]) == store.workload.state(range(3))
    assert store.read(history.versions[4], False) == {**store.workload.step(4), "log": [store.workload.item(4)]}
    store.check_stored({"run": range(8)})


@pytest.mark.parametrize("contender", ["FlowState", "floor", *PEERS])
def test_a_contender_that_loses_a_step_is_caught(module, tmp_path, contender):
    bench = module("bench").Bench(tmp_path, None, 1, [], 1, 1)
    store = bench.store(contender, tmp_path / "store", "flight")
    store.start("whole")
    store.write_steps(range(3))
    store.select("gap")
    store.write_steps(range(0, 3, 2))
    store.check_stored({"whole": range(3)})
    with pytest.raises(module("workers").BenchmarkError, match="did not read back"):
        store.check_stored({"gap": range(3)})
    store.close()


def test_only_a_peer_is_given_up_on_and_the_report_says_where(module, tmp_path, monkeypatch):
    monkeypatch.setattr(module("bench"), "BUILT_APART_STEPS", 0)
    bench, unreached = module("bench").Bench(tmp_path, None, 1, ["Loro"], 1, patience_s=1e-9), {}
    assert list(bench.histories(["FlowState", "Loro"], 101, unreached, "flight")) == ["FlowState"]
    table = module("results").Table("Title", "Method.", {"time": "s"}, {"FlowState": {"time": 1}}, unreached=unreached)
    assert "- Loro: stopped at 100 of 101 steps" in module("report").details(table)


def test_a_peer_wins_where_it_costs_less_and_a_reference_never_does(module):
    lines = {"FlowState": (0.002, 1500), "floor": (0.0001, 1), "Loro": (0.00099999, 2000), "pycrdt": (0.0015, 1500)}
    units = {"time": "s", "disk": "B"}
    table = module("results").Table("T", "", units, {k: dict(zip(units, v, strict=True)) for k, v in lines.items()})
    assert module("report").peer_wins(table) == [["T", "time", "2 ms", "Loro, 1 ms"]]


def test_data_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "booking.jsonl").write_text("not JSON")
    done = run(tmp_path, "--data", ".")
    assert done.returncode == 1 and "cannot read the chat data" in done.stderr and "Traceback" not in done.stderr
