"""A device's reconciliation with the aggregator, or with a hub that stands in for it.

FOLLOW says which flows the device wants. COMPARE finds those that differ, from the digests of their tips. EXCHANGE
moves nodes both ways, and CHUNKS their bulk values. A round starts with a comparison and ends when every task that was
known by then is done; only that shows the two sides to be in sync. Notices and local writes add tasks in between.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf

from ...proto import message_bodies as bodies
from ...proto.errors import (
    Corrupted,
    DiskFull,
    FlowStateError,
    MalformedMessage,
    NotAllowed,
    PeerError,
    UnknownFlow,
    UsageError,
)
from ...proto.limits import MAX_FLOWS_PER_MESSAGE
from ...proto.messages import Busy, Message, MessageKind, OtherRevocations, Unavailable, Withheld
from ...proto.names import FLEET_FLOW
from ..environment import Environment
from ..history.port import Arrival, SyncPort
from .chunk_exchange import ChunkTask, SentRequest
from .compare import FlowComparison, ScopeLost
from .election import Peer
from .exchange import Exchange, FlowSyncTask
from .guest import GuestState
from .pace import Pace
from .range_digests import RangeDigests
from .requests import Identity, Reply, Request, Requests, is_transient
from .session_state import SessionState
from .tasks import Tasks

log = logging.getLogger("flowstate.sync")

_WRITER_ROOM_BYTES = 128 << 10
"""A program that is writing waits for each commit of what arrives, so it is sent less at a time."""
_CONFIRM_S = 0.05
"""One exchange confirms all the nodes that are pushed within this time."""
_FOLLOW_BYTES = 320
_MAX_MISMATCHES = 3


def _quiet_s(tips: int) -> float:
    """An exchange names every tip. When a fleet reconnects, answering each notice at once would swamp the link."""
    return min(0.01 * (tips - 4), 2.0)


class Session:
    """`own` is this device. With `hub`, the session is with that peer, from the time `now`.

    `on_outcome` is told of each failure and of each round's end, and whether waiting longer is pointless.
    """

    def __init__(
        self,
        port: SyncPort,
        own: Peer,
        environment: Environment,
        pace: Pace,
        on_nodes: Callable[[], None],
        on_outcome: Callable[[FlowStateError | None, bool], None] = lambda error, final: None,
        hub: Peer | None = None,
        now: float = 0.0,
    ) -> None:
        self._port, self._random, self._tuning = port, environment.random, environment.tuning
        self._on_nodes, self._on_outcome = on_nodes, on_outcome
        self._own, self._hub = own.certificate, hub.certificate if hub else None
        self._guest = GuestState(now) if hub else None
        self._comparison = FlowComparison(port, self._may_use)
        self.state = SessionState()
        self.tasks = Tasks(port, own.certificate, self._may_use, self._guest)
        self.requests = Requests(
            Identity(port.signer, port.fleet, own.certificate.sealed, own.link),
            environment.random,
            pace,
            self._next_request,
            peer=hub,
            on_notice=self._on_notice,
            on_refusal=self._on_refusal,
            on_failure=self._on_failure,
        )

    @property
    def idle(self) -> bool:
        """Whether there is nothing to do but the heartbeat."""
        state = self.state
        busy = self.tasks or state.fetches or state.noticed or state.pushed or state.written or state.unsent_follows
        return not busy and self.requests.idle and state.finished_round >= max(state.round, state.demanded_round)

    def poll(self, now: float) -> bytes | None:
        if self.state.hurried_round < self.state.demanded_round:
            self.state.hurried_round = self.state.demanded_round
            self._hurry(now)
        if self.requests.in_flight and self._port.can_read_ahead:
            self._port.read_ahead()
        return self.requests.poll(now)

    def deadline(self) -> float:
        state = self.state
        heartbeat_at, noticed_at = (
            state.next_round_at if state.live else inf,
            state.quiet_until if state.noticed else inf,
        )
        retry_at = self._guest.next_retry_at if self._guest else inf
        return self.requests.deadline(min(heartbeat_at, noticed_at, state.confirm_at, retry_at))

    def take(self, message: Message, size_bytes: int, now: float) -> None:
        if message.kind == MessageKind.REPLY and self._guest is None and self.requests.awaits(message):
            self.state.restore = message.trust
        self.requests.take(message, size_bytes, now)

    def connected(self, now: float) -> None:
        self.requests.connected(now)
        if not self._comparison.at_start:
            self.state.next_round_at = now  # notices may have been missed

    def _may_use(self, name: str) -> bool:
        return self._own.may_read(name) and (self._hub is None or self._hub.may_read(name))

    def _hurry(self, now: float) -> None:
        self.tasks.audit_at.clear()
        self.requests.hurry(now)

    def _on_refusal(self, error: FlowStateError) -> None:
        if not isinstance(error, OtherRevocations):
            raise error
        self.tasks.add_revocations()
        self.state.mismatches += 1
        if self.state.mismatches > _MAX_MISMATCHES:
            raise Unavailable(str(error))

    def _on_failure(self, error: FlowStateError) -> None:
        self.state.written = True
        self._on_outcome(error, not is_transient(error))

    def _block(self, name: str, error: FlowStateError) -> None:
        if name == FLEET_FLOW:
            raise error  # nothing else may move until the revocations agree
        if isinstance(error, UnknownFlow) and not self._port.exists(name):  # it went while a request was under way
            self.tasks.flows.pop(name, None)
            self.tasks.chunks.pop(name, None)
        elif not self.tasks.leave(name):
            self.tasks.block(name, error)
            self._on_outcome(error, False)

    # Notices.

    def _on_notice(self, message: Message, now: float) -> None:
        if message.kind == MessageKind.ANNOUNCE:
            self.state.start_round_by(now + self.requests.jitter())
            self._hurry(now)
            return
        notice = bodies.Notice.read(message.body())
        if notice.parcel is not None and self._take_pushed(Arrival(notice.flows[0], notice.parcel), message.trust, now):
            self.state.pushed.update(notice.flows)
            self.state.reset_heartbeat(now)
            return
        self.state.noticed.update(notice.flows)
        if self._guest:
            for name in notice.flows:
                self._guest.deferred.pop(name, None)

    def _take_pushed(self, arrival: Arrival, revocations: bytes, now: float) -> bool:
        """False unless it was all new, and is stored. Whatever is wrong shows again in the exchange that follows."""
        port, state, name = self._port, self.state, arrival.flow
        with suppress(FlowStateError):
            port.refresh()
            usable = self._may_use(name) and name not in self.tasks.blocked and revocations == port.revocations
            if usable and port.exists(name) and not port.is_evicted(name):
                port.admit(self.requests.partner, [arrival])
            if arrival.new_nodes:
                state.nodes_received += arrival.new_nodes
                self._on_nodes()
                tips = port.set_shared(name, arrival.ends, add=True)
                state.confirm_at = min(state.confirm_at, now + max(_CONFIRM_S, _quiet_s(tips)))
                port.finish_erasure()
                return len(arrival.ends) == len(arrival.parcel.runs)
        return False

    # Rounds, and whose turn it is.

    def _next_request(self, now: float) -> Request | None:
        state, tasks = self.state, self.tasks
        self._port.refresh()
        due = state.live and now >= state.next_round_at and state.compared_round >= state.round
        if state.demanded_round > state.round or due:
            self._start_round(now)
        if not state.restore:
            tasks.retry_withheld(state.round)
        self._gather_tasks(now)
        tasks.drop_carried_up()
        request = self._choose_request(now)
        return request._replace(revocations=self._port.revocations) if request else None

    def _choose_request(self, now: float) -> Request | None:
        state, tasks = self.state, self.tasks
        if tasks.revocations:
            return self._exchange_request([tasks.revocations])
        while state.fetches and state.fetches[0].done:
            state.fetches.popleft()
        if state.fetches:
            return self._chunks_request(state.fetches[0])
        if state.restore_to_report and self._is_compared():
            if all(isinstance(error, Withheld | NotAllowed) for error in tasks.blocked.values()):
                return Request(MessageKind.REPORT, bodies.RestoreReport(state.restore_to_report), self._on_reported)
            state.restore_to_report = b""  # something could not be sent
        request = None if state.followed_last else self._follow_request()
        request = request or (self._compare_request() if self._comparison.ranges else None)
        if not request and (state.chunks_last or not tasks.chunks):
            request = self._exchange_request(list(tasks.flows.values()))
        state.chunks_last = not request and bool(tasks.chunks)
        request = request or (self._chunks_request(next(iter(tasks.chunks.values()))) if tasks.chunks else None)
        request = request or self._follow_request()
        state.followed_last = False
        self._check_round_end(now)
        return request

    def _on_reported(self, reply: Reply) -> None:
        self.state.restore_reported, self.state.restore_to_report = self.state.restore_to_report, b""

    def _start_round(self, now: float) -> None:
        state, tasks = self.state, self.tasks
        state.round += 1
        state.next_round_at, state.written, state.followed_last, state.restore_to_report = inf, True, False, b""
        tasks.blocked, tasks.no_room = {}, {}
        self._comparison.restart()
        self.requests.forget_earlier()  # an answer from before a round proves nothing about it
        while state.evicted_wanted:
            name = state.evicted_wanted.popleft()
            tasks.flows.setdefault(name, FlowSyncTask(name, state.round))
        for name in self._port.relayed_flows() if self._port.confirms else ():
            tasks.add_flow(name, state.round)
        tasks.add_unfinished_chunks(state.round, now)

    def _gather_tasks(self, now: float) -> None:
        state, names = self.state, set[str]()
        if self._guest:
            state.noticed.update(self._guest.take_due(now))
        foreign_commits = self._port.foreign_commits()
        if state.written or foreign_commits != state.foreign_commits:
            state.written, state.unsent_follows, state.foreign_commits = False, True, foreign_commits
            self._notice_removals()
            names.update(self._port.unsent())
        if now >= state.confirm_at:
            state.noticed, state.pushed, state.confirm_at = state.noticed | state.pushed, set(), inf
        if now >= state.quiet_until:
            names, state.noticed = names | state.noticed, set()
        for name in sorted(names):
            self.tasks.add_flow(name, state.round if self._comparison.at_start else state.round + 1)

    def _notice_removals(self) -> None:
        if self._comparison.notice_removals():
            self.state.unsent_follows, self.state.followed_last = True, False
            for name in sorted({*self.tasks.flows, *self.tasks.chunks, *self.tasks.blocked}):
                self.tasks.leave(name)

    def _is_compared(self) -> bool:
        return not self._comparison.ranges and all(task.round > self.state.round for task in self.tasks.flows.values())

    def _check_round_end(self, now: float) -> None:
        state, tasks = self.state, self.tasks
        if self._is_compared() and state.compared_round < state.round:
            state.compared_round = state.round
            state.start_round_by(now + state.heartbeat_s * (1 - self.requests.jitter() / 8))
            state.heartbeat_s = min(self._tuning.max_heartbeat_s, 2 * state.heartbeat_s)
        finished = min([state.compared_round, *(task.round - 1 for task in tasks.chunks.values())])
        if finished > state.finished_round:
            self._on_outcome(next(iter([*tasks.blocked.values(), *tasks.no_room.values()]), None), True)
            state.finished_round = finished

    # FOLLOW and COMPARE.

    def _follow_request(self) -> Request | None:
        most = self.requests.pace.send_bytes // _FOLLOW_BYTES
        follows = self._comparison.unsent_follows(most) if self.state.unsent_follows else {}
        self.state.unsent_follows = bool(follows)
        if not follows:
            return None
        removals = self._comparison.removals
        body = bodies.FollowRequest(self._comparison.scope, self.state.live, list(follows.values()))
        return Request(
            MessageKind.FOLLOW, body, partial(self._on_follow, body, max(follows), removals, len(follows) == most)
        )

    def _on_follow(
        self, request: bodies.FollowRequest, last_follow: int, removals: int, full: bool, reply: Reply
    ) -> bool:
        try:
            self._comparison.followed(request, last_follow, removals, bodies.FollowReply.read(reply.body))
        except ScopeLost:
            return self._follow_again()
        self.state.followed_last, self.state.mismatches = not full, 0
        if not self._comparison.at_start:  # otherwise the comparison that comes next covers them
            self.state.noticed.update(one.text for one in request.added if not one.is_pattern)
            if any(one.is_pattern for one in request.added):
                self.state.demand_round()
        return full

    def _follow_again(self) -> bool:
        self.state.written = True
        if self.state.compared_round >= self.state.round:
            self.state.demand_round()
        return False

    def _compare_request(self) -> Request:
        state, comparison = self.state, self._comparison
        digests, report = comparison.digests(), None
        if comparison.at_start and self._guest is None:
            report = self._port.report(state.nodes_sent > state.reported_nodes_sent, self._random)
        room_bytes = self.requests.pace.room_bytes
        body = bodies.CompareRequest(comparison.scope, state.live, room_bytes, comparison.questions(digests), report)
        return Request(MessageKind.COMPARE, body, partial(self._on_compare, digests, state.round, report))

    def _on_compare(
        self, digests: RangeDigests, round_number: int, report: bodies.DeviceReport | None, reply: Reply
    ) -> bool:
        state, body = self.state, bodies.CompareReply.read(reply.body)
        try:
            differing = self._comparison.compared(digests, body)
        except ScopeLost:
            return self._follow_again()
        for name in differing:
            self.tasks.add_flow(name, round_number)
        state.mismatches = 0
        if report is not None:
            state.restore_to_report = b"" if state.restore == state.restore_reported else state.restore
            self._port.report_seen(report, body.cloned)
            if body.cloned and not state.cloned:
                log.warning("this device's key is in use in two places: give each its own with `flowstate rekey`")
            state.reported_nodes_sent, state.cloned = state.nodes_sent, body.cloned
        return False

    # EXCHANGE.

    def _exchange_request(self, tasks: list[FlowSyncTask]) -> Request | None:
        exchanges: list[Exchange] = []
        pace = self.requests.pace
        room_bytes = pace.send_bytes
        for task in tasks:
            if room_bytes <= 0 or len(exchanges) == MAX_FLOWS_PER_MESSAGE:
                break
            try:
                exchange = Exchange(self._port, task, room_bytes, self._tuning.max_tips)
            except FlowStateError as error:
                self._block(task.name, error)
                continue
            if exchanges and exchange.size_bytes > room_bytes:
                break
            exchanges.append(exchange)
            room_bytes -= exchange.size_bytes
        if not exchanges:
            return None
        asked_bytes = min(pace.room_bytes, _WRITER_ROOM_BYTES) if self.state.program_writes else pace.room_bytes
        self.state.program_writes = False
        body = bodies.ExchangeRequest(asked_bytes, [exchange.request for exchange in exchanges])
        return Request(MessageKind.EXCHANGE, body, partial(self._on_exchange, exchanges))

    def _on_exchange(self, exchanges: list[Exchange], reply: Reply) -> bool:
        state, flows = self.state, bodies.ExchangeReply.read(reply.body).flows
        if len(flows) != len(exchanges):
            raise MalformedMessage("a reply does not fit its request")
        by = self.requests.partner_name
        arrivals = [exchange.take_reply(flow, by) for exchange, flow in zip(exchanges, flows, strict=True)]
        try:
            self._port.admit(self.requests.partner, arrivals)
        except DiskFull as error:
            if exchanges[0].task is self.tasks.revocations:
                raise
            for exchange in exchanges:
                exchange.discard_arrival(error)
                if exchange.task.no_room:
                    self.tasks.no_room[exchange.task.name] = error
            arrivals = []
        self._port.finish_erasure()
        counted = [exchange for exchange in exchanges if exchange.task.name != FLEET_FLOW]
        received, sent = sum(one.arrival.new_nodes for one in counted), sum(one.sent_nodes for one in counted)
        state.nodes_received += received
        state.nodes_sent += sent
        if received or sent:
            state.reset_heartbeat(reply.now)
        if any(arrival.new_nodes for arrival in arrivals):
            state.quiet_until = reply.now + _quiet_s(max(len(exchange.shared) for exchange in exchanges))
            self._on_nodes()
        skipped = self._port.confirm(filter(None, (exchange.confirmation() for exchange in exchanges)))
        for exchange in exchanges:
            if (name := exchange.task.name) in skipped:
                self._reschedule(exchange, skipped[name] or True, reply)  # an evicted flow needs no more
            else:
                self._reschedule(exchange, self._conclude(exchange, reply), reply)
        return bool(self.tasks.flows) and any(exchange.carried_data for exchange in exchanges)

    def _conclude(self, exchange: Exchange, reply: Reply) -> bool | FlowStateError:
        """Whether the task is done, or why it cannot be."""
        try:
            outcome: bool | Withheld = exchange.conclude()
        except Withheld as error:
            outcome = error
        except (PeerError, UsageError, Corrupted) as error:
            return error
        self.tasks.add_chunks(exchange.task.name, exchange.task.round, exchange.reply.lacking, reply.now)
        return outcome

    def _reschedule(self, exchange: Exchange, outcome: bool | FlowStateError, reply: Reply) -> None:
        tasks, task, guest = self.tasks, exchange.task, self._guest
        if guest and isinstance(outcome, Busy):
            tasks.flows.pop(task.name, None)
            return guest.defer(task.name, outcome.wait_s, reply.now)
        if isinstance(outcome, FlowStateError):
            return self._block(task.name, outcome)
        if guest:
            guest.accepted.add(task.name)
        if outcome and task is tasks.revocations:
            tasks.revocations = None
            self._notice_removals()
            tasks.add_unfinished_chunks(self.state.round, reply.now)  # what a revoked key erased here is wanted now
        elif outcome and not reply.late:  # a late answer may predate a write or a notice
            self.state.mismatches = 0
            tasks.finish(task)
        elif exchange.carried_data and task.name in tasks.flows and not task.mid_chunk:
            tasks.flows[task.name] = tasks.flows.pop(task.name)  # it was served, so others go first

    # CHUNKS.

    def _chunks_request(self, task: ChunkTask) -> Request | None:
        pace = self.requests.pace
        sizes = map(pace.for_bulk, (pace.send_bytes, pace.room_bytes))
        try:
            sent = task.request(self._port, self.requests.partner, *sizes)
        except UnknownFlow as error:
            self._end_chunks(task, error)
            return None
        return Request(MessageKind.CHUNKS, sent.body, partial(self._on_chunks, task, sent))

    def _end_chunks(self, task: ChunkTask, error: UnknownFlow) -> None:
        task.error, task.done = error, True
        self._block(task.name, error)

    def _on_chunks(self, task: ChunkTask, sent: SentRequest, reply: Reply) -> bool:
        tasks, name = self.tasks, task.name
        try:
            moved = task.take_reply(self._port, self.requests.partner, sent, reply.body)
        except UnknownFlow as error:
            self._end_chunks(task, error)
            return False
        if isinstance(task.error, Withheld):
            tasks.blocked.setdefault(name, task.error)  # its nodes may still be on their way up
        elif task.error:
            self._block(name, task.error)
        if task.no_room and task.only is None:
            tasks.no_room[name] = task.no_room
        if moved:
            self.state.reset_heartbeat(reply.now)
        if tasks.chunks.get(name) is task and (task.done or not task.mid_chunk):
            del tasks.chunks[name]
            if not task.done:
                tasks.chunks[name] = task  # others go first
            elif task.moved:
                self._on_nodes()
        return moved
