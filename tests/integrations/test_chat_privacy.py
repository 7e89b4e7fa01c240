"""LangChain and LlamaIndex after erasure, under redaction and under a secret."""

import asyncio

import pytest
from graphs import THREAD
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool
from langchain_script import PowerCut, Scripted, asks, calls, said
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from llama_index.core.base.llms.types import ChatMessage, ImageBlock, ToolCallBlock
from llamaindex_script import booking, memory_on, run, texts
from traces import traces

from flowstate.edge import Redaction, Replica
from flowstate.integrations.langchain import FlowStateMemory, FlowStateMiddleware
from flowstate.integrations.llamaindex import FlowStateChatStore, FlowStateMemoryBlock

pytestmark = pytest.mark.filterwarnings(
    "ignore::langchain_core._api.LangChainDeprecationWarning", "ignore::pydantic.PydanticDeprecationWarning"
)
MAIL = "jane.quillzebrowski@example.com"


def test_a_replayed_call_whose_output_was_erased_is_told_so(replica):
    made, flow = [], replica.flow("trip")

    @tool
    def find(name: str) -> str:
        """Find an address."""
        made.append(name)
        return MAIL

    model = Scripted(script=[calls("find", {"name": "jane"}), PowerCut(), "Sorry."])
    agent = create_agent(model, [find], middleware=[FlowStateMiddleware(flow)], checkpointer=InMemorySaver())
    with pytest.raises(PowerCut):
        agent.invoke(asks("Find Jane."), THREAD)
    flow.erase(MAIL)
    before_the_call = next(state for state in agent.get_state_history(THREAD) if state.next == ("tools",))
    answer = agent.invoke(None, before_the_call.config)["messages"][2]
    assert made == ["jane"] and answer.status == "error" and "erased" in answer.text
    assert [message.type for message in model.seen[-1]][:3] == ["human", "ai", "tool"] and model.last[2] == "[erased]"
    assert "quillzebrowski" not in str(model.seen[-1])


@pytest.mark.parametrize("ids", [False, True])
@pytest.mark.parametrize("how", ["erased", "redacted"])
def test_a_history_that_the_caller_keeps_is_not_recorded_again(tmp_path, how, ids):
    policy = Redaction(["**.id"]) if how == "redacted" else None
    with Replica(tmp_path, durability="normal", redact=policy) as replica:
        flow, history = replica.flow("trip"), []
        model = Scripted(script=[f"Hello, {MAIL}.", "Two.", "Three."])
        agent = create_agent(model, middleware=[FlowStateMiddleware(flow)])
        prompt = "Be brief." if policy is None else f"Serve {MAIL}."
        for text in f"I am {MAIL}.", "And?", "More?":
            history = agent.invoke({"messages": [SystemMessage(prompt), *history, HumanMessage(text)]})["messages"][1:]
            history = history if ids else [type(message)(message.text) for message in history]
            flow.erase(MAIL)
        first = (
            ["Be brief.", "[erased]", "[erased]"]
            if policy is None
            else ["Serve [email].", "I am [email].", "Hello, [email]."]
        )
        assert said(flow) == [*first, "And?", "Two.", "More?", "Three."] and not traces(tmp_path, "quillzebrowski")


def test_the_classic_memory_goes_on_after_an_erasure(replica):
    memory = FlowStateMemory(flow=replica.flow("trip"), return_messages=True)
    memory.save_context({"input": MAIL}, {"output": "Noted."})
    memory.load_memory_variables({})
    memory.flow.erase(MAIL)
    assert memory.load_memory_variables({}) == {"history": [HumanMessage("[erased]"), AIMessage("Noted.")]}


def test_an_erased_call_and_result_stay_a_pair_in_the_chat_store(replica, tmp_path):
    memory = memory_on(replica)
    run(memory, "Book it.", booking(), "Done.")
    history = memory.get_all()
    replica.flow("trip").erase("Rome")
    memory.set([*history, ChatMessage("Thanks.")])  # a caller's own copy does not bring it back
    seen = run(memory, "And?", "Nothing.")
    assert texts(seen) == ["Book it.", "[erased]", "[erased]", "Done.", "Thanks.", "And?"]
    assert seen[1].blocks[1] == ToolCallBlock(tool_call_id="c1", tool_name="book")
    assert seen[2].additional_kwargs == {"tool_call_id": "c1"} and not traces(tmp_path, "H-17 in Rome")


@pytest.mark.parametrize("how", ["erased", "redacted", "encrypted"])
def test_no_word_stays_in_the_store_or_the_block(tmp_path, how):
    options = {"redacted": {"redact": Redaction(custom={"digits": r"\d{2}"})}, "encrypted": {"secret": bytes(32)}}
    with Replica(tmp_path, durability="normal", **options.get(how, {})) as replica:
        block = FlowStateMemoryBlock(flow=replica.flow("trip"))
        memory = memory_on(replica, memory_blocks=[block], token_limit=60, token_flush_size=10)
        for text in [f"I am {MAIL}.", *["Tell me more about the same old thing, please."] * 6]:
            run(memory, text, "Noted.")
        if how == "erased":
            replica.flow("trip").erase(MAIL)
        seen = str(texts(run(memory, "Who is jane?", "You.")))
        assert {"erased": "user: [erased]", "redacted": "I am [email]", "encrypted": MAIL}[how] in seen
        assert not traces(tmp_path, "quillzebrowski")


def test_setting_a_redacted_history_again_writes_nothing(tmp_path):
    with Replica(tmp_path, durability="normal", redact=Redaction(custom={"digits": r"\d"})) as replica:
        store, picture = FlowStateChatStore(replica), ImageBlock(image=bytes(range(256)), image_mimetype="image/png")
        history = [ChatMessage(MAIL), booking(), ChatMessage(role="user", blocks=[picture])]
        for _ in range(2):
            asyncio.run(store.set_messages("trip", history))
        assert len(replica.flow("trip").history()) == 1
        assert asyncio.run(store.get_messages("trip")) == [ChatMessage("[email]"), *history[1:]]


def test_a_call_that_is_erased_while_it_waits_does_not_come_back_from_the_checkpointer(replica, tmp_path):
    @tool
    def confirm() -> str:
        """Ask the user."""
        return interrupt("Sure?")

    flow, asking = replica.flow("trip"), calls("confirm", {})
    asking.content = f"I will write to {MAIL}."
    model = Scripted(script=[asking, "Done."])
    agent = create_agent(model, [confirm], middleware=[FlowStateMiddleware(flow)], checkpointer=InMemorySaver())
    agent.invoke(asks("Write."), THREAD)
    flow.erase(MAIL)
    agent.invoke(Command(resume="yes"), THREAD)
    assert model.last == ["Write.", "[erased]", "yes"] and not traces(tmp_path, "quillzebrowski")


@pytest.mark.parametrize(
    ("policy", "status"),
    [(Redaction(), "success"), (Redaction(custom={"digit": r"\d"}), "error"), (Redaction(["**.update"]), "error")],
)
def test_a_command_whose_ids_were_redacted_is_not_applied_on_a_replay(tmp_path, policy, status):
    @tool
    def book() -> Command:
        """Book a hotel."""
        return Command(update={"messages": [ToolMessage("booked", tool_call_id="c0")]})

    with Replica(tmp_path, durability="normal", redact=policy) as replica:
        model, middleware = Scripted(script=[calls("book", {}), "Done.", "Again."]), FlowStateMiddleware(replica)
        agent = create_agent(model, [book], middleware=[middleware], checkpointer=InMemorySaver())
        agent.invoke(asks("Book."), THREAD)
        before_the_call = next(state for state in agent.get_state_history(THREAD) if state.next == ("tools",))
        answer = agent.invoke(None, before_the_call.config)["messages"][2]
        assert (answer.tool_call_id, answer.status) == ("c0", status) and answer.text.endswith("booked")


def test_a_block_that_redaction_has_broken_reads_as_its_name(tmp_path):
    with Replica(tmp_path, durability="normal", redact=Redaction(["**.url"])) as replica:
        memory, message = memory_on(replica), ChatMessage("Look.")
        message.blocks.append(ImageBlock(url="https://example.com/a.png"))
        memory.put(message)
        assert texts(memory.get_all()) == ["Look.\n[image]"]
