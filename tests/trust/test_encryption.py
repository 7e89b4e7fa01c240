"""Encryption at rest."""

import logging
import os
import sqlite3
from contextlib import closing

import pytest
from direct_network import DirectFleet

from flowstate.cloud import Aggregator
from flowstate.edge import Append, Corrupted, Replica, WrongSecret
from flowstate.memory import Memory
from flowstate.sync.storage.folder.key_file import load_secret, read_keys

SECRET, OTHER = bytes(range(32)), bytes(range(1, 33))
MARK = os.urandom(24)  # no compression can hide it
WORD = "zq" + MARK.hex()[:12]


def fill(replica):
    flow = replica.flow("f")
    for n in range(300):
        flow.update({"log": Append(MARK + os.urandom(200)), "n": n}, meta={"why": MARK})
    flow.update({"blob": os.urandom(50_000) + MARK + os.urandom(200_000)})
    memory = Memory(replica.flow("chat"))
    memory.add({"role": "user", "content": f"my code is {WORD}"})
    assert memory.recall(WORD)


def holds(folder, *needles):
    data = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    return [any(needle in one for one in data) for needle in needles]


@pytest.mark.parametrize("secret", [None, SECRET])
def test_no_record_chunk_snapshot_index_or_key_is_on_the_disk_in_the_clear(tmp_path, secret):
    with closing(DirectFleet(tmp_path, secret=secret)) as fleet:
        device = fleet.device("robot", options={"secret": secret})
        fill(device)
        device.sync()
        assert len(fleet.cloud.flow("f").get()["log"]) == 300
        for holder, name in ((device, "robot"), (fleet.cloud, "cloud")):
            assert holder.host.database.value("SELECT count(*) FROM pages") > 0
            seed = read_keys(next((tmp_path / name).glob("*.key")), load_secret(secret)).seed
            assert holds(tmp_path / name, MARK, seed.hex().encode()) == [secret is None] * 2
        assert holds(tmp_path / "robot", WORD.encode()) == [secret is None]
        device.compact()
        assert holds(tmp_path / "robot", MARK) == [secret is None]
    keys = [tmp_path / "robot" / "device.key", tmp_path / "cloud" / "fleet.key"]
    assert [path.stat().st_mode & 0o777 for path in keys] == [0o600, 0o600]


def test_the_files_are_private_even_in_a_folder_that_is_not(tmp_path):
    tmp_path.chmod(0o755)
    with Replica(tmp_path) as replica:
        replica.flow("f").update({"k": 1})
        assert {path.name for path in tmp_path.iterdir() if path.stat().st_mode & 0o077} == set()
        assert (tmp_path / "flowstate.db-wal").exists()


def test_a_secret_comes_from_bytes_a_file_a_function_or_the_environment(tmp_path, monkeypatch):
    with Replica(tmp_path / "r", secret=SECRET) as replica:
        replica.flow("f").update({"k": 1})
    files = {"raw": SECRET, "hex": f"{SECRET.hex()}\n".encode(), "windows": f"{SECRET.hex()}\r\n".encode("utf-16")}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    ways = [({}, secret) for secret in (lambda: SECRET, *(tmp_path / name for name in files))]
    ways += [({"FLOWSTATE_SECRET": SECRET.hex()}, None), ({"FLOWSTATE_SECRET_FILE": str(tmp_path / "hex")}, None)]
    for variables, secret in ways:
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            with Replica(tmp_path / "r", secret=secret) as replica:
                assert replica.flow("f").get() == {"k": 1}


@pytest.mark.parametrize(
    ("made_with", "opened_with", "cause"),
    [
        (SECRET, None, "is encrypted"),
        (SECRET, OTHER, "not the secret"),
        (None, SECRET, "not encrypted"),
        (SECRET, SECRET.hex(), "not a str"),
        (SECRET, SECRET[:16], "not 16 bytes"),
    ],
)
def test_a_wrong_secret_is_named_and_never_quoted(tmp_path, caplog, made_with, opened_with, cause):
    caplog.set_level(logging.DEBUG)
    Replica(tmp_path / "r", secret=made_with).close()
    Aggregator.create(tmp_path / "c", "nats://127.0.0.1:1", secret=made_with).close()
    for kind, name in ((Replica, "r"), (Aggregator, "c")):
        with pytest.raises(WrongSecret, match=cause) as caught:
            kind(tmp_path / name, secret=opened_with)
        assert not any(shown in f"{caught.value}{caplog.text}" for shown in (SECRET.hex()[:16], repr(SECRET)[2:20]))


def test_an_empty_variable_does_not_switch_encryption_off(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWSTATE_SECRET", "")
    with pytest.raises(WrongSecret, match="FLOWSTATE_SECRET must hold"):
        Replica(tmp_path / "r")
    assert not (tmp_path / "r").exists()


def test_the_secret_can_be_changed(tmp_path):
    with Replica(tmp_path / "r", secret=SECRET) as replica:
        replica.flow("f").update({"k": 1})
        replica.change_secret(OTHER)
        replica.flow("f").update({"j": 2})
    with Aggregator.create(tmp_path / "c", "nats://127.0.0.1:1", secret=SECRET) as cloud:
        cloud.change_secret(OTHER)
    for kind, name in ((Replica, "r"), (Aggregator, "c")):
        with pytest.raises(WrongSecret):
            kind(tmp_path / name, secret=SECRET)
    with Replica(tmp_path / "r", secret=OTHER) as replica, Aggregator(tmp_path / "c", secret=OTHER) as again:
        assert (replica.flow("f").get(), again.fleet) == ({"k": 1, "j": 2}, cloud.fleet)
    with Replica(tmp_path / "plain") as plain, pytest.raises(WrongSecret, match="made with a secret"):
        plain.change_secret(OTHER)


@pytest.mark.parametrize("trick", ["swapped", "plain"])
def test_a_swapped_or_plain_row_is_not_read(tmp_path, trick):
    with Replica(tmp_path, secret=SECRET) as replica:
        flow = replica.flow("f")
        first, _ = flow.update({"k": 1}), flow.update({"k": 2})
        genuine = flow.internal.flow.node(flow.internal.position_of(first)).body
    with closing(sqlite3.connect(tmp_path / "flowstate.db")) as database, database:
        (position, _), (_, other) = database.execute("SELECT position, body FROM nodes ORDER BY position")
        body = other if trick == "swapped" else b"\0" + genuine
        database.execute("UPDATE nodes SET body = ? WHERE position = ?", (body, position))
    with Replica(tmp_path, secret=SECRET) as replica, pytest.raises(Corrupted, match=first):
        replica.flow("f").get()
