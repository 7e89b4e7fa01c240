"""The aggregator without its network: messages in, messages out."""

from __future__ import annotations

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Literal

from ..proto import bodies, messages
from ..proto.errors import (
    Corrupted,
    DiskFull,
    FlowStateError,
    InvalidValue,
    LimitExceeded,
    Revoked,
    StorageError,
    UnknownFlow,
    UsageError,
)
from ..proto.identity import Certificate, Signer
from ..proto.invitations import Grant, Invitation
from ..proto.limits import MAX_PATTERNS
from ..proto.messages import LINK_BYTES, Message, MessageKind, OtherRevocations, Withheld
from ..proto.names import FLEET_FLOW, MAIN, check_flow_name, check_name
from ..sync.environment import Environment
from ..sync.flow.erase.plan import Erasure, plan_erasure
from ..sync.flow.writer import FlowWriter
from ..sync.history.admission import Arrival
from ..sync.history.authoring import Author
from ..sync.history.erasure import review_unlisted
from ..sync.history.host import Host
from ..sync.history.port import SyncPort
from ..sync.history.verification import Progress, verify_store
from ..sync.nats.address import check_url
from ..sync.protocol.listeners import Listeners
from ..sync.protocol.responder import Hold, Outgoing, Responder, Served
from ..sync.storage import files
from ..sync.storage import key_file as keys
from ..sync.storage.database import check_durability
from ..sync.storage.key_file import Keys, Secret
from ..sync.storage.schema import STORE_1, STORE_2
from ..sync.storage.sqlite import FILE_NAME, SqliteDatabase
from .broker.roster import check_no_roster, start_roster
from .cluster_events import NEWS_TABLES, News
from .device_status import CONTACTS_TABLE, Contacts
from .feed import CHANGES_TABLE, Committed, Feed
from .feed_states import FEED_STATE_TABLES
from .gate import Door, Request
from .lost_records import erase_late_work
from .membership import MEMBERSHIP_TABLES, Device, Logins, Membership, is_whole_key
from .notices import Notices
from .postgres.address import parse_database_url
from .restore_signs import file_identity, forget_progress
from .restores import HELD_UNTIL, LOST, REPORTS_TABLE, Restore, Restores, Standing, set_place
from .settings import DATABASE_VARIABLE, KEY_FILE, SETTINGS_FILE, Settings, read_settings

if TYPE_CHECKING:
    from .postgres.database import PostgresDatabase

log = logging.getLogger("flowstate.cloud")

CLOUD_SCHEMA = (*STORE_1, *MEMBERSHIP_TABLES, CONTACTS_TABLE, *NEWS_TABLES, CHANGES_TABLE)
"""As version 1 has it. Later changes are migrations."""
CLOUD_MIGRATIONS = (CLOUD_SCHEMA, (*STORE_2, *FEED_STATE_TABLES, REPORTS_TABLE))
_CHORES_S = 1.0
_REMINDER_S = 600.0


class Aggregator:
    """A fleet's folder: its key, its settings and its node store. Threads may share it, and processes the folder.

    The key is the fleet. A database that is lost or restored is filled again by the devices, and hands
    nothing out meanwhile: see `restore_status`.
    For a fleet on PostgreSQL, `database`, or else FLOWSTATE_DATABASE, replaces the URL in its settings.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        durability: Literal["full", "normal"] = "full",
        secret: Secret | None = None,
        environment: Environment | None = None,
        database: str | None = None,
    ) -> None:
        self.folder = folder = files.folder_path(path)
        settings = read_settings(folder)
        self.nats, self.managed = settings.nats, settings.managed
        self._environment = environment = environment or Environment()
        self._keys = keys.read_keys(folder / KEY_FILE, keys.load_secret(secret))
        self._signer = Signer(self._keys.seed)
        self._server: PostgresDatabase | None = None
        if settings.database is not None:
            url = (os.environ.get(DATABASE_VARIABLE) or settings.database) if database is None else database
            self._server = _open_server(url, self._keys, durability, environment)
            self._server.on_reconnect = self._reconnected
        elif database is not None:
            raise UsageError(f"{folder} keeps its data in SQLite: move it with `flowstate cloud migrate` first")
        lost = self._server is None and not os.path.exists(folder / FILE_NAME)
        opened = self._server or SqliteDatabase(folder, CLOUD_MIGRATIONS, durability, environment, self._keys.vault())
        self._store = Host(opened, self._signer, self._signer.key)
        self._author = Author(self._store, environment)
        self._membership = Membership(self._store, self._author)
        self._contacts = Contacts(opened)
        self._door = Door(self._signer.key)
        self._listeners, port = Listeners(), SyncPort(self._store, self._signer.key)
        self._responder = Responder(port, self._listeners, environment.clock, on_report=self._reported)
        self._notices = Notices(self._responder, self._listeners)
        self._news = News(opened, self._listeners, environment.random)
        self._author.on_write = self._wrote
        self._store.on_incomplete = partial(erase_late_work, self._store, self._author)
        place = self._server.identity if self._server else lambda: file_identity(opened.path)
        self._restores = Restores(self._store, folder, place, environment)
        self._announced_hold, self._reminded_at = b"", -math.inf
        self._feed = Feed(self._store)
        self._chores_at = -math.inf
        self._counts: Counter[str] = Counter()
        self._storage_error: StorageError | None = None
        """The latest failure of the disk, until nodes or a large value are committed again."""
        self.fleet = self._signer.key.hex()
        self._subject = messages.request_subject(self._signer.key)
        self.database_path = opened.path
        """The file, or the PostgreSQL URL without its login."""
        review_unlisted(self._store)
        if lost:
            set_place(self._store, LOST)

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        nats: str,
        *,
        managed: bool = False,
        durability: Literal["full", "normal"] = "full",
        secret: Secret | None = None,
        environment: Environment | None = None,
        database: str | None = None,
    ) -> Aggregator:
        """Make a new fleet. `nats` goes into its tokens; if it is `managed`, serving starts that broker.

        With `database`, a postgresql:// URL, its data is kept there and not in the folder.
        """
        folder = files.folder_path(path)
        check_url(nats)
        check_durability(durability)
        secret = keys.load_secret(secret)
        if os.path.exists(folder / "device.key"):
            raise UsageError(f"{folder} is a device's folder: choose another for the aggregator")
        taken = UsageError(f"{folder} holds a fleet already")
        if any(os.path.exists(folder / name) for name in (KEY_FILE, "flowstate.db")):
            raise taken
        check_no_roster(folder)
        new = Keys.new((environment or Environment()).random, secret)
        if database is not None:  # first, so that a wrong URL leaves no folder behind
            _open_server(database, new, durability, environment or Environment(), create=True).close()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise files.disk_error(error, f"create {folder}") from error
        (folder / SETTINGS_FILE).unlink(missing_ok=True)  # left by an attempt that never got as far as the key
        files.create_once(folder / SETTINGS_FILE, Settings(nats, bool(managed), database).encode())
        start_roster(folder)
        if not keys.create_keys(folder / KEY_FILE, new):
            raise taken
        forget_progress(folder)
        if database is None:
            files.create_private(str(folder / FILE_NAME))  # or it would count as lost
        aggregator = cls(folder, durability=durability, secret=secret, environment=environment, database=database)
        aggregator._restores.standing()  # which notes the database's place
        return aggregator

    def invite(
        self,
        allow: Iterable[str] = ("*",),
        *,
        uses: int = 1,
        expires_s: float = 7 * 86400,
        may_erase: bool = False,
        nats: str | None = None,
    ) -> str:
        """A token that enrols up to `uses` devices, for the flows that match one of the `allow` globs."""
        patterns = tuple(check_name(one, "pattern") for one in ([allow] if isinstance(allow, str) else allow))
        if not 0 < len(patterns) <= MAX_PATTERNS:
            raise LimitExceeded(f"an invitation takes 1 to {MAX_PATTERNS} patterns")
        lasts = isinstance(expires_s, int | float) and 0 < expires_s < 1 << 40
        if type(uses) is not int or not 0 < uses < 1 << 32 or not lasts:
            raise InvalidValue("an invitation needs at least one use, and a lifetime in seconds, above zero and finite")
        check_url(nats := nats or self.nats)
        seed, expires = self._environment.random(32), math.ceil(self._environment.clock() + expires_s)
        grant = Grant(Signer(seed).key, patterns, bool(may_erase), uses, expires)
        with self._store.database.lock:
            self._restores.standing()  # first, or noticing a restore would void this one too
            self._membership.invited(grant, self._environment.clock())
            self._restores.committed()
        return Invitation(self._signer.key, nats, seed, grant.seal(self._signer)).to_token()

    def flows(self) -> list[str]:
        return self._store.store.names()

    def flow(self, name: str, branch: str = MAIN) -> FlowWriter:
        """A handle on a flow, as a device would see it. It signs with the fleet key. Raises UnknownFlow."""
        with self._store.database.lock:
            flow = self._store.find(check_flow_name(name))
            if flow is None or (branch != MAIN and branch not in flow.branches()):
                raise UnknownFlow(
                    f"there is no flow {name!r} here" if flow is None else f"{name!r} has no branch {branch!r}"
                )
            return FlowWriter(self._store, self._author, flow, branch)

    def devices(self) -> list[Device]:
        with self._store.database.lock:
            return self._membership.devices(self._contacts.all(self._environment.clock()))

    def revoke(self, device: str, *, unseen: bool = False) -> None:
        """Refuse a device from now on, by its name or key. What it wrote and the aggregator holds stays admitted.

        `unseen` is for one that a restore has forgotten: give its whole key, or its name, which none may then have.
        """
        with self._store.database.lock:
            self._restores.standing()
            for key in self._membership.keys_of(device, unseen=unseen):
                self._membership.revoke(key)
            if unseen and not is_whole_key(device):
                self._restores.revoke_name(device)
            self._restores.recount()
            self._restores.count()
            self._await_standbys()

    def set_aside(self, device: str) -> dict[str, int]:
        """For each flow, how many of a revoked device's nodes have come in since and are not admitted."""
        with self._store.database.lock:
            return self._membership.set_aside(self._membership.keys_of(device))

    def erase_missing(self, flow: str, *, dry_run: bool = False) -> Erasure:
        """Give up, for everybody, the flow's records that a revoked key erased and that no device has brought back."""
        host = self._store
        with host.database.write(flows=[flow]):
            if (found := host.find(check_flow_name(flow))) is None:
                raise UnknownFlow(f"there is no flow {flow!r} here")
            erasure, warrants = plan_erasure(host, found, None, None, fetch=False, only_missing=True)
            if warrants and not dry_run:
                self._author.erase(found, MAIN, (), warrants)
        host.cleanup.finish()
        return erasure

    def readmit(self, device: str, flows: Iterable[str] | None = None) -> dict[str, int]:
        """Admit the work that `set_aside` lists, its erasures included, and return that list. The key stays revoked."""
        only = None if flows is None else {flows} if isinstance(flows, str) else set(flows)
        with self._store.database.lock:
            counts = self._membership.readmit(self._membership.keys_of(device), only)
        self._store.cleanup.finish()
        return counts

    def restore_status(self) -> Restore | None:
        """None, unless the database was restored and the aggregator still hands nothing out.

        That lasts until most members have synced, and so brought back the revocations and erasures that they know.
        """
        with self._store.database.lock:
            return self._restores.status()

    def confirm_restore(self) -> None:
        """Hand data out again without waiting for the members. Repeat later revocations and erasures first."""
        with self._store.database.lock:
            self._restores.confirm()

    def change_secret(self, secret: Secret) -> None:
        """From now on only this secret opens the folder."""
        self._keys = keys.change_secret(self.folder / KEY_FILE, self._keys, secret)

    def verify(self, *, progress: Progress | None = None) -> int:
        """Check all that is stored. Returns the number of nodes; raises Corrupted, naming the node."""
        return verify_store(self._store, progress)

    def compact(self) -> None:
        """Give a SQLite file's free pages back, and rewrite it if erased data may linger. Nothing on PostgreSQL."""
        self._store.cleanup.clear_fragments()
        self._store.database.shrink()

    def changes(self, after: str | None = None, *, limit: int = 100) -> list[Committed]:
        """The next nodes of the change feed, from its start or `after` the cursor of one. Empty at its end."""
        return self._feed.page(after, limit)

    def close(self) -> None:
        try:
            with suppress(FlowStateError), self._store.database.lock:
                self._restores.count()
        finally:
            self._store.database.close()

    def __enter__(self) -> Aggregator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # For whatever carries its messages: the service, or the simulator.

    def _logins(self) -> Logins:
        with self._store.database.lock:
            restored_s = self._restores.standing().noticed_s
            return self._membership.logins(self._environment.clock())._replace(restored_s=restored_s)

    def _announce(self) -> list[Outgoing]:
        """What to publish on reaching the broker, so that live devices register again."""
        fleet = self._signer.key
        return [
            (
                messages.broadcast_subject(fleet),
                self._responder.seal(MessageKind.ANNOUNCE, fleet, bytes(LINK_BYTES), bodies.Empty()),
            )
        ]

    def _poll(self) -> list[Outgoing]:
        """The notices for what other aggregators, and any process with the fleet key, have written. Call it often."""
        now, outgoing = self._environment.clock(), []
        chores = not 0 <= now - self._chores_at < _CHORES_S
        try:
            with self._store.database.lock:
                heard = self._news.exchange(now)
                changed = self._watch_hold(now)
                outgoing += self._announce() if heard.missed or changed else []
                if chores or FLEET_FLOW in heard.flows:
                    self._store.refresh()
                    self._listeners.expire(now)
                outgoing += self._notices.at_once(self._to_tell(heard.flows)) + self._notices.next_part(now)
                if heard.flows:
                    self._restores.committed()
                if chores:
                    self._restores.count()
            if chores:
                self._chores_at = now
                self._store.cleanup.finish(look=True)
        except StorageError as error:
            log.warning("%s", error)
        self._counts["notices"] += len(outgoing)
        return outgoing

    def _watch_hold(self, now: float) -> bool:
        """Whether a hold has begun or ended since the last call, so that live devices should compare again."""
        hold = self._heed(self._restores.standing()).hold
        changed, self._announced_hold = hold != self._announced_hold, hold
        if hold and (changed or not 0 <= now - self._reminded_at < _REMINDER_S):
            self._reminded_at = now
            if status := self._restores.status():
                log.warning("%s", status)
            self._restores.recount()  # in case a crash came between a report and its count
        elif changed:
            log.info("the aggregator hands data out again")
        return changed

    def _heed(self, standing: Standing) -> Standing:
        error = Withheld(f"it was restored: {HELD_UNTIL}")
        self._responder.hold = Hold(standing.hold, error) if standing.hold else None
        return standing

    def _to_tell(self, moved: Sequence[str]) -> Sequence[str]:
        """A notice can carry nodes."""
        return [flow for flow in moved if flow == FLEET_FLOW] if self._responder.hold else moved

    def _handle(self, data: bytes) -> list[Outgoing]:
        """Take one request, commit what it brings, and return the subjects and messages to publish.

        Raises PeerError for a message that deserves no answer: malformed, forged or replayed.
        """
        return self._answer(self._door.open(data))

    def _answer(self, admitted: Request) -> list[Outgoing]:
        """`_handle`, for a request that has been through a Door."""
        responder, request, served = self._responder, admitted.message, Served(bodies.Empty())
        outcome: bodies.ReplyBody | FlowStateError
        with self._store.database.lock if self._server is None else self._server.one_request():
            try:
                outcome = (served := self._serve(admitted)).reply
                if request.kind not in (MessageKind.FOLLOW, MessageKind.COMPARE):  # which acknowledge nothing
                    self._await_standbys()
            except FlowStateError as error:
                self._note(outcome := error)
                level = logging.DEBUG if isinstance(error, OtherRevocations) else logging.WARNING
                log.log(level, "refused a request from %r: %s", admitted.name, error, extra={"device": admitted.name})
                if self._server is not None and isinstance(error, StorageError) and not isinstance(error, Corrupted):
                    outcome = StorageError("its database cannot be used right now")  # a device is not told where
            self._news.moved(served.moved)
            notify = self._notices.at_once if self._news.polled else responder.notices
            notices = notify(self._to_tell(served.moved), request, served.arrivals)
            self._counts["notices"] += len(notices)
            outgoing = [*notices, responder.answer(request, outcome)]
        self._store.cleanup.finish()
        return outgoing

    def _serve(self, admitted: Request) -> Served:
        request, restores = admitted.message, self._restores
        standing = self._heed(restores.standing())
        if request.kind == MessageKind.ENROL:
            return Served(self._enrol(request))
        if admitted.account == request.sender and self._membership.has_forgotten(request.sender):
            standing = self._heed(restores.suspect("it had forgotten a device"))
        device = self._responder.member(request)
        if device.name in standing.revoked_names:
            self._membership.revoke(device.key)
            restores.recount()
            raise Revoked(f"the key of {device.name!r} is revoked; its work stays on the device")
        if request.kind == MessageKind.REPORT:
            self._responder.check_revocations(request)
            restores.report(device.key, bodies.RestoreReport.read(request.body()).restore)
            self._heed(restores.recount())
            return Served(bodies.Empty())
        served = self._responder.serve(request, device)
        self._arrived(device, served.arrivals)
        if FLEET_FLOW in served.moved:
            restores.suspect("it had forgotten a revocation")
            self._heed(restores.recount())
        if served.moved:
            restores.committed()
            if request.kind == MessageKind.CHUNKS:
                self._storage_error = None
        return served

    def _wrote(self, flow: str) -> None:
        self._news.wrote(flow)
        self._restores.committed()

    def _read_ahead(self) -> list[Outgoing]:
        """For an idle moment after an answer."""
        self._responder.port.read_ahead()
        return []

    def _turn_away(self, request: Message, error: FlowStateError) -> Outgoing:
        """The refusal of a request that was not handled."""
        return self._responder.answer(request, error)

    def _note(self, error: FlowStateError | None) -> None:
        self._counts["refusals"] += error is not None
        # A server that was away is asked again by the health check, which need not wait for a device to write.
        if isinstance(error, StorageError if self._server is None else DiskFull):
            self._storage_error = error

    def _await_standbys(self) -> None:
        if self._server is not None:
            self._server.await_standbys()

    def _reconnected(self) -> None:
        log.info("connected to %s again", self.database_path)
        self._news.lose_track()
        self._membership.forget()
        self._restores.reconnected()
        self._store.database.on_rollback()

    def _enrol(self, request: Message) -> bodies.EnrolReply:
        body = bodies.EnrolRequest.read(request.body())
        certificate = self._membership.enrol(request.sender, body, self._environment.clock())
        self._restores.committed()
        name, key = certificate.name, certificate.key.hex()[:12]
        log.info("enrolled %r with key %s, for %s", name, key, list(certificate.write), extra={"device": name})
        return bodies.EnrolReply(certificate.sealed)

    def _reported(self, device: Certificate, report: bodies.DeviceReport) -> bool:
        cloned, shown = self._contacts.report(device.key, report, self._environment.clock())
        if shown:
            log.warning("the key of %r writes from two places: the device was cloned, or its key stolen", device.name)
        return cloned

    def _arrived(self, device: Certificate, arrivals: Sequence[Arrival]) -> None:
        for arrival in arrivals:
            about = {"device": device.name, "flow": arrival.flow, "nodes": arrival.new_nodes}
            if arrival.error is not None and not isinstance(arrival.error, Withheld):
                log.warning("refused flow %r from %r: %s", arrival.flow, device.name, arrival.error, extra=about)
            self._note(arrival.error)
            if arrival.new_nodes:
                self._storage_error = None
                self._counts["nodes"] += arrival.new_nodes
                log.debug("committed %d nodes of %r from %r", arrival.new_nodes, arrival.flow, device.name, extra=about)
        held = (run for one in arrivals if one.flow != FLEET_FLOW for run in one.parcel.runs[: len(one.ends)])
        self._contacts.delivered(device.key, sum(len(run.steps) for run in held))


def _open_server(
    url: str, held: Keys, durability: str, environment: Environment, create: bool = False
) -> PostgresDatabase:
    address = parse_database_url(url)
    from .postgres.database import PostgresDatabase

    fleet = Signer(held.seed).key
    return PostgresDatabase(address, fleet, CLOUD_MIGRATIONS, durability, environment, held.vault(), create=create)
