import itertools
from collections import Counter
from random import Random

import pytest

from flowstate.simulations.world.wires import Conditions, Wire


def carry(**conditions):
    faults = Counter()
    wire = Wire(Random(1), faults)
    wire.conditions = Conditions(**conditions)
    sent = [b"message %05d" % n for n in range(2000)]
    arrived = sorted(arrival for n, data in enumerate(sent) for arrival in wire.carry("up", data, n * 0.1))
    return sent, [data for _, data in arrived], faults


def test_a_good_wire_changes_nothing():
    sent, arrived, faults = carry()
    assert arrived == sent
    assert not faults


def test_each_fault_happens_at_its_rate_and_is_counted():
    sent, arrived, faults = carry(loss=0.3)
    assert len(sent) - len(arrived) == faults["message lost"] == pytest.approx(600, rel=0.1)
    sent, arrived, faults = carry(duplication=0.5)
    assert len(arrived) - len(sent) == faults["message duplicated"] == pytest.approx(1000, rel=0.1)
    sent, arrived, faults = carry(corruption=0.2)
    assert sum(a != b for a, b in zip(sent, arrived, strict=True)) == faults["message corrupted"] > 340
    sent, arrived, faults = carry(reordering=0.2)
    assert sorted(arrived) == sent
    assert sum(a > b for a, b in itertools.pairwise(arrived)) > 200


def test_messages_queue_behind_each_other_on_a_slow_wire():
    wire = Wire(Random(1), Counter())
    wire.conditions = Conditions(bandwidth_kbps=8, delay_s=0.5)
    assert [wire.carry(way, bytes(1000), 0)[0][0] for way in ("up", "up", "down")] == [1.5, 2.5, 1.5]
