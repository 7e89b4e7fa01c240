"""A stock, in shares that only their owners lower: the bounded counter of Balegas and others."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from rpds import HashTrieMap

from ....proto.records import Kind


class Account(NamedTuple):
    received: int = 0
    used: int = 0
    """Spent, or given to others."""

    @property
    def share(self) -> int:
        return self.received - self.used


class Stock(NamedTuple):
    accounts: HashTrieMap[str, Account] = HashTrieMap()
    left: int = 0
    """The sum of the shares."""
    overdrawn: int = 0
    """How many shares are below zero, as when the stock was deleted while a device spent from it."""
    newest: int = 0

    def account(self, device: str) -> Account:
        return self.accounts.get(device, Account())

    def shares(self) -> dict[str, int]:
        return {device: account.share for device, account in sorted(self.accounts.items())}

    def readings(self) -> Iterator[Any]:
        """What is left. An overdraft is not hidden: it makes a conflict, whose other side is the shares."""
        yield max(self.left, 0)
        if self.overdrawn:
            yield self.shares()

    def booked(self, device: str, received: int, used: int) -> Stock:
        old = self.account(device)
        new = Account(old.received + received, old.used + used)
        overdrawn = self.overdrawn + (new.share < 0) - (old.share < 0)
        return Stock(self.accounts.insert(device, new), self.left + received - used, overdrawn, self.newest)

    def changed(self, kind: Kind, value: list[Any], times: int) -> Stock:
        amount, device = value[0] * times, value[1]
        if kind is Kind.ALLOT:
            return self.booked(device, amount, 0)
        stock = self.booked(device, 0, amount)
        return stock.booked(value[2], amount, 0) if kind is Kind.GIVE else stock


NO_STOCK = Stock()
