"""A fleet whose clock stands still, and flows that are long enough to trim."""

import random
from contextlib import closing, contextmanager

from direct_network import DirectFleet

from flowstate.edge import Increment
from flowstate.sync.environment import Environment


@contextmanager
def still_fleet(tmp_path):
    now = [1e9]
    with closing(DirectFleet(tmp_path, Environment(clock=lambda: now[0], random=random.Random(1).randbytes))) as fleet:
        fleet.now = now
        yield fleet


def offline(fleet, cut=True):
    fleet.on_request = lambda data: b"" if cut else data


def drive(flow, count, start=0):
    with flow.transaction():
        return [
            flow.update({"pose": {"x": n, "y": n / 7}, "steps": Increment()}, checkpoint=False)
            for n in range(start, start + count)
        ]


def robot_with(fleet, count):
    flow = fleet.device("robot", may_erase=True).flow("f")
    ids = drive(flow, count)
    flow.replica.sync()
    return flow, ids


def joined(fleet, name="tablet", keep_s=0):
    replica = fleet.device(name)
    replica.follow("*", keep_s=keep_s)
    replica.sync()
    return replica.flow("f")


def nodes(flow):
    return flow.replica.status().nodes


def same(one, other):
    one, other = one.get(), other.get()
    return (one.id, one.to_dict(), one.conflicts) == (other.id, other.to_dict(), other.conflicts)
