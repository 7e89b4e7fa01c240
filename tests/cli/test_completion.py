import os
import pty
import re
import select
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from commands import attempt, run, write
from servers import FLOWSTATE

ODD = "o:d d,$(touch made)`touch made`'\"!*é\\x"


def ask_as_zsh(line):
    """The kind, word and description of each offer."""
    asked = {"_FLOWSTATE_COMPLETE": "zsh_complete", "COMP_WORDS": f"flowstate {line}"}
    with mock.patch.dict(os.environ, asked, COMP_CWORD=str(line.count(" ") + 1)):
        result = attempt()
    assert (result.status, result.err) == (0, "")
    return re.findall(r"(.*)\n(.*)\n(.*)\n", result.out)


def offered(line):
    return [word if kind == "plain" else f"any {kind}" for kind, word, _ in ask_as_zsh(line)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("co", ["completion", "conflicts", "compact"]),
        ("cloud re", ["revoke", "readmit", "retain"]),
        ("--v", ["--version"]),
        ("log ", ["any dir"]),
        ("log ann --secret-file ", ["any file"]),
        ("log ann --secret-file=", ["any file"]),
        ("log ann ", ["quiet", "trip"]),
        ("log --json -n 5 cloud t", ["trip"]),
        ("log ann -- -", []),
        ("log ann trip --s", ["--secret-file", "--since", "--set-aside"]),
        ("log ann trip --branch ", ["main", "plan-b"]),
        ("log ann trip --format=m", ["--format=mermaid"]),
        ("log ann trip --branch p", ["plan-b"]),
        ("cloud revoke ann ", []),
        ("cloud revoke cloud ", ["ann", "bob"]),
        ("cloud readmit cloud ann --flow q", ["quiet"]),
        ("log missing ", []),
        ("log ann missing ", []),
    ],
)
def test_what_is_offered(ids, line, expected):
    assert offered(line) == expected
    assert not Path("missing").exists() and "missing" not in run("flows", "ann")


def test_the_newest_states_are_offered_first(ids):
    states = offered("rewind ann trip ")
    assert (states[0], states[-1], len(states)) == (ids["rewind"][:8], ids["first"][:8], 5)


def test_an_encrypted_folder_is_completed_with_the_secret_on_the_line():
    run("secret", "new", "s")
    run("key", "a", "--secret-file", "s")
    Path("run.json").write_text('[{"role": "user", "content": "hi"}]')
    run("import", "a", "chat", "run.json", "--secret-file", "s")
    assert (offered("show a "), offered("show --secret-file s a ")) == ([], ["chat"])


def test_a_name_that_a_terminal_would_act_on_is_not_offered():
    for name in ("f\u202e", "fine"):
        write("a", name, {"x": "\x1b[2J"})
    assert offered("show a ") == ["fine"]
    ((_, _, about),) = ask_as_zsh("show a fine ")
    assert "[2J" in about and about.isprintable()


@pytest.fixture
def env(tmp_path):
    write("my robot", ODD, {"x": 1})
    path = f"{Path(FLOWSTATE[0]).parent}:{os.environ['PATH']}"
    return {"PATH": path, "HOME": str(tmp_path), "TERM": "dumb", "LC_ALL": "C.UTF-8", "PS1": "ready% "}


@pytest.mark.parametrize(
    ("shell", "setup"),
    [("bash --norc -i", "set -o emacs"), ("zsh -f -i", "bindkey -e; PS1='ready%% '; autoload compinit; compinit -uD")],
    ids=["bash", "zsh"],
)
def test_tab_in_a_real_shell_inserts_a_name_as_one_word_and_runs_none_of_it(env, shell, setup):
    ours, theirs = pty.openpty()

    def enter(keys):
        os.write(ours, f"{keys}\n".encode())
        shown = b""
        while not re.search(rb"\[end\].*ready% ", shown, re.S):
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)
        return re.findall(r"<<(.*?)>>", shown.decode(errors="replace"))  # the echo may cut a character

    def after_tab(keys):
        return enter(f"{keys}\x01words ")[1:]  # Ctrl-A, and then a command that prints its arguments

    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(shlex.split(shell), env=env, start_new_session=True, **terminal) as process:
        try:
            words = """words() { printf '<''<%s>''>' "$@"; echo '[''end]'; }"""
            enter(f'{setup}; eval "$(flowstate completion {shell.split()[0]})"; {words}; words')
            assert after_tab("flowstate sho\tmy\t") in (["show", "my robot"], ["show", "my robot/"])
            for typed in ("o:d", "'o:d d", '"o'):
                assert after_tab(f"flowstate show my\\ robot {typed}\t") == ["show", "my robot", ODD]
            assert after_tab("flowstate log --format=m\t") == ["log", "--format=mermaid"]
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert not Path("made").exists()


def test_fish_offers_commands_folders_and_flows(env):
    lines = ["flowstate sho", "flowstate show my", "flowstate show 'my robot' o"]
    script = "flowstate completion fish | source; for line in $argv; complete -C $line; end"
    done = subprocess.run(["fish", "--no-config", "-c", script, *lines], env=env, capture_output=True, text=True)
    assert [line.partition("\t")[0] for line in done.stdout.splitlines()] == ["show", "my robot/", ODD], done.stderr
    assert not Path("made").exists()
