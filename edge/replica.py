"""What a program holds on a device: its replica, and handles on its flows."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from ..proto.errors import Corrupted, InvalidValue, NetworkError, NotAllowed, UnknownFlow, UnknownState, UsageError
from ..proto.identity import Signer
from ..proto.limits import MIN_UPLINK_BYTES_PER_S
from ..proto.names import FLEET_FLOW, MAIN, check_flow_name, check_name, literal_start, matches
from ..proto.nodes import NodeKind
from ..sync.document.classes import Classes
from ..sync.environment import Environment
from ..sync.flow.branch import Branch
from ..sync.flow.reader import FlowReader, writing
from ..sync.flow.watching import Change, Watch, check_callback
from ..sync.history.authoring import Draft
from ..sync.history.bases.port import BasePort
from ..sync.history.device_report import backlog
from ..sync.history.open_flow import OpenFlow
from ..sync.history.verification import Progress, count_nodes, verify_store
from ..sync.nats.address import check_url
from ..sync.storage.chunks import Held
from ..sync.storage.database import check_durability
from ..sync.storage.folder import files
from ..sync.storage.folder.key_file import Secret, change_secret, load_secret
from ..sync.storage.relayed import is_relayed, relayed_names
from .checkpoints.policy import DEFAULT_THRESHOLD, Policy
from .checkpoints.similarity import Embedder
from .compacting import IDLE_S, Compaction, check_bytes
from .device import Device, Options
from .flow import DeviceFlow
from .folder import KEY_FILE, adopt_keys, next_keys
from .following import Tensors, check_keep, check_tensors
from .leaving import drop_flow
from .redaction.policy import Redaction
from .syncing import SyncReport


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
    revoked: bool
    """As the aggregator last said, and so is `cloned`: that the key is in use in two places."""
    cloned: bool
    peers: tuple[str, ...]
    """The devices that it syncs with while the aggregator is away."""
    unsent_chunks: int
    """Parts of tensors that the aggregator has not confirmed, and those that are still to come from it."""
    awaited_chunks: int
    held_back: tuple[str, ...] = ()
    """The flows with nodes elsewhere that reach below the history kept here. They wait for the aggregator."""


class Replica:
    """A folder of flows, made on first use, or ":memory:". Threads may share it, and processes its folder.

    `nats` overrides the broker's address that came with the token. With `durability="normal"` an update that has
    returned still survives a crash of the process, but the newest ones may not survive a loss of power.
    With `create=False`, a folder that holds no replica is a UsageError. `environment` is for the simulator.
    An update is a checkpoint when the variables' similarity to the last checkpoint falls below `checkpoint_threshold`.
    `checkpoint_embedder`, from a list of texts to their vectors, then compares text in place of hashed words.
    `secret` encrypts a new folder and opens it later. The default is in FLOWSTATE_SECRET or FLOWSTATE_SECRET_FILE.
    `redact` is applied to every update before anything is stored.
    `types` lists the dataclasses, enums, named tuples and pydantic models that are stored and come back as themselves.
    Over `quota_bytes`, or low on disk, it compacts by itself.
    `uplink_bytes_per_s` caps what it sends to the aggregator.
    """

    _alone = False
    open_internal: Callable[..., Device] = Device  # no part of the API: the simulator opens one that it can watch

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        nats: str | None = None,
        durability: Literal["full", "normal"] = "full",
        create: bool = True,
        secret: Secret | None = None,
        redact: Redaction | None = None,
        types: Iterable[type] = (),
        quota_bytes: int | None = None,
        uplink_bytes_per_s: float | None = None,
        checkpoint_threshold: float = DEFAULT_THRESHOLD,
        checkpoint_embedder: Embedder | None = None,
        environment: Environment | None = None,
    ) -> None:
        checkpoints = Policy(checkpoint_threshold, checkpoint_embedder)
        classes = Classes(types)
        check_durability(durability)
        if nats is not None:
            check_url(nats)
        if redact is not None and not isinstance(redact, Redaction):
            raise UsageError(f"redact takes a Redaction, not a {type(redact).__name__}")
        check_bytes(quota_bytes, "quota_bytes")
        rate: object = uplink_bytes_per_s
        if rate is not None and not (isinstance(rate, int | float) and rate >= MIN_UPLINK_BYTES_PER_S):
            raise InvalidValue(f"uplink_bytes_per_s must be {MIN_UPLINK_BYTES_PER_S} or more, not {rate!r:.80}")
        folder = None if path == ":memory:" else files.folder_path(path)
        options = Options(nats, durability, redact, quota_bytes, uplink_bytes_per_s, checkpoints, self._alone)
        self.internal = self.open_internal(folder, create, load_secret(secret), options, environment or Environment())
        """For FlowState's own tools, as is `host`. They are no part of the API."""
        self.host = self.internal.host
        self.host.classes = classes or None

    @staticmethod
    def replace_key(
        path: str | os.PathLike[str],
        token: str,
        name: str | None = None,
        *,
        nats: str | None = None,
        secret: Secret | None = None,
        timeout: float = 30,
        environment: Environment | None = None,
    ) -> str:
        """Give a closed replica a new key, enrolled with `token`, and return it. The flows stay.

        Under the same name, the old key sends what it has and is then revoked. Under a new `name`, as for a clone,
        the old key stays a member.
        """
        environment = environment or Environment()
        with _SoleReplica(path, nats=nats, create=False, secret=secret, environment=environment) as replica:
            if replica.internal.folder is None or replica.name is None:
                raise UsageError("only a folder that has joined a fleet can replace its key")
            keys = next_keys(replica.internal.folder, replica.internal.keys, environment)
            replica.internal.syncer.enrol_successor(token, Signer(keys.seed), name, timeout)
            adopt_keys(replica.internal.folder, keys)
        # Its next write must not build on what a revocation of the old key has set aside.
        with (
            Replica(path, nats=nats, secret=secret, environment=environment) as renewed,
            suppress(NetworkError, NotAllowed),
        ):
            renewed.sync(timeout)
        return Signer(keys.seed).key.hex()

    @property
    def redaction(self) -> Redaction | None:
        return self.internal.redaction

    @property
    def key(self) -> str:
        """The device's public key, in hexadecimal."""
        return self.host.signer.key.hex()

    @property
    def name(self) -> str | None:
        """The name under which the device joined."""
        membership = self.internal.syncer.known_membership or self.internal.syncer.membership()
        return membership.certificate.name if membership else None

    def flow(
        self, name: str, *, create: bool = True, tensors: Tensors | None = None, keep_s: float | None = None
    ) -> Flow:
        """A new handle on a flow, which is followed from now on. Its base is the present.

        With `create=False` nothing is stored, and a flow that is not held here raises UnknownFlow.
        With `tensors="on-demand"`, from now on its large arrays are fetched only when they are read; "all" ends that.
        With `keep_s`, from now on the device keeps only that many seconds of its acknowledged history: 0 is only the
        present, and math.inf is all again. A state below that is fetched when it is read, or raises Evicted.
        A flow that was evicted is fetched, or raises Evicted.
        """
        check_flow_name(name)
        check_tensors(tensors)
        check_keep(keep_s)
        with self.host.database.lock:
            if create and self.internal.following.add(name, False, tensors, keep_s):
                self.internal.followed()
            flow = self.host.find(name)
            if flow is None or (not create and is_relayed(self.host.database, name)):
                raise UnknownFlow(f"there is no flow {name!r} here")

        def open_handle() -> Flow:
            with self.host.database.lock:
                self.host.refresh(flow)
                flow.check_here()
                handle = Flow(self, flow, MAIN)
                self.host.refresh(flow)  # another process may have evicted it before the handle counted
                flow.check_here()
                return handle

        return self.host.fetching(flow, open_handle)

    def flows(self) -> list[str]:
        """The names of the flows that were opened here or have arrived."""
        return self.internal.following.names()

    def versions(self, flows: str | Iterable[str], *, revised: bool = False) -> Mapping[str, str | None]:
        """For the flows with this prefix, or these names, a text that changes whenever the flow does here.

        It opens no flow, and gives None for one that is evicted. With `revised`, of a prefix it gives only the flows
        whose `revision` is above 0.
        """
        return (
            self.internal.versions.under(flows, revised) if isinstance(flows, str) else self.internal.versions.of(flows)
        )

    def follow(self, *patterns: str, tensors: Tensors | None = None, keep_s: float | None = None) -> None:
        """From now on, also receive every flow whose name matches one of these case-sensitive globs.

        `tensors` and `keep_s` are as for `flow`.
        """
        check_tensors(tensors)
        check_keep(keep_s)
        with self.host.database.write():
            for pattern in patterns:
                self.internal.following.add(check_name(pattern, "pattern"), True, tensors, keep_s)
        self.internal.followed()

    def watch(self, pattern: str, callback: Callable[[Change], object]) -> Watch:
        """Like `Flow.watch`, for the main branch of every flow that matches a glob, now or later. It follows them."""
        check_callback(callback)
        self.follow(pattern)
        for name, version in self.versions(literal_start(pattern)).items():
            if version is None and matches(name, [pattern]):
                self.flow(name, create=False)  # which fetches it

        def open_reader(name: str) -> FlowReader:
            with self.host.database.lock:
                self.internal.handles.add(reader := FlowReader(Branch(self.host, self.host.existing(name), MAIN)))
                return reader

        return self.internal.watchers.add_pattern(self.host, pattern, open_reader, callback)

    def unfollow(self, *patterns: str) -> None:
        """Undo `follow`: no more flows arrive by these patterns. Those that are here sync until they are dropped."""
        self.internal.following.remove([check_name(pattern, "pattern") for pattern in patterns])
        self.internal.syncer.wake()

    def drop(self, name: str, *, discard: bool = False) -> None:
        """Remove a flow from this device alone, and give its disk back. Its handles and states raise UnknownFlow.

        It stays away, whatever patterns are followed, until `flow(name)` opens it again and a sync brings it.
        Raises UsageError while it has work that the aggregator has not acknowledged, unless that is to be `discard`ed.
        """
        drop_flow(self.host, self.internal.following, check_flow_name(name), discard)
        self.internal.wrote()

    def join(self, token: str, name: str, *, timeout: float = 30) -> None:
        """Enrol in the token's fleet. What was written before will sync too. Raises InvalidToken or NetworkError."""
        self.internal.syncer.join(token, name, timeout)

    def sync(
        self, timeout: float | None = None, *, progress: Callable[[SyncReport], object] | None = None
    ) -> SyncReport:
        """Return once this replica and the aggregator both have all that either had at the call, tensors too.

        Raises NetworkError once nothing has moved for 30 seconds, or with a `timeout` after that many seconds. What had
        moved by then stays. If one flow is refused, the others are synced and then its error is raised. `progress` is
        told a few times a second what has moved so far.
        """
        return self.internal.syncer.sync(timeout, progress)

    def start_sync(self, *, peers: bool = True) -> None:
        """Sync in the background until `stop_sync` or `close`, through outages of any length. Returns at once.

        With `peers`, it goes on with the other devices on its broker while the aggregator is away.
        """
        self.internal.syncer.start(bool(peers))

    def stop_sync(self) -> None:
        self.internal.syncer.stop()

    def status(self) -> Status:
        host, membership = self.host, self.internal.syncer.membership()
        last_sync, sql = host.store.setting("last_sync"), "SELECT count(*) FROM chunks WHERE state = ? AND uses > 0"
        return Status(
            name=membership.certificate.name if membership else None,
            key=self.key,
            fleet=membership.fleet.hex() if membership else None,
            nats=membership.nats if membership else None,
            flows=self.internal.following.count(),
            nodes=count_nodes(host),
            unacknowledged=backlog(host),
            live=self.internal.syncer.live,
            last_sync=None if last_sync is None else datetime.fromtimestamp(last_sync, UTC),
            last_error=self.internal.syncer.error_text(),
            revoked=bool(host.store.setting("revoked")),
            cloned=bool(host.store.setting("cloned")),
            peers=self.internal.syncer.peers(),
            unsent_chunks=host.database.value(sql, int(Held.UNSENT)),
            awaited_chunks=host.database.value(sql, int(Held.WANTED)),
            held_back=tuple(BasePort(host).held_back()),
        )

    def verify(self, *, progress: Progress | None = None) -> int:
        """Check all that is stored. Returns the number of nodes; raises Corrupted, naming the node.

        `progress` is called with the nodes checked so far, and their total.
        """
        self.internal.syncer.membership()
        with self.host.database.moment(FLEET_FLOW):
            if (self.host.store.setting("flows") or 0) != self.host.database.value("SELECT count(*) FROM flows"):
                raise Corrupted(f"a flow was removed from {self.host.database.path}")
            relayed_names(self.host.database)
        return verify_store(self.host, progress)

    def compact(
        self, max_bytes: int | None = None, *, idle_s: float = IDLE_S, progress: Progress | None = None
    ) -> Compaction:
        """Give disk back. Every state still reads the same, and what only this device has is never dropped.

        History is packed, and trimmed to `keep_s`. While the folder is over `max_bytes`, what the aggregator has
        confirmed is evicted: tensors, whole flows that no process has open and that were neither used nor changed
        within `idle_s`, and then the oldest history of the other flows.
        Those are fetched again when they are read. `progress` is called with the flows done, and their total.
        """
        check_bytes(max_bytes, "max_bytes")
        if not isinstance(idle_s, int | float) or not idle_s >= 0:
            raise InvalidValue(f"idle_s must be a number of seconds, not {idle_s!r:.80}")
        return self.internal.compact(max_bytes, idle_s, progress, None)

    def change_secret(self, secret: Secret) -> None:
        """From now on only this secret opens the folder."""
        self.host.database.check_open()
        self.internal.keys = change_secret(
            self.internal.folder and self.internal.folder / KEY_FILE, self.internal.keys, secret
        )

    def index(self, name: str) -> AbstractContextManager[sqlite3.Connection]:
        """A transaction on a local SQLite database, for what can be worked out again from the flows.

        It is never synced, and the replica may empty it between any two transactions.
        """
        self.host.database.check_open()
        self.host.cleanup.finish(look=True)
        return self.internal.indexes.open(name)

    def clear_indexes(self) -> None:
        """Remove every local index, and the values cached for checkpoints."""
        self.internal.clear_indexes()

    def close(self) -> None:
        """Stop syncing and watching. It does not wait for the network: what is unsent stays for next time."""
        self.internal.close()

    def __enter__(self) -> Replica:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Flow(DeviceFlow):
    """Made by `Replica.flow`.

    A write replaces only what its writer had read, so each handle has a base: the state that `update(delta)` builds on.
    Only opening the handle, `get()` and the handle's own writes move it. Threads may share a handle, and then name the
    state that they read: `update(state.id, delta)`.
    """

    def __init__(self, replica: Replica, flow: OpenFlow, branch: str) -> None:
        super().__init__(replica.internal, flow, branch)
        self._replica = replica

    @property
    def replica(self) -> Replica:
        return self._replica

    @writing
    def branch(self, name: str, at: str | None = None) -> Flow:
        """A handle on the branch of this name. A new branch starts from the state `at`, or else from the base."""
        own, flow = self.internal, self.internal.flow
        handle = Flow(self._replica, flow, check_name(name, "branch name"))
        start, heads = own.last_read if at is None else own.heads_of(at), handle.internal.last_read
        if not heads and name not in (own.name, MAIN):
            if not flow.graph.includes(flow.head_table.admitted(), start):
                raise UnknownState(f"the state {at} was set aside by a revocation")
            handle.internal.write(start, Draft(NodeKind.BRANCH))
        elif at is not None and not flow.graph.includes(heads, start):
            raise UsageError(f"the branch {name!r} exists already, and does not come from the state {at}")
        return handle


class _SoleReplica(Replica):
    _alone = True
