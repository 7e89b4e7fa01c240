import re
from pathlib import Path

import numpy
import pytest
from commands import Background, attempt, invite, on_terminal, refused, run, run_json, write
from servers import wait_until

from flowstate.cli.arguments import size
from flowstate.cli.display.states import format_value
from flowstate.cloud import Service
from flowstate.cloud.aggregator import Aggregator
from flowstate.edge import Append, Atomic, Replica
from flowstate.sync.storage.chunks import Chunks


def noise(count, seed=0):
    return numpy.random.default_rng(seed).integers(0, 256, count, dtype="uint8")


def join(*names):
    for name in names:
        run("join", name, invite(), "--name", name)


@pytest.fixture
def chunks_read(monkeypatch):
    read, get = [], Chunks.get
    monkeypatch.setattr(Chunks, "get", lambda self, chunk: read.append(chunk) or get(self, chunk))
    return read


@pytest.mark.parametrize(
    "value",
    [
        numpy.arange(9000, dtype=">f4").reshape(90, 100),
        numpy.arange(300_000, dtype="int64").reshape(3, -1),
        numpy.arange(9000).astype("datetime64[s]"),
        numpy.zeros(9000, [("x", "f4"), ("y", "i2")]),
        numpy.array(["word"] * 9000),
        noise(3_000_000).tobytes(),
        (1, noise(90_000)),
    ],
    ids=["small", "streamed", "times", "records", "words", "bytes", "tuple"],
)
def test_a_tensor_is_described_as_if_it_had_been_loaded(value):
    write("a", "f", {"k": value})
    assert run("show", "a", "f", "--path", "k") == f"{format_value(value)}\n"


def test_no_text_loads_more_than_the_start_of_a_large_tensor(chunks_read):
    with Replica("a") as replica:
        flow = replica.flow("f")
        base = flow.update({"scans": Append(noise(4_000_000))})
        flow.update({"map": noise(4_000_000, 1), "scans": Append(1)})
        flow.update(base, {"map": noise(4_000_000, 2)})
    for words in (["show", "f"], ["log", "f"], ["diff", "f", base], ["conflicts"], ["flows"]):
        chunks_read.clear()
        out = run(words[0], "a", *words[1:])
        assert len(chunks_read) <= 6 and ("uint8[4000000]" in out or words == ["flows"]), words
    assert "+ scans[1]: 1\n" in run("diff", "a", "f", base)
    assert run_json("flows", "a")[0]["conflicts"] == 1


def test_values_that_must_be_loaded_to_be_described_have_a_budget():
    scan = numpy.zeros(1_000_000, "uint8")
    write("a", "f", {"poses": Append(*({"t": t, "scan": scan} for t in range(70)))})  # a little over 64 MiB
    first, *_, last = run("show", "a", "f").splitlines()[2:]
    assert "t: 0" in first and last == "  - (large value, 1.0 MB)"


def test_equal_tensors_of_two_writers_are_no_conflict_and_no_difference(served):
    join("a", "b")
    nodes = [write(name, "f", {"map": noise(1_500_000)}) for name in "ab"]
    for name in "ab":
        run("sync", name)
    assert run("conflicts", "b") == run("diff", "b", "f", *nodes) == ""


def test_on_demand_tensors_stay_away_until_show_is_told_to_fetch_them(served):
    join("a", "b")
    write("a", "f", {"n": {7: noise(200_000), 8: 1}, "pose": Atomic({"t": 5, "scan": noise(200_000, 1)})})
    assert re.search(r"tensors +4 chunks to send, 0 to receive", run("status", "a"))
    run("sync", "a")
    assert "--follow" in refused("sync", "b", "--tensors", "on-demand")
    run("sync", "b", "--follow", "*", "--tensors", "on-demand")
    for words in (["log", "b", "f"], ["diff", "b", "f", "root"], ["show", "b", "f"]):
        assert '"$elsewhere": 2000' in run(*words, "--json")
        assert run(*words).count("(not here, 200.0 kB)") == 2
    assert "--fetch" in refused("show", "b", "f", "--path", "pose.t", status=3)
    assert run_json("show", "b", "f", "--path", "pose.t", "--fetch") == 5
    assert run("show", "b", "f").count("not here") == 1
    served.revoke("b")
    assert "flowstate rekey" in refused("show", "b", "f", "--fetch")
    run("rekey", "b", invite())
    run("sync", "b", "--follow", "*", "--tensors", "all")
    assert run_json("show", "b", "f") == run_json("show", "a", "f")


def test_compact_evicts_only_what_the_aggregator_has_and_reading_says_so(served, nats_server):
    join("a")
    write("a", "f", {"map": noise(2_000_000)})
    shown = run("show", "a", "f")
    unsent = attempt("compact", "a", "--max-bytes", "1MB")
    assert unsent.status == 1 and "Unacknowledged: f; sync first" in unsent.err and run("show", "a", "f") == shown
    run("sync", "a")
    assert "Used or changed lately: f" in attempt("compact", "a", "--max-bytes", "1MB").err
    Path("a/flowstate.use").unlink()  # as if no program had opened it
    done = run_json("compact", "a", "--max-bytes", "1MB")
    assert done["bytes_after"] < 1_000_000 < done["bytes_before"] and done["evicted_flows"] == []
    assert "not here, 2.0 MB" in run("show", "a", "f")

    wait_until(lambda: "and 1 flow" in attempt("compact", "a", "--max-bytes", "0", "--idle", "1s").out)
    assert "1 evicted flow" in attempt("conflicts", "a").err
    assert "f     (evicted)" in run("flows", "a") and run_json("flows", "a")[0]["evicted"]
    assert run("show", "a", "f", "--fetch") == shown
    run("compact", "a", "--max-bytes", "1MB")
    nats_server.kill()
    assert "when the aggregator is in reach" in refused("show", "a", "f", "--fetch", status=3)


def test_a_capped_sync_draws_a_bar_that_fills_and_is_wiped(served):
    join("a")
    write("a", "f", {"map": noise(1_500_000)})
    assert "500 bytes" in refused("sync", "a", "--uplink", "10")
    shown = on_terminal("sync", "a", "--uplink", "600kB")
    bars = [len(cells) for cells in re.findall(r"\rsyncing \[(#*) *\] sent 1, received 0, ", shown)]
    assert len(set(bars)) > 1 and bars == sorted(bars)
    assert shown.endswith("\r\x1b[KUp to date: sent 1 node, received 0.\n")


def test_live_devices_name_their_peers_and_one_can_keep_to_itself(nats_server, tmp_path):
    with Aggregator.create("fleet", nats=nats_server.url) as aggregator, Service(aggregator):
        join("a", "b", "c")
    write("a", "f", {"x": 1})
    assert "--live" in refused("sync", "c", "--no-peers")
    with (
        Background(tmp_path / "shy", "sync", "c", "--live", "--follow", "*", "--no-peers") as shy,
        Background(tmp_path / "live", "sync", "b", "--live", "--follow", "*") as live,
        Replica("a") as replica,
    ):
        shy.expect("Retrying")
        replica.start_sync()
        live.expect("Syncing with a.")
        wait_until(lambda: run_json("flows", "b"))
        wait_until(lambda: run_json("status", "b")["peers"] == ["a"])
        assert re.search(r"peers +a\n", run("status", "b")) and run_json("flows", "c") == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0", 0), ("900B", 900), ("200kB", 200_000), ("1.1GB", 1_100_000_000), ("2 GiB", 2 << 30), ("5M", 5_000_000)],
)
def test_sizes(text, expected):
    assert size(text) == expected


@pytest.mark.parametrize("text", ["", "-1", "1.5", "1Mb", "1,000", "GB", "1e9", "nan"])
def test_what_is_not_plainly_a_size_is_refused(text):
    assert "is not a size" in refused("compact", "a", "--max-bytes", text)
