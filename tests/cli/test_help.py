import re
import shlex
import subprocess
import sys

import pytest
from commands import COMMANDS, attempt, refused, run
from manual import MANUAL, SECTIONS

from flowstate.cli import _build_parser


def test_the_manual_has_a_section_for_each_command_and_no_other():
    assert sorted(SECTIONS) == sorted(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_names_each_flag(command):
    flags = {flag for action in COMMANDS[command]._actions for flag in action.option_strings if flag.startswith("--")}
    assert flags - {"--help", "--json", "--secret-file"} <= set(re.findall(r"--[a-z][a-z-]*", SECTIONS[command]))
    assert "--json" not in flags or re.search(r"^JSON[:,]", SECTIONS[command], re.M)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_explains_each_argument_and_has_an_example_that_parses(command):
    assert all(action.help for action in COMMANDS[command]._actions)
    examples = run(*command.split(), "--help").partition("\nexample:\n")[2].splitlines()
    ours = [words for words in map(shlex.split, examples) if " ".join(words).startswith(f"flowstate {command}")]
    assert ours
    for words in ours:
        end = next((n for n, word in enumerate(words) if word in ("<", ">", "|", "&")), None)
        assert _build_parser().parse_args(words[1:end]).run is COMMANDS[command].get_default("run")


def test_help_imports_nothing_heavy():
    program = "import sys; from flowstate.cli import main; main(['--help']); print(*sys.modules, file=sys.stderr)"
    loaded = set(subprocess.run([sys.executable, "-Pc", program], capture_output=True, text=True).stderr.split())
    assert "flowstate.cli.commands.reading" in loaded
    heavy = {"asyncio", "cryptography", "msgpack", "nats", "numpy", "sqlite3", "flowstate.edge", "flowstate.sync"}
    assert not loaded & heavy


def test_help_is_also_a_command():
    assert (run("help"), run("help", "cloud", "init")) == (run("--help"), run("cloud", "init", "--help"))


def test_the_manual_leads_to_the_page_that_explains_each_command():
    table = MANUAL.partition("## Rules")[0]
    assert [name for name in COMMANDS if not re.search(f"`(cloud )?{name.removeprefix('cloud ')}`", table)] == []


def test_the_version_is_printed():
    assert re.fullmatch(r"flowstate \d+\.\d+\S*\n", run("--version"))


@pytest.mark.parametrize("words", [[], ["cloud"]])
def test_no_command_lists_the_commands_and_fails(words):
    result = attempt(*words)
    parser = _build_parser().subcommands["cloud"] if words else _build_parser()
    assert result.status == 2 and all(f"  {name} " in result.err for name in parser.subcommands)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("shwo a b", "did you mean `flowstate show`"),
        ("cloud srve a", "did you mean `flowstate cloud serve`"),
        ("zzzz", "no command 'zzzz'; see `flowstate --help`"),
        ("show a", "FLOW; see `flowstate show --help`"),
        ("show a b --jso", "--jso; see `flowstate show --help`"),
        ("show '' b", "not the name of a folder"),
        ("log a b --limit 0", "not a whole number"),
        ("sync a --timeout nan", "not a number of seconds"),
        ("sync a --timeout 5 --live", "not allowed with"),
        ("cloud invite a --expires 7", "such as 90s"),
        ("resolve a b c", "--take --value --delete"),
    ],
)
def test_a_wrong_command_line_gets_one_line(line, cause):
    assert cause in refused(*shlex.split(line))
