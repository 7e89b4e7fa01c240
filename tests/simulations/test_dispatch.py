"""The warehouse: in the simulator, and as the example on real parts."""

import os
import runpy
from pathlib import Path

from postgres import PostgresServer
from servers import NatsServer

from flowstate.edge import Increment
from flowstate.simulations import simulate, warehouse
from flowstate.simulations.scenarios import dispatch


def test_every_task_is_done_once_and_the_report_says_so():
    for seed in range(1, 1 + int(os.environ.get("FLOWSTATE_TEST_SEEDS", 1))):
        report = simulate("dispatch", seed)
        assert report.violations == [] and report.results[dispatch.FINISHED].startswith("12 of 12")
        assert dispatch.ONCE in report.to_html() and any("crash" in fault for fault in report.faults)


def test_robots_that_do_not_claim_break_its_invariants():
    def careless(replica, deliver):
        flow = replica.flow(warehouse.FLOW)
        yield 5
        for task in range(4):
            yield from deliver(task)
            flow.update({"stock left": Increment(-1)})

    scenario = dispatch.dispatch(careless)
    with scenario.start(1) as sim:
        scenario.steps[0](sim)
        sim.run(scenario.duration_s)
        assert {one["invariant"] for one in sim.report().violations} == {
            dispatch.ONCE,
            dispatch.STOCK,
            dispatch.FINISHED,
        }


def test_the_example_on_nats_with_two_aggregators_on_postgresql(capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/warehouse.py"))["main"]
    with NatsServer() as broker, PostgresServer() as postgres:
        main(broker.url, postgres.url)
    assert capsys.readouterr().out == (
        "40 of 40 tasks done, 0 twice; the stock is 0\n0 conflicts, 0 stale writes, 0 claims left\n"
    )
