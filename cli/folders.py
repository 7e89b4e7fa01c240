"""Opens the folder that a command names. Only `join` and `cloud init` ever make one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ..proto.errors import StorageError, UnknownFlow
from .mistakes import Mistake

if TYPE_CHECKING:
    from ..cloud.aggregator import Aggregator
    from ..edge import Replica
    from ..sync.reader import FlowReader


def is_aggregator(folder: str) -> bool:
    return any(Path(folder, name).exists() for name in ("fleet.json", "fleet.key"))


def is_device(folder: str) -> bool:
    return not is_aggregator(folder) and any(Path(folder, name).exists() for name in ("device.key", "flowstate.db"))


def open_device(folder: str, *, create: bool = False, nats: str | None = None) -> Replica:
    if is_aggregator(folder):
        raise Mistake(f"{folder} is an aggregator's folder", "this command takes a device's folder")
    if not create and not is_device(folder):
        raise Mistake(_why_not(folder, "a device's"), "check the path, or make one with `flowstate join`")
    from ..edge import Replica

    return Replica(folder, nats=nats, create=create)


def open_aggregator(folder: str) -> Aggregator:
    if is_device(folder):
        raise Mistake(f"{folder} is a device's folder", "this command takes the folder from `flowstate cloud init`")
    if not is_aggregator(folder):
        raise Mistake(_why_not(folder, "an aggregator's"), "check the path, or make one with `flowstate cloud init`")
    from ..cloud.aggregator import Aggregator

    return Aggregator(folder)


def open_either(folder: str) -> Replica | Aggregator:
    """For reading."""
    if not is_device(folder) and not is_aggregator(folder):
        raise Mistake(_why_not(folder, "a device's or an aggregator's"), "check the path")
    # Opening would make an empty database, and `verify` would then pass.
    if not Path(folder, "flowstate.db").exists():
        cure = "join again" if is_device(folder) else "run `flowstate cloud serve` and let the devices refill it"
        raise StorageError(f"{folder} has lost its database, flowstate.db; restore a backup, or {cure}")
    return open_device(folder) if is_device(folder) else open_aggregator(folder)


def read_flow(holder: Replica | Aggregator, name: str, branch: str = "main") -> FlowReader:
    from ..edge import Replica

    if not isinstance(holder, Replica):
        return holder.flow(name, branch)
    flow = holder.flow(name, create=False)
    if branch == flow.branch_name:
        return flow
    if branch not in flow.branches():
        raise UnknownFlow(f"{name!r} has no branch {branch!r}")
    return flow.branch(branch)


def _why_not(folder: str, whose: str) -> str:
    return f"{folder} is not {whose} folder" if Path(folder).exists() else f"{folder} does not exist"
