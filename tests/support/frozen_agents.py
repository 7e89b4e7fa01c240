"""The programs that wrote into the frozen folders through the layers above flows, and that go on with them later."""

import operator
from typing import Annotated

import numpy
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from flowstate.integrations.langgraph import FlowStateSaver

THREAD = {"configurable": {"thread_id": "trip"}}
NOTES = "A text that grows is stored in passages. " * 30
INCREMENT = {"changes": [{"op": "increment", "path": ["spent"], "value": 5}], "idempotency_key": "once"}


class Trip(MessagesState):
    notes: Annotated[str, operator.add]
    seats: Annotated[list, operator.add]
    hotel: dict


def travel_graph(replica):
    def assistant(state):
        request = state["messages"][-1].text
        return {"messages": [("ai", interrupt("Pay?") if request == "pay" else "noted")]}

    builder = StateGraph(Trip).add_node(assistant).add_edge(START, "assistant")
    return builder.compile(checkpointer=FlowStateSaver(replica))


def charge(memory, answer):
    """A recorded call, which is found again by a hash of these arguments."""

    @memory.tool
    def charge(card, amounts, tags, weights):
        return answer()

    return charge("visa", [120, 0.5, None, b"x", {"to": ("H", 17)}], {"a", "b"}, numpy.array([1, 2], "<i2"))
