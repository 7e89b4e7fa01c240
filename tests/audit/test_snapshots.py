"""What a stranger learns from a snapshot, and what a dishonest exporter cannot make them believe."""

import base64
import io
import os
import random
from datetime import UTC, datetime, timedelta

import inside
import numpy
import pytest
from bundles import checked, exported, plain, signed_again, taken_apart
from oracle import canonical
from raw_nodes import write_raw

from flowstate import audit
from flowstate.audit import InvalidBundle, Missing
from flowstate.edge import (
    DELETE,
    Add,
    Append,
    Atomic,
    Discard,
    Increment,
    Insert,
    InvalidValue,
    LimitExceeded,
    Move,
    Remove,
    Replica,
    StorageError,
    Text,
    UnknownState,
    UsageError,
)
from flowstate.proto import values
from flowstate.proto.bundles import Tag
from flowstate.proto.identity import Signer
from flowstate.proto.nodes import Header
from flowstate.proto.records import Body, Kind, Operation, chunk_id
from flowstate.proto.warrants import write_warrants

SEEDS = int(os.environ.get("FLOWSTATE_TEST_SEEDS", 4))


@pytest.fixture
def trip(fleet):
    """Bob's view of a purchase that Ann prepared, and the id of its state. More was written after it."""
    ann, bob = fleet.device("ann"), fleet.device("bob")
    flow = ann.flow("trip")
    start = flow.update({"card": "old-secret", "spent": Increment(100)}, meta={"why": "meta-secret"})
    flow.update({"detour": "abandoned-secret", "draft": Text("text-secret"), "tags": Add("set-secret")})
    flow.rewind(start)
    state = flow.update({"card": "on file", "order": {"item": "H-17", "price": 120}}, meta={"tool": "buy"})
    flow.update({"later": "later-secret"})
    bob.follow("*"), ann.sync(), bob.sync()
    return bob.flow("trip"), state


def test_a_stranger_sees_the_values_their_authors_and_their_times(fleet, trip):
    flow, state = trip
    with checked(exported(audit.export_state, flow, state[:8]), fleet.cloud.fleet) as bundle:
        proof = bundle.proof()
        assert (bundle.exporter, bundle.flows, proof.scope, proof.state_id) == ("bob", ["trip"], "state", state)
        assert proof.values == {"card": "on file", "order": {"item": "H-17", "price": 120}, "spent": 100}
        writers = {one.path: one for one in proof.writers()}
        assert list(writers) == [("card",), ("order", "item"), ("order", "price"), ("spent",)]
        price = writers["order", "price"]
        assert (price.node, price.author, price.time) == (state, "ann", flow.node(state).time)
        assert abs(bundle.time - datetime.now(UTC)) < timedelta(minutes=10)
        first, *_, last = proof.nodes()
        assert ("set", ("card",), Missing.WITHHELD) in first.records
        assert ("meta", (), {"tool": "buy"}) in last.records


def test_replaced_abandoned_and_later_values_are_not_in_a_snapshot(fleet, trip):
    flow, state = trip
    assert plain(exported(audit.export_history, flow.replica), fleet.cloud.fleet).count(b"-secret") == 6
    assert b"-secret" not in plain(exported(audit.export_state, flow, state), fleet.cloud.fleet)


def test_a_snapshot_of_paths_shows_those_alone_and_proves_absence(fleet, trip):
    flow, state = trip
    data = exported(audit.export_state, flow, state, paths=[("order", "item"), "refund"])
    assert b"on file" not in plain(data, fleet.cloud.fleet)
    with checked(data, fleet.cloud.fleet) as bundle:
        assert bundle.proof().values == {"order": {"item": "H-17"}}
        assert bundle.proof().paths == (("order", "item"), ("refund",))


def test_a_proof_of_a_node_has_no_history_and_claims_no_state(fleet, trip):
    flow, state = trip
    data = exported(audit.export_nodes, flow, [state], paths=["order"])
    assert not any(word in plain(data, fleet.cloud.fleet) for word in (b"card", b"spent", b"later", b"buy"))
    with checked(data, fleet.cloud.fleet) as bundle:
        [node] = bundle.proof().nodes()
        assert (node.id, node.author) == (state, "ann") and ("set", ("order", "price"), 120) in node.records
        with pytest.raises(UnknownState, match="no state"):
            _ = bundle.proof().values


def test_large_values_large_bodies_and_the_aggregators_own_writes_are_proved(fleet):
    flow = fleet.device("ann").flow("f")
    wide = {f"key-{n}": n for n in range(3000)}
    flow.update({"wide": wide, "old": os.urandom(400_000), "tensor": numpy.arange(50_000)})
    flow.update({"old": 0}), flow.replica.sync()
    fleet.cloud.flow("f").update({"approved": True})
    data = exported(audit.export_state, fleet.cloud.flow("f"))
    assert len(data) < 400_000
    with checked(data, fleet.cloud.fleet) as bundle:
        proof = bundle.proof()
        assert canonical(proof.values) == canonical(fleet.cloud.flow("f").get().to_dict())
        assert (bundle.exporter, next(proof.writers()).author) == ("cloud", "cloud")


def test_erased_values_and_revoked_authors_are_marked(fleet):
    ann, bob = fleet.device("ann"), fleet.device("bob")
    ann.flow("f").update({"mail": "jane@example.com", "n": 1}), ann.flow("f").erase("jane@example.com")
    ann.sync(), fleet.cloud.revoke("ann"), ann.flow("f").update({"n": 2})
    bob.flow("f")
    audit.load(bob, io.BytesIO(exported(audit.export_history, ann)))  # before Bob hears of the revocation
    bob.flow("f").update({"seen": True}), bob.sync()
    with checked(exported(audit.export_state, bob.flow("f")), fleet.cloud.fleet) as bundle:
        proof = bundle.proof()
        assert (proof.values, proof.erased) == ({"n": 2, "seen": True}, 1)
        assert [(one.author, one.revoked) for one in proof.writers()] == [("ann", True), ("bob", False)]


def test_a_device_without_a_fleet_is_checked_with_its_own_key():
    with Replica(":memory:") as replica:
        replica.flow("f").update({"x": 1})
        with checked(exported(audit.export_state, replica.flow("f")), replica.key) as bundle:
            assert (bundle.proof().values, bundle.exporter) == ({"x": 1}, replica.key[:12])
        with checked(exported(audit.export_state, replica.flow("f"), "root"), replica.key) as bundle:
            assert (bundle.proof().values, bundle.proof().state_id) == ({}, "root")


CHANGES = [
    lambda rng: rng.choice([0, 1, "s", [7], set(), {1, 2}, {}, Atomic({"x": 1})]),
    lambda rng: DELETE,
    lambda rng: rng.choice([Insert(0, 8, 9), Insert(0, 8, 9), Remove(0), Move(0, -1)]),
    lambda rng: {"x": rng.randrange(2), "y": {"z": rng.randrange(2)}},
    lambda rng: Increment(rng.choice([1, 0.5])),
    lambda rng: Append(rng.randrange(100)),
    lambda rng: rng.choice([Add, Add, Discard])(rng.randrange(2)),
    lambda rng: Text(" ".join(rng.sample(["one", "two", "three", "four"], 3))),
]
PATHS = [("a",), ("b",), ("a", "x"), ("a", "y"), ("a", "y", "z")]


def tangled(replica, rng):
    """A history of concurrent writes and rewinds, and some of its states."""
    flow, states = replica.flow("f"), ["root"]
    for _ in range(24):
        try:
            if rng.random() < 0.1:
                states.append(flow.rewind(rng.choice(states)))
            else:
                delta = {rng.choice(PATHS): rng.choice(CHANGES)(rng)}
                states.append(flow.update(rng.choice(states[-3:]), delta))
        except InvalidValue:
            continue
        states += [flow.get().id] if rng.random() < 0.4 else []
    return flow, rng.sample(states, 4)


def summary(values, conflicts, paths):
    def at(value, path):
        for key in path:
            value = value[key] if type(value) is dict and key in value else DELETE
        return repr(value) if value is DELETE else canonical(value)

    inside = {path: sides for path, sides in conflicts.items() if any(path[: len(top)] == top for top in paths)}
    sides = {path: [(at(one.value, ()), one.node) for one in sides] for path, sides in inside.items()}
    return [at(values, path) for path in paths], sides


@pytest.mark.parametrize("seed", range(SEEDS))
def test_whatever_an_exporter_withholds_the_checker_sees_the_true_state_or_refuses(seed, monkeypatch):
    rng, refused = random.Random(seed), 0
    with Replica(":memory:") as replica:
        flow, states = tangled(replica, rng)
        for state in map(flow.get, states):
            for cheating in (0, 0, 0.1, 0.3, 1):
                inside.export_values(monkeypatch, lambda needed, odds=cheating: needed and rng.random() >= odds)
                data = exported(audit.export_state, flow, state.id, paths=rng.sample(PATHS, rng.choice([0, 1, 2])))
                try:
                    bundle = checked(data, replica.key)
                except InvalidBundle as error:
                    assert cheating and "withholds a value" in str(error)
                    refused += 1
                    continue
                with bundle:
                    proof = bundle.proof()
                    paths = proof.paths or [()]
                    assert {one.path[0] for one in proof.writers()} == set(proof.values)
                    assert summary(proof.values, proof.conflicts, paths) == summary(
                        state.to_dict(), state.conflicts, paths
                    )
    assert refused


def test_an_invalid_record_is_disclosed_so_that_the_checker_skips_it_too():
    with Replica(":memory:") as replica:
        flow = replica.flow("f")
        flow.update({"x": 1})
        write_raw(flow, [Operation(Kind.SET, ("x",), b"\xc7\x00\x63")])
        with checked(exported(audit.export_state, flow), replica.key) as bundle:
            assert bundle.proof().values == {"x": 1}
            assert list(bundle.proof().nodes())[-1].records == (("invalid", None, None),)


def with_body(node, change):
    node[2] = change(Body.decode(node[2])).encode()


def other_value(body):
    return body._replace(parts=[values.encode(1) if part == values.encode(120) else part for part in body.parts])


def other_time(node):
    node[1] = Header.decode(node[1])._replace(time_ms=0).encode()


FORGERIES = {
    "not those that were signed": lambda items, nodes: with_body(nodes[3], other_value),
    "no signature covers": lambda items, nodes: other_time(nodes[3]),
    "does not verify": lambda items, nodes: other_time(nodes[4]),
    "no signature covers node": lambda items, nodes: items.remove(nodes[4]),
    "withholds the path": lambda items, nodes: with_body(nodes[3], lambda body: body.without({0, 1})),
    "lacks a parent": lambda items, nodes: nodes[0].__setitem__(2, None),
    "lacks a head": lambda items, nodes: nodes[3].__setitem__(2, None),
    "no part of its state": lambda items, nodes: items[0].__setitem__(3, Header.decode(nodes[3][1]).parents),
    "no certificate": lambda items, nodes: items.pop(1),
}


@pytest.mark.parametrize("reason", FORGERIES)
def test_a_member_cannot_export_what_the_authors_did_not_sign(fleet, trip, reason):
    flow, state = trip
    manifest, items = taken_apart(exported(audit.export_state, flow, state), fleet.cloud.fleet)
    checked(signed_again(manifest, items, flow.internal.host.signer), fleet.cloud.fleet).close()
    FORGERIES[reason](items, [item for item in items if item[0] == Tag.NODE])
    with pytest.raises(InvalidBundle, match=reason):
        checked(signed_again(manifest, items, flow.internal.host.signer), fleet.cloud.fleet)


def test_only_a_member_of_the_fleet_can_export(fleet, trip):
    data, stranger = exported(audit.export_state, trip[0]), Signer(bytes(32))
    with pytest.raises(InvalidBundle, match=f"from the fleet {fleet.cloud.fleet[:12]}, not from"):
        checked(data, stranger.key)
    manifest, items = taken_apart(data, fleet.cloud.fleet)
    with pytest.raises(InvalidBundle, match="not signed by a member"):
        checked(signed_again(manifest._replace(exporter=stranger.key), items, stranger), fleet.cloud.fleet)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_bundle_is_read_as_pasted_base64(fleet, trip, encoding):
    text = base64.encodebytes(exported(audit.export_state, *trip)).decode().replace("\n", "\r\n  ")
    with checked(f'\n"{text}"\n'.encode(encoding), fleet.cloud.fleet) as bundle:
        assert bundle.proof().state_id == trip[1]


def test_a_file_is_written_whole_or_not_at_all(trip, tmp_path):
    (folder := tmp_path / "out").mkdir()
    size = audit.export_state(trip[0], folder / "a.fsb").size_bytes
    before = (folder / "a.fsb").read_bytes()
    assert (len(before), (folder / "a.fsb").stat().st_mode & 0o777) == (size, 0o600)
    for file in (folder / "a.fsb", stream := io.BytesIO()):
        with pytest.raises(LimitExceeded, match="more than 500 bytes"):
            audit.export_state(trip[0], file, max_bytes=500)
    assert ([path.read_bytes() for path in folder.iterdir()], stream.getvalue()) == ([before], b"")
    with pytest.raises(StorageError, match="cannot write"):
        audit.export_state(trip[0], folder / "absent" / "a.fsb")


def test_an_erasure_during_an_export_starts_it_again(fleet, trip, monkeypatch):
    flow, line = fleet.cloud.flow("trip"), audit.exporting.Writer.line

    def erase_once(*arguments):
        line(*arguments)
        monkeypatch.undo()
        flow.erase(path="spent")

    monkeypatch.setattr(audit.exporting.Writer, "line", erase_once)
    with checked(exported(audit.export_state, flow), fleet.cloud.fleet) as bundle:
        assert sorted(bundle.proof().values) == ["card", "later", "order"]


def test_a_callers_mistake_is_named(fleet, trip, tmp_path):
    flow, key = trip[0], fleet.cloud.fleet
    for call, cause in [
        (lambda: audit.export_state(flow.replica, io.BytesIO()), "takes a flow"),
        (lambda: audit.export_history(flow, io.BytesIO()), "takes a Replica"),
        (lambda: audit.export_state(flow, io.StringIO()), "binary file"),
        (lambda: audit.export_state(flow, io.BytesIO(), paths=[["a"]]), "not a path"),
        (lambda: audit.export_state(flow, io.BytesIO(), "abcdef"), "no state abcdef"),
        (lambda: audit.export_nodes(flow, io.BytesIO(), []), "1 to 1000"),
        (lambda: audit.export_history(flow.replica, io.BytesIO(), ["trop"]), "no flow 'trop'"),
        (lambda: audit.check(tmp_path / "absent", key), "cannot read"),
        (lambda: audit.check(io.BytesIO(b"{}"), key), "does not start like a bundle"),
        (lambda: audit.check(io.BytesIO(), key[:8]), "64 hexadecimal digits"),
    ]:
        with pytest.raises(UsageError, match=cause):
            call()


def test_an_erasure_that_was_signed_for_one_bundle_is_shown_with_its_signer(fleet, monkeypatch):
    ann, bob = fleet.device("ann"), fleet.device("bob")
    ann.flow("f").update({"price": 100}), bob.follow("*"), ann.sync(), bob.sync()
    state, signer = bob.flow("f").update({"price": 9000}), bob.host.signer
    inside.export_values(monkeypatch, lambda needed: True)
    manifest, items = taken_apart(exported(audit.export_state, bob.flow("f")), fleet.cloud.fleet)
    chunk = bytes(16) + next(write_warrants(signer, b"", "f", [(bytes.fromhex(state), {0, 1})]))
    with_body(items[-1], lambda body: body.without({0, 1}, chunk_id(chunk)))
    items.insert(1, [Tag.CHUNK, chunk])
    with checked(signed_again(manifest, items, signer), fleet.cloud.fleet) as bundle:
        assert (bundle.proof().values, bundle.proof().erasers) == ({"price": 100}, ("bob",))


def test_a_proof_names_its_erasers_and_its_branch(fleet):
    ann, boss = fleet.device("ann"), fleet.device("boss", may_erase=True)
    ann.flow("f").update({"a": "one", "b": "two"}), boss.follow("*"), ann.sync(), boss.sync()
    state = ann.flow("f").branch("what-if").update({"c": 3})
    boss.flow("f").erase("one"), fleet.cloud.flow("f").erase("two"), boss.sync(), ann.sync()
    for data in (
        exported(audit.export_state, ann.flow("f"), state),
        exported(audit.export_history, ann, "f", state_id=state),
    ):
        with checked(data, fleet.cloud.fleet) as bundle:
            assert (bundle.proof().erasers, bundle.proof().branches) == (("boss", "cloud"), ("what-if",))


def test_an_exporter_can_neither_reorder_nor_repeat_chosen_nodes(fleet):
    flow = fleet.device("ann").flow("f")
    ids = [flow.update({"order": word}) for word in ("buy", "cancel")]
    manifest, items = taken_apart(exported(audit.export_nodes, flow, ids), fleet.cloud.fleet)
    *rest, buy, cancel = items
    with checked(signed_again(manifest, [*rest, cancel, buy], flow.internal.host.signer), fleet.cloud.fleet) as bundle:
        assert [node.id for node in bundle.proof().nodes()] == ids
    with pytest.raises(InvalidBundle, match="comes twice"):
        checked(signed_again(manifest, [*items, buy], flow.internal.host.signer), fleet.cloud.fleet)


def test_a_tilde_that_names_no_user_is_part_of_the_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Replica(tmp_path / "device") as replica:
        replica.flow("f").update({"k": 1})
        key = audit.export_state(replica.flow("f"), "~old copy.fsb").fleet
    with audit.check("~old copy.fsb", key) as bundle:
        assert bundle.proof().values == {"k": 1}
    with pytest.raises(UsageError, match="not the path"):
        audit.repair("~old copy")
