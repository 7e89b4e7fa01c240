"""The files with which this machine logs in to a broker that has logins of its own: a .creds file, a TLS certificate.

The environment names them. A URL never does: it travels in tokens, which must not choose a device's files.
They are read again for each connection, so a renewed one needs no restart.
"""

from __future__ import annotations

import base64
import binascii
import json
import os
import re
import ssl
from typing import NamedTuple

from ...proto.errors import UsageError
from ...proto.identity import Signer

CREDS_VARIABLE = "FLOWSTATE_NATS_CREDS"
CERT_VARIABLE = "FLOWSTATE_NATS_CERT"
KEY_VARIABLE = "FLOWSTATE_NATS_KEY"
MAX_FILE_BYTES = 1 << 20

_JWT = re.compile(r"BEGIN NATS USER JWT-+\s+(eyJ[\w-]+\.([\w-]+)\.[\w-]+)\s+-+END", re.ASCII)
_USER_SEED = re.compile(r"(?<=\s)SU[A-Z2-7]{56}(?=\s)")
_SECRET = re.compile(r"-----|[A-Za-z0-9]{48}")  # PEM, a seed, a JWT, or any of them in base 64


class UserCredentials(NamedTuple):
    signer: Signer
    jwt: bytes
    expires_s: float
    """0 for never."""


class CredentialFiles(NamedTuple):
    creds: str | None = None
    certificate: str | None = None
    key: str | None = None
    """None if it is in the certificate's file."""

    @classmethod
    def from_environment(cls) -> CredentialFiles:
        """Raises UsageError for a file that cannot be used."""
        names = (os.environ.get(variable) for variable in (CREDS_VARIABLE, CERT_VARIABLE, KEY_VARIABLE))
        files = cls(*(os.path.abspath(os.path.expanduser(name)) if name else None for name in names))
        if files.key and not files.certificate:
            raise UsageError(f"{KEY_VARIABLE} is set without {CERT_VARIABLE}")
        files.user()
        if files.certificate:
            files.load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        return files

    def user(self) -> UserCredentials | None:
        if self.creds is None:
            return None
        data = _read(CREDS_VARIABLE, self.creds)
        text = data.decode(json.detect_encoding(data), "replace")
        jwts, seeds = _JWT.findall(text), _USER_SEED.findall(text)
        if len(jwts) != 1 or len(seeds) != 1:
            raise UsageError(f"{CREDS_VARIABLE}: {self.creds} must hold one user's JWT and seed, as nsc writes them")
        ((jwt, claims),), seed = jwts, base64.b32decode(seeds[0] + "======")
        try:
            if binascii.crc_hqx(seed[:-2], 0).to_bytes(2, "little") != seed[-2:]:
                raise ValueError
            expires_s = float(json.loads(base64.urlsafe_b64decode(claims + "==")).get("exp", 0))
        except (ValueError, TypeError, AttributeError):
            raise UsageError(f"{CREDS_VARIABLE}: the JWT or the seed in {self.creds} is damaged") from None
        return UserCredentials(Signer(seed[2:-2]), jwt.encode(), expires_s)

    def certificate_contents(self) -> tuple[bytes, ...]:
        named = (CERT_VARIABLE, self.certificate), (KEY_VARIABLE, self.key)
        return tuple(_read(variable, path) for variable, path in named if path)

    def load_certificate(self, context: ssl.SSLContext) -> None:
        def refuse_to_ask() -> str:  # OpenSSL would prompt on the terminal
            raise UsageError(f"the key in {key} has a passphrase: remove it with `openssl pkey`")

        if self.certificate is None:
            return
        key = self.key or self.certificate
        self.certificate_contents()  # which names a file that cannot be read
        try:
            context.load_cert_chain(self.certificate, key, refuse_to_ask)
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise UsageError(f"the key in {key} is not that of the certificate in {self.certificate}") from None
            raise UsageError(
                f"{CERT_VARIABLE} must name a certificate, and it or {KEY_VARIABLE} a private key, as PEM in ASCII"
            ) from None


NO_FILES = CredentialFiles()


def _read(variable: str, path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_FILE_BYTES)
    except OSError as error:
        # The value may be the secret itself, pasted in place of a file's name.
        shown = "its value, which must name a file" if _SECRET.search(path) else path
        raise UsageError(f"{variable}: cannot read {shown}: {error.strerror}") from None
