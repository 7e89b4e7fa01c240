"""What is PostgreSQL's own: restarts, locks, partitions, passwords, old row versions, and moving there."""

import json
import logging
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import inside
import psycopg
import pytest
from shared_fleet import SharedFleet

from flowstate.cloud import Aggregator, Copied, backup, migrate, postgres_schema
from flowstate.cloud.core import CLOUD_MIGRATIONS
from flowstate.cloud.postgres import copy as postgres_copy
from flowstate.cloud.postgres import database as postgres_module
from flowstate.cloud.postgres.address import parse_database_url
from flowstate.edge import Corrupted, FlowStateError, Increment, Revoked, StorageError, UpgradeRequired, UsageError
from flowstate.proto.names import FLEET_FLOW

NATS = "nats://127.0.0.1:1"


@pytest.fixture
def fleet(tmp_path, postgres):
    with SharedFleet(tmp_path, postgres.url) as fleet:
        yield fleet


def write(replica, name="trip"):
    replica.flow(name).update({"n": Increment(1), "large": os.urandom(20_000)})


def test_the_tables_are_sqlites_and_each_statement_about_a_flow_reads_one_partition(tmp_path, postgres, monkeypatch):
    monkeypatch.setattr(postgres_schema, "PARTITIONS", 3)
    with SharedFleet(tmp_path, postgres.url) as fleet, closing(sqlite3.connect(":memory:")) as model:
        database, a, b = fleet.first.internal.server, fleet.device("a"), fleet.device("b")
        model.executescript(";".join(sum(CLOUD_MIGRATIONS, ())))
        for (table,) in model.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            with database.cursor() as cursor:
                ours = [column.name for column in cursor.execute(f"SELECT * FROM {table}").description]
            assert ours == [column[0] for column in model.execute(f"SELECT * FROM {table}").description]
            indexes = "SELECT count(*) FROM pg_indexes WHERE schemaname = ? AND tablename = ?"
            assert database.value(indexes, database.namespace, table) >= len(
                model.execute(f"PRAGMA index_list({table})").fetchall()
            )

        seen, rows = {}, database.rows
        monkeypatch.setattr(database, "rows", lambda sql, *values: seen.update({sql: values}) or rows(sql, *values))
        for number in range(12):
            write(a, f"flow/{number}"), b.flow(f"flow/{number}")
        fleet.sync_at(fleet.first, a), fleet.sync_at(fleet.first, b)
        assert rows("SELECT count(DISTINCT tableoid), count(DISTINCT (tableoid, flow)) FROM nodes") == [(3, 12)]
        about_a_flow = {sql: values for sql, values in seen.items() if re.search(r"FROM (nodes|segments|chunks)", sql)}
        assert len(about_a_flow) > 3
        for sql, values in about_a_flow.items():
            plan = str(rows(f"EXPLAIN {sql}", *values))
            assert len(set(re.findall(r" on \w+_(\d\d) ", plan))) == 1 and "Seq Scan" not in plan, plan
            assert "substr" not in sql or not re.search(r"Filter: [^']*substr", plan), plan


def test_a_write_holds_up_its_own_flow_alone_and_the_fleets_flow_holds_up_all(fleet):
    one, other = fleet.first.internal.server, fleet.second.internal.server
    other.script("SET lock_timeout = '50ms'")

    def can_write(*flows):
        with suppress(StorageError), other.write(flows=flows):
            return True
        return False

    with one.write(flows=["a"]), one.write(flows=["b"]):
        assert [can_write(name) for name in ("a", "b", "c", FLEET_FLOW)] == [False, False, True, False]
    with one.write(flows=[FLEET_FLOW]):
        assert [can_write("c"), can_write("\0news"), can_write()] == [False, True, True]
    assert can_write("a", "b", FLEET_FLOW)


def test_a_frozen_aggregator_loses_its_locks_and_its_transaction(tmp_path, postgres, monkeypatch):
    monkeypatch.setattr(postgres_module, "IDLE_TRANSACTION_S", 0.3)
    with SharedFleet(tmp_path, postgres.url) as fleet:
        store = fleet.first.host
        with pytest.raises(StorageError), store.database.write(flows=["trip"]):
            store.store.set_setting("half", 1)
            fleet.second.host.ensure("trip")
            with suppress(StorageError):
                store.store.set_setting("lost", 1)
            store.store.set_setting("on a new connection", 1)
        assert store.database.rows("SELECT name FROM settings") == [("restores",)]


def test_a_commit_does_not_pass_for_done_after_an_error_that_was_swallowed(fleet):
    database = fleet.first.internal.server
    with pytest.raises(StorageError, match="failed in a transaction"), database.write(), suppress(StorageError):
        database.value("SELECT 1 / 0")


def test_an_acknowledgement_waits_for_the_disk_whatever_the_servers_default(tmp_path, postgres):
    url = f"{postgres.url}?options=-csynchronous_commit%3Doff"
    with Aggregator.create(tmp_path, NATS, database=url) as cloud:
        for durable, setting in [(True, "on"), (False, "off"), (True, "on")]:
            with cloud.internal.server.write(durable):
                assert cloud.internal.server.value("SHOW synchronous_commit") == setting


def test_it_rides_out_a_crash_that_loses_commits_and_the_devices_refill_it(fleet, postgres, caplog, monkeypatch):
    monkeypatch.setattr(postgres_module, "RETRY_S", 0)
    caplog.set_level(logging.DEBUG)
    a, b = fleet.device("a"), fleet.device("b")
    write(a, "kept")
    a.sync()
    write(a, "lost"), write(a, "kept")
    fleet.sync_at(fleet.first, a)
    assert fleet.second.flow("lost").get()["n"] == 1 and not fleet.second.internal.poll()
    database = fleet.first.internal.server
    number = database.value("SELECT id FROM flows WHERE name = 'lost'")
    for table in database.tables:  # as after a fail-over to a standby that lagged
        if table.by_flow:
            database.run(f"DELETE FROM {table.name} WHERE flow = ?", number)
    database.run("DELETE FROM flows WHERE id = ?", number)
    postgres.administer("CHECKPOINT")
    postgres.crash()
    try:
        write(b, "new")
        with pytest.raises(FlowStateError, match="its database cannot be used right now"):
            b.sync(timeout=1)
        assert fleet.second.internal.poll() == [] and database.trouble()
    finally:
        postgres.start()
    assert not database.trouble() and [subject for subject, _ in fleet.second.internal.poll()] == [
        fleet.second.internal.announce()[0][0]
    ]
    b.sync(), a.sync()
    for cloud in fleet.serving:
        assert [cloud.flow(name).get()["n"] for name in ("kept", "lost", "new")] == [2, 1, 1]
        assert cloud.verify() == 4 and cloud.internal.storage_error is None
    assert "connection refused" in caplog.text.lower() and postgres.password not in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://flowstate:hunter2@{at}/fleet",
        "postgresql://flowstate@{at}/fleet?password=hunter2",
        "postgresql://flowstate:x@hunter2@{at}/fleet",
        "postgresql://flowstate:hunter2/x@{at}/fleet",
        "postgresql://flowstate:hunter2%zz@{at}/fleet",
        "postgresql://flowstate:hunter2%ff@{at}/fleet",
        "postgresql://flowstate:hunter2 x@{at}/fleet",
        "postgresql://flowstate:hunter2/fleet",
        "postgresql://flowstate:x@{at}/fleet?hunter2",
        "postgresql://flowstate:hunter2\udcff@{at}/fleet",
        "mysql://flowstate:hunter2@{at}/fleet",
        "password=hunter2",
        "",
    ],
)
def test_a_wrong_url_makes_no_folder_and_shows_no_password(tmp_path, postgres, url):
    with pytest.raises((UsageError, StorageError), match=r"not valid|password authentication failed") as raised:
        Aggregator.create(tmp_path / "fleet", NATS, database=url.format(at=f"127.0.0.1:{postgres.port}"))
    assert "hunter2" not in str(raised.value) and raised.value.__cause__ is None
    assert not (tmp_path / "fleet").exists()


def test_another_database_is_never_taken_for_the_fleets(tmp_path, fleet, postgres, monkeypatch):
    postgres.administer("CREATE DATABASE other OWNER flowstate ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(UsageError, match="LATIN1"):
        Aggregator.create(tmp_path / "latin", NATS, database=postgres.url_of("other"))
    monkeypatch.setenv("FLOWSTATE_DATABASE", postgres.url_of("other"))
    with pytest.raises(StorageError, match="other does not hold this fleet"):
        Aggregator(fleet.folder)
    Aggregator(fleet.folder, database=postgres.url).close()
    with Aggregator.create(tmp_path / "small", NATS) as small:
        assert small.database_path.endswith("flowstate.db")
    with pytest.raises(UsageError, match="cloud migrate"):
        Aggregator(tmp_path / "small", database=postgres.url)
    fleet.first.internal.server.run("UPDATE format SET version = 99")
    with pytest.raises(UpgradeRequired):
        Aggregator(fleet.folder, database=postgres.url)


def test_without_the_driver_the_extra_is_named_and_sqlite_works(tmp_path):
    program = f"""import sys; sys.modules["psycopg"] = None
from flowstate.cloud import Aggregator, copying, service
copying.backup(Aggregator.create("one", "{NATS}"), "copy")
Aggregator.create("two", "{NATS}", database="postgresql://127.0.0.1:1/x")"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "with the extra `postgres`" in done.stderr and (tmp_path / "copy" / "fleet.key").exists()


def test_erased_bytes_leave_the_tables_files_with_vacuum_full_and_stay_in_the_log(fleet, postgres):
    secret, database, a = os.urandom(16).hex(), fleet.first.internal.server, fleet.device("a")

    def holders():
        postgres.administer("CHECKPOINT")
        sql = "SELECT pg_relation_filepath(oid) FROM pg_class WHERE relnamespace = ?::regnamespace AND relkind = 'r'"
        tables = [postgres.folder / "data" / path for (path,) in database.rows(sql, database.namespace)]
        log = [path for path in (postgres.folder / "data" / "pg_wal").iterdir() if path.is_file()]
        return [any(secret.encode() in path.read_bytes() for path in paths) for paths in (tables, log)]

    a.flow("crm").update({"mail": secret})
    a.sync()
    fleet.first.flow("crm").erase(secret)
    assert holders() == [True, True]
    database.script("VACUUM FULL nodes, chunk_data, partial_chunks, snapshots, pages, packs")
    assert holders() == [False, True]


def test_a_fleet_moves_from_sqlite_and_back_and_its_devices_and_cursors_carry_on(tmp_path, postgres):
    with SharedFleet(tmp_path, None, bytes(32)) as fleet:
        a, gone = fleet.device("a"), fleet.device("gone")
        for replica in (a, gone):
            write(replica), write(replica, "other"), replica.sync()
        fleet.first.revoke("gone")
        a.sync()
        cursor = fleet.first.changes()[-1].cursor
        with pytest.raises(UsageError, match="open elsewhere"):
            migrate(fleet.folder, postgres.url, secret=bytes(32))
        fleet.first.close(), fleet.second.close()
        assert migrate(fleet.folder, postgres.url, secret=bytes(32)) == Copied(2, 4, 2)
        assert not (fleet.folder / "flowstate.db").exists() and (fleet.folder / "fleet.json").stat().st_mode & 0o77 == 0

        for count, folder in enumerate([fleet.folder, tmp_path / "copy"], 1):
            fleet.serving = [cloud := fleet.open(folder)]
            assert cloud.database_path.startswith("postgresql://127.0.0.1") == (count == 1)
            write(a, f"new/{count}")
            assert a.sync().sent == 1
            assert [change.flow for change in cloud.changes(cursor)] == ["new/1", "new/2"][:count]
            assert cloud.verify() == 4 + count
            with pytest.raises(Revoked):
                gone.sync()
            if count == 1:
                backup(cloud, tmp_path / "copy")
        assert "database" not in json.loads((tmp_path / "copy" / "fleet.json").read_text())
        cloud.close()
        with pytest.raises(UsageError, match="holds this fleet already"):
            migrate(tmp_path / "copy", postgres.url, secret=bytes(32))


def test_a_move_that_fails_changes_nothing_and_can_be_repeated(tmp_path, postgres, monkeypatch):
    with SharedFleet(tmp_path, None) as fleet:
        write(a := fleet.device("a"))
        a.sync()
    names = postgres_copy.type_names

    def cut(table):
        if table.name == "chunks":
            raise psycopg.OperationalError("the server went away")
        return names(table)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="went away"):
        patch.setattr(postgres_copy, "type_names", cut)
        migrate(fleet.folder, postgres.url)
    with closing(sqlite3.connect(fleet.folder / "flowstate.db", isolation_level=None)) as file:
        file.execute("UPDATE chunks SET uses = 'x'")
        with pytest.raises(Corrupted, match="chunks was altered"):
            migrate(fleet.folder, postgres.url)
        file.execute("UPDATE chunks SET uses = 1")
    with pytest.raises(UsageError, match="still has its data"):
        migrate(fleet.folder, postgres.url, empty=True)
    assert migrate(fleet.folder, postgres.url) == Copied(1, 1, 1)


def test_a_fleet_whose_tables_are_lost_starts_empty_and_is_refilled(fleet, postgres):
    write(a := fleet.device("a"))
    a.sync()
    fleet.first.internal.server.script(f"DROP SCHEMA {fleet.first.internal.server.namespace} CASCADE")
    assert fleet.first.internal.server.trouble()
    assert migrate(fleet.folder, postgres.url, empty=True) == Copied(0, 0, 0)
    fleet.serving = [fleet.open()]
    a.sync()
    assert fleet.serving[0].verify() == 1


def test_the_devices_that_a_fail_over_lost_are_not_remembered_in_place_of_new_ones(fleet, postgres):
    cloud, lost = fleet.first, fleet.device("lost")
    fleet.sync_at(cloud, lost)
    assert [device.name for device in cloud.devices()] == ["lost"]
    cloud.internal.server.run("DELETE FROM certificates")
    for aggregator in fleet.serving:
        inside.drop_postgres_connection(aggregator)
    fleet.device("new")
    assert [device.name for device in cloud.devices()] == ["new"]
    fleet.sync_at(cloud, lost)
    assert [device.name for device in cloud.devices()] == ["lost", "new"]


@pytest.mark.parametrize("place", ["db..example", "x" * 64, "db:99999"])
def test_an_address_that_cannot_exist_is_refused_before_any_connection(place):
    with pytest.raises(UsageError, match="not valid"):
        parse_database_url(f"postgresql://{place}/fleet")


@pytest.mark.parametrize("place", ["", "db", "a,b", "a:1,b:2", "a,b:2", "[::1]:5"])
def test_a_database_is_named_as_its_url_does_less_the_login(place):
    assert parse_database_url(f"postgresql://me:secret@{place}/fleet").label == f"postgresql://{place}/fleet"
