"""Bases as they are sealed, and behind the fleet's signature: installed on a device, read, and written on."""

from contextlib import suppress

from fuzz_history import environment, frozen, populated, read_all
from fuzz_mutations import pack, unpack

from flowstate.edge import Append, FlowStateError, Increment, Replica
from flowstate.proto.bases import BASE
from flowstate.proto.identity import SIGNATURE_BYTES
from flowstate.proto.limits import MAX_BASE_BYTES
from flowstate.proto.message_bodies import BaseRequest, Depth
from flowstate.proto.packing import decompress
from flowstate.sync.history.bases.rebasing import install
from flowstate.sync.history.bases.serving import answer_base

SEALED, CONTENT, STATE = range(3)
_STATES = 4


class Target:
    def __init__(self, folder):
        fleet, _, bob = populated(folder)
        bob.sync()
        self._folder, self._signer, self._database = folder, fleet.cloud.host.signer, frozen(bob)
        request = BaseRequest("trip", 0, Depth.PRESENT, False, 0, [], [], [], ["root"])
        reply = answer_base(fleet.cloud.host, request, 1 << 20)
        self._target, self._content = reply.target, decompress(reply.data[:-SIGNATURE_BYTES], MAX_BASE_BYTES, "it")
        document = unpack(self._content)[3][_STATES][0][1]
        self.seeds = [(SEALED, reply.data), (CONTENT, self._content), (STATE, document), (STATE, document)]
        fleet.close()

    def run(self, mode, data):
        if mode == STATE:
            item = unpack(self._content)
            item[3][_STATES][0][1] = data
            data = pack(item)
        if mode != SEALED:
            data = b"\x00" + data + self._signer.sign(BASE, b"\x00" + data)
        with Replica(self._folder / "bob", environment=environment(connect=self._database)) as bob:
            flow = bob.flow("trip")
            before = flow.get().id
            try:
                install(bob.host, flow.internal.flow, data, [], self._target, self._target)
            except FlowStateError:
                assert flow.get().id == before and flow.history(), "a base that was refused left something behind"
                raise
            with bob.host.database.lock:  # so that nothing is fetched
                read_all(flow)
                with suppress(FlowStateError):
                    flow.update({"n": Increment(), "log": Append(1)})
                    flow.update("root", {"hotel": 1})
                read_all(flow)
            bob.verify()

    def close(self):
        pass
