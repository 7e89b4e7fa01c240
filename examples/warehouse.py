"""Four robots share 40 tasks and a stock of 40, on a real broker and two aggregators.

python examples/warehouse.py nats://127.0.0.1:4222 [postgresql://user@host/database]

The two programs are in flowstate/simulations/warehouse.py. `flowstate simulate dispatch` runs them under faults.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from flowstate.cloud import Aggregator, Service
from flowstate.edge import Replica
from flowstate.simulations import warehouse

ROBOTS = [f"robot-{n}" for n in range(1, 5)]
TASKS = 40


def run_robot(folder: Path, token: str) -> list[int]:
    delivered = []

    def deliver(task: int) -> Iterator[float]:
        yield 0.05
        delivered.append(task)

    with Replica(folder) as replica:
        replica.join(token, name=folder.name)
        replica.start_sync()
        for seconds in warehouse.robot(replica, deliver):
            time.sleep(seconds)
        replica.sync()
    return delivered


def main(nats: str, database: str | None = None) -> None:
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        office = stack.enter_context(Aggregator.create(root / "cloud", nats, database=database))
        for _ in range(2):
            stack.enter_context(Service(stack.enter_context(Aggregator(root / "cloud"))))
        token = office.invite(allow=[warehouse.FLOW], uses=len(ROBOTS))
        with ThreadPoolExecutor(len(ROBOTS) + 1) as pool:
            dispatching = pool.submit(warehouse.dispatcher, office, ROBOTS, TASKS)
            robots = [pool.submit(run_robot, root / name, token) for name in ROBOTS]
            times = Counter(task for robot in robots for task in robot.result())
            dispatching.result()
        state = office.flow(warehouse.FLOW).get()
        print(f"{len(times)} of {TASKS} tasks done, {times.total() - len(times)} twice; the stock is {state['stock']}")
        print(f"{len(state.conflicts)} conflicts, {len(state.stale)} stale writes, {len(office.claims())} claims left")


if __name__ == "__main__":
    main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 3 else sys.exit(__doc__)
