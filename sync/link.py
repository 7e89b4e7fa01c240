"""A device's reconciliation with the aggregator. No I/O but the store.

Three requests do everything. FOLLOW says which flows the device wants. COMPARE finds those that differ, from the
digests of their tips. EXCHANGE moves nodes both ways. A round starts with a comparison and ends when every errand that
was known by then is done; only that shows the two sides to be level. Notices and local writes add errands in between.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from ..proto.errors import FlowStateError, MalformedMessage, NotAllowed, PeerError, UsageError
from ..proto.identity import Certificate, Signer
from ..proto.limits import MAX_FLOWS_PER_MESSAGE
from ..proto.messages import Message, MessageKind
from ..proto.names import is_name
from ..proto.packing import array_of, fields
from .exchange import Errand, Exchange
from .inventory import Inventory
from .requester import Request, Requester, is_passing
from .scopes import extend_scope
from .store import Store
from .transfer import accept

FIRST_HEARTBEAT_S = 2.0
MAX_HEARTBEAT_S = 60.0
_QUIET_S_PER_TIP, _MAX_QUIET_S = 0.01, 2.0
"""An exchange names every tip. When a whole fleet reconnects, answering each notice at once would swamp the link."""


class Link(Requester):
    def __init__(
        self, store: Store, signer: Signer, fleet: bytes, certificate: Certificate, random: Callable[[int], bytes]
    ) -> None:
        super().__init__(signer, fleet, certificate.sealed, random)
        self._store, self._rights = store, certificate
        self.live = False
        self.nodes_sent = self.nodes_received = 0
        self.blocked: dict[str, FlowStateError] = {}
        """The flows that cannot be synced. Each round tries them again."""
        self.on_nodes: Callable[[], None] = lambda: None
        self.on_outcome: Callable[[FlowStateError | None, bool], None] = lambda error, final: None
        """Told of each failure and of each round's end, and whether there is any point in waiting longer."""
        # Other threads touch only these two.
        self._demanded = 1
        self._written = True

        self._round = self._level_round = self._hurried = 0
        self._ranges: list[bytes] = []
        self._errands: dict[str, Errand] = {}
        self._noticed: set[str] = set()
        scope: tuple[bytes, int] = store.setting("scope") or (b"", 0)
        self._scope, self._followed = scope
        self._unfollowed = True  # there may be follows that the aggregator has not heard of
        self._followed_last = False
        self._quiet_until = -inf
        self._data_version = 0, 0
        self._heartbeat_s, self._compare_at = FIRST_HEARTBEAT_S, inf

    def wrote(self) -> None:
        self._written = True

    def demand_round(self) -> int:
        """Ask for a round that starts after this call. Returns its number, for `is_level`."""
        self._demanded = number = self._round + 1
        return number

    def is_level(self, number: int) -> bool:
        return self._level_round >= number

    @property
    def idle(self) -> bool:
        """Whether there is nothing to do but the heartbeat."""
        busy = self._errands or self._noticed or self._written or self._unfollowed or self._expires_at or self.error
        return not busy and self.is_level(max(self._round, self._demanded))

    def poll(self, now: float) -> bytes | None:
        if self._hurried < self._demanded:
            self._hurried = self._demanded
            self._hurry(now)
        return super().poll(now)

    def connected(self, now: float) -> None:
        super().connected(now)
        if self._ranges != [b""]:
            self._compare_at = now  # notices may have been missed

    def _idle_until(self) -> float:
        return min(self._compare_at if self.live else inf, self._quiet_until if self._noticed else inf)

    def _failed(self, error: FlowStateError) -> None:
        super()._failed(error)
        self._written = True
        self.on_outcome(error, not is_passing(error))

    def _notice(self, message: Message, now: float) -> None:
        if message.kind == MessageKind.ANNOUNCE:
            self._compare_at = min(self._compare_at, now + self._jitter())
            self._hurry(now)
        else:
            self._noticed.update(filter(is_name, array_of(message.body(), "a notice", str, MAX_FLOWS_PER_MESSAGE)))

    def _next_request(self, now: float) -> Request | None:
        if self._demanded > self._round or (self.live and now >= self._compare_at and self.is_level(self._round)):
            self._round += 1
            self._ranges, self._compare_at, self._written, self.blocked = [b""], inf, True, {}
            self._followed_last = False
            self._asked.clear()  # an answer from before a round proves nothing about it
        names: set[str] = set()
        data_version = self._store.database.foreign_commits()
        if self._written or data_version != self._data_version:
            self._written, self._unfollowed, self._data_version = False, True, data_version
            names.update(self._store.unsent())
        if now >= self._quiet_until:
            names, self._noticed = names | self._noticed, set()
        for name in sorted(names):
            self._add_errand(name, self._round if self._ranges == [b""] else self._round + 1)
        # Follows take turns with the rest, or a device that keeps opening flows would never send any.
        request = None if self._followed_last else self._follow_request()
        request = request or (self._compare_request() if self._ranges else self._exchange_request())
        request = request or self._follow_request()
        self._followed_last = False
        self._check_level(now)
        return request

    def _add_errand(self, name: str, round_number: int) -> None:
        if not (self._rights.may_read(name) or self._rights.may_write(name)):
            flow = self._store.find(name)
            if flow is not None and flow.tips():
                self.blocked[name] = NotAllowed(
                    f"the flow {name!r} stays on this device: its invitation allows only {list(self._rights.write)}"
                )
        elif name not in self.blocked:
            errand = self._errands.setdefault(name, Errand(name, round_number))
            errand.round = min(errand.round, round_number)

    def _check_level(self, now: float) -> None:
        if self.is_level(self._round) or self._ranges:
            return
        if all(errand.round > self._round for errand in self._errands.values()):
            self._compare_at = min(self._compare_at, now + self._heartbeat_s * (1 - self._jitter() / 8))
            self._heartbeat_s = min(MAX_HEARTBEAT_S, 2 * self._heartbeat_s)
            self.on_outcome(next(iter(self.blocked.values()), None), True)
            self._level_round = self._round

    def _follow_request(self) -> Request | None:
        sql = "SELECT number, is_pattern, text FROM follows WHERE number > ? ORDER BY number LIMIT ?"
        most = self.pace.room_bytes // 320
        rows = self._store.database.rows(sql, self._followed, most) if self._unfollowed else []
        self._unfollowed = bool(rows)
        if not rows:
            return None
        added = [[bool(is_pattern), text] for _, is_pattern, text in rows]
        on_reply = partial(self._on_follow, added, rows[-1][0], len(rows) == most)
        return Request(MessageKind.FOLLOW, [self._scope, self.live, added], on_reply)

    def _on_follow(self, added: list[list[Any]], followed: int, full: bool, body: Any, now: float) -> bool:
        if not fields(body, "a reply", bool)[0]:
            self._lose_scope()
            return False
        scope = extend_scope(self._scope, added)
        self._store.set_setting("scope", [scope, followed], durable=False)
        self._scope, self._followed, self._followed_last = scope, followed, not full
        if self._ranges != [b""]:  # otherwise the comparison that comes next covers them
            self._noticed.update(text for is_pattern, text in added if not is_pattern)
            if any(is_pattern for is_pattern, _ in added):
                self.demand_round()
        return full

    def _lose_scope(self) -> None:
        if not self._scope:
            raise MalformedMessage("the aggregator does not know the empty scope")
        self._scope, self._followed, self._written, self._ranges = b"", 0, True, [b""]
        if self.is_level(self._round):
            self.demand_round()

    def _compare_request(self) -> Request:
        digests = self._store.digests()
        inventory = Inventory({name: digest for name, digest in digests.items() if self._rights.may_read(name)})
        ranges = [[prefix, inventory.digest(prefix)] for prefix in self._ranges[:MAX_FLOWS_PER_MESSAGE]]
        body = [self._scope, self.live, self.pace.room_bytes, ranges]
        return Request(MessageKind.COMPARE, body, partial(self._on_compare, inventory, self._round))

    def _on_compare(self, inventory: Inventory, round_number: int, body: Any, now: float) -> None:
        known, answers = fields(body, "a reply", bool, list)
        if not known:
            return self._lose_scope()
        if not 0 < len(answers) <= len(self._ranges):
            raise MalformedMessage("a reply does not fit its request")
        ranges = self._ranges[len(answers) :]
        for prefix, answer in zip(self._ranges, answers, strict=False):
            names, parts = inventory.compare(prefix, answer)
            ranges += parts
            for name in names:
                self._add_errand(name, round_number)
        self._ranges = ranges

    def _exchange_request(self) -> Request | None:
        exchanges: list[Exchange] = []
        room_bytes = self.pace.room_bytes
        for errand in list(self._errands.values()):
            if room_bytes <= 0 or len(exchanges) == MAX_FLOWS_PER_MESSAGE:
                break
            try:
                exchange = Exchange(self._store, self._fleet, errand, room_bytes)
            except FlowStateError as error:
                self._block(errand, error)
                continue
            if exchanges and exchange.size_bytes > room_bytes:
                break
            exchanges.append(exchange)
            room_bytes -= exchange.size_bytes
        if not exchanges:
            return None
        body = [self.pace.room_bytes, [exchange.request for exchange in exchanges]]
        return Request(MessageKind.EXCHANGE, body, partial(self._on_exchange, exchanges))

    def _on_exchange(self, exchanges: list[Exchange], body: Any, now: float) -> bool:
        if len(array_of(body, "a reply", list, len(exchanges))) != len(exchanges):
            raise MalformedMessage("a reply does not fit its request")
        arrivals = [exchange.read_reply(item) for exchange, item in zip(exchanges, body, strict=True)]
        accept(self._store, self._fleet, self._fleet, arrivals)
        received, sent = sum(one.new_nodes for one in arrivals), sum(one.sent_nodes for one in exchanges)
        self.nodes_received += received
        self.nodes_sent += sent
        if received or sent:
            self._heartbeat_s = FIRST_HEARTBEAT_S
            self._compare_at = min(self._compare_at, now + FIRST_HEARTBEAT_S)
        if received:
            tips = max(exchange.tips for exchange in exchanges)
            self._quiet_until = now + min(_QUIET_S_PER_TIP * (tips - 4), _MAX_QUIET_S)
            self.on_nodes()
        with self._store.database.write(durable=False):
            outcomes = [self._conclude(exchange) for exchange in exchanges]
        for exchange, outcome in zip(exchanges, outcomes, strict=True):
            errand = exchange.errand
            if isinstance(outcome, FlowStateError):
                self._block(errand, outcome)
            elif outcome and not self._late:  # a late answer may predate a write or a notice
                del self._errands[errand.name]
            elif exchange.carried and errand.name in self._errands:
                self._errands[errand.name] = self._errands.pop(errand.name)  # it was served, so others go first
        return bool(self._errands) and any(exchange.carried for exchange in exchanges)

    def _conclude(self, exchange: Exchange) -> bool | FlowStateError:
        try:
            return exchange.conclude()
        except (PeerError, UsageError) as error:
            return error

    def _block(self, errand: Errand, error: FlowStateError) -> None:
        self._errands.pop(errand.name, None)
        self.blocked[errand.name] = error
        self.on_outcome(error, False)
