"""A folder with all that a nats-server needs to serve a fleet, kept in step with the fleet's membership."""

from __future__ import annotations

import logging
import os
import time
from enum import IntEnum
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from ...proto.errors import UsageError
from ...sync.nats.address import parse_url
from ...sync.storage.folder.files import disk_error, folder_path
from . import config
from .config import Endpoint
from .credentials import authority_pem, cluster_authority, own_pem, read_pem, server_pem
from .files import replace_file
from .roster import ROSTER_FILE, Roster, update_roster

if TYPE_CHECKING:
    from ..aggregator import Aggregator

__all__ = ["BrokerFolder", "Needs"]

_EXPIRY_CHECK_S = 60

_log = logging.getLogger("flowstate.cloud")


class Needs(IntEnum):
    """What a running server needs after a refresh."""

    NOTHING = 0
    RELOAD = 1
    RESTART = 2


class BrokerFolder:
    """`url` is where devices reach the broker. Several addresses are the servers of a cluster, unless `aliases`.

    `leaves` opens the port for sites; None does so while there are any. That is only for an owner who restarts the
    server: after such a change it refuses every reload, revocations included.
    With `site` it is that site's leaf node, and `hub` is where the fleet's broker is reached from there.
    `certificate` is the files of a chain and its key, to show to clients in place of one signed by the fleet key.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        path: str | os.PathLike[str],
        url: str,
        *,
        listen: str | None = None,
        aliases: bool = False,
        leaves: bool | None = False,
        site: str | None = None,
        hub: str | None = None,
        certificate: tuple[Path, Path] | None = None,
    ) -> None:
        self.path = folder_path(path)
        self._aggregator, self._site, self._certificate = aggregator, site, certificate
        self._leaves = leaves
        self._endpoints = endpoints = Endpoint.all_of(url)
        self._hubs = [] if site is None else Endpoint.all_of(hub or aggregator.nats)
        if any(endpoint.is_wildcard for endpoint in endpoints + self._hubs):
            raise UsageError("a broker's URL names a host that devices can reach, not 0.0.0.0: that is for --listen")
        if certificate is None and parse_url(url)[0].ca is not None:
            raise UsageError("with ?ca= devices trust only that authority: give broker-config its --cert and --key")
        self._is_cluster = len(endpoints) > 1 and not aliases and site is None
        bind = None if listen is None else Endpoint.parse(listen)
        self.binds = {"nats.conf": (bind or endpoints[0]).to_bind()}
        """Where each server listens, by the name of its file."""
        if self._is_cluster:
            self.binds = {f"nats-{number}.conf": (bind or one).to_bind() for number, one in enumerate(endpoints, 1)}
        self._own_files: tuple[bytes, bytes] | None = None
        self._own_pem: bytes | None = None
        self._complaint = ""
        self._looked_at: object = None
        self._roster: Roster | None = None
        self._written: object = None
        self._digests: dict[str, bytes] = {}
        self._needs = Needs.NOTHING  # kept across a refresh that fails halfway
        self._read_certificate()

    def check(self, roster: Roster) -> None:
        """Raise UsageError if `refresh` would, without writing anything."""
        for name in [*self._configs(roster), config.LOGINS_FILE]:
            if not _is_ours(self.path / name):
                raise UsageError(f"{self.path / name} was not written by FlowState: name another folder")
        if self._certificate and (self.path / config.SERVER_PEM).resolve() in map(Path.resolve, self._certificate):
            raise UsageError(f"{self.path / config.SERVER_PEM} would be overwritten: keep your certificate elsewhere")

    def refresh(self) -> Needs:
        """Rewrite what is out of date. Cheap when nothing is."""
        roster = self._read_roster()
        try:
            self._read_certificate()
            self._complaint = ""
        except UsageError as error:  # a renewal that is half done must not hold up a revocation
            if self._complaint != (complaint := str(error)):
                _log.warning("keeping the broker's certificate: %s", complaint)
            self._complaint = complaint
        missing = not all(os.path.exists(self.path / name) for name in self._digests)
        if missing or (roster, self._own_pem) != self._written:
            self.check(roster)
            try:
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise disk_error(error, f"create {self.path}") from error
            for name, data in self._files(roster).items():
                # Another process may have written the same change first, and told no server.
                digest = sha256(data).digest()
                put_back = self._digests.get(name) == digest and not os.path.exists(self.path / name)
                if replace_file(self.path / name, data) or self._digests.get(name, digest) != digest:
                    restart = name in self.binds and not put_back
                    self._needs = max(self._needs, Needs.RESTART if restart else Needs.RELOAD)
                self._digests[name] = digest
            self._written = roster, self._own_pem
        needs, self._needs = self._needs, Needs.NOTHING
        return needs

    def _read_roster(self) -> Roster:
        folder, logins, now = self._aggregator.folder, self._aggregator.internal.logins(), time.time()
        try:
            status = os.stat(folder / ROSTER_FILE)
            version = status.st_ino, status.st_mtime_ns, status.st_size
        except OSError:
            version = None
        looked_at = logins, version, now // _EXPIRY_CHECK_S
        if self._roster is None or looked_at != self._looked_at:
            self._roster, self._looked_at = update_roster(folder, logins, now), looked_at
        return self._roster

    def _read_certificate(self) -> None:
        if self._certificate is not None:
            files = read_pem(self._certificate[0]), read_pem(self._certificate[1])
            if files != self._own_files:
                self._own_pem, self._own_files = own_pem(*files), files

    def _takes_leaves(self, roster: Roster) -> bool:
        return bool(roster.sites) if self._leaves is None else self._leaves

    def _configs(self, roster: Roster) -> dict[str, str]:
        configs = {}
        for (name, bind), own in zip(self.binds.items(), self._endpoints, strict=False):
            if self._site is None:
                others = [other for other in self._endpoints if self._is_cluster and other != own]
                configs[name] = config.hub_config(bind, others, roster, leaves=self._takes_leaves(roster))
            else:
                configs[name] = config.site_config(bind, self._hubs, self._aggregator.host.signer, self._site)
        return configs

    def _files(self, roster: Roster) -> dict[str, bytes]:
        """Each before those that name it."""
        fleet, hosts = self._aggregator.host.signer, [endpoint.host for endpoint in self._endpoints]
        signed = server_pem(fleet, hosts, self._site or "")
        files = {
            config.LOGINS_FILE: config.logins_config(fleet, roster, with_sites=self._takes_leaves(roster)).encode(),
            config.SERVER_PEM: self._own_pem or signed,
            config.FLEET_CA: authority_pem(fleet),
        }
        if self._takes_leaves(roster):
            files[config.LEAF_PEM] = signed
        if self._is_cluster:
            cluster = cluster_authority(fleet)
            files |= {config.ROUTE_PEM: server_pem(cluster, hosts), config.CLUSTER_CA: authority_pem(cluster)}
        return files | {name: text.encode() for name, text in self._configs(roster).items()}


def _is_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.readline(len(config.HEADER)) in (b"", config.HEADER.encode())
    except OSError:  # if it is there, writing will say what is wrong
        return True
