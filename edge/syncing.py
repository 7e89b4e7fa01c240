"""A replica's membership, and its dealings with the network: joining, one-shot sync and live sync."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ..proto.errors import Corrupted, FlowStateError, InvalidToken, NetworkError, PeerError, StorageError, UsageError
from ..proto.identity import Certificate, Signer, read_certificate
from ..proto.invitations import Invitation
from ..proto.names import check_name
from ..sync.enrolment import Enrolment
from ..sync.environment import Attachment, Environment
from ..sync.link import Link
from ..sync.requester import Pace, Requester, is_passing
from ..sync.store import Store

log = logging.getLogger("flowstate.sync")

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
        self, store: Store, signer: Signer, nats: str | None, environment: Environment, on_nodes: Callable[[], None]
    ) -> None:
        self._store, self._signer, self._nats, self._environment = store, signer, nats, environment
        self._on_nodes = on_nodes
        self._lock = threading.Lock()
        self._membership: Membership | None = None
        self._running: tuple[Link, Attachment] | None = None
        self._enrolments: set[Attachment] = set()
        self._pace = Pace()
        self._waiting = 0
        self._closed = False
        self._failure: FlowStateError | None = None  # the latest that waiting cannot cure
        self._noted_error: str | None = ""
        self._latest_error: str | None = ""
        self._noted_at = -math.inf
        self.live = False
        self.membership()

    @property
    def known_membership(self) -> Membership | None:
        """Without looking whether another process has joined meanwhile."""
        return self._membership

    def membership(self) -> Membership | None:
        if stored := self._store.setting("membership"):
            try:
                fleet, nats, sealed = stored
                membership = Membership(fleet, self._nats or nats, read_certificate(fleet, sealed))
            except (PeerError, TypeError, ValueError) as error:
                raise Corrupted("the device's stored certificate was altered") from error
            if membership.certificate.key != self._signer.key:
                raise Corrupted("the folder's device.key is not the key that it joined with")
            self._membership = membership
        return self._membership

    def join(self, token: str, name: str, timeout_s: float) -> None:
        invitation, before = Invitation.from_token(token), self.membership()
        check_name(name, "device name")
        _check_timeout(timeout_s)
        if before is not None and before.fleet != invitation.fleet:
            raise InvalidToken("the token is for another fleet than the one that this replica has joined")
        enrolment = Enrolment(self._signer, invitation, name, self._environment.random)
        with self._lock:
            self._enrolments.add(attachment := self._attach(enrolment, self._nats or invitation.nats))
        try:
            finished = attachment.wait(enrolment.finished, timeout_s)
        finally:
            self._enrolments.discard(attachment)
            attachment.close()
        if enrolment.certificate is None:
            raise enrolment.error if finished and enrolment.error else self._gave_up("join", enrolment, timeout_s)
        with self._store.database.write():
            self._store.add_certificate(enrolment.certificate)
            self._store.set_setting("membership", [invitation.fleet, invitation.nats, enrolment.certificate.sealed])
        self.membership()
        if self.live:  # it must show the new certificate
            self.stop()
            self.start()

    def sync(self, timeout_s: float) -> SyncReport:
        _check_timeout(timeout_s)
        with self._lock:
            link, attachment = self._ensure_running()
            self._waiting += 1
        before = link.nodes_sent, link.nodes_received, link.bytes_sent, link.bytes_received
        earlier = self._failure
        try:
            self._noted_at = -math.inf
            number = link.demand_round()
            attachment.wake()
            attachment.wait(lambda: link.is_level(number) or self._failure is not earlier, timeout_s)
        finally:
            with self._lock:
                self._waiting -= 1
            self._stop_if_unused()
        if self._failure is not None and self._failure is not earlier:
            raise self._failure
        if not link.is_level(number):
            error = self._gave_up("sync", link, timeout_s)
            self._note(error)
            raise error
        after = link.nodes_sent, link.nodes_received, link.bytes_sent, link.bytes_received
        return SyncReport(*(late - early for early, late in zip(before, after, strict=True)))

    def start(self) -> None:
        with self._lock:
            link, attachment = self._ensure_running(live=True)
            if not self.live:
                self.live = link.live = True
                link.demand_round()
                attachment.wake()

    def stop(self) -> None:
        with self._lock:
            self.live = False
            if self._running:
                self._running[0].live = False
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

    def _ensure_running(self, live: bool = False) -> tuple[Link, Attachment]:
        if self._running is None:
            membership = self.membership()
            if membership is None:
                raise UsageError("this replica has not joined a fleet: join it with a token first")
            link = Link(self._store, self._signer, membership.fleet, membership.certificate, self._environment.random)
            link.live, link.pace, link.on_nodes, link.on_outcome = live, self._pace, self._on_nodes, self._outcome
            self._running = link, self._attach(link, membership.nats)
        return self._running

    def _attach(self, machine: Requester, url: str) -> Attachment:
        if self._closed:
            raise UsageError("the replica is closed")
        network = self._environment.network
        if network is None:
            from ..sync.nats import NatsNetwork

            network = NatsNetwork()
        return network.attach(machine, url)

    def _outcome(self, error: FlowStateError | None, final: bool) -> None:
        self._note(error)
        if error is not None and final:
            self._failure = error

    def _note(self, error: FlowStateError | None) -> None:
        """Keep the outcome where `status` finds it, from any process."""
        text, now = None if error is None else str(error), self._environment.clock()
        if text == self._noted_error and (error is not None or abs(now - self._noted_at) < _NOTE_EVERY_S):
            return
        if error is not None:
            log.log(logging.INFO if is_passing(error) else logging.WARNING, "sync failed: %s", error)
        self._latest_error = text
        with suppress(StorageError, UsageError), self._store.database.write(durable=False):
            self._store.set_setting("last_error", text)
            if error is None:
                self._store.set_setting("last_sync", now)
            self._noted_error, self._noted_at = text, now

    def error_text(self) -> str | None:
        """The stored text, unless the latest could not be stored."""
        latest = self._latest_error
        return self._store.setting("last_error") if latest == self._noted_error else latest

    def _gave_up(self, doing: str, machine: Requester, timeout_s: float) -> FlowStateError:
        if self._closed:
            return UsageError(f"the replica was closed during {doing}")
        cause = machine.error or (
            "it is still under way" if machine.bytes_received else "the aggregator does not answer"
        )
        ignored = f" (a message was ignored: {machine.rejected})" if machine.rejected else ""
        return NetworkError(f"could not {doing} within {timeout_s:g} s: {cause}{ignored}")


def _check_timeout(timeout_s: float) -> None:
    if not isinstance(timeout_s, int | float) or not timeout_s > 0:
        raise UsageError(f"timeout must be a number of seconds above 0, not {timeout_s!r}")
