"""Who may use the inspector.

The token travels in the Authorization header alone, never in a cookie or a URL that is sent. A browser adds it to no
other site's request, and it cannot reach an access log.
"""

from __future__ import annotations

import ipaddress
import json
import os
import re
import secrets
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..cloud.serving.bearer import bears_token
from ..proto.errors import UsageError
from ..sync.storage.folder import files

TOKEN_FILE = "inspector.token"
TOKEN_VARIABLE = "FLOWSTATE_INSPECTOR_TOKEN"
HOSTS_VARIABLE = "FLOWSTATE_INSPECTOR_HOSTS"
MAX_BODY_BYTES = 1 << 20

_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]{16,256}")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::[0-9]*)?")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


def load_token(path: str | os.PathLike[str]) -> str:
    """FLOWSTATE_INSPECTOR_TOKEN, or else the folder's token, which is made on first use and only its owner can read."""
    if given := os.environ.get(TOKEN_VARIABLE, "").strip():
        return check_token(given, TOKEN_VARIABLE)
    file = files.folder_path(path) / TOKEN_FILE
    if not os.path.exists(file):
        files.create_once(file, secrets.token_urlsafe(32).encode() + b"\n")
    try:
        data = file.read_bytes()
    except OSError as error:
        raise files.disk_error(error, f"read {file}") from error
    return check_token(data.decode(json.detect_encoding(data), "replace").strip(), str(file))


def check_token(token: str, source: str) -> str:
    if not isinstance(token, str) or not _TOKEN.fullmatch(token):
        raise UsageError(f"{source} must be 16 to 256 letters, digits or any of ._~+/=-")
    return token


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


class Guard:
    """Requires the token for all but the page's own files, and adds security headers to every reply."""

    def __init__(self, app: ASGIApp, token: str, hosts: Iterable[str]) -> None:
        self._app = app
        self._token = token
        listed = [*hosts, *os.environ.get(HOSTS_VARIABLE, "").split(",")]
        self._hosts = {"localhost", *(host.strip().lower() for host in listed)} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        public = path in ("/", "/healthz") or path.startswith("/static/")

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = (b"cache-control", b"no-cache" if public else b"no-store")
                message["headers"] = [*message.get("headers", ()), *_HEADERS, caching]
            await send(message)

        app = self._app
        if refusal := self._refusal(scope, public):
            status, kind, text = refusal
            challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            app = JSONResponse({"error": kind, "message": text}, status, challenge)
        await app(scope, receive, send_guarded)

    def _refusal(self, scope: Scope, public: bool) -> tuple[int, str, str] | None:
        headers = Headers(scope=scope)
        if not self._is_allowed_host(scope, headers.get("host", "")):
            return 421, "UnknownHost", f"use localhost or an IP address, or list this host's name in {HOSTS_VARIABLE}"
        if public:
            return None
        if _from_another_site(headers):
            return 403, "CrossSite", "pages of other sites may not use this API"
        if not bears_token(headers.get("authorization"), self._token):
            return (
                401,
                "Unauthorized",
                "send `Authorization: Bearer TOKEN`; `flowstate ui DIR --token` prints the token",
            )
        length = headers.get("content-length", "0")
        if "transfer-encoding" in headers or not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            return 413, "LimitExceeded", f"a request's body needs a Content-Length of at most {MAX_BODY_BYTES} bytes"
        return None

    def _is_allowed_host(self, scope: Scope, host: str) -> bool:
        """An unknown name that resolves to loopback is DNS rebinding. On other addresses, any name may be ours."""
        local = _address((scope.get("server") or [""])[0])
        if local is None or not local.is_loopback:
            return True
        match = _HOST.fullmatch(host.lower())
        return match is not None and (match[2] in self._hosts or _address(match[1] or match[2]) is not None)


def _from_another_site(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower()
