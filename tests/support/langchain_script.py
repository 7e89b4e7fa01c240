"""A scripted LangChain model."""

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from flowstate.memory import Memory


class PowerCut(BaseException):
    pass


class Scripted(BaseChatModel):
    script: list
    seen: list = []  # noqa: RUF012 - pydantic copies it
    _llm_type = property(lambda self: "scripted")

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        self.seen.append(messages)
        step = self.script.pop(0)
        if isinstance(step, BaseException):
            raise step
        return ChatResult(generations=[ChatGeneration(message=AIMessage(step) if isinstance(step, str) else step)])

    @property
    def last(self):
        return [message.text for message in self.seen[-1]]


def calls(name, *arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": a, "id": f"c{n}"} for n, a in enumerate(arguments)])


def asks(text):
    return {"messages": [{"role": "user", "content": text}]}


def said(flow):
    return [message["content"] for message in Memory(flow).messages()]
