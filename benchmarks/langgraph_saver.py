"""One long LangGraph thread, and a listing of many: FlowStateSaver against SqliteSaver.

    python benchmarks/langgraph_saver.py DATA [--messages 500] [--per-turn 1] [--threads 10000]

DATA holds coding.jsonl, one agent run a line: {"messages": [OpenAI-style chat messages]}. The savers take
each turn in rotation, so that a busy machine slows all alike. Both flush to disk on every commit.
"""

import argparse
import gc
import json
import operator
import sqlite3
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.messages import convert_to_messages
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph, add_messages

from flowstate.edge import Replica
from flowstate.integrations.langgraph import FlowStateSaver

THREAD = {"configurable": {"thread_id": "benchmark"}}
REPEATS = 7
THREADS_A_USER = 5


@contextmanager
def sqlite_saver(folder):
    folder.mkdir(exist_ok=True)
    with closing(sqlite3.connect(folder / "checkpoints.db", check_same_thread=False)) as connection:
        yield SqliteSaver(connection)


@contextmanager
def flowstate_saver(folder):
    with Replica(folder) as replica:
        yield FlowStateSaver(replica)


def extend(old, batches):
    return old + [message for batch in batches for message in batch]


def extend_by_id(old, batches):
    return add_messages(old, extend([], batches))


class Contender:
    def __init__(self, name, opener, reducer, folder, convert):
        self.name, self.opener, self.reducer, self.folder, self.convert = name, opener, reducer, folder, convert
        self.times, self.cpu_times = [], []

    def open(self):
        self.context = self.opener(self.folder)
        builder = StateGraph(TypedDict("State", {"messages": Annotated[list, self.reducer]}))
        builder.add_node("model", lambda _: {"messages": self.reply}).add_edge(START, "model")
        self.graph = builder.compile(checkpointer=self.context.__enter__())

    def close(self):
        self.context.__exit__(None, None, None)

    def turn(self, messages):
        *given, last = self.convert(messages)
        self.reply = [last]
        started, cpu = time.perf_counter(), time.process_time()
        self.graph.invoke({"messages": given}, THREAD)
        self.cpu_times.append(time.process_time() - cpu)
        self.times.append(time.perf_counter() - started)

    def reopen(self, expected):
        """Bytes on disk when closed, and the median CPU seconds to open the folder again and to read the thread."""
        self.close()
        size = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        times = []
        for _ in range(REPEATS):
            gc.collect()
            started = time.process_time()
            self.open()
            messages = self.graph.get_state(THREAD).values["messages"]
            times.append(time.process_time() - started)
            self.close()
        if [m["content"] if isinstance(m, dict) else m.content for m in messages] != [m["content"] for m in expected]:
            raise SystemExit(f"{self.name} did not return the messages that it was given")
        return size, statistics.median(times)


def read_messages(data, count):
    with (data / "coding.jsonl").open(encoding="utf-8-sig") as lines:
        every = (message for line in lines if line.strip() for message in json.loads(line)["messages"])
        return [{**message, "content": message.get("content") or ""} for message in islice(every, count)]


def compare(messages, per_turn, kind, reducer, convert):
    with tempfile.TemporaryDirectory() as scratch:
        entries = [
            ("SqliteSaver, DeltaChannel", sqlite_saver, DeltaChannel(extend)),
            (f"SqliteSaver, {kind}", sqlite_saver, reducer),
            (f"FlowStateSaver, {kind}", flowstate_saver, reducer),
        ]
        if reducer is add_messages:  # the same peer doing the same job: replacing and removing messages by id
            entries.insert(1, ("SqliteSaver, Delta by id", sqlite_saver, DeltaChannel(extend_by_id)))
        contenders = [Contender(*entry, Path(scratch, str(at)), convert) for at, entry in enumerate(entries)]
        for contender in contenders:
            contender.open()
        for turn, start in enumerate(range(0, len(messages), per_turn)):
            for offset in range(len(contenders)):
                contenders[(turn + offset) % len(contenders)].turn(messages[start : start + per_turn])
        peer, peer_cpu = statistics.median(contenders[0].times), statistics.median(contenders[0].cpu_times)
        for contender in contenders:
            size, reopen_s = contender.reopen(messages)
            median, cpu = statistics.median(contender.times), statistics.median(contender.cpu_times)
            print(
                f"{contender.name:30}{size / 1e6:9.2f}{median * 1e3:11.1f}{median / peer:7.2f}"
                f"{cpu / peer_cpu:11.2f}{reopen_s * 1e3:11.0f}"
            )


def cpu_ms(work):
    gc.collect()
    started = time.process_time()
    result = work()
    return (time.process_time() - started) * 1e3, result


def add_turn(saver, number):
    """Three checkpoints, as a turn of a graph with one node makes."""
    config = {"configurable": {"thread_id": f"thread {number}", "checkpoint_ns": ""}}
    for step in range(3):
        checkpoint = empty_checkpoint() | {"channel_values": {"said": f"{number}"}, "channel_versions": {"said": 1}}
        metadata = {"step": step, "user_id": f"user {number // THREADS_A_USER}"}
        config = saver.put(config, checkpoint, metadata, {"said": 1})


def listings(opener, folder, threads):
    """Each user's threads are closed when they are listed. Returns the times, and what was listed."""
    times, listed = {}, []

    def measure(name, saver, **options):
        elapsed, found = cpu_ms(lambda: list(saver.list(None, **options)))
        times.setdefault(name, []).append(elapsed)
        listed.append([(one.config["configurable"]["thread_id"], one.metadata["step"]) for one in found])

    with opener(folder) as saver:
        for number in range(threads):
            add_turn(saver, number)
    for repeat in range(REPEATS):
        with opener(folder) as saver:
            measure("one user, first after a start", saver, filter={"user_id": f"user {3 * repeat}"})
            measure("one user, again", saver, filter={"user_id": f"user {3 * repeat + 1}"})
            add_turn(saver, threads + repeat)
            measure("one user, after a write", saver, filter={"user_id": f"user {3 * repeat + 2}"})
            measure("newest 20", saver, limit=20)
    return {name: statistics.median(each) for name, each in times.items()}, listed


def compare_listings(threads):
    with tempfile.TemporaryDirectory() as scratch:
        peer, expected = listings(sqlite_saver, Path(scratch, "sqlite"), threads)
        ours, listed = listings(flowstate_saver, Path(scratch, "flowstate"), threads)
    if listed != expected:
        raise SystemExit("the savers did not list the same checkpoints")
    print(f"{f'{threads} threads, CPU ms':30}{'SqliteSaver':>13}{'FlowState':>11}{'ratio':>7}")
    for name in peer:
        print(f"{name:30}{peer[name]:13.1f}{ours[name]:11.1f}{ours[name] / peer[name]:7.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--messages", type=int, default=500)
    parser.add_argument("--per-turn", type=int, default=1, help="messages a turn; the last comes from the model")
    parser.add_argument("--threads", type=int, default=0, help="also list across this many threads")
    options = parser.parse_args()
    if min(options.messages, options.per_turn) < 1 or not (options.data / "coding.jsonl").is_file():
        parser.error("DATA must hold coding.jsonl, and the counts must be 1 or more")
    messages = read_messages(options.data, options.messages)
    print(f"{len(messages)} messages, {len(json.dumps(messages)) / 1e6:.2f} MB as JSON, {options.per_turn} a turn")
    print(f"{'':30}{'disk MB':>9}{'median ms':>11}{'ratio':>7}{'CPU ratio':>11}{'reopen ms':>11}")
    compare(messages, options.per_turn, "add_messages", add_messages, convert_to_messages)
    compare(messages, options.per_turn, "operator.add", operator.add, list)
    if options.threads > 0:
        compare_listings(options.threads)


if __name__ == "__main__":
    main()
