"""A default `sync` ends, whatever others write or answer meanwhile. Times are the simulator's."""

import random

import pytest

from flowstate.edge import Append, NetworkError
from flowstate.proto.parcels import Parcel
from flowstate.simulations import Simulation
from flowstate.sync.environment import Tuning
from flowstate.sync.protocol.responder import Responder


def sync_within(sim, name, most_s):
    end = sim.now + most_s

    def check(moved):
        assert sim.now < end, "sync does not end"

    sim[name].sync(progress=check)


@pytest.mark.parametrize("writer", "ab")
@pytest.mark.parametrize(("kbps", "size_bytes"), [(32, 4000), (1000, 60_000), (1000, 100_000)])
def test_sync_returns_with_what_there_was_though_writes_outrun_the_link(writer, kbps, size_bytes):
    with Simulation(["a", "b"], seed=1, live=False) as sim:
        flow, rng = sim[writer].flow("f"), random.Random(0)
        sim["a"].flow("f"), sim["b"].start_sync()

        def write():
            flow.update({"log": Append(rng.randbytes(size_bytes))}, checkpoint=False)

        def keep_writing():
            write()
            sim.at(sim.now + 0.3, keep_writing)

        for _ in range(20):
            write()
        sim.run(5)
        there_was = flow.get()
        sim.shape("a", delay_s=0.3, bandwidth_kbps=kbps)
        keep_writing()
        sync_within(sim, "a", 60)
        sim.cut("a")
        assert all(side.flow("f").get(there_was.id)["log"] == there_was["log"] for side in (sim["a"], sim.cloud))


def test_sync_outlasts_one_lost_message_on_a_link_whose_timeouts_are_long():
    with Simulation(["a"], seed=1, live=False) as sim:
        sim.shape(delay_s=5)
        sim["a"].flow("f").update({"blob": random.Random(0).randbytes(400_000)})
        sim.at(70, lambda: sim.cut("a"))
        sim.at(80, lambda: sim.heal("a"))
        sync_within(sim, "a", 600)
        assert sim.now > 100 and not sim["a"].status().unsent_chunks


def test_answers_that_promise_more_and_bring_nothing_are_no_progress(monkeypatch):
    def exchange(*asked, honest=Responder.exchange):
        served = honest(*asked)
        flows = [flow._replace(parcel=Parcel.empty(), more=True, tips=[bytes(32)]) for flow in served.reply.flows]
        return served._replace(reply=served.reply._replace(flows=flows))

    with Simulation(["a"], seed=1, live=False) as sim:
        sim.shape(delay_s=0.3)
        sim["a"].flow("f").update({"n": 1})
        monkeypatch.setattr(Responder, "exchange", exchange)
        with pytest.raises(NetworkError, match="nothing moved for 30 s: the aggregator's answers bring nothing new"):
            sync_within(sim, "a", 45)


def test_a_download_goes_on_when_its_pages_bring_too_many_tips_and_need_chunks():
    with Simulation(["a", "b"], seed=1, live=False, tuning=Tuning(max_tips=10)) as sim:
        flow, rng = sim["a"].flow("f"), random.Random(0)
        for _ in range(40):
            flow.update({"log": Append(rng.randbytes(10_000))}, checkpoint=False)
        fork = flow.get().id
        for n in range(60):
            flow.update(fork, {f"{n}": rng.randbytes(70_000 if n % 20 == 19 else 4000).hex()}, checkpoint=False)
        sim["a"].sync(), sim["b"].follow("f")
        sim.shape(delay_s=0.3, bandwidth_kbps=20_000)
        sync_within(sim, "b", 60)
        assert sim["b"].flow("f").get() == flow.get()
