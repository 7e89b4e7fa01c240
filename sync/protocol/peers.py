"""A link that goes on among the devices of one broker while the aggregator is away. No I/O but the store.

One of them stands in as a hub, with the aggregator's own code and rules, for the flows that `relay` lets it take. It
gives no receipts, so everything stays unacknowledged, and whichever device reaches the aggregator first carries up all
that it holds.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from math import inf
from math import log as logarithm
from typing import Any

from ...proto import messages
from ...proto.errors import FlowStateError, ForgedMessage, NetworkError, PeerError
from ...proto.identity import Certificate, read_certificate
from ...proto.limits import MAX_GUESTS
from ...proto.messages import Busy, Message, MessageKind
from ...proto.packing import fields
from ..history.host import Host
from .election import Peer, best
from .followers import LEASE_S, Followers
from .guest import GuestLink
from .relay import Relay
from .requests import is_passing
from .responder import Outgoing, Responder
from .session import Link

log = logging.getLogger("flowstate.sync")

_PATIENCE_S = 1.5
"""Before a device offers itself. The aggregator may only be restarting."""
_SPREAD = 12
"""The delays thin out exponentially, so among up to e**12 devices a few speak first and silence the rest."""
_HELLO_EVERY_S, _LONELY_HELLO_S = 20.0, 600.0
_ANSWER_GAP_S = 1.0
_PROBE_EVERY_S = 10.0
_MAX_FAILURES = 3
_SHUNNED_S = 30.0
_MAX_KNOWN = 1024


class SiteLink(Link):
    def __init__(self, host: Host, fleet: bytes, certificate: Certificate, random: Callable[[int], bytes]) -> None:
        super().__init__(host, fleet, certificate, random)
        self.with_peers = False
        self.on_peers: Callable[[tuple[str, ...]], None] = lambda names: None
        """Told after every turn."""
        self._self = Peer(certificate, self.link)
        self._now = 0.0
        self._responder = Responder(host, fleet, certificate, lambda: self._now)
        self._relay = self._responder.relay = Relay(host, self._responder.followers)
        self._last_follow = 0
        self._outbox: list[Outgoing] = []
        self._known: dict[Peer, float] = {}  # those who said HELLO, each with when it may be chosen
        self._hubs: dict[Peer, Link] = {}
        self._briefing: set[Peer] = set()  # those who know other revocations, perhaps of this device's hub
        self._guests: dict[tuple[bytes, bytes], tuple[str, float]] = {}
        self._told: set[tuple[str, int]] = set()
        self._news = False
        self._seen_version: object = None
        self._away = self._announced = self._choice_stale = False
        self._hello_at = inf
        self._hello_gap_s = _HELLO_EVERY_S
        self._said_at = self._probed_at = -inf

    @property
    def peers(self) -> tuple[str, ...]:
        """The names of the devices that it syncs with just now."""
        hubs = (peer.certificate.name for peer, link in list(self._hubs.items()) if link.bytes_received)
        guests = (name for name, _ in list(self._guests.values())) if self._away else ()
        return tuple(sorted({*hubs, *guests}))

    @property
    def site_idle(self) -> bool:
        """Whether nothing is left to do among the peers, but for heartbeats."""
        choosing = self._away and (self._choice_stale or (self._hello_at < inf and not self._announced))
        return not (choosing or self._outbox or (self._news and self._guests and self._away)) and all(
            link.idle for link in self._hubs.values()
        )

    def wrote(self) -> None:
        super().wrote()
        self._news = True
        for link in list(self._hubs.values()):
            link.wrote()

    def connected(self, now: float) -> None:
        super().connected(now)
        for link in self._hubs.values():
            link.connected(now)
        if self._away and self.failures:  # it may be another broker, where nobody knows this device
            self._announced, self._choice_stale, self._hello_at = False, True, inf

    def deadline(self) -> float:
        return min(super().deadline(), self._hello_at, *(link.deadline() for link in self._hubs.values()))

    def take(self, message: Message, size_bytes: int, now: float) -> None:
        self._now = now
        if message.sender == self.fleet:
            super().take(message, size_bytes, now)
        elif self.live and self.with_peers:
            try:
                self._take_from_peer(message, size_bytes, now)
            except FlowStateError as error:
                log.debug("ignored a peer's message: %s", error)

    def _take_from_peer(self, message: Message, size_bytes: int, now: float) -> None:
        if message.kind in messages.REQUESTS:
            self._serve(message, now)
        elif message.kind == MessageKind.HELLO:
            self._heard(message, now)
        else:
            for peer, link in self._hubs.items():
                # A clone shares its key, and only the request's id tells whose answer it is.
                if peer.certificate.key == message.sender and message.kind != MessageKind.ANNOUNCE:
                    link.take(message, size_bytes, now)

    def poll_peers(self, now: float) -> list[Outgoing]:
        self._now = now
        try:
            self._follow_the_aggregator(now)
            self._drop_lost_hubs(now)
            self._guests = {guest: heard for guest, heard in self._guests.items() if now - heard[1] <= LEASE_S}
            if self._choice_stale:
                self._choose(now)
            if now >= self._hello_at:
                self._say_hello(now)
            for link in self._hubs.values():
                if (request := link.poll(now)) is not None:
                    self._outbox.append((link.request_subject, request))
            self._tell_guests(now)
        except FlowStateError as error:
            log.warning("sync with peers failed: %s", error)
        self.on_peers(self.peers)
        outbox, self._outbox = self._outbox, []
        return outbox

    def _follow_the_aggregator(self, now: float) -> None:
        away = (
            self.live
            and self.with_peers
            and isinstance(self.error, NetworkError)
            and (self._away or self.failures > 0 or self.unanswered > 1)
        )
        if away != self._away:
            self._away, self._choice_stale, self._announced, self._hello_at = away, away, False, inf
            self._hello_gap_s = _HELLO_EVERY_S
            if not away:
                self._known.clear()
                self._hubs.clear()
                self._briefing.clear()
                self._guests.clear()
                self._responder.followers = Followers(self._host.database)
            ended = self._relay
            self._relay = self._responder.relay = Relay(self._host, self._responder.followers, now if away else inf)
            if not away:
                ended.end()

    def _drop_lost_hubs(self, now: float) -> None:
        for peer, link in list(self._hubs.items()):
            refused = link.error is not None and not is_passing(link.error)
            if (
                peer.certificate.key in self._host.trust.revoked
                or refused
                or link.failures + link.unanswered >= _MAX_FAILURES
            ):
                del self._hubs[peer]
                self._briefing.discard(peer)
                self._known[peer], self._choice_stale = inf if link.unanswered else now + _SHUNNED_S, True
            elif peer in self._briefing and link.is_level(1, but_for_bulk=True):
                self._briefing.remove(peer)
                self._choice_stale = True

    def _candidates(self, now: float) -> list[Peer]:
        revoked = self._host.trust.revoked
        heard = [peer for peer, since in self._known.items() if since <= now and peer.certificate.key not in revoked]
        return [*heard, self._self] if self._announced else heard

    def _choose(self, now: float) -> None:
        self._choice_stale = False
        if not self._away:
            return
        candidates = self._candidates(now)
        chosen = [best(pattern, candidates) for pattern in self._rights.read]
        partners = [*chosen, *(peer for peer in candidates if peer in self._briefing)]
        self._hubs = {
            peer: self._hubs.get(peer) or self._link_to(peer) for peer in partners if peer and peer != self._self
        }
        if None in chosen:
            chance = max(int.from_bytes(self._random(4)), 1) / 2**32
            self._hello_at = min(self._hello_at, now + _PATIENCE_S * max(1 + logarithm(chance) / _SPREAD, 0))
        elif self._self not in chosen:
            self._hello_at = inf
        elif self._hello_at == inf:
            self._hello_at = now  # it is the best again, and must say so

    def _link_to(self, peer: Peer) -> Link:
        link = GuestLink(self._host, self.fleet, self._rights, self._random, peer, self.link, self._now)
        link.live, link.on_nodes = True, self._arrived
        return link

    def _arrived(self, flows: list[str]) -> None:
        self.wrote()
        self.on_nodes(flows)

    def _say_hello(self, now: float) -> None:
        self._hello_gap_s = _HELLO_EVERY_S if self._guests else min(2 * self._hello_gap_s, _LONELY_HELLO_S)
        self._hello_at, self._said_at = now + self._hello_gap_s * (1 - self._jitter() / 4), now
        self._announced = self._choice_stale = True
        hello = self._responder.seal(MessageKind.HELLO, self.fleet, self.link, [self.failures > 0])
        self._outbox.append((self.broadcast_subject, hello))
        self._choose(now)

    def _heard(self, message: Message, now: float) -> None:
        peer = Peer(read_certificate(self.fleet, message.certificate), message.link)
        if peer.certificate.key != message.sender:
            raise ForgedMessage("the certificate belongs to another key")
        if peer == self._self or message.sender in self._host.trust.revoked:
            return
        if self._known.get(peer, inf) == inf:
            self._known.pop(peer, None)
            self._known[peer], self._choice_stale = now, True
            if len(self._known) > _MAX_KNOWN:
                self._briefing.discard(oldest := next(iter(self._known)))
                del self._known[oldest]
        elif self._known[peer] <= now and peer not in self._hubs:
            self._choice_stale = True
        if message.trust != self._host.trust.digest and self._away:
            self._briefing.add(peer)
            self._choice_stale = True
        (certain,) = fields(message.body(), "a greeting", bool)
        if certain and not self._away and now > self._probed_at + _PROBE_EVERY_S:
            self._probed_at = self._compare_at = now  # an idle device would not notice until its next heartbeat
        candidates = self._candidates(now)
        if self._announced and any(best(pattern, candidates) == self._self for pattern in peer.certificate.read):
            self._hello_at = min(self._hello_at, max(now, self._said_at + _ANSWER_GAP_S))

    def _serve(self, request: Message, now: float) -> None:
        responder, moved = self._responder, list[str]()
        outcome: list[Any] | FlowStateError
        with self._host.database.lock:
            responder.refuse_replay(request)
            self._tell_guests(now)
            try:
                device, guest = responder.member(request), (request.sender, request.link)
                if guest not in self._guests and len(self._guests) >= MAX_GUESTS:
                    raise Busy(f"it serves {MAX_GUESTS} devices already", 0)
                self._guests[guest] = device.name, now
                if self._away and not self._announced:  # or two former hubs could each count on the other
                    self._announced = self._choice_stale = True
                outcome, moved = responder.serve(request, device)
            except FlowStateError as error:
                if isinstance(error, PeerError) and not isinstance(error, Busy | messages.OtherRevocations):
                    self.reject(error)
                outcome = error
            self._outbox += [*responder.notices(moved, request), responder.answer(request, outcome)]
            if moved:
                self._told.update(tip for tip in self._host.store.unsent_tips() if tip[0] in moved)
        self._host.cleanup.finish()
        if moved:
            self._arrived(moved)

    def _tell_guests(self, now: float) -> None:
        """Of what this device wrote, or got from another hub."""
        if not self._guests or not self._away:
            return
        version = self._host.database.foreign_commits()
        if self._news or version != self._seen_version:
            self._news, self._seen_version = False, version
            tips = set(self._host.store.unsent_tips())
            self._outbox += self._responder.notices(sorted({name for name, _ in tips - self._told}))
            self._told = tips
            last_follow = self._host.database.value("SELECT max(number) FROM follows")
            if last_follow != self._last_follow:
                self._last_follow = last_follow
                self._outbox += self._responder.notices(self._relay.newly_needed(now))
