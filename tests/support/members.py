"""A device with no logic of its own: it signs whatever request a test gives it."""

import os

from flowstate.proto import messages
from flowstate.proto.identity import Signer
from flowstate.proto.invitations import ENROLMENT, Invitation
from flowstate.proto.message_bodies import CompareRequest, EnrolReply, EnrolRequest, Follow, FollowRequest
from flowstate.proto.messages import Message, MessageKind
from flowstate.proto.packing import pack
from flowstate.sync.protocol.scopes import extend_scope


class Member:
    def __init__(self, cloud, signer=None):
        self._cloud, self._fleet = cloud, bytes.fromhex(cloud.fleet)
        self._signer = signer or Signer(os.urandom(32))
        self.key, self.link, self.certificate, self.scope = self._signer.key, os.urandom(8), b"", b""

    @property
    def inbox(self):
        return messages.inbox_subject(self._fleet, self.key, self.link)

    def request(self, kind, body, revocations=b""):
        fields = self.key, self._fleet, self.link, os.urandom(12), self.certificate, messages.payload(body)
        return Message(kind, *fields, revocations).seal(self._signer, self._fleet)

    def open(self, data):
        return messages.open_message(data, self._fleet, self.key)

    def enrolment(self, name, token):
        invitation = Invitation.from_token(token)
        proof = Signer(invitation.seed).sign(ENROLMENT, pack([self.key, name]))
        self.certificate = Signer(invitation.seed).key
        return self.request(MessageKind.ENROL, EnrolRequest(invitation.grant, name, proof, b""))

    def enrol(self, name, **invitation):
        reply = self._cloud.internal.handle(self.enrolment(name, self._cloud.invite(**invitation)))[-1][1]
        self.certificate = EnrolReply.read(self.open(reply).body()).certificate
        return self

    def compare(self):
        return self.request(MessageKind.COMPARE, CompareRequest(self.scope, False, 4096, []))

    def follow(self, *texts):
        """A live request to follow more. A text with a `*` is a pattern."""
        added = [Follow("*" in text, text) for text in texts]
        request = self.request(MessageKind.FOLLOW, FollowRequest(self.scope, True, added))
        self.scope = extend_scope(self.scope, added)
        return request
