"""One interface to a device and an aggregator. It never makes, follows or fetches a flow, or starts a branch."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import lru_cache
from hashlib import sha256

from ..cloud import Aggregator
from ..edge import Flow, Replica
from ..proto.errors import UnknownFlow
from ..proto.names import MAIN, check_name
from ..sync.flow.branch import Branch
from ..sync.flow.reader import FlowReader
from ..sync.flow.writer import FlowWriter
from ..sync.history.open_flow import OpenFlow
from .models import Device, Overview
from .outline import Outline

_CACHED_OUTLINES = 8


class Source:
    def __init__(self, holder: Replica | Aggregator) -> None:
        self.holder = holder
        self.host = holder.host
        self.lock = self.host.database.lock
        self._outline = lru_cache(_CACHED_OUTLINES)(lambda flow, revision: Outline(flow))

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
            live=device.internal.syncer.live if device else False,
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
        # Fetching would wait for the network, and fill a robot's disk.
        reader = FlowReader(Branch(self.host, self.find(name), branch, fetches=False))
        if branch not in (MAIN, *reader.branches()):
            raise UnknownFlow(f"{name!r} has no branch {branch!r}")
        return reader

    def writer(self, reader: FlowReader) -> FlowWriter:
        with self.lock:
            if isinstance(self.holder, Aggregator):
                return self.holder.flow(reader.name, reader.branch_name, create=False)
            return Flow(self.holder, reader.internal.flow, reader.branch_name)

    def outline(self, flow: OpenFlow) -> Outline:
        with self.lock:
            outline = self._outline(flow, (flow.revision, flow.trims))
            outline.catch_up()
            return outline


def version(flow: OpenFlow) -> str:
    marks = sorted(flow.tips().values()), sorted(flow.head_table.admitted()), flow.revision, flow.trims
    return sha256(repr(marks).encode()).hexdigest()[:16]
