"""Who may open a document. The rules are the inspector's, fitted to a WebSocket.

A browser cannot give a WebSocket a header, and a URL reaches access logs, so its token comes as a subprotocol.
"""

from __future__ import annotations

import hmac
import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import unquote, urlsplit

from starlette.websockets import WebSocket

from ...edge import InvalidValue

PROTOCOL = "flowstate"
_BEARER = "bearer."


class Access:
    def __init__(self, token: str, read_token: str | None, hosts: Iterable[str], origins: Iterable[str]) -> None:
        self._rights = {token: True} if read_token is None else {token: True, read_token: False}
        if not all(isinstance(one, str) and re.fullmatch(r"[!-~]{16,256}", one) for one in self._rights):
            raise InvalidValue("a token must be 16 to 256 ASCII characters without spaces")
        self._hosts = {"localhost", *(host.strip().lower() for host in hosts)}
        self._origins = {origin.lower().removesuffix("/") for origin in origins}
        if isinstance(hosts, str) or not all(re.fullmatch(r"\w+://[^/*\s]+", origin) for origin in self._origins):
            raise InvalidValue("hosts and origins take lists, such as ['robot.example'] and ['http://localhost:5173']")

    def admits_site(self, socket: WebSocket) -> bool:
        """Any page may open a WebSocket to any address, and an unknown name for loopback is DNS rebinding."""
        host, origin = socket.headers.get("host", "").lower(), socket.headers.get("origin")
        if origin is not None and origin.lower() not in self._origins and origin.lower().partition("://")[2] != host:
            return False
        local = _address((socket.scope.get("server") or [""])[0])
        if local is None or not local.is_loopback:
            return True
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return bool(name) and (name in self._hosts or _address(name) is not None)

    def may_write(self, socket: WebSocket) -> bool | None:
        """None if it may not even read."""
        scheme, _, given = socket.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            offered = (one for one in socket.scope.get("subprotocols", ()) if one.startswith(_BEARER))
            given = unquote(next(offered, "").removeprefix(_BEARER))
        for token, writes in self._rights.items():
            if hmac.compare_digest(given.strip().encode(), token.encode()):
                return writes
        return None


def _address(text: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        return getattr(address := ip_address(text), "ipv4_mapped", None) or address
    return None
