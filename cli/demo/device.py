"""A device of the demo. Run as a program, it does what the lines on standard input say, and ends when they do."""

from __future__ import annotations

import json
import os
import sys
import threading
import traceback
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from ...edge import Append, FlowStateError, Increment, Replica

FLOW = "trip"
_CLOSING_S = 2


class Traveller:
    """An agent that plans a trip. It uses the library as any program would."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._flow = replica.flow(FLOW)

    def join(self, token: str, name: str) -> None:
        self._replica.join(token, name=name)

    def sync(self, timeout_s: float) -> int:
        """Returns the number of nodes received."""
        return self._replica.sync(timeout=timeout_s).received

    def read(self) -> str:
        return self._flow.get().id

    def choose(self, key: str, value: Any) -> str:
        return self._flow.update({("hotel", key): value})

    def book(self, what: str, price: int) -> str:
        return self._flow.update({"booked": Append(what), "spent": Increment(price)})

    def rewind(self, state_id: str) -> str:
        return self._flow.rewind(state_id)

    def backlog(self) -> int:
        return sum(self._replica.status().unacknowledged.values())

    def verify(self) -> int:
        return self._replica.verify()


def _obey(folder: str, lines: SimpleQueue[str]) -> None:
    with suppress(BrokenPipeError), Replica(folder) as replica:
        traveller = Traveller(replica)
        while line := lines.get():
            action, *arguments = json.loads(line)
            try:
                answer = {"result": getattr(traveller, action)(*arguments)}
            except FlowStateError as error:
                answer = {"error": type(error).__name__, "message": str(error)}
            print(json.dumps(answer), flush=True)


def _main(folder: str) -> None:
    # The work has a thread of its own: the demo may die while a sync waits for an answer that will never come.
    lines = SimpleQueue[str]()

    def work() -> None:
        try:
            _obey(folder, lines)
        except Exception:
            traceback.print_exc()
            os._exit(1)

    (worker := threading.Thread(target=work)).start()
    for line in sys.stdin:
        lines.put(line)
    lines.put("")
    worker.join(_CLOSING_S)
    os._exit(0)  # without flushing to a reader that may be gone


if __name__ == "__main__":
    _main(sys.argv[1])
