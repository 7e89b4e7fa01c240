"""A LlamaIndex agent hears of a booking on a laptop. Many turns later a phone still knows it.

Needs the `llamaindex` extra. The model is scripted; pass a real one to `FunctionAgent` and nothing else changes.
"""

import asyncio
import re

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms import ChatMessage
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.memory import Memory

from flowstate.integrations.llamaindex import FlowStateChatStore, FlowStateMemoryBlock
from flowstate.simulations import Simulation


def scripted_model(messages, **options):
    if "?" not in messages[-1].content:
        return ChatMessage(role="assistant", content="Noted. " + "That sounds like a fine plan. " * 10)
    booking = re.search(r"H-\d+", " ".join(message.content for message in messages))
    return ChatMessage(role="assistant", content=f"Your booking is {booking[0] if booking else 'lost'}.")


async def ask(replica, question):
    memory = Memory.from_defaults(
        session_id="trip/42",
        token_limit=400,  # small, so that the booking soon leaves the recent history for the block
        token_flush_size=100,
        chat_store=FlowStateChatStore(replica),
        memory_blocks=[FlowStateMemoryBlock(flow=replica.flow("trip/42"), budget=120)],
    )
    llm = MockFunctionCallingLLM(response_generator=scripted_model, is_chat_model=True)
    return await FunctionAgent(llm=llm, streaming=False).run(question, memory=memory)


async def main():
    # On real devices each replica is Replica(folder), joined once and then kept level by start_sync().
    with Simulation(devices=["laptop", "phone"], seed=1) as fleet:
        fleet["phone"].follow("trip/*")
        await ask(fleet["laptop"], "I have booked hotel H-17 in Rome.")
        for sight in ("the Forum", "the Pantheon", "Ostia", "Tivoli", "the Vatican", "Trastevere"):
            await ask(fleet["laptop"], f"Then we visit {sight}.")
        fleet.settle()
        print("phone:", await ask(fleet["phone"], "What is my booking?"))


if __name__ == "__main__":
    asyncio.run(main())
