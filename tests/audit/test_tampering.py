"""A changed byte in anything stored is caught or harmless: no read gives a wrong state, or an error not ours.

By default each column is changed in one row. FLOWSTATE_TEST_SEEDS changes it in more.
"""

import os
import random
import sqlite3
from contextlib import closing, suppress
from itertools import product

import pytest
from damage import execute, flipped, handle

from flowstate.edge import Corrupted, FlowStateError

ROUNDS = int(os.environ.get("FLOWSTATE_TEST_SEEDS", 1))


def wrong_reads(site, name, folder):
    """The reads that differ from the truth. If `verify` passes, none may even fail."""
    wrong, failed = [], []
    with suppress(FlowStateError), site.open(folder) as holder:
        for (flow, branch, read), truth in site.truth[name].items():
            try:
                wrong += [] if read(handle(holder, flow, branch)) == truth else [(flow, branch, read.__name__)]
            except FlowStateError as error:
                failed.append(str(error))
        with suppress(FlowStateError):
            holder.status() if name == "bob" else holder.devices()
        with suppress(FlowStateError):
            holder.verify()
            wrong += [f"verify passed, yet {error}" for error in failed]
    return wrong


def changed(value, rng):
    if type(value) is int:
        return value ^ 1 << rng.choice([0, 0, 1, 2, 8, 32, 33])
    if not value:
        return rng.choice([1, b"\x01"])
    data = value if type(value) is bytes else value.encode()
    return flipped(data, rng.randrange(len(data)), rng.randrange(8))


def change_cell(folder, table, column, rng):
    """False if the table has no row, or a constraint refuses the change."""
    with closing(sqlite3.connect(folder / "flowstate.db")) as database, database:
        described = database.execute(f"PRAGMA table_info({table})").fetchall()
        keys = ", ".join([one[1] for one in described if one[5]] or ["rowid"])
        rows = database.execute(f"SELECT {column}, {keys} FROM {table} ORDER BY {keys}").fetchall()
        for value, *key in rng.sample(rows, len(rows)):
            new, where = "CAST(? AS TEXT)" if type(value) is str else "?", ", ".join("?" * len(key))
            with suppress(sqlite3.IntegrityError):
                sql = f"UPDATE {table} SET {column} = {new} WHERE ({keys}) = ({where})"
                return database.execute(sql, [changed(value, rng), *key]).rowcount == 1
    return False


def columns(folder):
    with closing(sqlite3.connect(folder / "flowstate.db")) as database:
        sql = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
        return database.execute(sql).fetchall()


@pytest.mark.parametrize("name", ["bob", "cloud"])
def test_a_changed_byte_in_any_column_is_caught_or_harmless(site, name, tmp_path):
    rng, faults, untouched = random.Random(f"{name} {site.secret}"), [], set()
    chosen = columns(site.copy(name, tmp_path / "copy"))
    if name == "cloud" and ROUNDS == 1:  # the device has the same code for the tables that they share
        shared = [one for one in columns(site.copy("bob", tmp_path / "copy")) if one[0] != "scopes"]
        chosen = [one for one in chosen if one not in shared]
    for table, column in chosen * ROUNDS:
        if not change_cell(folder := site.copy(name, tmp_path / "copy"), table, column, rng):
            untouched.add(table)
            continue
        try:
            faults += [(table, column, wrong) for wrong in wrong_reads(site, name, folder)[:1]]
        except Exception as error:
            faults.append((table, column, repr(error)))
    assert faults == []
    # The other kind of folder has rows there. The aggregator's last two only tell other processes what has moved.
    assert untouched - {"bases", "staged", "unswept", "incomplete", "unlisted_warrants", "warrants"} <= (
        {"scopes", "relayed", "dropped"}
        if name == "bob"
        else {"packed", "packs", "settings", "changes", "feed_heads", "news", "restore_reports"}
        | {"moves", "marks", "trimmed", "late"}
    )


def test_a_changed_byte_in_any_file_is_caught_or_harmless(site, tmp_path):
    rng = random.Random(1)
    for name, file in [(one, path) for one in ("bob", "cloud") for path in sorted((site.folder / one).iterdir())]:
        data = file.read_bytes() if file.is_file() else b""
        used = [at for at in range(0, len(data), 4) if data[at : at + 4].strip(b"\0")]  # much of a page is empty
        for start in rng.sample(used, min(len(used), 8 * ROUNDS)):
            at = min(start + rng.randrange(4), len(data) - 1)
            folder = site.copy(name, tmp_path / "copy")
            (folder / file.name).write_bytes(flipped(data, at, rng.randrange(8)))
            assert wrong_reads(site, name, folder) == [], (file, at)


FLEET = "(SELECT id FROM flows WHERE name = 'flowstate:fleet')"
HIDING = [
    "UPDATE heads SET flow = flow + 64",
    "UPDATE heads SET branch = 'mbin'",
    f"UPDATE heads SET tip = 0 WHERE flow = {FLEET}",
    f"UPDATE flows SET name = 'flowstate:fleeu' WHERE id = {FLEET}",
    "UPDATE flows SET id = id + 64",
    "UPDATE flows SET evicted = x'01'",
    "UPDATE nodes SET id = flip(id)",
    "UPDATE certificates SET key = flip(key) WHERE name = 'bob'",
    "UPDATE segments SET id = id + (1 << 32)",
]


def test_a_row_that_no_query_finds_any_more_does_not_go_unnoticed(site, tmp_path):
    for name, sql in product(["bob", "cloud"], HIDING):
        execute(folder := site.copy(name, tmp_path / "copy"), sql)
        assert wrong_reads(site, name, folder) == [], (name, sql)


def test_a_schema_that_is_no_longer_text_is_caught(site, tmp_path):
    file = site.copy("bob", tmp_path / "copy") / "flowstate.db"
    file.write_bytes(file.read_bytes().replace(b"CREATE TABLE heads", b"CREATE T\xceBLE heads"))
    with pytest.raises(Corrupted), site.open(file.parent) as bob:
        bob.verify()


def test_the_check_of_reads_can_fail(site, tmp_path):
    folder = site.copy("bob", tmp_path / "copy")
    assert wrong_reads(site, "bob", folder) == []
    with site.open(folder) as bob:
        bob.flow("trip/2").update({"x": 2})
    assert wrong_reads(site, "bob", folder) == [("trip/2", "main", "present"), ("trip/2", "main", "past")]
