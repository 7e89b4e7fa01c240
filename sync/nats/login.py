"""Logging in to the broker with a FlowState key, which is also an NKey: both are Ed25519."""

from __future__ import annotations

import base64
import binascii
import re
from hashlib import sha256
from typing import NamedTuple

from ...proto.errors import NetworkError
from ...proto.identity import Signer
from .credentials import NO_FILES, CredentialFiles

_USER_PREFIX = bytes([20 << 3])  # "U" in base 32
# The broker chooses these bytes and we sign them bare. Each of our domains holds a space and a NUL, and so does a
# certificate that the fleet key signs.
_NONCE = re.compile(r"[A-Za-z0-9_-]{11,64}")


class Login(NamedTuple):
    signer: Signer
    fleet: bytes
    """A certificate that this key signed is trusted for the broker."""
    files: CredentialFiles = NO_FILES
    """A .creds file among them is used in place of `signer`."""

    @classmethod
    def for_recovery(cls, fleet: bytes, files: CredentialFiles = NO_FILES) -> Login:
        """Anyone who knows the fleet's public key has this one. At most it may publish to the aggregator."""
        return cls(Signer(sha256(b"flowstate recovery login\x00" + fleet).digest()), fleet, files)

    def answer(self, nonce: object) -> bytes:
        if not isinstance(nonce, str) or not _NONCE.fullmatch(nonce):
            raise NetworkError("it asked for the signature of something that is not a nonce")
        return base64.urlsafe_b64encode(self.signer.sign(b"", nonce.encode())).rstrip(b"=")


def nkey(key: bytes) -> str:
    """A public key as nats-server writes a user's."""
    data = _USER_PREFIX + key
    return base64.b32encode(data + binascii.crc_hqx(data, 0).to_bytes(2, "little")).decode()
