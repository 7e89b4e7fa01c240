import json
from html.parser import HTMLParser

import pytest

from flowstate.edge import Increment
from flowstate.simulations import Simulation

HOSTILE = '"><script>alert(1)</script><img src=x>'


@pytest.fixture(scope="module")
def report():
    with Simulation(["a", HOSTILE]) as sim:
        sim.at(10, lambda: sim.cut("a"))
        for time_s, name in [(20, "a"), (30, "a"), (40, HOSTILE)]:
            delta = {HOSTILE + "\ud800\x00": name, "n": Increment(1)}
            sim.at(time_s, lambda name=name, delta=delta: sim[name].flow(HOSTILE).update(delta))
        sim.at(100, sim.heal)
        sim.run(200)
        sim.check()
        return sim.report(HOSTILE, HOSTILE)


def test_the_report_measures_what_happened(report):
    data = json.loads(report.to_json())
    cloud, a, other = data["machines"]
    assert (data["passed"], data["writes"], data["faults"]["link cut"]) == (True, 3, 1)
    assert a["timeline"] == [[0, 10, "connected"], [10, 100, "cut off"], [100, 200, "connected"]]
    assert [nodes for _, nodes in a["backlog"]] == [1, 2, 0]
    assert 0 < data["converged_after_s"] < 3
    assert 80 < data["upload_delay_s"]["longest"] < 83
    assert other["bytes_sent"] < cloud["bytes_received"] < a["bytes_sent"] + other["bytes_sent"]  # some were cut off
    assert [len(conflict["candidates"]) for conflict in data["conflicts"]] == [2]
    assert [lost["author"] for lost in data["lost_to_last_write_wins"]] == ["a"] * 3


def test_the_page_loads_nothing_and_users_text_stays_text(report):
    tags, attributes, texts = set(), set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, pairs):
            tags.add(tag)
            attributes.update(name for name, _ in pairs)

        def handle_data(self, data):
            texts.append(data)

    Reader().feed(report.to_html().encode().decode())
    assert "svg" in tags
    assert not tags & {"script", "img", "link"}
    assert not attributes & {"src", "href"}
    assert HOSTILE in texts
    assert "a: cut off for 1 min 30 s from 10 s" in texts
