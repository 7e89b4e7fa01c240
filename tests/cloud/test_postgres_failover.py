"""A primary and its synchronous standby, both real: what is acknowledged survives a promotion."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from postgres import PostgresServer
from process_fleet import health
from servers import wait_until
from shared_fleet import SharedFleet

from flowstate.cloud import Service, postgres_schema
from flowstate.cloud.postgres import database as postgres_module
from flowstate.edge import FlowStateError

WAITING = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.setattr(postgres_schema, "PARTITIONS", 1)
    monkeypatch.setattr(postgres_module, "RETRY_S", 0)
    monkeypatch.setattr(postgres_module, "STANDBY_WAIT_S", 0)
    monkeypatch.delenv("FLOWSTATE_DATABASE", raising=False)
    with PostgresServer() as primary, PostgresServer(standby_of=primary) as standby:
        primary.configure("synchronous_standby_names", "*")
        url = primary.url.replace("/fleet", f",127.0.0.1:{standby.port}/fleet")
        with SharedFleet(tmp_path, url, durability="full") as fleet:
            fleet.serving = [fleet.first]
            yield fleet, primary, standby


def test_a_write_is_not_acknowledged_until_the_standby_has_it_however_its_first_attempt_ended(pair):
    fleet, primary, standby = pair
    robot = fleet.device("robot")
    flow = robot.flow("trip")
    flow.update({"paid": 0}), robot.sync()
    standby.crash()
    flow.update({"paid": 1})
    interruptions = [
        primary.restart,
        lambda: primary.administer(f"SELECT pg_cancel_backend(pid) {WAITING}"),
        lambda: primary.administer(f"SELECT pg_terminate_backend(pid) {WAITING}"),
        standby.start,
    ]
    with ThreadPoolExecutor(1) as pool:
        syncing, waiting = pool.submit(robot.sync, 1e6), []
        try:
            for interrupt in interruptions:
                before = waiting
                wait_until(
                    lambda before=before: (
                        syncing.done() or (primary.administer(f"SELECT query_start {WAITING}") or before) != before
                    )
                )
                assert robot.status().unacknowledged == {"trip": 1}
                waiting = primary.administer(f"SELECT query_start {WAITING}")
                interrupt()
            syncing.result(60)
        finally:
            primary.crash()
            if not syncing.done():
                robot.close()
    assert not robot.status().unacknowledged
    standby.administer("SELECT pg_promote()")
    assert fleet.open().flow("trip").get()["paid"] == 1


def test_health_names_a_missing_standby_and_the_aggregator_follows_a_switch_over(pair, nats_server):
    fleet, primary, standby = pair
    robot = fleet.device("robot")
    flow = robot.flow("trip")
    with Service(fleet.second, nats=nats_server.url, http="127.0.0.1:0") as service, ThreadPoolExecutor(1) as pool:

        def database():
            return health(service.http_address, path="/readyz")[1]["database"]

        standby.crash()
        inviting = pool.submit(fleet.first.invite)
        try:
            wait_until(lambda: database() == "PostgreSQL waits for a synchronous standby")
        finally:
            standby.start()
        inviting.result(60)

        primary.configure("default_transaction_read_only", "on")
        flow.update({"paid": 1})
        with pytest.raises(FlowStateError, match="cannot be used right now"):
            robot.sync(timeout=1)
        wait_until(lambda: "no server that takes writes" in database())
        standby.administer("SELECT pg_promote()")
        robot.sync()
        wait_until(lambda: database() == "ok")
    primary.crash()
    assert fleet.open().flow("trip").get()["paid"] == 1
