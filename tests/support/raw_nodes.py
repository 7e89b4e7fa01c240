"""Writing and moving nodes below the public API, as a faulty member or an odd delivery order would."""

import random

from flowstate.edge import Replica
from flowstate.proto.nodes import NodeKind
from flowstate.proto.parcels import Piece
from flowstate.sync.authoring import Draft
from flowstate.sync.environment import Environment
from flowstate.sync.flow_store import chunks_of


def seeded_replica(seed, path=":memory:", **environment):
    environment = {"clock": lambda: 0.0, "random": random.Random(seed).randbytes, **environment}
    return Replica(path, durability="normal", environment=Environment(**environment))


def write_raw(flow, operations):
    """Sign these operations on the handle's base, whether or not they make sense."""
    with flow._lock:
        flow._flow.engine._forget()  # so that it reads the node back, as any other replica would
        draft = Draft(NodeKind.UPDATE, operations)
        flow._move_base((flow.replica._author.write(flow._flow, flow.branch_name, flow._base, draft),))
    return flow.base


def copy_nodes(source, target, rng=None, most=None):
    """Give `target` the nodes of `source` that it lacks, or the first `most`, in a random causal order."""
    theirs, ours = source._flow, target._flow
    spans = theirs.graph.unseen(theirs.tips(), filter(None, map(theirs.position_of, ours.tips().values())))
    waiting = [node for span in spans.values() for _, node in theirs.sealed(*span) if not ours.position_of(node.id)]
    waiting.sort(key=lambda node: node.header.generation)
    with ours.database.write():
        for (chunk,) in theirs.database.rows("SELECT id FROM chunks WHERE flow = ?", theirs.number):
            data = theirs.chunks.get(chunk)
            ours.chunks.receive(b"", Piece(chunk, len(data), 0, data))
        for _ in range(len(waiting) if most is None else min(most, len(waiting))):
            ready = [node for node in waiting[:8] if all(map(ours.position_of, node.header.parents))]
            node = rng.choice(ready) if rng else ready[0]
            waiting.remove(node)
            ours.chunks.use(chunks_of(node.body, ours.body(node)[0]))
            ours.add([node], [ours.position_of(parent) for parent in node.header.parents])
