"""A LangGraph agent on two devices: handed over, continued apart, merged, and approved in two ways.

The model is scripted and the network is simulated, so this needs no key and no server.
"""

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from flowstate.integrations.langgraph import FlowStateSaver
from flowstate.simulations import Simulation

TRIP = {"configurable": {"thread_id": "trip-42"}}


def assistant(state):
    request = state["messages"][-1].text
    if request.startswith("Book"):
        approved = interrupt(f"{request}?") == "approve"
        return {"messages": [AIMessage("Booked." if approved else "Not booked.")]}
    return {"messages": [AIMessage("Noted.")]}


def agent(replica):
    builder = StateGraph(MessagesState).add_node(assistant).add_edge(START, "assistant")
    saver = FlowStateSaver(replica)
    return saver.attach(builder.compile(checkpointer=saver))


def show(title, graph):
    print(f"{title}:", " / ".join(message.text for message in graph.get_state(TRIP).values["messages"]))


def main():
    with Simulation(devices=["laptop", "phone"], seed=1) as sim:
        laptop, phone = agent(sim["laptop"]), agent(sim["phone"])
        saver = laptop.checkpointer

        laptop.invoke({"messages": ["Book the train"]}, TRIP)
        sim.settle()
        phone.invoke(Command(resume="approve"), TRIP)
        sim.settle()
        show("Asked on the laptop, approved on the phone", laptop)

        sim.partition(["phone"], ["laptop", "cloud"])
        laptop.invoke({"messages": ["Window seat"]}, TRIP)
        phone.invoke({"messages": ["Vegan meals"]}, TRIP)
        sim.heal()
        sim.settle()
        show("Continued apart, and merged", laptop)
        sim.settle()

        laptop.invoke({"messages": ["Book the hotel"]}, TRIP)
        sim.settle()
        sim.partition(["phone"], ["laptop", "cloud"])
        phone.invoke(Command(resume="approve"), TRIP)
        laptop.invoke(Command(resume="deny"), TRIP)
        sim.heal()
        sim.settle()
        for conflict in saver.conflicts(TRIP):
            answers = ", ".join(f"{answer.value!r} on {answer.device}" for answer in conflict.answers)
            print(f"Conflict over {conflict.interrupt.value!r}: {answers}")
        saver.choose(next(head for head in saver.heads(TRIP) if head.device == "phone"))
        show("The phone has already booked, so its head stands", laptop)


if __name__ == "__main__":
    main()
