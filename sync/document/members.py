"""The elements of a set, as their bytes, each with the nodes whose adds of it are live. Immutable."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from rpds import HashTrieMap

from ...proto import values

IS_SET = b""
"""A hidden member that every Add brings, so that a set stays a set when its last element is discarded."""

Adders = tuple[int, ...]


class Members:
    __slots__ = ("_adders", "_by_hash")

    def __init__(
        self, adders: HashTrieMap[bytes, Adders], by_hash: HashTrieMap[int, frozenset[bytes]] | None = None
    ) -> None:
        self._adders = adders
        self._by_hash = by_hash  # made for the first Discard, and then handed on from version to version

    @classmethod
    def of(cls, pairs: Iterable[tuple[bytes, Adders]]) -> Members:
        return cls(HashTrieMap({member: adders for member, adders in pairs if adders}))

    def __len__(self) -> int:
        return len(self._adders)

    def __contains__(self, member: bytes) -> bool:
        return member in self._adders

    def items(self) -> Iterable[tuple[bytes, Adders]]:
        return self._adders.items()

    def adders(self, member: bytes) -> Adders:
        return self._adders.get(member, ())

    def with_adders(self, member: bytes, adders: Adders) -> Members:
        by_hash = self._by_hash
        if by_hash is not None and member != IS_SET:
            by_hash = _filed(by_hash, member, bool(adders))
        return Members(self._adders.insert(member, adders) if adders else self._adders.discard(member), by_hash)

    def equal_to(self, element: bytes) -> set[bytes]:
        """The members that Python's sets take for this element, as they take True and 1.0 for 1."""
        if self._by_hash is None:
            by_hash: HashTrieMap[int, frozenset[bytes]] = HashTrieMap()
            for member in self._adders:
                by_hash = by_hash if member == IS_SET else _filed(by_hash, member, True)
            self._by_hash = by_hash
        wanted, found = values.decode(element), set()
        for member in self._by_hash.get(hash(wanted), frozenset()):
            with suppress(TypeError):  # Decimal(1) and numpy's 1 hash alike, and then refuse to be compared
                if member in self._adders and values.decode(member) == wanted:
                    found.add(member)
        return found


NO_MEMBERS = Members(HashTrieMap())


def _filed(
    by_hash: HashTrieMap[int, frozenset[bytes]], member: bytes, present: bool
) -> HashTrieMap[int, frozenset[bytes]]:
    key = hash(values.decode(member))
    alike = by_hash.get(key, frozenset())
    alike = alike | {member} if present else alike - {member}
    return by_hash.insert(key, alike) if alike else by_hash.discard(key)
