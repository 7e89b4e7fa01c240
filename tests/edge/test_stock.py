"""A stock's shares: spent offline, and never twice."""

import subprocess
import sys
from contextlib import closing

import pytest
from direct_network import DirectFleet
from raw_nodes import write_raw

from flowstate import audit
from flowstate.edge import (
    DELETE,
    Allot,
    Give,
    Increment,
    InsufficientShare,
    InvalidValue,
    Replica,
    Spend,
    UsageError,
    WritesLost,
)
from flowstate.proto import values
from flowstate.proto.records import Kind, Operation


@pytest.fixture
def fleet(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield fleet


def meet(*flows):
    for flow in flows * 2:
        flow.replica.sync()
    return [flow.get() for flow in flows]


@pytest.fixture
def robots(fleet):
    a, b = (fleet.device(name, may_erase=True).flow("f") for name in "ab")
    a.update({"bolts": Allot({"a": 10, "b": 5})})
    meet(a, b)
    return a, b


def test_devices_spend_and_hand_on_their_shares_apart(robots):
    a, b = robots
    a.update({"bolts": Spend(4)})
    a.update({"bolts": Give(6, to="b")})
    b.update({"bolts": Spend(5)})
    for flow in robots:
        with pytest.raises(InsufficientShare, match="has 0 left"):
            flow.update({"done": True, "bolts": Spend()})
    for state in meet(a, b):
        assert (state, state.shares("bolts"), state.conflicts) == ({"bolts": 6}, {"a": 0, "b": 6}, {})
    assert b.get(b.update({"bolts": Spend(6)})) == {"bolts": 0}
    with pytest.raises(KeyError):
        b.get().shares("nuts")


def test_a_stale_handle_an_old_state_and_a_queue_cannot_spend_again(robots):
    a, _ = robots
    stale, old = a.replica.flow("f"), a.base
    a.update({"bolts": Spend(7)})
    for write in stale.update, lambda delta: a.update(old, delta):
        with pytest.raises(InsufficientShare, match="has 3 left"):
            write({"bolts": Spend(4)})
    with pytest.raises(WritesLost), stale.queue() as queue:
        for change in Spend(), Allot({"a": 2}), Spend(3), Spend(), Spend():
            queue.put({"bolts": change})
    assert a.get().shares("bolts") == {"a": 0, "b": 5}


def test_a_share_that_was_not_read_is_not_spent(robots):
    a, b = robots
    b.update({"bolts": Give(5, to="a")})
    b.replica.sync()
    a.replica.sync()
    with pytest.raises(InsufficientShare, match=r"call get\(\) first"):
        a.update({"bolts": Spend(11)})
    a.get()
    assert a.get(a.update({"bolts": Spend(11)}))["bolts"] == 4


SPENDER = """
import sys
from flowstate.edge import InsufficientShare, Replica, Spend
flow, spent = Replica(sys.argv[1], durability="normal").flow("f"), 0
print(flush=True)
input()
try:
    while True:
        flow.update({"bolts": Spend()})
        spent += 1
except InsufficientShare:
    print(spent)
"""


def test_two_processes_of_one_device_spend_its_share_once(fleet, robots):
    a, _ = robots
    a.update({"bolts": Allot({"a": 190})})
    command = [sys.executable, "-c", SPENDER, str(fleet.folder / "a")]
    spenders = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) for _ in "12"]
    for spender in spenders:
        spender.stdout.readline()
    for spender in spenders:
        spender.stdin.write(b"\n")
    assert sum(int(spender.communicate(timeout=100)[0]) for spender in spenders) == 200
    assert a.get().shares("bolts") == {"a": 0, "b": 5}


def test_a_branch_reads_and_allots_and_does_not_spend(robots):
    a, _ = robots
    before = a.base
    a.update({"bolts": Spend(2)})
    plan = a.branch("plan")
    for write in lambda: plan.update({"bolts": Spend()}), lambda: plan.rewind(before):
        with pytest.raises(UsageError, match="two branches could each spend it"):
            write()
    plan.update({"bolts": Allot({"b": 1})})
    assert a.get(a.merge("plan")).shares("bolts") == {"a": 8, "b": 6}


def test_a_rewind_takes_back_its_own_spending_and_nobody_elses_share(robots):
    a, b = robots
    start, spent = a.base, a.update({"bolts": Spend(10)})
    assert a.get(a.rewind(start))["bolts"] == 15
    stale = a.replica.flow("f")
    a.update({"bolts": Spend(10)})
    with pytest.raises(UsageError, match="has changed since it was read"):
        stale.rewind(spent)
    before = a.update({"note": 1})
    b.update({"bolts": Spend(1)})
    meet(a, b)
    for target in "root", before:
        with pytest.raises(UsageError, match="the share of 'b'"):
            a.rewind(target)
    assert a.get().shares("bolts") == {"a": 0, "b": 4}


@pytest.mark.parametrize("remove", [lambda flow: flow.update({"bolts": DELETE}), lambda flow: flow.erase(path="bolts")])
def test_spending_from_a_stock_that_was_removed_meanwhile_is_shown(robots, remove):
    a, b = robots
    remove(a)
    b.update({"bolts": Spend(3)})
    for state in meet(a, b):
        assert [side.value for side in state.conflicts["bolts",]] == [0, {"b": -3}]
    with pytest.raises(UsageError, match="Allot"):
        a.resolve("bolts", lambda sides: sides[0])
    assert not a.get(a.update({"bolts": Allot({"b": 3})})).conflicts


@pytest.mark.parametrize("what", [{"path": "bolts"}, {"text": "bolts"}, {"text": "robot"}, {"everything": True}])
def test_erasing_its_own_records_gives_a_device_nothing_back(fleet, robots, what):
    a, robot = robots[0], fleet.device("robot").flow("f")
    a.update({"bolts": Allot({"robot": 2})})
    meet(a, robot)
    robot.update({"bolts": Spend(2)})
    assert [one.author for one in robot.erase(**what).refused][-1:] == ["robot"] * (what != {"text": "robot"})
    assert [state.shares("bolts") for state in meet(a, robot)] == [{"a": 10, "b": 5, "robot": 0}] * 2


@pytest.mark.parametrize(
    ("delta", "cause"),
    [
        ({"bolts": Spend(-1)}, "use an int"),
        ({"bolts": Spend(0.5)}, "use an int"),
        ({"bolts": Spend(True)}, "use an int"),
        ({"bolts": Allot({"b": -1})}, "use an int"),
        ({"bolts": Allot(10)}, "amounts by device name"),
        ({"bolts": Allot({7: 1})}, "device name"),
        ({"bolts": Give(1, to="a")}, "which is this device"),
        ({"bolts": Give(11, to="b")}, "has 10 left"),
        ({"bolts": Spend(6), ("bolts",): Spend(6)}, "has 10 left"),
        ({"bolts": Increment(-1)}, "holds a stock"),
        ({"nuts": Spend()}, "no stock"),
        ({"n": 40, ("n",): Spend()}, "not a stock"),
    ],
)
def test_wrong_use_writes_nothing(robots, delta, cause):
    a, _ = robots
    before = a.base
    with pytest.raises(InvalidValue, match=cause):
        a.update(delta)
    assert a.get().id == before


def test_a_faulty_members_nonsense_is_skipped_everywhere(robots):
    a, b = robots
    nonsense = [
        (Kind.ALLOT, [-5, "b"]),
        (Kind.SPEND, [1.5, "a"]),
        (Kind.GIVE, [1, "a", "a"]),
        (Kind.MAX, float("nan")),
        (Kind.MIN, [1]),
        (Kind.ADVANCE, ["lost", ["open"]]),
        (Kind.PATCH, ["|u1", [4], [4, 1, 1], b"x", 0]),
        (Kind.PATCH, ["|u1", [1 << 20], [0, 1, 1 << 19], b"x", 0]),
        (Kind.PATCH, ["|O8", [4], [0, 1, 1], bytes(8), 0]),
    ]
    write_raw(a, [Operation(kind, ("bolts",), values.encode(value)) for kind, value in nonsense])
    for state in meet(a, b):
        assert (state, state.conflicts) == ({"bolts": 15}, {})
    assert max(len(node.skipped) for node in b.history()) == len(nonsense)


def test_a_faulty_member_cannot_take_from_anothers_share(fleet, robots, tmp_path):
    a, b = robots
    own, theirs = (flow.replica.host.store.own_certificate().sealed for flow in robots)
    proofs = [], [own], [theirs], [own.replace(b"\xa1a", b"\xa1b", 1)], [b""]
    thefts = (Kind.SPEND, [1, "b"]), (Kind.GIVE, [1, "b", "a"])
    forged = [Operation(kind, ("bolts",), values.encode(value + proof)) for kind, value in thefts for proof in proofs]
    node = write_raw(a, forged)
    spent = b.update({"bolts": Spend(2)})
    for state in *meet(a, b), fleet.cloud.flow("f").get():
        assert state.shares("bolts") == {"a": 10, "b": 3}
    assert ["not its author's" in reason for reason in b.node(node).skipped] == [True] * len(forged)
    assert a.node(spent).operations == [("spend", ("bolts",), [2, "b"])]
    audit.export_state(b, tmp_path / "proof.bundle")
    with audit.check(tmp_path / "proof.bundle", fleet.cloud.fleet) as checked:
        assert checked.proof().values == {"bolts": 13}


def test_what_was_spent_or_given_under_a_lapsed_lease_stays_spent(fleet, robots):
    a, b = robots
    lease = a.claim("task")
    lease.update({"task": "by a", "bolts": Spend(7)})
    lease.update({"bolts": Give(3, to="b"), "nuts": Allot({"a": 1})})
    fleet.cloud.break_claim("f", "task")
    for state in meet(a, b):
        assert (state, state.shares("bolts"), len(state.stale)) == ({"bolts": 8}, {"a": 0, "b": 8}, 2)
    with pytest.raises(InsufficientShare):
        a.update({"bolts": Spend()})


def test_a_new_key_does_not_spend_again_what_the_revoked_one_spent(fleet, robots):
    a, b = robots
    a.update({"bolts": Spend(7)})
    a.replica.close()
    fleet.cloud.revoke(old_key := a.replica.key)
    Replica.replace_key(fleet.folder / "a", fleet.cloud.invite(), environment=fleet._environment)
    a = fleet.device("a", join=False).flow("f")
    assert meet(a, b)[0].shares("bolts") == {"a": 10, "b": 5}
    with pytest.raises(InsufficientShare, match=r"used 7 of its 10 .* set aside"):
        a.update({"bolts": Spend(4)})
    a.update({"bolts": Spend(3)})
    fleet.cloud.readmit(old_key)
    assert [(state.shares("bolts"), state.conflicts) for state in meet(a, b)] == [({"a": 0, "b": 5}, {})] * 2
