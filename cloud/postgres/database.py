"""The node store's database on PostgreSQL, which any number of aggregators share. Each fleet has a schema.

Rules:
- A write locks the flows that it names until it commits, so that what it reads of them stays true. Writes to other
  flows go on. Naming the fleet's own flow locks them all.
- A lost connection fails the call that finds out, and the whole of its transaction. The next call connects again and
  drops every cache, since the server may have come back without its last commits. A server that has turned
  read-only counts as lost: libpq looks for the primary only when it connects.
"""

from __future__ import annotations

import itertools
import math
import re
import selectors
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import lru_cache
from hashlib import sha256
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.types.numeric import Int8BinaryDumper

from ...proto.errors import Corrupted, DiskFull, StorageError, UsageError
from ...proto.names import FLEET_FLOW
from ...sync.environment import Environment
from ...sync.storage.connection import SharedConnection
from ...sync.storage.folder.room import Purpose
from ...sync.storage.migrations import Migrations, check_version, statements_since
from ...sync.storage.vault import Vault
from ..postgres_schema import migration_statements, read_tables, statements
from .address import PostgresAddress

RETRY_S = 0.25
"""Calls fail at once for this long after an attempt to connect did, so that a queue of them drains."""
LOCK_TIMEOUT_S = 20
IDLE_TRANSACTION_S = 60
"""The server ends a transaction that says nothing for this long, so a frozen aggregator gives up its flows."""

STANDBY_WAIT_S = 2
"""A commit that has waited this long for a synchronous standby makes the database unhealthy."""
_READ_ONLY = "25006"

# The URL overrides these.
_CONNECTING = {
    "application_name": "flowstate 2",  # with the version of its tables, so that a migration can tell who is connected
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "2",
    "tcp_user_timeout": "20000",
    "target_session_attrs": "read-write",
}
# Every statement has an index. A plan made while its table was empty would scan it until the next ANALYZE.
_SESSION = """SET default_transaction_isolation = 'read committed'; SET enable_seqscan = off; SET jit = off;
    SET max_parallel_workers_per_gather = 0; SET client_encoding = 'UTF8'"""

Connection = psycopg.Connection[tuple[Any, ...]]


def connect(address: PostgresAddress) -> Connection:
    """Raises psycopg.Error."""
    options: dict[str, Any] = {**_CONNECTING, **address.options}
    return psycopg.connect(autocommit=True, prepare_threshold=1, cursor_factory=psycopg.RawCursor, **options)


def explain(address: PostgresAddress, error: psycopg.Error) -> StorageError:
    """It leaves out the server's details, which can quote a row."""
    cause = error.diag.message_primary or str(error).strip().partition("\n")[0].rpartition("failed: ")[2]
    cause = " ".join(cause.removeprefix("FATAL:").split())[:300]
    kind = {"53100": DiskFull, "XX001": Corrupted, "XX002": Corrupted}.get(error.sqlstate or "", StorageError)
    return kind(f"cannot use {address.label}: {cause}")


@lru_cache(maxsize=1024)
def _numbered(sql: str) -> bytes:
    """`?` and `?1` as `$1`. The store's statements have no question mark in a string."""
    numbers = itertools.count(1)
    return re.sub(r"\?(\d*)", lambda found: f"${found[1] or next(numbers)}", sql).encode()


class PostgresDatabase(SharedConnection):
    """A `Database`, whose docstrings say what each method is for. `triggers` run after each change of the tables."""

    def __init__(
        self,
        address: PostgresAddress,
        fleet: bytes,
        migrations: Migrations,
        durability: str,
        environment: Environment,
        vault: Vault,
        *,
        create: bool = False,
        triggers: Sequence[str] = (),
        on_rollback: Callable[[], None] = lambda: None,
        on_reconnect: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(durability, "an aggregator", f"the aggregator on {address.label}")
        self.address, self.path, self.vault = address, address.label, vault
        self.random = environment.random
        self.namespace = f"flowstate_{fleet.hex()[:16]}"
        self.tables = read_tables(statements_since(migrations, 0))
        self._on_rollback: Callable[[], None] = lambda: None  # until it is open, its owner has nothing cached
        self._on_reconnect = self._on_rollback
        self._durable = durability == "full"
        self._cursor: psycopg.Cursor[tuple[Any, ...]] | None = None
        self._failure: tuple[float, StorageError | None] = -math.inf, None
        self._held: set[str] = set()
        self._stamp, self._still, self._used_at = 0, False, 0.0
        self._wait_cancelled = False
        try:
            self._prepare_tables(migrations, triggers, create)
        except BaseException:
            self.close()
            raise
        self._on_rollback, self._on_reconnect = on_rollback, on_reconnect

    def _prepare_tables(self, migrations: Migrations, triggers: Sequence[str], create: bool) -> None:
        version = self._version(migrations)
        if not version:
            if not create:  # with a wrong URL, one aggregator of many would acknowledge into a database of its own
                raise StorageError(
                    f"{self.path} does not hold this fleet: check the URL; if the data is lost, "
                    "`flowstate cloud migrate` restores a backup, or with --empty starts afresh"
                )
            if (encoding := self.value("SELECT current_setting('server_encoding')")) not in ("UTF8", "SQL_ASCII"):
                raise UsageError(f"{self.path} has the encoding {encoding}, and names need UTF8")
        if version < len(migrations):
            with self.write(flows=[FLEET_FLOW]):
                self._migrate(migrations, triggers)

    def _migrate(self, migrations: Migrations, triggers: Sequence[str]) -> None:
        version = self._version(migrations)  # another aggregator may have been first
        if not version:
            made = self.value("SELECT 1 FROM pg_namespace WHERE nspname = ?", self.namespace)
            first = [] if made else [f"CREATE SCHEMA {self.namespace}"]
            last = f"CREATE TABLE format AS SELECT {len(migrations)} AS version"
            self.script(";".join([*first, *statements(self.tables), *triggers, last]))
        elif version < len(migrations):
            older = """SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND usename = current_user
                AND application_name ~ '^flowstate[ 0-9]*$' AND application_name != ?"""
            if self.value(older, _CONNECTING["application_name"]):  # it would go on writing to the tables it knows
                raise UsageError(
                    f"{self.path} must be upgraded, and aggregators of an earlier release use it: stop them all"
                )
            last = f"UPDATE format SET version = {len(migrations)}"
            steps = [*migration_statements(migrations, version), *triggers]
            self.script(";".join(["SET LOCAL statement_timeout = 0", *steps, last]))

    def _version(self, migrations: Migrations) -> int:
        if not self.value("SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'format'", self.namespace):
            return 0
        version: int = self.value("SELECT version FROM format")
        check_version(migrations, version, self.path)
        return version

    @contextmanager
    def cursor(self) -> Iterator[psycopg.Cursor[tuple[Any, ...]]]:
        """The driver's errors come out as StorageError."""
        self.check_process()
        with self.lock:
            self.check_open()
            used_at, self._used_at = self._used_at, time.monotonic()
            if self._used_at > used_at + RETRY_S and not self.writing and self._was_dropped():
                self._disconnect()
            try:
                yield self._cursor or self._open()
            except psycopg.Error as error:
                if self._cursor is not None and (self._cursor.connection.closed or error.sqlstate == _READ_ONLY):
                    self._disconnect()
                raise explain(self.address, error) from None

    def _was_dropped(self) -> bool:
        """The server says nothing to an idle connection but goodbye."""
        if self._cursor is None:
            return False
        with selectors.DefaultSelector() as selector:
            selector.register(self._cursor.connection.fileno(), selectors.EVENT_READ)
            return bool(selector.select(0))

    def _open(self) -> psycopg.Cursor[tuple[Any, ...]]:
        if self.writing:
            raise StorageError(f"the connection to {self.path} was lost in a transaction")
        failed_at, failure = self._failure
        if failure is not None and time.monotonic() < failed_at + RETRY_S:
            raise type(failure)(*failure.args)
        try:
            connection = connect(self.address)
        except psycopg.Error as error:
            self._failure = time.monotonic(), explain(self.address, error)
            raise
        try:
            for kind in (int, bool):
                connection.adapters.register_dumper(kind, Int8BinaryDumper)
            connection.add_notice_handler(self._on_notice)
            # An acknowledgement means committed, whatever the server's default. A stricter setting stays.
            unsafe = connection.execute("SHOW synchronous_commit").fetchall() == [("off",)]
            connection.execute(
                f"""{_SESSION}; SET search_path = {self.namespace}; SET lock_timeout = '{LOCK_TIMEOUT_S}s';
                SET idle_in_transaction_session_timeout = '{IDLE_TRANSACTION_S}s';
                {"SET synchronous_commit = on" if unsafe else ""}""".encode(),
                prepare=False,
            )
        except BaseException:
            connection.close()
            raise
        cursor = self._cursor = connection.cursor()
        self._on_reconnect()
        return cursor

    def _on_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        # A commit whose wait for the standby was cancelled succeeds, with a warning in the server's language.
        self._wait_cancelled |= notice.source_function == "SyncRepWaitForLSN"

    def _disconnect(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor is not None:
            cursor.connection.close()

    def rows(self, sql: str, *parameters: Any) -> list[Any]:
        with self.cursor() as cursor:
            return cursor.execute(_numbered(sql), parameters, binary=True).fetchall()

    def run(self, sql: str, *parameters: Any) -> int:
        with self.cursor() as cursor:
            return cursor.execute(_numbered(sql), parameters).rowcount

    def run_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        listed = list(rows)  # a generator may run statements of its own
        if len(listed) == 1:
            self.run(sql, *listed[0])
        elif listed:
            with self.cursor() as cursor:
                cursor.executemany(_numbered(sql), listed)

    def script(self, sql: str) -> None:
        """Several statements, without parameters, in one round trip."""
        with self.cursor() as cursor:
            cursor.execute(sql.encode(), prepare=False)

    def next_number(self, table: str) -> int:
        """A sequence makes no writer wait for another. The rare counter without a table is a row."""
        if any(one.name == table for one in self.tables):
            number: int = self.value(f"SELECT nextval('{table}_numbers')")
        else:
            sql = "INSERT INTO counters VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET value = counters.value + 1"
            number = self.value(f"{sql} RETURNING value", table)
        return number

    @contextmanager
    def write(self, durable: bool = True, flows: Collection[str] = ()) -> Iterator[None]:
        self.check_process()
        with self.lock:
            if self.writing:
                if locks := self._locks(flows):
                    self.script(locks)
                yield
                return
            if self.closed:
                raise self.closed_error()
            with self.cursor():
                self.writing = True
            try:
                hurried = "" if durable and self._durable else "SET LOCAL synchronous_commit = off;"
                self.script(f"BEGIN; {hurried}{self._locks(flows)}")
                yield
                with self.cursor() as cursor:
                    if cursor.connection.info.transaction_status != TransactionStatus.INTRANS:  # COMMIT would not say
                        raise StorageError(f"a statement failed in a transaction on {self.path}")
                    cursor.connection.commit()
            except BaseException:
                self._roll_back()
                raise
            finally:
                self.writing, self._held = False, set()

    def await_standbys(self) -> None:
        """Return once the synchronous standbys, if there are any, have all that was written or read here so far.

        Finding a row does not show that. A commit that was waiting for a standby becomes visible when the primary
        restarts or its session ends, and a retry then has nothing to write. So this commits a write of its own, which
        comes later in the log. It also fails on an old primary, whose rows may be stale.
        """
        name = "'standby ' || pg_backend_pid()"
        with self.lock:
            self._wait_cancelled = False
            self.script(
                f"""INSERT INTO counters SELECT {name}, 0
                    WHERE {self._durable} AND current_setting('synchronous_standby_names') != '';
                DELETE FROM counters WHERE name = {name}"""
            )
            if self._wait_cancelled:
                raise StorageError(f"the wait for a synchronous standby of {self.path} was cancelled")

    def moment(self, flow: str) -> AbstractContextManager[None]:
        return self.write(durable=False, flows=[flow])

    optional_write = moment

    def update_lock(self) -> AbstractContextManager[object]:
        self.check_process()
        return nullcontext()

    def is_alone(self) -> bool:
        return False

    def _roll_back(self) -> None:
        try:
            if self._cursor is not None:
                self._cursor.connection.rollback()
        except psycopg.Error:
            self._disconnect()
        self.writing = False
        with suppress(StorageError):  # then the caches go when it connects again
            self._on_rollback()

    def _locks(self, flows: Collection[str]) -> str:
        """Everyone takes them in the same order. A name that starts with NUL is no flow, and stands apart."""
        wanted = sorted(set(flows) - self._held)
        if not wanted:
            return ""
        sql = ""
        if FLEET_FLOW in wanted:
            sql = f"SELECT pg_advisory_xact_lock({self._lock_key(FLEET_FLOW)});"
        elif any(name[0] != "\0" for name in wanted) and all(name[0] == "\0" for name in self._held):
            sql = f"SELECT pg_advisory_xact_lock_shared({self._lock_key(FLEET_FLOW)});"
        self._held.update(wanted)
        self._stamp += 1
        needed = [name for name in wanted if name[0] == "\0" or FLEET_FLOW not in self._held]
        return sql + "".join(f"SELECT pg_advisory_xact_lock({self._lock_key(name)});" for name in needed)

    def _lock_key(self, flow: str) -> int:
        return int.from_bytes(sha256(f"{self.namespace} {flow}".encode()).digest()[:8]) >> 1

    def foreign_commits(self) -> tuple[int, int]:
        """Another aggregator may always have committed."""
        self._stamp += not self._still and not self._held
        return self._stamp, 0

    @contextmanager
    def one_request(self) -> Iterator[None]:
        """Look for others' commits at the start, and again only on taking a lock: as if the request took no time."""
        with self.lock:
            self._stamp, self._still = self._stamp + 1, True
            try:
                yield
            finally:
                self._still = False

    @contextmanager
    def reopened(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._disconnect()

    def identity(self) -> bytes:
        """The same on a physical standby, and another once the tables are loaded from a dump, here or elsewhere."""
        sql = "SELECT system_identifier, 'settings'::regclass::oid::int8 FROM pg_control_system()"
        return b"postgres %d %d" % self.rows(sql)[0]

    def trouble(self) -> str | None:
        """Why it cannot take a write now. On a connection of its own, so that it never queues behind one."""
        sql = f"""SELECT current_setting('transaction_read_only')::bool, EXISTS (
                SELECT FROM pg_stat_activity WHERE usename = current_user AND datname = current_database()
                AND wait_event = 'SyncRep' AND query_start < now() - interval '{STANDBY_WAIT_S} s')
            FROM {self.namespace}.format"""
        try:
            with closing(connect(self.address)) as connection:
                connection.execute("SET statement_timeout = '2s'", prepare=False)
                ((read_only, waits),) = connection.execute(sql.encode(), prepare=False).fetchall()
        except psycopg.Error:
            return "PostgreSQL cannot be reached, has no server that takes writes, or has lost the fleet's tables"
        if read_only:
            return "PostgreSQL is read-only"
        return "PostgreSQL waits for a synchronous standby" if waits else None

    def check_integrity(self) -> None:
        """Pages and indexes are the server's to check, with pg_amcheck."""

    def used_bytes(self) -> int:
        return 0

    file_bytes = used_bytes

    def space(self) -> None:
        """The disk is the server's to watch."""

    rows_at_once = skip_zeroing = space

    def spend_on(self, purpose: Purpose) -> None:
        """It keeps no reserve."""

    def rewrite(self) -> None:
        """VACUUM FULL would stop every aggregator, so it is left to the operator."""

    def shrink(self) -> None:
        """Autovacuum makes the room reusable."""

    def scrub(self) -> bool:
        """Old row versions and the write-ahead log are the server's: docs/operations.md says how to be rid of them."""
        return True

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self._disconnect()
