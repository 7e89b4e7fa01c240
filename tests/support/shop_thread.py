"""A LangGraph thread with a tool call, the application's own classes and a subgraph that waits for an answer."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import interrupt

from flowstate.integrations.langgraph import FlowStateSaver

FLOW, CONFIG = "langgraph/threads/shop", {"configurable": {"thread_id": "shop", "user_id": "ada"}}
MARKUP = "<img src=x onerror=alert(1)>\x1b[2J"
MENU = "margherita\n" * 20_000


@dataclass
class Order:
    pizza: str
    count: int


class State(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    order: Order
    notes: dict


class Payment(TypedDict, total=False):
    order: Order


def write_thread(replica):
    """The first turn looks up a price, and the second waits for approval."""

    def agent(state):
        if state["messages"][-1].type == "tool":
            notes = {"seats": {(1, 2)}, "seen": Counter("aa"), "last": deque([7], 2), "menu": MENU}
            return {"messages": [AIMessage("It is 9 euros.")], "order": Order("margherita", 1), "notes": notes}
        return {"messages": [AIMessage("", tool_calls=[{"id": "c", "name": "price", "args": {"of": "margherita"}}])]}

    payment = StateGraph(Payment).add_node("confirm", lambda state: interrupt("Pay 9?")).add_edge(START, "confirm")
    builder = StateGraph(State).add_node("agent", agent).add_node("pay", payment.compile())
    builder.add_node("tools", lambda state: {"messages": [ToolMessage("9", name="price", tool_call_id="c")]})
    builder.add_conditional_edges(START, lambda state: "pay" if "order" in state else "agent")
    builder.add_conditional_edges("agent", lambda state: "tools" if state["messages"][-1].tool_calls else "__end__")
    graph = builder.add_edge("tools", "agent").compile(checkpointer=FlowStateSaver(replica, allow=[State]))
    for words in ("How much?", f"Buy it {MARKUP}"):
        graph.invoke({"messages": [HumanMessage(words)]}, CONFIG, durability="sync")
    return graph
