"""Neat removals, which leave every remaining hash and signature intact. Nothing here was ever acknowledged."""

import sqlite3
from contextlib import closing

import pytest

from flowstate.edge import Corrupted, Replica

LAST = "(SELECT max(position) FROM nodes WHERE flow = 1 AND position >> 32 = 1)"
CUTS = {
    "the tail": [
        f"UPDATE heads SET position = position - 1, id = (SELECT id FROM nodes WHERE position = {LAST} - 1)"
        f" WHERE position = {LAST}",
        f"DELETE FROM nodes WHERE position = {LAST}",
    ],
    "one side of a fork": [
        "DELETE FROM heads WHERE position >> 32 = 2",
        "DELETE FROM nodes WHERE position >> 32 = 2",
        "DELETE FROM segments WHERE id = 2",
    ],
    "a whole flow": [
        *(f"DELETE FROM {table} WHERE flow = 2" for table in ("heads", "nodes", "segments")),
        "DELETE FROM flows WHERE id = 2",
    ],
}


@pytest.mark.parametrize("cut", CUTS)
def test_verify_notices_the_removal_of(tmp_path, cut):
    with Replica(tmp_path) as replica:
        flow = replica.flow("f")
        ids = [flow.update({"n": n}) for n in range(3)]
        flow.update(ids[0], {"other": 1})
        replica.flow("g").update({"n": 1})
        assert replica.verify() == 5
    with closing(sqlite3.connect(tmp_path / "flowstate.db")) as database, database:
        assert all(database.execute(sql).rowcount for sql in CUTS[cut])
    with Replica(tmp_path) as replica:
        with pytest.raises(Corrupted):
            replica.verify()
        if cut != "a whole flow":
            with pytest.raises(Corrupted, match="heads"):
                replica.flow("f").get()
