"""One interface to a device or an aggregator. Nothing here makes a flow, follows one, fetches one or starts a branch."""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, TypeVar, cast

from ..cloud import Aggregator
from ..edge import Flow, Replica
from ..proto.errors import UnknownFlow
from ..proto.names import MAIN, check_name
from ..sync.flow.reader import FlowReader
from ..sync.flow.writer import FlowWriter
from ..sync.history.host import Host
from ..sync.history.open_flow import OpenFlow
from .models import Device, Overview
from .outline import Outline

T = TypeVar("T")

_CACHED_OUTLINES = 8


class _NeverFetching:
    """A store whose evicted values raise at once. Fetching them would wait for the network, and fill a robot's disk."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def fetching(self, flow: OpenFlow, read: Callable[[], T]) -> T:
        return read()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)


class Source:
    def __init__(self, holder: Replica | Aggregator) -> None:
        self.holder = holder
        self.host = cast(Host, _NeverFetching(holder._store))
        self.lock = self.host.database.lock
        self._outlines: dict[OpenFlow, Outline] = {}

    @property
    def fleet(self) -> bytes | None:
        if self.host.fleet is None:
            self.host.store.own_certificate()  # another process may have joined
        return self.host.fleet

    def overview(self) -> Overview:
        device, fleet = self.holder if isinstance(self.holder, Replica) else None, self.fleet
        return Overview(
            role="device" if device else "aggregator",
            name=device.name if device else None,
            fleet=fleet.hex() if fleet else None,
            live=device._syncer.live if device else False,
            time=datetime.now(UTC),
        )

    def devices(self) -> list[Device]:
        """A device knows only the status of its own sync."""
        if isinstance(self.holder, Aggregator):
            return [Device.model_validate(one, from_attributes=True) for one in self.holder.devices()]
        status, certificate = self.holder.status(), self.host.store.own_certificate()
        own = Device(
            name=status.name,
            key=status.key,
            allow=list(certificate.write) if certificate else [],
            revoked=status.revoked,
            cloned=status.cloned,
            last_contact=status.last_sync,
            backlog=sum(status.unacknowledged.values()),
            problem=status.last_error,
            peers=list(status.peers),
        )
        return [own]

    def find(self, name: str) -> OpenFlow:
        flow = self.host.find(check_name(name, "flow name"))
        if flow is None:
            raise UnknownFlow(f"there is no flow {name!r} here")
        return flow

    def reader(self, name: str, branch: str = MAIN) -> FlowReader:
        reader = FlowReader(self.host, self.find(name), branch)
        if branch not in (MAIN, *reader.branches()):
            raise UnknownFlow(f"{name!r} has no branch {branch!r}")
        return reader

    def writer(self, reader: FlowReader) -> FlowWriter:
        with self.lock:
            if isinstance(self.holder, Aggregator):
                return self.holder.flow(reader.name, reader.branch_name)
            return Flow(self.holder, reader._flow, reader.branch_name)

    def outline(self, flow: OpenFlow) -> Outline:
        with self.lock:
            outline = self._outlines.pop(flow, None)
            if outline is None or outline.revision != flow.revision:
                outline = Outline(flow)
            outline.catch_up()
            self._outlines[flow] = outline
            if len(self._outlines) > _CACHED_OUTLINES:
                del self._outlines[next(iter(self._outlines))]
            return outline


def version(flow: OpenFlow) -> str:
    marks = sorted(flow.tips().values()), sorted(flow.head_table.admitted()), flow.revision
    return sha256(repr(marks).encode()).hexdigest()[:16]
