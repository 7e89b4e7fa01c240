"""A LangGraph agent that talks, and asks before it pays, on each device of a simulation."""

import operator
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import Command, interrupt

from flowstate.integrations.langgraph import FlowStateSaver

TRIP = {"configurable": {"thread_id": "trip"}}
REDUCERS = {
    "add": operator.add,
    "add_messages": add_messages,
    "delta": DeltaChannel(lambda old, batches: sum(batches, old), snapshot_frequency=5),
    "transcript": TranscriptChannel(list),
}


class Device:
    """An agent that replies to each message, and asks first when told to "pay"."""

    def __init__(self, replica, channel="add_messages", nested=False, **options):
        self.saver = FlowStateSaver(replica, **options)
        self.during_reply = lambda: None
        fields = {
            "messages": Annotated[list, REDUCERS[channel]],
            "turns": Annotated[int, operator.add],
            "hotel": str,
            "verdict": str,
        }
        ask = self.ask
        if nested:
            inner = StateGraph(TypedDict("Inner", {"verdict": str})).add_node("ask", ask)
            ask = inner.add_edge(START, "ask").compile()
        builder = StateGraph(TypedDict("State", fields)).add_node("ask", ask).add_node("reply", self.reply)
        builder.add_conditional_edges(START, lambda state: "ask" if state["messages"][-1].text == "pay" else "reply")
        self.graph = builder.add_edge("ask", "reply").compile(checkpointer=self.saver)

    def ask(self, state):
        verdict = interrupt("Pay 120?")
        return {"verdict": interrupt("Sure?") if verdict == "maybe" else verdict}

    def reply(self, state):
        self.during_reply()
        text = state["messages"][-1].text
        return {"messages": [AIMessage(state["verdict"] if text == "pay" else f"re {text}")], "turns": 1}

    def say(self, text, durability=None, config=TRIP, **fields):
        self.graph.invoke({"messages": [HumanMessage(text)], **fields}, config, durability=durability)

    def answer(self, value, durability=None):
        self.graph.invoke(Command(resume=value), TRIP, durability=durability)

    def merge(self, **resolve):
        self.saver.merge(self.graph, TRIP, resolve=resolve)

    @property
    def values(self):
        return self.graph.get_state(TRIP).values

    @property
    def said(self):
        return [message.content for message in self.values.get("messages", [])]

    @property
    def heads(self):
        return [head.device for head in self.saver.heads(TRIP)]

    @property
    def disputes(self):
        return [
            (conflict.interrupt.value, {answer.device: answer.value for answer in conflict.answers})
            for conflict in self.saver.conflicts(TRIP)
        ]


def start(sim, first="hi", **options):
    """Two devices that share one turn. Nothing else passes between them until the simulation settles."""
    a, b = Device(sim["a"], **options), Device(sim["b"], **options)
    a.say(first)
    sim.settle()
    return a, b
