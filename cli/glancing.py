"""Reads a flow without fetching its tensors, and without loading them to print one line about each."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .folders import read_flow

if TYPE_CHECKING:
    from ..cloud.aggregator import Aggregator
    from ..edge import Replica
    from ..sync.reader import FlowReader


def glance(
    holder: Replica | Aggregator, name: str, branch: str = "main", *, whole: bool = False, fetch: bool = False
) -> FlowReader:
    """A reader whose values hold a stand-in for each tensor; with `whole`, only for those that are not here.

    With `fetch` it gets those. A flow that was evicted is fetched in any case.
    """
    from ..sync.reader import FlowReader
    from .tensors import GlancedFlow

    handle = read_flow(holder, name, branch)
    with handle._lock:
        return FlowReader(handle._store, GlancedFlow(handle._flow, whole=whole, fetch=fetch), branch)


def is_evicted(holder: Replica | Aggregator, name: str) -> bool:
    flow = holder._store.find(name)
    return flow is not None and bool(flow.evicted)


def set_aside(reader: FlowReader) -> tuple[str, str]:
    """Two states, whose histories differ by the nodes that revocations have set aside."""
    with reader._lock:
        flow = reader._flow
        held, admitted = flow.tips().values(), map(flow.id_of, flow.head_table.admitted())
        return "+".join(node.hex() for node in held) or "root", "+".join(node.hex() for node in admitted) or "root"
