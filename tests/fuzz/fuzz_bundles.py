"""Bundles as files, and behind their signatures: checked, read, and imported into an aggregator."""

import io
from contextlib import suppress

from bundles import exported, taken_apart
from fuzz_history import environment, frozen, populated, read_all
from fuzz_mutations import pack, unpack

from flowstate import audit
from flowstate.audit.signed_nodes import node_to_json
from flowstate.cloud import Aggregator
from flowstate.edge import Corrupted, FlowStateError
from flowstate.proto.bundles import FrameWriter
from flowstate.proto.nodes import NODE, Header, node_id
from flowstate.proto.records import Body

FILE, MANIFEST, FRAME, OWN_NODES = range(4)


class Target:
    def __init__(self, folder):
        fleet, ann, bob = populated(folder)
        self._folder, self._signer, self._key = folder, fleet.cloud.host.signer, fleet.cloud.fleet
        self._database = frozen(fleet.cloud)
        bob.sync()
        cloud, trip = fleet.cloud, fleet.cloud.flow("trip")
        self._ann = ann.host.signer
        small = exported(audit.export_nodes, ann.flow("trip"), [ann.flow("trip").history()[0].id], paths=["hotel"])
        state = exported(audit.export_state, cloud.flow("trip"), ann.flow("trip").get().id)
        bundles = [
            *(small, state, exported(audit.export_state, trip), exported(audit.export_state, trip, paths=["n", "log"])),
            *(exported(audit.export_history, cloud, [name]) for name in cloud.flows()),
            exported(audit.export_state, cloud.flow("large")),
        ]
        audit.certify(cloud, bob.key, "bob", welcome := io.BytesIO())
        self._manifest = taken_apart(state, self._key)[0]
        self.seeds = [
            (FILE, small),
            (MANIFEST, pack(self._manifest)),
            (MANIFEST, pack(taken_apart(small, self._key)[0])),
        ]
        self.seeds += [(FRAME, self._frame(data)) for data in [*bundles, welcome.getvalue()]]
        self.seeds += [(OWN_NODES, self._frame(data)) for data in (small, state)]
        fleet.close()

    def _frame(self, data):
        return pack([*taken_apart(data, self._key)[1], [0]])

    def run(self, mode, data):
        if mode != FILE:
            frames = FrameWriter((file := io.BytesIO()).write, self._signer, self._manifest, None)
            if mode == MANIFEST:
                frames = FrameWriter((file := io.BytesIO()).write, self._signer, unpack(data), None)
                frames.finish()
            else:
                frames._frame(b"\x00" + (self._signed_by_ann(data) if mode == OWN_NODES else data))
            data = file.getvalue()
        with audit.check(io.BytesIO(data), self._key) as bundle:
            for name in bundle.flows:
                with suppress(FlowStateError):
                    proof = bundle.proof(name)
                    _ = [node_to_json(node) for node in proof.nodes()], proof.erased
                    _ = proof.values, proof.conflicts, list(proof.writers())
        if not bundle.internal.disclosed:
            self._load(data)

    def _load(self, data):
        with Aggregator(self._folder / "cloud", environment=environment(connect=self._database)) as cloud:
            moved = [name for name, new_nodes in audit.load(cloud, io.BytesIO(data)).nodes.items() if new_nodes]
            for name in moved:
                read_all(cloud.flow(name))
            try:
                _ = moved and cloud.verify()
            except Corrupted as error:
                raise AssertionError("a bundle corrupted the aggregator") from error

    def _signed_by_ann(self, data):
        """Give each node the digest, id and signature that its changed content needs, as a faulty author would."""
        items, renamed = unpack(data), {}
        for item in items if type(items) is list else ():
            with suppress(FlowStateError, TypeError, ValueError, LookupError):
                header = Header.decode(item[1])
                parents = sorted(renamed.get(parent, parent) for parent in header.parents)
                new = header._replace(parents=parents, records=Body.decode(item[2]).digest()).encode()
                renamed[node_id(item[1])] = node_id(new)
                item[1], item[3] = new, self._ann.sign(NODE, node_id(new))
        with suppress(TypeError, LookupError):
            items[0][3] = [renamed.get(head, head) for head in items[0][3]]
        return pack(items)

    def close(self):
        pass
