"""Opening a PostgreSQL database of an earlier version."""

import os
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from flowstate.cloud import postgres_schema
from flowstate.cloud.core import CLOUD_MIGRATIONS
from flowstate.cloud.postgres.address import parse_database_url
from flowstate.cloud.postgres.database import PostgresDatabase
from flowstate.edge import StorageError, UsageError
from flowstate.sync.environment import Environment
from flowstate.sync.storage.vault import Vault

FIRST = ("CREATE TABLE stock (flow INTEGER, count INTEGER)", "CREATE TABLE old (name TEXT)")
SECOND = (
    "ALTER TABLE stock ADD spare INTEGER NOT NULL DEFAULT 1",
    "ALTER TABLE stock ADD data BLOB",
    "CREATE INDEX stock_by_spare ON stock (flow, spare)",
    "CREATE TABLE orders (number INTEGER PRIMARY KEY, flow INTEGER, count INTEGER)",
    "INSERT INTO orders (flow, count) SELECT flow, count + spare FROM stock",
    "DROP TABLE old",
)


def opened(postgres, fleet, *migrations):
    address, vault = parse_database_url(postgres.url), Vault(bytes(32), False)
    return closing(PostgresDatabase(address, fleet, migrations, "normal", Environment(), vault, create=True))


def layout(database):
    columns = """SELECT relname::text, relkind::text, attname::text, atttypid::int, attnotnull, attstattarget
        FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
        WHERE relnamespace = current_schema()::regnamespace AND attnum > 0"""
    return sorted(database.rows(columns))


@pytest.fixture
def fleet(postgres):
    with opened(postgres, key := os.urandom(32), FIRST) as database:
        database.run("INSERT INTO stock VALUES (5, 3)")
    return key


def test_a_migrated_database_keeps_its_rows_and_has_the_tables_of_a_new_one(postgres, fleet):
    for _ in range(2):
        with opened(postgres, fleet, FIRST, SECOND) as old, opened(postgres, os.urandom(32), FIRST, SECOND) as new:
            assert layout(old) == layout(new)
            assert old.rows("SELECT * FROM stock") == [(5, 3, 1, None)]
            assert old.rows("SELECT * FROM orders") == [(1, 5, 4)]


def test_a_migration_that_fails_leaves_the_database_as_it_was(postgres, fleet):
    with opened(postgres, fleet, FIRST) as database:
        before = layout(database)
        with pytest.raises(StorageError, match="division by zero"):
            opened(postgres, fleet, FIRST, (*SECOND, "UPDATE stock SET count = count / 0"))
        assert layout(database) == before


def test_nothing_is_migrated_under_an_aggregator_of_the_earlier_release(postgres, fleet):
    with psycopg.connect(postgres.url, application_name="flowstate"), pytest.raises(UsageError, match="stop them all"):
        opened(postgres, fleet, FIRST, SECOND)


def test_the_tables_of_format_1_become_those_of_a_new_fleet(postgres, monkeypatch):
    monkeypatch.setattr(postgres_schema, "PARTITIONS", 16)
    fleet = os.urandom(32)
    namespace, tables = f"flowstate_{fleet.hex()[:16]}", Path(__file__).parents[1] / "frozen/format-1/postgres.sql"
    with psycopg.connect(postgres.url) as connection:
        connection.execute(f"CREATE SCHEMA {namespace}; SET search_path = {namespace}; {tables.read_text()}")
        connection.execute("CREATE TABLE format AS SELECT 1 AS version")
    with opened(postgres, fleet, *CLOUD_MIGRATIONS) as old, opened(postgres, os.urandom(32), *CLOUD_MIGRATIONS) as new:
        assert layout(old) == layout(new)
        assert old.value("SELECT version FROM format") == len(CLOUD_MIGRATIONS)
