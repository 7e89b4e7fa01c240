"""A device's side of enrolment: it shows an invitation and gets a certificate."""

from __future__ import annotations

from collections.abc import Callable

from ...proto.errors import ForgedMessage
from ...proto.identity import Certificate, Signer, read_certificate
from ...proto.invitations import ENROLMENT, SUCCESSION, Invitation
from ...proto.message_bodies import EnrolReply, EnrolRequest
from ...proto.messages import LINK_BYTES, MessageKind
from ...proto.packing import pack
from .pace import Pace
from .requests import Identity, Reply, Request, Requests, is_transient


class Enrolment:
    """A network drives its `requests`. `former` is the key that this one replaces under the same name."""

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
