"""Small LangGraph graphs for tests."""

import operator
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.graph import START, StateGraph, add_messages

THREAD = {"configurable": {"thread_id": "t"}}


FLOW = "langgraph/threads/t"


def extend(old, batches):
    return old + [item for batch in batches for item in batch]


CHANNELS = {
    "add": lambda: operator.add,
    "add_messages": lambda: add_messages,
    "delta": lambda: DeltaChannel(extend, snapshot_frequency=7),
    "transcript": lambda: TranscriptChannel(list),
}


def builder_of(fields):
    return StateGraph(TypedDict("State", fields))


def one_node(schema, node, saver):
    return builder_of(schema).add_node("node", node).add_edge(START, "node").compile(checkpointer=saver)


def echo(saver, channel="add_messages"):
    schema = {"messages": Annotated[list, CHANNELS[channel]()]}
    return one_node(schema, lambda state: {"messages": [AIMessage(f"re {len(state['messages'])}")]}, saver)


def say(graph, text, config=THREAD, **options):
    return graph.invoke({"messages": [HumanMessage(text)]}, config, **options)


def texts(state):
    return [message.content for message in state.get("messages", [])]
