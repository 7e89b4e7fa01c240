import os
import random
import shutil
import sqlite3
from contextlib import closing

import numpy
import pytest
from damage import NetworkTo, Offline, contents, everything, execute, flipped, present
from direct_network import DirectFleet
from raw_nodes import hand_over

from flowstate import audit
from flowstate.audit.sqlite_pages import PAGE_BYTES, Pages
from flowstate.edge import Corrupted, Evicted, NetworkError, Replica, StorageError, UsageError, WrongSecret
from flowstate.sync.environment import Environment


class Bench:
    """A copy of Bob's folder to damage, and an aggregator to repair it from."""

    def __init__(self, site, folder):
        self.site, self.folder = site, site.copy("bob", folder / "bob")
        self.file = self.folder / "flowstate.db"
        self.cloud = site.open(site.copy("cloud", folder / "cloud"))
        self.cloud.confirm_restore()  # a copy counts as restored, and would hand nothing out
        self.environment = Environment(network=NetworkTo(self.cloud))

    def repair(self, **options):
        return audit.repair(self.folder, **{"secret": self.site.secret, "environment": self.environment, **options})

    def open(self):
        return self.site.open(self.folder, environment=self.environment)

    def assert_whole(self):
        with self.open() as bob:
            assert bob.verify() and everything(bob) == self.site.truth["bob"]
            assert bob.status().unacknowledged == {"trip/1": 3} and bob.sync().sent == 3
            assert present(self.cloud.flow("trip/1")) == present(bob.flow("trip/1"))


@pytest.fixture
def bench(site, tmp_path):
    bench = Bench(site, tmp_path)
    with bench.cloud:
        yield bench


def rows(*statements):
    return lambda bench: execute(bench.folder, *(sql.format(*bench.site.unsent) for sql in statements))


def overwrite(start, stop):
    def damage(bench):
        data = bench.file.read_bytes()
        bench.file.write_bytes(data[:start] + random.Random(0).randbytes(stop - start) + data[stop:])

    return damage


OTHERS = "id NOT IN (x'{0}', x'{1}', x'{2}')"
DAMAGE = {
    "altered bodies": rows(f"UPDATE nodes SET body = flip(body) WHERE {OTHERS}"),
    "altered packs": rows("UPDATE packs SET data = flip(data)"),
    "removed nodes": rows(f"DELETE FROM nodes WHERE {OTHERS}"),
    "altered ids and signatures": rows("UPDATE nodes SET id = flip(id), signature = zeroblob(64)"),
    "no index": rows("DELETE FROM heads", "DELETE FROM segments", "DELETE FROM certificates", "DELETE FROM settings"),
    "a shredded first page": overwrite(0, PAGE_BYTES),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_aggregator_refills_a_device_and_its_unacknowledged_work_survives(bench, damage):
    DAMAGE[damage](bench)
    with pytest.raises((StorageError, AssertionError)), bench.open() as bob:
        assert bob.verify() and everything(bob) == bench.site.truth["bob"]
    done = bench.repair()
    assert (done.salvaged, done.lost, done.patterns) == (3, 0, ("trip/*",))
    assert bool(done.kept) == (not done.certain) == (damage in ("no index", "a shredded first page"))
    bench.assert_whole()


@pytest.mark.parametrize("left", [None, b"", bytes(50_000)], ids=["missing", "empty", "zeros"])
def test_without_a_database_all_that_the_device_may_read_is_fetched(bench, left):
    bench.file.unlink() if left is None else bench.file.write_bytes(left)
    done = bench.repair()
    assert (done.salvaged, done.certain, done.patterns, bool(done.kept)) == (0, False, ("*",), bool(left))
    with bench.open() as bob:
        assert bob.name == "bob" and everything(bob) == bench.site.truth["cloud"]


def test_what_cannot_be_saved_is_named_with_what_it_wrote_and_the_old_file_is_kept(bench):
    first, second, third = bench.site.unsent
    execute(bench.folder, f"UPDATE nodes SET header = flip(header) WHERE id = x'{second}'")
    old = bench.file.read_bytes()
    done = bench.repair()
    losses = {loss.id: loss for loss in done.losses}
    assert (done.salvaged, done.lost, set(losses), done.kept.read_bytes()) == (1, 2, {second, third}, old)
    assert "follows a node" in losses[third].reason and losses[third].records == (("set", ("done",), "last word"),)
    with bench.open() as bob:
        assert bob.flow("trip/1").get().id == first and bob.sync().sent == 1


@pytest.mark.parametrize(("kept", "lost"), [("substr(data, 1, length(data) - 1) || x'00'", 0), ("x'00'", 40)])
def test_a_pack_with_a_bad_tag_is_saved_and_the_nodes_of_a_lost_one_are_named(tmp_path, kept, lost):
    with closing(DirectFleet(tmp_path)) as fleet:
        a, b = fleet.device("a"), fleet.device("b")
        for n in range(40):
            b.flow("f").update({"n": n})
        assert hand_over(b, a, "f") == 40
        a.close()
        execute(tmp_path / "a", f"UPDATE packs SET data = CAST({kept} AS BLOB)")
        done = audit.repair(tmp_path / "a", environment=Environment(network=fleet))
        assert (done.salvaged, done.lost) == (40 - lost, lost)


def test_a_tail_that_was_cut_off_is_reported(bench):
    execute(bench.folder, f"DELETE FROM nodes WHERE id = x'{bench.site.unsent[2]}'")
    assert [loss.id for loss in bench.repair().losses] == bench.site.unsent[2:]


@pytest.mark.parametrize("zeroed", [0, 512])
def test_work_in_the_log_of_a_crashed_writer_is_saved_even_past_a_damaged_frame(bench, tmp_path, zeroed):
    with bench.open() as bob:
        flow = bob.flow("trip/1")
        last = [flow.update({"late": n}) for n in range(5)][-1]
        crashed = shutil.copytree(bench.folder, tmp_path / "crashed")
    log = crashed / "flowstate.db-wal"
    log.write_bytes(bytes(zeroed) + flipped(log.read_bytes(), 50)[zeroed:])
    bench.folder = crashed
    done = bench.repair()
    assert (done.salvaged, done.certain, bool(done.kept), log.exists()) == (8, not zeroed, bool(zeroed), False)
    with bench.open() as bob:
        assert bob.flow("trip/1").get().id == last and bob.verify()


def test_any_one_page_may_be_destroyed(bench):
    data, rng = bench.file.read_bytes(), random.Random(bench.site.secret)
    pages = range(0, len(data), PAGE_BYTES)
    for start in rng.sample(pages, min(len(pages), 4 * int(os.environ.get("FLOWSTATE_TEST_SEEDS", 1)))):
        bench.file.write_bytes(data[: start + 1] + rng.randbytes(PAGE_BYTES - 1) + data[start + PAGE_BYTES :])
        done = bench.repair()
        with bench.open() as bob:
            held = {node.id for node in bob.flow("trip/1").history()}
            assert bob.verify() and present(bob.flow("trip/2")) == present(bench.cloud.flow("trip/2"))
            assert held >= set(bench.site.unsent) or (done.kept and (done.lost or not done.certain))


def test_an_absent_aggregator_a_wrong_secret_or_an_open_replica_leaves_the_folder_as_it_was(bench):
    DAMAGE["altered bodies"](bench)
    with bench.open(), pytest.raises(UsageError, match="open elsewhere"):
        bench.repair()
    before = contents(bench.folder)
    with pytest.raises(WrongSecret):
        bench.repair(secret=bytes(32))

    with pytest.raises(NetworkError):
        bench.repair(environment=Environment(network=Offline()))
    assert contents(bench.folder) == before


def test_a_crash_at_the_swap_loses_nothing(bench, monkeypatch):
    class Crash(BaseException):
        pass

    def crash(source, target, replace=os.replace):
        if target == bench.file:
            raise Crash
        replace(source, target)

    DAMAGE["altered bodies"](bench)
    before = bench.file.read_bytes()
    monkeypatch.setattr(os, "replace", crash)
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)  # a crash tidies nothing
    with pytest.raises(Crash):
        bench.repair()
    monkeypatch.undo()
    assert bench.file.read_bytes() == before and (bench.folder / ".repair").exists()
    bench.repair()
    assert not (bench.folder / ".repair").exists()
    bench.assert_whole()


def test_a_device_that_never_joined_is_rebuilt_from_its_own_remains(tmp_path):
    with Replica(tmp_path) as replica:
        last = [replica.flow("f").update({"n": n, "big": os.urandom(50_000)}) for n in range(3)][-1]
    execute(tmp_path, "DELETE FROM segments")
    assert audit.repair(tmp_path).salvaged == 3
    with Replica(tmp_path) as replica:
        assert (replica.flow("f").get().id, replica.verify()) == (last, 3)


def test_what_repair_cannot_do_it_says(bench, tmp_path):
    for folder, cause in [(tmp_path / "cloud", "devices will refill it"), (tmp_path / "absent", "no replica")]:
        with pytest.raises(UsageError, match=cause):
            audit.repair(folder)
    execute(bench.folder, "DELETE FROM settings")
    (bench.folder / "membership").write_bytes(b"?")
    with pytest.raises(Corrupted, match="both records of its fleet"):
        bench.repair()
    (bench.folder / "device.key").unlink()
    with pytest.raises(Corrupted, match="is missing"):
        bench.repair()


def test_the_page_reader_finds_the_rows_that_sqlite_does(tmp_path):
    rng = random.Random(1)
    sizes = [*range(990, 1010), *range(4050, 4070), *(rng.randrange(20_000) for _ in range(100))]
    rows = [[rng.randrange(-(2**63), 2**63) >> rng.randrange(64), f"é{n}", rng.randbytes(n)] for n in set(sizes)]
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as database:
        database.executescript("""PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 300;
            PRAGMA secure_delete = ON; CREATE TABLE a (x, y, z); CREATE TABLE b (y PRIMARY KEY, z) WITHOUT ROWID""")
        database.executemany("INSERT INTO a VALUES (?, ?, ?)", rows)
        database.executemany("INSERT INTO b VALUES (?, ?)", [row[1:] for row in rows])
        database.executescript("PRAGMA cache_size = 1; BEGIN; INSERT INTO a SELECT x, 'uncommitted', z FROM a")
        with closing(Pages(tmp_path / "db")) as pages:
            found = list(pages.rows())
    assert sorted(row for rowid, row in found if rowid) == sorted(rows)
    assert sorted(row for rowid, row in found if not rowid) == sorted(row[1:] for row in rows)


def test_a_slow_refill_goes_on_while_it_makes_progress(bench):
    DAMAGE["removed nodes"](bench)
    assert bench.repair(timeout=0.085).salvaged == 3  # nine requests, in this network's time
    assert len(bench.environment.network.requests) > 9
    bench.assert_whole()
    assert not any(device.cloned for device in bench.cloud.devices())


def test_an_erasure_that_the_aggregator_has_not_heard_of_is_not_undone(fleet):
    bob, secret = fleet.device("bob"), os.urandom(12).hex()
    bob.flow("f").update({"mail": secret, "kept": 1}), bob.sync()
    bob.flow("f").erase(secret), bob.close()
    assert audit.repair(fleet.folder / "bob", environment=Environment(network=fleet)).salvaged == 1
    assert not any(secret.encode() in data for data in contents(fleet.folder / "bob").values())
    assert fleet.device("bob", join=False).flow("f").get().to_dict() == {"kept": 1}


def test_tensors_stay_on_demand_and_one_that_only_the_device_had_is_saved_or_reported(fleet):
    ann, bob, scan = fleet.device("ann"), fleet.device("bob"), numpy.arange(9000)
    ann.flow("scans/1").update({"theirs": scan + 1}), ann.sync()
    bob.follow("scans/*", tensors="on-demand"), bob.sync()
    bob.flow("scans/1").update({"ours": scan}), bob.flow("own").update({"ruined": scan + 2}), bob.close()
    execute(
        fleet.folder / "bob", "UPDATE chunk_data SET data = flip(data) WHERE number = (SELECT max(number) FROM chunks)"
    )
    done = audit.repair(fleet.folder / "bob", environment=Environment(network=fleet))
    assert (done.salvaged, [(loss.flow, "tensor" in loss.reason) for loss in done.losses]) == (2, [("own", True)])
    with Replica(fleet.folder / "bob", environment=Environment(network=Offline())) as bob:
        assert (bob.flow("scans/1").get()["ours"] == scan).all()
        with pytest.raises(Evicted):
            bob.flow("scans/1").get()["theirs"]


def test_a_dropped_flow_stays_dropped(fleet):
    bob = fleet.device("bob")
    bob.follow("m/*")
    bob.flow("m/1").update({"n": 1}), bob.flow("m/2").update({"n": 2}), bob.sync()
    bob.drop("m/1"), bob.close()
    audit.repair(fleet.folder / "bob", environment=Environment(network=fleet))
    bob = fleet.device("bob", join=False)
    assert bob.sync().received == 0 and bob.flows() == ["m/2"]
