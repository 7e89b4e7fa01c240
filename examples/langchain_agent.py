"""A LangChain agent books a hotel on a laptop that is offline, and a phone carries on after sync.

Needs the `langchain` extra. The model is scripted; pass a real one to `create_agent` and nothing else changes.
"""

import re

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langsmith import tracing_context

from flowstate.integrations.langchain import FlowStateMiddleware
from flowstate.simulations import Simulation


def book_hotel(city: str) -> str:
    """Book a hotel and return the booking's id."""
    return f"Booked H-17 in {city}"


class ScriptedModel(BaseChatModel):
    """Books a hotel, unless it is shown a booking."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        if booking := re.search(r"H-\d+", " ".join(message.text for message in messages)):
            answer = AIMessage(f"Your booking is {booking[0]}.")
        else:
            answer = AIMessage("", tool_calls=[{"id": "1", "name": "book_hotel", "args": {"city": "Rome"}}])
        return ChatResult(generations=[ChatGeneration(message=answer)])


def ask(replica, question, tools):
    agent = create_agent(ScriptedModel(), tools, middleware=[FlowStateMiddleware(replica.flow("trip/42"))])
    print(f"{replica.name}: {agent.invoke({'messages': [('user', question)]})['messages'][-1].text}")


def main():
    # On real devices each replica is Replica(folder), joined once and then kept level by start_sync().
    with Simulation(devices=["laptop", "phone"], seed=1) as fleet, tracing_context(enabled=False):
        fleet["phone"].follow("trip/*")
        fleet.partition(["laptop"], ["phone", "cloud"])
        ask(fleet["laptop"], "Book a hotel in Rome.", [book_hotel])
        fleet.heal()
        fleet.settle()
        ask(fleet["phone"], "What is my booking?", [])


if __name__ == "__main__":
    main()
