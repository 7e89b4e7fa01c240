import json
import shlex

import pytest
from manual import assert_documented

from flowstate.cli import main
from flowstate.simulations import simulate
from flowstate.sync.document import cells


def test_a_story_is_told_and_its_page_is_written(tmp_path, capsys):
    assert main(["simulate", "travel", "--report", str(tmp_path / "r.html")]) == 0
    told = capsys.readouterr().out
    assert "trip: hotel" in told
    assert "Every invariant held" in told
    assert "Old Town Inn" in (tmp_path / "r.html").read_text()


def test_many_seeds_add_up_the_same_in_several_processes(tmp_path):
    arguments = ["simulate", "chaos", "--seed", "7", "--seeds", "2", "--jobs", "2"]
    assert main([*arguments, "--report", str(tmp_path / "r.json")]) == 0
    summary = json.loads((tmp_path / "r.json").read_text())
    assert_documented("simulate", summary)
    assert_documented("simulate", json.loads(simulate("travel").to_json()))
    assert (summary["passed"], summary["seeds"]) == (True, 2)
    assert summary["writes"] == simulate("chaos", 7).writes + simulate("chaos", 8).writes


def test_a_broken_invariant_prints_a_command_that_replays_it(monkeypatch, capsys, tmp_path):
    options = cells.Cell.options
    monkeypatch.setattr(cells.Cell, "options", lambda self: options(self)[:1])
    assert main(["simulate", "travel", "--seeds", "2", "--jobs", "1"]) == 1
    lines = capsys.readouterr().out.splitlines()
    first = next(line for line in lines if line.startswith("Broken: "))
    replay = next(line for line in lines if "replay: " in line).split("replay: ")[1]
    assert main([*shlex.split(replay)[1:], "--report", str(tmp_path / "r.html")]) == 1
    assert first in capsys.readouterr().out
    assert "An invariant was broken" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["drone"], "did you mean 'drones'?"),
        (["gone.toml", "--seeds", "9"], "gone.toml: cannot be read"),
        (["--report", "r.pdf"], ".html or .json"),
        (["--report", "no/such/folder/r.html"], "a folder that exists"),
    ],
)
def test_a_mistake_is_one_line_before_anything_runs(arguments, message, capsys):
    assert main(["simulate", *arguments]) == 2
    assert message in capsys.readouterr().err
