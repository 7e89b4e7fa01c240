"""What the operator's deletion of a flow must mean, judged by the nodes on each disk."""

from __future__ import annotations

from collections.abc import Iterator

from ...proto.names import FLEET_FLOW
from ..violations import DELETION
from .holdings import Holdings


class Deletions:
    """A machine is checked only against the deletions whose node it holds."""

    def __init__(self, ledger: Holdings, cloud: str) -> None:
        self._ledger, self._cloud = ledger, cloud
        self.flows: set[str] = set()
        self.discarded: set[bytes] = set()
        """What a device was told to drop, acknowledged or not."""
        self.given_up: set[bytes] = set()
        """What the aggregator removed with those flows."""
        self._nodes: dict[bytes, set[bytes]] = {}

    def made(self, node: bytes, deleted: set[bytes]) -> None:
        self._nodes[node] = deleted

    def excused(self, machine: str, gone: set[bytes]) -> set[bytes]:
        """Those that a machine may remove though no aggregator keeps them. A hub's guests keep their own work."""
        headers, key = self._ledger.headers, self._ledger.keys[machine]
        deleted = {node for node in gone if headers[node].flow in self.flows}
        if machine == self._cloud:
            self.given_up |= deleted
            return deleted
        return {node for node in deleted if headers[node].author != key} | self.discarded

    def arriving(self, machine: str, nodes: set[bytes]) -> None:
        for deleted in self._known(machine):
            if back := nodes & deleted:
                self._ledger.violate(DELETION, f"{machine} took the deleted node {min(back).hex()[:12]}")

    def check(self, machine: str) -> None:
        held, headers = self._ledger.held[machine], self._ledger.headers
        for deleted in self._known(machine):
            for flow in sorted({headers[node].flow for node in deleted}):
                has_own_work = machine != self._cloud and held[flow] - deleted
                if held[flow] & deleted and not has_own_work:
                    self._ledger.violate(DELETION, f"{machine} still has the deleted flow {flow!r}")

    def _known(self, machine: str) -> Iterator[set[bytes]]:
        return (deleted for node, deleted in self._nodes.items() if node in self._ledger.held[machine][FLEET_FLOW])
