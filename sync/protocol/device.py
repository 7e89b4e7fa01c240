"""What a network drives for a device: its enrolment, and then its whole side of sync."""

from __future__ import annotations

from collections.abc import Callable

from ...proto.errors import FlowStateError, ForgedMessage
from ...proto.identity import Certificate, Signer, read_certificate
from ...proto.invitations import ENROLMENT, SUCCESSION, Invitation
from ...proto.message_bodies import EnrolReply, EnrolRequest
from ...proto.messages import LINK_BYTES, MessageKind
from ...proto.packing import pack
from ..environment import Environment
from ..history.port import SyncPort
from .election import Peer
from .pace import Pace
from .peers import Peers
from .requests import Identity, Reply, Request, Requests, is_transient
from .responder import Outgoing
from .session import Session


class Enrolment:
    """Shows an invitation and gets a certificate. A network drives its `requests`.

    `former` is the key that this one replaces under the same name.
    """

    def __init__(
        self, signer: Signer, invitation: Invitation, name: str, random: Callable[[int], bytes], former: Signer | None
    ) -> None:
        login, claim = Signer(invitation.seed), pack([signer.key, name])
        self._identity = Identity(signer, invitation.fleet, login.key, random(LINK_BYTES), login)
        succession = former.key + former.sign(SUCCESSION, invitation.fleet + claim) if former else b""
        self._body = EnrolRequest(invitation.grant, name, login.sign(ENROLMENT, claim), succession)
        self.requests = Requests(self._identity, random, Pace(), self._next_request)
        self.certificate: Certificate | None = None

    def finished(self) -> bool:
        error = self.requests.error
        return self.certificate is not None or (error is not None and not is_transient(error))

    def _next_request(self, now: float) -> Request | None:
        wanted = not self.finished() and not self.requests.is_asking(MessageKind.ENROL)
        return Request(MessageKind.ENROL, self._body, self._on_reply) if wanted else None

    def _on_reply(self, reply: Reply) -> None:
        certificate = read_certificate(self._identity.fleet, EnrolReply.read(reply.body).certificate)
        if certificate.key != self._identity.signer.key:
            raise ForgedMessage("the aggregator certified another key")
        self.certificate = certificate


class DeviceSync:
    """`on_nodes` and `on_outcome` are the `Session`'s. `on_peers` is told the peers' names after every turn."""

    def __init__(
        self,
        port: SyncPort,
        certificate: Certificate,
        environment: Environment,
        pace: Pace,
        on_nodes: Callable[[], None],
        on_outcome: Callable[[FlowStateError | None, bool], None],
        on_peers: Callable[[tuple[str, ...]], None],
    ) -> None:
        self._on_nodes, self._on_peers = on_nodes, on_peers
        self.own = Peer(certificate, environment.random(LINK_BYTES))
        self.session = Session(port, self.own, environment, pace, on_nodes, on_outcome)
        """With the aggregator."""
        self.peers = Peers(port, self.own, environment, self.session, self._on_nodes_from_peer)
        self._requests = requests = self.session.requests
        self.fleet, self.login, self.inbox_subject = requests.fleet, requests.login, requests.inbox_subject
        self.request_subject, self.broadcast_subject = requests.request_subject, requests.broadcast_subject

    @property
    def unanswered(self) -> int:
        return self._requests.unanswered

    @property
    def times_out_at(self) -> float:
        return min(self._requests.times_out_at, self.peers.times_out_at)

    def wrote(self) -> None:
        """Any thread may call it."""
        self.session.state.wrote()
        self.peers.wrote()

    def poll(self, now: float) -> bytes | None:
        return self.session.poll(now)

    def poll_peers(self, now: float) -> list[Outgoing]:
        outgoing = self.peers.poll(now)
        self._on_peers(self.peers.names)
        return outgoing

    def deadline(self) -> float:
        return min(self.session.deadline(), self.peers.deadline())

    def receive(self, data: bytes, now: float) -> None:
        if message := self._requests.open(data):
            (self.session if message.sender == self.fleet else self.peers).take(message, len(data), now)

    def connected(self, now: float) -> None:
        self.session.connected(now)
        self.peers.connected(now)

    def unreachable(self, reason: str, now: float) -> None:
        self._requests.unreachable(reason, now)

    def _on_nodes_from_peer(self) -> None:
        self.wrote()
        self._on_nodes()
