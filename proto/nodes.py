"""A node's header. It has one valid encoding, and its hash is the node's id."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from enum import IntEnum
from hashlib import sha256
from typing import NamedTuple

from .errors import MalformedMessage
from .limits import MAX_GENERATION, MAX_PARENTS
from .names import is_name
from .packing import array_of, pack, unpack
from .versions import NODES

NODE = b"flowstate node\x00"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
ORIGINS = ("user", "agent", "tool", "untrusted")
"""From the most trusted to the least."""


class NodeKind(IntEnum):
    UPDATE = 0
    REWIND = 1
    JOIN = 2
    """Folds heads, where there are more than one node can name."""
    BRANCH = 3
    MERGE = 4
    ERASE = 5


class Flag:
    """Plain integers, since arithmetic on an IntFlag takes microseconds."""

    CHECKPOINT = 1
    NON_DETERMINISTIC = 2


class Header(NamedTuple):
    """Every format version has these fields, so that an old release can store and relay a newer node."""

    version: int
    flow: str
    branch: str
    parents: list[bytes]
    """Sorted."""
    generation: int
    author: bytes
    time_ms: int
    """For display alone."""
    kind: int
    target: int
    """Of a rewind: bit n says that parent n is a head of the state that it restores."""
    flags: int
    origin: int
    records: bytes

    @classmethod
    def decode(cls, data: bytes) -> Header:
        """Decode a header that was checked when it was stored."""
        return cls(*unpack(data, "a header"))

    def encode(self) -> bytes:
        return pack(self)

    def target_ids(self) -> list[bytes]:
        return [parent for n, parent in enumerate(self.parents) if self.target >> n & 1]

    def check(self) -> None:
        """Raise MalformedMessage unless a peer's header is possible. The store checks it against its parents."""
        array_of(self.parents, "a node's parents", bytes, MAX_PARENTS, 32)
        problem = None
        if not is_name(self.flow) or not is_name(self.branch):
            problem = "name"
        elif self.parents != sorted(set(self.parents)):
            problem = "order of parents"
        elif not 1 <= self.generation <= MAX_GENERATION:
            problem = "generation"
        elif not 0 <= self.target < (1 << len(self.parents) if self.kind == NodeKind.REWIND else 1):
            problem = "rewind target"
        elif (
            self.version < 1 or min(self.kind, self.flags, self.origin) < 0 or not -(1 << 63) <= self.time_ms < 1 << 63
        ):
            problem = "version, kind, flag, origin or time"
        elif self.version <= NODES.newest and (
            self.kind >= len(NodeKind)
            or self.flags > Flag.CHECKPOINT + Flag.NON_DETERMINISTIC
            or self.origin >= len(ORIGINS)
        ):
            problem = "kind, flag or origin"
        if problem:
            raise MalformedMessage(f"a node has an impossible {problem}")


def time_of(time_ms: int) -> datetime:
    """A writer's clock can say anything, so it is held to the years 68 to 9892."""
    return _EPOCH + timedelta(milliseconds=min(max(time_ms, -6 * 10**13), 25 * 10**13))


def node_id(header: bytes) -> bytes:
    return sha256(NODE + header).digest()


class SealedNode(NamedTuple):
    """A node as it is stored and sent."""

    id: bytes
    header: Header
    body: bytes | list[bytes]
    """The encoded records, or the ids of the chunks that hold them."""
    signature: bytes | None
    """None where the signature of a later node in the same run covers this one."""
