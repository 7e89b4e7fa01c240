"""Broker URLs. Credentials are split off here, so that nothing which is printed later can hold them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from ..proto.errors import UsageError

DEFAULT_PORT = 4222
MAX_ADDRESSES = 16
MAX_URL_CHARS = 8192

_ADDRESS = re.compile(
    r"(?:(?P<scheme>nats|tls)://)?"
    r"(?:(?P<user>[^\s:/]+)(?::(?P<password>(?!//)\S*))?@)?"
    r"(?P<host>\[[0-9a-f:.]+(?:%\w+)?\]|(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)"
    r"(?::(?P<port>[0-9]{1,5}))?/?",
    re.IGNORECASE,
)
_FORM = "write nats://HOST:PORT or tls://HOST:PORT, with commas between several, and %2C for a comma in a password"


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int
    user: str | None = field(default=None, repr=False)
    """Without a password, this is a token."""
    password: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


def parse_url(url: str) -> list[Address]:
    """The brokers that `url` lists. The UsageError never quotes it: a mistyped URL may still hold a password."""
    if not isinstance(url, str) or len(url) > MAX_URL_CHARS:
        raise UsageError(f"a NATS URL is text of at most {MAX_URL_CHARS} characters: {_FORM}")
    parts = [part.strip() for part in url.split(",")]
    if len(parts) > MAX_ADDRESSES:
        raise UsageError(f"a NATS URL lists at most {MAX_ADDRESSES} brokers")
    addresses: list[Address] = []
    for part in parts:
        match = _ADDRESS.fullmatch(part)
        # "nats://user:12,34@host" is one broker with a comma in its password, and must not be read as two.
        if match is None or (addresses and match["user"] and not match["scheme"]):
            raise UsageError(f"the NATS URL is not valid: {_FORM}")
        port = int(match["port"] or DEFAULT_PORT)
        if not 0 < port < 65536:
            raise UsageError("the NATS URL is not valid: its port must be between 1 and 65535")
        user, password = (None if text is None else unquote(text) for text in match.group("user", "password"))
        addresses.append(Address((match["scheme"] or "nats").lower(), match["host"].strip("[]"), port, user, password))
    return addresses


def check_url(url: str) -> None:
    """Raise UsageError unless `url` is a comma-separated list of [nats://|tls://][user:password@|token@]host[:port]."""
    parse_url(url)


def redact(url: str) -> str:
    """`url` without its credentials, fit to print."""
    try:
        return ",".join(map(str, parse_url(url)))
    except UsageError:
        return "(an invalid URL)"
