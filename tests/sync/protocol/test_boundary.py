"""The protocol holds no lock, so whatever the program does may come between any two of its calls to storage."""

import itertools
import random
from contextlib import closing

import pytest
from direct_network import DirectFleet

from flowstate.edge import Append
from flowstate.sync.history.port import SyncPort


@pytest.mark.parametrize("call", ["shared", "offer_unshared", "admit", "confirm"])
@pytest.mark.parametrize("erases", [False, True], ids=["write", "erase"])
def test_nothing_is_lost_when_the_program_comes_between_two_calls(tmp_path, monkeypatch, call, erases):
    with closing(DirectFleet(tmp_path)) as fleet:
        a, b, rng = fleet.device("a"), fleet.device("b"), random.Random(0)
        for device, n in itertools.product((a, b), range(20)):
            device.flow("f").update({"log": Append(f"{device.name} {n:02}"), "padding": rng.randbytes(2000)})
        b.sync()
        original, done = getattr(SyncPort, call), []

        def interrupted(port, *arguments):
            result = original(port, *arguments)
            if port.signer.key.hex() == a.key and len(done) < 2:
                done.append(text := f"a {len(done) + (17 if erases else 20)}")
                a.flow("f").erase(text) if erases else a.flow("f").update({"log": Append(text)})
            return result

        monkeypatch.setattr(SyncPort, call, interrupted)
        for device in a, a, a, b:  # what is written during one sync may wait for the next
            device.sync()
        expected = {f"{name} {n:02}" for name in "ab" for n in range(20)} ^ set(done)
        assert len(done) == 2 and not a.status().unacknowledged
        for holder in a, b, fleet.cloud:
            assert sorted(holder.flow("f").get()["log"]) == sorted(expected) and holder.verify()
