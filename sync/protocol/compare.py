"""A device's side of FOLLOW and COMPARE: saying which flows it wants, and finding those that differ."""

from __future__ import annotations

from collections.abc import Callable

from ...proto.errors import MalformedMessage
from ...proto.limits import MAX_FLOWS_PER_MESSAGE
from ...proto.message_bodies import CompareReply, Follow, FollowReply, FollowRequest, RangeDigest
from ..history.port import SyncPort
from .range_digests import RangeDigests
from .scopes import extend_scope


class ScopeLost(Exception):
    """The other side does not know what this device follows, and must be told again."""


class FlowComparison:
    def __init__(self, port: SyncPort, may_use: Callable[[str], bool]) -> None:
        self._port, self._may_use = port, may_use
        self.removals = port.follows.removals()
        self.scope, self._last_follow = port.known_scope()
        self.ranges: list[bytes] = []
        """The prefixes that are still to be compared in this round."""

    def notice_removals(self) -> bool:
        """Whether a follow or a flow has been removed since the last call. Then the scope starts afresh."""
        before, self.removals = self.removals, self._port.follows.removals()
        if before != self.removals:
            self.scope, self._last_follow = b"", 0
            self.ranges = [b""] if self.ranges else []
        return before != self.removals

    def restart(self) -> None:
        self.ranges = [b""]

    @property
    def at_start(self) -> bool:
        """Whether a comparison of everything comes next."""
        return self.ranges == [b""]

    def unsent_follows(self, most: int) -> dict[int, Follow]:
        return self._port.follows.own(self._last_follow, most)

    def followed(self, request: FollowRequest, last_follow: int, removals: int, reply: FollowReply) -> None:
        if removals != self.removals:  # a late answer, about follows that may be gone
            return
        if not reply.knows_scope:
            self._lose_scope()
        scope = extend_scope(request.scope, request.added)
        self._port.note_scope(scope, last_follow, self.removals)
        self.scope, self._last_follow = scope, last_follow

    def digests(self) -> RangeDigests:
        return RangeDigests(self._port.expected_summaries(), self._may_use)

    def questions(self, digests: RangeDigests) -> list[RangeDigest]:
        return [RangeDigest(prefix, digests.digest(prefix)) for prefix in self.ranges[:MAX_FLOWS_PER_MESSAGE]]

    def compared(self, digests: RangeDigests, reply: CompareReply) -> list[str]:
        """The flows that differ."""
        if not reply.knows_scope:
            self._lose_scope()
        if not 0 < len(reply.ranges) <= len(self.ranges):
            raise MalformedMessage("a reply does not fit its request")
        ranges, differing = self.ranges[len(reply.ranges) :], dict[str, bytes]()
        for prefix, content in zip(self.ranges, reply.ranges, strict=False):
            flows, parts = digests.compare(prefix, content)
            ranges += parts
            differing.update(flows)
        self._port.note_digests(differing)
        self.ranges = ranges
        return list(differing)

    def _lose_scope(self) -> None:
        if not self.scope:
            raise MalformedMessage("the other side does not know the empty scope")
        self.scope, self._last_follow = b"", 0
        self.restart()
        raise ScopeLost
