import shutil
import sqlite3
from contextlib import closing

import pytest
from direct_network import DirectFleet

from flowstate.edge import Append, Corrupted, Replica


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A device with another's nodes, its own, a chunk, snapshots and a receipt."""
    with closing(DirectFleet(tmp_path_factory.mktemp("fleet"))) as fleet:
        a, b = fleet.device("a"), fleet.device("b")
        flow, _ = a.flow("f"), b.flow("f")
        for n in range(300):
            flow.update({"log": Append(n)})
            if n in (19, 279, 299):  # the many in the middle arrive as a pack
                a.sync(), b.sync()
        b.flow("f").update({"big": "x" * 20_000})
        b.sync()
        assert b.verify() == 301
    return fleet.folder / "b"


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def flip(data):
    return data[:-3] + bytes([data[-3] ^ 1]) + data[-2:]


def tamper(folder, *statements):
    with closing(sqlite3.connect(folder / "flowstate.db")) as database, database:
        database.create_function("flip", 1, flip)
        for sql in statements:
            assert database.execute(sql).rowcount


@pytest.mark.parametrize(
    "statements",
    [
        ["UPDATE nodes SET header = flip(header) WHERE position & 0xffff = 5"],
        ["UPDATE nodes SET body = flip(body) WHERE position & 0xffff = 5"],
        ["UPDATE nodes SET id = flip(id) WHERE position & 0xffff = 5"],
        ["UPDATE nodes SET signature = flip(signature) WHERE position & 0xffff = 300"],
        ["UPDATE nodes SET signature = NULL WHERE position & 0xffff = 300"],
        ["DELETE FROM nodes WHERE position & 0xffff = 5"],
        ["DELETE FROM nodes WHERE position & 0xffff = 301"],
        [
            "DELETE FROM nodes WHERE position & 0xffff = 301",
            "UPDATE heads SET (position, id) = (SELECT position, id FROM nodes WHERE position & 0xffff = 300)",
        ],
        ["UPDATE packs SET data = flip(data)"],
        ["DELETE FROM packs"],
        ["UPDATE packed SET id = flip(id) WHERE position & 0xffff = 50"],
        ["UPDATE packed SET pack = pack + 1"],
        ["DELETE FROM packed WHERE position & 0xffff = 50"],
        ["DELETE FROM heads"],
        ["DELETE FROM segments"],
        ["UPDATE heads SET branch = 'other'"],
        ["UPDATE segments SET shape = flip(shape)"],
        ["UPDATE chunk_data SET data = flip(data)"],
        ["DELETE FROM chunks"],
        ["UPDATE flows SET receipt = flip(receipt)"],
        ["UPDATE certificates SET sealed = flip(sealed)"],
        ["DELETE FROM certificates"],
        ["UPDATE snapshots SET data = flip(data)"],
        ["UPDATE pages SET data = flip(data)"],
    ],
    ids=" ".join,
)
def test_verify_finds_every_alteration(folder, statements):
    tamper(folder, *statements)
    with Replica(folder) as replica, pytest.raises(Corrupted):
        replica.verify()


def test_an_altered_node_is_named_and_never_read(folder):
    with Replica(folder) as replica:
        node = replica.flow("f").history()[4].id
    tamper(folder, "UPDATE nodes SET body = flip(body) WHERE position & 0xffff = 5")
    with Replica(folder) as replica:
        for read in replica.verify, lambda: replica.flow("f").get(node):
            with pytest.raises(Corrupted, match=node):
                read()


@pytest.mark.parametrize(
    "sql", ["UPDATE snapshots SET data = flip(data)", "UPDATE pages SET data = flip(data)", "DELETE FROM pages"]
)
def test_a_damaged_cache_is_rebuilt(folder, sql):
    tamper(folder, sql)
    with Replica(folder) as replica:
        assert replica.flow("f").get()["log"] == list(range(300))
        assert replica.verify() == 301


def test_verifying_a_flow_does_not_hide_the_erasure_of_another_process_from_the_caches(tmp_path):
    with Replica(tmp_path) as replica, Replica(tmp_path) as other:
        flow, revised = replica.flow("f"), []
        flow.update({"guest": "porcupine"})
        replica.host.listener.revised = lambda: revised.append(True)
        other.flow("f").erase("porcupine")
        flow.verify()
        assert revised
