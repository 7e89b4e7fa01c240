"""The aggregator's handle on one branch of a flow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..sync.flow.branch import Branch
from ..sync.flow.erase.plan import Erasure
from ..sync.flow.leases import Arbiter, Claim, Lease, claim, list_claims
from ..sync.flow.reader import FlowReader, fetching
from ..sync.flow.watching import Change, Watch, Watchers
from ..sync.flow.writable import Sought, WritableBranch, WritePolicy
from ..sync.flow.writer import FlowWriter
from ..sync.history.values import Values
from .trimmed.erasing import erase_from_late_work, load_archive


class CloudWritePolicy(WritePolicy):
    """The operator's erasure also reaches what retention has trimmed, and the work that came late."""

    def before_erasure(self, branch: WritableBranch) -> None:
        load_archive(branch.host, branch.flow)

    def erase(
        self, branch: WritableBranch, source: Values, sought: Sought, dry_run: bool, erase: Callable[[], Erasure]
    ) -> Erasure:
        host, flow = branch.host, source.flow
        if not flow.trims:
            return erase()
        with host.database.write(flows=[flow.name]):  # so that no other process trims in between
            host.refresh(flow)
            late = erase_from_late_work(host, source, *sought, dry_run)
            erasure = erase()
        return replace(erasure, records=erasure.records + late)


class CloudFlow(FlowWriter):
    """Made by `Aggregator.flow`. It signs with the fleet key."""

    def __init__(self, branch: WritableBranch, watchers: Watchers, arbiter: Arbiter) -> None:
        super().__init__(branch)
        self.watchers, self.arbiter = watchers, arbiter
        """No part of the API."""

    def claim(self, path: Any, ttl_s: float | None = None, *, take_over: bool = False) -> Lease:
        """Become the only holder of `path` and all below it, for `ttl_s` seconds or else until released.

        It reads the present, as `get()` does. Raises Claimed if the path is held.
        `take_over` ends a lease of this fleet key's own that is in the way, as one from before a crash.
        """
        return claim(self, self.arbiter, path, ttl_s, take_over)

    def claims(self) -> list[Claim]:
        """The flow's leases that have not been ended, oldest first."""
        return list_claims(self)

    @fetching
    def watch(self, callback: Callable[[Change], object]) -> Watch:
        """Call `callback` from a background thread whenever this branch changes, whoever changed it.

        Changes that come quickly are reported as one. Watching does not move the base.
        """
        own = self.internal
        return self.watchers.add(FlowReader(Branch(own.host, own.flow, own.name)), callback)
