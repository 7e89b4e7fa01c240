"""The aggregator without its network: messages in, messages out."""

from __future__ import annotations

import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from ..proto import messages
from ..proto.errors import (
    Corrupted,
    FlowStateError,
    InvalidValue,
    LimitExceeded,
    MalformedMessage,
    StorageError,
    UnknownFlow,
    UpgradeRequired,
    UsageError,
)
from ..proto.identity import Certificate, Signer
from ..proto.invitations import Grant, Invitation
from ..proto.limits import FORMAT_VERSION, MAX_PATTERNS
from ..proto.messages import LINK_BYTES, Message, MessageKind, OtherRevocations
from ..proto.names import FLEET_FLOW, MAIN, check_flow_name, check_name
from ..sync import files, keys
from ..sync.admission import Arrival
from ..sync.authoring import Author
from ..sync.broker_address import check_url
from ..sync.database import Database, check_durability
from ..sync.environment import Environment
from ..sync.keys import Keys, Secret
from ..sync.responder import Outgoing, Responder
from ..sync.schema import SCHEMA
from ..sync.store import Store
from ..sync.vault import Vault
from ..sync.verification import Progress, verify_store
from ..sync.writer import FlowWriter
from .contacts import CONTACTS_TABLE, Contacts
from .membership import MEMBERSHIP_TABLES, Device, Logins, Membership

log = logging.getLogger("flowstate.cloud")

OpenDatabase = Callable[[Path, Sequence[str], str, Environment, Vault], Database]
CLOUD_SCHEMA = (
    *SCHEMA,
    *MEMBERSHIP_TABLES,
    CONTACTS_TABLE,
    "CREATE TABLE moves (number INTEGER PRIMARY KEY, name TEXT NOT NULL)",
)
_KEY_FILE, _SETTINGS_FILE = "fleet.key", "fleet.json"
_KEPT_MOVES = 1024


class Aggregator:
    """A fleet's folder: its key, its settings and its node store. Threads may share it, and processes the folder.

    The key is the fleet. A database that is lost or restored is filled again by the devices.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        durability: Literal["full", "normal"] = "full",
        secret: Secret | None = None,
        environment: Environment | None = None,
        database: OpenDatabase = Database,
    ) -> None:
        folder = files.folder_path(path)
        if not os.path.isfile(folder / _KEY_FILE):
            raise UsageError(f"there is no fleet in {folder}: create one with `flowstate cloud init`")
        self.nats, self.managed = _read_settings(folder / _SETTINGS_FILE)
        self._environment = environment or Environment()
        self.folder = folder
        self._keys = keys.read_keys(folder / _KEY_FILE, keys.load_secret(secret))
        self.login = self._signer = Signer(self._keys.seed)
        opened = database(folder, CLOUD_SCHEMA, durability, self._environment, self._keys.vault())
        self._store = Store(opened, self._signer, self._signer.key)
        self._author = Author(self._store, self._environment)
        self._author.on_write = self._note_move
        self._membership = Membership(self._store, self._author)
        self._contacts = Contacts(opened)
        self._responder = Responder(self._store, self._signer.key, None, self._environment.clock)
        self._responder.on_report, self._responder.on_arrivals = self._reported, self._arrived
        self._moves_seen = 0
        self.storage_error: StorageError | None = None
        """The latest failure of the disk, until nodes are committed again."""
        self.fleet = self._signer.key.hex()
        self.subject = messages.request_subject(self._signer.key)
        self.database_path = opened.path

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
    ) -> Aggregator:
        """Make a new fleet. `nats` goes into its tokens; if it is `managed`, serving starts that broker."""
        folder = files.folder_path(path)
        check_url(nats)
        check_durability(durability)
        secret = keys.load_secret(secret)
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
        if not keys.create_keys(folder / _KEY_FILE, Keys.new((environment or Environment()).random, secret)):
            raise taken
        return cls(folder, durability=durability, secret=secret, environment=environment)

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
        self._membership.invited(grant, self._environment.clock())
        return Invitation(self._signer.key, nats, seed, grant.seal(self._signer)).to_token()

    def flows(self) -> list[str]:
        return self._store.names()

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

    def revoke(self, device: str) -> None:
        """Refuse a device from now on, by its name or key. What it wrote and the aggregator holds stays admitted."""
        with self._store.database.lock:
            for key in self._membership.keys_of(device):
                self._membership.revoke(key)

    def set_aside(self, device: str) -> dict[str, int]:
        """For each flow, how many of a revoked device's nodes have come in since and are not admitted."""
        with self._store.database.lock:
            return self._membership.set_aside(self._membership.keys_of(device))

    def readmit(self, device: str, flows: Iterable[str] | None = None) -> dict[str, int]:
        """Admit the work that `set_aside` lists, its erasures included, and return that list. The key stays revoked."""
        only = None if flows is None else {flows} if isinstance(flows, str) else set(flows)
        with self._store.database.lock:
            counts = self._membership.readmit(self._membership.keys_of(device), only)
        self._store.finish_erasure()
        return counts

    def logins(self) -> Logins:
        with self._store.database.lock:
            return self._membership.logins(self._environment.clock())

    def change_secret(self, secret: Secret) -> None:
        """From now on only this secret opens the folder."""
        self._keys = keys.change_secret(self.folder / _KEY_FILE, self._keys, secret)

    def verify(self, *, progress: Progress | None = None) -> int:
        """Check all that is stored. Returns the number of nodes; raises Corrupted, naming the node."""
        return verify_store(self._store, progress)

    def announce(self) -> list[Outgoing]:
        """What to publish on reaching the broker, so that live devices register again."""
        fleet = self._signer.key
        return [
            (
                messages.broadcast_subject(fleet),
                self._responder.seal(MessageKind.ANNOUNCE, fleet, bytes(LINK_BYTES), []),
            )
        ]

    def poll(self) -> list[Outgoing]:
        """The notices for what was written with the fleet key since the last call, in any process."""
        database = self._store.database
        with database.lock:
            rows = database.rows("SELECT number, name FROM moves WHERE number > ? ORDER BY number", self._moves_seen)
            self._moves_seen = rows[-1][0] if rows else self._moves_seen
            self._store.refresh()
            notices = self._responder.notices(sorted({name for _, name in rows}))
        self._store.finish_erasure(look=True)
        return notices

    def handle(self, data: bytes) -> list[Outgoing]:
        """Take one request, commit what it brings, and return the subjects and messages to publish.

        Raises PeerError for a message that deserves no answer: malformed, forged or replayed.
        """
        request = messages.open_message(data, self._signer.key, self._signer.key)
        if request.kind not in (MessageKind.ENROL, *messages.REQUESTS):
            raise MalformedMessage(f"a message of kind {request.kind} is not a request")
        responder, who, moved = self._responder, request.sender.hex()[:12], list[str]()
        outcome: list[Any] | FlowStateError
        with self._store.database.lock:
            responder.refuse_replay(request)
            try:
                if request.kind == MessageKind.ENROL:
                    outcome = self._enrol(request)
                else:
                    device = responder.member(request)
                    who = repr(device.name)
                    outcome, moved = responder.serve(request, device)
            except FlowStateError as error:
                self._note(outcome := error)
                level = logging.DEBUG if isinstance(error, OtherRevocations) else logging.WARNING
                log.log(level, "refused a request from %s: %s", who, error)
            outgoing = [*responder.notices(moved, request), responder.answer(request, outcome)]
        self._store.finish_erasure()
        return outgoing

    def turn_away(self, request: Message, error: FlowStateError) -> Outgoing:
        """The refusal of a request that was not handled."""
        return self._responder.answer(request, error)

    def close(self) -> None:
        self._store.database.close()

    def __enter__(self) -> Aggregator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _note(self, error: FlowStateError | None) -> None:
        if isinstance(error, StorageError):
            self.storage_error = error

    def _enrol(self, request: Message) -> list[Any]:
        certificate = self._membership.enrol(request.sender, request.body(), self._environment.clock())
        log.info(
            "enrolled %r with key %s, for %s", certificate.name, certificate.key.hex()[:12], list(certificate.write)
        )
        return [certificate.sealed]

    def _reported(self, device: Certificate, report: Any) -> bool:
        cloned, shown = self._contacts.report(device.key, report, self._environment.clock())
        if shown:
            log.warning("the key of %r writes from two places: the device was cloned, or its key stolen", device.name)
        return cloned

    def _arrived(self, device: Certificate, arrivals: list[Arrival]) -> None:
        for arrival in arrivals:
            if arrival.error is not None:
                log.warning("refused flow %r from %r: %s", arrival.flow, device.name, arrival.error)
            self._note(arrival.error)
            if arrival.new_nodes:
                self.storage_error = None
                log.debug("committed %d nodes of %r from %r", arrival.new_nodes, arrival.flow, device.name)
        held = (run for one in arrivals if one.flow != FLEET_FLOW for run in one.parcel.runs[: len(one.ends)])
        self._contacts.delivered(device.key, sum(len(run.steps) for run in held))

    def _note_move(self, flow: str) -> None:
        database = self._store.database
        number = database.next_number("moves")
        database.run("INSERT INTO moves VALUES (?, ?)", number, flow)
        database.run("DELETE FROM moves WHERE number <= ?", number - _KEPT_MOVES)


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
