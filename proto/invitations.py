"""Invitations: a token pins the fleet key, names the broker, and carries a key that may enrol devices."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from hashlib import sha256

from .errors import InvalidToken, PeerError
from .identity import Signer, read_patterns, unseal
from .limits import MAX_TOKEN_CHARS
from .packing import fields, pack, unpack
from .versions import TOKENS

GRANT = b"flowstate grant\x00"
ENROLMENT = b"flowstate enrolment\x00"
SUCCESSION = b"flowstate succession\x00"
_PREFIX = f"fs{TOKENS.newest}_"


@dataclass(frozen=True)
class Grant:
    """What an invitation allows. The fleet key signs it, so it outlives the aggregator's database."""

    key: bytes
    allow: tuple[str, ...]
    may_erase: bool
    uses: int
    expires_s: int

    def seal(self, fleet: Signer) -> bytes:
        return fleet.seal(GRANT, [self.key, self.allow, self.may_erase, self.uses, self.expires_s])

    @classmethod
    def unseal(cls, fleet: bytes, sealed: bytes) -> Grant:
        item = unseal(fleet, GRANT, sealed, "an invitation")
        key, allow, may_erase, uses, expires_s = fields(item, "an invitation", bytes, list, bool, int, int)
        return cls(key, read_patterns(allow), may_erase, uses, expires_s)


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
