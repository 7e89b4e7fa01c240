"""Brings a SQLite file to the newest schema. Its version is its `user_version`."""

from __future__ import annotations

import fcntl

from ....proto.errors import Corrupted, UsageError
from ..database import Database
from ..folder.locks import LOCK_TIMEOUT_S, take_lock
from ..migrations import Migrations, check_version, statements_since

_APPLICATION_ID = 0x466C5374
_WAIT_S = 3


def stored_version(db: Database, migrations: Migrations) -> int:
    version: int = db.value("PRAGMA user_version")
    if db.value("PRAGMA application_id") != _APPLICATION_ID and db.value("SELECT 1 FROM sqlite_master"):
        raise Corrupted(f"{db.path} is not a FlowState database")
    check_version(migrations, version, db.path)
    return version


def migrate(db: Database, migrations: Migrations) -> None:
    db.run("BEGIN IMMEDIATE")
    for statement in statements_since(migrations, stored_version(db, migrations)):
        db.run(statement)
    db.run(f"PRAGMA application_id = {_APPLICATION_ID}")
    db.run(f"PRAGMA user_version = {len(migrations)}")
    db.run("COMMIT")


def migrate_alone(db: Database, migrations: Migrations, folder: int) -> None:
    """A process of an earlier release would go on writing to the tables as it knows them, so none may be there.

    `folder` is the descriptor that holds the folder's shared lock.
    """
    for _ in range(_WAIT_S * 10):
        if take_lock(folder, 0.1):
            migrate(db, migrations)
        if stored_version(db, migrations) == len(migrations):  # by us, or by a process that started at the same time
            if take_lock(folder, LOCK_TIMEOUT_S, fcntl.LOCK_SH):
                return
            break
    raise UsageError(
        f"{db.path} must be upgraded, and another process has it open: "
        "stop the programs and commands that run the earlier release on it"
    )
