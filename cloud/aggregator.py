"""The aggregator without its network: messages in, messages out."""

from __future__ import annotations

import json
import logging
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from ..proto import messages
from ..proto.errors import (
    Corrupted,
    FlowStateError,
    ForgedMessage,
    InvalidValue,
    LimitExceeded,
    MalformedMessage,
    ReplayedMessage,
    StorageError,
    UnknownFlow,
    UpgradeRequired,
    UsageError,
)
from ..proto.identity import Certificate, Signer, read_certificate
from ..proto.invitations import Grant, Invitation
from ..proto.limits import FORMAT_VERSION, MAX_PATTERNS
from ..proto.messages import LINK_BYTES, REQUEST_ID_BYTES, Message, MessageKind
from ..proto.names import MAIN, check_name
from ..proto.packing import fields
from ..sync import files
from ..sync.broker_address import check_url
from ..sync.database import Database
from ..sync.environment import Environment
from ..sync.inventory import Inventory
from ..sync.reader import FlowReader
from ..sync.responder import answer_compare, answer_exchange
from ..sync.schema import SCHEMA
from ..sync.store import Store
from ..sync.verification import verify_store
from .followers import SCOPES_TABLE, Followers, Listener, Scope
from .membership import ENROLMENTS_TABLE, enrol

log = logging.getLogger("flowstate.cloud")

Outgoing = tuple[str, bytes]
_KEY_FILE, _SETTINGS_FILE = "fleet.key", "fleet.json"
_REMEMBERED_REQUESTS = 65_536


class Aggregator:
    """A fleet's folder: its key, its settings and its node store. Threads may share it, and processes the folder.

    The key is the fleet. A database that is lost or restored is filled again by the devices.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        durability: Literal["full", "normal"] = "full",
        environment: Environment | None = None,
    ) -> None:
        folder = Path(path).expanduser().absolute()
        if not os.path.isfile(folder / _KEY_FILE):
            raise UsageError(f"there is no fleet in {folder}: create one with `flowstate cloud init`")
        self.nats, self.managed = _read_settings(folder / _SETTINGS_FILE)
        self._environment = environment or Environment()
        self._signer = Signer(files.read_key(folder / _KEY_FILE))
        self._store = Store(Database(folder, (*SCHEMA, SCOPES_TABLE, ENROLMENTS_TABLE), durability, self._environment))
        self._followers = Followers(self._store.database)
        self._answered: dict[bytes, None] = {}
        self.storage_error: StorageError | None = None
        """The latest failure of the disk, until nodes are committed again."""
        self.fleet = self._signer.key.hex()
        self.subject = messages.request_subject(self._signer.key)
        self.database_path = self._store.database.path

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        nats: str,
        *,
        managed: bool = False,
        durability: Literal["full", "normal"] = "full",
        environment: Environment | None = None,
    ) -> Aggregator:
        """Make a new fleet. `nats` goes into its tokens; if it is `managed`, serving starts that broker."""
        folder = Path(path).expanduser().absolute()
        check_url(nats)
        if os.path.exists(folder / "device.key"):
            raise UsageError(f"{folder} is a device's folder: choose another for the aggregator")
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise files.disk_error(error, f"create {folder}") from error
        taken = UsageError(f"{folder} holds a fleet already")
        if any(os.path.exists(folder / name) for name in (_KEY_FILE, "flowstate.db")):
            raise taken
        (folder / _SETTINGS_FILE).unlink(missing_ok=True)  # left by an attempt that never got as far as the key
        settings = json.dumps({"format": FORMAT_VERSION, "nats": nats, "managed": managed}, indent=2) + "\n"
        files.create_once(folder / _SETTINGS_FILE, settings.encode())
        if not files.create_key(folder / _KEY_FILE, (environment or Environment()).random(32)):
            raise taken
        return cls(folder, durability=durability, environment=environment)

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
        if type(uses) is not int or not 0 < uses < 1 << 32 or not 0 < expires_s < 1 << 40:
            raise InvalidValue("an invitation needs at least one use, and a lifetime above zero and finite")
        check_url(nats := nats or self.nats)
        seed, expires = self._environment.random(32), math.ceil(self._environment.clock() + expires_s)
        grant = Grant(Signer(seed).key, patterns, bool(may_erase), uses, expires)
        return Invitation(self._signer.key, nats, seed, grant.seal(self._signer)).to_token()

    def flows(self) -> list[str]:
        return self._store.names()

    def flow(self, name: str, branch: str = MAIN) -> FlowReader:
        """A flow for reading, as a device would see it. Raises UnknownFlow."""
        flow = self._store.find(check_name(name, "flow name"))
        if flow is None or (branch != MAIN and branch not in flow.branches()):
            raise UnknownFlow(
                f"there is no flow {name!r} here" if flow is None else f"{name!r} has no branch {branch!r}"
            )
        return FlowReader(self._store, flow, branch)

    def devices(self) -> list[Certificate]:
        keys = self._store.database.rows("SELECT DISTINCT key FROM certificates")
        newest = (self._store.certificates(self._signer.key, key)[0] for (key,) in keys)
        return sorted(newest, key=lambda certificate: (certificate.name, certificate.key))

    def verify(self) -> int:
        """Check all that is stored. Returns the number of nodes; raises Corrupted, naming the node."""
        return verify_store(self._store, self._signer.key, None)

    def announce(self) -> list[Outgoing]:
        """What to publish on reaching the broker, so that live devices register again."""
        fleet = self._signer.key
        return [(messages.broadcast_subject(fleet), self._seal(MessageKind.ANNOUNCE, fleet, bytes(LINK_BYTES), []))]

    def handle(self, data: bytes) -> list[Outgoing]:
        """Take one request, commit what it brings, and return the subjects and messages to publish.

        Raises PeerError for a message that deserves no answer: malformed, forged or replayed.
        """
        request = messages.open_message(data, self._signer.key, self._signer.key)
        if request.kind not in (MessageKind.ENROL, MessageKind.FOLLOW, MessageKind.COMPARE, MessageKind.EXCHANGE):
            raise MalformedMessage(f"a message of kind {request.kind} is not a request")
        notices: list[Outgoing] = []
        who = request.sender.hex()[:12]
        with self._store.database.lock:
            self._refuse_replay(request)
            try:
                if request.kind == MessageKind.ENROL:
                    body = self._enrol(request)
                else:
                    device = self._member(request)
                    who = repr(device.name)
                    body = self._serve(request, device, notices)
                reply = self._seal(MessageKind.REPLY, request.sender, request.link, body, request.request)
            except FlowStateError as error:
                self._note(error)
                log.warning("refused a request from %s: %s", who, error)
                reply = self._seal(
                    MessageKind.REFUSAL, request.sender, request.link, messages.refusal(error), request.request
                )
        return [*notices, (messages.inbox_subject(self._signer.key, request.sender, request.link), reply)]

    def close(self) -> None:
        self._store.database.close()

    def __enter__(self) -> Aggregator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _note(self, error: FlowStateError | None) -> None:
        if isinstance(error, StorageError):
            self.storage_error = error

    def _refuse_replay(self, request: Message) -> None:
        """Requests are idempotent, so one too old to be remembered does no harm."""
        key = request.sender[:8] + request.request
        if key in self._answered:
            raise ReplayedMessage(f"a request from {request.sender.hex()[:12]} came twice, or was replayed")
        self._answered[key] = None
        if len(self._answered) > _REMEMBERED_REQUESTS:
            self._answered = dict.fromkeys(list(self._answered)[_REMEMBERED_REQUESTS // 2 :])

    def _enrol(self, request: Message) -> list[Any]:
        certificate = enrol(self._store, self._signer, request.sender, request.body(), self._environment.clock())
        log.info(
            "enrolled %r with key %s, for %s", certificate.name, certificate.key.hex()[:12], list(certificate.write)
        )
        return [certificate.sealed]

    def _member(self, request: Message) -> Certificate:
        certificate = read_certificate(self._signer.key, request.certificate)
        if certificate.key != request.sender:
            raise ForgedMessage("the certificate belongs to another key")
        self._store.add_certificate(certificate)
        return certificate

    def _serve(self, request: Message, device: Certificate, notices: list[Outgoing]) -> list[Any]:
        if request.kind == MessageKind.FOLLOW:
            scope_id, live, added = fields(request.body(), "a request to follow", bytes, bool, list)
            scope = self._followers.extend(device.key, scope_id, added)
            self._listen(request, device, scope, live)
            return [scope is not None]
        if request.kind == MessageKind.COMPARE:
            scope_id, live, room_bytes, ranges = fields(request.body(), "a comparison", bytes, bool, int, list)
            scope = self._followers.scope(device.key, scope_id)
            self._listen(request, device, scope, live)
            if scope is None:
                return [False, []]
            digests = self._store.digests(None if scope.patterns else scope.names)
            followed = {
                name: digest for name, digest in digests.items() if scope.covers(name) and device.may_read(name)
            }
            return [True, answer_compare(Inventory(followed), room_bytes, ranges)]
        replies, arrivals = answer_exchange(self._store, self._signer, device, request.body())
        for arrival in arrivals:
            if arrival.error is not None:
                log.warning("refused flow %r from %r: %s", arrival.flow, device.name, arrival.error)
            self._note(arrival.error)
            if arrival.new_nodes:
                self.storage_error = None
                log.debug("committed %d nodes of %r from %r", arrival.new_nodes, arrival.flow, device.name)
        if moved := [arrival.flow for arrival in arrivals if arrival.new_nodes]:
            for listener, flows in self._followers.to_tell(moved, self._environment.clock()):
                key, link = listener.certificate.key, listener.link
                if (key, link) != (request.sender, request.link):
                    subject = messages.inbox_subject(self._signer.key, key, link)
                    notices.append((subject, self._seal(MessageKind.NOTICE, key, link, flows)))
        return replies

    def _listen(self, request: Message, device: Certificate, scope: Scope | None, live: bool) -> None:
        if live and scope is not None:
            self._followers.listen(Listener(device, request.link, scope, self._environment.clock()))

    def _seal(
        self, kind: MessageKind, receiver: bytes, link: bytes, body: Any, request: bytes = bytes(REQUEST_ID_BYTES)
    ) -> bytes:
        fleet = self._signer.key
        return Message(kind, fleet, receiver, link, request, b"", messages.payload(body)).seal(self._signer, fleet)


def _read_settings(path: Path) -> tuple[str, bool]:
    try:
        settings = json.loads(path.read_bytes())
        if settings["format"] > FORMAT_VERSION:
            raise UpgradeRequired(f"{path} has format {settings['format']}: upgrade FlowState")
        check_url(settings["nats"])
        return settings["nats"], settings["managed"] is True
    except OSError as error:
        raise files.disk_error(error, f"read {path}") from error
    except (ValueError, KeyError, TypeError, UsageError) as error:
        raise Corrupted(f'{path} must be JSON with "format", "nats" and "managed": {error}') from error
