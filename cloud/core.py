"""The aggregator without its network: messages in, messages out. The service or the simulator carries them."""

from __future__ import annotations

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..proto import message_bodies as bodies
from ..proto import messages
from ..proto.claims import ClaimRequest
from ..proto.errors import Corrupted, DiskFull, Evicted, FlowStateError, Revoked, StorageError
from ..proto.identity import Certificate, Signer
from ..proto.messages import LINK_BYTES, Message, MessageKind, OtherRevocations, Withheld
from ..proto.names import FLEET_FLOW
from ..sync.environment import Environment
from ..sync.flow.watching import Watchers
from ..sync.history.erasing.erasure import review_unlisted
from ..sync.history.host import Host, Listener
from ..sync.history.open_flow import OpenFlow
from ..sync.protocol.listeners import Listeners
from ..sync.protocol.range_digests import DigestCache
from ..sync.protocol.responder import Hold, Outgoing, Responder, Served
from ..sync.storage.chunks import Trimmed
from ..sync.storage.database import Database
from ..sync.storage.folder.key_file import Keys
from ..sync.storage.schema import STORE_1, STORE_2
from ..sync.storage.sqlite import FILE_NAME, SqliteDatabase
from .changed_flows import ChangedFlows, postgres_triggers
from .claims import ClaimDesk
from .cluster_events import EVENT_TABLES, ClusterEvents
from .device_status import DEVICE_STATUS_TABLE, SYNCED_COLUMN, DeviceStatuses
from .feed import CHANGES_TABLE, REMOVALS_COLUMN, remove_from_feed
from .feed_states import FEED_STATE_TABLES
from .gate import Gate, Request
from .lost_records import erase_late_work
from .membership import MEMBERSHIP_TABLES, Logins, Membership
from .notices import Notices
from .port import AggregatorPort
from .postgres.address import parse_database_url
from .restore_signs import file_identity
from .restores import HELD_UNTIL, LOST, REPORTS_TABLE, Restores, RestoreState, set_place
from .retention import MARKS_TABLE
from .trimmed.late_work import LATE_TABLES, LateNodes, late_error
from .working_ahead import WorkAhead

if TYPE_CHECKING:
    from .postgres.database import PostgresDatabase

log = logging.getLogger("flowstate.cloud")

CLOUD_SCHEMA = (*STORE_1, *MEMBERSHIP_TABLES, DEVICE_STATUS_TABLE, *EVENT_TABLES, CHANGES_TABLE)
"""As version 1 has it. Later changes are migrations."""
_CLOUD_2 = *STORE_2, *FEED_STATE_TABLES, REMOVALS_COLUMN, REPORTS_TABLE, SYNCED_COLUMN, MARKS_TABLE, *LATE_TABLES
CLOUD_MIGRATIONS = (CLOUD_SCHEMA, _CLOUD_2)
_UNUSABLE = StorageError("its database cannot be used right now")
"""A device is not told where that is."""
_UPKEEP_S = 1.0
_REMINDER_S = 600.0


class Core(Listener):
    """With a `url` its data is in PostgreSQL, and otherwise in the folder."""

    applies_deletions = True

    def __init__(self, folder: Path, keys: Keys, url: str | None, durability: str, environment: Environment) -> None:
        self._environment, self._signer = environment, Signer(keys.seed)
        self.server: PostgresDatabase | None = None
        lost = url is None and not os.path.exists(folder / FILE_NAME)

        def open_database(on_rollback: Callable[[], None]) -> Database:
            if url is None:
                vault = keys.vault()
                return SqliteDatabase(folder, CLOUD_MIGRATIONS, durability, environment, vault, on_rollback=on_rollback)
            self.server = open_server(
                url, keys, durability, environment, on_rollback=on_rollback, on_reconnect=self._reconnected
            )
            return self.server

        self.host = Host(open_database, self._signer, self._signer.key, environment, self)
        opened = self.host.database
        self.membership = Membership(self.host)
        self.contacts = DeviceStatuses(opened)
        self._gate = Gate(self._signer.key)
        self.listeners, port = Listeners(), AggregatorPort(self.host)
        self.responder = Responder(port, self.listeners, environment.clock, on_report=self._reported)
        self._changed = ChangedFlows(opened, self.server is not None)
        self.responder.digests = self._digests = DigestCache(port, self._changed.take)
        self._notices = Notices(self.responder, self.listeners)
        self._events = ClusterEvents(opened, self.listeners, environment.random)
        place = self.server.identity if self.server else lambda: file_identity(opened.path)
        self.restores = Restores(self.host, folder, place, environment)
        self.watchers = Watchers(opened, environment, self._is_restoring)
        self.claims = ClaimDesk(self.host, self.restores, self.await_standbys)
        self.ahead = WorkAhead(self.host)
        self._announced_hold, self._reminded_at = b"", -math.inf
        self._upkeep_at, self._last_restore = -math.inf, (0, b"")
        self.counts: Counter[str] = Counter()
        self.storage_error: StorageError | None = None
        """The latest failure of the disk, until nodes or a large value are committed again."""
        self.subject = messages.request_subject(self._signer.key)
        review_unlisted(self.host)
        if lost:
            set_place(self.host.store, LOST)

    def _is_restoring(self) -> bool:
        with self.host.database.lock:
            return bool(self.restores.state().hold)

    def logins(self) -> Logins:
        with self.host.database.lock:
            restored_s = self.restores.state().noticed_s
            return self.membership.logins(self._environment.clock())._replace(restored_s=restored_s)

    def announce(self) -> list[Outgoing]:
        """What to publish on reaching the broker, so that live devices register again."""
        fleet = self._signer.key
        announcement = self.responder.seal(MessageKind.ANNOUNCE, fleet, bytes(LINK_BYTES), bodies.Empty())
        return [(messages.broadcast_subject(fleet), announcement)]

    def poll(self) -> list[Outgoing]:
        """The notices for what other aggregators, and any process with the fleet key, have written. Call it often."""
        now, outgoing = self._environment.clock(), []
        upkeep_due = not 0 <= now - self._upkeep_at < _UPKEEP_S
        try:
            with self.host.database.lock:
                update = self._events.exchange(now)
                changed = self._watch_hold(now)
                outgoing += self.announce() if update.missed or changed else []
                if upkeep_due or FLEET_FLOW in update.flows:
                    self.host.refresh()
                    self.listeners.expire(now)
                outgoing += self._notices.at_once(self._to_tell(update.flows)) + self._notices.next_part(now)
                if update.flows:
                    self.restores.committed()
                if upkeep_due:
                    self.restores.count()
            if upkeep_due:
                self._upkeep_at = now
                self.host.cleanup.finish(look=True)
        except StorageError as error:
            log.warning("%s", error)
        self.counts["notices"] += len(outgoing)
        return outgoing

    def _watch_hold(self, now: float) -> bool:
        """Whether a hold has begun or ended since the last call, so that live devices should compare again."""
        hold = self._apply_hold(self.restores.state()).hold
        changed, self._announced_hold = hold != self._announced_hold, hold
        if hold and (changed or not 0 <= now - self._reminded_at < _REMINDER_S):
            self._reminded_at = now
            if status := self.restores.status():
                log.warning("%s", status)
            self.restores.recount()  # in case a crash came between a report and its count
        elif changed:
            log.info("the aggregator hands data out again")
            self.watchers.wake()
        return changed

    def _apply_hold(self, state: RestoreState) -> RestoreState:
        if (restore := (state.noticed_s, state.hold)) != self._last_restore:  # it may have come under this connection
            self._last_restore = restore
            self._drop_caches()
        error = Withheld(f"it was restored: {HELD_UNTIL}")
        self.responder.hold = Hold(state.hold, error) if state.hold else None
        return state

    def _to_tell(self, moved: Sequence[str]) -> Sequence[str]:
        """During a hold only revocations are announced, since a notice can carry nodes."""
        return [flow for flow in moved if flow == FLEET_FLOW] if self.is_holding else moved

    def handle(self, data: bytes) -> list[Outgoing]:
        """Take one request, commit what it brings, and return the subjects and messages to publish.

        Raises PeerError for a message that deserves no answer: malformed, forged or replayed.
        """
        return self.answer(self._gate.open(data))

    def answer(self, admitted: Request) -> list[Outgoing]:
        """`handle`, for a request that has been through a Gate."""
        request, served = admitted.message, Served(bodies.Empty())
        with self._one_request():
            try:
                served = self._serve(admitted)
                if request.kind not in (MessageKind.FOLLOW, MessageKind.COMPARE):  # which acknowledge nothing
                    self.await_standbys()
            except FlowStateError as error:
                self._count_refusal(error)
                level = logging.DEBUG if isinstance(error, OtherRevocations) else logging.WARNING
                log.log(level, "refused a request from %r: %s", admitted.name, error, extra={"device": admitted.name})
                if self.server is not None and isinstance(error, StorageError) and not isinstance(error, Corrupted):
                    error = _UNUSABLE
                served = served._replace(reply=error)
            outgoing = self._outgoing(request, served)
        self.host.cleanup.finish()
        return outgoing

    def answer_together(self, exchanges: Sequence[Request]) -> tuple[list[Outgoing], list[Request]]:
        """`answer` for each, with one commit for all. Also returns those that must be answered one by one."""
        group, apart, outgoing = [], [], []
        with self._one_request():
            for admitted in exchanges:
                try:
                    device = self._member(admitted)
                    self.responder.check_revocations(admitted.message)
                    body = bodies.ExchangeRequest.read(admitted.message.body())
                    if all(one.flow != FLEET_FLOW for one in body.flows):
                        group.append((admitted, device, body))
                        continue
                except FlowStateError:
                    pass
                apart.append(admitted)
            sent = [one.flow for _, _, body in group for one in body.flows if one.parcel.runs or one.parcel.pieces]
            try:
                with self.host.database.write(flows=sent) if sent else nullcontext():
                    results = [self.responder.exchange(one.message, device, body) for one, device, body in group]
            except FlowStateError:  # nothing was stored, and one by one it shows whose fault that was
                return [], list(exchanges)
            for (_, device, _), served in zip(group, results, strict=True):
                self._committed(device, served)
            try:
                self.await_standbys()
            except StorageError:
                results = [served._replace(reply=_UNUSABLE) for served in results]
            for (admitted, _, _), served in zip(group, results, strict=True):
                outgoing += self._outgoing(admitted.message, served)
        self.host.cleanup.finish()
        return outgoing, apart

    def _one_request(self) -> AbstractContextManager[object]:
        return self.host.database.lock if self.server is None else self.server.one_request()

    def _outgoing(self, request: Message, served: Served) -> list[Outgoing]:
        self._events.moved(served.moved)
        notify = self._notices.at_once if self._events.polled else self.responder.notices
        notices = notify(self._to_tell(served.moved), request, served.arrivals) if served.moved else []
        self.counts["notices"] += len(notices)
        return [*notices, self.responder.answer(request, served.reply)]

    def _member(self, admitted: Request) -> Certificate:
        """The sender, once any sign of a restore has been acted on."""
        request, restores = admitted.message, self.restores
        state = self._apply_hold(restores.state())
        if admitted.account == request.sender and self.membership.has_forgotten(request.sender):
            state = self._apply_hold(restores.suspect("it had forgotten a device"))
        device = self.responder.member(request)
        if device.name in state.revoked_names:
            self.membership.revoke(device.key)
            restores.recount()
            raise Revoked(f"the key of {device.name!r} is revoked; its work stays on the device")
        return device

    def _serve(self, admitted: Request) -> Served:
        request, restores = admitted.message, self.restores
        if request.kind == MessageKind.ENROL:
            self._apply_hold(restores.state())
            return Served(self._enrol(request))
        device = self._member(admitted)
        if request.kind == MessageKind.REPORT:
            self.responder.check_revocations(request)
            restores.report(device.key, bodies.RestoreReport.read(request.body()).restore)
            self._apply_hold(restores.recount())
            return Served(bodies.Empty())
        if request.kind == MessageKind.CLAIM:
            self.responder.check_revocations(request)
            return self.claims.serve(device, ClaimRequest.read(request.body()))
        served = self.responder.serve(request, device)
        self._committed(device, served)
        if FLEET_FLOW in served.moved:
            restores.suspect("it had forgotten a revocation")
            self._apply_hold(restores.recount())
        if served.moved and request.kind == MessageKind.CHUNKS:
            self.storage_error = None
        return served

    def incomplete(self, flow: OpenFlow) -> None:
        erase_late_work(self.host, flow)

    def has_trimmed(self, flow: OpenFlow, node: bytes) -> bool:
        if (late := LateNodes(self.host, flow)).is_late(node):
            raise late_error(flow.name)
        return late.was_trimmed(node)

    def fetch_trimmed(self, flow: OpenFlow, error: Trimmed, attempt: int) -> None:
        raise Evicted(f"{error}: `flowstate cloud late --bring-in` loads it from an archive or an export") from error

    def flow_removed(self, name: str) -> None:
        for table in "marks", "trimmed", "late":
            self.host.database.run(f"DELETE FROM {table} WHERE flow = ?", self.host.store.number_of(name))
        remove_from_feed(self.host, name)
        self._events.forget(name)
        self._digests.clear()
        self.responder.scopes.clear()  # they list followed names, and devices send them again

    def writing(self, name: str) -> None:
        self._events.wrote(name)
        self.watchers.wake()
        self.restores.committed()

    @property
    def is_holding(self) -> bool:
        """Whether it withholds data after a restore."""
        return self.responder.hold is not None

    def refuse(self, request: Message, error: FlowStateError) -> Outgoing:
        """The refusal of a request that was not handled."""
        return self.responder.answer(request, error)

    def _count_refusal(self, error: FlowStateError | None) -> None:
        self.counts["refusals"] += error is not None
        # A server that was away is asked again by the health check, which need not wait for a device to write.
        if isinstance(error, StorageError if self.server is None else DiskFull):
            self.storage_error = error

    def await_standbys(self) -> None:
        if self.server is not None:
            self.server.await_standbys()

    def _reconnected(self) -> None:
        log.info("connected to %s again", self.host.database.path)
        self._events.reset()
        self.restores.reconnected()
        self._drop_caches()

    def _drop_caches(self) -> None:
        """The database may hold less than it did."""
        self._changed.reset()
        self.membership.forget()
        self.host.drop_caches()

    def _enrol(self, request: Message) -> bodies.EnrolReply:
        body = bodies.EnrolRequest.read(request.body())
        certificate = self.membership.enrol(request.sender, body, self._environment.clock())
        self.restores.committed()
        name, key = certificate.name, certificate.key.hex()[:12]
        log.info("enrolled %r with key %s, for %s", name, key, list(certificate.write), extra={"device": name})
        return bodies.EnrolReply(certificate.sealed)

    def _reported(self, device: Certificate, report: bodies.DeviceReport) -> bool:
        cloned, shown = self.contacts.report(device.key, report, self._environment.clock())
        if shown:
            log.warning("the key of %r writes from two places: the device was cloned, or its key stolen", device.name)
        return cloned

    def _committed(self, device: Certificate, served: Served) -> None:
        if served.moved:
            self.restores.committed()
            self.watchers.wake()
        for arrival in (arrivals := served.arrivals):
            about = {"device": device.name, "flow": arrival.flow, "nodes": arrival.new_nodes}
            if arrival.error is not None and not isinstance(arrival.error, Withheld):
                log.warning("refused flow %r from %r: %s", arrival.flow, device.name, arrival.error, extra=about)
            self._count_refusal(arrival.error)
            if arrival.new_nodes:
                self.storage_error = None
                self.counts["nodes"] += arrival.new_nodes
                self.ahead.note(arrival.flow, arrival.new_nodes)
                log.debug("committed %d nodes of %r from %r", arrival.new_nodes, arrival.flow, device.name, extra=about)
        held = (run for one in arrivals if one.flow != FLEET_FLOW for run in one.parcel.runs[: len(one.ends)])
        self.contacts.delivered(device.key, sum(len(run.steps) for run in held))


def open_server(url: str, held: Keys, durability: str, environment: Environment, **options: Any) -> PostgresDatabase:
    address = parse_database_url(url)
    from .postgres.database import PostgresDatabase

    fleet = Signer(held.seed).key
    return PostgresDatabase(
        address, fleet, CLOUD_MIGRATIONS, durability, environment, held.vault(), triggers=postgres_triggers(), **options
    )
