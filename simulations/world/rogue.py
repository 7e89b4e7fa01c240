"""A faulty member: a second program on a device, which holds its key and ignores the rules.

It talks to the simulated aggregator and peers. The device's own replica goes on beside it, and must still converge.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from random import Random
from typing import Any

from ...proto import message_bodies as bodies
from ...proto import messages, values
from ...proto.identity import Signer
from ...proto.limits import MAX_BATCH_BYTES
from ...proto.messages import LINK_BYTES, REQUEST_ID_BYTES, Message, MessageKind
from ...proto.names import MAIN
from ...proto.nodes import NODE, Header, NodeKind, SealedNode, node_id
from ...proto.packing import pack, unpack
from ...proto.parcels import Parcel, Piece, Run, Want
from ...proto.records import SALT_BYTES, SEED_BYTES, Body, Form, Kind, Reference, chunk_id
from ...proto.versions import NODES
from ...proto.warrants import write_warrants
from ..ledger.record import CLOUD, Ledger

_MEAN_GAP_S = 3.0
ROGUE_KEY = "rogue"
"""Whatever it writes that does make sense lies under this key, so that it leaves agents' own values alone."""
_JUNK: tuple[Any, ...] = (None, True, -1, 0, 2**63 - 1, 1.5, "", "\0", b"", bytes(32), [], [[]], [bytes(32)])


class Rogue:
    """Implements `Machine`."""

    unanswered = 0
    times_out_at = math.inf

    def __init__(
        self,
        signer: Signer,
        fleet: bytes,
        certificate: bytes,
        ledger: Ledger,
        random: Random,
        trust: Callable[[], bytes],
        peers: Callable[[], list[tuple[bytes, bytes]]],
    ) -> None:
        """`trust` gives the digest of the revocations, without which its requests are refused."""
        self.login = self._signer = signer
        self.fleet, self._certificate, self._ledger, self._random = fleet, certificate, ledger, random
        self.faults, self.trust, self.peers = ledger.faults, trust, peers
        self._to_peers: list[tuple[str, bytes]] = []
        self._link = random.randbytes(LINK_BYTES)
        self.request_subject = messages.request_subject(fleet)
        self.inbox_subject = messages.inbox_subject(fleet, signer.key, self._link)
        self.broadcast_subject = messages.broadcast_subject(fleet)
        self._next_s = 0.0
        self._queue: list[tuple[MessageKind, Any]] = []

    def deadline(self) -> float:
        return self._next_s

    def poll(self, now: float) -> bytes | None:
        if now >= self._next_s:
            self._next_s = now + 2 * _MEAN_GAP_S * self._random.random()
            flows = sorted(name for name, nodes in self._ledger.held[CLOUD].items() if nodes) or [ROGUE_KEY]
            frauds = self._fork, self._forgery, self._forbidden_erasure
            actions = *frauds, self._invalid_records, self._impossible_node, self._garbled_message
            self.faults[f"rogue: {self._random.choice(actions)(self._random.choice(flows))}"] += 1
        while self._queue:
            kind, body = self._queue.pop(0)
            receiver, link = self._random.choice([(self.fleet, b"")] * 2 + self.peers())
            request, payload = self._random.randbytes(REQUEST_ID_BYTES), messages.payload(body)
            parts = self._signer.key, receiver, self._link, request, self._certificate, payload, self.trust()
            data = Message(kind, *parts).seal(self._signer, self.fleet)
            if not link:
                return data
            self.faults["rogue: lied to a peer"] += 1
            self._to_peers.append((messages.inbox_subject(self.fleet, receiver, link), data))
        return None

    def poll_peers(self, now: float) -> list[tuple[str, bytes]]:
        outgoing, self._to_peers = self._to_peers, []
        return outgoing

    def receive(self, data: bytes, now: float) -> None:
        """It does not care what the answer is."""

    def connected(self, now: float) -> None:
        self._next_s = min(self._next_s, now)

    def unreachable(self, reason: str, now: float) -> None:
        self._queue.clear()

    def _invalid_records(self, flow: str) -> str:
        random = self._random
        parts = [part for _ in range(random.randint(1, 4)) for part in self._record()]
        kind = random.choice([NodeKind.UPDATE, *NodeKind])
        parents = self._parents(flow, random.randint(0, 3))
        target = random.randrange(1 << len(parents)) if kind is NodeKind.REWIND else 0
        self._push(
            self._node(flow, parents, parts, kind=int(kind), target=target, time_ms=random.randint(-(2**62), 2**62))
        )
        return "signed a node of nonsense"

    def _fork(self, flow: str) -> str:
        """Two children of one node, each sent as if it were the only one."""
        parents = self._parents(flow, 1)
        for story in ("one", "another"):
            self._push(
                self._node(flow, parents, [values.encode([int(Kind.SET), ROGUE_KEY, "story"]), values.encode(story)])
            )
        return "told two different stories"

    def _forgery(self, flow: str) -> str:
        others = sorted(set(self._ledger.keys.values()) - {self._signer.key}) or [self._random.randbytes(32)]
        parts = [values.encode([int(Kind.SET), ROGUE_KEY, "forged"]), values.encode(True)]
        self._push(self._node(flow, self._parents(flow, 1), parts, author=self._random.choice(others)))
        return "forged another's node"

    def _forbidden_erasure(self, flow: str) -> str:
        """A warrant for the records of everybody but itself, without the right to erase them."""
        held = sorted(self._ledger.held[CLOUD][flow])
        targets = [(node, {0, 1}) for node in held if self._ledger.headers[node].author != self._signer.key][:20]
        warrant = next(write_warrants(self._signer, b"", flow, targets or [(bytes(32), {0})]))
        chunk = self._random.randbytes(SALT_BYTES) + warrant
        parts = [values.encode([int(Kind.ERASE)]), Reference(len(warrant), Form.OTHER, [chunk_id(chunk)]).encode()]
        node = self._node(flow, self._parents(flow, 1), parts, kind=int(NodeKind.ERASE))
        self._push(node, Piece(chunk_id(chunk), len(chunk), 0, chunk))
        return "ordered others' records erased"

    def _impossible_node(self, flow: str) -> str:
        parents = self._parents(flow, 1)
        invalid = self._random.choice(({"generation": 1000}, {"parents": [self._random.randbytes(32)]}, {"kind": 99}))
        self._push(self._node(flow, parents, [], invalid))
        return "signed an impossible node"

    def _garbled_message(self, flow: str) -> str:
        random, node = self._random, self._node(flow, self._parents(flow, 1), [])
        parcel = Parcel([self._certificate], [Piece(random.randbytes(32), 100, 0, bytes(50))], [Run.of([node])])
        asked = bodies.FlowRequest(flow, node.header.parents, [], True, [Want(bytes(32), 0)], parcel)
        follows = [bodies.Follow(False, flow), bodies.Follow(True, "*")]
        kind, body = random.choice(
            [
                (MessageKind.EXCHANGE, bodies.ExchangeRequest(1000, [asked])),
                (MessageKind.COMPARE, bodies.CompareRequest(b"", True, 1000, [bodies.RangeDigest(b"", bytes(16))])),
                (MessageKind.CHUNKS, bodies.ChunksRequest(flow, 1000, [bytes(32)], parcel.pieces, [], 0)),
                (MessageKind.FOLLOW, bodies.FollowRequest(b"", True, follows)),
                (random.choice(list(MessageKind)), [b"", b""]),
            ]
        )
        self._queue.append((kind, self._garble(unpack(pack(bodies.on_wire(body)), "its own message"))))
        return "signed a garbled message"

    def _garble(self, item: Any) -> Any:
        if type(item) is not list or not item or self._random.random() < 0.1:
            return self._random.choice(_JUNK)
        at = self._random.randrange(len(item))
        return [*item[:at], self._garble(item[at]), *item[at + 1 :]]

    def _record(self) -> list[bytes]:
        random = self._random
        key = values.encode([random.randrange(len(Kind) + 1), ROGUE_KEY, *random.choice(([], ["a"], ["a", "b"], [[]]))])
        edit = [random.randbytes(32), [random.randbytes(32)], [[random.randrange(9), random.randrange(9), "x"]], []]
        value = random.choice(
            (b"", b"\xc1\x93", random.randbytes(4), *map(values.encode, (random.choice(_JUNK), edit)))
        )
        return [random.randbytes(3) if random.random() < 0.1 else key, value]

    def _parents(self, flow: str, count: int) -> list[bytes]:
        held = sorted(self._ledger.held[CLOUD][flow])
        return sorted(self._random.sample(held, min(count, len(held))))

    def _node(
        self, flow: str, parents: list[bytes], parts: list[bytes], invalid: dict[str, Any] | None = None, **fields: Any
    ) -> SealedNode:
        body = Body(self._random.randbytes(SEED_BYTES), parts)
        generation = 1 + max((self._ledger.headers[parent].generation for parent in parents), default=0)
        header = Header(NODES.newest, flow, MAIN, parents, generation, self._signer.key, 0, 0, 0, 0, 1, body.digest())
        header = header._replace(**fields, **(invalid or {}))
        node = node_id(header.encode())
        if header.author == self._signer.key:
            self._ledger.headers[node] = header  # it is authentic, even if invalid
        return SealedNode(node, header, body.encode(), self._signer.sign(NODE, node))

    def _push(self, node: SealedNode, *pieces: Piece) -> None:
        parcel = Parcel([], list(pieces), [Run.of([node])])
        asked = bodies.FlowRequest(node.header.flow, [], [], False, [], parcel)
        self._queue.append((MessageKind.EXCHANGE, bodies.ExchangeRequest(MAX_BATCH_BYTES, [asked])))
