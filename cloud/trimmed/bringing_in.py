"""Making late work part of its flow: exactly, by loading the trimmed history again, or by writing it anew."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ...proto.errors import NotAllowed, PeerError, UsageError
from ...proto.nodes import NodeKind, SealedNode
from ...proto.parcels import Parcel, Run
from ...proto.records import Kind
from ...sync.document.combining.totals import COMBINING
from ...sync.graph.ancestry import Heads
from ...sync.history.admission import Arrival, accept
from ...sync.history.authoring import Author, Draft
from ...sync.history.bases.rebasing import install
from ...sync.history.host import Host
from ...sync.history.open_flow import OpenFlow
from ...sync.storage.chunks import Trimmed
from ..feed import restarting_feed
from .archive import read_history
from .late_work import LateNodes

_REPEATABLE = frozenset(
    (
        Kind.META,
        Kind.SET,
        Kind.DELETE,
        Kind.DICT,
        Kind.KEEP,
        *COMBINING,
        Kind.APPEND,
        Kind.ADD,
        Kind.DISCARD,
        Kind.TEXT,
    )
)
"""These records name no other node, so they can be written on any state."""
_HISTORY = (
    "give a folder of its archive, or a bundle that `flowstate export --history` made on a device that has it all"
)


class NoHistory(UsageError):
    """The trimmed history cannot be loaded again."""


def with_history(host: Host, flow: OpenFlow, bundles: list[Path]) -> int:
    """In the caller's transaction. Returns how many late nodes were admitted."""
    late, fleet, count = LateNodes(host, flow), host.signer.key, 0
    ends = [flow.id_of(last) for last in flow.base.lasts.values()] if flow.base else []

    def history() -> Iterator[Parcel]:
        for node in late.nodes():  # or they would go with the old log
            flow.chunks.use(late.chunks_of(node))
        yield from read_history(host, flow, bundles)
        if not all(map(flow.position_of, ends)):
            raise NoHistory(f"a part of what was trimmed from flow {flow.name!r} is missing: {_HISTORY}")

    if ends:
        try:
            with restarting_feed(host, flow):
                install(host, flow, b"", history(), ends, list(flow.tips().values()))
        except Trimmed as error:
            raise NoHistory(
                f"the trimmed history of flow {flow.name!r} may hold what was erased since: use --rewrite"
            ) from error
        host.database.run("DELETE FROM trimmed WHERE flow = ?", flow.number)
    for nodes in late.runs():
        accept(host, fleet, fleet, [arrival := Arrival(flow.name, Parcel([], [], [Run.of(nodes)]))])
        if arrival.error and not isinstance(arrival.error, PeerError | NotAllowed):
            raise arrival.error
        late.remove(nodes)  # what is refused now would have been refused then, and its sender is told why
        count += arrival.new_nodes
    host.listener.writing(flow.name)
    return count


def by_rewriting(host: Host, flow: OpenFlow) -> int:
    """In the caller's transaction. It goes on the oldest state here, so that it replaces nothing that came later."""
    late, count = LateNodes(host, flow), 0
    written: dict[bytes, Heads] = {}
    for nodes in late.runs():
        for node in nodes:
            branch, parents = node.header.branch, node.header.parents
            on = flow.graph.reduce(at for parent in parents for at in written.get(parent, ())) or _oldest(flow, branch)
            if node.header.author not in host.trust.revoked:
                on = (Author(host).write(flow, branch, on, _draft(flow, node)),)
                count += 1
            written[node.id] = on
        late.note_trimmed(node.id for node in nodes)  # so that their writers go on from the present
        late.remove(nodes)
    flow.check_present()
    return count


def _oldest(flow: OpenFlow, branch: str) -> Heads:
    heads = flow.heads(branch)
    states = [state for state in flow.base_states if flow.graph.includes(heads, state)] or flow.base_states
    return next(iter(states), heads)


def _draft(flow: OpenFlow, node: SealedNode) -> Draft:
    operations = flow.readable(node)[0].operations()[0]
    if node.header.kind in (NodeKind.REWIND, NodeKind.ERASE) or not _REPEATABLE.issuperset(
        one.kind for one in operations
    ):
        raise UsageError(
            f"the late node {node.id.hex()[:12]} of flow {flow.name!r} is a rewind, an erasure or an edit, "
            f"which makes sense only with the trimmed history: {_HISTORY}"
        )
    return Draft(NodeKind.UPDATE, [one for one in operations if one.value is not None])
