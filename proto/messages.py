"""The signed envelope around every message, and the subjects that messages travel on."""

from __future__ import annotations

from enum import IntEnum
from hashlib import sha256
from typing import Any, NamedTuple

from . import errors
from .errors import FlowStateError, ForgedMessage, LimitExceeded, MalformedMessage, PeerError, ReplayedMessage
from .identity import SIGNATURE_BYTES, Signer, check_signature
from .limits import MAX_MESSAGE_BYTES
from .message_bodies import Refusal, on_wire
from .packing import compress, decompress, fields, pack, unpack
from .versions import MESSAGES

MESSAGE = b"flowstate message\x00"
LINK_BYTES = 8
REQUEST_ID_BYTES = 12
MAX_GAP_S = 0.5
_GAP_BYTES = 2


class MessageKind(IntEnum):
    ENROL = 1
    FOLLOW = 2
    COMPARE = 3
    EXCHANGE = 4
    REPLY = 5
    REFUSAL = 6
    NOTICE = 7
    ANNOUNCE = 8
    CHUNKS = 9
    HELLO = 10
    REPORT = 11
    BASE = 12
    PAST = 13
    CLAIM = 14


REQUESTS = (MessageKind.FOLLOW, MessageKind.COMPARE, MessageKind.EXCHANGE, MessageKind.CHUNKS)
"""What a member may ask, of the aggregator or of a peer."""
BROADCASTS = (MessageKind.ANNOUNCE, MessageKind.HELLO)


class Message(NamedTuple):
    kind: int
    sender: bytes
    receiver: bytes
    """A device's key, or the fleet's for the aggregator and for broadcasts."""
    link: bytes
    """Tells apart the processes, and clones, that share a key."""
    request: bytes
    """Random in a request, and repeated in its answer."""
    certificate: bytes
    """The sender's; when enrolling, the invitation's key, whose inbox gets the answer. The aggregator has none, and
    its replies carry `gap_s` here, which devices of the first release ignore."""
    payload: bytes
    trust: bytes = b""
    """In a request: the digest of the revocations that the sender knows. In the aggregator's reply: the id of a restore
    for which it waits for REPORTs. Devices of the first release ignore that, and send none."""

    @property
    def gap_s(self) -> float:
        """How far apart a loaded aggregator asks a device to start its exchanges for live writes."""
        gap_ms = int.from_bytes(self.certificate, "big") if len(self.certificate) == _GAP_BYTES else 0
        return min(gap_ms / 1000, MAX_GAP_S)

    def with_gap(self, gap_s: float) -> Message:
        return self._replace(certificate=round(gap_s * 1000).to_bytes(_GAP_BYTES, "big"))

    def body(self) -> Any:
        """For a record of `bodies` to read. Decompress only once the sender is known to be entitled to the effort."""
        return unpack(decompress(self.payload, MAX_MESSAGE_BYTES, "a message"), "a message's body")

    def seal(self, signer: Signer, fleet: bytes) -> bytes:
        data = pack([MESSAGES.newest, *self])
        return data + signer.sign(MESSAGE, fleet + sha256(data).digest())


def payload(body: Any) -> bytes:
    data = pack(on_wire(body))
    if len(data) > MAX_MESSAGE_BYTES - (16 << 10):  # the rest is the envelope's
        raise LimitExceeded(f"a message of {len(data)} bytes does not fit in {MAX_MESSAGE_BYTES}")
    return compress(data)


def open_message(data: bytes, fleet: bytes, receiver: bytes) -> Message:
    """Check a message's shape, signature and address. Whether its sender is a member is the caller's to check."""
    if len(data) > MAX_MESSAGE_BYTES:
        raise MalformedMessage(f"a message of {len(data)} bytes is over the limit of {MAX_MESSAGE_BYTES}")
    signed = data[:-SIGNATURE_BYTES]
    version, *rest = fields(unpack(signed, "a message"), "a message", int, int, *[bytes] * 7)
    MESSAGES.check(version, "a message", MalformedMessage)
    message = Message(*rest)
    if len(message.link) != LINK_BYTES or len(message.request) != REQUEST_ID_BYTES:
        raise MalformedMessage("a message has a link or request id of the wrong length")
    check_signature(message.sender, data[-SIGNATURE_BYTES:], MESSAGE, fleet + sha256(signed).digest(), "a message")
    if message.receiver != (fleet if message.kind in BROADCASTS else receiver):
        raise ReplayedMessage("a message was meant for another receiver")
    return message


class OtherRevocations(PeerError):
    """The two sides know different revocations, and must exchange those before anything else."""


class Withheld(PeerError):
    """The aggregator was restored, and hands nothing out yet. It has taken what it was sent."""


class BelowBase(PeerError):
    """The other side has trimmed the part of the history that this needs."""


# A refusal names its cause by one of these words, never by anything that would be imported.
_CAUSES: dict[str, type[FlowStateError]] = {
    "token": errors.InvalidToken,
    "trust": OtherRevocations,
    "restored": Withheld,
    "trimmed": BelowBase,
    "revoked": errors.Revoked,
    "not-allowed": errors.NotAllowed,
    "limit": LimitExceeded,
    "invalid": errors.InvalidValue,
    "malformed": MalformedMessage,
    "forged": ForgedMessage,
    "damaged": errors.Corrupted,
    "storage": errors.StorageError,
}


class Unavailable(PeerError):
    """The other side's disk failed. Trying again later may work."""


class Busy(Unavailable):
    """The other side has too much to do, or the sender is over its rate."""

    def __init__(self, text: str, wait_s: float = 1.0) -> None:
        super().__init__(text)
        self.wait_s = wait_s


def refusal_of(error: FlowStateError) -> Refusal:
    text = str(error).encode(errors="replace")[:600].decode(errors="ignore")
    if isinstance(error, errors.Evicted):
        return Refusal("trimmed", text, 0)
    if isinstance(error, Busy):
        return Refusal("busy", text, round(error.wait_s * 1000))
    return Refusal(next((word for word, kind in _CAUSES.items() if isinstance(error, kind)), "other"), text, 0)


def error_of(refusal: Refusal, by: str = "the aggregator") -> FlowStateError:
    word, text, wait_ms = refusal
    if word == "busy":
        return Busy(f"{by} refused: {text[:600]}", wait_ms / 1000)
    kind = Unavailable if word == "storage" else PeerError if word == "damaged" else _CAUSES.get(word, PeerError)
    return kind(f"{by} refused: {text[:600]}")


def _token(key: bytes) -> str:
    return sha256(key).hexdigest()[:24]


def request_subject(fleet: bytes) -> str:
    return f"flowstate.{_token(fleet)}.cloud"


def broadcast_subject(fleet: bytes) -> str:
    return f"flowstate.{_token(fleet)}.all"


def inbox_subject(fleet: bytes, device: bytes, link: bytes) -> str:
    return f"flowstate.{_token(fleet)}.device.{_token(device)}.{link.hex()}"
