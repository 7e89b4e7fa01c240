"""Each item of the change feed names the merged state of its branch so far."""

import random
import shutil
from collections import defaultdict
from pathlib import Path

import inside
from shared_fleet import SharedFleet

from flowstate.cloud import Aggregator, feed_states
from flowstate.cloud import feed as feed_module
from flowstate.edge import Increment


def read(aggregator, limit=1000, after=None):
    changes = []
    while page := aggregator.changes(after, limit=limit):
        changes, after = changes + page, page[-1].cursor
    return changes


def naive_states(changes, aside=()):
    below, on_branch = {}, defaultdict(set)
    for change in changes:
        below[change.node] = set(change.parents).union(*(below[parent] for parent in change.parents))
        on_branch[change.flow, change.branch] |= {change.node, *below[change.node]}
        nodes = on_branch[change.flow, change.branch].difference(aside)
        yield "+".join(sorted(nodes.difference(*(below[node] for node in nodes)))) or "root"


def test_a_consumer_of_a_shared_counter_never_goes_back_and_ends_at_the_total(shared):
    devices = [shared.device(name) for name in "abcd"]
    flows = [device.flow("tally") for device in devices]
    for _ in range(4):
        for flow in flows:
            flow.get()
            for _ in range(5):
                flow.update({"n": Increment(1)})
        for device in devices:
            device.sync()
        shared.first.changes(limit=1000)
    tally = shared.second.flow("tally")
    assert [tally.get(change.state)["n"] for change in read(shared.second, 7)] == list(range(1, 81))


def test_the_states_are_the_naive_ones_through_branches_and_rewinds_from_any_cursor(shared, monkeypatch):
    monkeypatch.setattr(feed_states, "_SPANS_AT_ONCE", 3)
    rng, devices = random.Random(3), [shared.device(name) for name in "abc"]
    for _ in range(150):
        device = rng.choice(devices)
        flow = device.flow(rng.choice("fg"))
        past = [node.id for node in flow.history()] or ["root"]
        match rng.randrange(8):
            case 0:
                name = rng.choice("xy")
                flow.branch(name, None if name in flow.branches() else rng.choice(past)).update({"n": Increment(1)})
            case 1:
                if others := set(flow.branches()) - {"main"}:
                    flow.merge(rng.choice(sorted(others)))
            case 2:
                flow.rewind(rng.choice(past))
            case 3:
                flow.update(rng.choice(past), {"n": Increment(1)})
            case 4 | 5:
                device.sync(), shared.first.changes(limit=1000)
            case _:
                flow.update({"n": Increment(1)}), flow.update({"n": Increment(1)})
    for device in devices:
        device.sync()
    changes = read(shared.first)
    assert [change.state for change in changes] == list(naive_states(changes))
    assert {change.kind for change in changes} >= {"update", "merge", "rewind"}
    for (name, branch), state in {(change.flow, change.branch): change.state for change in changes}.items():
        assert shared.second.flow(name, branch).get().id == state
    for start in (len(changes) - 5, 40, 41, 90):
        assert read(shared.second, 11, changes[start].cursor) == changes[start + 1 :]


def test_the_feed_of_the_first_release_has_states_which_leave_out_what_is_set_aside(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "frozen" / "format-1" / "fleet", tmp_path / "fleet")
    with Aggregator(folder) as fleet:
        changes = read(fleet)
        admitted = {node.id for node in fleet.flow("revocation").history()}
        [aside] = [change.node for change in changes if change.revoked and change.node not in admitted]
        assert [change.state for change in changes] == list(naive_states(changes, {aside}))
        for (name, branch), state in {(change.flow, change.branch): change.state for change in changes}.items():
            assert fleet.flow(name, branch).get().id == state
        fleet.readmit("stolen")
        [told] = fleet.changes(changes[-1].cursor)
        assert told.state == fleet.flow("revocation").get().id and aside in told.parents


def test_reading_the_newest_item_takes_as_many_statements_in_an_old_flow_as_in_a_young_one(tmp_path):
    with SharedFleet(tmp_path, None) as fleet:
        sensor, controller = fleet.device("sensor"), fleet.device("controller")
        lines, cursor, costs = [(device, device.flow("f")) for device in (sensor, controller)], None, []
        for rounds in (8, 64):
            for _ in range(rounds):
                lines[1][1].get()
                for device, flow in lines:
                    flow.update({"n": Increment(1)}), device.sync()
                *_, before, last = [None, *read(fleet.first, after=cursor)]
                cursor = last.cursor
            with Aggregator(fleet.folder) as reader:
                statements = []
                inside.connection(reader.host.database).set_trace_callback(statements.append)
                assert reader.changes(before.cursor) == [last]
                costs.append(len(statements))
        assert costs[1] <= costs[0] + 2


def test_a_page_ends_early_when_its_states_are_long(tmp_path, monkeypatch):
    monkeypatch.setattr(feed_module, "MAX_PAGE_STATE_BYTES", 2000)
    with SharedFleet(tmp_path, None) as fleet:
        flow = (device := fleet.device("a")).flow("f")
        nodes = {flow.update("root", {"n": number}) for number in range(20)}
        device.sync()
        assert len(fleet.first.changes()) == 8
        assert set(read(fleet.first)[-1].state.split("+")) == nodes
