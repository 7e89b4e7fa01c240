"""A device of the demo. Run as a program, it does what the lines on standard input say, and ends when they do."""

from __future__ import annotations

import json
import sys
from typing import Any

from ..edge import Append, FlowStateError, Increment, Replica

FLOW = "trip"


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


def _obey(folder: str) -> None:
    with Replica(folder) as replica:
        traveller = Traveller(replica)
        for line in sys.stdin:
            action, *arguments = json.loads(line)
            try:
                answer = {"result": getattr(traveller, action)(*arguments)}
            except FlowStateError as error:
                answer = {"error": type(error).__name__, "message": str(error)}
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _obey(sys.argv[1])
