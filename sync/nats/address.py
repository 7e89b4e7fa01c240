"""Broker URLs. Credentials are split off here, so that nothing which is printed later can hold them."""

from __future__ import annotations

import base64
import json
import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from ...proto.errors import UsageError

DEFAULT_PORT = 4222
_WEBSOCKET_PORTS = {"ws": 80, "wss": 443}
MAX_ADDRESSES = 16
MAX_URL_CHARS = 8192
_MAX_CA_FILE_BYTES = 1 << 20

_ADDRESS = re.compile(
    r"(?:(?P<scheme>nats|tls|wss?)://)?"
    r"(?:(?P<user>[^\s:/]+)(?::(?P<password>(?!//)\S*))?@)?"
    r"(?P<host>\[[0-9a-f:.]+(?:%\w+)?\]|(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)"
    r"(?::(?P<port>[0-9]{1,5}))?"
    r"(?P<path>/[a-z0-9_.~%/-]*)?",
    re.IGNORECASE,
)
_CA = re.compile(r"[?&]ca=([^@]*)\Z")
_TLS_FIRST = "?tls_first"
_EMBEDDED = re.compile(r"MI[\w-]{200,}=*\s*")
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----")
_FORM = (
    "write nats://, tls://, ws:// or wss:// and HOST:PORT, with commas between several, and %2C for a comma in a "
    "password; it may end in ?tls_first, ?ca=… or ?tls_first&ca=…"
)


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int
    user: str | None = field(default=None, repr=False)
    """Without a password, this is a token."""
    password: str | None = field(default=None, repr=False)
    ca: bytes | None = field(default=None, repr=False)
    """The certificates, in DER, that alone are trusted for this broker."""
    path: str = ""
    """Of a WebSocket."""
    tls_first: bool = False
    """Whether TLS starts before the server's greeting."""

    @property
    def is_websocket(self) -> bool:
        return self.scheme in _WEBSOCKET_PORTS

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"


def parse_url(url: str) -> list[Address]:
    """The brokers that `url` lists. The UsageError never quotes it: a mistyped URL may still hold a password."""
    if not isinstance(url, str) or len(url) > MAX_URL_CHARS:
        raise UsageError(f"a NATS URL is text of at most {MAX_URL_CHARS} characters: {_FORM}")
    ca = None
    if match := _CA.search(url):
        url, ca = url[: match.start()], _read_ca(match[1].strip())
    tls_first = url.rstrip().endswith(_TLS_FIRST)
    url = url.rstrip().removesuffix(_TLS_FIRST)
    parts = [part.strip() for part in url.split(",")]
    if len(parts) > MAX_ADDRESSES:
        raise UsageError(f"a NATS URL lists at most {MAX_ADDRESSES} brokers")
    addresses: list[Address] = []
    for part in parts:
        match = _ADDRESS.fullmatch(part)
        # "nats://user:12,34@host" is one broker with a comma in its password, and must not be read as two.
        if match is None or (addresses and match["user"] and not match["scheme"]):
            raise UsageError(f"the NATS URL is not valid: {_FORM}")
        scheme, path = (match["scheme"] or "nats").lower(), "" if match["path"] == "/" else match["path"] or ""
        is_websocket = scheme in _WEBSOCKET_PORTS
        if path and not is_websocket:
            raise UsageError("the NATS URL is not valid: only ws:// and wss:// take a path")
        if ca or tls_first:
            scheme = "wss" if is_websocket else "tls"
        port = int(match["port"] or _WEBSOCKET_PORTS.get(scheme, DEFAULT_PORT))
        if not 0 < port < 65536:
            raise UsageError("the NATS URL is not valid: its port must be between 1 and 65535")
        user, password = (None if text is None else unquote(text) for text in match.group("user", "password"))
        host = match["host"].strip("[]")
        addresses.append(Address(scheme, host, port, user, password, ca, path, tls_first and not is_websocket))
    return addresses


def _read_ca(text: str) -> bytes:
    import ssl

    try:
        ca = base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=ca)
    except (ValueError, ssl.SSLError):
        raise UsageError("the NATS URL is not valid: ?ca= comes last, with a certificate's DER in base64url") from None
    return ca


def embed_ca(url: str) -> str:
    """Replace the file in a closing ?ca=FILE with its certificates. Only for what a user typed, never for a token."""
    start, found, name = url.rpartition("&ca=" if f"{_TLS_FIRST}&ca=" in url else "?ca=")
    if not found or _EMBEDDED.fullmatch(name) or ("@" in name and not name.startswith(("/", "."))):
        return url  # an "@" ends a password
    try:
        with open(os.path.expanduser(name), "rb") as file:
            data = file.read(_MAX_CA_FILE_BYTES)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the NATS URL's ?ca= file: {getattr(error, 'strerror', error)}") from None
    text = data.decode(json.detect_encoding(data), "replace")
    try:
        ca = b"".join(map(base64.b64decode, _PEM.findall(text))) or data
        _read_ca(encoded := base64.urlsafe_b64encode(ca).decode().rstrip("="))
    except (ValueError, UsageError):
        raise UsageError("the NATS URL's ?ca= file holds no certificate in PEM or DER") from None
    if len(url := start + found + encoded) > MAX_URL_CHARS:
        raise UsageError("the NATS URL's ?ca= file is too large for a token: keep only the broker's own authority")
    return url


def check_url(url: str) -> None:
    """Raise UsageError unless `url` is a comma-separated list of [scheme://][user:password@|token@]host[:port]."""
    parse_url(url)


def redact(url: str) -> str:
    """`url` without its credentials, fit to print."""
    try:
        return ",".join(map(str, parse_url(url)))
    except UsageError:
        return "(an invalid URL)"
