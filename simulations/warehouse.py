"""The programs of a warehouse: a dispatcher in the cloud, and robots that take its tasks. They use only the public API.

The scenario `dispatch` runs them in virtual time, and examples/warehouse.py on a real broker.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from random import Random

from ..cloud import Aggregator
from ..edge import Advance, Allot, Claimed, NetworkError, Replica, Spend

FLOW = "depot"
DONE = Advance("done", order=("open", "done"))


def dispatcher(aggregator: Aggregator, robots: Sequence[str], tasks: int) -> None:
    """Post the tasks, share out one item of stock for each, and wait until all are done."""
    flow = aggregator.flow(FLOW)
    with flow.claim("stock", take_over=True) as lease:  # so that no two dispatchers share it out
        if "tasks" not in flow.get():  # it may have crashed and started again
            shares = {name: len(range(n, tasks, len(robots))) for n, name in enumerate(robots)}
            lease.update({"tasks": dict.fromkeys(range(tasks), "open"), "stock": Allot(shares)})
    cursor = None
    while "open" in flow.get()["tasks"].values():
        for change in aggregator.changes(cursor, wait_s=60):
            cursor = change.cursor


def robot(replica: Replica, deliver: Callable[[int], Iterator[float]]) -> Iterator[float]:
    """Do tasks until this robot's share of the stock is spent. Each `yield` sleeps for that many seconds.

    Its leases have no `ttl_s`, since nobody could know whether a silent robot has delivered. After a crash it takes
    its own lease over, and `deliver` does nothing if its gripper is empty already.
    """
    flow, name = replica.flow(FLOW), replica.name or ""
    random = Random(name)
    while True:
        state, claims = flow.get(), flow.claims()
        own = [claim.path[1] for claim in claims if claim.holder == name]
        taken = {claim.path[-1] for claim in claims}
        free = [task for task, stage in state.get("tasks", {}).items() if stage == "open" and task not in taken]
        if not own and "stock" in state and not state.shares("stock").get(name):
            return
        try:
            lease = (
                flow.claim(("tasks", (own or [random.choice(free)])[0]), take_over=bool(own)) if own or free else None
            )
        except (Claimed, NetworkError):
            lease = None
        if lease is None:
            yield 1
            continue
        state = flow.get()
        if state["tasks"][lease.path[1]] == "open" and state.shares("stock").get(name):
            yield from deliver(lease.path[1])  # from here on it needs no network
            lease.update({lease.path: DONE, "stock": Spend(1)})
        lease.release()
