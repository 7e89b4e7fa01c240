"""Sync among the devices of one broker while the aggregator is away: finding hubs, and being one."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from ...proto import messages
from ...proto.errors import FlowStateError, ForgedMessage, NetworkError, PeerError
from ...proto.identity import read_certificate
from ...proto.message_bodies import Hello
from ...proto.messages import Busy, Message, MessageKind, OtherRevocations
from ..environment import Environment
from ..history.port import SyncPort
from .election import Peer, best
from .hub import Hub
from .pace import Pace
from .requests import is_transient
from .responder import Outgoing
from .session import Session

log = logging.getLogger("flowstate.sync")

_SPREAD = 12
"""The delays before a HELLO thin out exponentially, so among up to e**12 devices a few speak first."""
_HELLO_EVERY_S, _LONELY_HELLO_S = 20.0, 600.0
_ANSWER_GAP_S = 1.0
_PROBE_EVERY_S = 10.0
_MAX_FAILURES = 3
_SHUNNED_S = 30.0
_MAX_KNOWN = 1024


@dataclass(slots=True)
class _Election:
    known: dict[Peer, float] = field(default_factory=dict)
    """Those who said HELLO, each with when it may be chosen."""
    other_revocations: set[Peer] = field(default_factory=set)
    """Those who know other revocations, perhaps of this device's hub. Each gets one round."""
    announced: bool = False
    """Whether this device is a candidate."""
    stale: bool = False
    """Whether the hubs must be chosen again."""
    hello_at: float = inf
    hello_gap_s: float = _HELLO_EVERY_S
    said_at: float = -inf
    probed_at: float = -inf


class Peers:
    """`cloud` is the session with the aggregator, whose failures say when that is away."""

    def __init__(
        self, port: SyncPort, own: Peer, environment: Environment, cloud: Session, on_nodes: Callable[[], None]
    ) -> None:
        self._port, self._own, self._environment, self._cloud, self._on_nodes = port, own, environment, cloud, on_nodes
        self.allowed = False
        self._away = False
        self._election = _Election()
        self._hub = Hub(port.for_peer(), own.certificate, environment.tuning.relay_after_s)
        self._sessions: dict[Peer, Session] = {}  # with the hubs that this device has chosen
        self._outbox: list[Outgoing] = []

    @property
    def names(self) -> tuple[str, ...]:
        """Of the devices that it syncs with just now."""
        hubs = (hub.certificate.name for hub, one in list(self._sessions.items()) if one.requests.bytes_received)
        guests = (name for name, _ in list(self._hub.guests.values())) if self._away else ()
        return tuple(sorted({*hubs, *guests}))

    @property
    def idle(self) -> bool:
        """Whether nothing is left to do but heartbeats."""
        election = self._election
        choosing = election.stale or (election.hello_at < inf and not election.announced)
        busy = self._outbox or (self._away and (choosing or (self._hub.written and self._hub.guests)))
        return not busy and all(session.idle for session in self._sessions.values())

    @property
    def times_out_at(self) -> float:
        return min((session.requests.times_out_at for session in self._sessions.values()), default=inf)

    def wrote(self) -> None:
        self._hub.written = True
        for session in list(self._sessions.values()):
            session.state.wrote()

    def connected(self, now: float) -> None:
        for session in self._sessions.values():
            session.connected(now)
        if self._away and self._cloud.requests.failures:  # it may be another broker, where nobody knows this device
            self._election.announced, self._election.stale, self._election.hello_at = False, True, inf

    def deadline(self) -> float:
        return min([self._election.hello_at, *(session.deadline() for session in self._sessions.values())])

    def take(self, message: Message, size_bytes: int, now: float) -> None:
        if not (self.allowed and self._cloud.state.live):
            return
        try:
            if message.kind in messages.REQUESTS:
                self._serve(message, now)
            elif message.kind == MessageKind.HELLO:
                self._on_hello(message, now)
            elif message.kind != MessageKind.ANNOUNCE:
                for hub, session in self._sessions.items():
                    if hub.certificate.key == message.sender:  # a clone too: the request's id tells whose answer it is
                        session.take(message, size_bytes, now)
        except FlowStateError as error:
            log.debug("ignored a peer's message: %s", error)

    def poll(self, now: float) -> list[Outgoing]:
        try:
            self._watch_aggregator(now)
            self._drop_lost_hubs(now)
            self._hub.expire_guests(now)
            if self._election.stale:
                self._choose(now)
            if now >= self._election.hello_at:
                self._say_hello(now)
            for session in self._sessions.values():
                while (request := session.poll(now)) is not None:
                    self._outbox.append((session.requests.request_subject, request))
            self._outbox += self._hub.notices(now) if self._away else []
        except FlowStateError as error:
            log.warning("sync with peers failed: %s", error)
        outbox, self._outbox = self._outbox, []
        return outbox

    def _watch_aggregator(self, now: float) -> None:
        requests, election = self._cloud.requests, self._election
        failing = isinstance(requests.error, NetworkError) and (
            self._away or requests.failures or requests.unanswered > 1
        )
        away = bool(self.allowed and self._cloud.state.live and failing)
        if away != self._away:
            self._away = election.stale = away
            election.announced, election.hello_at, election.hello_gap_s = False, inf, _HELLO_EVERY_S
            if away:
                self._hub.begin_outage(now)
            else:
                election.known.clear()
                election.other_revocations.clear()
                self._sessions.clear()
                self._hub.end_outage()

    def _drop_lost_hubs(self, now: float) -> None:
        election = self._election
        for hub, session in list(self._sessions.items()):
            requests = session.requests
            refused = requests.error is not None and not is_transient(requests.error)
            failing = requests.failures + requests.unanswered >= _MAX_FAILURES
            if refused or failing or self._port.is_revoked(hub.certificate.key):
                del self._sessions[hub]
                election.other_revocations.discard(hub)
                election.known[hub], election.stale = inf if requests.unanswered else now + _SHUNNED_S, True
            elif hub in election.other_revocations and session.state.compared_round:
                election.other_revocations.remove(hub)
                election.stale = True

    def _candidates(self, now: float) -> list[Peer]:
        known = self._election.known.items()
        heard = [peer for peer, since in known if since <= now and not self._port.is_revoked(peer.certificate.key)]
        return [*heard, self._own] if self._election.announced else heard

    def _choose(self, now: float) -> None:
        election = self._election
        election.stale = False
        if not self._away:
            return
        candidates = self._candidates(now)
        chosen = [best(pattern, candidates) for pattern in self._own.certificate.read]
        hubs = [*chosen, *(peer for peer in candidates if peer in election.other_revocations)]
        self._sessions = {
            hub: self._sessions.get(hub) or self._join(hub, now) for hub in hubs if hub and hub != self._own
        }
        if None in chosen:
            chance = max(int.from_bytes(self._environment.random(4)), 1) / 2**32
            delay_s = self._environment.tuning.hello_delay_s * max(1 + math.log(chance) / _SPREAD, 0)
            election.hello_at = min(election.hello_at, now + delay_s)
        elif self._own not in chosen:
            election.hello_at = inf
        elif election.hello_at == inf:
            election.hello_at = now  # it is the best again, and must say so

    def _join(self, hub: Peer, now: float) -> Session:
        pace = Pace(self._environment.tuning.min_timeout_s)
        session = Session(self._port.for_peer(), self._own, self._environment, pace, self._on_nodes, hub=hub, now=now)
        session.state.live = True
        return session

    def _say_hello(self, now: float) -> None:
        election, requests = self._election, self._cloud.requests
        election.hello_gap_s = _HELLO_EVERY_S if self._hub.guests else min(2 * election.hello_gap_s, _LONELY_HELLO_S)
        election.hello_at, election.said_at = now + election.hello_gap_s * (1 - requests.jitter() / 4), now
        election.announced = True
        hello = self._hub.responder.seal(
            MessageKind.HELLO, self._port.fleet, self._own.link, Hello(requests.failures > 0)
        )
        self._outbox.append((requests.broadcast_subject, hello))
        self._choose(now)

    def _on_hello(self, message: Message, now: float) -> None:
        election, peer = self._election, Peer(read_certificate(self._port.fleet, message.certificate), message.link)
        if peer.certificate.key != message.sender:
            raise ForgedMessage("the certificate belongs to another key")
        if peer == self._own or self._port.is_revoked(message.sender):
            return
        if election.known.get(peer, inf) == inf:
            election.known.pop(peer, None)
            election.known[peer], election.stale = now, True
            if len(election.known) > _MAX_KNOWN:
                election.other_revocations.discard(oldest := next(iter(election.known)))
                del election.known[oldest]
        elif election.known[peer] <= now and peer not in self._sessions:
            election.stale = True
        if message.trust != self._port.revocations and self._away:
            election.other_revocations.add(peer)
            election.stale = True
        if Hello.read(message.body()).certain and not self._away and now > election.probed_at + _PROBE_EVERY_S:
            election.probed_at = self._cloud.state.next_round_at = now  # or an idle device waits for its heartbeat
        candidates = self._candidates(now)
        if election.announced and any(best(pattern, candidates) == self._own for pattern in peer.certificate.read):
            election.hello_at = min(election.hello_at, max(now, election.said_at + _ANSWER_GAP_S))

    def _serve(self, request: Message, now: float) -> None:
        self._hub.seen.refuse_replay(request)
        self._outbox += self._hub.notices(now) if self._away else []
        served, outgoing = self._hub.serve(request, now)
        self._outbox += outgoing
        if self._away and not self._election.announced and (request.sender, request.link) in self._hub.guests:
            self._election.announced = self._election.stale = True  # or two former hubs could each count on the other
        if isinstance(served.reply, PeerError) and not isinstance(served.reply, Busy | OtherRevocations):
            self._cloud.requests.reject(served.reply)
        self._port.finish_erasure()
        if served.moved:
            self._on_nodes()
