"""Making, signing and storing new nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..proto.errors import LimitExceeded
from ..proto.identity import Signer
from ..proto.limits import FORMAT_VERSION, INLINE_BODY_BYTES, INLINE_VALUE_BYTES, MAX_GENERATION, MAX_PARENTS
from ..proto.nodes import NODE, ORIGINS, Header, NodeKind, SealedNode, node_id
from ..proto.parcels import wrap
from ..proto.records import SEED_BYTES, Body, Kind, Operation, Reference, holds_list
from .environment import Environment
from .flow_store import FlowStore
from .graph import Heads, top_generation


class Draft(NamedTuple):
    kind: NodeKind
    operations: Sequence[Operation] = ()
    flags: int = 0
    origin: int = ORIGINS.index("agent")


class Author:
    def __init__(self, signer: Signer, environment: Environment) -> None:
        self._signer = signer
        self._environment = environment

    def write(self, flow: FlowStore, branch: str, base: Heads, draft: Draft, target: Heads = ()) -> int:
        """Commit a node on `base`, with join nodes before it where needed. `target` is for a rewind."""
        with flow.database.write():
            room = MAX_PARENTS // 2 if target else MAX_PARENTS
            parents, target = (self._fold(flow, branch, heads, room) for heads in (base, target))
            operations = [self._chunked(flow, operation) for operation in draft.operations]
            position, size_bytes = self._add(flow, branch, {*parents, *target}, draft, operations, target)
        if draft.kind is not NodeKind.REWIND:
            flow.engine.wrote(base, position, operations, size_bytes)
        return position

    def _fold(self, flow: FlowStore, branch: str, heads: Heads, room: int) -> Heads:
        while len(heads) > room:
            groups = (set(heads[start : start + MAX_PARENTS]) for start in range(0, len(heads), MAX_PARENTS))
            heads = tuple(self._add(flow, branch, group, Draft(NodeKind.JOIN), (), ())[0] for group in groups)
        return heads

    def _chunked(self, flow: FlowStore, operation: Operation) -> Operation:
        value = operation.value
        if value is None or len(value) <= INLINE_VALUE_BYTES or operation.kind is Kind.EDIT:
            return operation
        reference = Reference(len(value), holds_list(value), flow.chunks.add(value, self._environment.random))
        return operation._replace(value=reference.encode())

    def _add(
        self,
        flow: FlowStore,
        branch: str,
        parents: set[int],
        draft: Draft,
        operations: Sequence[Operation],
        target: Heads,
    ) -> tuple[int, int]:
        random = self._environment.random
        ordered = sorted(parents, key=flow.id_of)
        generation = top_generation(ordered) + 1
        if generation > MAX_GENERATION:
            raise LimitExceeded(f"flow {flow.name!r} has reached {MAX_GENERATION} generations")
        body = Body.build(random(SEED_BYTES), operations)
        data = body.encode()
        header = Header(
            FORMAT_VERSION,
            flow.name,
            branch,
            [flow.id_of(parent) for parent in ordered],
            generation,
            self._signer.key,
            wrap(int(self._environment.clock() * 1000)),
            int(draft.kind),
            sum(1 << n for n, parent in enumerate(ordered) if parent in target),
            int(draft.flags),
            draft.origin,
            body.digest(),
        )
        node = node_id(header.encode())
        if known := flow.position_of(node):  # a node without records has no salt, so it can repeat under a still clock
            return known, len(data)
        stored = data if len(data) <= INLINE_BODY_BYTES else flow.chunks.add(data, random)
        return flow.add([SealedNode(node, header, stored, self._signer.sign(NODE, node))], ordered), len(data)
