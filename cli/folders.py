"""Opens the folder and the flow that a command names. Nothing is made, not even a database, unless it asks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..proto.errors import StorageError, UnknownFlow
from .errors import CommandError

if TYPE_CHECKING:
    from ..cloud import Aggregator
    from ..edge import Replica
    from ..sync.flow.reader import FlowReader
    from ..sync.flow.writer import FlowWriter

_SECRET, _SECRET_FILE = _VARIABLES = "FLOWSTATE_SECRET", "FLOWSTATE_SECRET_FILE"


def is_aggregator(folder: str) -> bool:
    return any(Path(folder, name).exists() for name in ("fleet.json", "fleet.key"))


def is_device(folder: str) -> bool:
    return not is_aggregator(folder) and any(Path(folder, name).exists() for name in ("device.key", "flowstate.db"))


def check_device(folder: str, *, create: bool = False) -> None:
    if is_aggregator(folder):
        raise CommandError(f"{folder} is an aggregator's folder", "this command takes a device's folder")
    if not create and not is_device(folder):
        raise CommandError(_why_not(folder, "a device's"), "check the path, or make one with `flowstate join`")
    if not create:
        _check_database(folder, "run `flowstate repair DIR`")


def open_device(folder: str, *, create: bool = False, as_program: bool = False, **options: Any) -> Replica:
    """`options` are those of Replica. Only `as_program` does opening a flow count as a use of it."""
    check_device(folder, create=create)
    from ..edge import Replica

    replica = Replica(folder, create=create, **options)
    replica.internal.handles.count_as_use = as_program
    return replica


def open_aggregator(folder: str, *, with_data: bool = False) -> Aggregator:
    """Unless it must be `with_data`, one that has lost its database gets an empty one, for the devices to refill."""
    if is_device(folder):
        raise CommandError(
            f"{folder} is a device's folder", "this command takes the folder from `flowstate cloud init`"
        )
    if not is_aggregator(folder):
        raise CommandError(
            _why_not(folder, "an aggregator's"), "check the path, or make one with `flowstate cloud init`"
        )
    from ..cloud import Aggregator
    from ..cloud.settings import read_settings

    if with_data and not read_settings(Path(folder)).database:
        _check_database(folder, "restore a backup, or run `flowstate cloud serve` and let the devices refill it")
    return Aggregator(folder)


def open_either(folder: str) -> Replica | Aggregator:
    if not is_device(folder) and not is_aggregator(folder):
        raise CommandError(_why_not(folder, "a device's or an aggregator's"), "check the path")
    return open_device(folder) if is_device(folder) else open_aggregator(folder, with_data=True)


def read_flow(holder: Replica | Aggregator, name: str, branch: str = "main") -> FlowWriter:
    """A handle on a flow and a branch that exist. It fetches whatever it reads that the device has evicted."""
    from ..edge import Replica

    if not isinstance(holder, Replica):
        return holder.flow(name, branch, create=False)
    flow = holder.flow(name, create=False)
    if branch == flow.branch_name:
        return flow
    if branch not in flow.branches():
        raise UnknownFlow(f"{name!r} has no branch {branch!r}")
    return flow.branch(branch)


def preview_flow(
    holder: Replica | Aggregator, name: str, branch: str = "main", *, whole: bool = False, fetch: bool = False
) -> FlowReader:
    """A reader whose values hold a stand-in for each tensor; with `whole`, only for those that are not here.

    With `fetch` it gets those. A flow that was evicted is fetched in any case.
    """
    from ..sync.flow.branch import Branch
    from ..sync.flow.reader import FlowReader
    from .display.tensors import PreviewFlow

    handle = read_flow(holder, name, branch)
    with handle.internal.lock:
        return FlowReader(
            Branch(handle.internal.host, PreviewFlow(handle.internal.flow, whole=whole, fetch=fetch), branch)
        )


def is_evicted(holder: Replica | Aggregator, name: str) -> bool:
    flow = holder.host.find(name)
    return flow is not None and bool(flow.evicted)


@contextmanager
def using_secret(file: str | None) -> Iterator[None]:
    """Put --secret-file in place of the environment's secret, which is where every opening of a folder looks."""
    if file is None:
        yield
        return
    from ..sync.storage.folder.key_file import load_secret

    secret = load_secret(Path(file))
    assert secret is not None
    before = {name: os.environ.pop(name) for name in _VARIABLES if name in os.environ}
    # A pipe can be read only once, and some commands open their folder twice.
    name, value = (_SECRET_FILE, file) if os.path.isfile(file) else (_SECRET, secret.hex())
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update(before)


def _check_database(folder: str, cure: str) -> None:
    # Opening would make an empty one, and `verify` would then pass.
    if not Path(folder, "flowstate.db").exists():
        raise StorageError(f"{folder} has lost its database, flowstate.db; {cure}")


def _why_not(folder: str, whose: str) -> str:
    return f"{folder} is not {whose} folder" if Path(folder).exists() else f"{folder} does not exist"
