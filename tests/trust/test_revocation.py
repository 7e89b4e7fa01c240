"""Revocation, readmission and new keys."""

import logging
import os
import random
import shutil

import pytest
from raw_nodes import hand_over

from flowstate.cloud import Aggregator
from flowstate.edge import (
    Append,
    ForgedMessage,
    InvalidToken,
    InvalidValue,
    NetworkError,
    NotAllowed,
    Replica,
    Revoked,
    UnknownState,
    UsageError,
)
from flowstate.proto.names import FLEET_FLOW
from flowstate.proto.nodes import NodeKind
from flowstate.sync.history.authoring import Author, Draft

SEEDS = int(os.environ.get("FLOWSTATE_TEST_SEEDS", "5"))


def log_of(holder, name="f"):
    return sorted(holder.flow(name).get().get("log", []))


def write(device, word, name="f"):
    return device.flow(name).update({"log": Append(word)})


@pytest.fixture
def stolen(fleet):
    """The thief has synced one node, and has written another since."""
    thief, member = fleet.device("thief"), fleet.device("member")
    write(thief, "before")
    member.flow("f")
    for device in thief, member:
        device.sync()
    write(thief, "after")
    return thief, member


def test_a_revoked_device_is_refused_and_keeps_its_work(fleet, stolen):
    thief, member = stolen
    with Aggregator(fleet.folder / "cloud") as other_process:
        other_process.revoke("thief")
    with pytest.raises(Revoked, match="'thief' is revoked"):
        thief.sync()
    with pytest.raises(Revoked):
        thief.join(fleet.cloud.invite(), name="innocent")
    member.sync()
    assert (log_of(fleet.cloud), log_of(member), log_of(thief)) == (["before"], ["before"], ["after", "before"])
    assert (thief.status().revoked, member.status().revoked, member.flows()) == (True, False, ["f"])
    assert [(one.name, one.revoked) for one in fleet.cloud.devices()] == [("member", False), ("thief", True)]
    assert fleet.cloud.internal.logins().revoked == {bytes.fromhex(thief.key)}
    with pytest.raises(UsageError, match="no device 'nobody'"):
        fleet.cloud.revoke("nobody")


def test_later_work_leaves_every_base_and_can_be_readmitted(fleet, stolen):
    thief, member = stolen
    hand_over(thief, member, "f")
    handle = member.flow("f")
    tainted = handle.base
    fleet.cloud.revoke(thief.key[:10])
    member.sync()
    handle.update({"log": Append("mine")})
    with pytest.raises(UnknownState):
        handle.update(tainted, {"k": 1})
    member.sync()
    assert log_of(member) == log_of(fleet.cloud) == ["before", "mine"]
    assert fleet.cloud.set_aside("thief") == {"f": 1}
    assert (fleet.cloud.readmit("thief", ["other"]), fleet.cloud.readmit("thief")) == ({}, {"f": 1})
    member.sync()
    assert log_of(member) == log_of(fleet.cloud) == ["after", "before", "mine"]
    assert not any(node.revoked for node in member.flow("f").history())
    assert (fleet.cloud.set_aside("thief"), member.verify(), fleet.cloud.verify()) == ({}, 4, 4)
    with pytest.raises(UsageError, match="not revoked"):
        fleet.cloud.readmit("member")


def test_what_a_member_built_on_stays_and_is_flagged(fleet, stolen):
    thief, member = stolen
    hand_over(thief, member, "f")
    write(member, "mine")
    fleet.cloud.revoke("thief")
    member.sync()
    for holder in member, fleet.cloud:
        assert [(node.author, node.revoked) for node in holder.flow("f").history()] == [
            ("thief", False),
            ("thief", True),
            ("member", False),
        ]


def test_a_revoked_key_erases_nothing_where_the_revocation_is_known(fleet):
    thief, member, late = fleet.device("thief", may_erase=True), fleet.device("member"), fleet.device("late")
    write(member, "precious")
    for device in member, thief, late:
        device.flow("f")
        device.sync()
    fleet.cloud.revoke("thief")
    assert len(thief.flow("f").erase("precious").records) == 1
    hand_over(thief, member, "f")
    write(member, "unaware")
    member.sync()
    late.sync()
    assert log_of(fleet.cloud) == log_of(late) == log_of(member) == ["precious", "unaware"]
    fleet.cloud.readmit("thief")
    late.sync()
    assert log_of(fleet.cloud) == log_of(late) == ["unaware"]


def test_an_emptied_aggregator_gets_its_revocations_back_from_any_member(fleet, stolen):
    thief, member = stolen
    fleet.cloud.revoke("thief")
    member.sync()
    fleet.cloud.close()
    (fleet.folder / "cloud" / "flowstate.db").unlink()
    fleet.cloud = Aggregator(fleet.folder / "cloud")
    fleet.cloud.confirm_restore()  # too early
    thief.sync()  # nobody has told it yet
    member.sync()
    with pytest.raises(Revoked):
        thief.sync()
    assert log_of(fleet.cloud) == log_of(member) == ["before"]


def test_only_the_fleet_key_writes_revocations(fleet, stolen):
    thief, member = stolen
    for holder in thief, fleet.cloud:
        with pytest.raises(InvalidValue, match="reserved"):
            holder.flow(FLEET_FLOW)
    Author(thief.host).write(thief.host.ensure(FLEET_FLOW), "main", (), Draft(NodeKind.UPDATE))
    with pytest.raises((NotAllowed, ForgedMessage)):
        hand_over(thief, member, FLEET_FLOW)


def stored_nodes(holder):
    flow = holder.host.find("f")
    spans = flow.graph.unseen(flow.tips()).values() if flow else ()
    return {node.id: node.header for span in spans for _, node in flow.sealed(*span)}


def ancestry(nodes, ids):
    found, waiting = set(), list(ids)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += nodes[node].parents
    return found


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_admitted_heads_depend_on_no_order_of_arrival(fleet, seed):
    rng, cloud = random.Random(seed), fleet.cloud
    devices = [fleet.device(name) for name in "abcde"]
    vouched, steps = [], 0  # for each node of the fleet's flow: a key, and those of its nodes that the cloud had

    def check(holder):
        nodes, revocations = stored_nodes(holder), holder.host.find(FLEET_FLOW)
        known = vouched[: max((tip & 0xFFFFFFFF for tip in revocations.tips()), default=0)] if revocations else []
        revoked = {key for key, _ in known}
        named = {node for _, ids in known for node in ids if node in nodes}
        admitted = ancestry(nodes, named | {node for node, header in nodes.items() if header.author not in revoked})
        flow = holder.host.find("f")
        for branch in ("main", "side") if flow else ():
            own = {node for node in admitted if nodes[node].branch == branch}
            heads = own - ancestry(nodes, [parent for node in own for parent in nodes[node].parents])
            assert set(map(flow.id_of, flow.heads(branch))) == heads

    def vouch(action, device):
        nodes, key = stored_nodes(cloud), bytes.fromhex(device.key)
        own = {node for node, header in nodes.items() if header.author == key}
        action(device.name)
        newest = own - ancestry(nodes, [parent for node in own for parent in nodes[node].parents])
        (tip,) = cloud.host.find(FLEET_FLOW).tips()
        vouched.extend([(key, newest)] * ((tip & 0xFFFFFFFF) - len(vouched)))

    while (steps := steps + 1) < 120:
        device, dice = rng.choice(devices), rng.random()
        if dice < 0.4:
            try:
                flow = device.flow("f")
                if dice < 0.08:
                    flow.branch("side").update({"n": steps})
                elif dice < 0.12 and "side" in flow.branches():
                    flow.merge("side")
                else:
                    flow.update({"n": steps})
            except Revoked:
                assert bytes.fromhex(device.key) in device.host.trust.revoked
        elif dice < 0.93:
            source, target = rng.sample([*devices, cloud], 2)
            hand_over(source, target, *(("f", rng.choice([1, 600, 1 << 20])) if dice < 0.8 else (FLEET_FLOW,)))
            check(target)
        elif device is not devices[0]:
            is_revoked = bytes.fromhex(device.key) in cloud.host.trust.revoked
            vouch(cloud.readmit if is_revoked else cloud.revoke, device)
            check(cloud)
    for source, target in [*((device, cloud) for device in devices), *((cloud, device) for device in devices)]:
        for name in rng.sample(["f", FLEET_FLOW], 2):
            hand_over(source, target, name)
        check(target)
        target.verify()
    assert len({holder.flow("f").get().id for holder in [*devices, cloud]}) == 1


def test_a_new_key_under_the_same_name_loses_nothing_and_ends_the_old(fleet, stolen):
    device, member = stolen
    folder, old_key = fleet.folder / "thief", device.key
    with pytest.raises(UsageError, match="open elsewhere"):
        Replica.replace_key(folder, fleet.cloud.invite(), environment=fleet._environment)
    device.close()
    shutil.copytree(folder, fleet.folder / "copy")
    with pytest.raises(InvalidToken):
        Replica.replace_key(folder, "fs1_nonsense", environment=fleet._environment)
    token, replies = fleet.cloud.invite(), []
    fleet.on_reply = lambda data: b"" if len(fleet.cloud.devices()) == 3 else data
    with pytest.raises(NetworkError):  # the answer to the enrolment is lost
        Replica.replace_key(folder, token, timeout=5, environment=fleet._environment)
    fleet.on_reply = lambda data: replies.append(data) or data
    new_key = Replica.replace_key(folder, token, environment=fleet._environment)
    device = fleet.device("thief", join=False)
    write(device, "new")
    device.sync()
    member.sync()
    assert (device.key, device.name, device.status().revoked) == (new_key, "thief", False)
    assert (log_of(member), device.verify()) == (["after", "before", "new"], 3)
    assert [(one.key, one.revoked) for one in fleet.cloud.devices()[1:]] == [(new_key, False), (old_key, True)]
    assert sorted(path.name for path in folder.glob("device.key*")) == ["device.key"]
    with pytest.raises(Revoked):
        fleet.device("copy", join=False).sync()


def test_a_revoked_device_comes_back_with_a_new_key_and_the_operator_decides_on_its_work(fleet, stolen):
    device, member = stolen
    device.close()
    fleet.cloud.revoke("thief")
    Replica.replace_key(fleet.folder / "thief", fleet.cloud.invite(), environment=fleet._environment)
    device = fleet.device("thief", join=False)
    assert (log_of(device), fleet.cloud.set_aside("thief")) == (["before"], {"f": 1})
    fleet.cloud.readmit("thief")
    member.sync()
    assert log_of(member) == ["after", "before"]


def test_a_name_cannot_be_taken_over_with_an_invitation_alone(fleet, stolen):
    with pytest.raises(InvalidValue, match="already named"):
        fleet.device("impostor", join=False).join(fleet.cloud.invite(), name="member")


def test_a_clone_is_reported_and_a_restored_backup_is_not(fleet, caplog):
    def work(name):
        with fleet.device(name, join=False) as device:
            write(device, "x", name)
            device.sync()
            return device.status().cloned

    fleet.device("robot").close()
    work("robot")
    for copy in "backup", "twin":
        shutil.copytree(fleet.folder / "robot", fleet.folder / copy)
    assert [work(name) for name in ["robot"] * 6 + ["backup"] * 6] == [False] * 12
    with caplog.at_level(logging.WARNING):
        assert [work(name) for name in ("twin", "backup")] == [False, True]
    assert "'robot' writes from two places" in caplog.text
    assert [(one.cloned, one.backlog) for one in fleet.cloud.devices()] == [(True, 0)]
    Replica.replace_key(fleet.folder / "twin", fleet.cloud.invite(), "twin", environment=fleet._environment)
    assert [(one.name, one.revoked) for one in fleet.cloud.devices()] == [("robot", False), ("twin", False)]
    assert work("twin") is False
