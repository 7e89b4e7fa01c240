import os
from pathlib import Path

import pytest
from commands import attempt, refused, run, run_json

from flowstate.edge import Replica


@pytest.fixture
def encrypted():
    run("secret", "new", "old")
    run("key", "ann", "--secret-file", "old")
    with Replica("ann", secret=Path("old")) as replica:
        replica.flow("trip").update({"guest": "Miramar"})


def test_a_new_secret_is_private_random_unprinted_and_replaces_nothing():
    printed = attempt("secret", "new", "one")
    run_json("secret", "new", "two")
    one = Path("one").read_text()
    assert len(bytes.fromhex(one)) == 32 and one != Path("two").read_text() and one[:8] not in str(printed)
    assert Path("one").stat().st_mode & 0o077 == 0
    assert "exists" in refused("secret", "new", "one") and Path("one").read_text() == one
    assert "folder that exists" in refused("secret", "new", "no/such")


def test_a_folder_is_encrypted_and_opens_only_with_its_secret(encrypted):
    assert not any(b"Miramar" in path.read_bytes() for path in Path("ann").rglob("*") if path.is_file())
    assert run_json("show", "ann", "trip", "--secret-file", "old")["values"] == {"guest": "Miramar"}
    assert "is encrypted: give --secret-file" in refused("show", "ann", "trip")
    run("secret", "new", "other")
    assert "not the secret of" in refused("show", "ann", "trip", "--secret-file", "other")
    assert "protects nothing" in refused("secret", "new", "ann/secret")


def test_the_flag_comes_before_the_environment_and_leaves_it_as_it_was(encrypted, monkeypatch):
    monkeypatch.setenv("FLOWSTATE_SECRET", "00" * 32)
    before = dict(os.environ)
    run("verify", "ann", "--secret-file", "old")
    assert dict(os.environ) == before
    refused("verify", "ann")


def test_a_secret_from_a_pipe_serves_a_command_that_opens_its_folder_twice():
    run("secret", "new", "old")
    run("cloud", "init", "fleet", "--secret-file", "old")
    ours, theirs = os.pipe()
    os.write(theirs, Path("old").read_bytes())
    os.close(theirs)
    run("cloud", "backup", "fleet", "copy", "--secret-file", f"/dev/fd/{ours}")
    os.close(ours)
    assert "is encrypted" in refused("status", "copy")
    run("status", "copy", "--secret-file", "old")


def test_a_secret_typed_in_place_of_its_file_is_not_echoed_and_makes_no_folder():
    assert "abab" not in refused("cloud", "init", "fleet", "--secret-file", "ab" * 32)
    assert not Path("fleet").exists()


def test_after_a_change_only_the_new_secret_opens_the_folder(encrypted):
    Path("short").write_text("abc")
    assert "64 hexadecimal digits" in refused("secret", "change", "ann", "short", "--secret-file", "old")
    assert "the same" in refused("secret", "change", "ann", "old", "--secret-file", "old")
    run("secret", "new", "new")
    run("secret", "change", "ann", "new", "--secret-file", "old")
    refused("verify", "ann", "--secret-file", "old")
    assert run_json("verify", "ann", "--secret-file", "new")["nodes"] == 1


def test_a_plain_folder_cannot_be_given_a_secret(ids):
    run("secret", "new", "new")
    assert "made with a secret" in refused("secret", "change", "cloud", "new")
    assert "not encrypted" in refused("status", "ann", "--secret-file", "new")
