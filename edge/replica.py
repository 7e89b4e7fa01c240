"""A device's store of flows."""

from __future__ import annotations

import os
import sqlite3
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from ..proto.errors import Corrupted, LimitExceeded, NotAllowed, UnknownFlow, UsageError
from ..proto.identity import Signer
from ..proto.limits import MAX_FOLLOWED_PATTERNS, MAX_FOLLOWS
from ..proto.names import MAIN, check_name
from ..sync import files
from ..sync.authoring import Author
from ..sync.broker_address import check_url
from ..sync.database import FILE_NAME, Database
from ..sync.environment import Environment
from ..sync.exchange import shared_tips
from ..sync.flow_store import FlowStore
from ..sync.graph import size
from ..sync.schema import DEVICE_SCHEMA
from ..sync.store import Store
from ..sync.verification import verify_flow, verify_store
from .checkpoints import DEFAULT_THRESHOLD, Checkpoints, Policy
from .features import Embedder
from .flow import Flow
from .indexes import Indexes
from .syncing import Syncer, SyncReport
from .watching import Watchers

_KEY_FILE = "device.key"


@dataclass(frozen=True)
class Status:
    name: str | None
    """None, as are `fleet` and `nats`, until the device has joined."""
    key: str
    fleet: str | None
    nats: str | None
    flows: int
    nodes: int
    unacknowledged: dict[str, int]
    """For each flow, how many of its nodes the aggregator has not confirmed."""
    live: bool
    last_sync: datetime | None
    """When the two sides were last found to be level."""
    last_error: str | None
    """Why sync has failed since then."""


class Replica:
    """A folder of flows, made on first use, or ":memory:". Threads may share it, and processes its folder.

    `nats` overrides the broker's address that came with the token. With `durability="normal"` an update that has
    returned still survives a crash of the process, but the newest ones may not survive a loss of power.
    With `create=False`, a folder that holds no replica is a UsageError. `environment` is for the simulator.
    An update is a checkpoint when the variables' similarity to the last checkpoint falls below `checkpoint_threshold`.
    `checkpoint_embedder`, from a list of texts to their vectors, then compares text in place of hashed words.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        nats: str | None = None,
        durability: Literal["full", "normal"] = "full",
        create: bool = True,
        checkpoint_threshold: float = DEFAULT_THRESHOLD,
        checkpoint_embedder: Embedder | None = None,
        environment: Environment | None = None,
    ) -> None:
        self._checkpoints = Checkpoints(Policy(checkpoint_threshold, checkpoint_embedder))
        environment = environment or Environment()
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
            raise UsageError(f"a replica's path is a folder or ':memory:', not {path!r}")
        if nats is not None:
            check_url(nats)
        folder = None if os.fspath(path) == ":memory:" else Path(path).expanduser().absolute()
        signer = Signer(environment.random(32) if folder is None else _device_key(folder, create, environment))
        self._key = signer.key
        self._indexes = Indexes(folder and folder / "indexes")
        self._store = Store(Database(folder, DEVICE_SCHEMA, durability, environment))
        self._author = Author(signer, environment)
        self._watchers = Watchers(self._store.database, environment)
        try:
            self._syncer = Syncer(self._store, signer, nats, environment, self._watchers.wake)
        except BaseException:
            self._store.database.close()
            raise

    @property
    def key(self) -> str:
        """The device's public key, in hexadecimal."""
        return self._key.hex()

    @property
    def name(self) -> str | None:
        """The name under which the device joined."""
        membership = self._syncer.known_membership or self._syncer.membership()
        return membership.certificate.name if membership else None

    def flow(self, name: str, *, create: bool = True) -> Flow:
        """A new handle on a flow, which is followed from now on. Its base is the present.

        With `create=False` nothing is stored, and a flow that is not held here raises UnknownFlow.
        """
        check_name(name, "flow name")
        with self._store.database.lock:
            if create:
                self._follow(name, is_pattern=False)
            flow = self._store.find(name)
            if flow is None:
                raise UnknownFlow(f"there is no flow {name!r} here")
            return Flow(self, flow, MAIN)

    def flows(self) -> list[str]:
        """The names of the flows that were opened here or have arrived."""
        return self._store.names()

    def follow(self, *patterns: str) -> None:
        """From now on, also receive every flow whose name matches one of these case-sensitive globs."""
        with self._store.database.write():
            for pattern in patterns:
                self._follow(check_name(pattern, "pattern"), is_pattern=True)

    def join(self, token: str, name: str, *, timeout: float = 30) -> None:
        """Enrol in the token's fleet. What was written before will sync too. Raises InvalidToken or NetworkError."""
        self._syncer.join(token, name, timeout)

    def sync(self, timeout: float = 30) -> SyncReport:
        """Return once this replica and the aggregator are level both ways.

        Raises NetworkError after `timeout` seconds; what had moved by then stays. If one flow is refused, the others
        are synced and then its error is raised.
        """
        return self._syncer.sync(timeout)

    def start_sync(self) -> None:
        """Sync in the background until `stop_sync` or `close`, through outages of any length. Returns at once."""
        self._syncer.start()

    def stop_sync(self) -> None:
        self._syncer.stop()

    def status(self) -> Status:
        store, membership = self._store, self._syncer.membership()
        with store.database.lock:
            flows = map(store.ensure, store.unsent())
            backlog = {flow.name: size(flow.graph.unseen(flow.tips(), shared_tips(flow))) for flow in flows}
        last_sync = store.setting("last_sync")
        return Status(
            name=membership.certificate.name if membership else None,
            key=self.key,
            fleet=membership.fleet.hex() if membership else None,
            nats=membership.nats if membership else None,
            flows=store.database.value("SELECT count(*) FROM flows"),
            nodes=store.database.value("SELECT count(*) FROM nodes"),
            unacknowledged={name: count for name, count in sorted(backlog.items()) if count},
            live=self._syncer.live,
            last_sync=None if last_sync is None else datetime.fromtimestamp(last_sync, UTC),
            last_error=self._syncer.error_text(),
        )

    def verify(self) -> int:
        """Check all that is stored. Returns the number of nodes; raises Corrupted, naming the node."""
        return self._verify(None)

    def index(self, name: str) -> AbstractContextManager[sqlite3.Connection]:
        """A transaction on a local SQLite database, for what can be worked out again from the flows.

        It is never synced, and the replica may empty it between any two transactions.
        """
        self._store.database.check_open()
        return self._indexes.open(name)

    def clear_indexes(self) -> None:
        """Remove every local index, and the values cached for checkpoints."""
        self._indexes.clear()  # outside the database's lock, which a user of an index takes second
        with self._store.database.lock:
            self._checkpoints.forget()

    def close(self) -> None:
        """Stop syncing and watching. It does not wait for the network: what is unsent stays for next time."""
        self._syncer.close()
        self._watchers.close()
        self._indexes.close()
        self._store.database.close()

    def __enter__(self) -> Replica:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow(self, text: str, is_pattern: bool) -> None:
        database = self._store.database
        if database.value("SELECT 1 FROM follows WHERE is_pattern = ? AND text = ?", is_pattern, text):
            return
        with database.write():
            if (database.value("SELECT max(number) FROM follows") or 0) >= MAX_FOLLOWS or (
                is_pattern
                and database.value("SELECT count(*) FROM follows WHERE is_pattern = 1") >= MAX_FOLLOWED_PATTERNS
            ):
                raise LimitExceeded(
                    f"a replica follows at most {MAX_FOLLOWS} flows and {MAX_FOLLOWED_PATTERNS} patterns"
                )
            database.run("INSERT OR IGNORE INTO follows (is_pattern, text) VALUES (?, ?)", is_pattern, text)
            if not is_pattern:
                self._store.ensure(text)
        self._syncer.wake()

    def _check_writable(self, flow: str) -> None:
        membership = self._syncer.known_membership
        if membership is not None and not membership.certificate.may_write(flow):
            allowed = list(membership.certificate.write)
            raise NotAllowed(f"this device may not write to the flow {flow!r}: its invitation allows only {allowed}")

    def _wrote(self) -> None:
        self._syncer.wake()
        self._watchers.wake()

    def _verify(self, flow: FlowStore | None) -> int:
        membership = self._syncer.membership()
        fleet = membership.fleet if membership else None
        return verify_flow(self._store, flow, fleet, self._key) if flow else verify_store(self._store, fleet, self._key)


def _device_key(folder: Path, create: bool, environment: Environment) -> bytes:
    key_file = folder / _KEY_FILE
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
            files.create_key(key_file, environment.random(32))
    except OSError as error:
        raise files.disk_error(error, f"create {folder}") from error
    return files.read_key(key_file)
