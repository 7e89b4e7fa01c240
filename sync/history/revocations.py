"""The fleet's revocations, and which nodes they set aside.

They are the state of a flow that only the fleet key writes. It marks each revoked key, and for each flow names that
key's newest nodes as the aggregator knew them. Admitted are the members' nodes, those named, and all their ancestors.
That depends on no order of arrival. The rest is set aside: stored and relayed, so that the operator can readmit it,
but part of no branch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from hashlib import sha256

from ...proto import values
from ...proto.errors import Corrupted
from ...proto.identity import flow_digest
from ...proto.names import FLEET_FLOW, MAIN
from ...proto.values import Path
from ..document.cells import EMPTY
from ..document.members import IS_SET
from ..graph.ancestry import Spans, within
from ..storage.heads import ASIDE, Eviction
from .open_flow import OpenFlow


def revoked_path(key: bytes) -> Path:
    return "revoked", key


def heads_path(key: bytes, flow: str) -> Path:
    """Every member reads it, also one that may not know the flow's name."""
    return "heads", key, sha256(flow.encode()).digest()[:16]


DELETED_FLOWS = ""
"""In place of a name in `heads_path`: the nodes that were named in all the flows that have since been deleted."""


def deleted_path(node: bytes) -> Path:
    """The same flow lists the nodes by which deleted flows are known: see removal.py."""
    return "deleted", node


class Trust:
    def __init__(self, find_flow: Callable[[], OpenFlow | None], had_any: Callable[[], bool]) -> None:
        self._find_flow, self._had_any = find_flow, had_any
        self._root = self._settled = EMPTY
        self._covered: tuple[object, Spans] = None, {}
        self.digest = b""
        """Equal on two replicas that know the same revocations."""
        self.revoked: frozenset[bytes] = frozenset()

    def reload(self) -> None:
        flow = self._find_flow()
        tips = {head: flow.id_of(head) for head in flow.heads(MAIN)} if flow else {}
        if not tips and self._had_any() and not self._find_flow():
            raise Corrupted("the list of revocations was removed")
        digest = flow_digest(FLEET_FLOW, tips.values())[:16] if tips else b""
        if digest != self.digest:
            self._root = flow.engine.root(tuple(sorted(tips))) if flow else EMPTY
            self.revoked = frozenset(self._root.at(("revoked",)).children.keys())
            self.digest = digest

    def settle(self) -> list[bytes]:
        """The revoked keys about which something is new since the last call."""
        before, self._settled = self._settled, self._root
        paths = ((key, path) for key in sorted(self.revoked) for path in (revoked_path(key), ("heads", key)))
        return (
            list({key: None for key, path in paths if before.at(path) is not self._root.at(path)})
            if before is not self._root
            else []
        )

    def unsettle(self) -> None:
        self._settled = EMPTY

    @property
    def has_deletions(self) -> bool:
        return bool(next(iter(self._root.at(("deleted",)).children.keys()), None))

    def is_deleted(self, node: bytes) -> bool:
        return bool(self._root.at(deleted_path(node)).writes)

    def deletes(self, absent: Eviction) -> bool:
        return any(map(self.is_deleted, [*absent.first_nodes, *absent.tips]))

    def named(self, key: bytes, flow: str) -> set[bytes]:
        members = self._root.at(heads_path(key, flow)).members
        return {values.decode(member) for member, _ in members.items() if member != IS_SET} if members else set()

    def _named_in(self, key: bytes, flow: OpenFlow) -> set[bytes]:
        return self.named(key, flow.name) | (self.named(key, DELETED_FLOWS) if flow.deleted else set())

    def covers(self, flow: OpenFlow, position: int, author: bytes) -> bool:
        """Whether a node is a member's, or was known when its author was revoked or readmitted."""
        if author not in self.revoked:
            return True
        named = sorted(filter(None, map(flow.position_of, self._named_in(author, flow))))
        key = flow.number, flow.revision, named
        if self._covered[0] != key:
            self._covered = key, flow.graph.unseen(named)
        return within(self._covered[1], position)

    def frontier(self, flow: OpenFlow, tips: Collection[int]) -> list[int]:
        """The admitted nodes that are first met on the ways down from the tips. Raises Trimmed if a base hides some."""
        if not self.revoked:
            return list(tips)
        frontier, doubtful, visited, waiting = list[int](), list[int](), set(), list(tips)
        while waiting:
            position = waiting.pop()
            if position not in visited:
                visited.add(position)
                author = flow.header(position).author
                if author not in self.revoked or flow.id_of(position) in self._named_in(author, flow):
                    frontier.append(position)
                elif flow.base and flow.is_trimmed(position):
                    (frontier if author in flow.base.content.revoked else doubtful).append(position)
                else:
                    waiting += flow.graph.parents(position)
        if not flow.graph.includes(frontier, doubtful):
            if not self.awaits_named(flow):
                raise flow.trimmed()
            frontier += (
                doubtful  # the aggregator had acknowledged them, so what it named will all but surely cover them
            )
        return frontier

    def awaits_named(self, flow: OpenFlow) -> bool:
        """Whether a key that was revoked since the flow's base was made has a named node that is not known here."""
        keys = self.revoked.difference(flow.base.content.revoked) if flow.base else ()
        return not all(flow.position_of(node) for key in keys for node in self._named_in(key, flow))

    def aside(self, flow: OpenFlow) -> Spans:
        return flow.graph.unseen(flow.heads(ASIDE), flow.head_table.admitted())

    def heads(self, flow: OpenFlow, tips: Collection[int], before: Mapping[int, str]) -> dict[int, str]:
        """What the table of heads must hold. `before` are branches' heads from earlier, which spare a full walk."""
        graph, frontier = flow.graph, self.frontier(flow, tips)
        if not graph.includes(frontier, before):
            before = {}
        ends: dict[str, list[int]] = {}
        for position, branch in before.items():
            ends.setdefault(branch, []).append(position)
        for _, last in graph.unseen(frontier, before).values():  # a segment has one branch
            ends.setdefault(flow.header(last).branch, []).append(last)
        heads = {head: branch for branch, some in ends.items() for head in graph.reduce(some, tips)}
        return {**dict.fromkeys(tips, ASIDE), **heads}

    def reconsider(self, flow: OpenFlow, before: Mapping[int, str]) -> bool:
        """Bring the heads in line, in the caller's transaction. Returns whether anything was newly set aside."""
        tips = flow.tips()
        heads = self.heads(flow, tips, before)
        flow.head_table.replace({at: (flow.id_of(at), branch) for at, branch in heads.items()}, tips)
        return not flow.graph.includes([at for at, branch in heads.items() if branch != ASIDE], before)


def newest_by(flow: OpenFlow, key: bytes) -> list[bytes]:
    """The nodes of one author that are no ancestor of another of its nodes."""
    newest = [at for at in (flow.base.named if flow.base else ()) if flow.header(at).author == key]
    for first, last in flow.held(flow.graph.unseen(flow.tips())).values():
        for stop in range(last, first - 1, -256):
            own = [at for at, _, header in flow.headers(max(first, stop - 255), stop) if header.author == key]
            if own:
                newest.append(own[-1])
                break
    return sorted(map(flow.id_of, flow.graph.reduce(newest)))
