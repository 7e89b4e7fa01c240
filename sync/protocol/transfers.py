"""A session's requests that move nodes and chunks, and what their replies mean for its tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from math import inf

from ...proto import message_bodies as bodies
from ...proto.errors import (
    Corrupted,
    DiskFull,
    Evicted,
    FlowStateError,
    MalformedMessage,
    PeerError,
    UnknownFlow,
    UsageError,
)
from ...proto.limits import MAX_FLOWS_PER_MESSAGE, MAX_REQUESTS_IN_FLIGHT, MIN_BATCH_BYTES
from ...proto.messages import BelowBase, Busy, MessageKind, Withheld
from ...proto.names import FLEET_FLOW
from ..history.port import Arrival, Confirmation, SyncPort
from .chunk_exchange import ChunkTask, SentRequest
from .exchange import Exchange, FlowSyncTask
from .pages import Download, parcel_size
from .requests import Reply, Request, Requests
from .tasks import SessionState, Tasks

MAX_DOWNLOADS = 4
"""Each may hold MAX_PAGES in memory. More flows than this fill the window without pages."""
_WRITER_ROOM_BYTES = 128 << 10
"""A program that is writing waits for each commit of what arrives, so it is sent less at a time."""


def quiet_s(tips: int) -> float:
    """An exchange names every tip. When a fleet reconnects, answering each notice at once would swamp the link."""
    return min(0.01 * (tips - 4), 2.0)


class Transfers:
    """`on_nodes` and `on_outcome` are the `Session`'s. `on_revocations` is told when the two sides agree on those."""

    def __init__(
        self,
        port: SyncPort,
        state: SessionState,
        tasks: Tasks,
        requests: Requests,
        max_tips: int,
        on_nodes: Callable[[], None],
        on_outcome: Callable[[FlowStateError | None, bool], None],
        on_revocations: Callable[[float], None],
    ) -> None:
        self._port, self._state, self._tasks, self._requests, self._max_tips = port, state, tasks, requests, max_tips
        self._pace = requests.pace
        self._on_nodes, self._on_outcome, self._on_revocations = on_nodes, on_outcome, on_revocations
        self._most_ahead = float(MAX_REQUESTS_IN_FLIGHT)
        """Parcels of one flow in flight. Where two aggregators share the requests, one may overtake its parents."""

    def _block(self, name: str, error: FlowStateError) -> None:
        if name == FLEET_FLOW:
            raise error  # nothing else may move until the revocations agree
        if isinstance(error, UnknownFlow) and not self._port.exists(name):  # it went while a request was under way
            self._tasks.flows.pop(name, None)
            self._tasks.chunks.pop(name, None)
        elif not self._tasks.leave(name):
            self._tasks.block(name, error)
            self._on_outcome(error, False)

    def _is_current(self, task: FlowSyncTask) -> bool:
        return task is self._tasks.flows.get(task.name) or task is self._tasks.revocations

    def _asked_bytes(self, compression: float = 0) -> int:
        writes, self._state.program_writes = self._state.program_writes, False
        room_bytes = self._pace.room_for(compression)
        return min(room_bytes, _WRITER_ROOM_BYTES) if writes else room_bytes

    # EXCHANGE.

    def revocations_request(self, now: float) -> Request | None:
        task = self._tasks.revocations
        if task is None or task.in_flight:
            return None
        self._requests.forget_all()  # what was sent under other revocations must not be admitted after these
        for other in self._tasks.flows.values():
            other.download = None
        return self._exchange_request([task], now, urgent=False)

    def nodes_request(self, now: float, has_room: bool) -> Request | None:
        """Without room in the window, only live writes go."""
        tasks = list(self._tasks.flows.values())
        urgent = [task for task in tasks if task.urgent and self._can_exchange(task)]
        if urgent and self._requests.has_room_for_urgent:
            request = self._exchange_request(urgent, now, urgent=True, small=not has_room)
            if request:
                return request
        tasks = [task for task in tasks if not (task.urgent and task.in_flight)] if has_room else []
        for at, task in enumerate(tasks):
            request = self._exchange_request(tasks[at:], now, urgent=False) if self._can_exchange(task) else None
            if request := request or self._page_request(task, now):
                return request
        return None

    def _can_exchange(self, task: FlowSyncTask) -> bool:
        if not task.is_under_way:
            return self._is_current(task)
        worth_it = task.urgent or self._pace.is_wide or not task.in_flight
        return worth_it and self._is_current(task) and task.can_add_exchange(self._most_ahead, self._max_tips)

    def _exchange_request(
        self, tasks: list[FlowSyncTask], now: float, urgent: bool, small: bool = False
    ) -> Request | None:
        exchanges: list[Exchange] = []
        pace, columns = self._pace, self._requests.partner_reads_columns
        room_bytes = min(pace.send_bytes, max(int(pace.window_bytes / 16), MIN_BATCH_BYTES) if small else 1 << 30)
        for task in filter(self._can_exchange, tasks):
            if room_bytes <= 0 or len(exchanges) == MAX_FLOWS_PER_MESSAGE:
                break
            sends = not task.is_under_way or task.can_send_on(self._most_ahead)
            try:
                wants_bytes = pace.room_bytes if pace.is_wide else None
                exchange = Exchange(self._port, task, room_bytes, self._max_tips, sends, wants_bytes)
                if exchanges and exchange.size_bytes > room_bytes:
                    break
                if exchange.start():
                    exchange.seek_goal(self._state.round, asks_tips=columns)
                    exchange.pack(columns and not any(one.request.parcel.is_packed for one in exchanges))
                    exchanges.append(exchange)
                    room_bytes -= exchange.size_bytes
            except FlowStateError as error:
                self._block(task.name, error)
        if not exchanges:
            return None
        body = bodies.ExchangeRequest(self._asked_bytes(), [exchange.request for exchange in exchanges], columns)
        urgent &= not any(exchange.offer.more for exchange in exchanges)
        self._state.exchanged_at = now
        if urgent:
            self._state.writes_due_at = now + pace.write_gap_s
        receives = any(one.request.wants or (one.request.pulls and not one.offer.size_bytes) for one in exchanges)
        on_reply, on_lost = partial(self._on_exchange, exchanges, body.room_bytes, urgent), partial(_abandon, exchanges)
        return Request(MessageKind.EXCHANGE, body, on_reply, on_lost, body.room_bytes if receives else 0, urgent)

    def _on_exchange(self, exchanges: list[Exchange], room_bytes: int, urgent: bool, reply: Reply) -> bool:
        state, flows = self._state, bodies.ExchangeReply.read(reply.body).flows
        if len(flows) != len(exchanges):
            raise MalformedMessage("a reply does not fit its request")
        if urgent and not self._requests.is_asking(MessageKind.EXCHANGE):
            state.writes_due_at = -inf
        by = self._requests.partner_name
        arrivals = [exchange.take_reply(flow, by) for exchange, flow in zip(exchanges, flows, strict=True)]
        try:
            self._port.admit(self._requests.partner, arrivals)
        except DiskFull as error:
            if exchanges[0].task.name == FLEET_FLOW:
                raise
            for exchange in exchanges:
                exchange.discard_arrival(error)
                if exchange.task.no_room:
                    self._tasks.no_room[exchange.task.name] = error
        self._port.finish_erasure()
        sent = sum(one.sent_nodes for one in exchanges if one.task.name != FLEET_FLOW)
        self._count([one.arrival for one in exchanges], sent, max(len(one.shared) for one in exchanges), reply.now)
        for exchange in exchanges:
            exchange.alone &= not reply.late and self._is_current(exchange.task)
        skipped = self._port.confirm(filter(None, (exchange.confirmation() for exchange in exchanges)))
        for exchange in exchanges:
            task = exchange.task
            if reply.late or not self._is_current(task):
                exchange.abandon()
            elif task.name in skipped:
                exchange.abandon()
                task.unsent = False
                self._reschedule(task, skipped[task.name] or True, reply.now)  # an evicted flow needs no more
            else:
                outcome = self._conclude(exchange, reply)
                if outcome is False:
                    exchange.advance_goal()
                    self._start_download(exchange, room_bytes, reply)
                self._reschedule(task, outcome, reply.now, served=exchange.carried_data)
        return bool(self._tasks.flows) and not urgent and any(exchange.carried_data for exchange in exchanges)

    def _count(self, arrivals: list[Arrival], sent: int, tips: int, now: float) -> None:
        state, received = self._state, sum(one.new_nodes for one in arrivals if one.flow != FLEET_FLOW)
        state.nodes_received += received
        state.nodes_sent += sent
        if received or sent:
            state.reset_heartbeat(now)
        if any(arrival.new_nodes for arrival in arrivals):
            state.quiet_until = now + quiet_s(tips)
            self._on_nodes()

    def _conclude(self, exchange: Exchange, reply: Reply) -> bool | FlowStateError:
        """Whether the task is done, or why it cannot be."""
        task, followed = exchange.task, exchange.follows and exchange.offer.ends and not exchange.task.must_drain
        try:
            outcome: bool | Withheld = exchange.conclude()
        except Withheld as error:
            outcome = error
        except (PeerError, UsageError, Corrupted, Evicted) as error:
            return error
        if followed and task.must_drain:
            self._most_ahead = max(min(self._most_ahead, len(task.in_flight) + 2) / 2, 1)
        elif exchange.offer.ends and not task.must_drain:
            self._most_ahead += 1 / 2 / self._most_ahead**2
        self._tasks.add_chunks(task.name, task.round, exchange.reply.lacking, reply.now)
        return outcome

    def _reschedule(self, task: FlowSyncTask, outcome: bool | FlowStateError, now: float, served: bool = False) -> None:
        tasks, guest = self._tasks, self._tasks.guest
        if guest and isinstance(outcome, Busy):
            tasks.flows.pop(task.name, None)
            return guest.defer(task.name, outcome.wait_s, now)
        is_late = isinstance(outcome, Evicted) or (isinstance(outcome, BelowBase) and not guest)
        if is_late and tasks.hold_back(task):
            return None
        if isinstance(outcome, FlowStateError):
            return self._block(task.name, tasks.base_errors.get(task.name, outcome) if is_late else outcome)
        if guest:
            guest.accepted.add(task.name)
        if outcome and task is tasks.revocations:
            tasks.revocations = None
            self._on_revocations(now)
        elif outcome:
            self._state.mismatches = 0
            tasks.finish(task)
        elif served and task.name in tasks.flows and not task.mid_chunk:
            tasks.flows[task.name] = tasks.flows.pop(task.name)  # others go first

    # Pages of a long history.

    def _start_download(self, exchange: Exchange, room_bytes: int, reply: Reply) -> None:
        task, parcel = exchange.task, exchange.arrival.parcel
        if task.download:
            self._admit_pages(task, task.download, reply.now)  # they may have waited for these chunks
        elif exchange.may_page and self._port.confirms and self._port.bases.is_waiting(task.name, is_far_behind=True):
            return
        elif exchange.may_page and self._pace.is_wide and 2 * parcel_size(parcel)[1] > room_bytes:
            shared = self._port.shared(task.name) or []
            downloads = sum(other.download is not None for other in self._tasks.flows.values())
            may_ask = self._requests.partner_reads_columns and task.name != FLEET_FLOW
            if may_ask and len(shared) <= self._max_tips and downloads < MAX_DOWNLOADS:
                task.download = Download(task.name, shared, parcel, reply.size_bytes, exchange.all_sent)

    def _page_request(self, task: FlowSyncTask, now: float) -> Request | None:
        if (download := task.download) is None:
            return None
        if (asked := download.ask(room_bytes := self._asked_bytes(download.compression))) is None:
            if task.in_flight or download.is_asking:
                return None
            task.download = None  # its pages wait for something that only an exchange alone can get
            return self._exchange_request([task], now, urgent=False)
        request, reply_bytes = asked
        assert request.page
        self._tasks.flows[task.name] = self._tasks.flows.pop(task.name)  # others go first
        on_reply = partial(self._on_page, task, download, request.page)
        body = bodies.ExchangeRequest(room_bytes, [request], self._requests.partner_reads_columns)
        return Request(MessageKind.EXCHANGE, body, on_reply, partial(download.abandon, request.page), reply_bytes)

    def _on_page(self, task: FlowSyncTask, download: Download, page: bodies.Page, reply: Reply) -> bool:
        flows = bodies.ExchangeReply.read(reply.body).flows
        if len(flows) != 1:
            raise MalformedMessage("a reply does not fit its request")
        if reply.late or task.download is not download or not self._is_current(task):
            return False
        if download.take(page, flows[0], reply.size_bytes):
            self._admit_pages(task, download, reply.now)
        else:
            task.download = None
        return bool(flows[0].parcel.runs)

    def _admit_pages(self, task: FlowSyncTask, download: Download, now: float) -> None:
        """Whatever goes wrong ends the download, and shows again in the exchange that follows."""
        port, name = self._port, task.name
        task.download = None
        if task.probing or task.no_room:
            return
        while not task.wanted and (page := download.next_ready()):
            arrival = Arrival(name, page.parcel)
            try:
                port.admit(self._requests.partner, [arrival])
            except DiskFull as error:
                task.no_room = self._tasks.no_room[name] = error
                return
            port.finish_erasure()
            self._count([arrival], 0, 0, now)
            whole = len(arrival.ends) == len(page.parcel.runs)
            receipt = page.receipt if whole else b""
            skipped = port.confirm([Confirmation(name, arrival.ends, arrival.ends[:1], False, receipt, True, True)])
            if skipped or arrival.error or not (whole or arrival.wants):
                return
            if whole:
                download.admitted()
                self._tasks.add_chunks(name, task.round, page.lacking, now)
            else:
                task.wanted = arrival.wants
        if not download.is_done:
            task.download = download
        elif download.is_exact and task.again is None and not task.in_flight:
            self._reschedule(task, True, now)

    # CHUNKS.

    def chunks_request(self, tasks: Iterable[ChunkTask]) -> Request | None:
        """For the first of the tasks that has something to ask."""
        for task in list(tasks):
            try:
                sent = task.request(self._port, self._requests.partner, self._pace)
            except UnknownFlow as error:
                self._end_chunks(task, error)
                continue
            if sent:
                on_reply, on_lost = partial(self._on_chunks, task, sent), partial(task.abandon, sent)
                return Request(MessageKind.CHUNKS, sent.body, on_reply, on_lost, task.reply_bytes(sent))
        return None

    def _end_chunks(self, task: ChunkTask, error: UnknownFlow) -> None:
        task.error, task.done = error, True
        self._block(task.name, error)

    def _on_chunks(self, task: ChunkTask, sent: SentRequest, reply: Reply) -> bool:
        tasks, name, failed = self._tasks, task.name, task.error
        try:
            moved = task.take_reply(self._port, self._requests.partner, sent, reply.body, reply.late)
        except UnknownFlow as error:
            self._end_chunks(task, error)
            return False
        if isinstance(task.error, Withheld):
            if not failed:
                tasks.blocked.setdefault(name, task.error)  # its nodes may still be on their way up
        elif task.error:
            self._block(name, task.error)
        if task.no_room and task.only is None:
            tasks.no_room[name] = task.no_room
        if moved:
            self._state.reset_heartbeat(reply.now)
        if tasks.chunks.get(name) is task and (task.done or not task.mid_chunk):
            del tasks.chunks[name]
            if not task.done:
                tasks.chunks[name] = task  # others go first
            elif task.moved:
                self._on_nodes()
        return moved


def _abandon(exchanges: list[Exchange]) -> None:
    for exchange in exchanges:
        exchange.abandon()
