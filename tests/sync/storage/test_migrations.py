"""Opening a SQLite database of an earlier version."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from flowstate.edge import StorageError, UpgradeRequired, UsageError
from flowstate.sync.environment import Environment
from flowstate.sync.storage.sqlite import SqliteDatabase
from flowstate.sync.storage.vault import Vault

FIRST = ("CREATE TABLE stock (name TEXT, count INTEGER)", "INSERT INTO stock VALUES ('bolts', 3)")
SECOND = ("ALTER TABLE stock ADD spare INTEGER", "UPDATE stock SET spare = count, count = 2 * count")
THIRD = ("UPDATE stock SET count = count + 1",)


def opened(folder, *migrations):
    return closing(SqliteDatabase(folder, migrations, "normal", Environment(), Vault(bytes(32), False)))


def stock(folder, *migrations):
    with opened(folder, *migrations) as database:
        return database.rows("SELECT * FROM stock")


def test_each_migration_runs_once_and_in_order(tmp_path):
    assert stock(tmp_path, FIRST) == [("bolts", 3)]
    for _ in range(2):
        assert stock(tmp_path, FIRST, SECOND, THIRD) == stock(None, FIRST, SECOND, THIRD) == [("bolts", 7, 3)]
    with pytest.raises(UpgradeRequired, match="has format 3 and this release reads up to 2"):
        stock(tmp_path, FIRST, SECOND)


def test_a_migration_that_fails_leaves_the_database_as_it_was(tmp_path):
    stock(tmp_path, FIRST)
    with pytest.raises(StorageError):
        stock(tmp_path, FIRST, SECOND, ("UPDATE missing SET count = 0",))
    assert stock(tmp_path, FIRST) == [("bolts", 3)]


def test_a_process_that_dies_in_a_migration_leaves_the_database_as_it_was(tmp_path):
    stock(tmp_path, FIRST)
    program = f"""
import os, pathlib, sqlite3
from flowstate.sync.environment import Environment
from flowstate.sync.storage.sqlite import SqliteDatabase
from flowstate.sync.storage.vault import Vault

def connect(path):
    connection = sqlite3.connect(path, isolation_level=None)
    connection.create_function("die", 0, lambda: os._exit(9))
    return connection

migrations = {[FIRST, SECOND, ("SELECT die()",)]}
folder = pathlib.Path({str(tmp_path)!r})
SqliteDatabase(folder, migrations, "full", Environment(connect=connect), Vault(bytes(32), False))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9
    assert stock(tmp_path, FIRST) == [("bolts", 3)]
    assert stock(tmp_path, FIRST, SECOND) == [("bolts", 6, 3)]


def test_nothing_is_migrated_under_a_program_of_the_earlier_version(tmp_path):
    with opened(tmp_path, FIRST) as earlier:
        with pytest.raises(UsageError, match="stop the programs"):
            stock(tmp_path, FIRST, SECOND)
        assert earlier.rows("SELECT * FROM stock") == [("bolts", 3)]


def test_programs_that_start_together_all_open_and_one_migrates(tmp_path):
    stock(tmp_path, FIRST)
    with ThreadPoolExecutor(4) as pool:
        databases = list(pool.map(lambda _: opened(tmp_path, FIRST, SECOND), range(4)))
    for each in databases:
        with each as database:
            assert database.rows("SELECT * FROM stock") == [("bolts", 6, 3)]
