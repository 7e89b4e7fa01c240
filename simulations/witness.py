"""The production Replica and Flow, which also tell the ledger of each write that returns to its caller."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from ..edge import Flow, Replica, State
from ..proto.limits import MAX_PARENTS
from ..sync.environment import Environment
from .ledger import Ledger
from .violations import NO_SILENT_LOSS


class WitnessedReplica(Replica):
    def __init__(self, folder: Path, environment: Environment, machine: str, ledger: Ledger) -> None:
        # A simulated crash never reaches the real disk, so waiting for it would only cost time.
        super().__init__(folder, durability="normal", environment=environment)
        self._machine, self._ledger = machine, ledger
        self._on_live: Callable[[bool], None] = lambda live: None
        ledger.keys[machine] = bytes.fromhex(self.key)

    def flow(self, name: str, *, create: bool = True) -> Flow:
        return _witnessed(super().flow(name, create=create))

    def start_sync(self) -> None:
        super().start_sync()
        self._on_live(True)

    def stop_sync(self) -> None:
        super().stop_sync()
        self._on_live(False)


class _WitnessedFlow(Flow):
    _last_read: str

    def get(self, state_id: str | None = None) -> State:
        state = super().get(state_id)
        if state_id is None:
            self._last_read = state.id
        return state

    def update(self, *arguments: Any, **options: Any) -> str:
        read = sorted(set(self._last_read.split("+")) - {"root"})
        node = self._returned(super().update(*arguments, **options))
        ledger = cast(WitnessedReplica, self.replica)._ledger
        header = ledger.headers.get(bytes.fromhex(node))
        if header and len(arguments) == 1 and len(read) <= MAX_PARENTS and [p.hex() for p in header.parents] != read:
            ledger.violate(NO_SILENT_LOSS, f"node {node[:12]} was not built on the state that its writer had read")
        return node

    def rewind(self, *arguments: Any, **options: Any) -> str:
        return self._returned(super().rewind(*arguments, **options))

    def merge(self, branch: str) -> str:
        before, after = self.base, super().merge(branch)
        return after if after == before else self._returned(after)

    def branch(self, name: str, at: str | None = None) -> Flow:
        return _witnessed(super().branch(name, at))

    def _returned(self, node: str) -> str:
        replica = cast(WitnessedReplica, self.replica)
        replica._ledger.returned(replica._machine, self.name, bytes.fromhex(node))
        self._last_read = node
        return node


def _witnessed(flow: Flow) -> Flow:
    flow.__class__ = _WitnessedFlow
    cast(_WitnessedFlow, flow)._last_read = flow.base
    return flow
