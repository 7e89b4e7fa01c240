"""Rules that hold for every command. A new one fails here until it has a line in LINES."""

import contextlib
import os
import shlex
import shutil
import sqlite3
from collections import defaultdict
from pathlib import Path

import pytest
from commands import COMMANDS, attempt, flags_of, invite, refused, run, run_json, strict_json
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.sqlite import SqliteSaver
from manual import assert_documented
from servers import NatsServer

from flowstate.cloud import Service
from flowstate.cloud.aggregator import Aggregator
from flowstate.edge import Replica

CONTROLS = "\x1b]0;x\x07\x1b[2J\r\n\x7f\x9b\u202e"
NAMES = {"device": f"d{CONTROLS}", "fleet": f"f{CONTROLS}", "flow": "trip\u202e", "name": "ann\u202e"}
LINES = {
    "completion": "bash",
    "join": "{device} {token} --name {name}",
    "sync": "{device}",
    "rekey": "{device} {token}",
    "cloud init": "{fleet}-2",
    "cloud invite": "{fleet}",
    "cloud backup": "{fleet} {fleet}-2",
    "cloud confirm": "{fleet}",
    "cloud delete": "{fleet} {flow}",
    "cloud retain": "{fleet} {flow}/* --keep 1d --archive {flow}-cold",
    "cloud late": "{fleet} --bring-in {flow}",
    "cloud claims": "{fleet}",
    "cloud break": "{fleet} {flow} k",
    "cloud changes": "{fleet}",
    "cloud devices": "{fleet}",
    "cloud revoke": "{fleet} {name}",
    "cloud readmit": "{fleet} gone --dry-run",
    "cloud broker-config": "{fleet} out",
    "cloud certify": "{fleet} {key} --name {name}-2 -o {flow}.fsb",
    "flows": "{device}",
    "show": "{device} {flow}",
    "log": "{device} {flow}",
    "diff": "{device} {flow} root",
    "conflicts": "{device}",
    "ui": "{device} --token",
    "resolve": "{device} {flow} k --take {node}",
    "rewind": "{device} {flow} root",
    "import": "{device} {flow}-2 run.json",
    "import-threads": "{device} {root}/threads.sqlite",
    "status": "{device}",
    "verify": "{device}",
    "compact": "{device}",
    "unfollow": "{device} {flow}/*",
    "drop": "{device} {flow}",
    "secret new": "{device}.secret",
    "export": "{device} {flow} -o out.fsb",
    "check": "bundle.fsb --fleet {fleet_key} --nodes",
    "load": "{device} bundle.fsb",
    "key": "{device}",
    "repair": "{device}",
    "scan": "{device} --reveal",
    "erase": "{device} {flow} --everything --dry-run",
}
# These run until they are stopped, take seconds, or need more than this fleet. They only meet wrong folders here.
ELSEWHERE = {
    "demo": "",
    "simulate": "",
    "cloud serve": "{fleet}",
    "cloud migrate": "{fleet} --database postgresql:///flowstate?host={root}",
    "cloud mirror": "{fleet} --to unix://{root}/no-redis.sock",
    "watch": "{device} {flow}",
    "mcp": "{device}",
    "secret change": "{device} secret",
}
WITH_A_FOLDER = [name for name, command in COMMANDS.items() if any(one.name == "folder" for one in command.params)]
MAKE_A_FOLDER = {"cloud init", "join", "import", "import-threads", "key", "mcp"}
REFILL_A_DATABASE = {"cloud serve", "cloud invite", "cloud broker-config", "cloud certify", "load", "repair"}
ONLY_READ = ["flows", "show", "log", "diff", "conflicts", "status", "verify", "export", "check", "scan", "erase"]
ONLY_READ += ["cloud claims", "cloud devices", "cloud changes", "cloud readmit"]


@pytest.fixture(scope="module")
def _template(tmp_path_factory):
    root = tmp_path_factory.mktemp("every")
    with contextlib.chdir(root), NatsServer() as broker:
        fleet_key = run_json("cloud", "init", "fleet", "--nats", broker.url)["fleet"]
        with Replica("device") as replica:
            replica.follow(NAMES["flow"] + "/*")
            flow = replica.flow(NAMES["flow"])
            base = flow.update({CONTROLS: f"{CONTROLS} ann@example.com"}, meta={CONTROLS: CONTROLS})
            flow.update({"k": CONTROLS})
            node = flow.update(base, {"k": [CONTROLS]})
        with Aggregator("fleet") as aggregator, Service(aggregator):
            run("join", "device", invite(), "--name", NAMES["name"])
            run("join", "gone", invite(), "--name", "gone")
            run("sync", "device")
            aggregator.revoke("gone")
            aggregator.flow(NAMES["flow"]).claim(("k", CONTROLS))
        run("export", "device", "-o", "bundle.fsb")
        run("secret", "new", "secret")
        run("key", "encrypted device", "--secret-file", "secret")
        run("cloud", "init", "encrypted fleet", "--nats", broker.url, "--secret-file", "secret")
        Path("run.json").write_text('[{"role": "user", "content": "hi"}]')
        with SqliteSaver.from_conn_string("threads.sqlite") as saver:
            saver.put({"configurable": {"thread_id": CONTROLS, "checkpoint_ns": ""}}, empty_checkpoint(), {}, {})
        names = {"token": invite(), "key": run("key", "spare").strip(), "node": node, "fleet_key": fleet_key}
        for folder in ("device", "fleet"):
            os.rename(folder, NAMES[folder])
        yield root, NAMES | names | {"root": str(root)}


@pytest.fixture
def line(_template, tmp_path):
    """Fills the folder with a fleet, and gives a command's words, on its own folder or another."""
    root, names = _template
    shutil.copytree(root, tmp_path, dirs_exist_ok=True)

    def words(command, folder=None):
        first, *rest = (word.format_map(names) for word in shlex.split((LINES | ELSEWHERE)[command]))
        return [*command.split(), first if folder is None else folder, *rest]

    return words


def kind(command):
    return "fleet" if command.startswith("cloud ") else "device"


def is_plain(result):
    return all(line.isprintable() for line in (result.out + result.err).split("\n"))


def files():
    return {path for path in Path().rglob("*") if not path.name.endswith(("-wal", "-shm"))}


def rows(folder):
    with contextlib.closing(sqlite3.connect(Path(folder, "flowstate.db"))) as database:
        tables = ("flows", "nodes", "heads", "chunks", "certificates")
        return [database.execute(f"SELECT count(*) FROM {table}").fetchall() for table in tables]


def test_every_command_is_covered():
    assert sorted([*LINES, *ELSEWHERE]) == sorted(COMMANDS)


def test_every_command_with_results_has_json_and_every_one_with_a_folder_takes_its_secret():
    def having(flag):
        return {name for name in COMMANDS if flag in flags_of(name)}

    assert set(COMMANDS) - having("--json") == {"cloud serve", "mcp", "completion"}
    assert having("--secret-file") == set(WITH_A_FOLDER)


def test_a_flag_takes_the_same_kind_of_value_in_every_command():
    kinds = defaultdict(set)
    for name in COMMANDS:
        for flag, option in flags_of(name).items():
            kinds[flag].add((option.is_flag, option.metavar))
    kinds["--keep"].remove((False, "DIR"))  # the demo's, which users already type
    assert {flag: found for flag, found in kinds.items() if len(found) > 1} == {}


@pytest.mark.parametrize("command", LINES)
def test_piped_output_is_plain_whatever_is_stored_and_json_is_as_documented(line, command):
    forms = [[], ["--json"]] if "--json" in flags_of(command) else [[]]
    for number, flags in enumerate(forms):
        shutil.copytree(".", f"../{Path.cwd().name}-{number}")
        with contextlib.chdir(f"../{Path.cwd().name}-{number}"), contextlib.ExitStack() as stack:
            words = line(command)
            if command == "cloud break":
                run("cloud", "confirm", NAMES["fleet"])  # it is a copy, which decides no claim
            if command in ("join", "sync", "rekey", "repair"):
                aggregator = stack.enter_context(Aggregator(NAMES["fleet"]))
                aggregator.confirm_restore()  # it is a copy, whose invitations are void
                words = [aggregator.invite() if word.startswith("fs1_") else word for word in words]
                assert stack.enter_context(Service(aggregator)).wait_connected(20)
            result = attempt(*words, *flags)
        assert result.status == (command == "scan") and (result.out or result.err) and is_plain(result), result
        for document in (result.out.splitlines() or [""]) if flags else ():
            assert_documented(command, strict_json(document))


@pytest.mark.parametrize("command", ONLY_READ)
def test_a_reading_command_adds_no_file_flow_or_node(line, command):
    folder = NAMES[kind(command)]
    before = files(), rows(folder)
    attempt(*line(command))
    assert (files() - {Path("out.fsb")}, rows(folder)) == before


@pytest.mark.parametrize("command", WITH_A_FOLDER)
def test_a_wrong_folder_gets_one_line_and_nothing_is_made(line, command):
    Path("empty").mkdir()
    before = files()
    wrong = ["run.json"] if command == "ui" else ["run.json", f"encrypted {kind(command)}"]  # --token opens nothing
    if command not in MAKE_A_FOLDER:
        wrong += "empty", f"missing{CONTROLS}"
    if kind(command) == "fleet":
        wrong.append(NAMES["device"])
    for folder in wrong:
        result = attempt(*line(command, folder))
        assert result.status in (2, 4) and result.err.count("\n") == 1 and is_plain(result), result
    assert files() == before


@pytest.mark.parametrize("command", sorted(set(WITH_A_FOLDER) - REFILL_A_DATABASE - {"cloud init", "ui"}))
def test_a_lost_or_ruined_database_gets_one_line_with_its_cure(line, command):
    database = Path(NAMES[kind(command)], "flowstate.db")
    for path in database.parent.glob("flowstate.db*"):
        path.unlink()
    if command not in MAKE_A_FOLDER:
        assert "lost its database" in refused(*line(command), status=2 if command == "cloud migrate" else 4)
        assert not database.exists()
    database.write_bytes(b"ruined" * 1000)
    assert "flowstate repair" in refused(*line(command), status=4)


@pytest.mark.parametrize("command", sorted(set(LINES) - {"join", "sync", "rekey", "repair"}))
def test_no_value_of_any_argument_brings_a_traceback(line, command):
    words, start = line(command), len(command.split())
    # Not those that name an address or a program: they have tests of their own.
    flags = [
        flag
        for flag, option in flags_of(command).items()
        if flag.startswith("--") and not option.is_flag and option.metavar not in ("URL", "HOST:PORT", "COMMAND")
    ]
    for value in ("", f"~{CONTROLS}\udcff", "9" * 5000):
        replaced = [[*words[:at], value, *words[at + 1 :]] for at in range(start, len(words))]
        for odd in [*replaced, *([*words, flag, value] for flag in flags)]:
            result = attempt(*odd)
            assert is_plain(result) and (result.status < 2 or result.err.count("\n") == 1), (odd, result)
