"""What the aggregator writes when it grants, renews or ends a lease, and how a device asks it to."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

from . import values
from .errors import MalformedMessage
from .limits import INLINE_VALUE_BYTES, MAX_DEPTH, MAX_ENDED_LEASES, MAX_LEASE_S
from .names import is_key, is_name
from .packing import array_of, fields
from .values import Path

TICKET_BYTES = 16


class Decision(NamedTuple):
    """The value of a CLAIM record."""

    number: int
    """Higher than that of every decision in its node's past."""
    token: int
    """Equal to `number` in a grant. In a renewal it is the grant's, and otherwise 0."""
    holder: bytes
    ticket: bytes
    """The holder's random name for its request, so that a repeat is not granted again."""
    expires_ms: int
    """By the aggregator's clock. 0 is never."""
    ends: list[int]
    """The tokens of the leases that it ends."""
    name: str
    """The holder's. Its certificate travels only with its own nodes."""

    @classmethod
    def read(cls, item: Any) -> Decision:
        found = cls(*fields(item, "a claim", int, int, bytes, bytes, int, list, str))
        array_of(found.ends, "the leases that a claim ends", int, MAX_ENDED_LEASES)
        if not (is_token(found.number) and 0 <= found.token <= found.number and 0 <= found.expires_ms < 1 << 63):
            raise MalformedMessage("a claim has an impossible number, token or time")
        if len(found.holder) != 32 or len(found.ticket) != TICKET_BYTES or not is_name(found.name):
            raise MalformedMessage("a claim has an impossible key, ticket or name")
        return found


def is_token(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 63


def is_claimable(keys: Any) -> bool:
    """Whether this is the value of a CLAIMED record."""
    return type(keys) is list and 0 < len(keys) <= MAX_DEPTH and all(map(is_key, keys))


def overlap(one: Path, other: Path) -> bool:
    """Whether one is at or below the other. An erased path is empty, and overlaps none."""
    return bool(one and other) and one[: len(other)] == other[: len(one)]


class Action(IntEnum):
    CLAIM = 0
    TAKE_OVER = 1
    """Claim, and end the asker's own lease if that is in the way."""
    RENEW = 2
    RELEASE = 3


class ClaimRequest(NamedTuple):
    flow: str
    action: int
    ticket: bytes
    path: bytes = b""
    """To claim: the value of its CLAIMED record."""
    ttl_ms: int = 0
    seen: int = 0
    """To claim: the highest number of a decision that the asker had when it made the ticket."""
    after: bytes = b""
    """To release: a node that must have arrived first."""

    @classmethod
    def read(cls, item: Any) -> ClaimRequest:
        found = cls(*fields(item, "a claim", str, int, bytes, bytes, int, int, bytes))
        is_sound = is_name(found.flow) and 0 <= found.action < len(Action) and len(found.ticket) == TICKET_BYTES
        is_sound &= 0 <= found.ttl_ms <= MAX_LEASE_S * 1000 and len(found.after) in (0, 32)
        if is_sound and found.action <= Action.TAKE_OVER:
            is_sound = len(found.path) <= INLINE_VALUE_BYTES and is_claimable(values.decode_checked(found.path))
        if not is_sound:
            raise MalformedMessage("a claim has an impossible flow, action, ticket, path or time")
        return found


class Outcome(IntEnum):
    DONE = 0
    HELD = 1
    ENDED = 2
    """The ticket's lease is over."""
    BEHIND = 3
    """The asker must sync, and may then ask again."""
    REFUSED = 4


class ClaimReply(NamedTuple):
    outcome: int
    token: int = 0
    node: bytes = b""
    """The grant, or the node that released it."""
    holder: str = ""
    """If it is held: by whom."""
    cause: str = ""
    """If it is refused: as in a `Refusal`."""
    text: str = ""

    @classmethod
    def read(cls, item: Any) -> ClaimReply:
        return cls(*fields(item, "the answer to a claim", int, int, bytes, str, str, str))
