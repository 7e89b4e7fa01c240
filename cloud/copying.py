"""Copies of a whole fleet: a backup, and the move from SQLite to PostgreSQL. Rows are copied as they are stored."""

from __future__ import annotations

import errno
import os
import shutil
import sqlite3
import tempfile
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..proto.errors import UsageError
from ..proto.identity import Signer
from ..proto.names import FLEET_FLOW
from ..sync.environment import Environment
from ..sync.history.host import Host, Listener
from ..sync.history.verification import verify_store
from ..sync.storage.database import Database
from ..sync.storage.folder import files
from ..sync.storage.folder import key_file as keys
from ..sync.storage.folder.files import flush
from ..sync.storage.folder.key_file import Secret
from ..sync.storage.sqlite import FILE_NAME, SqliteDatabase
from ..sync.storage.store import Store
from .aggregator import Aggregator
from .broker.roster import ROSTER_FILE
from .core import CLOUD_MIGRATIONS
from .postgres.address import parse_database_url
from .restore_signs import file_identity
from .restores import BACKUP, LOST, read_restore_state, set_place
from .settings import KEY_FILE, SETTINGS_FILE, Settings, read_settings


@dataclass(frozen=True)
class Copied:
    flows: int
    nodes: int
    devices: int


def backup(aggregator: Aggregator, path: str | os.PathLike[str], *, key: bool = True) -> Copied:
    """Write the fleet, as it was at one moment, to a new folder that `Aggregator` opens. Writers go on meanwhile."""
    folder = files.folder_path(path)
    if os.path.lexists(folder):
        raise UsageError(f"{folder} exists already: a backup goes into a new folder")
    source, draft = aggregator.host.database, None
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
        os.close(os.open(draft / FILE_NAME, os.O_CREAT, 0o600))
        if isinstance(source, SqliteDatabase):
            _copy_file(source, draft / FILE_NAME)
        with closing(SqliteDatabase(draft, CLOUD_MIGRATIONS, "full", Environment(), source.vault)) as target:
            if aggregator.internal.server is not None:
                from .postgres.copy import copy_out

                copy_out(aggregator.internal.server, target)
            target.check_integrity()
            set_place(Store(target, aggregator.host.signer), BACKUP)
            copied = _count(target)
        flush(draft / FILE_NAME)
        for name in [KEY_FILE] * key + [ROSTER_FILE]:
            if name == KEY_FILE or os.path.exists(aggregator.folder / name):
                files.create_once(draft / name, (aggregator.folder / name).read_bytes())
        files.create_once(draft / SETTINGS_FILE, Settings(aggregator.nats, aggregator.managed).encode())
        draft.rename(folder)
        with suppress(PermissionError):
            flush(folder.parent)
    except OSError as error:
        raise files.disk_error(error, f"write the backup {folder}") from error
    finally:
        if draft is not None:
            shutil.rmtree(draft, ignore_errors=True)
    return copied


def migrate(
    path: str | os.PathLike[str], database: str, *, empty: bool = False, secret: Secret | None = None
) -> Copied:
    """Move a stopped fleet from its folder to PostgreSQL, wholly or not at all, and delete the old file.

    `empty` is for a fleet whose data is lost: it gets empty tables, which its devices refill.
    """
    folder, address = files.folder_path(path), parse_database_url(database)
    from .postgres.copy import check_empty, copy_in
    from .postgres.database import PostgresDatabase

    settings = read_settings(folder)
    has_data = settings.database is None and os.path.isfile(folder / FILE_NAME)
    if empty and has_data:
        raise UsageError(f"{folder} still has its data, which an empty start would leave behind")
    if not empty and not has_data:
        reason = "has lost its database" if settings.database is None else "is on PostgreSQL already"
        raise UsageError(f"{folder} {reason}: migrate a backup of it, or start with --empty")
    held = keys.read_keys(folder / KEY_FILE, keys.load_secret(secret))
    opening = CLOUD_MIGRATIONS, "full", Environment(), held.vault()
    with ExitStack() as stack:
        source = stack.enter_context(closing(SqliteDatabase(folder, *opening, exclusive=True))) if has_data else None
        target = stack.enter_context(closing(PostgresDatabase(address, Signer(held.seed).key, *opening, create=True)))
        signer = Signer(held.seed)
        moved = Host(lambda _: target, signer, signer.key, Environment(), Listener())  # any rollback ends the move
        if source is None:
            check_empty(target)
            set_place(moved.store, LOST)
        else:
            source.check_integrity()
            source.scrub()
            with closing(_reader(source)) as reader, target.write(flows=[FLEET_FLOW]):
                try:
                    copy_in(reader, target)
                except sqlite3.Error as error:
                    raise source.explain(error) from error
                state = read_restore_state(moved.store)
                if state is None or state.place == file_identity(source.path):  # a copy stays a copy
                    set_place(moved.store, target.identity())
                verify_store(moved, None)
        copied = _count(target)
        files.replace(folder / SETTINGS_FILE, replace(settings, database=database).encode())
    try:
        if has_data:
            os.unlink(folder / FILE_NAME)  # no later erasure would reach it
    except OSError as error:
        raise files.disk_error(error, f"delete {folder / FILE_NAME}, though the fleet has moved") from error
    return copied


def _reader(source: SqliteDatabase) -> sqlite3.Connection:
    try:
        return sqlite3.connect(f"{Path(source.path).as_uri()}?mode=ro", uri=True, timeout=60, isolation_level=None)
    except sqlite3.Error as error:
        raise source.explain(error) from error


def _copy_file(source: SqliteDatabase, target: Path) -> None:
    """It leaves out free pages, and holds no lock that a writer waits for."""
    with closing(_reader(source)) as reader:
        try:
            reader.execute("VACUUM INTO CAST(? AS TEXT)", [os.fsencode(target)])
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise source.explain(error) from error


def _count(database: Database) -> Copied:
    ours = "(SELECT id FROM flows WHERE name = ?1)"
    return Copied(
        *database.rows(
            f"""SELECT (SELECT count(*) FROM flows WHERE name != ?1),
                (SELECT count(*) FROM nodes WHERE flow NOT IN {ours})
                    + (SELECT count(*) FROM packed WHERE flow NOT IN {ours}),
                (SELECT count(DISTINCT key) FROM certificates)""",
            FLEET_FLOW,
        )[0]
    )
