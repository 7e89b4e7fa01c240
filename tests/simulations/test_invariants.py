"""Each invariant can fail: a bug is planted in the production code, and the simulator must catch it."""

from functools import partial
from hashlib import sha256
from itertools import count

import inside
import pytest

from flowstate.cloud.core import Core
from flowstate.edge import Increment, Move, Text
from flowstate.simulations import BrokenInvariant, Simulation, violations
from flowstate.simulations.runner import run_seeds
from flowstate.simulations.scenarios import chaos
from flowstate.sync.document import cells
from flowstate.sync.document.combining import counters
from flowstate.sync.document.routes import editing, order
from flowstate.sync.document.text import three_way
from flowstate.sync.environment import Tuning
from flowstate.sync.flow.reader import FlowReader
from flowstate.sync.flow.writable import WritableBranch
from flowstate.sync.history import lines
from flowstate.sync.history.open_flow import OpenFlow
from flowstate.sync.protocol.range_digests import RangeDigests
from flowstate.sync.storage.sqlite import SqliteDatabase


def acknowledge_before_commit(patch):
    """The aggregator leaves each transaction open, and commits it when the next request comes."""
    run, handle = SqliteDatabase.run, Core.handle

    def lazy_run(self, sql, *parameters):
        postponed = sql in ("BEGIN IMMEDIATE", "COMMIT") and inside.connection(self).in_transaction
        return 0 if postponed and hasattr(self, "lazy") else run(self, sql, *parameters)

    def lazy_handle(self, data):
        database = self.host.database
        database.lazy = True
        if inside.connection(database).in_transaction and not inside.connection(database).disk.full:
            run(database, "COMMIT")
        return handle(self, data)

    patch.setattr(SqliteDatabase, "run", lazy_run)
    patch.setattr(Core, "handle", lazy_handle)


def last_write_wins(patch):
    options = cells.Cell.options
    patch.setattr(cells.Cell, "options", lambda self: options(self)[:1])


def skip_the_signature_check(patch):
    patch.setattr(lines, "check_signature", lambda *arguments: None)


def trust_the_cursor(patch):
    """Devices push what they have not sent and pull what they are told of, and heads are never compared."""
    patch.setattr(RangeDigests, "answer", lambda self, prefix, digest: None)


def round_every_sum(patch):
    on = counters.Sum.on
    patch.setattr(counters.Sum, "on", lambda self, base: round(on(self, base), 6))


def never_rest(patch):
    patch.setattr(chaos, "Tuning", partial(Tuning, max_heartbeat_s=2.0))


@pytest.mark.parametrize(
    ("plant", "invariant"),
    [
        (last_write_wins, violations.NO_SILENT_LOSS),
        (trust_the_cursor, violations.CONVERGENCE),
        (round_every_sum, violations.COUNTERS),
        (never_rest, violations.SILENCE),
    ],
)
def test_chaos_catches_a_planted_bug(monkeypatch, plant, invariant):
    plant(monkeypatch)
    outcomes = run_seeds("chaos", range(1, 25), jobs=1)
    assert any(violation.invariant == invariant for outcome in outcomes for violation in outcome.violations)


def broken(sim):
    with pytest.raises(BrokenInvariant, match="with seed 1") as caught:
        sim.check()
    return {violation.invariant for violation in caught.value.violations}


def test_an_acknowledgement_before_the_commit_is_caught(monkeypatch):
    with Simulation(["a"]) as sim:
        acknowledge_before_commit(monkeypatch)
        sim["a"].flow("f").update({"k": 1})
        sim.run(1)
        # Without `check`, which would wait long for a fleet that never settles.
        assert violations.ACKNOWLEDGEMENT in {one.invariant for one in sim.internal.ledger.violations}


def test_a_skipped_signature_check_is_caught(monkeypatch):
    skip_the_signature_check(monkeypatch)
    with Simulation(["a", "b"]) as sim:
        sim["a"].flow("f").update({"k": 1})
        sim.settle()
        sim.go_rogue("b")
        sim.run(120)
        assert violations.AUTHENTICITY in broken(sim)


def test_a_merge_that_makes_up_a_word_is_caught(monkeypatch):
    monkeypatch.setattr(three_way, "repeats", lambda *readings: frozenset())
    with Simulation(["a"]) as sim:
        flow = sim["a"].flow("f")
        start = flow.update({"t": Text("Pay 100")})
        for text in "Pay 150", "Pay 200":
            flow.update(start, {"t": Text(text)})
        assert broken(sim) == {violations.NO_SILENT_LOSS}


def give_each_copy_its_own_id(patch):
    numbers = count()
    patch.setattr(editing, "sha256", lambda data: sha256(b"%d" % next(numbers)))


def drop_items_that_two_have_copied(patch):
    readings = order.readings
    patch.setattr(order, "readings", lambda step, item, origin: readings(step, item, origin) * (len(item.writes) < 3))


@pytest.mark.parametrize(
    ("plant", "reason"),
    [(give_each_copy_its_own_id, "more often than"), (drop_items_that_two_have_copied, "nobody removed the item")],
)
def test_a_doubled_or_lost_item_is_caught(monkeypatch, plant, reason):
    plant(monkeypatch)
    with Simulation(["a"]) as sim:
        flow = sim["a"].flow("f")
        start = flow.update({"route": list("abcd")})
        for move in Move(0, 1), Move(3, 2):
            flow.update(start, {"route": move})
        with pytest.raises(BrokenInvariant, match=reason):
            sim.check()


def test_a_write_that_returns_without_being_stored_is_caught(monkeypatch):
    monkeypatch.setattr(WritableBranch, "write", lambda *arguments: "ab" * 32)
    with Simulation(["a"]) as sim:
        sim["a"].flow("f").update({"k": 1})
        assert broken(sim) == {violations.DURABILITY}


def test_a_write_that_replaces_what_it_never_read_is_caught(monkeypatch):
    write = WritableBranch.write
    monkeypatch.setattr(WritableBranch, "write", lambda self, base, draft: write(self, self.flow.heads("main"), draft))
    with Simulation(["a", "b"]) as sim:
        stale = sim["b"].flow("f")
        sim["a"].flow("f").update({"k": 1})
        sim.settle()
        stale.update({"k": 2})
        assert broken(sim) == {violations.NO_SILENT_LOSS}


def test_a_node_committed_before_its_parent_is_caught(monkeypatch):
    add = OpenFlow.add

    def add_only_the_last(self, run, parents, **options):
        return add(self, run[-1:], parents, **options)

    with Simulation(["a"]) as sim:
        flow = sim["a"].flow("f")
        flow.update({"k": 1})
        flow.update({"k": 2})
        monkeypatch.setattr(OpenFlow, "add", add_only_the_last)
        sim.run(0.5)
        assert violations.CAUSALITY in {violation.invariant for violation in sim.internal.ledger.violations}


def test_an_honest_value_that_reads_as_unreadable_is_caught(monkeypatch):
    with Simulation(["a"]) as sim:
        sim["a"].flow("f").update({"k": bytes(70_000)})
        monkeypatch.setattr(OpenFlow, "large", lambda self, stored, unreadable, *_: unreadable)
        assert broken(sim) == {violations.NO_SILENT_LOSS}


def test_a_missing_tensor_in_a_conflict_excuses_no_other_key(monkeypatch):
    round_every_sum(monkeypatch)
    with Simulation(["a", "b"]) as sim:
        first, second = sim["a"].flow("f"), sim["b"].flow("f")
        backup = sim.backup("a")
        first.update({"map": sim.random.randbytes(300_000)})
        second.update({"map": None})
        second.update({"sum": Increment(1e-9)})
        sim.shape("a", bandwidth_kbps=64)
        sim.run(5)
        sim.restore("a", backup)
        assert broken(sim) == {violations.COUNTERS}
        assert sim.faults["large value lost with its only copy"]


def test_a_destroyed_write_that_came_back_must_be_there(monkeypatch):
    with Simulation(["a"]) as sim:
        before = sim.backup("a")
        sim.cut("a")
        sim["a"].flow("f").update({"k": 1})
        after = sim.backup("a")
        sim.restore("a", before)
        sim.restore("a", after)
        monkeypatch.setattr(FlowReader, "branches", lambda self: [])
        assert broken(sim) == {violations.DURABILITY}
