import io
import signal
from pathlib import Path

from commands import refused, run, write

from flowstate.cli import main


def test_a_pattern_cannot_silently_replace_another_of_the_same_name():
    write("d", "f", {"passport": "P12345678"})
    assert "'id'" in refused("scan", "d", "--pattern", "id=P[0-9]{8}", "--pattern", "id=X[0-9]{8}")


def test_mcp_makes_no_folder_for_a_flow_that_cannot_exist():
    assert "flow name" in refused("mcp", "d", "--flow", "")
    assert not Path("d").exists()


def test_a_list_of_changes_that_is_cut_short_does_not_pass_for_a_whole_one(ids, monkeypatch):
    assert run("cloud", "changes", "cloud").count("\n") > 1

    class InterruptedOutput(io.StringIO):
        def write(self, text):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("sys.stdout", InterruptedOutput())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert main(["cloud", "changes", "cloud"]) == 130
        assert main(["cloud", "changes", "cloud", "--watch"]) == 0
    finally:
        signal.signal(signal.SIGINT, previous)
