"""Whether a turn costs the same at step 10,000 as at step 100, and what the checkpoint test adds to an update.

python benchmarks/context_cost.py [--steps N]
"""

import argparse
import json
import random
import statistics
import tempfile
import time

from flowstate.edge import Append, Increment, Replica
from flowstate.memory import Memory

SPAN = 96  # a whole number of compression cycles


def conversation(rng):
    while True:
        order = f"ORD-{rng.randrange(10**6):06}"
        yield {"role": "user", "content": f"Where is order {order}? It was due on day {rng.randrange(28)}."}
        call = {"id": "c", "type": "function", "function": {"name": "track", "arguments": json.dumps({"order": order})}}
        yield {"role": "assistant", "content": None, "tool_calls": [call]}
        scans = [{"depot": f"DEP{rng.randrange(999)}", "hour": rng.randrange(24)} for _ in range(4)]
        yield {"role": "tool", "tool_call_id": "c", "content": json.dumps({"order": order, "scans": scans})}
        yield {"role": "assistant", "content": f"Order {order} was last seen at {scans[-1]['depot']}."}


def timed_ms(function, *args, **kwargs):
    began = time.process_time()
    function(*args, **kwargs)
    return (time.process_time() - began) * 1000


def turns(folder, steps):
    marks, messages = sorted({100, min(1000, steps), steps}), conversation(random.Random(1))
    print(f"{'step':>8}{'add, ms':>10}{'context, ms':>14}{'first context after a restart, ms':>36}")
    done = 0
    for mark in marks:
        with Replica(folder) as replica:
            memory = Memory(replica.flow("support"))
            for _ in range(mark - done):
                memory.add(next(messages))
            memory.context()
            costs = [(timed_ms(memory.add, next(messages)), timed_ms(memory.context)) for _ in range(SPAN)]
            done = max(mark, done) + SPAN
        with Replica(folder) as replica:
            restart = timed_ms(lambda: Memory(replica.flow("support")).context())
        add, context = map(statistics.mean, zip(*costs, strict=True))
        print(f"{mark:8}{add:10.2f}{context:14.2f}{restart:36.1f}")


def checkpoint_test(folder):
    rng, costs = random.Random(1), {None: [], False: []}
    with Replica(folder) as replica:
        flows = {choice: replica.flow(f"robot/{choice}") for choice in costs}
        for tick in range(3000):
            delta = {
                "x": tick / 10 + rng.random(),
                "mode": "cruise",
                "ticks": Increment(1),
                "log": Append(f"at {tick}"),
            }
            for choice, flow in flows.items():
                costs[choice].append(timed_ms(flow.update, delta, checkpoint=choice))
    automatic, given = (1000 * statistics.median(cost) for cost in costs.values())
    print(f"an update of four paths: {automatic:.0f} µs with the checkpoint test, {given:.0f} µs without")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    with tempfile.TemporaryDirectory() as scratch:
        turns(scratch, parser.parse_args().steps)
        checkpoint_test(scratch)
