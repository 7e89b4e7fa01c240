"""A device's folder: its key file, and the replacement of its key."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..proto.errors import Corrupted, UsageError, WrongSecret
from ..proto.identity import read_certificate
from ..proto.packing import pack
from ..sync.environment import Environment
from ..sync.history.host import Host
from ..sync.storage.folder import files
from ..sync.storage.folder.key_file import Keys, create_keys, read_keys
from ..sync.storage.sqlite import FILE_NAME

KEY_FILE = "device.key"
MEMBERSHIP_FILE = "membership"
_NEXT_KEY_FILE = "device.key.next"


def device_keys(folder: Path, create: bool, secret: bytes | None, environment: Environment) -> Keys:
    key_file = folder / KEY_FILE
    try:
        has_database = (folder / FILE_NAME).exists()  # asked first: the key is always made before the database
        if not key_file.exists():
            if (folder / "fleet.key").exists():
                raise UsageError(f"{folder} is an aggregator's folder, not a device's")
            if has_database:
                raise Corrupted(f"{key_file} is missing: restore it from a backup")
            if not create:
                raise UsageError(f"there is no replica in {folder}")
            if folder.is_file():
                raise UsageError(f"{folder} is a file, and a replica is a folder")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            create_keys(key_file, Keys.new(environment.random, secret))
    except OSError as error:
        raise files.disk_error(error, f"create {folder}") from error
    return read_keys(key_file, secret)


def next_keys(folder: Path, keys: Keys, environment: Environment) -> Keys:
    """Kept on disk before it is enrolled, so that an attempt which was cut short goes on with the same key."""
    path = folder / _NEXT_KEY_FILE
    if path.exists():
        with suppress(WrongSecret, Corrupted):
            if (earlier := read_keys(path, keys.secret)).storage == keys.storage:
                return earlier
    fresh = Keys(environment.random(32), keys.storage, keys.secret)
    files.replace(path, fresh.encode())
    return fresh


def adopt_keys(folder: Path, keys: Keys) -> None:
    """The moment of the change. The next open makes the stored successor the membership."""
    files.replace(folder / KEY_FILE, keys.encode())
    with suppress(OSError):
        os.unlink(folder / _NEXT_KEY_FILE)


def keep_membership(host: Host, membership: list[Any]) -> None:
    """The fleet's key, the broker's address and the certificate. A copy beside the database lets it be repaired."""
    database = host.database
    with database.write():
        host.store.set_setting("membership", membership)
        if database.path != ":memory:":
            sealed = database.vault.seal(MEMBERSHIP_FILE.encode(), pack(membership))
            files.replace(Path(database.path).with_name(MEMBERSHIP_FILE), sealed)


def promote_successor(host: Host) -> None:
    successor = host.store.setting("successor")
    if successor and read_certificate(successor[0], successor[2]).key == host.signer.key:
        with host.database.write():
            if former := host.store.own_certificate():
                host.store.set_setting("former keys", [*(host.store.setting("former keys") or ()), former.key])
            keep_membership(host, successor)
            host.database.run(
                "DELETE FROM settings WHERE name IN ('successor', 'scope', 'trail', 'cloned', 'revoked', 'last_error')"
            )
