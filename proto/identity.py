"""Keys, and what the fleet key signs about them: certificates and receipts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from .errors import ForgedMessage, MalformedMessage
from .limits import MAX_PATTERNS
from .names import FLEET_FLOW, is_name, matches
from .packing import array_of, fields, pack, unpack
from .versions import CERTIFICATES

CERTIFICATE = b"flowstate certificate\x00"
RECEIPT = b"flowstate receipt\x00"
SIGNATURE_BYTES = 64

_PRIME = 2**255 - 19
_ORDER_8 = 2707385501144840649318225287225658788936804267575313519463743609750303402022
# For a point of small order, one signature verifies for every message.
_SMALL_ORDER_Y = frozenset({0, 1, _PRIME - 1, _ORDER_8, _PRIME - _ORDER_8})


class Signer:
    """An Ed25519 private key. Each use names its domain, so no signature can be passed off as another kind."""

    def __init__(self, seed: bytes) -> None:
        self._private = Ed25519PrivateKey.from_private_bytes(seed)
        self.key = self._private.public_key().public_bytes_raw()

    def sign(self, domain: bytes, data: bytes) -> bytes:
        return self._private.sign(domain + data)

    def seal(self, domain: bytes, item: list[Any]) -> bytes:
        """The packed item and then its signature."""
        data = pack(item)
        return data + self.sign(domain, data)


@lru_cache(maxsize=4096)
def public_key(key: bytes) -> Ed25519PublicKey:
    y = int.from_bytes(key, "little") & ((1 << 255) - 1)
    if len(key) != 32 or y >= _PRIME or y in _SMALL_ORDER_Y:
        raise ForgedMessage("the key is not a usable Ed25519 key")
    return Ed25519PublicKey.from_public_bytes(key)


def check_signature(key: bytes, signature: bytes, domain: bytes, data: bytes, what: str) -> None:
    try:
        public_key(key).verify(signature, domain + data)
    except InvalidSignature:
        raise ForgedMessage(f"the signature of {what} does not verify") from None


def unseal(key: bytes, domain: bytes, sealed: bytes, what: str) -> Any:
    data = sealed[:-SIGNATURE_BYTES]
    check_signature(key, sealed[-SIGNATURE_BYTES:], domain, data, what)
    return unpack(data, what)


def read_patterns(item: Any) -> tuple[str, ...]:
    if not all(map(is_name, array_of(item, "a list of patterns", str, MAX_PATTERNS))):
        raise MalformedMessage("a pattern is empty, too long or holds control characters")
    return tuple(item)


@dataclass(frozen=True)
class Certificate:
    """The fleet's word that a key is a member, and which flows it may touch."""

    serial: int
    name: str
    key: bytes
    read: tuple[str, ...]
    write: tuple[str, ...]
    erase: tuple[str, ...]
    """The flows in which it may erase what others wrote."""
    sealed: bytes

    @classmethod
    def issue(
        cls,
        fleet: Signer,
        serial: int,
        name: str,
        key: bytes,
        allow: tuple[str, ...],
        may_erase: bool,
        read: tuple[str, ...] = (),
    ) -> Certificate:
        erase, read = allow if may_erase else (), allow + read
        sealed = fleet.seal(CERTIFICATE, [CERTIFICATES.newest, serial, name, key, read, allow, erase])
        return cls(serial, name, key, read, allow, erase, sealed)

    @property
    def read_only(self) -> tuple[str, ...]:
        return tuple(one for one in self.read if one not in self.write)

    def may_read(self, flow: str) -> bool:
        return flow == FLEET_FLOW or matches(flow, self.read)

    def may_write(self, flow: str) -> bool:
        return flow != FLEET_FLOW and matches(flow, self.write)

    def may_erase(self, flow: str) -> bool:
        return flow != FLEET_FLOW and matches(flow, self.erase)


@lru_cache(maxsize=16_384)  # an aggregator sees each of its live devices' in turn
def read_certificate(fleet: bytes, sealed: bytes) -> Certificate:
    item = unseal(fleet, CERTIFICATE, sealed, "a certificate (is it from another fleet?)")
    version, serial, name, key, *rights = fields(item, "a certificate", int, int, str, bytes, list, list, list)
    CERTIFICATES.check(version, "a certificate", MalformedMessage)
    read, write, erase = map(read_patterns, rights)
    return Certificate(serial, name, key, read, write, erase, sealed)


def flow_digest(flow: str, tips: Iterable[bytes]) -> bytes:
    """Equal on two replicas exactly when they hold the same nodes of the flow. A receipt is a signature of it."""
    return sha256(pack([flow, sorted(tips)])).digest()
