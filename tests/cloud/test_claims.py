"""One owner at a time, at two aggregators of one database, on SQLite and on PostgreSQL."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import pytest
from direct_network import DirectFleet
from process_fleet import flowstate
from raw_nodes import write_raw
from servers import NatsServer
from shared_fleet import SharedFleet

from flowstate import audit
from flowstate.cloud import Aggregator, Service, backup
from flowstate.edge import (
    Append,
    AsyncFlow,
    AsyncReplica,
    Claimed,
    Increment,
    InvalidValue,
    LeaseLost,
    NetworkError,
    NotAllowed,
    PeerError,
    Redaction,
    UsageError,
)
from flowstate.proto import values
from flowstate.proto.claims import Action, ClaimRequest
from flowstate.proto.messages import MessageKind
from flowstate.proto.records import Kind, Operation
from flowstate.proto.warrants import write_warrants
from flowstate.sync.flow.erase import plan


@pytest.fixture
def fleet(tmp_path):
    with SharedFleet(tmp_path, None) as fleet:
        yield fleet


@pytest.fixture
def direct(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield fleet


def flows(fleet, names="ab"):
    return [fleet.device(name).flow("depot") for name in names]


def sync(*handles):
    for handle in (*handles, *handles):
        handle.replica.sync()


def test_one_of_many_who_ask_at_once_is_granted_and_tokens_rise(shared):
    handles, tokens = [*flows(shared, "abc"), shared.first.flow("depot", create=True), shared.second.flow("depot")], []
    barrier = threading.Barrier(len(handles))

    def ask(flow):
        barrier.wait()
        with suppress(Claimed):
            return flow.claim(("tasks", 1))

    for turn in range(3):
        with ThreadPoolExecutor(len(handles)) as pool:
            (lease,) = filter(None, pool.map(ask, handles))
        with lease:
            lease.update({"turn": turn})
        tokens.append(lease.token)
    state = shared.open().flow("depot").get()
    assert tokens == sorted(set(tokens)) and state["turn"] == 2 and not state.conflicts and not state.stale


def test_a_claim_covers_what_is_above_and_below_it_and_names_its_holder(fleet):
    a, b = flows(fleet)
    lease = a.claim(("tasks", 1))
    fleet.now += 10**7
    fleet.serving = [fleet.open()]
    for path in "tasks", ("tasks", 1), ("tasks", 1, "step"):
        with pytest.raises(Claimed, match="'a' holds") as caught:
            b.claim(path)
        assert caught.value.holder == "a"
    b.claim(("tasks", 2), ttl_s=5)
    assert [(one.path, one.holder) for one in b.claims()] == [(("tasks", 1), "a"), (("tasks", 2), "b")]
    with pytest.raises(Claimed, match="take_over"):
        a.claim(("tasks", 1))
    assert lease.update({"x": 1}, key="once") == lease.update({"x": 1}, key="once")
    again = a.claim(("tasks", 1), take_over=True)
    assert again.token > lease.token and a.get()["x"] == 1 and lease.remaining_s == 0


def test_a_write_under_a_lease_that_has_passed_on_is_shown_and_is_never_the_value(shared):
    a, b = flows(shared)
    lease = a.claim("task", ttl_s=10)
    lease.update({"task": "begun", "n": Increment(1)})
    sync(a)
    for _ in range(5):  # a longer line would win an ordinary conflict
        late = lease.update({"task": "by a", "n": Increment(10), "log": Append("a")})
    shared.now += 9
    with pytest.raises(Claimed):
        b.claim("task")
    shared.now += 2
    with b.claim("task") as second:
        second.update({"task": "by b"})
    sync(a, b)
    for flow in a, b, shared.second.flow("depot"):
        state = flow.get()
        assert state.to_dict() == {"task": "by b", "n": 1} and not state.conflicts
        assert [(one.author, one.token) for one in state.stale] == [("a", lease.token)] * 5
        assert flow.node(late).stale and ("set", ("task",), "by a") in flow.node(late).operations
    with pytest.raises(LeaseLost):
        lease.renew()
    with pytest.raises(LeaseLost) as caught:
        lease.update({"task": "still a"})
    assert a.get()["task"] == "by b" and caught.value.node == a.get().stale[-1].node


def test_a_renewed_lease_lasts_and_an_expired_one_that_nobody_took_still_counts(fleet):
    a, b = flows(fleet)
    lease = a.claim("task", ttl_s=10)
    assert 0 < lease.remaining_s <= 10
    fleet.now += 50
    assert not fleet.first.claims()
    lease.update({"task": 1})
    lease.renew()
    fleet.now += 9
    with pytest.raises(Claimed, match=r"1\.0 s more"):
        b.claim("task")
    sync(a, b)
    assert b.get()["task"] == 1


def test_claiming_again_after_ones_own_lease_has_expired_keeps_its_unsent_writes(fleet):
    (a,) = flows(fleet, "a")
    a.claim("task", ttl_s=10).update({"task": "done"})
    fleet.now += 11
    a.claim("task")
    sync(a)
    assert a.get().to_dict() == {"task": "done"} and not a.get().stale


def test_no_rewind_ends_or_revives_a_lease(fleet):
    a, b = flows(fleet)
    lease = a.claim("task")
    held = lease.update({"task": 1})
    a.rewind("root")
    sync(a, b)
    with pytest.raises(Claimed):
        b.claim("task")
    lease.release()
    a.get(), a.rewind(held), sync(a)
    assert b.claim("task").token > lease.token and b.get()["task"] == 1


def test_a_revoked_holder_is_in_nobodys_way(fleet):
    a, b = flows(fleet)
    a.claim("task")
    fleet.first.revoke("a")
    assert not fleet.second.claims()
    b.claim("task")
    with pytest.raises(NotAllowed):
        a.claim("other")


def test_a_restored_aggregator_grants_nothing_at_first_and_then_higher_tokens(fleet, tmp_path):
    a, b = flows(fleet)
    a.update({"task": "open"}), sync(a, b)
    backup(fleet.first, tmp_path / "copy")
    forgotten = a.claim("task")
    forgotten.update({"task": "by a"})
    fleet.serving = [restored := fleet.open(tmp_path / "copy")]
    fleet.now -= 86400
    with pytest.raises(PeerError, match="restored"):
        b.claim("task")
    restored.confirm_restore()
    lease = b.claim("task")
    sync(a, b)
    assert lease.token > forgotten.token and [one.holder for one in restored.claims()] == ["b"]
    assert a.get()["task"] == "open" and len(a.get().stale) == 1


def test_a_lost_reply_leaves_no_lease_behind(direct):
    a, b = flows(direct)
    direct.on_reply = lambda data: b"" if direct.opened(direct.requests[-1]).kind == MessageKind.CLAIM else data
    with pytest.raises(NetworkError, match="needs the aggregator"):
        a.claim("task")
    assert len(direct.request_ids(MessageKind.CLAIM)) > 1 == len(direct.cloud.flow("depot").history())
    direct.on_reply = lambda data: data
    a.replica.sync()
    b.claim("task")


def test_a_request_that_comes_after_its_lease_has_ended_is_not_granted_again(direct, tmp_path):
    (a,) = flows(direct, "a")
    a.claim("task").release()
    first = next(data for data in direct.requests if direct.opened(data).kind == MessageKind.CLAIM)
    with Aggregator(tmp_path / "cloud") as other:
        other.internal.handle(first)
        assert not other.claims()


def test_a_take_over_that_was_delayed_ends_no_later_lease(direct):
    (a,) = flows(direct, "a")
    a.claim("task")
    delayed = ClaimRequest("depot", Action.TAKE_OVER, bytes(16), values.encode(["task"]), 0, a.claims()[0].token)
    lease = a.claim("task", take_over=True)  # by the next run of the program
    serve = partial(direct.cloud.internal.claims.serve, a.replica.internal.syncer.membership().certificate)
    serve(delayed)
    assert [one.token for one in direct.cloud.claims()] == [lease.token]
    serve(delayed._replace(seen=lease.token))  # granted to a run that crashed before it heard so
    (unheard,) = direct.cloud.claims()
    assert a.claim("task", take_over=True).token > unheard.token > lease.token


def test_a_cancelled_claim_that_is_granted_is_released(direct):
    asked, cancelled, released = threading.Event(), threading.Event(), threading.Event()

    def on_reply(data):
        if direct.opened(direct.requests[-1]).kind == MessageKind.CLAIM:
            (released if asked.is_set() else asked).set()
            assert cancelled.wait(60)
        return data

    async def use():
        flow = AsyncFlow(direct.device("a").flow("depot"), AsyncReplica(":memory:"))
        claiming = asyncio.create_task(flow.claim("task"))
        assert await asyncio.to_thread(asked.wait, 60) and direct.cloud.claims()
        claiming.cancel()
        await asyncio.wait([claiming])
        cancelled.set()
        assert claiming.cancelled() and await asyncio.to_thread(released.wait, 60)

    direct.on_reply = on_reply
    asyncio.run(use())
    assert not direct.cloud.claims()


def test_an_offline_release_follows_its_writes_with_the_next_sync(direct):
    a, b = flows(direct)
    with a.claim("task") as lease:
        direct.on_request = lambda data: b""
        lease.update({"task": "done"})
    a.replica.close()
    direct.on_request = lambda data: data
    direct.device("a", join=False).sync()
    b.claim("task")
    assert b.get()["task"] == "done"


def test_wrong_use_writes_nothing(direct):
    (a,) = flows(direct, "a")
    for ttl_s in 0, -1, True, "5", float("nan"), float("inf"):
        with pytest.raises(InvalidValue, match="ttl_s"):
            a.claim("task", ttl_s)
    with pytest.raises(InvalidValue, match="path"):
        a.claim(1.5)
    with pytest.raises(UsageError, match="transaction"), a.transaction():
        a.claim("task")
    with pytest.raises(NotAllowed):
        direct.device("b", allow=["other"], read=["depot"]).flow("depot").claim("task")
    with pytest.raises(UsageError, match="not joined"):
        direct.device("c", join=False).flow("depot").claim("task")
    assert not direct.cloud.flows() and not a.history()
    with pytest.raises(UsageError, match="main branch"):
        a.branch("plan").claim("task")
    lease = a.claim("task")
    lease.release(), lease.release()
    count = len(a.history())
    with pytest.raises(UsageError, match="was released"):
        lease.update({"task": 1})
    assert len(a.history()) == count and not a.claims()


def test_a_members_own_decision_is_skipped_everywhere(direct):
    a, b = flows(direct)
    lease = b.claim("task")
    sync(a), a.get()
    decision = [lease.token + 1, 0, bytes(32), bytes(16), 0, [lease.token], "a"]
    node = write_raw(a, [Operation(Kind.CLAIM, (), values.encode(decision)), Operation(Kind.LEASE, (), b"\xc0")])
    sync(a, b)
    for flow in a, b, direct.cloud.flow("depot"):
        assert len(flow.node(node).skipped) == 2 and [one.holder for one in flow.claims()] == ["b"]


def with_a_stale_write(direct, path="task"):
    a, b = flows(direct)
    a.claim(path).update({"task": "by a", "n": Increment(1)})
    direct.cloud.break_claim("depot", path)
    b.claim(path).update({"task": "by b"})
    sync(a, b)
    return a, b


def test_no_rewind_makes_a_stale_write_the_value(direct):
    a, b = with_a_stale_write(direct)
    a.rewind(a.get().stale[0].node)
    sync(a, b)
    for flow in a, b, direct.cloud.flow("depot"):
        assert flow.get().to_dict() == {} and [one.holder for one in flow.claims()] == ["b"]


def test_erasing_a_claimed_path_takes_it_and_revives_nothing(direct):
    a, b = with_a_stale_write(direct, ("people", "ann@example.com"))
    assert not direct.cloud.flow("depot").erase("ann@example.com").traces
    sync(a, b)
    assert a.get().to_dict() == {"task": "by b"} and [one.path for one in a.claims()] == [()]
    assert not [file for file in direct.folder.rglob("*.db*") if b"ann@example.com" in file.read_bytes()]
    with pytest.raises(Claimed, match="'b' holds a path that was erased"):
        a.claim(("people", "ann@example.com"))
    assert [one.holder for one in direct.cloud.break_claim("depot", "people")] == ["b"]
    a.claim("other")
    assert [one.holder for one in a.claims()] == ["a"]


def test_an_erasure_ends_no_lease(direct):
    a, b = flows(direct)
    lease = a.claim(("people", "ann"))
    direct.cloud.flow("depot").erase("ann")
    lease.update({"task": "by a"})
    with pytest.raises(Claimed):
        b.claim("other")
    lease.release()
    b.claim("other")
    assert b.get()["task"] == "by a"


def test_no_warrant_takes_out_a_decision_or_the_token_of_a_write(direct, monkeypatch):
    a, b = with_a_stale_write(direct)
    faulty = direct.device("c", may_erase=True).flow("depot")
    sync(faulty), faulty.get(), faulty.update({"note": "secret"})
    first_records = [(bytes.fromhex(node.id), {0, 1}) for node in faulty.history()]
    monkeypatch.setattr(plan, "write_warrants", lambda *arguments: write_warrants(*arguments[:3], first_records))
    faulty.erase("secret")
    sync(faulty, a, b)
    for flow in a, b, direct.cloud.flow("depot"):
        assert flow.get().to_dict() == {"task": "by b"} and [one.holder for one in flow.claims()] == ["b"]
        assert len(flow.get().stale) == 1


def test_a_claimed_path_is_redacted(direct):
    flow = direct.device("a", options={"redact": Redaction(key=bytes(32))}).flow("depot")
    lease = flow.claim(("people", "ann@example.com"))
    lease.update({("people", "ann@example.com"): 1})
    assert "ann@" not in repr(direct.cloud.claims()) and list(flow.get()["people"]) == [lease.path[1]]


def test_a_proof_of_a_state_leaves_a_stale_write_out(direct, tmp_path):
    a, _ = with_a_stale_write(direct)
    for n, paths in enumerate(([], ["task"])):
        audit.export_state(a, tmp_path / f"{n}.bundle", paths=paths)
        with audit.check(tmp_path / f"{n}.bundle", direct.cloud.fleet) as checked:
            proof = checked.proof()
            assert proof.values == {"task": "by b"} and [one.author for one in proof.writers()] == ["b"]


def test_leases_and_stale_writes_outlive_a_trim(direct):
    a, b = with_a_stale_write(direct)
    lease = a.claim("other")
    for n in range(200):
        lease.update({"other": n})
    sync(a, b)
    newcomer = direct.device("c").flow("depot", keep_s=0)
    sync(newcomer)
    newcomer.get(), newcomer.replica.compact()
    assert newcomer.internal.flow.trims and newcomer.claims() == a.claims()
    lease.update({"other": "late"})
    direct.cloud.break_claim("depot", "other")
    newcomer.claim("other")
    sync(a, newcomer)
    state = newcomer.get()
    assert state.to_dict() == {"task": "by b", "other": 199} and state.stale == a.get().stale and state.stale[1]


@pytest.mark.parametrize("claimed", ["never", "before the trim", "after the trim"])
def test_a_rewind_past_a_trim_keeps_the_claims_and_without_any_needs_no_history(direct, claimed):
    cloud = direct.cloud.flow("depot", create=True)
    if claimed == "before the trim":
        cloud.claim("task")
    for n in range(200):
        cloud.update({"n": n})
    flow = direct.device("a").flow("depot", keep_s=0)
    sync(flow), flow.get(), flow.replica.compact()
    if claimed == "after the trim":
        cloud.claim("task")
    cloud.update({"n": "last"}), sync(flow), flow.get()
    assert flow.internal.flow.trims
    if claimed == "never":
        direct.on_request = lambda data: b""
    flow.rewind("root")
    assert flow.get().to_dict() == {} and len(flow.claims()) == (claimed != "never")


def test_a_newcomer_gets_the_leases_with_a_base_and_the_holder_goes_on(fleet):
    (a,) = flows(fleet, "a")
    a.claim("task").update({"task": "late"})
    fleet.first.break_claim("depot", "task")
    lease = a.claim("task", ttl_s=10**7)
    lease.update({"task": 1}), sync(a)
    fleet.now += 10**6
    cloud = fleet.first.flow("depot")
    for n in range(1100):  # a cut stays well below the present
        cloud.update({"n": n})
    sync(a), a.get()
    assert fleet.first.retain("depot", 86400)[0].nodes >= 5
    (b,) = flows(fleet, "b")
    with pytest.raises(Claimed, match="'a' holds"):
        b.claim("task")
    lease.renew(), lease.update({"task": 2}), lease.release()
    assert b.claim("task").token > lease.token and b.internal.flow.trims
    assert b.get().to_dict() == {"task": 2, "n": 1099} and len(b.get().stale) == 1


def test_the_operator_lists_and_breaks_claims(direct):
    with_a_stale_write(direct)
    folder = direct.folder / "cloud"
    assert [(one["flow"], one["holder"]) for one in json.loads(flowstate("cloud", "claims", folder, "--json"))] == [
        ("depot", "b")
    ]
    assert "lease of b on task" in flowstate("cloud", "break", folder, "depot", "task")
    log = flowstate("log", folder, "depot")
    assert "(stale" in log and "leased" in log and not direct.cloud.claims()
    with pytest.raises(UsageError, match="no claim"):
        direct.cloud.break_claim("depot", "task")


def test_the_async_twin_claims_on_a_real_broker(tmp_path):
    async def use(token):
        async with AsyncReplica(tmp_path / "a") as replica:
            await replica.join(token, name="a")
            flow = await replica.flow("depot")
            async with await flow.claim("task", ttl_s=60) as lease:
                await lease.renew()
                await lease.update({"task": "done"})
                assert [one.token for one in await flow.claims()] == [lease.token]

    with NatsServer() as broker, Aggregator.create(tmp_path / "cloud", broker.url) as cloud, Service(cloud):
        asyncio.run(use(cloud.invite()))
        assert cloud.flow("depot").get()["task"] == "done" and not cloud.claims()
