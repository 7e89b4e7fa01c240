"""The LangChain agent that wrote into the frozen folders, and that goes on with them later."""

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langchain_script import Scripted
from langgraph.types import Command

from flowstate.integrations.langchain import FlowStateMiddleware

ASKED = HumanMessage([{"type": "text", "text": "Book this."}, {"type": "image", "data": b"\xff\0"}], id="m1")
ASKING = AIMessage(
    [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}],
    tool_calls=[{"name": "book", "args": {"city": "Rome"}, "id": "c1"}],
    id="m2",
)


def booking_agent(replica, answer, script):
    @tool
    def book(city: str) -> Command:
        """Book a hotel."""
        return Command(update={"messages": [ToolMessage(answer(), tool_call_id="c1", id="m3")]})

    model = Scripted(script=script)
    return create_agent(model, [book], middleware=[FlowStateMiddleware(replica.flow("langchain"))]), model
