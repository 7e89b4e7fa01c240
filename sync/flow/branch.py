"""What a handle reads through: one branch of an open flow, and the lookup of state ids in it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from ...proto.errors import Corrupted, UnknownState
from ...proto.values import show
from ..graph.ancestry import Heads
from ..history.authoring import Outdated
from ..history.host import Host
from ..history.open_flow import OpenFlow
from ..storage.chunks import Trimmed
from ..storage.flow_log import NODE_ID

ROOT = "root"
"""The id of the state before the first node."""

_NO_LOCK = nullcontext()

T = TypeVar("T")


def state_id_of(flow: OpenFlow, heads: Heads) -> str:
    if len(heads) == 1:
        return flow.id_of(heads[0]).hex()
    return "+".join(sorted(flow.id_of(head).hex() for head in heads)) or ROOT


class Branch:
    """Unless it `fetches`, reading what is not here raises at once, and never waits for the network."""

    def __init__(self, host: Host, flow: OpenFlow, name: str, fetches: bool = True) -> None:
        self.host, self.flow, self.name, self.fetches = host, flow, name, fetches
        self.lock = host.database.lock
        self._asked: str | None = None  # the id of the state that the running action looked up last

    def run(self, action: Callable[[], T], writes: bool = False) -> T:
        """Under the lock, on the flow as it is now. One that `writes` runs alone from its first read to its commit."""

        def attempt() -> T:
            with self.host.database.update_lock() if writes else _NO_LOCK, self.lock:
                while True:
                    self.catch_up()
                    self._asked, before = None, (self.flow.revision, self.flow.trims)
                    try:
                        return action()
                    except Trimmed as error:
                        self.note_needs(error, self._asked, writes)
                        raise
                    except (Corrupted, Outdated):
                        self.host.refresh(self.flow)  # another process may have erased or evicted meanwhile
                        if (self.flow.revision, self.flow.trims) == before:
                            raise

        return self.fetching(attempt)

    def note_needs(self, error: Trimmed, asked: str | None, writes: bool) -> None:
        (error.writes if writes else error.reads).extend([asked] if asked else [])

    def fetching(self, read: Callable[[], T]) -> T:
        return self.host.fetching(self.flow, read) if self.fetches else read()

    def catch_up(self) -> None:
        self.host.refresh(self.flow)
        self.flow.check_here()

    def heads_of(self, state_id: str | None) -> Heads:
        if state_id is None:
            return self.flow.heads(self.name)
        self.host.database.check_open()
        if not isinstance(state_id, str):
            hint = ": pass the state's `id`" if hasattr(state_id, "id") else ""
            raise UnknownState(f"a state id is a str, not a {type(state_id).__name__}{hint}")
        self._asked = state_id
        return () if state_id == ROOT else self.flow.graph.reduce(map(self.position_of, state_id.split("+")))

    def position_of(self, node_id: str) -> int:
        if not isinstance(node_id, str) or not NODE_ID.fullmatch(node_id):
            raise UnknownState(f"{show(node_id)} is not a state id: those have 6 to 64 hexadecimal digits")
        found = self.flow.starting_with(node_id)
        if len(found) > 1:
            raise UnknownState(f"several nodes of flow {self.flow.name!r} start with {node_id}: give more digits")
        if not found and self.flow.trims:
            error = self.flow.trimmed()
            error.reads.append(node_id)
            raise error
        if not found:
            raise UnknownState(
                f"flow {self.flow.name!r} has no state {node_id} here: it is another flow's, or not yet synced"
            )
        return found[0]
