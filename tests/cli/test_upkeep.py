import io
import re
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from commands import attempt, refused, run_json
from servers import wait_until

from flowstate.cli import main
from flowstate.cli.display.progress import Progress
from flowstate.edge import Replica
from flowstate.sync.history.erasing import cleanup


@pytest.mark.parametrize("folder", ["bob", "cloud"])
def test_erase_says_when_a_large_folder_must_be_compacted_and_compact_ends_that(ids, monkeypatch, folder):
    monkeypatch.setattr(cleanup, "MAX_REWRITTEN_BYTES", 0)
    erased = attempt("erase", folder, "trip", "--text", "Casa Azul")
    assert erased.status == 0 and "flowstate compact" in erased.err
    assert run_json("erase", folder, "trip", "--text", "museum")["traces"]
    assert not run_json("compact", folder)["traces"]
    assert not any(b"Casa Azul" in path.read_bytes() for path in Path(folder).glob("flowstate.db*"))
    assert run_json("show", folder, "trip")["values"]["hotel"] == {"name": "Miramar", "nights": 2}


def test_compact_names_a_flow_that_it_skipped(tmp_path):
    with Replica(tmp_path) as replica:
        for n in range(10):
            replica.flow("bad").update({"n": n})
    with closing(sqlite3.connect(tmp_path / "flowstate.db")) as database, database:
        database.execute("UPDATE nodes SET body = x'00'")
    assert "Skipped 1 flow, first 'bad'" in attempt("compact", str(tmp_path), "--max-bytes", "0").err


def test_a_secret_file_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("~old key").write_bytes(bytes(range(32)))
    Replica("robot", secret=bytes(range(32))).close()
    monkeypatch.setenv("FLOWSTATE_SECRET_FILE", "~old key")
    with Replica("robot") as replica:
        assert replica.flows() == []


def test_an_aggregator_takes_no_size(ids):
    assert "evicts nothing" in refused("compact", "cloud", "--max-bytes", "1GB")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("line", "bar"),
    [
        ("verify ann", "verifying .* 8/8"),
        ("compact ann", "compacting .* 2/2"),
        ("import ann f run.json", "importing .* 3/3"),
    ],
)
def test_a_long_command_fills_a_bar_on_a_terminal_and_wipes_it(ids, monkeypatch, line, bar):
    Path("run.json").write_text('{"role": "user", "content": "hi"}\n' * 3)
    terminal, leave = Terminal(), Progress.__exit__

    def leave_late(self, *_):  # the command is too quick to show a bar
        wait_until(lambda: re.search(bar, terminal.getvalue()), what=bar)
        leave(self)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(Progress, "__exit__", leave_late)
    assert main(line.split()) == 0
    assert f"[{'#' * 24}]" in terminal.getvalue() and terminal.getvalue().endswith("\r\x1b[K")
