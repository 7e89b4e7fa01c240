"""What a device remembers about the other side of a link. It is only a guess, which every exchange corrects."""

from __future__ import annotations

from typing import Protocol

from ...proto.errors import PeerError
from ...proto.packing import array_of, pack, unpack
from ..graph.ancestry import Heads
from ..history.host import Host
from ..history.open_flow import OpenFlow
from .store import Summary


class Book(Protocol):
    confirms: bool
    """Whether the other side's word that it holds something lets this side drop it."""
    scope: tuple[bytes, int]
    """The scope that the other side knows, and the number of the last follow in it."""

    def shared(self, flow: OpenFlow) -> Heads:
        """The tips of what both sides hold."""

    def note(self, flow: OpenFlow, shared: Heads, receipt: bytes) -> None: ...

    def unsent(self) -> list[str]: ...

    def audited(self, name: str, summary: Summary | None = None) -> int:
        """The fingerprint of the chunks that the other side lacked, when this side last had none of them."""

    def note_audited(self, flow: OpenFlow, mark: int) -> None: ...


def shared_tips(flow: OpenFlow) -> Heads:
    stored = flow.database.value("SELECT shared FROM flows WHERE id = ?", flow.number)
    try:
        return () if stored is None else tuple(array_of(unpack(stored, "it"), "it", int, len(stored)))
    except (PeerError, TypeError):
        return ()


class AggregatorBook:
    """Kept in the database, where it is the outbox."""

    confirms = True

    def __init__(self, host: Host) -> None:
        self._host, self._database = host, host.database
        self._scope: tuple[bytes, int] = host.store.setting("scope") or (b"", 0)

    @property
    def scope(self) -> tuple[bytes, int]:
        return self._scope

    @scope.setter
    def scope(self, scope: tuple[bytes, int]) -> None:
        if scope[0]:
            self._host.store.set_setting("scope", scope, durable=False)
        self._scope = scope

    def shared(self, flow: OpenFlow) -> Heads:
        return shared_tips(flow)

    def note(self, flow: OpenFlow, shared: Heads, receipt: bytes) -> None:
        database = self._database
        with database.write(durable=False):
            database.run("UPDATE flows SET shared = ?1 WHERE id = ?2 AND shared IS NOT ?1", pack(shared), flow.number)
            if receipt:
                stored = pack([sorted(map(flow.id_of, shared)), receipt])
                database.run("UPDATE flows SET receipt = ?1 WHERE id = ?2 AND receipt IS NOT ?1", stored, flow.number)
            sent = set(shared)
            rows = database.rows("SELECT position, unsent FROM heads WHERE flow = ? AND tip = 1", flow.number)
            changes = [(not unsent, flow.number, tip) for tip, unsent in rows if bool(unsent) == (tip in sent)]
            database.run_many("UPDATE heads SET unsent = ? WHERE flow = ? AND position = ?", changes)

    def unsent(self) -> list[str]:
        return self._host.store.unsent()

    def audited(self, name: str, summary: Summary | None = None) -> int:
        return (
            summary.audited if summary else self._database.value("SELECT audited FROM flows WHERE name = ?", name) or 0
        )

    def note_audited(self, flow: OpenFlow, mark: int) -> None:
        with self._database.write(durable=False):
            self._database.run("UPDATE flows SET audited = ? WHERE id = ?", mark, flow.number)


class PeerBook:
    """Kept in memory. It starts from what is shared with the aggregator, which a peer is likely to have too."""

    confirms = False

    def __init__(self, host: Host) -> None:
        self._host = host
        self.scope = b"", 0
        self._shared: dict[str, tuple[int, Heads]] = {}
        self._audited: dict[str, int] = {}

    def shared(self, flow: OpenFlow) -> Heads:
        revision, shared = self._shared.get(flow.name, (None, ()))
        return shared if revision == flow.revision else shared_tips(flow)

    def note(self, flow: OpenFlow, shared: Heads, receipt: bytes) -> None:
        self._shared[flow.name] = flow.revision, shared

    def unsent(self) -> list[str]:
        rows = self._host.store.unsent_tips()
        return list({name: None for name, tip in rows if tip not in self._shared.get(name, (0, ()))[1]})

    def audited(self, name: str, summary: Summary | None = None) -> int:
        return self._audited.get(name, 0)

    def note_audited(self, flow: OpenFlow, mark: int) -> None:
        self._audited[flow.name] = mark
