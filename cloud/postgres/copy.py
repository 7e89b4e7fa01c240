"""Every row of a fleet, streamed between SQLite and PostgreSQL."""

from __future__ import annotations

import sqlite3
from contextlib import closing

import psycopg

from ...proto.errors import Corrupted, UsageError
from ...proto.names import FLEET_FLOW
from ...sync.storage.database import Database
from ..postgres_schema import Table, type_names
from .database import PostgresDatabase, connect, explain

_PASSING = ("news", "moves", "counters")
"""Not copied as rows. PostgreSQL keeps the counters as sequences."""
_KINDS = {"INTEGER": int, "REAL": float, "BLOB": bytes, "TEXT": str}


def _columns(table: Table) -> str:
    return ", ".join(f'"{column.name}"' for column in table.columns)


def check_empty(target: PostgresDatabase) -> None:
    if target.value("SELECT 1 FROM flows UNION ALL SELECT 1 FROM certificates LIMIT 1"):
        raise UsageError(
            f"{target.path} holds this fleet already: to replace it, stop its aggregators "
            f"and run `DROP SCHEMA {target.namespace} CASCADE` there"
        )


def copy_in(source: sqlite3.Connection, target: PostgresDatabase) -> None:
    with target.write(flows=[FLEET_FLOW]):
        check_empty(target)
        counters = dict(source.execute("SELECT name, value FROM counters"))
        for table in target.tables:
            target.run(f"DELETE FROM {table.name}")
            if table.name not in _PASSING:
                kinds = [(_KINDS[column.kind], type(None)) for column in table.columns]
                command = f"COPY {table.name} ({_columns(table)}) FROM STDIN (FORMAT BINARY)"
                with target.cursor() as cursor, cursor.copy(command.encode()) as copy:
                    copy.set_types(type_names(table))
                    for row in source.execute(f"SELECT {_columns(table)} FROM {table.name}"):
                        if any(type(value) not in kind for value, kind in zip(row, kinds, strict=True)):
                            raise Corrupted(f"a row of the table {table.name} was altered, so nothing was moved")
                        copy.write_row(row)
            used = counters.pop(table.name, 0)
            if table.numbered:
                used = max(used, target.value(f"SELECT max({table.numbered}) FROM {table.name}") or 0)
            target.value(f"SELECT setval('{table.name}_numbers', ?)", max(used, 1))
        target.run_many("INSERT INTO counters VALUES (?, ?)", counters.items())


def copy_out(source: PostgresDatabase, target: Database) -> None:
    """From one snapshot, on a connection of its own."""
    try:
        with closing(connect(source.address)) as connection, target.write():
            connection.execute(
                f"""SET search_path = {source.namespace}; SET statement_timeout = 0; SET client_encoding = 'UTF8';
                BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY""".encode(),
                prepare=False,
            )
            for table in source.tables:
                if table.name not in _PASSING or table.name == "counters":
                    command = f"COPY (SELECT {_columns(table)} FROM {table.name}) TO STDOUT (FORMAT BINARY)"
                    with connection.cursor().copy(command.encode()) as copy:
                        copy.set_types(type_names(table))
                        marks = ", ".join("?" * len(table.columns))
                        target.run_many(f"INSERT INTO {table.name} VALUES ({marks})", copy.rows())
            for table in source.tables:
                ((used,),) = connection.execute(f"SELECT last_value FROM {table.name}_numbers".encode())
                target.run("INSERT INTO counters VALUES (?, ?)", table.name, used)
    except psycopg.Error as error:
        raise explain(source.address, error) from None
