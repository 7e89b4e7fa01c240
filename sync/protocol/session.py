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
    FlowStateError,
    NotAllowed,
)
from ...proto.messages import Message, MessageKind, OtherRevocations, Unavailable, Withheld
from ..environment import Environment
from ..history.port import Arrival, SyncPort
from .base_exchange import BaseExchange
from .claim_exchange import ClaimExchange
from .compare import FlowComparison, Questions, ScopeLost
from .election import Peer
from .exchange import FlowSyncTask
from .pace import Pace
from .requests import Identity, Reply, Request, Requests, is_transient
from .scopes import extend_scope
from .tasks import GuestState, SessionState, Tasks
from .transfers import Transfers, quiet_s

log = logging.getLogger("flowstate.sync")

_CONFIRM_S = 0.25
"""One exchange confirms all the nodes that are pushed within this time. Each may get in the way of the next push."""
_FOLLOW_BYTES = 8
"""Besides its name."""
_MAX_FOLLOWS_PER_MESSAGE = 4096
_MAX_MISMATCHES = 3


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
        self._bases = BaseExchange(port, self.tasks, self.requests, on_nodes, on_outcome)
        self.claims = ClaimExchange(self.requests, lambda name: self.state.noticed.add(name))
        self._transfers = Transfers(
            port, self.state, self.tasks, self.requests, self._tuning.max_tips, on_nodes, on_outcome, self._revised
        )
        self._coming_scope = b""  # the scope once the FOLLOW in flight has been taken

    @property
    def idle(self) -> bool:
        """Whether there is nothing to do but the heartbeat."""
        state = self.state
        busy = self.tasks or state.fetches or state.noticed or state.pushed or state.written or state.unsent_follows
        is_waiting = self.claims.releases or not self.requests.idle
        return not (busy or is_waiting) and state.finished_round >= max(state.round, state.demanded_round)

    def poll(self, now: float) -> bytes | None:
        if self.state.hurried_round < self.state.demanded_round:
            self.state.hurried_round = self.state.demanded_round
            self._hurry(now)
        return self.requests.poll(now)

    def deadline(self) -> float:
        state = self.state
        gather_at = min(
            state.quiet_until if state.noticed else inf,
            state.writes_due_at if state.writes_due_at > -inf else inf,
            state.confirm_at,
        )
        if state.gap_s and state.exchanged_at > -inf:
            gather_at = state.exchanged_at + state.gap_s
        heartbeat_at = state.next_round_at if state.live and state.compared_round >= state.round else inf
        return self.requests.deadline(min(gather_at, heartbeat_at, self._guest.next_retry_at if self._guest else inf))

    def take(self, message: Message, size_bytes: int, now: float) -> None:
        if message.kind == MessageKind.REPLY and self._guest is None and self.requests.awaits(message):
            self.state.restore, self.state.gap_s = message.trust, message.gap_s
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

    def _revised(self, now: float) -> None:
        """The two sides have agreed on the revocations."""
        self._notice_removals()
        self.tasks.add_waiting(self.state.round)  # a revocation may have made a base void
        self.tasks.add_unfinished_chunks(self.state.round, now)  # what a revoked key erased here is wanted now

    def _on_failure(self, error: FlowStateError) -> None:
        self.state.written = True
        self._on_outcome(error, not is_transient(error))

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
                state.confirm_at = min(state.confirm_at, now + max(_CONFIRM_S, quiet_s(tips)))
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
        requests, transfers = self.requests, self._transfers
        if tasks.revocations:
            return transfers.revocations_request(now)
        while state.fetches and state.fetches[0].done:
            state.fetches.popleft()
        if request := self.claims.request(self._is_compared()):
            return request
        has_room = requests.has_room
        if state.fetches and has_room and (request := transfers.chunks_request([state.fetches[0]])):
            return request
        if state.restore_to_report and self._is_compared():
            if requests.is_asking(MessageKind.REPORT):
                return None
            if all(isinstance(error, Withheld | NotAllowed) for error in tasks.blocked.values()):
                report = bodies.RestoreReport(state.restore_to_report)
                return Request(MessageKind.REPORT, report, partial(self._on_reported, report))
            state.restore_to_report = b""  # something could not be sent
        if has_room:
            request = None if state.followed_last else self._follow_request()
            request = request or self._compare_request() or self._bases.request()
        # A flow would look different while its nodes are in flight, and its chunks are refused until those have come.
        nodes_may_go = has_room and self._comparison.ranges != [b""]
        chunks_may_go = has_room if state.compared_round else nodes_may_go
        if not request and chunks_may_go and not state.chunks_last:
            request = transfers.chunks_request(tasks.chunks.values())
        request = request or transfers.nodes_request(now, nodes_may_go)
        if not request and chunks_may_go:
            request = transfers.chunks_request(tasks.chunks.values())
        if not request and has_room:
            request = self._follow_request()
        if request:
            state.followed_last = False
            if request.kind in (MessageKind.EXCHANGE, MessageKind.CHUNKS):
                state.chunks_last = request.kind == MessageKind.CHUNKS
        self._check_round_end(now)
        return request

    def _on_reported(self, report: bodies.RestoreReport, reply: Reply) -> None:
        self.state.restore_reported, self.state.restore_to_report = report.restore, b""

    def _start_round(self, now: float) -> None:
        state, tasks = self.state, self.tasks
        state.round += 1
        state.next_round_at, state.written, state.followed_last, state.restore_to_report = inf, True, False, b""
        tasks.blocked, tasks.no_room = {}, {}
        self.claims.start_round()
        self._comparison.restart()
        state.exchanged_at = -inf
        if state.demanded_round >= state.round:  # a heartbeat is no reason to send writes sooner
            state.writes_due_at = -inf
        state.chunks_last = True  # the nodes that name them go first
        while state.evicted_wanted:
            name = state.evicted_wanted.popleft()
            task = tasks.flows.setdefault(name, FlowSyncTask(name, state.round))
            task.round, task.again = min(task.round, state.round), state.round if task.is_under_way else task.again
        for name in self._port.relayed_flows() if self._port.confirms else ():
            tasks.add_flow(name, state.round)
        tasks.add_waiting(state.round)
        tasks.add_unfinished_chunks(state.round, now)

    def _gather_tasks(self, now: float) -> None:
        state, names = self.state, set[str]()
        if now < state.exchanged_at + state.gap_s:
            return
        state.exchanged_at = -inf
        if self._guest:
            state.noticed.update(self._guest.take_due(now))
        round_number = state.round if self._comparison.at_start else state.round + 1
        foreign_commits = self._port.foreign_commits()
        if now >= state.writes_due_at:
            state.writes_due_at = -inf
            if state.written or foreign_commits != state.foreign_commits:
                state.written, state.unsent_follows, state.foreign_commits = False, True, foreign_commits
                self._notice_removals()
                for name in sorted(self._port.unsent()):
                    self.tasks.add_written(name, round_number, urgent=round_number > 1)
        if now >= state.confirm_at:
            state.noticed, state.pushed, state.confirm_at = state.noticed | state.pushed, set(), inf
        if now >= state.quiet_until:
            names, state.noticed = names | state.noticed, set()
        for name in sorted(names):
            self.tasks.add_flow(name, round_number)

    def _notice_removals(self) -> None:
        if self._comparison.notice_removals():
            self.state.unsent_follows, self.state.followed_last = True, False
            for name in sorted({*self.tasks.flows, *self.tasks.chunks, *self.tasks.blocked}):
                self.tasks.leave(name)

    def _is_compared(self) -> bool:
        rounds = [*self.tasks.bases.values(), *(task.round for task in self.tasks.flows.values())]
        return not self._comparison.ranges and all(number > self.state.round for number in rounds)

    def _check_round_end(self, now: float) -> None:
        state, tasks = self.state, self.tasks
        if self._is_compared() and state.compared_round < state.round and not self.claims.releases:
            state.compared_round = state.round
            state.start_round_by(now + state.heartbeat_s * (1 - self.requests.jitter() / 8))
            state.heartbeat_s = min(self._tuning.max_heartbeat_s, 2 * state.heartbeat_s)
        finished = min([state.compared_round, *(task.round - 1 for task in tasks.chunks.values())])
        if finished > state.finished_round:
            self._on_outcome(next(iter([*tasks.blocked.values(), *tasks.no_room.values()]), None), True)
            state.finished_round = finished

    # FOLLOW and COMPARE.

    def _follow_request(self) -> Request | None:
        if not self.state.unsent_follows or self.requests.is_asking(MessageKind.FOLLOW):
            return None
        follows, room_bytes, full = {}, self.requests.pace.send_bytes, False
        for number, follow in self._comparison.unsent_follows(_MAX_FOLLOWS_PER_MESSAGE).items():
            follows[number] = follow
            room_bytes -= len(follow.text.encode()) + _FOLLOW_BYTES
            if full := room_bytes <= 0 or len(follows) == _MAX_FOLLOWS_PER_MESSAGE:
                break
        self.state.unsent_follows = bool(follows)
        if not follows:
            return None
        body = bodies.FollowRequest(self._comparison.scope, self.state.live, list(follows.values()))
        # The first comparison goes right behind the last follows, unless they are too many to send twice.
        self._coming_scope = b"" if full or body.scope else extend_scope(body.scope, body.added)
        covered = bool(self._coming_scope) and self._comparison.at_start
        on_reply = partial(self._on_follow, body, max(follows), self._comparison.removals, full, covered)
        return Request(MessageKind.FOLLOW, body, on_reply)

    def _on_follow(
        self, request: bodies.FollowRequest, last_follow: int, removals: int, full: bool, covered: bool, reply: Reply
    ) -> bool:
        try:
            self._comparison.followed(request, last_follow, removals, bodies.FollowReply.read(reply.body))
        except ScopeLost:
            return self._follow_again()
        self.state.followed_last, self.state.mismatches = not full, 0
        if not (covered or self._comparison.at_start):  # otherwise a comparison covers them
            self.state.noticed.update(one.text for one in request.added if not one.is_pattern)
            if any(one.is_pattern for one in request.added):
                self.state.demand_round()
        return full

    def _follow_again(self) -> bool:
        self.state.written = True
        if self.state.compared_round >= self.state.round:
            self.state.demand_round()
        return False

    def _compare_request(self) -> Request | None:
        state, comparison, report = self.state, self._comparison, None
        scope = comparison.scope
        if not comparison.has_questions:
            return None
        if self.requests.is_asking(MessageKind.FOLLOW) and comparison.at_start:
            scope, self._coming_scope = self._coming_scope, b""
            if not scope:
                return None
        if comparison.at_start and self.requests.is_asking(MessageKind.COMPARE):
            return None  # two reports in flight could look like a clone's
        if comparison.at_start and self._guest is None:
            report = self._port.report(state.nodes_sent > state.reported_nodes_sent, self._random)
        room_bytes = self.requests.pace.room_bytes
        reply_bytes = 0 if comparison.at_start else room_bytes // 4
        questions = comparison.ask(scope)
        body = bodies.CompareRequest(scope, state.live, room_bytes, questions.ranges, report)
        on_reply = partial(self._on_compare, questions, state.round, report)
        return Request(MessageKind.COMPARE, body, on_reply, questions.release, reply_bytes)

    def _on_compare(
        self, questions: Questions, round_number: int, report: bodies.DeviceReport | None, reply: Reply
    ) -> bool:
        state, body = self.state, bodies.CompareReply.read(reply.body)
        try:
            differing = None if reply.late else self._comparison.compared(questions, body)
        except ScopeLost:
            return self._follow_again()
        if differing is None:
            return False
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
