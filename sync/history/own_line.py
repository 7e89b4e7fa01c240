"""New nodes of one transaction that continue each other. They are stored together, and share signatures."""

from __future__ import annotations

from collections.abc import Callable

from ...proto.identity import Signer
from ...proto.limits import MAX_RUN_NODES
from ...proto.nodes import NODE, SealedNode
from ...proto.parcels import body_bytes
from ..storage.flow_log import FlowLog
from ..storage.nodes import PACK_BYTES, PACK_NODES

_SIGNED_BYTES = 4 << 10
"""What lies under one signature cannot be split, and a slow link must get it through between two cuts."""


class OwnLine:
    def __init__(self, flow: FlowLog, signer: Signer, random: Callable[[int], bytes]) -> None:
        self._flow, self._signer, self._random = flow, signer, random
        self._spare, self._drawn = b"", 0
        self.end = 0
        """The position of the node that was written last. It is a tip, so its child takes the next position."""
        self._nodes: list[SealedNode] = []
        self._size_bytes = self._unsigned = self._unsigned_bytes = 0

    def random(self, size: int) -> bytes:
        """Drawn ahead: each call to the system gives the GIL up, and a busy thread then keeps it for 5 ms."""
        if len(self._spare) < size:
            self._drawn = min(16 * self._drawn + 8, PACK_NODES)
            self._spare = self._random(size * self._drawn)
        taken, self._spare = self._spare[:size], self._spare[size:]
        return taken

    def append(self, node: SealedNode) -> int:
        """Take an unsigned child of `end`. Returns its position."""
        size_bytes = body_bytes(node.body)
        if len(self._nodes) == PACK_NODES or self._size_bytes + size_bytes > PACK_BYTES:
            self.store()
        elif self._unsigned == MAX_RUN_NODES or self._unsigned_bytes + size_bytes > _SIGNED_BYTES:
            self._sign()
        self._nodes.append(node)
        self._size_bytes += size_bytes
        self._unsigned += 1
        self._unsigned_bytes += size_bytes
        self.end += 1
        self._flow.note_id(self.end, node.id)
        return self.end

    def store(self) -> None:
        if self._nodes:
            self._sign()
            nodes, self._nodes, self._size_bytes = self._nodes, [], 0
            end = self._flow.add(nodes, [self.end - len(nodes)])
            assert end == self.end

    def _sign(self) -> None:
        if self._unsigned:
            last = self._nodes[-1]
            self._nodes[-1] = last._replace(signature=self._signer.sign(NODE, last.id))
            self._unsigned = self._unsigned_bytes = 0
