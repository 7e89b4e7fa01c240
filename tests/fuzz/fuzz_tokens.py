"""Invitation tokens: as text, behind their checksum, and behind the signature of their grant."""

import base64
from hashlib import sha256

from fuzz_mutations import pack

from flowstate.proto.identity import Signer
from flowstate.proto.invitations import GRANT, Grant, Invitation
from flowstate.sync.nats.address import check_url, redact

FLEET, SEED = Signer(bytes(32)), bytes(range(32))
TEXT, CONTENT, GRANTED, ADDRESS = range(4)
URLS = ["nats://127.0.0.1:4222", "tls://user:pass%20word@broker.example:4222", "nats://[::1]"]
URLS += ["a:1,b:2", "tls://broker.example?ca=MIIBAA"]


def token_of(data):
    return "fs1_" + base64.urlsafe_b64encode(data + sha256(data).digest()[:4]).decode().rstrip("=")


class Target:
    def __init__(self, folder):
        self._grant = grant = Grant(Signer(SEED).key, ("trip/*", "x"), True, 3, 2**33).seal(FLEET)
        content = pack([FLEET.key, URLS[0], SEED, grant])
        self.seeds = [(TEXT, token_of(content).encode()), (CONTENT, content), (GRANTED, grant[:-64])]
        self.seeds += [(ADDRESS, url.encode()) for url in URLS]

    def run(self, mode, data):
        text = data.decode(errors="surrogateescape")
        if mode == CONTENT:
            text = token_of(data)
        elif mode == GRANTED:
            text = token_of(pack([FLEET.key, URLS[0], SEED, data + FLEET.sign(GRANT, data)]))
        elif mode == ADDRESS:
            text = token_of(pack([FLEET.key, text, SEED, self._grant]))
        invitation = Invitation.from_token(text)
        assert Invitation.from_token(invitation.to_token()) == invitation
        redact(invitation.nats)
        check_url(invitation.nats)  # it only parses: nothing here connects

    def close(self):
        pass
