"""Writing bundles: a state, some nodes, or whole histories."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..proto import values
from ..proto.bundles import MAX_CHOSEN_NODES, MAX_CHOSEN_PATHS, FrameWriter, Manifest, Tag
from ..proto.errors import (
    Corrupted,
    DamagedCache,
    InvalidValue,
    LimitExceeded,
    NotAllowed,
    StorageError,
    UnknownFlow,
    UsageError,
)
from ..proto.identity import Certificate
from ..proto.limits import INLINE_BODY_BYTES, MAX_DEPTH
from ..proto.names import FLEET_FLOW, MAIN, check_flow_name, check_name, is_key
from ..proto.nodes import SealedNode
from ..proto.parcels import continues
from ..proto.records import SALT_BYTES, Body, chunk_id, split
from ..proto.values import Path
from ..proto.versions import BUNDLES
from ..sync.flow.branch import Branch, state_id_of
from ..sync.flow.reader import FlowReader
from ..sync.graph.ancestry import Heads
from ..sync.history.carrying import history_items, signed_end
from ..sync.history.host import Host
from ..sync.history.open_flow import OpenFlow
from ..sync.storage.chunks import Trimmed
from ..sync.storage.folder.bundle_files import File, writing
from .disclosure import Needs, cells, outermost, records, touches, widen, writers

if TYPE_CHECKING:
    from ..cloud import Aggregator
    from ..edge import Replica

_NODES_AT_ONCE = 64
_ATTEMPTS = 3


@dataclass(frozen=True)
class Exported:
    flows: tuple[str, ...]
    nodes: int
    size_bytes: int
    fleet: str
    """The key to check it with. A device that has joined no fleet signs with its own."""
    state_id: str | None
    evicted_flows: tuple[str, ...] = ()
    """Left out of an export of all flows, since only the aggregator holds them."""


class _Stale(StorageError):
    """An erasure or a damaged cache made what was read invalid, so the export must start again."""


class Writer:
    """Writes one bundle."""

    def __init__(self, host: Host, write: Callable[[bytes], object], max_bytes: int | None, fetches: bool) -> None:
        certificate, key = host.store.own_certificate(), host.signer.key
        self.host, self.fleet, self._fetches = host, host.fleet or key, fetches
        sealed = certificate.sealed if certificate else b""
        manifest = Manifest(BUNDLES.newest, self.fleet, key, sealed, time.time_ns() // 10**6, host.fleet is None)
        self.frames = FrameWriter(write, host.signer, manifest, max_bytes)
        self.names: list[str] = []
        self.nodes = 0
        self.state_id: str | None = None
        self._authors: set[bytes] = {self.fleet}
        self._chunks: set[bytes] = set()

    @contextmanager
    def flow(self, flow: OpenFlow, scope: str, heads: Heads | None, paths: Sequence[Path] = ()) -> Iterator[None]:
        revision, self._chunks = (flow.revision, flow.trims), set()
        with self.host.database.lock:
            ids = None if heads is None else sorted(map(flow.id_of, heads))
            self.state_id = None if heads is None or scope == "nodes" else state_id_of(flow, heads)
        self.frames.add(Tag.FLOW, flow.name, scope, ids, [values.encode(list(path)) for path in paths])
        self.names += [] if flow.name == FLEET_FLOW else [flow.name]
        try:
            yield
        except (Corrupted, Trimmed):
            self._check_revision(flow, revision)
            raise
        self._check_revision(flow, revision)

    def _check_revision(self, flow: OpenFlow, revision: tuple[int, int]) -> None:
        with self.host.database.lock:
            self.host.refresh(flow)
        if (flow.revision, flow.trims) != revision:
            raise _Stale(f"erasures or trimming keep changing flow {flow.name!r} while it is exported: try again")

    def author(self, key: bytes) -> None:
        if key not in self._authors:
            self._authors.add(key)
            for certificate in self.host.store.certificates(self.fleet, key):
                self.frames.add(Tag.CERTIFICATE, certificate.sealed)

    def chunks(self, flow: OpenFlow, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            if chunk not in self._chunks:
                self._chunks.add(chunk)
                read = partial(flow.chunks.get, chunk)
                self.frames.add(Tag.CHUNK, self.host.fetching(flow, read) if self._fetches else read())

    def history(self, flow: OpenFlow, heads: Heads | None) -> None:
        with self.host.database.lock:
            spans = flow.held(flow.graph.unseen(flow.tips() if heads is None else heads))
        with self.flow(flow, "part" if flow.trims else "history", None if flow.trims else heads):
            for run, chunks in history_items(self.host, flow, self.fleet, spans):
                self.author(run.author)
                self.chunks(flow, chunks)
                self.frames.add(Tag.RUN, run)
                self.nodes += 0 if flow.name == FLEET_FLOW else len(run.steps)

    def line(self, flow: OpenFlow, first: int, last: int, withheld: Callable[[int, Body], set[int]]) -> None:
        """A stretch of one segment, and after it the bare headers that lead to a signature."""
        lock = self.host.database.lock
        with lock:
            end = signed_end(flow, last)
        for start in range(first, end + 1, _NODES_AT_ONCE):
            with lock:
                batch = list(flow.sealed(start, min(start + _NODES_AT_ONCE, end)))
            following: list[SealedNode | None] = [node for _, node in batch[1:]]
            for (position, node), after in zip(batch[:_NODES_AT_ONCE], [*following, None], strict=False):
                self.author(node.header.author)
                with lock:
                    revoked = not self.host.trust.covers(flow, position, node.header.author)
                    body = flow.readable(node)[0] if position <= last else None
                    hidden = withheld(position, body) if body else set()
                stored = None if body is None else self._body(flow, body.without(hidden) if hidden else body)
                signature = None if after and continues(node, after) else node.signature
                self.frames.add(Tag.NODE, node.header.encode(), stored, signature, revoked)
                self.nodes += position <= last

    def _body(self, flow: OpenFlow, body: Body) -> bytes | list[bytes]:
        self.chunks(flow, body.chunks())
        data = body.encode()
        if len(data) <= INLINE_BODY_BYTES:
            return data
        chunks = [os.urandom(SALT_BYTES) + part for part in split(data)]
        for chunk in chunks:
            self.frames.add(Tag.CHUNK, chunk)
        return list(map(chunk_id, chunks))


def write_bundle(
    host: Host, file: File, max_bytes: int | None, fill: Callable[[Writer], None], fetches: bool = True
) -> Exported:
    host.database.check_open()
    attempts = 0
    while True:
        try:
            with writing(file) as write:
                writer = Writer(host, write, max_bytes, fetches)
                fill(writer)
                writer.frames.finish()
            size_bytes = writer.frames.size_bytes
            return Exported(tuple(writer.names), writer.nodes, size_bytes, writer.fleet.hex(), writer.state_id)
        except _Stale:
            if (attempts := attempts + 1) == _ATTEMPTS:
                raise


def export_state(
    flow: FlowReader,
    file: File,
    state_id: str | None = None,
    *,
    paths: Iterable[Any] = (),
    max_bytes: int | None = None,
) -> Exported:
    """A signed snapshot of a state, by default the present, or of some of its `paths`: keys, or tuples of keys.

    Values that it does not consist of are withheld. Raises LimitExceeded rather than write more than `max_bytes`.
    """
    host, stored, heads = open_state(flow, state_id, whole=True)
    asked = _paths(paths)

    def fill(writer: Writer) -> None:
        with host.database.lock:
            root, spans = stored.engine.root(heads), stored.graph.in_order(stored.graph.unseen(heads))
        chosen = outermost(widen(root, path) for path in asked)
        needs = Needs(stored, root, heads, chosen)
        with writer.flow(stored, "state", heads, chosen), _fresh_cache(stored):
            for first, last in spans:
                writer.line(stored, first, last, needs.withheld)

    return write_bundle(host, file, max_bytes, fill, flow.internal.fetches)


def export_nodes(
    flow: FlowReader, file: File, node_ids: Iterable[str], *, paths: Iterable[Any] = (), max_bytes: int | None = None
) -> Exported:
    """Proof that these nodes were written, with nothing of the history around them. `paths` picks among the records."""
    host, stored, _ = open_state(flow, None)
    chosen = outermost(_paths(paths))
    with host.database.lock:
        positions = sorted(
            {flow.internal.position_of(one) for one in ([node_ids] if isinstance(node_ids, str) else node_ids)}
        )
    if not 0 < len(positions) <= MAX_CHOSEN_NODES:
        raise LimitExceeded(f"a bundle of nodes takes 1 to {MAX_CHOSEN_NODES} of them, not {len(positions)}")

    def withheld(position: int, body: Body) -> set[int]:
        others = (index for index, one in records(body) if chosen and not (one and touches(one.path, chosen)))
        return {part for index in others for part in (index - 1, index)}

    def fill(writer: Writer) -> None:
        with writer.flow(stored, "nodes", None, chosen):
            for position in positions:
                writer.line(stored, position, position, withheld)

    return write_bundle(host, file, max_bytes, fill, flow.internal.fetches)


def export_history(
    holder: Replica | Aggregator,
    file: File,
    flows: Iterable[str] | None = None,
    *,
    state_id: str | None = None,
    device: str | None = None,
    max_bytes: int | None = None,
) -> Exported:
    """All nodes of the named flows, or of all, with the fleet's revocations: what `load` takes.

    Of a trimmed flow it is the part that is kept, which only a replica with the rest can load.

    `state_id` ends one flow's history at that state. `device` leaves out the flows that it may not read.
    """
    host = store_of(holder)
    names = holder.flows() if flows is None else list(dict.fromkeys([flows] if isinstance(flows, str) else flows))
    if unknown := [name for name in names if host.find(check_flow_name(name)) is None]:
        raise UnknownFlow(f"there is no flow {unknown[0]!r} here")
    if state_id is not None and len(names) != 1:
        raise UsageError("a state belongs to one flow: name that flow alone")
    if own := host.store.own_certificate():
        # What was written before joining, outside the invitation, stays on the device as it does in a sync.
        names = names if flows is not None else [name for name in names if own.may_write(name)]
        if barred := [name for name in names if not own.may_write(name)]:
            raise NotAllowed(f"the flow {barred[0]!r} stays on this device: its invitation allows only {own.write}")
    if device is not None:
        names = list(filter(_certificate_of(host, device).may_read, names))
    # The aggregator has all of an evicted flow, and may be out of reach.
    evicted = {name for name in names if flows is None and host.ensure(name).evicted}
    names = [name for name in names if name not in evicted]

    def fill(writer: Writer) -> None:
        if revocations := host.find(FLEET_FLOW):
            writer.history(revocations, None)
        for name in names:
            _, stored, heads = open_state(FlowReader(Branch(host, host.ensure(name), MAIN)), state_id)
            writer.history(stored, None if state_id is None else heads)

    return replace(write_bundle(host, file, max_bytes, fill), evicted_flows=tuple(sorted(evicted)))


def writers_of(flow: FlowReader, state_id: str | None = None, paths: Iterable[Any] = ()) -> list[str]:
    """The ids of the nodes that wrote a state's values at `paths`; of a counter or a text, the newest."""
    host, stored, heads = open_state(flow, state_id)
    with host.database.lock:
        root = stored.engine.root(heads)
        chosen = outermost(widen(root, path) for path in _paths(paths))
        found = {position for _, cell in cells(root, chosen) for position in writers(cell, stored)}
        return [stored.id_of(position).hex() for position in sorted(found)]


@contextmanager
def _fresh_cache(flow: OpenFlow) -> Iterator[None]:
    try:
        yield
    except DamagedCache as error:
        with flow.database.lock:
            flow.engine.rebuild(())
        raise _Stale(str(error)) from None


def store_of(holder: Replica | Aggregator) -> Host:
    host = getattr(holder, "host", None)
    if not isinstance(host, Host):
        raise UsageError(f"this takes a Replica or an Aggregator, not a {type(holder).__name__}")
    host.database.check_open()
    return host


def open_state(flow: FlowReader, state_id: str | None, whole: bool = False) -> tuple[Host, OpenFlow, Heads]:
    if not isinstance(flow, FlowReader):
        raise UsageError(f"this takes a flow, such as replica.flow(name), not a {type(flow).__name__}")
    host, stored = flow.internal.host, flow.internal.flow
    host.database.check_open()
    if stored.evicted:
        host.listener.fetch(stored, [])

    def heads() -> Heads:
        if whole and stored.trims:
            raise Trimmed(f"a proof of a state needs the whole history of flow {stored.name!r}, which is not kept here")
        return flow.internal.heads_of(state_id)

    return host, stored, flow.internal.run(heads)


def _paths(paths: Iterable[Any]) -> list[Path]:
    listed = [one if type(one) is tuple else (one,) for one in ([paths] if isinstance(paths, str) else paths)]
    if len(listed) > MAX_CHOSEN_PATHS:
        raise LimitExceeded(f"a bundle takes at most {MAX_CHOSEN_PATHS} paths")
    for path in listed:
        if not 0 < len(path) <= MAX_DEPTH or not all(map(is_key, path)):
            raise InvalidValue(f"{path!r:.80} is not a path: give a key, or a tuple of keys")
    return listed


def _certificate_of(host: Host, device: str) -> Certificate:
    host.refresh()
    rows = host.database.rows(
        "SELECT DISTINCT key FROM certificates WHERE name = ? ORDER BY key", check_name(device, "device name")
    )
    for (key,) in rows:
        if key not in host.trust.revoked and (held := host.store.certificates(host.fleet or b"", key)):
            return held[0]
    raise UsageError(f"the device {device!r} is revoked" if rows else f"no device named {device!r} is known here")
