"""Before a request is queued: whose it is, whether it was seen before, and whether it is within their rate. No I/O.

An allowance is spent only by a message that its owner signed and that was not seen before. So a stranger can spend
nothing but the one allowance that all strangers share.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from ..proto.errors import InvalidValue, MalformedMessage, PeerError
from ..proto.identity import check_signature, read_certificate
from ..proto.invitations import ENROLMENT, Grant
from ..proto.limits import MAX_MESSAGE_BYTES
from ..proto.message_bodies import EnrolRequest
from ..proto.messages import REQUESTS, Message, MessageKind, open_message
from ..proto.packing import pack
from ..sync.protocol.responder import SeenRequests

STRANGERS = b""
BURST_S = 2.0
"""An account that was quiet may spend this much of its rate at once."""
REFUSALS_PER_S = 50.0
"""A device backs off when it is refused. One that goes past this does not, and is no longer answered."""
STRANGERS_PER_S = 20.0
REMEMBERED_REQUESTS = 131_072
_REQUESTS = frozenset(
    {MessageKind.ENROL, MessageKind.CLAIM, MessageKind.REPORT, MessageKind.BASE, MessageKind.PAST, *REQUESTS}
)


class Request(NamedTuple):
    message: Message
    account: bytes
    """A member's key, the invitation's key for an enrolment, or STRANGERS."""
    name: str
    """A member's name, or the start of the sender's key."""
    size_bytes: int


class Gate:
    def __init__(self, fleet: bytes, remembered_requests: int = REMEMBERED_REQUESTS) -> None:
        self._fleet, self._seen = fleet, SeenRequests(remembered_requests)

    def open(self, data: bytes) -> Request:
        """Raises PeerError for a message that deserves no answer: malformed, forged or replayed."""
        message = open_message(data, self._fleet, self._fleet)
        if message.kind not in _REQUESTS:
            raise MalformedMessage(f"a message of kind {message.kind} is not a request")
        account, name = self._account(message)
        if account != STRANGERS:  # or a flood of theirs would push the members' requests out of memory
            self._seen.refuse_replay(message)
        return Request(message, account, name, len(data))

    def _account(self, message: Message) -> tuple[bytes, str]:
        key = message.sender.hex()[:12]
        try:
            if message.kind == MessageKind.ENROL:
                body = EnrolRequest.read(message.body())
                grant = Grant.unseal(self._fleet, body.grant)
                check_signature(grant.key, body.proof, ENROLMENT, pack([message.sender, body.name]), "the enrolment")
                return grant.key, key
            certificate = read_certificate(self._fleet, message.certificate)
            if certificate.key == message.sender:
                return certificate.key, certificate.name
        except PeerError:
            pass  # the aggregator tells it what is wrong
        return STRANGERS, key


@dataclass(slots=True)
class _Spent:
    """For each allowance, the time at which it is whole again."""

    requests: float = -math.inf
    size: float = -math.inf
    refusals: float = -math.inf


class RateLimit:
    """Token buckets. An account whose buckets are full is forgotten, so memory follows the rate of arrivals."""

    def __init__(self, requests_per_s: float, bytes_per_s: float) -> None:
        if not requests_per_s >= 1 or not bytes_per_s >= MAX_MESSAGE_BYTES / BURST_S:
            raise InvalidValue(
                f"a device must be allowed at least 1 request and {MAX_MESSAGE_BYTES / BURST_S:.0f} bytes a second"
            )
        self._requests_per_s, self._bytes_per_s = requests_per_s, bytes_per_s
        self._accounts: OrderedDict[bytes, _Spent] = OrderedDict()

    def spend(self, account: bytes, size_bytes: int, now: float) -> float:
        """0 if the request is allowed. Otherwise nothing is spent, and this is how long until it would be."""
        spent = self._spent(account, now)
        requests_per_s = STRANGERS_PER_S if account == STRANGERS else self._requests_per_s
        requests = max(spent.requests, now) + 1 / requests_per_s
        size = max(spent.size, now) + size_bytes / self._bytes_per_s
        if (wait_s := max(requests, size) - now - BURST_S) > 1e-9:
            return wait_s
        spent.requests, spent.size = requests, size
        return 0.0

    def may_tell(self, account: bytes, now: float) -> bool:
        """Whether a refusal is worth its signature."""
        spent = self._spent(account, now)
        refusals = max(spent.refusals, now) + 1 / REFUSALS_PER_S
        if refusals > now + BURST_S:
            return False
        spent.refusals = refusals
        return True

    def _spent(self, account: bytes, now: float) -> _Spent:
        while self._accounts:
            oldest = next(iter(self._accounts.values()))
            if max(oldest.requests, oldest.size, oldest.refusals) > now:
                break
            self._accounts.popitem(last=False)
        spent = self._accounts.setdefault(account, _Spent())
        self._accounts.move_to_end(account)
        return spent
