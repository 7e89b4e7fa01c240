"""A replica's membership, joining, one-shot sync and live sync: the blocking calls around the protocol's machines."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from ..proto.errors import (
    Corrupted,
    DiskFull,
    Evicted,
    FlowStateError,
    InvalidToken,
    NetworkError,
    NotAllowed,
    PeerError,
    Revoked,
    StorageError,
    UnknownState,
    UsageError,
)
from ..proto.identity import Certificate, Signer, read_certificate
from ..proto.importing import load
from ..proto.invitations import Invitation
from ..proto.limits import MAX_GENERATION
from ..proto.message_bodies import Depth
from ..proto.names import check_name
from ..proto.values import show
from ..sync.environment import Attachment, Environment, Machine
from ..sync.history.bases.port import BasePort, Wish
from ..sync.history.erasing.erasure import review_unlisted
from ..sync.history.host import Host
from ..sync.history.open_flow import OpenFlow
from ..sync.history.port import SyncPort
from ..sync.protocol.chunk_exchange import ChunkTask
from ..sync.protocol.device import DeviceSync, Enrolment
from ..sync.protocol.pace import Pace
from ..sync.protocol.requests import Requests, is_transient
from ..sync.protocol.session import Session
from ..sync.storage.chunks import Held, Trimmed
from ..sync.storage.sync_state import count_chunks
from .claiming import DeviceArbiter
from .folder import keep_membership
from .sync_waits import STALL_S, wait_for_round, waits

log = logging.getLogger("flowstate.sync")

_PROGRESS_S = 0.2
_NOTE_EVERY_S = 10  # how stale the stored time of the last sync may get while live


@dataclass(frozen=True)
class SyncReport:
    """What moved during one call of `sync`."""

    sent: int
    received: int
    bytes_sent: int
    bytes_received: int


class Membership(NamedTuple):
    fleet: bytes
    nats: str
    certificate: Certificate


class Syncer:
    def __init__(
        self,
        host: Host,
        nats: str | None,
        environment: Environment,
        on_nodes: Callable[[], None],
        make_room: Callable[[], bool],
        cap_bytes_per_s: float | None,
    ) -> None:
        self._host, self._signer, self._nats, self._environment = host, host.signer, nats, environment
        self._on_nodes = on_nodes
        self._lock = threading.Lock()
        self._membership: Membership | None = None
        self._running: tuple[DeviceSync, Attachment] | None = None
        self._enrolments: set[Attachment] = set()
        self._pace = Pace(environment.tuning.min_timeout_s, cap_bytes_per_s or math.inf)
        self._with_peers = False
        self._noted_peers: tuple[tuple[str, ...], float] = (), 0
        self._waiting = 0
        self._closed = False
        self._failure: FlowStateError | None = None  # the latest that waiting cannot cure
        self._noted_error: str | None = ""
        self._latest_error: str | None = ""
        self._noted_at = -math.inf
        self.live = False
        self._make_room = make_room
        """Called after each `sync`. Says whether a low disk can take received data again."""
        self.arbiter = DeviceArbiter(host, self._in_use, wait_for_round)
        self.membership()
        review_unlisted(host)  # it checks warrants, and so needs the fleet's key

    @property
    def known_membership(self) -> Membership | None:
        """Without looking whether another process has joined meanwhile."""
        return self._membership

    def membership(self) -> Membership | None:
        if stored := self._host.store.setting("membership"):
            try:
                fleet, nats, sealed = stored
                membership = Membership(fleet, self._nats or nats, read_certificate(fleet, sealed))
            except (PeerError, TypeError, ValueError) as error:
                raise Corrupted("the device's stored certificate was altered") from error
            if membership.certificate.key != self._signer.key:
                raise Corrupted("the folder's device.key is not the key that it joined with")
            self._membership, self._host.store.fleet = membership, fleet
        return self._membership

    def join(self, token: str, name: str, timeout_s: float) -> None:
        invitation = Invitation.from_token(token)
        self.adopt(invitation.fleet, invitation.nats, self._enrol(invitation, self._signer, name, None, timeout_s))

    def adopt(self, fleet: bytes, nats: str, certificate: Certificate) -> None:
        with self._host.database.write():
            self._host.store.add_certificate(certificate)
            keep_membership(self._host, [fleet, nats, certificate.sealed])
        self.membership()
        if self.live:  # it must show the new certificate
            self.stop()
            self.start(self._with_peers)

    def enrol_successor(self, token: str, signer: Signer, name: str | None, timeout_s: float) -> None:
        invitation, membership = Invitation.from_token(token), self.membership()
        assert membership is not None
        former = self._signer if name in (None, membership.certificate.name) else None
        if former:
            # What the old key does not send now is set aside. A revoked key cannot even reach a broker with logins.
            answers: list[int] = []
            try:
                self.sync(timeout_s, lambda moved: answers.append(moved.bytes_received))
            except NotAllowed:
                pass
            except NetworkError:
                if any(answers):
                    raise
                former = None
        certificate = self._enrol(invitation, signer, name or membership.certificate.name, former, timeout_s)
        with self._host.database.write():
            self._host.store.add_certificate(certificate)
            self._host.store.set_setting("successor", [invitation.fleet, invitation.nats, certificate.sealed])

    def _enrol(
        self, invitation: Invitation, signer: Signer, name: str, former: Signer | None, timeout_s: float
    ) -> Certificate:
        check_name(name, "device name")
        _check_timeout(timeout_s)
        before = self.membership()
        if before is not None and before.fleet != invitation.fleet:
            raise InvalidToken("the token is for another fleet than the one that this replica has joined")
        enrolment = Enrolment(signer, invitation, name, self._environment.random, former)
        with self._lock:
            self._enrolments.add(attachment := self._attach(enrolment.requests, self._nats or invitation.nats))
        try:
            finished = attachment.wait(enrolment.finished, timeout_s)
        finally:
            self._enrolments.discard(attachment)
            attachment.close()
        if enrolment.certificate is None:
            error = enrolment.requests.error
            raise error if finished and error else self._timeout_error("join", enrolment.requests, timeout_s)
        return enrolment.certificate

    def sync(self, timeout_s: float | None, progress: Callable[[SyncReport], object] | None = None) -> SyncReport:
        if timeout_s is not None:
            _check_timeout(timeout_s)
        earlier = self._failure
        with self._in_use() as (session, attachment):
            before = _counters(session)

            def report() -> SyncReport:
                return SyncReport(*(late - early for early, late in zip(before, _counters(session), strict=True)))

            def ended() -> bool:
                return session.state.finished_round >= number or self._failure is not earlier

            self._noted_at = -math.inf
            left_s, deadline = timeout_s or math.inf, time.monotonic() + (timeout_s or math.inf)
            mark = None
            while True:
                number = session.state.demand_round()
                attachment.wake()
                for wait_s in waits(session.requests, left_s, timeout_s is None, _PROGRESS_S if progress else math.inf):
                    if attachment.wait(ended, wait_s) or self._closed:
                        break
                    if progress:
                        progress(report())
                # What was just acknowledged can be evicted, for the next write and for what could not be received.
                has_room = not self._closed and self._make_room()
                was_full = self._failure is not earlier and isinstance(self._failure, DiskFull)
                left_s = deadline - time.monotonic()
                if not (was_full and has_room and left_s > 0) or mark == (mark := self._progress_mark(session)):
                    break
                earlier = self._failure
        if self._failure is not None and self._failure is not earlier:
            raise self._failure
        if session.state.finished_round < number:
            error = self._timeout_error("sync", session.requests, timeout_s)
            self._store_outcome(error)
            raise error
        return report()

    def _progress_mark(self, session: Session) -> tuple[int, int]:
        """It changes when nodes or chunks are stored."""
        awaited = count_chunks(self._host.database, Held.WANTED)
        return session.state.nodes_received, awaited

    def fetch_trimmed(self, flow: OpenFlow, needed: Trimmed, attempt: int) -> None:
        """Get a base that has the needed states, then one below them, and in the end the whole history."""
        bases, revision = BasePort(self._host), flow.revision
        is_partial = needed.reads or needed.writes or needed.generation < MAX_GENERATION or not flow.base_states
        depths = (Depth.KEPT, Depth.BELOW_ALL) if is_partial else ()
        cause: object = None
        try:
            with self._in_use() as (session, attachment):
                session.tasks.base_errors.pop(flow.name, None)
                depth = depths[attempt] if attempt < len(depths) else Depth.WHOLE
                bases.wish(
                    flow.name, Wish(depth, reads=needed.reads, writes=needed.writes, generation=needed.generation)
                )
                wait_for_round(
                    session,
                    attachment,
                    lambda number: not bases.wish_of(flow.name) or session.state.compared_round >= number,
                )
                cause = session.tasks.base_errors.get(flow.name) or session.tasks.blocked.get(flow.name)
                cause = cause or session.requests.error
        except UsageError as error:
            cause = error
        finally:
            flow.stamp = None  # a tool's own view of the flow is not told of this process's commits
            self._host.refresh_if_open(flow)
            with suppress(StorageError, UsageError):
                if flow.revision == revision:
                    bases.withdraw(flow.name)
        if isinstance(cause, UnknownState):
            raise cause
        if flow.revision == revision:
            remedy = " To write on the present instead, call get() first." if needed.writes else ""
            raise Evicted(f"{needed}, and it cannot be fetched: {cause or 'there is no answer'}.{remedy}")

    def fetch(self, flow: OpenFlow, chunks: list[bytes]) -> None:
        """Bring bulk chunks, or with none named, an evicted flow."""
        what = f"a large value of flow {flow.name!r}" if chunks else f"the evicted flow {flow.name!r}"
        if chunks and flow.incomplete:
            what = f"what flow {flow.name!r} lacks"
        task = ChunkTask(flow.name, 0, chunks)
        try:
            with self._in_use() as (session, attachment):
                if chunks:
                    session.state.fetches.append(task)
                else:
                    session.state.evicted_wanted.append(flow.name)

                def is_done(number: int) -> bool:
                    return task.done if chunks else not flow.evicted or session.state.compared_round >= number

                number = wait_for_round(session, attachment, is_done, lambda: task.moved)
                task.done = True
                cause = task.error or session.tasks.blocked.get(flow.name) or session.requests.error
        except UsageError as error:
            raise Evicted(f"{what} is not on this device, and cannot be fetched: {error}") from error
        with self._host.database.late_read():
            self._host.refresh(flow)
            if flow.evicted or any(flow.chunks.state(chunk) in (Held.WANTED, Held.ELSEWHERE) for chunk in chunks):
                if not cause and not chunks and session.state.compared_round >= number:
                    raise Evicted(
                        f"the aggregator has lost part of {what}; `flowstate repair` goes on with what is left"
                    )
                why = cause or (
                    "the aggregator does not have it" if session.requests.bytes_received else "there is no answer"
                )
                raise Evicted(f"{what} is not on this device, and cannot be fetched: {why}")

    @contextmanager
    def _in_use(self) -> Iterator[tuple[Session, Attachment]]:
        with self._lock:
            device, attachment = self._ensure_running()
            self._waiting += 1
        try:
            yield device.session, attachment
        finally:
            with self._lock:
                self._waiting -= 1
            self._stop_if_unused()

    def peers(self) -> tuple[str, ...]:
        if running := self._running:
            return running[0].peers.names
        names, noted_at = self._host.store.setting("peers") or ((), 0)
        return tuple(names) if abs(self._environment.clock() - noted_at) < 3 * _NOTE_EVERY_S else ()

    def _note_peers(self, names: tuple[str, ...]) -> None:
        """For `status` in another process."""
        now = self._environment.clock()
        if names != self._noted_peers[0] or (names and abs(now - self._noted_peers[1]) > _NOTE_EVERY_S):
            self._noted_peers = names, now
            with suppress(StorageError, UsageError):
                self._host.store.set_setting("peers", self._noted_peers, durable=False)

    def start(self, peers: bool) -> None:
        with self._lock:
            device, attachment = self._ensure_running(live=True)
            self._with_peers = device.peers.allowed = peers
            if not self.live:
                self.live = device.session.state.live = True
                device.session.state.demand_round()
                attachment.wake()

    def stop(self) -> None:
        with self._lock:
            self.live = False
            if self._running:
                self._running[0].session.state.live = False
        self._stop_if_unused()

    def wake(self) -> None:
        if running := self._running:
            running[0].wrote()
            running[1].wake()

    def close(self) -> None:
        with self._lock:
            self._closed, self.live = True, False
            running, self._running = self._running, None
        for attachment in [*self._enrolments, *([running[1]] if running else [])]:
            attachment.close()

    def _stop_if_unused(self) -> None:
        with self._lock:
            running = None if self.live or self._waiting else self._running
            if running:
                self._running = None
        if running:
            running[1].close()

    def _ensure_running(self, live: bool = False) -> tuple[DeviceSync, Attachment]:
        if self._running is None:
            membership = self.membership()
            if membership is None:
                raise UsageError("this replica has not joined a fleet: join it with a token first")
            port, listeners = (
                SyncPort(self._host, membership.fleet),
                (self._on_nodes, self._on_outcome, self._note_peers),
            )
            device = DeviceSync(port, membership.certificate, self._environment, self._pace, *listeners)
            device.session.state.live = live
            device.session.claims.stored_releases = self.arbiter.stored
            device.session.claims.on_released = self.arbiter.released
            self._running = device, self._attach(device, membership.nats)
        return self._running

    def _attach(self, machine: Machine, url: str) -> Attachment:
        if self._closed:
            raise UsageError("the replica is closed")
        network = self._environment.network
        if network is None:
            load("nats")
            from ..sync.nats.network import NatsNetwork

            network = NatsNetwork()
        return network.attach(machine, url)

    def _on_outcome(self, error: FlowStateError | None, final: bool) -> None:
        self._store_outcome(error)
        if error is not None and final:
            self._failure = error

    def _store_outcome(self, error: FlowStateError | None) -> None:
        """Keep the outcome where `status` finds it, from any process."""
        text, now = None if error is None else str(error), self._environment.clock()
        if text == self._noted_error and (error is not None or abs(now - self._noted_at) < _NOTE_EVERY_S):
            return
        if error is not None:
            log.log(logging.INFO if is_transient(error) else logging.WARNING, "sync failed: %s", error)
        self._latest_error = text
        with suppress(StorageError, UsageError), self._host.database.write(durable=False):
            self._host.store.set_setting("last_error", text)
            if error is None:
                self._host.store.set_setting("last_sync", now)
            if error is None or isinstance(error, Revoked):
                self._host.store.set_setting("revoked", error is not None)
            self._noted_error, self._noted_at = text, now

    def error_text(self) -> str | None:
        """The stored text, unless the latest could not be stored."""
        latest = self._latest_error
        return self._host.store.setting("last_error") if latest == self._noted_error else latest

    def _timeout_error(self, doing: str, requests: Requests, timeout_s: float | None) -> FlowStateError:
        if self._closed:
            return UsageError(f"the replica was closed during {doing}")
        moving = requests.bytes_received and timeout_s is not None
        cause = requests.error or ("it is still under way" if moving else "the aggregator does not answer")
        ignored = f" (a message was ignored: {requests.rejected})" if requests.rejected else ""
        limit = f", as nothing moved for {STALL_S} s" if timeout_s is None else f" within {timeout_s:g} s"
        return NetworkError(f"could not {doing}{limit}: {cause}{ignored}")


def _counters(session: Session) -> tuple[int, int, int, int]:
    return (
        session.state.nodes_sent,
        session.state.nodes_received,
        session.requests.bytes_sent,
        session.requests.bytes_received,
    )


def _check_timeout(timeout_s: float) -> None:
    if not isinstance(timeout_s, int | float) or not timeout_s > 0:
        raise UsageError(f"timeout must be a number of seconds above 0, not {show(timeout_s)}")
