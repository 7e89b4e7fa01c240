"""A device's side of enrolment: it shows an invitation and gets a certificate. No I/O."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...proto.errors import ForgedMessage
from ...proto.identity import Certificate, Signer, read_certificate
from ...proto.invitations import ENROLMENT, SUCCESSION, Invitation
from ...proto.messages import MessageKind, inbox_subject
from ...proto.packing import fields, pack
from .requests import Request, Requester, is_passing


class Enrolment(Requester):
    """`former` is the key that this one replaces under the same name."""

    def __init__(
        self,
        signer: Signer,
        invitation: Invitation,
        name: str,
        random: Callable[[int], bytes],
        former: Signer | None = None,
    ) -> None:
        login = Signer(invitation.seed)
        super().__init__(signer, invitation.fleet, login.key, random)
        self.login, self.broadcast_subject = login, ""
        self.inbox_subject = inbox_subject(invitation.fleet, login.key, self.link)
        self.certificate: Certificate | None = None
        claim = pack([signer.key, name])
        succession = former.key + former.sign(SUCCESSION, invitation.fleet + claim) if former else b""
        self._body = [invitation.grant, name, login.sign(ENROLMENT, claim), succession]

    def finished(self) -> bool:
        return self.certificate is not None or (self.error is not None and not is_passing(self.error))

    def _next_request(self, now: float) -> Request | None:
        return None if self.finished() else Request(MessageKind.ENROL, self._body, self._enrolled)

    def _enrolled(self, body: Any, now: float) -> None:
        certificate = read_certificate(self.fleet, fields(body, "an enrolment", bytes)[0])
        if certificate.key != self._signer.key:
            raise ForgedMessage("the aggregator certified another key")
        self.certificate = certificate
