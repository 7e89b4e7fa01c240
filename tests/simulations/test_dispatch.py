"""The warehouse: in the simulator, and as the example on real parts."""

import os
import runpy
from pathlib import Path
from random import Random

import pytest
from postgres import PostgresServer
from servers import NatsServer

from flowstate.cloud import claims
from flowstate.edge import Increment, State
from flowstate.proto.claims import ClaimReply, Outcome
from flowstate.simulations import simulate, warehouse
from flowstate.simulations.scenarios import dispatch
from flowstate.sync.document.claims import Grant
from flowstate.sync.protocol.responder import Served


def test_every_task_is_done_once_and_the_report_says_so():
    for seed in range(1, 1 + int(os.environ.get("FLOWSTATE_TEST_SEEDS", 1))):
        report = simulate("dispatch", seed)
        assert report.violations == [] and report.results[dispatch.FINISHED].startswith("12 of 12")
        assert dispatch.ONCE in report.to_html() and any("crash" in fault for fault in report.faults)


def grant_what_is_held(monkeypatch):
    monkeypatch.setattr(Grant, "covers", lambda *_: False)
    monkeypatch.setattr(warehouse, "Random", lambda name: Random(0))  # so that all want the same task


def grant_nothing(monkeypatch):
    monkeypatch.setattr(claims.ClaimDesk, "serve", lambda *_: Served(ClaimReply(Outcome.HELD)))


def spend_beyond_a_share(monkeypatch):
    monkeypatch.setattr(warehouse, "Spend", lambda amount: Increment(-amount))
    monkeypatch.setattr(warehouse, "Allot", lambda shares: sum(shares.values()) - 1)
    monkeypatch.setattr(State, "shares", lambda self, path: dict.fromkeys(dispatch.ROBOTS, 1))


@pytest.mark.parametrize(
    "plant, invariant",
    [
        (grant_what_is_held, dispatch.ONCE),
        (spend_beyond_a_share, dispatch.STOCK),
        (grant_nothing, dispatch.FINISHED),
        (lambda _: None, None),
    ],
)
def test_a_planted_fault_breaks_its_invariant(plant, invariant, monkeypatch):
    for name, value in {"TASKS": 4, "FAULTS_S": 2.0, "_BUSY_S": 1.0, "DURATION_S": 45.0}.items():
        monkeypatch.setattr(dispatch, name, value)
    plant(monkeypatch)
    broken = {one["invariant"] for one in simulate("dispatch", 1).violations}
    assert invariant in broken if invariant else not broken


def test_the_example_on_nats_with_two_aggregators_on_postgresql(capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/warehouse.py"))["main"]
    with NatsServer() as broker, PostgresServer() as postgres:
        main(broker.url, postgres.url)
    assert capsys.readouterr().out == (
        "40 of 40 tasks done, 0 twice; the stock is 0\n0 conflicts, 0 stale writes, 0 claims left\n"
    )
