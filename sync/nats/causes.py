"""Why a connection failed, in words that say what to change."""

from __future__ import annotations

import os
import socket
import ssl
import time
from collections.abc import Mapping
from typing import Any

from nats import errors as nats_errors

from ...proto.errors import NetworkError
from .address import Address
from .credentials import CERT_VARIABLE, CREDS_VARIABLE, KEY_VARIABLE, CredentialFiles

REFUSED = "authorization violation"
UNLISTED = (
    "it does not list this key, which was revoked, has expired, or is newer than the broker's logins "
    f"(a broker that takes .creds files needs {CREDS_VARIABLE})"
)
_CERTIFICATE_ALERTS = "CERTIFICATE", "UNKNOWN_CA"


def describe(error: BaseException | None) -> str:
    if error is None or isinstance(error, nats_errors.UnexpectedEOF):
        return "the connection was closed"
    if isinstance(error, ssl.SSLCertVerificationError):
        error = NetworkError(f"certificate verify failed: {error.verify_message}")
    if isinstance(error, OSError) and not isinstance(error, ssl.SSLError | socket.gaierror) and error.errno:
        return os.strerror(error.errno).lower()
    text = str(error).removeprefix("nats: ").strip("'") or type(error).__name__
    return "".join(c if c.isprintable() else "?" for c in text[:400])  # part of it is the server's


def why_refused(address: Address, files: CredentialFiles, greeting: Mapping[str, Any], expires_s: float) -> str:
    """The server gives one answer to every login that it does not take. `greeting` shows which kinds it knows."""
    if address.user is not None:
        return f"it does not take the {'token' if address.password is None else 'user and password'} in the URL"
    if "nonce" not in greeting:
        unmapped = f", or has no user for the certificate in {files.certificate}" if files.certificate else ""
        return f"it wants a login in the URL, as user:password@ or token@{unmapped}"
    if files.creds is None:
        return UNLISTED
    if 0 < expires_s < time.time():
        return f"the credentials in {files.creds} have expired"
    return f"it does not take the credentials in {files.creds}: they are revoked, or of an account that it lacks"


def why_not_opened(error: BaseException, address: Address, files: CredentialFiles, demands_certificate: bool) -> str:
    """With `demands_certificate` a hang-up counts as its refusal, since the reset can overtake TLS's alert."""
    reason = getattr(error, "reason", None) or "" if isinstance(error, ssl.SSLError) else ""
    is_alert = "ALERT" in reason and any(word in reason for word in _CERTIFICATE_ALERTS)
    if is_alert or (demands_certificate and isinstance(error, ConnectionError)):
        if files.certificate is None:
            return f"it demands a client certificate: set {CERT_VARIABLE} and {KEY_VARIABLE}"
        return f"it does not accept the client certificate in {files.certificate}: it has expired, or is of another CA"
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return f"it does not start with TLS: {'leave out ?tls_first' if address.tls_first else 'check the port'}"
    return describe(error)
