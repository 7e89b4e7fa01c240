"""The text of a nats-server's configuration. No I/O.

Rules:
- Nothing goes in but keys, hashes, numbers, fixed file names, and hosts that `Endpoint` has checked.
- The list of users is never empty, which would admit everyone: the aggregator is always on it. It is a variable from
  another file, so that a missing or empty file is an error as well.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ...proto import messages
from ...proto.errors import UsageError
from ...proto.identity import Signer
from ...proto.limits import MAX_MESSAGE_BYTES
from ...sync.nats.address import parse_url
from ...sync.nats.login import Login, nkey
from .credentials import site_login
from .roster import Roster

HEADER = "# Written by FlowState, which will write it again. Run nats-server in this folder.\n"
LOGINS_FILE, SERVER_PEM, LEAF_PEM, ROUTE_PEM = "logins.conf", "server.pem", "leaves.pem", "routes.pem"
FLEET_CA, CLUSTER_CA = "fleet-ca.pem", "routes-ca.pem"
ROUTE_OFFSET, LEAF_OFFSET = 2000, 3200
"""From the clients' port. They turn 4222 into NATS's usual 6222 and 7422."""
LOGIN_S = 20
"""For TLS and again for the login. The server's own 2 s are too few for a slow link or a storm of reconnects."""

_HOST_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*(?![0-9]+\Z)[a-z0-9_-]{1,63}")  # not a port, or half an IP address


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int

    def __post_init__(self) -> None:
        if "%" in self.host or (self._ip is None and not _HOST_NAME.fullmatch(self.host)):
            raise UsageError(f"{self.host!r} cannot be a broker's host: give a DNS name, or an IP address with no zone")

    @classmethod
    def all_of(cls, url: str) -> list[Endpoint]:
        endpoints = []
        for address in parse_url(url):
            if address.is_websocket or address.tls_first:
                raise UsageError(
                    "FlowState configures a broker for tls:// addresses: give --nats tls://HOST:PORT, and add a "
                    "WebSocket port or handshake_first in a file of your own (docs/operations.md)"
                )
            if address.user is not None:
                raise UsageError("at this broker everyone logs in with their own key: leave the login out of its URL")
            try:
                host = address.host.encode("idna").decode().lower().removesuffix(".")
            except UnicodeError:
                host = address.host
            endpoints.append(cls(host, address.port))
        return list(dict.fromkeys(endpoints))

    @classmethod
    def parse(cls, text: str) -> Endpoint:
        """From HOST or HOST:PORT."""
        try:
            (endpoint,) = cls.all_of(f"nats://{text}")
        except (UsageError, ValueError):
            raise UsageError("an address to listen at is one HOST:PORT, such as 0.0.0.0:4222") from None
        return endpoint

    @property
    def _ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" or (self._ip is not None and self._ip.is_loopback)

    @property
    def is_wildcard(self) -> bool:
        return self._ip is not None and self._ip.is_unspecified

    def to_bind(self) -> Endpoint:
        """A name means every interface: on its own machine it may resolve to loopback, or to a router."""
        if self._ip is not None:
            return self
        return Endpoint("127.0.0.1" if self.host == "localhost" else "0.0.0.0", self.port)

    def shifted(self, offset: int) -> Endpoint:
        if self.port + offset > 65535:
            raise UsageError(f"a broker at port {self.port} has no port {offset} above it: choose a lower one")
        return Endpoint(self.host, self.port + offset)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _quoted(items: Iterable[object]) -> str:
    return "[" + ", ".join(f'"{item}"' for item in items) + "]"


def _tls(pem: str, ca: str = "") -> str:
    trusted = f', ca_file: "{ca}"' if ca else ""
    return f'tls {{ cert_file: "{pem}", key_file: "{pem}"{trusted}, timeout: {LOGIN_S} }}'


def _for_clients(bind: Endpoint) -> str:
    return f"""{HEADER}listen: "{bind}"
max_payload: {MAX_MESSAGE_BYTES}
{_tls(SERVER_PEM)}
include "{LOGINS_FILE}"
authorization {{ users: $FLOWSTATE_USERS, timeout: {LOGIN_S} }}
"""


def hub_config(bind: Endpoint, others: list[Endpoint], roster: Roster, *, leaves: bool) -> str:
    """Of a server that the aggregator connects to. `others` are the rest of its cluster."""
    text = _for_clients(bind)
    if others:
        text += f"""cluster {{
  name: flowstate
  listen: "{bind.shifted(ROUTE_OFFSET)}"
  routes: {_quoted(f"nats://{other.shifted(ROUTE_OFFSET)}" for other in others)}
  no_advertise: true
  {_tls(ROUTE_PEM, CLUSTER_CA)}
}}
"""
    if leaves:
        text += f"""leafnodes {{
  listen: "{bind.shifted(LEAF_OFFSET)}"
  no_advertise: true
  authorization {{ timeout: {LOGIN_S} }}
  {_tls(LEAF_PEM)}
}}
# Sites removed so far: {len(roster.removed_sites)}. Only a restart ends a removed site's connection.
"""
    return text


def site_config(bind: Endpoint, hubs: list[Endpoint], fleet: Signer, site: str) -> str:
    login = ":".join(site_login(fleet, site))
    return f"""{_for_clients(bind)}ping_interval: "20s"  # so that a silent uplink is given up within about a minute
leafnodes {{
  remotes: [{{
    urls: {_quoted(f"tls://{login}@{hub.shifted(LEAF_OFFSET)}" for hub in hubs)}
    tls {{ ca_file: "{FLEET_CA}", timeout: {LOGIN_S} }}
  }}]
}}
"""


def logins_config(fleet: Signer, roster: Roster, *, with_sites: bool) -> str:
    cloud, everyone = messages.request_subject(fleet.key), messages.broadcast_subject(fleet.key)

    def inboxes(key: bytes) -> str:
        return messages.inbox_subject(fleet.key, key, b"") + "*"

    peers = inboxes(fleet.key).rsplit(".", 2)[0] + ".*.*"

    def user(login: str, kind: str, publish: list[str], subscribe: list[str]) -> str:
        reads = _quoted(subscribe) if subscribe else '{deny: ">"}'  # an empty list would allow everything
        permissions = f"{{publish: {_quoted(publish)}, subscribe: {reads}}}"
        return f"  {{{login}, allowed_connection_types: [{kind}], permissions: {permissions}}}\n"

    # A key is listed once, with the last of its roles here.
    roles: dict[bytes, tuple[list[str], list[str]]] = {}
    if roster.recovery_until:
        roles[Login.for_recovery(fleet.key).signer.key] = [cloud], []
    roles |= {key: ([cloud], [inboxes(key)]) for key, _ in roster.invitations}
    roles |= {key: ([cloud, peers, everyone], [inboxes(key), everyone]) for key in roster.devices}
    roles[fleet.key] = [peers, everyone], [cloud]
    users = [user(f"nkey: {nkey(key)}", "STANDARD, WEBSOCKET", *role) for key, role in sorted(roles.items())]
    for name, password in sorted(site_login(fleet, site) for site in roster.sites if with_sites):
        login = f'user: "{name}", password: "{password}"'
        users.append(user(login, "LEAFNODE", [cloud, peers, everyone], [peers, everyone]))
    return f"{HEADER}FLOWSTATE_USERS: [\n{''.join(users)}]\n"
