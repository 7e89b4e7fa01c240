"""What a checked bundle shows of one flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from ..proto.errors import UnknownState
from ..proto.identity import SIGNATURE_BYTES, read_certificate
from ..proto.nodes import SealedNode, time_of
from ..proto.packing import unpack
from ..proto.values import Path
from ..proto.warrants import read_warrant
from ..sync.document import reading
from ..sync.document.cells import Cell
from ..sync.flow.branch import state_id_of
from ..sync.flow.state import Candidate
from ..sync.graph.ancestry import Heads
from ..sync.history.host import Host
from ..sync.history.open_flow import OpenFlow
from .disclosure import cells, writers
from .sections import Disclosed
from .signed_nodes import SignedNode, describe, read_records


class Authorship(NamedTuple):
    """A node that one of the state's values comes from."""

    path: Path
    node: str
    author: str
    time: datetime
    revoked: bool


class Proof:
    """`scope` is "state", "nodes" or "history". A proof of nodes has no state: read its `nodes()`."""

    def __init__(
        self, host: Host, flow: OpenFlow, heads: Heads | None, paths: Sequence[Path], name_of: Callable[[bytes], str]
    ) -> None:
        self._store, self._flow, self._heads, self._name_of = host, flow, heads, name_of
        self.flow = flow.name
        self.scope = "history" if not isinstance(flow, Disclosed) else "nodes" if heads is None else "state"
        self.paths = tuple(paths)
        """What is proved; all of it if there are none."""
        self.state_id = None if heads is None else state_id_of(flow, heads)
        self.branches = tuple(sorted({flow.header(head).branch for head in heads or ()}))
        """Those on which the state's newest nodes were written."""

    @cached_property
    def _root(self) -> Cell:
        if self._heads is None:
            raise UnknownState("the bundle proves some nodes and no state: read its nodes")
        return self._flow.engine.root(self._heads)

    @cached_property
    def values(self) -> dict[Any, Any]:
        """The state, or as much of it as lies at `paths`. A conflict shows its provisional value."""
        found: dict[Any, Any] = {}
        for path in self.paths or [(key,) for key in reading.keys(self._root)]:
            if (cell := self._root.at(path)).visible:
                place = found
                for key in path[:-1]:
                    place = place.setdefault(key, {})
                place[path[-1]] = reading.read(cell, self._flow)
        return found

    @cached_property
    def conflicts(self) -> dict[Path, list[Candidate]]:
        flow = self._flow
        return {
            path: [Candidate(value, self._name_of(flow.header(at).author), flow.id_of(at).hex()) for value, at in sides]
            for top in self.paths or [()]
            for path, sides in reading.conflicts(self._root.at(top), flow, top)
        }

    @cached_property
    def erased(self) -> int:
        """How many of the proof's records were erased. The state is computed without them."""
        if isinstance(self._flow, Disclosed):
            return self._flow.erased
        bodies = (self._flow.body(node)[0] for _, node in self._stored())
        return sum(len({part // 2 for part in body.erased()}) for body in bodies)

    @cached_property
    def erasers(self) -> tuple[str, ...]:
        """Who signed those erasures. The state is true only if they were honest: nobody else need have seen one."""
        flow, fleet, names = self._flow, self._store.fleet or b"", set()
        if isinstance(flow, Disclosed):
            chunks = flow.warrants
        else:
            chunks = {chunk for _, node in self._stored() for chunk in flow.body(node)[0].warrants}
        for chunk in chunks:
            sealed = bytes(flow.chunks.content(chunk))
            key, certified = read_warrant(sealed, fleet, flow.name).key, unpack(sealed[:-SIGNATURE_BYTES], "it")[1]
            if certified:
                names.add(read_certificate(fleet, certified).name)
            else:
                names.add(
                    self._name_of(key) if key == fleet or self._store.store.certificates(fleet, key) else key.hex()[:12]
                )
        return tuple(sorted(names))

    def writers(self) -> Iterator[Authorship]:
        """For each path that holds a value, the nodes that wrote it; of a counter or a text, the newest."""
        for path, cell in cells(self._root, self.paths):
            for position in writers(cell, self._flow):
                node = self._flow.node(position)
                author, revoked = self._name_of(node.header.author), self._revoked(position, node.header.author)
                yield Authorship(path, node.id.hex(), author, time_of(node.header.time_ms), revoked)

    def nodes(self) -> Iterator[SignedNode]:
        """All that the bundle holds of the flow, parents first."""
        flow = self._flow
        if isinstance(flow, Disclosed):
            for node, header, body, withheld, revoked in flow.shown():
                yield describe(
                    node, header, self._name_of(header.author), revoked, read_records(body, flow.large, withheld)
                )
        else:
            for position, (node, header, stored, _) in self._stored():
                body = flow.readable(SealedNode(node, header, stored, None))[0]
                author, revoked = self._name_of(header.author), self._revoked(position, header.author)
                yield describe(node, header, author, revoked, read_records(body, flow.large))

    def _stored(self) -> Iterator[tuple[int, SealedNode]]:
        graph = self._flow.graph
        for span in graph.in_order(graph.unseen(self._flow.tips())):
            yield from self._flow.sealed(*span)

    def _revoked(self, position: int, author: bytes) -> bool:
        if isinstance(self._flow, Disclosed):
            return self._flow.is_revoked(position)
        return not self._store.trust.covers(self._flow, position, author)
