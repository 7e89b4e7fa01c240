"""A device's side of FOLLOW and COMPARE: saying which flows it wants, and finding those that differ."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from ...proto.errors import MalformedMessage
from ...proto.limits import MAX_FLOWS_PER_MESSAGE
from ...proto.message_bodies import CompareReply, Follow, FollowReply, FollowRequest, RangeDigest
from ..history.port import SyncPort
from .range_digests import RangeDigests
from .scopes import extend_scope


class ScopeLost(Exception):
    """The other side does not know what this device follows, and must be told again."""


class Questions(NamedTuple):
    """One request's part of a comparison."""

    scope: bytes
    ranges: list[RangeDigest]
    digests: RangeDigests
    asked: set[bytes]

    def release(self) -> None:
        self.asked.difference_update(one.prefix for one in self.ranges)


class FlowComparison:
    def __init__(self, port: SyncPort, may_use: Callable[[str], bool]) -> None:
        self._port, self._may_use = port, may_use
        self.removals = port.follows.removals()
        self.scope, self._last_follow = port.known_scope()
        self.ranges: list[bytes] = []
        """The prefixes that are still to be compared in this round."""
        self._asked: set[bytes] = set()  # those of them that are in flight; a restart makes a new set

    def notice_removals(self) -> bool:
        """Whether a follow or a flow has been removed since the last call. Then the scope starts afresh."""
        before, self.removals = self.removals, self._port.follows.removals()
        if before != self.removals:
            self.scope, self._last_follow = b"", 0
            self.ranges, self._asked = [b""] if self.ranges else [], set()
        return before != self.removals

    def restart(self) -> None:
        self.ranges, self._asked = [b""], set()

    @property
    def at_start(self) -> bool:
        """Whether a comparison of everything comes next."""
        return self.ranges == [b""] and not self._asked

    @property
    def has_questions(self) -> bool:
        return len(self.ranges) > len(self._asked)

    def unsent_follows(self, most: int) -> dict[int, Follow]:
        return self._port.follows.own(self._last_follow, most)

    def followed(self, request: FollowRequest, last_follow: int, removals: int, reply: FollowReply) -> None:
        if removals != self.removals or request.scope != self.scope:  # it is about follows that may be gone
            return
        if not reply.knows_scope:
            self._lose_scope()
        scope = extend_scope(request.scope, request.added)
        self._port.note_scope(scope, last_follow, self.removals)
        self.scope, self._last_follow = scope, last_follow

    def ask(self, scope: bytes) -> Questions:
        digests = RangeDigests(self._port.expected_summaries(), self._may_use)
        prefixes = list(islice((one for one in self.ranges if one not in self._asked), MAX_FLOWS_PER_MESSAGE))
        self._asked.update(prefixes)
        return Questions(scope, [RangeDigest(one, digests.digest(one)) for one in prefixes], digests, self._asked)

    def compared(self, questions: Questions, reply: CompareReply) -> list[str] | None:
        """The flows that differ. None if the reply does not count."""
        questions.release()
        if questions.asked is not self._asked:  # an answer from before a round proves nothing about it
            return None
        if not reply.knows_scope:
            if questions.scope != self.scope:  # it has overtaken the follows
                return None
            self._lose_scope()
        if not 0 < len(reply.ranges) <= len(questions.ranges):
            raise MalformedMessage("a reply does not fit its request")
        answers = {one.prefix: content for one, content in zip(questions.ranges, reply.ranges, strict=False)}
        ranges, differing = [prefix for prefix in self.ranges if prefix not in answers], dict[str, bytes]()
        for prefix, content in answers.items():
            flows, parts = questions.digests.compare(prefix, content)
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
