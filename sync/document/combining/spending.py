"""What keeps a share from being used twice, or going below zero: the checks of a write against the present."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ....proto import values
from ....proto.errors import InsufficientShare, UsageError
from ....proto.names import MAIN
from ....proto.records import LOWERING, Operation
from ....proto.values import Path, show_path
from ..cells import Cell
from .stock import NO_STOCK, Stock


def stock_of(cell: Cell) -> Stock:
    return (cell.total and cell.total.stock) or NO_STOCK


def _amounts(operations: Iterable[Operation], device: str) -> Counter[Path]:
    amounts: Counter[Path] = Counter()
    for kind, path, value in operations:
        if kind in LOWERING and value and (taken := values.decode(value))[1] == device:
            amounts[path] += taken[0]
    return amounts


def check_spending(
    operations: Sequence[Operation], set_aside: Sequence[Operation], read: Cell, present: Cell, device: str, branch: str
) -> None:
    """Another handle or process may have spent since `read`, and the present holds whatever they wrote.

    It lacks `set_aside`: what this device wrote with a former key, after that was revoked.
    """
    gone = _amounts(set_aside, device)
    for path, amount in _amounts(operations, device).items():
        _check_branch(path, branch)
        stock = stock_of(present.at(path))
        then, now = stock_of(read.at(path)).account(device), stock.account(device)
        held = max(min(now.share, stock.left), 0)
        if amount > held:
            raise InsufficientShare(f"{device!r} has {held} left of the stock at {show_path(path)}, not {amount}")
        if gone[path] and amount > now.share - gone[path]:
            raise InsufficientShare(
                f"{device!r} has used {gone[path]} of its {now.share} at {show_path(path)} in work that is set aside, "
                "since its former key was revoked: admit that with `flowstate cloud readmit`, or allot more"
            )
        if amount > then.received - max(then.used, now.used):
            raise InsufficientShare(
                f"the state that this write builds on lacks a part of the share of {device!r} at {show_path(path)}: "
                "call get() first"
            )


def check_rewind(read: Cell, target: Cell, present: Cell, device: str, branch: str) -> None:
    """A rewind may change this device's shares alone: another may be spending its own at this moment."""
    for path, before, after in _changed_stocks(read, target, ()):
        for name in sorted({*before.accounts.keys(), *after.accounts.keys()} - {device}):
            if before.account(name) != after.account(name):
                raise UsageError(
                    f"this rewind would change the share of {name!r} in the stock at {show_path(path)}, which only "
                    "that device may lower. Rewind to a later state, or keep the stock in a flow of its own"
                )
        if before.account(device) != after.account(device):
            _check_branch(path, branch)
            if stock_of(present.at(path)) != before:
                raise UsageError(f"the stock at {show_path(path)} has changed since it was read: call get() first")


def _check_branch(path: Path, branch: str) -> None:
    if branch != MAIN:
        raise UsageError(
            f"cannot use the share at {show_path(path)} on the branch {branch!r}, or two branches could each spend it: "
            f"write to {MAIN!r}"
        )


def _changed_stocks(before: Cell, after: Cell, path: Path) -> Iterator[tuple[Path, Stock, Stock]]:
    if before is after:
        return
    if stock_of(before) is not stock_of(after):
        yield path, stock_of(before), stock_of(after)
    for key in dict.fromkeys([*before.children.keys(), *after.children.keys()]):
        yield from _changed_stocks(before.at((key,)), after.at((key,)), (*path, key))
