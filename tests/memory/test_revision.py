"""A revision undoes only this agent's work, and wholly or not at all."""

import random
import subprocess
import sys

import pytest
from chat import assistant, chatter, user

from flowstate.edge import Append, Increment, Replica, UsageError
from flowstate.memory import Memory
from flowstate.simulations import Simulation


@pytest.fixture
def fleet():
    with Simulation(devices=["a", "b"], seed=1) as simulation:
        yield simulation


@pytest.mark.parametrize("seed", range(6))
def test_what_another_device_wrote_stands_whenever_it_arrived(fleet, seed):
    rng, (ours, theirs) = random.Random(seed), (Memory(fleet[name].flow("site")) for name in "ab")
    ours.flow.update({"spent": Increment(1), "log": Append("start")})
    ours.begin("Book")
    fleet.settle()
    expected = {"spent": 1, "log": ["start"]}
    for number in range(20):
        if rng.random() < 0.5:
            ours.grow("try", f"flawed-{number}")
            ours.flow.update({"spent": Increment(100), "log": Append("ours"), "hotel": number})
        else:
            theirs.add(assistant(f"seen-{number}"))
            theirs.flow.update({"spent": Increment(2), "log": Append(number), "gas_leak": number})
            expected |= {"spent": expected["spent"] + 2, "log": [*expected["log"], number], "gas_leak": number}
        if rng.random() < 0.4:
            fleet.settle()
    ours.revise(hint="No.")
    fleet.settle()
    for memory in (ours, theirs):
        state = memory.flow.get()
        assert {key: state[key] for key in state if key != "memory"} == expected and not state.conflicts
        assert memory.messages() == [assistant(f"seen-{number}") for number in expected["log"][1:]]
    assert not any(node.undone for node in ours.flow.history() if node.author == "b")


def test_summaries_neither_keep_flawed_steps_nor_take_anothers_with_them(fleet):
    ours, theirs = (Memory(fleet[name].flow("site")) for name in "ab")
    ours.begin("Book")
    for _ in range(3):
        for memory, topic in ((ours, "temples"), (theirs, "valves")):
            memory.extend(chatter(45, topic))
            fleet.settle()
    ours.revise()
    assert [message["content"] for message in ours.messages()] == [m["content"] for m in chatter(45, "valves")] * 3
    text = ours.context(50_000).text
    assert text.count("valves") == 135 and text.count("temples") < 10


def test_another_devices_step_is_not_revised(fleet):
    step = Memory(fleet["b"].flow("site")).add(assistant("Theirs."))
    ours = Memory(fleet["a"].flow("site"))
    fleet.settle()
    with pytest.raises(UsageError, match=r"another device.*memory\.rewind"):
        ours.revise(step.id)


def test_another_memory_in_the_flow_keeps_its_steps(flow):
    planner, critic = Memory(flow, key="planner"), Memory(flow, key="critic")
    planner.begin("Plan")
    planner.add(assistant("A plan.")), critic.add(assistant("A doubt.")), planner.add(assistant("Another."))
    planner.revise()
    assert (planner.messages(), critic.messages()) == ([], [assistant("A doubt.")])


def test_what_the_user_wrote_stands_and_the_undone_variables_are_listed(memory):
    memory.begin("Book")
    memory.flow.update({"hotel": "Kyoto", ("spent", "yen"): Increment(5)})
    memory.flow.update({"approved": False}, origin="user")
    memory.add(user("Not Kyoto."))
    assert sorted(memory.revise().undone) == ["hotel", "spent"]
    assert set(memory.flow.get()) == {"memory", "approved"} and memory.messages() == [user("Not Kyoto.")]


CRASH = """
import os, sys
from flowstate.edge import Replica
from flowstate.memory import Memory
memory = Memory(Replica(sys.argv[1]).flow("x"))
memory.flow.update = lambda *arguments, **options: os._exit(7)
memory.revise() if sys.argv[2] == "revise" else memory.rewind("root")
"""


@pytest.mark.parametrize("how", ["revise", "rewind"])
def test_a_crash_after_going_back_and_before_carrying_over_changes_nothing(tmp_path, how):
    with Replica(tmp_path) as replica:
        memory = Memory(replica.flow("x"))
        memory.begin("Book")
        memory.tool(name="book")(lambda: "HB-48213").with_key("k")()
        memory.add(user("Kyoto is closed."))
        before = memory.flow.get().id
    assert subprocess.run([sys.executable, "-c", CRASH, tmp_path, how]).returncode == 7
    with Replica(tmp_path) as replica:
        assert replica.flow("x").get().id == before
