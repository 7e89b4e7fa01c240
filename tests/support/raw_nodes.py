"""Writing and moving nodes below the public API, as a faulty member or an odd delivery order would."""

import random
from contextlib import contextmanager
from unittest.mock import patch

from flowstate.edge import Replica
from flowstate.proto import messages, values
from flowstate.proto.identity import Signer
from flowstate.proto.message_bodies import ExchangeRequest
from flowstate.proto.messages import MessageKind
from flowstate.proto.nodes import NodeKind
from flowstate.proto.parcels import Piece
from flowstate.proto.records import Kind
from flowstate.sync.document import planning
from flowstate.sync.environment import Environment
from flowstate.sync.history.admission import Arrival, accept
from flowstate.sync.history.authoring import Author, Draft
from flowstate.sync.history.parcels import offer_nodes, offer_pieces
from flowstate.sync.storage.flow_log import chunks_of
from flowstate.sync.storage.folder.key_file import read_keys


def seeded_replica(seed, path=":memory:", **environment):
    environment = {"clock": lambda: 0.0, "random": random.Random(seed).randbytes, **environment}
    return Replica(path, durability="normal", environment=Environment(**environment))


def write_raw(flow, operations):
    """Sign these operations on the handle's base, whether or not they make sense."""
    with flow.internal.lock:
        flow.internal.flow.engine._forget()  # so that it reads the node back, as any other replica would
        draft = Draft(NodeKind.UPDATE, operations)
        branch = flow.internal
        branch.note_read((branch.author.write(branch.flow, branch.name, branch.last_read, draft),))
    return flow.base


@contextmanager
def edits_of_version_1():
    """Meanwhile a Text is stored as release 0.1.0 stored it: by characters, and with no conflicts."""
    write = Author.write

    def as_released(author, flow, branch, base, draft, *rest, **options):
        operations = [
            one._replace(value=values.encode(values.decode(one.value)[:4])) if one.kind is Kind.EDIT else one
            for one in draft.operations
        ]
        return write(author, flow, branch, base, draft._replace(operations=operations), *rest, **options)

    with patch.object(Author, "write", as_released), patch.object(planning, "by_words", lambda _, __, found: found):
        yield


def copy_nodes(source, target, rng=None, most=None):
    """Give `target` the nodes of `source` that it lacks, or the first `most`, in a random causal order."""
    theirs, ours = source.internal.flow, target.internal.flow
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


def hand_over(source, target, name, room_bytes=1 << 20):
    """One parcel of what `target` lacks, through the rules of admission: as from a peer that has heard nothing."""
    theirs, store = source.host.find(name), target.host
    if theirs is None:
        return 0
    ours = store.find(name)
    everything = theirs.graph.unseen(theirs.tips()).values()
    known = [at for span in everything for at, node in theirs.sealed(*span) if ours and ours.position_of(node.id)]
    offer = offer_nodes(source.host, theirs, store.fleet, theirs.graph.unseen(theirs.tips(), known), room_bytes)
    arrival = Arrival(name, offer.parcel)
    for _ in range(4):  # a body, then its values and warrants
        wanted = offer_pieces(theirs, arrival.wants, 1 << 30).parcel.pieces
        new_nodes, arrival = arrival.new_nodes, Arrival(name, offer.parcel._replace(pieces=wanted))
        accept(store, store.fleet, bytes(32), [arrival])
        arrival.new_nodes += new_nodes
        if arrival.error:
            raise arrival.error
        if not arrival.wants:
            break
    store.cleanup.finish()
    return arrival.new_nodes


def resigned(fleet, name, change):
    """A hook by which a member alters its own exchanges, and signs the result.

    `change` takes the first FlowRequest, and returns those to send in its place.
    """
    signer, key = Signer(read_keys(fleet.folder / name / "device.key", None).seed), bytes.fromhex(fleet.cloud.fleet)

    def hook(data):
        message = messages.open_message(data, key, key)
        if message.kind != MessageKind.EXCHANGE:
            return data
        body = ExchangeRequest.read(message.body())
        first, *others = body.flows
        body = body._replace(flows=[*change(first), *others])
        return message._replace(payload=messages.payload(body)).seal(signer, key)

    return hook


def in_first_run(change):
    """For `resigned`. `change` takes a Run and returns another."""

    def changed(request):
        first, *others = request.parcel.runs
        return [request._replace(parcel=request.parcel._replace(runs=[change(first), *others]))]

    return changed


def in_step(number, change):
    """The same for one Step of that run."""
    return in_first_run(
        lambda run: run._replace(steps=[change(step) if n == number else step for n, step in enumerate(run.steps)])
    )
