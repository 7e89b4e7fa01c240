"""The parts of an open replica, and how they are wired together."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ..proto.errors import StorageError
from ..proto.identity import Signer
from ..sync.environment import Environment
from ..sync.flow.watching import Watchers
from ..sync.history.bases.keeping import Keeper
from ..sync.history.host import Host, Listener
from ..sync.history.open_flow import OpenFlow
from ..sync.history.shrinking.compaction import Compactor
from ..sync.history.shrinking.eviction_policy import Evictor
from ..sync.history.shrinking.removal import apply_deletions
from ..sync.history.verification import Progress
from ..sync.storage.chunks import Trimmed, last_chunk_number
from ..sync.storage.folder.key_file import Keys
from ..sync.storage.folder.pins import Pins
from ..sync.storage.schema import DEVICE_MIGRATIONS
from ..sync.storage.sqlite import SqliteDatabase
from ..sync.storage.sync_state import keeps_any
from ..sync.storage.versions import FlowVersions
from .checkpoints.policy import Checkpoints, Policy
from .compacting import IDLE_S, AutoCompaction, Compaction, compact
from .folder import device_keys, promote_successor
from .following import Following
from .handles import Handles
from .indexes import Indexes
from .redaction.policy import Redaction
from .syncing import Syncer
from .write_policy import DeviceWritePolicy


class Options(NamedTuple):
    """`Replica`'s arguments, checked."""

    nats: str | None
    durability: str
    redaction: Redaction | None
    quota_bytes: int | None
    uplink_bytes_per_s: float | None
    checkpoints: Policy
    exclusive: bool


class Device(Listener):
    applies_deletions = folds_arrivals = True

    def __init__(
        self, folder: Path | None, create: bool, secret: bytes | None, options: Options, environment: Environment
    ) -> None:
        self.folder, self.redaction = folder, options.redaction
        self.keys = device_keys(folder, create, secret, environment) if folder else Keys.new(environment.random, secret)
        self.indexes = Indexes(folder / "indexes" if folder and secret is None else None)
        self._checkpoints, self._is_open = Checkpoints(options.checkpoints), False

        def open_database(on_rollback: Callable[[], None]) -> SqliteDatabase:
            settings = DEVICE_MIGRATIONS, options.durability, environment, self.keys.vault()
            return SqliteDatabase(
                folder,
                *settings,
                exclusive=options.exclusive,
                quota_bytes=options.quota_bytes,
                on_crowded=self._crowded,
                on_rollback=on_rollback,
            )

        self.host = host = Host(open_database, Signer(self.keys.seed), None, environment, self)
        database, host.pins = host.database, Pins(folder)
        try:
            self.following, self.versions = Following(host), FlowVersions(database)
            self.watchers = Watchers(database, environment)
            promote_successor(host)
            host.store.setting("flows")  # it fails at once if the key file is another folder's
            if not options.exclusive:  # asking whether it is alone would give up the exclusive lock
                self.following.forget_dropped()
            self.syncer = Syncer(
                host, options.nats, environment, self._changed, self._make_room, options.uplink_bytes_per_s
            )
            self.write_policy = DeviceWritePolicy(self.syncer, self.redaction, self._checkpoints, self.wrote)
            with suppress(StorageError), database.lock:  # an earlier release may have received deletions
                host.refresh()
                apply_deletions(host)
            host.cleanup.finish()
            self.handles, earlier = Handles(host, folder, environment.clock), last_chunk_number(database)
            self._keeper = Keeper(host)
            self._auto_compaction = AutoCompaction(
                database,
                options.quota_bytes,
                lambda size: self.compact(size, IDLE_S, None, earlier),
                lambda: self._keeper.trim(Compactor(host, lambda flow: False), at_once=False),
                environment,
            )
            self._keep_watch()
            self._is_open = True
        except BaseException:
            database.close()
            raise

    def flow_added(self, name: str) -> None:
        self.following.note_new(name)

    def flow_left(self, name: str) -> None:
        self.following.note_left(name)

    def flow_removed(self, name: str) -> None:
        self.following.note_removed(name)

    def revised(self) -> None:
        self._checkpoints.forget()

    def clear_indexes(self) -> None:
        self.indexes.clear()  # outside the database's lock, which a user of an index takes second
        with self.host.database.lock:
            self._checkpoints.forget()

    def fetch(self, flow: OpenFlow, chunks: list[bytes]) -> None:
        self.syncer.fetch(flow, chunks)

    def fetch_trimmed(self, flow: OpenFlow, error: Trimmed, attempt: int) -> None:
        self.syncer.fetch_trimmed(flow, error, attempt)
        self._keeper.fetched(flow.name)

    def followed(self) -> None:
        """After a change to what the device follows."""
        self.syncer.wake()
        self._keep_watch()

    def _keep_watch(self) -> None:
        if keeps_any(self.host.database):
            self._auto_compaction.watch()

    def wrote(self) -> None:
        """After a commit of nodes that sync has not seen."""
        self.syncer.wake()
        self._changed()

    def compact(
        self, max_bytes: int | None, idle_s: float, progress: Progress | None, orphans_until: int | None
    ) -> Compaction:
        def may_write(flow: str) -> bool:
            membership = self.syncer.known_membership
            return membership is None or membership.certificate.may_write(flow)

        self.syncer.membership()
        compactor = Compactor(self.host, may_write)
        evictor = Evictor(compactor, self.handles.use, self.host.environment.clock())
        try:
            return compact(compactor, evictor, self._keeper, self.folder, max_bytes, idle_s, progress, orphans_until)
        finally:
            if compactor.joined:
                self.wrote()

    def close(self) -> None:
        with ExitStack() as closing:  # all of it, even if a queue reports lost writes
            closing.callback(self._close_parts)
            for queue in list(self.host.queues):
                closing.callback(queue.close)

    def _close_parts(self) -> None:
        for part in self._auto_compaction, self.syncer, self.watchers, self.indexes, self.host.database, self.handles:
            part.close()
        self.host.pins.close()

    def _changed(self) -> None:
        self.watchers.wake()
        self._auto_compaction.wake()

    def _make_room(self) -> bool:
        return self._auto_compaction.make_room()

    def _crowded(self) -> None:
        if self._is_open:
            self._auto_compaction.hurry()
