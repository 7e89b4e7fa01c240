"""LangGraph's SqliteSaver, under one long run of a graph whose node loops, with `durability="sync"`.

A write is charged only for the time inside the saver: the others have no graph to run.
"""

import operator
import threading
import time
from typing import Annotated, Any, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from stores import Store, connect


class TimedSaver(SqliteSaver):
    def __init__(self, connection) -> None:
        super().__init__(connection)
        self.spent, self._alone = [0.0, 0.0], threading.Lock()

    def put(self, *arguments, **options):
        return self._timed(super().put, arguments, options)

    def put_writes(self, *arguments, **options):
        return self._timed(super().put_writes, arguments, options)

    def _timed(self, method, arguments, options):
        with self._alone:  # its calls come from two threads, and waiting for the other must not count twice
            wall, cpu = time.perf_counter(), time.thread_time()
            result = method(*arguments, **options)
            self.spent[0] += time.perf_counter() - wall
            self.spent[1] += time.thread_time() - cpu
        return result


class Saver(Store):
    def channel(self):
        return operator.add

    def appending(self, item):
        return [item]

    def open(self) -> None:
        self._database = connect(self.folder, self.durable)
        self._database.isolation_level = ""  # the saver commits by itself
        self._saver, self._run = TimedSaver(self._database), None
        fields = {"log": Annotated[list, self.channel()], **dict.fromkeys(self.workload.variables(0), Any)}
        builder = StateGraph(TypedDict("State", fields)).add_node("step", lambda _: self._step)
        self._graph = builder.add_edge(START, "step").add_edge("step", "step").compile(checkpointer=self._saver)

    def select(self, document: str) -> None:
        self._stop()
        self._thread = {"configurable": {"thread_id": document}, "recursion_limit": 10**9}

    def write(self, item, variables: dict) -> None:
        self._step = {"log": self.appending(item), **variables}
        if self._run is None:
            given = None if self._saver.get_tuple(self._thread) else {"turn": -1}
            self._run = self._graph.stream(given, self._thread, stream_mode="checkpoints", durability="sync")
        while (checkpoint := next(self._run))["values"].get("turn") != variables["turn"]:
            pass
        self._version = checkpoint["config"]["configurable"]["checkpoint_id"]

    def clocks(self) -> tuple[float, float]:
        return tuple(self._saver.spent)

    def version(self) -> str:
        return self._version

    def read(self, version=None, whole: bool = True) -> dict:
        at = {} if version is None else {"checkpoint_id": version}
        values = self._graph.get_state({"configurable": self._thread["configurable"] | at}).values
        return values if whole else {**values, "log": values["log"][-1:]}

    def compact(self) -> None:
        self._stop()
        self._database.execute("VACUUM")

    def close(self) -> None:
        self._stop()
        self._database.close()

    def _stop(self) -> None:
        if self._run is not None:
            self._run.close()
        self._run = None


class DeltaSaver(Saver):
    def channel(self):
        return DeltaChannel(lambda log, writes: log + [write["item"] for write in writes])

    def appending(self, item):
        return {"item": item}  # a bare chat message would be turned into an object, which costs more to store
