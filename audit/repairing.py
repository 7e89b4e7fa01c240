"""Repairing a device's folder: a new database is built beside the old one, and takes its place in one rename."""

from __future__ import annotations

import os
import shutil
import sqlite3
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from ..edge import Replica
from ..edge.folder import KEY_FILE, MEMBERSHIP_FILE
from ..proto.errors import Corrupted, NetworkError, StorageError, UsageError
from ..proto.identity import Signer, read_certificate
from ..proto.names import FLEET_FLOW, matches
from ..proto.packing import unpack
from ..sync.environment import Environment
from ..sync.storage.folder import files
from ..sync.storage.folder.files import flush
from ..sync.storage.folder.key_file import Keys, Secret, load_secret, read_keys
from ..sync.storage.folder.locks import claim_folder
from ..sync.storage.sqlite import FILE_NAME
from ..sync.storage.sync_state import note_dropped
from .recovered_rows import RecoveredRows
from .salvage import Loss, Salvage
from .sqlite_pages import Pages

_DRAFT = ".repair"


@dataclass(frozen=True)
class Repair:
    fetched: int
    """Nodes that came from the aggregator."""
    salvaged: int
    """Nodes that only the old database had. They go out with the next sync."""
    lost: int
    losses: tuple[Loss, ...]
    """The first 1,000 of the lost."""
    certain: bool
    """False if the old file was missing or broken, so that unacknowledged work may be gone without a trace."""
    patterns: tuple[str, ...]
    """Those that the device follows now."""
    kept: Path | None
    """The old database, if it may hold something that was not saved. Erasure does not reach it."""


def repair(
    path: str | os.PathLike[str],
    *,
    secret: Secret | None = None,
    follow: Iterable[str] = (),
    nats: str | None = None,
    timeout: float = 30,
    environment: Environment | None = None,
) -> Repair:
    """Rebuild a device's database from the aggregator, and from all that still verifies in the old one.

    Nobody else may have the folder open. If this raises, the folder holds what it held. It gives up after `timeout`
    seconds in which nothing arrived.
    `follow` adds patterns; where no trace is left of what the device followed, the default is all that it may read.
    """
    folder = files.folder_path(path)
    if (folder / "fleet.key").exists():
        raise UsageError(f"{folder} is an aggregator's: move its database away, and the devices will refill it")
    if not (folder / KEY_FILE).exists():
        if (folder / FILE_NAME).exists():
            raise Corrupted(f"{folder / KEY_FILE} is missing, and nothing can be repaired without it: restore it")
        raise UsageError(f"there is no replica in {folder}")
    keys, draft = read_keys(folder / KEY_FILE, load_secret(secret)), folder / _DRAFT
    try:
        with ExitStack() as stack:
            stack.callback(os.close, claim_folder(folder, exclusive=True))
            shutil.rmtree(draft, ignore_errors=True)  # left by a crash
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            draft.mkdir(mode=0o700)
            (draft / KEY_FILE).symlink_to(folder / KEY_FILE)
            pages = stack.enter_context(closing(Pages(folder / FILE_NAME)))
            rows = stack.enter_context(closing(RecoveredRows(pages, keys.vault())))
            membership = _membership(folder, keys, rows)
            # A database without the membership has lost it, or was made afresh in place of a missing one.
            certain = (
                pages.log_is_whole and _is_whole(folder / FILE_NAME) and (membership is None or bool(rows.memberships))
            )
            with Replica(draft, secret=keys.secret, nats=nats, environment=environment) as replica:
                patterns = _restore_follows(
                    replica, rows, [follow] if isinstance(follow, str) else list(follow), certain
                )
                fetched = _refill(replica, membership, timeout)
                salvage = Salvage(rows, replica.host)
                salvage.run()
                lost, losses = salvage.losses()
                replica.verify()
                # Only now, since unacknowledged work may build on any part of the history.
                for (is_pattern, text), keep_s in rows.follows.items():
                    if keep_s is not None and (is_pattern or replica.host.find(text)):
                        replica.internal.following.add(text, is_pattern, None, keep_s)
            if membership:
                files.replace(folder / MEMBERSHIP_FILE, (draft / MEMBERSHIP_FILE).read_bytes())
            kept = _swap(folder, pages, keep=bool(lost) or not certain)
    except OSError as error:
        raise files.disk_error(error, f"repair {folder}") from error
    return Repair(fetched, salvage.saved, lost, tuple(losses), certain, patterns, kept)


def _membership(folder: Path, keys: Keys, rows: RecoveredRows) -> list[Any] | None:
    """The fleet's key, the broker's address and the certificate. None for a device that never joined."""
    copy, found = folder / MEMBERSHIP_FILE, list(rows.memberships)
    if copy.exists() and (data := keys.vault().open(MEMBERSHIP_FILE.encode(), copy.read_bytes())):
        found.append(unpack(data, "the membership"))
    own = [one for one in found if read_certificate(one[0], one[2]).key == Signer(keys.seed).key]
    if not own and (copy.exists() or rows.certificates):
        raise Corrupted(
            f"{folder} has lost both records of its fleet: move {FILE_NAME} and its -wal away, "
            "run `flowstate join`, move them back, and repair again"
        )
    return max(own, key=lambda one: read_certificate(one[0], one[2]).serial, default=None)


def _is_whole(path: Path) -> bool:
    """Whether SQLite finds the file sound. `immutable` keeps SQLite from touching it or its log."""
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as old:
            return path.stat().st_size > 0 and old.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]
    except (sqlite3.Error, OSError, ValueError, MemoryError):
        return False


def _restore_follows(replica: Replica, rows: RecoveredRows, asked: list[str], certain: bool) -> tuple[str, ...]:
    held = {*rows.names.values(), *rows.flows()} - {FLEET_FLOW}
    patterns = [text for is_pattern, text in rows.follows if is_pattern] + asked
    # A name that matches no flow is damaged, unless the list of flows may itself be lost.
    names = {text for is_pattern, text in rows.follows if not is_pattern and (text in held or not certain)}
    if not (certain or rows.follows or asked):
        patterns = ["*"]
    with replica.host.database.write():
        for pattern in patterns:
            replica.follow(pattern)
        for pattern, on_demand in reversed(rows.tensor_choices):
            if pattern in patterns:
                replica.follow(pattern, tensors="on-demand" if on_demand else "all")
        for name in sorted(held | names - {FLEET_FLOW}):
            if name in names or name in rows.on_demand or not matches(name, patterns):
                replica.internal.following.add(name, False, "on-demand" if name in rows.on_demand else "all")
        for name in sorted(rows.dropped.keys() - held - names):
            if matches(name, patterns):
                note_dropped(replica.host.database, name, rows.dropped[name])
    return tuple(dict.fromkeys(patterns))


def _refill(replica: Replica, membership: list[Any] | None, timeout_s: float) -> int:
    if membership is None:
        return 0
    fleet, nats, sealed = membership
    replica.internal.syncer.adopt(fleet, nats, read_certificate(fleet, sealed))

    def held() -> tuple[int, ...]:
        sql = "SELECT (SELECT count(*) FROM chunk_data), (SELECT total(length(data)) FROM partial_chunks)"
        return replica.status().nodes, *replica.host.database.rows(sql)[0]

    while True:
        before = held()
        try:
            replica.sync(timeout_s)
            return replica.status().nodes
        except NetworkError:
            if held() <= before:
                raise


def _swap(folder: Path, pages: Pages, keep: bool) -> Path | None:
    old, new, kept = folder / FILE_NAME, folder / _DRAFT / FILE_NAME, None
    if new.with_name(f"{FILE_NAME}-wal").exists():
        raise StorageError(f"the new database of {folder} was not closed cleanly")
    with new.open("rb") as file:
        os.fsync(file.fileno())
    shutil.rmtree(folder / "indexes", ignore_errors=True)
    pages.checkpoint()  # or the old log would be replayed into the new file
    if keep and old.exists() and old.stat().st_size:
        kept = next(one for n in count(1) if not (one := folder / f"damaged-{n}.db").exists())
        os.link(old, kept)
    flush(folder)
    os.replace(new, old)
    flush(folder)
    return kept
