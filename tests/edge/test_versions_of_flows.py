"""`Replica.versions` tells which flows have changed, without opening them."""

import random

from flowstate.edge import Replica


def test_a_version_changes_exactly_when_its_flow_does_whoever_wrote(tmp_path):
    rng, erased = random.Random(1), set()
    with Replica(tmp_path, durability="normal") as replica, Replica(tmp_path, durability="normal") as other:
        for number in range(140):
            replica.flow(f"{'ab'[number % 2]}/{number}").update({"n": "first"})
        for _ in range(30):
            before, name = replica.versions("a/"), f"{rng.choice('ab')}/{rng.randrange(0, 160, 2)}"
            flow = rng.choice([replica, other]).flow(name)
            flow.update({"n": "next"})
            if rng.random() < 0.2 and flow.erase(paths=["n", ("m", 1)]).records and name.startswith("a/"):
                erased.add(name)
            after = replica.versions("a/")
            assert {each for each in after if after[each] != before.get(each)} == {name} & after.keys()
            assert after == other.versions([each for each in replica.flows() if each.startswith("a/")])
        assert erased and replica.versions("a/", revised=True).keys() == erased
