import os
import re
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import numpy
import pytest
from commands import Background, attempt, on_terminal, refused, run, run_json, strict_json, write
from servers import FLOWSTATE

from flowstate.edge import DELETE, Append, Replica, Text

MERGED = {"log": ["go", "museum"], "spent": 15}
READERS = [
    ["flows"],
    ["status"],
    ["verify"],
    ["conflicts"],
    ["show", "trip"],
    ["log", "trip"],
    ["diff", "trip", "root"],
]
either_folder = pytest.mark.parametrize("folder", ["ann", "cloud"])


def contents(folder):
    with closing(sqlite3.connect(Path(folder, "flowstate.db"))) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {table: database.execute(f"SELECT * FROM {table}").fetchall() for table in tables}


@either_folder
def test_show_prints_the_merged_state_and_marks_its_conflict(ids, folder):
    shown = run_json("show", folder, "trip")
    assert shown["heads"] == sorted([ids["rewind"], ids["bob"]])
    name = shown["values"]["hotel"]["name"]
    assert shown["values"] == {**MERGED, "hotel": {"name": name, "nights": 2}}
    assert run("show", folder, "trip").splitlines()[1:] == [
        "hotel:",
        f'  name: "{name}"  (in conflict)',
        "  nights: 2",
        'log: ["go", "museum"]',
        "spent: 15",
    ]


@either_folder
def test_every_short_id_that_is_printed_can_be_pasted_back(ids, folder):
    merged = re.search(r"[0-9a-f]{8}\+[0-9a-f]{8}", run("show", folder, "trip"))[0]
    assert run_json("show", folder, "trip", merged) == run_json("show", folder, "trip")
    for line in run("log", folder, "trip").splitlines():
        assert run_json("show", folder, "trip", line[:8])["state"].startswith(line[:8])
    assert strict_json(run("show", folder, "trip", "--json", ids["car"][:6]))["values"]["car"] is True


def test_show_picks_a_path_and_warns_when_it_is_provisional(ids):
    assert run_json("show", "ann", "trip", "--path", "hotel.nights") == 2
    assert "provisional" in attempt("show", "ann", "trip", "--path", "hotel.name").err
    assert "has no spent.x" in refused("show", "ann", "trip", "--path", "spent.x.y")


def test_a_large_array_is_summed_up_in_text_and_whole_in_json(tmp_path):
    with Replica(tmp_path) as replica:
        replica.flow("f").update({"map": numpy.arange(40_000, dtype="int32").reshape(200, 200)})
    assert "map: int32[200, 200](0, 1, 2, 3, 4, 5, 6, 7, ...)" in run("show", tmp_path, "f")
    assert run_json("show", tmp_path, "f", "--path", "map")["$array"]["data"] == list(range(40_000))


@either_folder
def test_a_branch_is_read_apart(ids, folder):
    assert run_json("show", folder, "trip", "--branch", "plan-b")["values"]["boat"] == 1
    assert "on plan-b) boat = 1" in run("log", folder, "trip", "--branch", "plan-b")
    assert run_json("conflicts", folder, "--branch", "plan-b") == []
    assert "no flow has a branch" in refused("conflicts", folder, "--branch", "plan-c")


@either_folder
def test_log_is_newest_first_and_marks_what_was_undone(ids, folder):
    nodes = run_json("log", folder, "trip")
    assert (nodes[0]["id"], nodes[0]["target"], nodes[-1]["id"]) == (ids["rewind"], ids["ann"], ids["first"])
    assert [node["id"] for node in nodes if node["undone"]] == [ids["car"]]
    assert {"kind": "increment", "path": ["spent"], "value": 10} in nodes[-1]["operations"]
    assert run_json("log", folder, "trip", "-n", 2) == nodes[:2]
    since = run_json("log", folder, "trip", "--since", ids["ann"][:8])
    assert {node["id"] for node in since} == {ids["car"], ids["rewind"], ids["bob"]}
    drawn = run("log", folder, "trip", "--graph")
    assert drawn.count("●") == 5 and f"rewind to {ids['ann'][:8]}" in drawn
    assert re.search(r"│ ● .*\(undone.*\) car = true", drawn)


@either_folder
def test_diff_shows_changes_additions_and_new_items(ids, folder):
    assert run("diff", folder, "trip", ids["first"], ids["bob"]).splitlines() == [
        '- hotel.name: "none"',
        '+ hotel.name: "Casa Azul"',
        '+ log[1]: "museum"',
    ]
    assert {"path": ["car"], "before": True, "after": {"$absent": True}} in run_json("diff", folder, "trip", ids["car"])
    assert run("diff", folder, "trip", ids["ann"], ids["rewind"]) == ""


def test_diff_tells_apart_values_that_python_calls_equal(tmp_path):
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        before = flow.update({"k": [1]})
        flow.update({"k": [True, 2]})
    assert run("diff", tmp_path, "f", before) == "- k: [1]\n+ k: [true, 2]\n"


@either_folder
def test_conflicts_and_flows_list_what_is_open(ids, folder):
    (conflict,) = run_json("conflicts", folder)
    assert (conflict["flow"], conflict["path"]) == ("trip", ["hotel", "name"])
    assert sorted(conflict["candidates"], key=lambda side: side["author"]) == [
        {"value": "Miramar", "author": "ann", "node": ids["ann"]},
        {"value": "Casa Azul", "author": "bob", "node": ids["bob"]},
    ]
    assert f'  {ids["bob"][:8]}  bob  "Casa Azul"\n' in run("conflicts", folder, "trip")
    assert attempt("conflicts", folder, "quiet") == (0, "", "No conflicts.\n")
    listed = [(flow["flow"], flow["conflicts"], flow["branches"]) for flow in run_json("flows", folder)]
    assert listed == [("quiet", 0, ["main"]), ("trip", 1, ["main", "plan-b"])]


@either_folder
def test_reading_changes_nothing_and_creates_no_flow_or_branch(ids, folder):
    before = contents(folder)
    for command, *rest in READERS:
        run(command, folder, *rest)
    for command, *rest in (["show"], ["log"], ["conflicts"], ["watch"], ["diff", "root"]):
        assert "flowstate flows" in refused(command, folder, "tirp", *rest)
        assert "no branch 'b'" in refused(command, folder, "trip", *rest, "--branch", "b")
    assert contents(folder) == before


@pytest.mark.parametrize(
    "words", [*READERS, ["watch", "trip"], ["sync"], ["rewind", "trip", "root"]], ids=lambda w: w[0]
)
def test_a_wrong_folder_is_refused_and_left_as_it_was(tmp_path, words):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    assert "does not exist" in refused(words[0], tmp_path / "missing", *words[1:])
    assert "is not a device's" in refused(words[0], tmp_path / "empty", *words[1:])
    assert "is not a device's" in refused(words[0], tmp_path / "file", *words[1:])
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "file"]


@either_folder
def test_a_lost_database_is_reported_and_not_made_anew(ids, folder):
    for path in Path(folder).glob("flowstate.db*"):
        path.unlink()
    assert "lost its database" in refused("verify", folder, status=4)
    assert not Path(folder, "flowstate.db").exists()


@either_folder
@pytest.mark.parametrize("state", ["0" * 8, "abc", "zzzzzzzz", "+", "", "\udcff"], ids=ascii)
def test_an_unknown_state_is_a_mistake(ids, folder, state):
    assert "flowstate log" in refused("show", folder, "trip", state)
    refused("log", folder, "trip", "--since", state)


def test_control_characters_never_reach_the_terminal(tmp_path):
    text = "a\x1b]0;title\x07\x1b[2J\r\n\x00\x7f\x9b\u202e\ud800z"
    with Replica(tmp_path) as replica:
        flow = replica.flow("f\u202e")
        first = flow.update(
            {text: {text: text}, "items": Append(text, text * 9), "text": Text(text)}, meta={text: text}
        )
        flow.update({(text, text): numpy.array([text[:-2]])})
        flow.update(first, {(text, text): {text}})
    name = "f\u202e"
    for command, *rest in (["show", name], ["log", name], ["diff", name, "root"], ["conflicts"], ["flows"], ["status"]):
        for flags in ([], ["--json"]):
            out = run(command, tmp_path, *rest, *flags)
            assert "\\u" in out and all(line.isprintable() for line in out.split("\n")), (command, out)
    assert refused("show", tmp_path / text[:10], "f")[:-1].isprintable()
    assert run_json("show", tmp_path, name)["values"]["text"] == text
    coloured = on_terminal("log", tmp_path, name, "--graph")
    assert "\x1b[33m" in coloured and re.sub(r"\x1b\[\d+m|\n", "", coloured).isprintable()


def test_colour_can_be_turned_off(ids):
    assert on_terminal("log", "ann", "trip", NO_COLOR="1") == run("log", "ann", "trip")


def test_a_closed_pipe_and_a_narrow_encoding_give_no_traceback(tmp_path):
    with Replica(tmp_path) as replica:
        replica.flow("f").update({"items": ["café" * 20] * 5000})
    command, env = [*FLOWSTATE, "show", tmp_path, "f"], {**os.environ, "PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env) as process:
        assert b"caf\\xe9" in process.stdout.read(200)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_watch_prints_another_processes_nodes_and_conflicts(ids, tmp_path):
    with (
        Background(tmp_path / "text", "watch", "ann", "quiet") as text,
        Background(tmp_path / "json", "watch", "ann", "quiet", "--json") as lines,
        Replica("ann") as replica,
    ):
        text.expect("Watching")
        lines.expect("Watching")
        flow = replica.flow("quiet")
        base = flow.base
        written = [flow.update({"x": 2}), flow.update(base, {"x": DELETE})]
        text.expect("conflict at x")
        flow.get()
        written.append(flow.resolve(("x",), 3))
        text.expect("resolved x")
        lines.expect(written[-1])
        assert (text.stop(signal.SIGINT), lines.stop()) == (0, 0)
    assert "x = 3" in text.out and "(absent)" in text.out
    seen = [node["id"] for line in lines.out.splitlines() for node in strict_json(line)["nodes"]]
    assert sorted(seen) == sorted(written)


def test_log_shows_an_erasure_and_what_it_left(ids):
    run("erase", "cloud", "trip", "--text", "Casa Azul")
    run("erase", "cloud", "trip", "--path", "car")
    lines = {line[:8]: line for line in run("log", "cloud", "trip").splitlines()}
    assert re.search(r'1 erased\) log \+= \["museum"\]$', lines[ids["bob"][:8]])
    assert lines[ids["car"][:8]].endswith("1 erased) nothing is left")
    nodes = run_json("log", "cloud", "trip")
    assert [node["kind"] for node in nodes[:2]] == ["erase", "erase"] and "erase records" in lines[nodes[0]["id"][:8]]
    assert {node["id"] for node in nodes if node["erased"]} == {ids["bob"], ids["car"]}


@pytest.mark.parametrize(
    ("line", "status", "lines"),
    [
        ("flows d >&-", 0, 0),
        ("flows missing 2>&-", 2, 0),
        ("load d - <&-", 2, 1),
        ("flows d >/dev/full", 4, 1),
        ("flows missing 2>/dev/full", 2, 0),
    ],
)
def test_a_closed_or_full_stream_keeps_the_exit_status_and_gives_no_traceback(line, status, lines):
    if "/dev/full" in line and not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    write("d", "f", {"x": 1})
    command = ["sh", "-c", f'"$@" {line}', "sh", *FLOWSTATE]
    done = subprocess.run(command, capture_output=True, env={**os.environ, "PYTHONUNBUFFERED": ""}, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", lines), done.stderr


def test_the_log_calls_a_dict_empty_only_if_it_was_assigned_empty():
    for delta in {"guest": {"mail": "a@b.cd"}}, {"hotel": {"id": 1}}, {"hotel": {"id": 1}, "cart": {}}:
        write("d", "f", delta)
    run("erase", "d", "f", "--text", "a@b.cd")
    log = run("log", "d", "f")
    assert "hotel = {...}, cart = {}" in log and "guest = {...}" in log
