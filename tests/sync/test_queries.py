"""No query of everyday work scans a flow: counted in steps of SQLite's own machine, which no call count shows."""

import sqlite3
from contextlib import closing

import pytest
from direct_network import DirectFleet

from flowstate.edge import Append, Increment
from flowstate.sync.environment import Environment


def steps_of_a_day(folder, history, packed):
    steps = []

    def connect(path):
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        connection.set_progress_handler(lambda: steps.append(1), 10)
        return connection

    with closing(DirectFleet(folder, Environment(connect=connect))) as fleet:
        a, b = fleet.device("a"), fleet.device("b")
        flow, other = a.flow("f"), b.flow("f")
        ids = [
            flow.update({"n": Increment(), "blob": str(n).encode() * 20_000 if n % 10 == 0 else 0})
            for n in range(history)
        ]
        for device in a, b:
            device.sync()
            device.flow("f").get()
            if packed:
                device.compact()
        other.get()
        steps.clear()
        for n in range(10):
            for device, handle in (a, flow), (b, other):
                handle.update({"log": Append(n), "blob": f"{device.name}{n}".encode() * 40_000})
                device.sync()
                handle.get(ids[-5][:12])["n"], handle.history(limit=3), handle.get()["n"]
    return len(steps)


@pytest.mark.parametrize("packed", [False, True])
def test_the_work_in_sqlite_does_not_grow_with_the_history(tmp_path, packed):
    short, long = (steps_of_a_day(tmp_path / str(history), history, packed) for history in (300, 900))
    assert long < 1.4 * short
