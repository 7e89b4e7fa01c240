"""An OpenAI Agents SDK agent books a hotel on a laptop that is offline, and a phone carries on after sync.

Needs the `openai` extra. The model is scripted; name a real one in `Agent` and nothing else changes.
"""

import asyncio
import re

from agents import Agent, RunConfig, Runner, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from flowstate.integrations.openai import FlowStateSession
from flowstate.simulations import Simulation


@function_tool
def book_hotel(city: str) -> str:
    """Book a hotel and return the booking's id."""
    return f"Booked H-17 in {city}"


def read_booking(call):
    booking = re.search(r"H-\d+", str(call.input))
    return [assistant_message(f"Your booking is {booking[0] if booking else 'lost'}.")]


async def ask(replica, question, script):
    agent = Agent(name="travel", model=ScriptedModel(script), tools=[book_hotel])
    session = FlowStateSession("trip/42", replica, budget=2000)
    result = await Runner.run(agent, question, session=session, run_config=RunConfig(tracing_disabled=True))
    print(f"{replica.name}: {result.final_output}")


async def main():
    # On real devices each replica is Replica(folder), joined once and then kept level by start_sync().
    with Simulation(devices=["laptop", "phone"], seed=1) as fleet:
        fleet["phone"].follow("trip/*")
        fleet.partition(["laptop"], ["phone", "cloud"])
        book = [function_call("book_hotel", {"city": "Rome"}, call_id="1")]
        await ask(fleet["laptop"], "Book a hotel in Rome.", [book, ModelStep.respond(read_booking)])
        fleet.heal()
        fleet.settle()
        await ask(fleet["phone"], "What is my booking?", [ModelStep.respond(read_booking)])


if __name__ == "__main__":
    asyncio.run(main())
