"""What tests must reach by private names: to plant a bug, to break something, or to see what has no public sign.

A change to the library's insides should mean a change here, and not in the tests that use these.
"""

from collections.abc import Sized

from flowstate.audit.disclosure import Needs
from flowstate.cloud.restores import Restores
from flowstate.proto.nodes import NodeKind
from flowstate.simulations.world.rogue import Rogue
from flowstate.sync.flow.erase import search
from flowstate.sync.history import admission

_HONEST_NEEDS = Needs._needs


# Looking


def longest_collection(holder):
    """The size of the largest collection that the object keeps, whatever its name."""
    return max(len(value) for value in vars(holder).values() if isinstance(value, Sized))


def connection(database):
    return database._connection


def bind_and_security(broker):
    """Where a LocalBroker would listen, and whether with TLS and logins."""
    return str(broker._bind), broker._folder is not None


def broker_pid(service):
    return service._broker.pid


def connected_port(service):
    return service._dispatcher._connection.address.port


def has_offered_to_be_hub(sim, name):
    return sim.internal.device(name).port.connections[0].machine.peers._election.announced


# Breaking


def drop_postgres_connection(aggregator):
    aggregator.internal.server._disconnect()


def send_as_rogue(sim, name, flow, parents, parts, **header):
    """Have a device that has gone rogue sign and send a node with these parts as its body. Returns the node."""
    (rogue,) = [one.machine for one in sim.internal.device(name).port.connections if isinstance(one.machine, Rogue)]
    rogue._push(node := rogue._node(flow, parents, parts, **header))
    return node


# Planting bugs


def export_values(patch, choose):
    """An exporter gives a value if `choose(needed)`, where an honest one gives those that the state needs."""
    patch.setattr(Needs, "_needs", lambda *record: choose(_HONEST_NEEDS(*record)))


def erase_the_path_with_its_value(patch):
    """The value that the erased one replaced then comes back."""
    chosen = search._chosen
    patch.setattr(search, "_chosen", lambda record, key: chosen(record, True))


def admit_only_erase_nodes(patch):
    commit = admission._Admission.commit

    def only_erase_nodes(self, *arguments):
        self.lines = [line for line in self.lines if line.nodes[0].header.kind == NodeKind.ERASE]
        commit(self, *arguments)

    patch.setattr(admission._Admission, "commit", only_erase_nodes)


def overlook_restores(patch):
    patch.setattr(Restores, "_sign", lambda self, standing: None)
