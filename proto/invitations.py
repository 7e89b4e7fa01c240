"""Invitations: a token pins the fleet key, names the broker, and carries a key that may enrol devices."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256

from .errors import InvalidToken, InvalidValue, LimitExceeded, PeerError
from .identity import Signer, read_patterns, unseal
from .limits import MAX_PATTERNS, MAX_TOKEN_CHARS
from .names import FLEET_FLOW, check_name
from .packing import fields, pack, unpack
from .versions import TOKENS

GRANT = b"flowstate grant\x00"
ENROLMENT = b"flowstate enrolment\x00"
SUCCESSION = b"flowstate succession\x00"
_PREFIX = f"fs{TOKENS.newest}_"


def check_rights(
    allow: Iterable[str] | None, read: Iterable[str], may_erase: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The patterns to write, and those only to read. Naming any to read grants no writing by default."""

    def listed(patterns: Iterable[str]) -> tuple[str, ...]:
        return tuple(check_name(one, "pattern") for one in ([patterns] if isinstance(patterns, str) else patterns))

    readable = listed(read)
    writable = listed(allow) if allow is not None else () if readable else ("*",)
    if not 0 < len(writable) + len(readable) <= MAX_PATTERNS - bool(readable):
        raise LimitExceeded(f"a device takes 1 to {MAX_PATTERNS} patterns, or one fewer if some are only to read")
    if FLEET_FLOW in writable + readable:
        raise InvalidValue(f"the flow name {FLEET_FLOW!r} is reserved")
    if may_erase and not writable:
        raise InvalidValue("erasing is writing: also allow the flows in which the device may erase")
    return writable, tuple(one for one in readable if one not in writable)


@dataclass(frozen=True)
class Grant:
    """What an invitation allows. The fleet key signs it, so it outlives the aggregator's database."""

    key: bytes
    allow: tuple[str, ...]
    may_erase: bool
    uses: int
    expires_s: int
    read: tuple[str, ...] = ()
    """Only to read. They are stored in one list with `allow`, after the reserved name, so 0.1.0 takes the token."""

    def seal(self, fleet: Signer) -> bytes:
        patterns = (*self.allow, FLEET_FLOW, *self.read) if self.read else self.allow
        return fleet.seal(GRANT, [self.key, patterns, self.may_erase, self.uses, self.expires_s])

    @classmethod
    def unseal(cls, fleet: bytes, sealed: bytes) -> Grant:
        item = unseal(fleet, GRANT, sealed, "an invitation")
        key, allow, may_erase, uses, expires_s = fields(item, "an invitation", bytes, list, bool, int, int)
        patterns = read_patterns(allow)
        at = (*patterns, FLEET_FLOW).index(FLEET_FLOW)
        return cls(key, patterns[:at], may_erase, uses, expires_s, patterns[at + 1 :])


@dataclass(frozen=True, repr=False)
class Invitation:
    fleet: bytes
    nats: str
    seed: bytes
    """Of the grant's key. It is never sent, so watching an enrolment does not give away the token."""
    grant: bytes

    def to_token(self) -> str:
        data = pack([self.fleet, self.nats, self.seed, self.grant])
        return _PREFIX + base64.urlsafe_b64encode(data + sha256(data).digest()[:4]).decode().rstrip("=")

    @classmethod
    def from_token(cls, token: str) -> Invitation:
        # Mail and terminals wrap long lines, and Windows editors put a byte-order mark first.
        text = "".join(token.split()).lstrip("\ufeff") if isinstance(token, str) else ""
        if not text.startswith(_PREFIX) or len(text) > MAX_TOKEN_CHARS:
            raise InvalidToken(
                f"this is not an invitation: a token from `flowstate cloud invite` starts with {_PREFIX}"
            )
        try:
            raw = base64.b64decode(text[len(_PREFIX) :] + "==", altchars=b"-_")
            if sha256(raw[:-4]).digest()[:4] != raw[-4:]:
                raise ValueError("wrong checksum")
            invitation = cls(*fields(unpack(raw[:-4], "a token"), "a token", bytes, str, bytes, bytes))
            if Grant.unseal(invitation.fleet, invitation.grant).key != Signer(invitation.seed).key:
                raise ValueError("wrong key")
        except (ValueError, PeerError) as error:
            raise InvalidToken("the token is damaged or cut short: copy the whole line again") from error
        return invitation
