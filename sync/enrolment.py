"""A device's side of enrolment: it shows an invitation and gets a certificate. No I/O."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..proto.errors import ForgedMessage
from ..proto.identity import Certificate, Signer, read_certificate
from ..proto.invitations import ENROLMENT, Invitation
from ..proto.messages import MessageKind
from ..proto.packing import fields, pack
from .requester import Request, Requester, is_passing


class Enrolment(Requester):
    def __init__(self, signer: Signer, invitation: Invitation, name: str, random: Callable[[int], bytes]) -> None:
        super().__init__(signer, invitation.fleet, b"", random)
        self.certificate: Certificate | None = None
        self._body = [invitation.grant, name, Signer(invitation.seed).sign(ENROLMENT, pack([signer.key, name]))]

    def finished(self) -> bool:
        return self.certificate is not None or (self.error is not None and not is_passing(self.error))

    def _next_request(self, now: float) -> Request | None:
        return None if self.finished() else Request(MessageKind.ENROL, self._body, self._enrolled)

    def _enrolled(self, body: Any, now: float) -> None:
        certificate = read_certificate(self._fleet, fields(body, "an enrolment", bytes)[0])
        if certificate.key != self._signer.key:
            raise ForgedMessage("the aggregator certified another key")
        self.certificate = certificate
