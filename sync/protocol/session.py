"""A device's reconciliation with the aggregator, or with a peer that stands in for it. No I/O but the store.

FOLLOW says which flows the device wants. COMPARE finds those that differ, from the digests of their tips. EXCHANGE
moves nodes both ways, and CHUNKS their bulk values. A round starts with a comparison and ends when every errand that
was known by then is done; only that shows the two sides to be level. Notices and local writes add errands in between.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

from ...proto import messages
from ...proto.errors import Corrupted, DiskFull, FlowStateError, MalformedMessage, NotAllowed, PeerError, UsageError
from ...proto.identity import Certificate
from ...proto.limits import MAX_FLOWS_PER_MESSAGE
from ...proto.messages import Message, MessageKind, OtherRevocations, Withheld
from ...proto.names import FLEET_FLOW, is_name
from ...proto.packing import array_of, fields
from ...proto.parcels import Parcel, check_one_packed
from ..history.admission import Arrival, accept
from ..history.eviction import drop_relayed
from ..history.host import Host
from ..storage.chunks import Held
from ..storage.relayed import held_for_others, is_relayed
from .chunk_exchange import BulkErrand
from .compare import ScopeLost, Survey
from ..history.device_report import make_report, report_seen
from .exchange import Errand, Exchange
from ..storage.sync_state import AggregatorBook, Book, PeerBook
from .range_digests import Inventory
from ..history.read_ahead import ReadAhead
from .requests import Request, Requester, is_passing

log = logging.getLogger("flowstate.sync")

FIRST_HEARTBEAT_S = 2.0
MAX_HEARTBEAT_S = 60.0
_QUIET_S_PER_TIP, _MAX_QUIET_S = 0.01, 2.0
"""An exchange names every tip. When a whole fleet reconnects, answering each notice at once would swamp the link."""
_WRITER_ROOM_BYTES = 128 << 10
"""A program that is writing waits for each commit of what arrives, so it is sent less at a time."""
_CONFIRM_S = 0.05
"""Nodes that came with a notice still need an exchange, for the receipt. One serves for all that come meanwhile."""
_AUDIT_EVERY_S = 60.0
"""While somebody else uploads, reading through what the aggregator lacks finds nothing to do."""


def _quiet_s(tips: int) -> float:
    return min(_QUIET_S_PER_TIP * (tips - 4), _MAX_QUIET_S)


class Link(Requester):
    """`peer` is the certificate and the link id of a device to talk to; `link` is then this side's own."""

    def __init__(
        self,
        host: Host,
        fleet: bytes,
        certificate: Certificate,
        random: Callable[[int], bytes],
        peer: tuple[Certificate, bytes] | None = None,
        link: bytes = b"",
    ) -> None:
        super().__init__(host.signer, fleet, certificate.sealed, random, link)
        self._host, self._rights = host, certificate
        self._peer = peer[0] if peer else None
        if peer:
            self._partner, self._partner_name = peer[0].key, f"the peer {peer[0].name!r}"
            self.request_subject = messages.inbox_subject(fleet, peer[0].key, peer[1])
        self._book: Book = PeerBook(host) if peer else AggregatorBook(host)
        self._survey = Survey(host, self._book, self._may_use)
        self._read_ahead = ReadAhead(host, fleet)
        self.live = False
        self.nodes_sent = self.nodes_received = 0
        self.blocked: dict[str, FlowStateError] = {}
        """The flows that cannot be synced. Each round tries them again."""
        self.on_nodes: Callable[[list[str]], None] = lambda flows: None
        self.on_outcome: Callable[[FlowStateError | None, bool], None] = lambda error, final: None
        """Told of each failure and of each round's end, and whether there is any point in waiting longer."""
        # Other threads touch only these five.
        self._demanded = 1
        self._written, self._program_writes = True, False
        self.fetches: deque[BulkErrand] = deque()
        self.restoring: deque[str] = deque()

        self._round = self._compared_round = self._level_round = self._hurried = 0
        self._errands: dict[str, Errand] = {}
        self._bulk: dict[str, BulkErrand] = {}
        self._audit_at: dict[str, float] = {}
        self._no_room: dict[str, DiskFull] = {}  # the flows that only send, for the rest of the round
        self._carried_up: set[str] = set()  # relayed flows whose nodes the aggregator has acknowledged
        self._noticed: set[str] = set()
        self._pushed: set[str] = set()
        self._revocations: Errand | None = None
        self._mismatches = 0
        self._unfollowed = True  # there may be follows that the other side has not heard of
        self._followed_last = self._bulk_last = self._cloned = False
        self._reported_sent = 0
        self._restore = self._report_due = self._reported = (
            b""  # ids of restores: as the latest reply has it, and so on
        )
        self._quiet_until, self._confirm_at = -inf, inf
        self._data_version: object = None
        self._heartbeat_s, self._compare_at = FIRST_HEARTBEAT_S, inf

    def wrote(self) -> None:
        self._written = self._program_writes = True

    def demand_round(self) -> int:
        """Ask for a round that starts after this call. Returns its number, for `is_level`."""
        self._demanded = number = self._round + 1
        return number

    def is_level(self, number: int, but_for_bulk: bool = False) -> bool:
        return (self._compared_round if but_for_bulk else self._level_round) >= number

    @property
    def idle(self) -> bool:
        """Whether there is nothing to do but the heartbeat."""
        errands = self._errands or self._bulk or self._revocations or self.fetches or self._noticed or self._pushed
        busy = errands or self._written or self._unfollowed or self._expires_at or self.error
        return not busy and self.is_level(max(self._round, self._demanded))

    def poll(self, now: float) -> bytes | None:
        if self._hurried < self._demanded:
            self._hurried = self._demanded
            self._audit_at.clear()
            self._hurry(now)
        if self.in_flight and self._read_ahead.due:
            with self._host.database.lock:
                self._read_ahead.work()
        return super().poll(now)

    def take(self, message: Message, size_bytes: int, now: float) -> None:
        if message.kind == MessageKind.REPLY and message.sender == self.fleet and message.request in self._asked:
            self._restore = message.trust
        super().take(message, size_bytes, now)

    def connected(self, now: float) -> None:
        super().connected(now)
        if not self._survey.at_start:
            self._compare_at = now  # notices may have been missed

    def _may_use(self, name: str) -> bool:
        return self._rights.may_read(name) and (self._peer is None or self._peer.may_read(name))

    def _idle_until(self) -> float:
        return min(
            self._compare_at if self.live else inf, self._quiet_until if self._noticed else inf, self._confirm_at
        )

    def _trust(self) -> bytes:
        return self._host.trust.digest

    def _refused(self, error: FlowStateError) -> None:
        if not isinstance(error, OtherRevocations):
            raise error
        self._revocations = self._revocations or Errand(FLEET_FLOW, 0)
        self._mismatches += 1
        if self._mismatches > 3:
            raise messages.Unavailable(str(error))

    def _failed(self, error: FlowStateError) -> None:
        super()._failed(error)
        self._written = True
        self.on_outcome(error, not is_passing(error))

    def _notice(self, message: Message, now: float) -> None:
        if message.kind == MessageKind.ANNOUNCE:
            self._compare_at = min(self._compare_at, now + self._jitter())
            self._audit_at.clear()
            self._hurry(now)
            return
        listed, parcel = fields(message.body(), "a notice", list, (list, type(None)))
        names = list(filter(is_name, array_of(listed, "a notice's flows", str, MAX_FLOWS_PER_MESSAGE)))
        if parcel is not None and len(names) == 1 and self._take_pushed(names[0], parcel, message.trust, now):
            self._pushed.add(names[0])
            self._quicken(now)
        else:
            self._note_moved(names)

    def _note_moved(self, names: list[str]) -> None:
        self._noticed.update(names)

    def _take_pushed(self, name: str, item: Any, trust: bytes, now: float) -> bool:
        """False unless it was all new, and is stored. Whatever is wrong shows again in the exchange that follows."""
        host, arrival = self._host, Arrival(name, parcel := Parcel.read(item))
        with suppress(FlowStateError):
            with host.database.lock:
                host.refresh()
                flow = host.find(name)
                if (
                    flow is None
                    or flow.evicted
                    or name in self.blocked
                    or not self._may_use(name)
                    or trust != host.trust.digest
                ):
                    return False
            accept(host, self.fleet, self._partner, [arrival])
            if not arrival.new_nodes:
                return False
            self.nodes_received += arrival.new_nodes
            self.on_nodes([name])
            with host.database.write(durable=False):
                if not flow.evicted:
                    self._book.note(
                        flow, flow.graph.reduce([*self._book.shared(flow), *arrival.ends], flow.tips()), b""
                    )
                self._confirm_at = min(self._confirm_at, now + max(_CONFIRM_S, _quiet_s(len(flow.tips()))))
            host.cleanup.finish()
            return len(arrival.ends) == len(parcel.runs)
        return False

    def _next_request(self, now: float) -> Request | None:
        with self._host.database.lock:
            self._host.refresh()
        due = self.live and now >= self._compare_at and self._compared_round >= self._round
        if self._demanded > self._round or due:
            self._start_round(now)
        self._retry_withheld()
        self._gather_errands(now)
        self._drop_carried()
        if self._revocations:
            return self._exchange_request([self._revocations])
        while self.fetches and self.fetches[0].done:
            self.fetches.popleft()
        if self.fetches:
            return self._bulk_request(self.fetches[0])
        if self._report_due and self._is_compared():
            if all(isinstance(error, Withheld | NotAllowed) for error in self.blocked.values()):
                return Request(MessageKind.REPORT, [self._report_due], self._on_report)
            self._report_due = b""  # something could not be sent
        # Follows and bulk take turns with the rest, or a device that keeps busy would never get to one of them.
        request = None if self._followed_last else self._follow_request()
        request = request or (self._compare_request() if self._survey.ranges else None)
        if not request and (self._bulk_last or not self._bulk):
            request = self._exchange_request(list(self._errands.values()))
        self._bulk_last = not request and bool(self._bulk)
        request = request or (self._bulk_request(next(iter(self._bulk.values()))) if self._bulk else None)
        request = request or self._follow_request()
        self._followed_last = False
        self._check_level(now)
        return request

    def _on_report(self, body: Any, now: float) -> None:
        """A restored aggregator has been told that it now has all that this device holds."""
        self._reported, self._report_due = self._report_due, b""

    def _retry_withheld(self) -> None:
        for name, error in [] if self._restore else list(self.blocked.items()):
            if isinstance(error, Withheld):
                del self.blocked[name]
                self._add_errand(name, self._round)

    def _is_blocked(self, name: str) -> bool:
        """A flow that is only withheld can still be sent."""
        return name in self.blocked and not isinstance(self.blocked[name], Withheld)

    def _drop_carried(self) -> None:
        for name in sorted(self._carried_up.difference(self._errands, self._bulk)):
            self._carried_up.remove(name)
            if name not in self.blocked:
                drop_relayed(self._host, name)

    def _start_round(self, now: float) -> None:
        self._round += 1
        self._survey.ranges, self._compare_at, self._written, self.blocked = [b""], inf, True, {}
        self._followed_last, self._no_room, self._report_due = False, {}, b""
        self._asked.clear()  # an answer from before a round proves nothing about it
        while self.restoring:
            name = self.restoring.popleft()
            self._errands.setdefault(name, Errand(name, self._round))
        for name in held_for_others(self._host.database) if self._book.confirms else ():
            self._add_errand(name, self._round)
        self._add_unfinished_bulk(now)

    def _add_unfinished_bulk(self, now: float) -> None:
        sql = "SELECT name FROM flows WHERE id IN (SELECT DISTINCT flow FROM chunks WHERE state IN (?, ?)) ORDER BY id"
        for (name,) in self._host.database.rows(sql, int(Held.UNSENT), int(Held.WANTED)):
            self._add_bulk(name, self._round, None, now)

    def _gather_errands(self, now: float) -> None:
        names: set[str] = set()
        data_version = self._host.database.foreign_commits()
        if self._written or data_version != self._data_version:
            self._written, self._unfollowed, self._data_version = False, True, data_version
            names.update(self._book.unsent())
        if now >= self._confirm_at:
            self._noticed, self._pushed, self._confirm_at = self._noticed | self._pushed, set(), inf
        if now >= self._quiet_until:
            names, self._noticed = names | self._noticed, set()
        for name in sorted(names):
            self._add_errand(name, self._round if self._survey.at_start else self._round + 1)

    def _add_errand(self, name: str, round_number: int) -> None:
        if name == FLEET_FLOW:
            self._revocations = self._revocations or Errand(name, 0)
            return
        flow = self._host.find(name)
        if not self._may_use(name):
            if flow is not None and flow.tips() and self._peer is None:
                self.blocked[name] = NotAllowed(
                    f"the flow {name!r} stays on this device: its invitation allows only {list(self._rights.write)}"
                )
        elif not self._is_blocked(name) and not (flow and flow.evicted and not flow.tips()):
            if name not in self._errands:
                self._errands[name] = Errand(
                    name, round_number, self._asks_first(name), no_room=self._no_room.get(name)
                )
            errand = self._errands[name]
            errand.round = min(errand.round, round_number)
            if errand.sweep:
                errand.again = round_number if errand.again is None else min(errand.again, round_number)

    def _asks_first(self, name: str) -> bool:
        """Whether to find out what the other side has before sending. Of a relayed flow it has nearly all."""
        return is_relayed(self._host.database, name)

    def _add_bulk(self, name: str, round_number: int, theirs: int | None, now: float) -> None:
        """`theirs` is the fingerprint of what the other side lacks, if it has just said."""
        flow = self._host.find(name)
        if flow is None or self._is_blocked(name) or not self._may_use(name):
            return
        audited = self._book.audited(name)
        if theirs == 0 and audited:
            self._book.note_audited(flow, 0)
        audit = theirs not in (None, 0, audited) and (self._peer is not None or now >= self._audit_at.get(name, -inf))
        wanted = flow.chunks.lacking() not in (0, audited if theirs is None else theirs)
        if audit or wanted or (self._book.confirms and flow.chunks.listed(Held.UNSENT, 0, 1)):
            errand = self._bulk.setdefault(name, BulkErrand(name, round_number))
            errand.renew(round_number, audit)
            if audit:
                self._audit_at[name] = now + _AUDIT_EVERY_S

    def _is_compared(self) -> bool:
        return not self._survey.ranges and all(errand.round > self._round for errand in self._errands.values())

    def _check_level(self, now: float) -> None:
        if self._is_compared() and self._compared_round < self._round:
            self._compared_round = self._round
            self._compare_at = min(self._compare_at, now + self._heartbeat_s * (1 - self._jitter() / 8))
            self._heartbeat_s = min(MAX_HEARTBEAT_S, 2 * self._heartbeat_s)
        level = min([self._compared_round, *(errand.round - 1 for errand in self._bulk.values())])
        if level > self._level_round:
            self.on_outcome(next(iter([*self.blocked.values(), *self._no_room.values()]), None), True)
            self._level_round = level

    def _follow_request(self) -> Request | None:
        most = self.pace.send_bytes // 320
        rows = self._survey.unheard(most) if self._unfollowed else []
        self._unfollowed = bool(rows)
        if not rows:
            return None
        scope, added = self._book.scope[0], [[bool(is_pattern), text] for _, is_pattern, text in rows]
        on_reply = partial(self._on_follow, scope, added, rows[-1][0], len(rows) == most)
        return Request(MessageKind.FOLLOW, [scope, self.live, added], on_reply)

    def _on_follow(self, scope: bytes, added: list[list[Any]], last: int, full: bool, body: Any, now: float) -> bool:
        try:
            self._survey.followed(scope, added, last, body)
        except ScopeLost:
            return self._start_again()
        self._followed_last, self._mismatches = not full, 0
        if not self._survey.at_start:  # otherwise the comparison that comes next covers them
            self._noticed.update(text for is_pattern, text in added if not is_pattern)
            if any(is_pattern for is_pattern, _ in added):
                self.demand_round()
        return full

    def _start_again(self) -> bool:
        self._written = True
        if self._compared_round >= self._round:
            self.demand_round()
        return False

    def _compare_request(self) -> Request:
        inventory, report = self._survey.inventory(), None
        if self._survey.at_start and self._peer is None:
            report = make_report(self._host, self.nodes_sent > self._reported_sent, self._random)
        body = [self._book.scope[0], self.live, self.pace.room_bytes, self._survey.questions(inventory), report]
        return Request(MessageKind.COMPARE, body, partial(self._on_compare, inventory, self._round, report))

    def _on_compare(self, inventory: Inventory, round_number: int, report: Any, body: Any, now: float) -> bool:
        known, answers, cloned = fields(body, "a reply", bool, list, bool)
        try:
            differing = self._survey.compared(inventory, known, answers)
        except ScopeLost:
            return self._start_again()
        for name in differing:
            self._add_errand(name, round_number)
        self._mismatches = 0
        if report is not None:
            self._report_due = b"" if self._restore == self._reported else self._restore
            report_seen(self._host, report, cloned)
            if cloned and not self._cloned:
                log.warning("this device's key is in use in two places: give each its own with `flowstate rekey`")
            self._reported_sent, self._cloned = self.nodes_sent, cloned
        return False

    def _exchange_request(self, errands: list[Errand]) -> Request | None:
        exchanges: list[Exchange] = []
        room_bytes = self.pace.send_bytes
        for errand in errands:
            if room_bytes <= 0 or len(exchanges) == MAX_FLOWS_PER_MESSAGE:
                break
            try:
                exchange = Exchange(self._host, self._book, self._read_ahead, errand, room_bytes)
            except FlowStateError as error:
                self._block(errand.name, error)
                continue
            if exchanges and exchange.size_bytes > room_bytes:
                break
            exchanges.append(exchange)
            room_bytes -= exchange.size_bytes
        if not exchanges:
            return None
        asked_bytes = min(self.pace.room_bytes, _WRITER_ROOM_BYTES) if self._program_writes else self.pace.room_bytes
        body, self._program_writes = [asked_bytes, [exchange.request for exchange in exchanges]], False
        return Request(MessageKind.EXCHANGE, body, partial(self._on_exchange, exchanges))

    def _on_exchange(self, exchanges: list[Exchange], body: Any, now: float) -> bool:
        if len(array_of(body, "a reply", list, len(exchanges))) != len(exchanges):
            raise MalformedMessage("a reply does not fit its request")
        check_one_packed(body, 3)
        arrivals = [one.read_reply(item, self._partner_name) for one, item in zip(exchanges, body, strict=True)]
        try:
            accept(self._host, self.fleet, self._partner, arrivals)
        except DiskFull as error:
            if exchanges[0].errand is self._revocations:
                raise
            for exchange in exchanges:
                exchange.discard_arrival(error)
                if exchange.errand.no_room:
                    self._no_room[exchange.errand.name] = error
            arrivals = []
        self._host.cleanup.finish()
        own = [exchange for exchange in exchanges if exchange.errand.name != FLEET_FLOW]
        received, sent = sum(one.arrival.new_nodes for one in own), sum(one.sent_nodes for one in own)
        self.nodes_received += received
        self.nodes_sent += sent
        if received or sent:
            self._quicken(now)
        if moved := [arrival.flow for arrival in arrivals if arrival.new_nodes]:
            tips = max(exchange.tips for exchange in exchanges)
            self._quiet_until = now + _quiet_s(tips)
            self.on_nodes(moved)
        with self._host.database.write(durable=False):
            outcomes = [self._conclude(exchange, now) for exchange in exchanges]
        for exchange, outcome in zip(exchanges, outcomes, strict=True):
            errand = exchange.errand
            if isinstance(outcome, FlowStateError):
                self._refused_flow(errand.name, outcome, now)
            elif outcome and errand is self._revocations:
                self._revocations = None
                self._add_unfinished_bulk(now)  # what a revoked key erased here is wanted now
            elif outcome and not self._late:  # a late answer may predate a write or a notice
                self._errands.pop(errand.name, None)
                self._mismatches = 0
                if self._book.confirms and is_relayed(self._host.database, errand.name):
                    self._carried_up.add(errand.name)
                if errand.again is not None:
                    self._add_errand(errand.name, errand.again)
            elif exchange.carried and errand.name in self._errands and not errand.mid_chunk:
                self._errands[errand.name] = self._errands.pop(errand.name)  # it was served, so others go first
        return bool(self._errands) and any(exchange.carried for exchange in exchanges)

    def _refused_flow(self, name: str, error: FlowStateError, now: float) -> None:
        self._block(name, error)

    def _conclude(self, exchange: Exchange, now: float) -> bool | FlowStateError:
        try:
            level: bool | Withheld = exchange.conclude()
        except Withheld as error:
            level = error
        except (PeerError, UsageError, Corrupted) as error:
            return error
        self._add_bulk(exchange.errand.name, exchange.errand.round, exchange.lacking, now)
        return level

    def _bulk_request(self, errand: BulkErrand) -> Request:
        rooms = map(self.pace.for_bulk, (self.pace.send_bytes, self.pace.room_bytes))
        request = errand.request(self._host, self._book, self._partner, *rooms)
        return Request(MessageKind.CHUNKS, request.body, partial(self._on_bulk, errand, request))

    def _on_bulk(self, errand: BulkErrand, request: Any, body: Any, now: float) -> bool:
        carried = errand.take(self._host, self._book, self._partner, request, body)
        if isinstance(errand.error, Withheld):
            self.blocked.setdefault(errand.name, errand.error)  # its nodes may still be on their way up
        elif errand.error:
            self._block(errand.name, errand.error)
        if errand.no_room and errand.only is None:
            self._no_room[errand.name] = errand.no_room
        if carried:
            self._quicken(now)
        if self._bulk.get(errand.name) is errand and (errand.done or not errand.mid_chunk):
            del self._bulk[errand.name]
            if not errand.done:
                self._bulk[errand.name] = errand  # others go first
            elif errand.moved:
                self.on_nodes([errand.name])
        return carried

    def _quicken(self, now: float) -> None:
        self._heartbeat_s = FIRST_HEARTBEAT_S
        self._compare_at = min(self._compare_at, now + FIRST_HEARTBEAT_S)

    def _block(self, name: str, error: FlowStateError) -> None:
        if name == FLEET_FLOW:
            raise error  # nothing else may move until the revocations agree
        self._errands.pop(name, None)
        if not isinstance(error, Withheld):
            self._bulk.pop(name, None)
        self.blocked[name] = error
        self.on_outcome(error, False)
