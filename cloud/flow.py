"""The aggregator's handle on one branch of a flow."""

from __future__ import annotations

from collections.abc import Callable

from ..sync.flow.branch import Branch
from ..sync.flow.reader import FlowReader, fetching
from ..sync.flow.watching import Change, Watch, Watchers
from ..sync.flow.writable import WritableBranch
from ..sync.flow.writer import FlowWriter


class CloudFlow(FlowWriter):
    """Made by `Aggregator.flow`. It signs with the fleet key."""

    def __init__(self, branch: WritableBranch, watchers: Watchers) -> None:
        super().__init__(branch)
        self.watchers = watchers
        """No part of the API."""

    @fetching
    def watch(self, callback: Callable[[Change], object]) -> Watch:
        """Call `callback` from a background thread whenever this branch changes, whoever changed it.

        Changes that come quickly are reported as one. Watching does not move the base.
        """
        own = self.internal
        return self.watchers.add(FlowReader(Branch(own.host, own.flow, own.name)), callback)
