"""What each revocation and readmission must mean, worked out from the nodes' parents and authors alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from ...proto.names import FLEET_FLOW
from ...sync.history.host import Host as FlowHost
from ..observing import observed
from ..violations import REVOCATION
from .holdings import Holdings


class Revocations:
    """A machine is checked only against the revocations whose nodes it holds."""

    def __init__(self, ledger: Holdings) -> None:
        self._ledger = ledger
        self.keys: dict[bytes, bytes] = {}
        """The revoked key, by the node that says so."""
        self._named: dict[bytes, set[bytes]] = {}

    def made(self, nodes: list[bytes], key: bytes, known: set[bytes], revokes: bool) -> None:
        """The aggregator wrote `nodes`, when it held the `known` nodes of this key."""
        headers = self._ledger.headers
        nodes = [node for node in nodes if headers[node].flow == FLEET_FLOW]  # it may have written erase nodes too
        if not nodes:
            return
        self._named[nodes[0]] = known - self._ledger.with_ancestors(
            parent for node in known for parent in headers[node].parents
        )
        if revokes:
            self.keys[nodes[-1]] = key

    def revoked(self, machine: str) -> set[bytes]:
        return {key for node, key in self.keys.items() if node in self._ledger.held[machine][FLEET_FLOW]}

    def judge(self, machine: str, flow: str) -> Verdict:
        headers, held = self._ledger.headers, self._ledger.held[machine]
        revoked, named = self.revoked(machine), defaultdict[bytes, list[bytes]](list)
        if not revoked:
            return Verdict(held[flow], set())
        for decision in held[FLEET_FLOW] & self._named.keys():
            for node in self._named[decision] & held[flow]:
                named[headers[node].author].append(node)
        covered = {
            node for key in named for node in self._ledger.with_ancestors(named[key]) if headers[node].author == key
        }
        flagged = {node for node in held[flow] - covered if headers[node].author in revoked}
        return Verdict(self._ledger.with_ancestors(held[flow] - flagged), flagged)

    def check(self, machine: str, store: FlowHost, flows: Collection[str]) -> None:
        for flow in flows if self.keys else ():
            if self._ledger.has_base(machine, flow):
                continue  # its heads are compared with the aggregator's
            expected, shown = self.judge(machine, flow), {}
            with observed(store, flow) as reader:
                branches = reader.branches()
            for branch in branches:
                with observed(store, flow, branch) as reader:
                    shown.update({bytes.fromhex(node.id): node.revoked for node in reader.history()})
            flagged = {node for node, revoked in shown.items() if revoked}
            for nodes, cause in [
                (expected.admitted - shown.keys(), "has set aside {}, which must be admitted"),
                (shown.keys() - expected.admitted, "shows {}, which must be set aside"),
                (flagged ^ (expected.flagged & shown.keys()), "is wrong on whether a revoked key wrote {}"),
            ]:
                if nodes:
                    self._ledger.violate(REVOCATION, f"in {flow!r}, {machine} {cause.format(min(nodes).hex()[:12])}")


class Verdict(NamedTuple):
    admitted: set[bytes]
    flagged: set[bytes]
    """What a revoked key wrote unknown to the aggregator. It is admitted only where somebody built on it."""
