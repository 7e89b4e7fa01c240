"""What makes stored bytes tamper-evident, and secret if the folder has a secret. No I/O.

Every use names its place, so a row that is moved or swapped fails like one that was altered.
"""

from __future__ import annotations

import hmac
import os
from hashlib import blake2b

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

TAG_BYTES = 16
_SALT_BYTES = 16
_NONCE = bytes(12)  # each row has a key of its own, so there is no limit to their number


class Vault:
    def __init__(self, key: bytes, encrypts: bool) -> None:
        self.encrypts = encrypts
        self._cipher_key = hmac.digest(key, b"flowstate cipher", "sha256")
        # The mode is part of the key, so plain rows fail in an encrypted folder.
        self._mac = blake2b(key=hmac.digest(key, b"flowstate tags %d" % encrypts, "sha256"), digest_size=TAG_BYTES)

    def tag(self, place: bytes, data: bytes = b"") -> bytes:
        mac = self._mac.copy()
        mac.update(len(place).to_bytes(4) + place + data)
        return mac.digest()

    def seal(self, place: bytes, data: bytes) -> bytes:
        if not self.encrypts:
            return data + self.tag(place, data)
        salt = os.urandom(_SALT_BYTES)
        return salt + self._cipher(salt).encrypt(_NONCE, data, place)

    def open(self, place: bytes, stored: object) -> bytes | None:
        """None if it was not sealed for this place."""
        if type(stored) is not bytes:
            return None
        if not self.encrypts:
            data = stored[:-TAG_BYTES]
            return data if hmac.compare_digest(stored[-TAG_BYTES:], self.tag(place, data)) else None
        try:
            return self._cipher(stored[:_SALT_BYTES]).decrypt(_NONCE, stored[_SALT_BYTES:], place)
        except InvalidTag:
            return None

    def conceal(self, place: bytes, data: bytes) -> bytes:
        """Like `seal`, for what is checked against its own hash anyway."""
        return self.seal(place, data) if self.encrypts else data

    def reveal(self, place: bytes, stored: object) -> bytes | None:
        return self.open(place, stored) if self.encrypts else stored if type(stored) is bytes else None

    def _cipher(self, salt: bytes) -> AESGCM:
        return AESGCM(hmac.digest(self._cipher_key, salt, "sha256"))
