"""Bundles into and out of an aggregator, on SQLite and on PostgreSQL alike."""

import io

import numpy as np
import psycopg
import pytest
from bundles import history

from flowstate import audit
from flowstate.cloud import Aggregator, migrate
from flowstate.edge import Append, Increment, Replica, Text

SCAN = np.arange(50_000, dtype="f4")


@pytest.fixture
def rover(shared):
    """A member that no network reaches."""
    with Replica(":memory:") as rover:
        audit.certify(shared.first, rover.key, "rover", welcome := io.BytesIO())
        audit.load(rover, io.BytesIO(welcome.getvalue()), fleet=shared.first.fleet)
        yield rover


def test_a_bundle_loaded_at_one_aggregator_is_at_the_other_and_goes_out_again(shared, rover):
    flow = rover.flow("survey")
    first = flow.update({"n": Increment(1), "note": Text("one"), "scan": SCAN, "log": Append("ada@example.org", "ok")})
    flow.branch("other").update({"n": Increment(10)})
    flow.update({"n": Increment(100)})
    flow.rewind(first)
    flow.merge("other")
    rover.flow("second").update({"x": 1})
    early = history(rover).getvalue()
    assert audit.load(shared.first, io.BytesIO(early)).nodes == {"survey": 6, "second": 1}
    assert shared.second.flow("survey").get()["log"] == ["ada@example.org", "ok"]

    flow.erase("ada@example.org")
    assert audit.load(shared.first, history(rover)).nodes == {"survey": 1, "second": 0}
    assert audit.load(shared.second, io.BytesIO(early)).nodes == {"survey": 0, "second": 0}

    online = shared.device("online")
    online.follow("*")
    online.sync()
    for holder in (shared.first, shared.second, online):
        values = holder.flow("survey").get(flow.base).to_dict()
        assert np.array_equal(values.pop("scan"), SCAN) and values == {"n": 11, "note": "one", "log": ["ok"]}
        assert holder.verify() == 8
    assert len(shared.second.changes()) == 8

    online.flow("second").update({"x": 2})
    online.sync()
    audit.load(rover, history(shared.second, device="rover"))
    assert rover.flow("second").get() == {"x": 2} and not rover.status().unacknowledged


def test_a_bundle_that_is_cut_short_or_from_a_revoked_key_changes_nothing(shared, rover):
    rover.flow("survey").update({"scan": SCAN})
    with pytest.raises(audit.InvalidBundle):
        audit.load(shared.first, io.BytesIO(history(rover).getvalue()[:-1]))
    shared.second.revoke("rover")
    with pytest.raises(audit.InvalidBundle, match="revoked"):
        audit.load(shared.first, history(rover))
    assert shared.first.flows() == shared.second.flows() == []


def test_a_bundle_with_revocations_refills_an_empty_database(shared, rover, database):
    online = shared.device("online")
    rover.flow("survey").update({"known": 1})
    audit.load(shared.first, history(rover))
    shared.first.revoke("rover")
    online.follow("*")
    online.sync()
    folder = shared.root / "empty"
    folder.mkdir()
    for name in ("fleet.key", "fleet.json"):
        (folder / name).write_bytes((shared.folder / name).read_bytes())
    shared.first.close(), shared.second.close()
    if database:
        with psycopg.connect(database, autocommit=True) as connection:
            connection.execute(f"DROP SCHEMA flowstate_{shared.first.fleet[:16]} CASCADE")
        migrate(folder, database, empty=True)
    with Aggregator(folder) as empty:
        assert audit.load(empty, history(online)).nodes == {"survey": 1}
        assert empty.flow("survey").get() == {"known": 1} and empty.verify() == 1
        assert [device.name for device in empty.devices() if device.revoked] == ["rover"]
