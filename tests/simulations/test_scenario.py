import re
from pathlib import Path

import pytest

from flowstate.simulations import InvalidScenario, Simulation, simulate
from flowstate.simulations.scenarios.scenario import read_scenario

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = """\
devices = ["a", "b"]
duration = "1m"

[[work]]
flow = "f"
at = "10s"
set = { "owner.café" = "{device}" }

[[fault]]
kind = "cut"
devices = "a"
for = "30s"
"""


def run(tmp_path, data):
    (tmp_path / "s.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return simulate(tmp_path / "s.toml")


def conflicts(report):
    return {one["path"]: sorted(side["value"] for side in one["candidates"]) for one in report.conflicts}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_scenario_saved_on_windows_just_works(tmp_path, encoding):
    report = run(tmp_path, SMALL.replace("\n", "\r\n").encode(encoding))
    assert report.passed
    assert conflicts(report) == {"owner.café": ["'a'", "'b'"]}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"1m"', "1m", 'line 2, column 13); a number with a unit goes in quotes, as in "5m"'),
        ('"1m"', '"soon"', "line 2, duration: must be a valid number, not 'soon'; a time is seconds, or"),
        ('"1m"', "nan", "line 2, duration: must be "),
        ('duration = "1m"', "", "needs the key 'duration'"),
        ('"b"]', '"a"]', "line 1, devices: two devices are named 'a'"),
        ('"b"]', '"d{1..5000}"]', "at most 1000 devices"),
        ('"cut"', '"cutt"', "line 10, [[fault]] 1, kind: 'cutt' is not known; did you mean 'cut'?"),
        ('"cut"', "\u201ccut\u201d", "curly quotes"),
        ("for =", "fro =", "line 12, [[fault]] 1, fro: is not a key here"),
        ('for = "30s"', 'at = "2m"', "line 12, [[fault]] 1, at: is after the scenario's end"),
        ('devices = "a"', 'devices = "z*"', "line 11, [[fault]] 1, devices: 'z*' matches no device"),
        ('devices = "a"', 'devices = "cloud"', "not to the aggregator"),
        (
            "[[fault]]",
            "[fault]",
            "line 9, fault: must be a valid list, not {'kind': 'cut', 'devices': 'a', 'for': '30s'}; head",
        ),
        (
            '"cut"',
            '"shape"\nloss = 30',
            "line 11, [[fault]] 1, loss: must be less than or equal to 1, not 30; write 0.3",
        ),
        ('"cut"', '"trace"\nfile = "gone.csv"', "gone.csv: cannot be read"),
        ('"cut"', '"trace"', "line 9, [[fault]] 1: needs the key 'file'"),
        ('"cut"', '"cut"\ngap = 3', "line 11, [[fault]] 1, gap: is not a key of a 'cut' fault"),
        ('"cut"', '"restore"', "line 12, [[fault]] 1, for: is not a key of a 'restore' fault"),
        ("duration", "durration", "line 2, durration: is not a key here; did you mean 'duration'?"),
        ('"1m"', '"1m"\n[network]\ndelay = "2h"', "line 4, [network], delay: must be less than or equal to 3600"),
        ('"10s"', "true", "line 6, [[work]] 1, at: must be a valid number, not 'True'"),
        ('"10s"', '"-1s"', "line 6, [[work]] 1, at: must be greater than or equal to 0"),
        ('"10s"', '"2m"', "line 6, [[work]] 1, at: is after the end, which is at 60 s"),
        ('at = "10s"', "every = 0", "line 6, [[work]] 1, every: must be greater than or equal to 0.001"),
        ('at = "10s"', "siblings = 0", "line 6, [[work]] 1, siblings: must be greater than or equal to 1"),
        ('at = "10s"', "siblings = 1.5", "line 6, [[work]] 1, siblings: must be a valid integer"),
        ('at = "10s"', "blob = { a = -1 }", "line 6, [[work]] 1, blob: must be greater than or equal to 0, not -1"),
        ('at = "10s"', "add = [1]", "line 6, [[work]] 1, add: must be a table of paths and values"),
        ('"f"', "7", "line 5, [[work]] 1, flow: must be text in quotes, not 7"),
        ("set =", "increment =", "line 7, [[work]] 1, increment: "),
        ('flow = "f"', 'flow = ""', "line 5, [[work]] 1, flow: "),
        ("[[fault]]", '[[agent]]\nrun = "gone.py:main"\n[[fault]]', "line 10, [[agent]] 1, run: there is no file"),
    ],
)
def test_a_mistake_is_reported_with_its_place_and_cause(tmp_path, old, new, message):
    with pytest.raises(InvalidScenario, match=re.escape(message)):
        run(tmp_path, SMALL.replace(old, new))


def test_a_scenario_in_a_legacy_encoding_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(InvalidScenario, match="line 7: is not Unicode text; save the file as UTF-8"):
        run(tmp_path, SMALL.encode("cp1252"))


def test_a_number_in_quotes_means_the_same(tmp_path):
    text = (
        'devices = ["a"]\nduration = <40>\n[network]\nloss = <0.1>\ndelay = <0.05>\nbandwidth_kbps = <900>\n'
        '[[work]]\nflow = "f"\nevery = <10>\nsiblings = <2>\nblob = { b = <50> }\n'
        '[[fault]]\nkind = "clock"\nat = <1e1>\noffset = <-60>\nrate = <2>\n'
    )
    plain, quoted = (run(tmp_path, re.sub("[<>]", quote, text)) for quote in ("", '"'))
    assert (plain.passed, plain.writes) == (True, 8)
    assert quoted == plain


def test_every_kind_of_fault_in_a_file_really_occurs(tmp_path):
    (tmp_path / "link.csv").write_text("duration_ms,bandwidth_kbps\n3000,100\n3000,0\n")
    faults = {
        "link cut one way": 'kind = "cut"\ndirection = "up"\nfor = 3',
        "site cut off": 'kind = "partition"\nfor = 3',
        "cascade of cuts": 'kind = "cascade"\ngap = 1\nfor = 1',
        "link flapped": 'kind = "flap"\nup = 1\ndown = 1\nfor = 4',
        "message lost": 'kind = "shape"\nloss = 1\nfor = 10',
        "outage in a trace": 'kind = "trace"\nfile = ".\\\\link.csv"\nfor = 7',
        "crash after a commit, aggregator": 'kind = "crash"\ndevices = "cloud"\nboundary = 1',
        "write refused by a full disk, device": 'kind = "full-disk"\nfor = 10',
        "clock upset, device": 'kind = "clock"\noffset = "-2y"\nfor = 5',
        "restored from a backup, device": 'kind = "restore"\ndevices = "b"\nbackup_at = 50',
        "cloned, device": 'kind = "clone"\ndevices = "a"\nas = "c"',
        "rogue: signed a garbled message": 'kind = "rogue"\ndevices = "b"\nfor = 100',
        "database emptied, aggregator": 'kind = "empty-aggregator"',
        "broker stopped": 'kind = "broker-down"\nfor = 5',
    }
    text = 'devices = ["a", "b"]\nduration = 400\n[[work]]\nflow = "f"\nevery = 8\nincrement = { n = 1 }\n'
    text += "".join(f"[[fault]]\nat = {20 * n}\n{keys}\n" for n, keys in enumerate(faults.values()))
    report = run(tmp_path, text)
    assert report.violations == []
    assert [fault for fault in faults if not report.faults.get(fault)] == []


def test_a_fault_outlasts_the_end_of_another_on_the_same_link(tmp_path):
    faults = [("cut", 10, 20), ("flap", 15, 5), ("cut", 25, 10), ("partition", 40, 20), ("cut", 45, 5)]
    faults += [("shape", 70, 10), ("shape", 75, 10)]
    text = 'devices = ["a", "b"]\nduration = 100\n'
    for kind, at_s, for_s in faults:
        text += f'[[fault]]\nkind = "{kind}"\nat = {at_s}\nfor = {for_s}\n' + "loss = 0.2\n" * (kind == "shape")
    assert [span for span in run(tmp_path, text).machines[1]["timeline"] if span[2] != "connected"] == [
        [10, 35, "cut off"],
        [40, 45, "peers only"],
        [45, 50, "cut off"],
        [50, 60, "peers only"],
        [70, 85, "poor link"],
    ]


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        ("drones", {"landing": ["'farm road'", "'gravel bar'"]}),
        ("warehouse", {"dock.A": ["'robot-2'", "'robot-5'"]}),
        ("travel", {"hotel": ["'Old Town Inn'", "'Station Hotel'"]}),
    ],
)
def test_each_story_ends_with_its_one_true_conflict(story, expected):
    report = simulate(story)
    assert report.violations == []
    assert conflicts(report) == expected
    assert len(report.lost_to_last_write_wins) > 1


def test_the_example_runs_its_own_agent_over_its_own_trace():
    report = simulate(EXAMPLES / "simulate_couriers.toml")
    assert report.violations == []
    assert report.faults["outage in a trace"] > 0
    assert report.conflicts
    assert all(conflict["path"].startswith("parcels.") for conflict in report.conflicts)


def test_an_agents_error_fails_the_run_and_names_its_line(tmp_path):
    (tmp_path / "agent.py").write_text("def main(replica):\n    yield 5\n    replica.flow('f').get()['missing']\n")
    report = run(tmp_path, SMALL + '[[agent]]\nrun = "agent.py:main"\n')
    assert [(one["time_s"], one["detail"]) for one in report.violations] == [(5, "KeyError: 'missing' (agent.py:3)")]


def test_the_scenario_in_the_manual_runs(tmp_path):
    manual = (EXAMPLES.parent / "docs" / "simulator.md").read_text()
    report = run(tmp_path, re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1].replace('"30s"', '"2m"'))
    assert (report.passed, report.writes) == (True, 20)


def test_declared_work_writes_what_it_says(tmp_path):
    (tmp_path / "s.toml").write_text(
        'devices = ["r{08..09}"]\nduration = 9\n'
        '[[work]]\nflow = "of/{device}"\nevery = 2\nuntil = 6\ndevices = "r09"\nset = { a = { b = "{step}" }, x = 1 }\n'
        'append = { log = { by = "{device}!" } }\nadd = { seen = "{step}" }\nblob = { scan = 20000 }\n'
        '[[work]]\nflow = "of/{device}"\nat = 7\ndevices = "r09"\nrewind = 1\ndelete = ["x"]\ndiscard = { seen = 1 }\n'
    )
    scenario = read_scenario(tmp_path / "s.toml")
    with Simulation(scenario.devices) as sim:
        for step in scenario.steps:
            step(sim)
        sim.run(scenario.duration_s)
        state = sim.cloud.flow("of/r09").get().to_dict()
    assert len(state.pop("scan")) == 20000
    assert state == {"a": {"b": 2}, "log": [{"by": "r09!"}] * 2, "seen": {2}}
