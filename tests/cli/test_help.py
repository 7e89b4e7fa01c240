import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from commands import COMMANDS, attempt, flags_of, refused, run
from manual import JSON_KEYS


def test_the_reference_in_the_manual_is_what_the_commands_say():
    script = Path(__file__).parents[2] / "scripts" / "cli_reference.py"
    done = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_manual_gives_the_json_of_each_command_that_has_some():
    assert sorted(JSON_KEYS) == sorted(name for name in COMMANDS if "--json" in flags_of(name))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_each_argument_and_has_an_example_that_parses(name):
    assert all(one.help for one in COMMANDS[name].params)
    examples = run(*name.split(), "-h").partition("\nExample:\n")[2].splitlines()
    ours = [words for words in map(shlex.split, examples) if " ".join(words).startswith(f"flowstate {name}")]
    assert ours
    for words in ours:
        end = next((n for n, word in enumerate(words) if word in ("<", ">", "|", "&")), None)
        COMMANDS[name].make_context(name, words[1 + len(name.split()) : end])


def modules_after(*words):
    program = "import sys; from flowstate.cli import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    return set(subprocess.run([sys.executable, "-Pc", program, *words], capture_output=True, text=True).stderr.split())


def test_a_list_of_commands_imports_none_of_the_library_and_a_command_only_its_own_module():
    heavy = {"asyncio", "cryptography", "msgpack", "nats", "numpy", "sqlite3", "flowstate.edge", "flowstate.sync"}
    assert modules_after("--help") & {"click", *heavy} == {"click"}
    loaded = modules_after("show", "missing", "trip")
    assert {name for name in loaded if ".cli.commands." in name} == {"flowstate.cli.commands.reading"}
    assert not loaded & {"asyncio", "nats", "numpy", "pydantic", "flowstate.cloud"}


def test_help_is_also_a_command():
    assert (run("help"), run("help", "cloud", "init")) == (run("--help"), run("cloud", "init", "--help"))


def test_the_version_is_printed():
    assert re.fullmatch(r"flowstate \d+\.\d+\S*\n", run("--version"))


@pytest.mark.parametrize("words", [[], ["cloud"]])
def test_no_command_lists_the_commands_and_fails(words):
    result = attempt(*words)
    names = {name.split()[len(words)] for name in COMMANDS if name.split()[: len(words)] == words}
    assert result.status == 2 and names and all(f"  {name} " in result.err for name in names)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("shwo a b", "Did you mean 'show'? See `flowstate --help`."),
        ("cloud srve a", "'serve'"),
        ("zzzz", "No such command 'zzzz'. See `flowstate --help`."),
        ("show a", "'FLOW'. See `flowstate show --help`."),
        ("show a b --jso", "Did you mean '--json'? See `flowstate show --help`."),
        ("show a b --path", "requires an argument. See `flowstate show --help`."),
        ("erase a b --path --dry-run", "'--path' requires an argument"),
        ("completion", "bash, zsh, fish"),
        ("show '' b", "not the name of a folder"),
        ("log a b --limit 0", "0 is not in the range"),
        ("sync a --timeout nan", "not a number of seconds"),
        ("sync a --timeout 5 --live", "not allowed with"),
        ("cloud invite a --expires 7", "such as 90s"),
        ("resolve a b c", "--take, --value, --delete"),
    ],
)
def test_a_wrong_command_line_gets_one_line(line, cause):
    assert cause in refused(*shlex.split(line))
