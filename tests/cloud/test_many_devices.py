"""What lets one aggregator carry a fleet: shared commits, paced writers, and digests that are kept up."""

import random
import subprocess
from functools import partial

import pytest
from members import Member
from postgres import find_program
from process_fleet import metrics
from servers import wait_until
from shared_fleet import SharedFleet
from wire import BareClient

from flowstate.cloud import Service
from flowstate.cloud.gate import Gate
from flowstate.cloud.serving.pacing import Pacing
from flowstate.edge import Append
from flowstate.proto import message_bodies as bodies
from flowstate.proto.messages import MAX_GAP_S, MessageKind
from flowstate.sync.history.port import SyncPort
from flowstate.sync.protocol import range_digests
from flowstate.sync.protocol.range_digests import RangeDigests
from flowstate.sync.protocol.scopes import extend_scope


def exchange(fleet, name, flow, items):
    """A new member, and its request with one node for each item."""
    replica = fleet.device(name)
    for item in items:
        replica.flow(flow).update({"log": Append(item)})
    host, key = replica.internal.host, bytes.fromhex(fleet.first.fleet)
    member = Member(fleet.first, host.signer)
    member.certificate = host.store.own_certificate().sealed
    parcel = SyncPort(host, key).offer_unshared(flow, 100_000).parcel
    body = bodies.ExchangeRequest(4096, [bodies.FlowRequest(flow, [], [], True, [], parcel)])
    return member, body


def admitted(fleet, member, body):
    return Gate(bytes.fromhex(fleet.first.fleet)).open(member.request(MessageKind.EXCHANGE, body))


def replies(member, outgoing):
    return [bodies.ExchangeReply.read(member.open(data).body()).flows[0] for to, data in outgoing if to == member.inbox]


def test_exchanges_share_a_commit_and_a_forged_or_malformed_one_harms_no_other(shared):
    (a, first), (b, second), (c, forged) = (exchange(shared, n, f, [n, n]) for n, f in ["af", "bf", "cg"])
    runs = forged.flows[0].parcel.runs
    runs[0] = runs[0]._replace(signature=bytes(64))
    requests = [admitted(shared, *one) for one in [(a, first), (c, forged), (a, ["malformed"]), (b, second)]]
    outgoing, apart = shared.first.internal.answer_together(requests)
    assert apart == [requests[2]]
    assert [(one.held_runs, bool(one.receipt)) for member in (a, b) for one in replies(member, outgoing)] == [
        (1, True)
    ] * 2
    assert [(one.held_runs, one.refusal.cause) for one in replies(c, outgoing)] == [(0, "forged")]
    assert sorted(shared.second.flow("f").get()["log"]) == list("aabb") and shared.second.verify() == 4


def test_a_group_that_fails_acknowledges_nothing_and_is_answered_one_by_one(shared):
    damaged = shared.device("d")
    damaged.flow("damaged").update({"x": 1})
    damaged.sync()
    sent = [exchange(shared, "a", "sound", ["a"]), exchange(shared, "b", "damaged", ["b"])]
    with shared.second.host.database.write():
        shared.second.host.database.run("UPDATE flows SET manifest = ? WHERE name = 'damaged'", bytes(40))
    requests, core = [admitted(shared, *one) for one in sent], shared.first.internal
    assert core.answer_together(requests) == ([], requests)
    assert shared.first.flows() == ["damaged"] and core.counts["nodes"] <= 1
    outgoing = [message for request in requests for message in core.answer(request)]
    assert [one.held_runs for member, _ in sent for one in replies(member, outgoing)] == [1, 0]
    assert shared.second.flow("sound").get()["log"] == ["a"]


def test_the_service_commits_together_what_waits_together(tmp_path, nats_server):
    with SharedFleet(tmp_path, None) as shared:
        sent, core, groups = [exchange(shared, name, name, [name]) for name in "abcd"], shared.first.internal, []
        requests, together = [member.request(MessageKind.EXCHANGE, body) for member, body in sent], core.answer_together
        core.answer_together = lambda group: groups.append(len(group)) or together(group)
        with (
            Service(shared.first, nats=nats_server.url, http="0", token="a-token-for-these-tests") as service,
            BareClient(nats_server.port, "flowstate.*.device.>") as client,
        ):
            assert service.wait_connected(20)
            with shared.first.host.database.lock:  # so that the worker waits
                for request in requests:
                    client.publish(core.subject, request)
                received = partial(metrics, service.http_address, "a-token-for-these-tests")
                wait_until(lambda: received()["flowstate_received_bytes_total"] == sum(map(len, requests)))
            for _ in requests:
                client.next()
            assert [shared.second.flow(name).get()["log"] for name in "abcd"] == [[name] for name in "abcd"]
        assert sum(groups) >= 3


def is_level(aggregator, member, prefix):
    """Whether a comparison agrees with digests that are read afresh."""
    port = SyncPort(aggregator.host, bytes.fromhex(aggregator.fleet))
    port.refresh()
    follow = bodies.FollowRequest(b"", False, [bodies.Follow(True, "f/*")])  # a deletion makes it forget scopes
    aggregator.internal.handle(member.request(MessageKind.FOLLOW, follow, port.revocations))
    digest = RangeDigests(port.summaries((), [prefix]), lambda name: True).digest(b"")
    body = bodies.CompareRequest(extend_scope(b"", follow.added), False, 4096, [bodies.RangeDigest(b"", digest)])
    request = member.request(MessageKind.COMPARE, body, port.revocations)
    return bodies.CompareReply.read(member.open(aggregator.internal.handle(request)[-1][1]).body()).ranges == [None]


def followers(shared, flows):
    """Two with the same follows and other rights, each with the start of the names that it sees."""
    writer = shared.device("writer")
    for n in range(flows):
        writer.flow(f"f/{n % 2}/{n}").update({"n": n})
    shared.sync_at(shared.first, writer)
    found = [(Member(shared.first).enrol(f"m{n}", allow=[f"{one}*"]), one) for n, one in enumerate(["f/", "f/1/"])]
    return writer, found


def test_kept_digests_equal_fresh_ones_whoever_writes_or_deletes(shared, monkeypatch):
    monkeypatch.setattr(range_digests, "MAX_REMEMBERED_CHANGES", 3)
    rng, (writer, members) = random.Random(1), followers(shared, 40)
    for step in range(40):
        aggregator = shared.first if step % 4 else shared.second
        if step in (20, 30):
            aggregator.delete_flows(rng.choice(aggregator.flows()))
        elif rng.random() < 0.4:
            aggregator.flow(rng.choice(aggregator.flows())).update({"step": step})
        else:
            flow = writer.flow(f"{rng.choice('ffg')}/{step % 2}/new-{step // 4}")
            flow.update({"step": step, "scan": rng.randbytes(20_000) if step % 7 == 0 else b""})
            shared.sync_at(aggregator, writer)
        for member, prefix in rng.sample(members, rng.randrange(3)):
            assert is_level(shared.first, member, prefix), step


def test_a_comparison_reads_only_the_flows_that_have_changed(shared, monkeypatch):
    (_, [(member, prefix), _]), read = followers(shared, 40), []
    port = shared.first.internal.responder.port
    assert is_level(shared.first, member, prefix) and is_level(shared.first, member, prefix)
    summaries = port.summaries
    monkeypatch.setattr(port, "summaries", lambda *asked: read.append(found := summaries(*asked)) or found)
    shared.first.flow("f/0/2").update({"moved": True})
    assert is_level(shared.first, member, prefix)
    assert list(map(list, read)) == [["f/0/2"]]


def test_a_write_that_commits_after_a_later_one_is_not_missed(tmp_path, postgres):
    with SharedFleet(tmp_path, postgres.url) as shared:
        _, [(member, prefix), _] = followers(shared, 40)
        slow = shared.second.flow("f/0/0")
        with shared.second.host.database.write(flows=["f/0/0"]):
            slow.update({"slow": True})
            shared.first.flow("f/0/2").update({"quick": True})
            assert is_level(shared.first, member, prefix) and is_level(shared.first, member, prefix)
        assert is_level(shared.first, member, prefix)


def test_digests_are_read_afresh_when_a_dump_is_loaded_under_a_running_aggregator(tmp_path, postgres):
    with SharedFleet(tmp_path, postgres.url) as shared:
        writer, [(member, prefix), _] = followers(shared, 40)
        schema = f"flowstate_{shared.first.fleet[:16]}"
        dump = subprocess.check_output([find_program("pg_dump"), "--schema", schema, postgres.url])
        writer.flow("f/0/0").update({"later": True})
        shared.sync_at(shared.first, writer)
        shared.first.internal.restores.count()  # as a service does each second
        assert is_level(shared.first, member, prefix)
        script = f"DROP SCHEMA {schema} CASCADE;".encode() + dump
        subprocess.run([find_program("psql"), postgres.url], input=script, check=True, capture_output=True)
        assert is_level(shared.first, member, prefix) and shared.first.restore_status()


@pytest.mark.parametrize(("devices", "least_s", "most_s"), [(1, 0, 0), (5, 0, 0), (100, 0.15, 0.25), (900, 0.5, 0.5)])
def test_writers_are_spaced_out_only_as_far_as_the_load_demands(devices, least_s, most_s):
    pacing = Pacing(0)
    for tick in range(1, 301):  # each writes at 50 Hz, and an exchange takes 1 ms
        pacing.worked(min(0.01 * devices * 0.001 / max(pacing.gap_s, 0.02), 0.01))
        pacing.update(tick / 100)
    assert least_s <= pacing.gap_s <= most_s <= MAX_GAP_S
    assert pacing.update(4) < 0.2 and pacing.update(5) == 0
