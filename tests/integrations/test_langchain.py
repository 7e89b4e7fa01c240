import asyncio
from functools import partial

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, PIIMiddleware
from langchain_classic.agents import AgentExecutor, create_tool_calling_agent
from langchain_classic.chains import ConversationChain
from langchain_core.messages import AIMessage, FunctionMessage, HumanMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool
from langchain_script import PowerCut, Scripted, asks, calls, said
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from flowstate.edge import InvalidValue, UsageError
from flowstate.integrations.langchain import FlowStateMemory, FlowStateMiddleware
from flowstate.memory import Memory
from flowstate.memory.context.builder import MIN_BUDGET

pytestmark = pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainDeprecationWarning")
THREAD = {"configurable": {"thread_id": "1"}}


@pytest.fixture
def flow(replica):
    return replica.flow("trip")


@pytest.fixture
def booked():
    return []


@pytest.fixture
def book(booked):
    @tool
    def book(city: str) -> str:
        """Book a hotel."""
        booked.append(city)
        if city == "Atlantis":
            raise PowerCut
        return f"H-17 in {city}"

    return book


@pytest.fixture(params=["invoke", "ainvoke"])
def invoke(request):
    if request.param == "invoke":
        return lambda agent, *arguments: agent.invoke(*arguments)
    return lambda agent, *arguments: asyncio.run(agent.ainvoke(*arguments))


def test_an_agent_stops_on_one_device_and_goes_on_from_another(fleet, book, booked, invoke):
    there = fleet["b"].flow("trip")
    model = Scripted(script=[calls("book", {"city": "Rome"}), "Done.", "H-17."])
    invoke(create_agent(model, [book], middleware=[FlowStateMiddleware(fleet["a"].flow("trip"))]), asks("Book Rome."))
    fleet.settle()
    invoke(
        create_agent(model, [book], system_prompt="Be brief.", middleware=[FlowStateMiddleware(there)]), asks("Which?")
    )
    assert model.last == ["Be brief.", "Book Rome.", "", "H-17 in Rome", "Done.", "Which?"]
    (call,) = Memory(there).calls()
    assert (call.name, call.arguments, call.output, booked) == ("book", {"city": "Rome"}, "H-17 in Rome", ["Rome"])


def test_after_a_crash_among_the_tools_another_device_knows_which_call_finished(fleet, book, booked):
    there = fleet["b"].flow("trip")
    model = Scripted(script=[calls("book", {"city": "Rome"}, {"city": "Atlantis"}), "I will check."])
    with pytest.raises(PowerCut):
        agent = create_agent(model, [book], middleware=[FlowStateMiddleware(fleet["a"].flow("trip"))])
        agent.invoke(asks("Book both."), {"max_concurrency": 1})
    fleet.settle()
    create_agent(model, [book], middleware=[FlowStateMiddleware(there)]).invoke(asks("Go on."))
    assert model.last[2] == "H-17 in Rome"
    assert "outcome unknown" in model.last[3].lower()
    assert booked == ["Rome", "Atlantis"]


def test_a_resumed_graph_does_not_repeat_a_call_of_unknown_outcome_unless_it_only_reads(flow, book, booked):
    saver, model = InMemorySaver(), Scripted(script=[calls("book", {"city": "Atlantis"}), "I will check."])

    def agent(**options):
        return create_agent(model, [book], middleware=[FlowStateMiddleware(flow, **options)], checkpointer=saver)

    for given in (asks("Book."), None):
        with pytest.raises(PowerCut):
            agent(read_only_tools=[book]).invoke(given, THREAD)
    assert len(booked) == 2
    with pytest.raises(PowerCut):
        agent().invoke(None, THREAD)
    agent().invoke(None, THREAD)
    assert len(booked) == 3
    assert "Outcome unknown" in model.last[-1]


def test_a_replayed_call_is_answered_from_the_record_but_a_reused_id_is_a_new_call(flow, book, booked, invoke):
    rome = {"city": "Rome"}
    model = Scripted(script=[calls("book", rome), "Done.", "Done again.", calls("book", rome), "Twice."])
    agent = create_agent(model, [book], middleware=[FlowStateMiddleware(flow)], checkpointer=InMemorySaver())
    invoke(agent, asks("Book."), THREAD)
    before_tools = next(state for state in agent.get_state_history(THREAD) if state.next == ("tools",))
    assert invoke(agent, None, before_tools.config)["messages"][2].text == "H-17 in Rome"
    assert booked == ["Rome"]
    invoke(agent, asks("One more."), THREAD)
    assert booked == ["Rome", "Rome"]


def test_a_replayed_call_with_edited_arguments_is_a_new_call(flow, book, booked, invoke):
    model = Scripted(script=[calls("book", {"city": "Rome"}), "Done.", "Done again."])
    agent = create_agent(model, [book], middleware=[FlowStateMiddleware(flow)], checkpointer=InMemorySaver())
    invoke(agent, asks("Book."), THREAD)
    before_tools = next(state for state in agent.get_state_history(THREAD) if state.next == ("tools",))
    asking = before_tools.values["messages"][-1]
    asking.tool_calls[0]["args"] = {"city": "Oslo"}
    edited = agent.update_state(before_tools.config, {"messages": [asking]})
    assert invoke(agent, None, edited)["messages"][2].text == "H-17 in Oslo"
    assert booked == ["Rome", "Oslo"]


class Trip(AgentState):
    hotel: object


@pytest.mark.parametrize(
    ("hotel", "read_only", "runs", "restored"),
    [({"id": "H-17"}, [], 1, True), ({"H-17"}, [], 1, False), ({"H-17"}, ["reserve"], 2, True)],
)
def test_a_replayed_command_changes_the_state_without_a_second_call(flow, invoke, hotel, read_only, runs, restored):
    ran = []

    @tool
    def reserve() -> Command:
        """Book a hotel."""
        ran.append(1)
        return Command(update={"hotel": hotel, "messages": [ToolMessage("booked H-17", tool_call_id="c0")]})

    model = Scripted(script=[calls("reserve", {}), "Done.", "Done again."])
    middleware = [FlowStateMiddleware(flow, read_only_tools=read_only)]
    agent = create_agent(model, [reserve], middleware=middleware, state_schema=Trip, checkpointer=InMemorySaver())
    invoke(agent, asks("Book."), THREAD)
    before_tools = next(state for state in agent.get_state_history(THREAD) if state.next == ("tools",))
    state = invoke(agent, None, before_tools.config)
    assert (len(ran), state.get("hotel")) == (runs, hotel if restored else None)
    assert state["messages"][2].text.endswith("booked H-17")
    assert state["messages"][2].status == ("success" if restored else "error")


def test_what_a_command_answered_just_before_a_crash_reaches_the_model(flow):
    @tool
    def book(city: str) -> Command:
        """Book a hotel."""
        if city == "Atlantis":
            raise PowerCut
        return Command(update={"messages": [{"role": "tool", "content": "booked H-17", "tool_call_id": "c0"}]})

    model = Scripted(script=[calls("book", {"city": "Rome"}, {"city": "Atlantis"}), "I will check."])
    agent = create_agent(model, [book], middleware=[FlowStateMiddleware(flow)])
    with pytest.raises(PowerCut):
        agent.invoke(asks("Book both."), {"max_concurrency": 1})
    agent.invoke(asks("Go on."))
    assert model.last[2] == "booked H-17"


@pytest.mark.parametrize("history", ["none", "checkpointer", "returned messages", "plain dicts"])
def test_each_message_is_recorded_once_however_the_caller_keeps_history(flow, book, history):
    model = Scripted(script=[calls("book", {"city": "Rome"}, {"city": "Oslo"}), "Sure?", "Sure?", "Done."])
    saver, kept = InMemorySaver() if history == "checkpointer" else None, []
    for _ in range(3):
        agent = create_agent(model, [book], middleware=[FlowStateMiddleware(flow)], checkpointer=saver)
        messages = agent.invoke({"messages": [*kept, ("user", "Yes.")]}, THREAD)["messages"]
        if history == "returned messages":
            kept = messages
        elif history == "plain dicts":
            kept += [("user", "Yes."), ("assistant", messages[-1].text)]
    assert said(flow) == ["Yes.", "", "H-17 in Rome", "H-17 in Oslo", "Sure?", "Yes.", "Sure?", "Yes.", "Done."]


@pytest.mark.parametrize("history", ["none", "returned messages", "plain dicts"])
def test_a_prompt_before_the_history_is_recorded_when_it_changes_and_the_history_once(flow, history):
    model, kept = Scripted(script=list("ABCD")), []
    agent = create_agent(model, middleware=[FlowStateMiddleware(flow)])
    for prompt, asked in zip(["Rome", "Rome", "Oslo", "Rome"], "abcd", strict=True):
        messages = agent.invoke({"messages": [("system", prompt), *kept, ("user", asked)]})["messages"]
        if history == "returned messages":
            kept = messages[1:]
        elif history == "plain dicts":
            kept += [("user", asked), ("assistant", messages[-1].text)]
        assert [message.text for message in model.seen[-1] if message.type == "system"][-1] == prompt
    assert said(flow) == ["Rome", *"aAbB", "Oslo", *"cC", "Rome", *"dD"]


def test_a_turn_does_not_read_the_whole_conversation(flow, book, monkeypatch):
    prompt, read, messages = "Be brief.\nAnd kind.\n" * 100, [], Memory.messages
    Memory(flow).extend([{"role": "system", "content": prompt}, *[{"role": "user", "content": "Hm."}] * 150])
    monkeypatch.setattr(Memory, "messages", lambda *a, **k: read.append(messages(*a, **k)) or read[-1])
    model = Scripted(script=[calls("book", {"city": "Rome"}), "Done."])
    middleware = [FlowStateMiddleware(flow, budget=1000)]
    agent = create_agent(model, [book], middleware=middleware)
    agent.invoke({"messages": [("system", prompt), ("user", "Rome."), ("user", "Book it.")]}, THREAD)
    assert max(map(len, read)) < 100
    assert said(flow).count(prompt) == 1


def test_a_subagent_with_a_thread_of_its_own_stays_out_of_the_conversation(replica):
    model = Scripted(script=[calls("ask", {}), "H-17.", "Done."])
    subagent = create_agent(model, middleware=[FlowStateMiddleware(replica)])

    @tool
    def ask() -> str:
        """Ask the specialist."""
        return subagent.invoke(asks("Which hotel?"), {"configurable": {"thread_id": "1/hotels"}})["messages"][-1].text

    create_agent(model, [ask], middleware=[FlowStateMiddleware(replica)]).invoke(asks("Book."), THREAD)
    assert (len(model.seen[1]), model.last) == (1, ["Book.", "", "H-17."])


def test_the_context_is_bounded_and_keeps_an_early_id_and_the_newest_messages_whole(flow, book):
    thinking = AIMessage(
        [{"type": "reasoning", "reasoning": "Hm."}, {"type": "text", "text": "Booking."}],
        additional_kwargs={"thought_signature": "abc"},
        tool_calls=[{"name": "book", "args": {"city": "Oslo"}, "id": "c9"}],
    )
    chatter = ["You walk about the old town and " * 20] * 12
    model = Scripted(script=[calls("book", {"city": "Rome"}), *chatter, thinking, "Done."])
    agent = create_agent(
        model, [book], middleware=[FlowStateMiddleware(flow, budget=300)], checkpointer=InMemorySaver()
    )
    for _ in range(13):
        whole = agent.invoke(asks("And then?"), THREAD)["messages"]
    assert len("".join(model.last)) < 1500 < len("".join(message.text for message in whole)) / 4
    assert "H-17 in Rome" in "".join(model.last)
    assert model.seen[-1][-2:] == whole[-3:-1]


def test_cleared_messages_do_not_come_back_from_the_checkpointer(flow):
    model, saver = Scripted(script=["One.", "Two."]), InMemorySaver()
    for text in ("First.", "Second."):
        Memory(flow).clear()
        create_agent(model, middleware=[FlowStateMiddleware(flow)], checkpointer=saver).invoke(asks(text), THREAD)
    assert (model.last, said(flow)) == (["Second."], ["Second.", "Two."])


def test_later_middleware_redacts_and_edits_before_anything_is_recorded(flow, book, booked):
    model = Scripted(script=[calls("book", {"city": "Rome"}), "Done."])
    middleware = [FlowStateMiddleware(flow), PIIMiddleware("email"), HumanInTheLoopMiddleware({"book": True})]
    agent = create_agent(model, [book], middleware=middleware, checkpointer=InMemorySaver())
    agent.invoke(asks("Book for jane@example.com"), THREAD)
    edit = {"type": "edit", "edited_action": {"name": "book", "args": {"city": "Oslo"}}}
    agent.invoke(Command(resume={"decisions": [edit]}), THREAD)
    assert booked == ["Oslo"]
    assert "H-17 in Oslo" in model.last[-1]
    assert "jane@" not in str(flow.get().to_dict())


def test_tools_may_interrupt_return_commands_or_be_called_wrongly(flow, book, invoke):
    @tool
    def confirm() -> Command:
        """Ask the user."""
        return Command(update={"messages": [ToolMessage(interrupt("Sure?"), tool_call_id="c0")]})

    model = Scripted(script=[calls("book", {"from": 1}), calls("confirm", {}), "Done."])
    agent = create_agent(model, [book, confirm], middleware=[FlowStateMiddleware(flow)], checkpointer=InMemorySaver())
    invoke(agent, asks("Book."), THREAD)
    assert model.seen[-1][-1].status == "error"
    invoke(agent, Command(resume="yes"), THREAD)
    assert said(flow)[-2:] == ["yes", "Done."]
    assert [call.status for call in Memory(flow).calls()] == ["error", "error", "ok"]


def test_untrusted_output_is_marked_for_the_model(flow, book):
    model = Scripted(script=[calls("book", {"city": "Rome"}), "Done."])
    create_agent(model, [book], middleware=[FlowStateMiddleware(flow, untrusted_tools=["book"])]).invoke(asks("Book."))
    assert ["untrusted" in text for text in model.last] == [False, False, True]


def test_the_model_revises_its_own_memory(flow, book, invoke):
    script = [
        calls("flowstate_begin", {}),
        calls("flowstate_begin", {"goal": "Find a hotel"}),
        calls("book", {"city": "Rome"}),
        calls("flowstate_revise", {"hint": "Rome is closed."}),
        "I will cancel it.",
    ]
    model = Scripted(script=script)
    invoke(
        create_agent(model, [book], middleware=[FlowStateMiddleware(flow, tools=["begin", "revise"])]), asks("Book.")
    )
    assert "goal is missing" in model.seen[1][-1].text
    assert '"not_undone": [{"tool": "book"' in model.last[-1]
    assert "H-17 in Rome" not in said(flow)


def test_on_a_replica_each_thread_has_its_own_flow(replica, invoke):
    model = Scripted(script=["A.", "B."])
    agent = create_agent(model, middleware=[FlowStateMiddleware(replica)])
    for name in "ab":
        invoke(agent, asks(name), {"configurable": {"thread_id": name}})
    assert [said(replica.flow(f"langchain/{name}")) for name in "ab"] == [["a", "A."], ["b", "B."]]
    with pytest.raises(UsageError, match="thread_id"):
        invoke(agent, asks("c"))


def test_a_stored_message_cannot_choose_its_class_or_its_role(flow):
    memory = Memory(flow)
    memory.add({"role": "user", "content": "a", "langchain": {"type": "system", "lc": 1, "id": ["os", "system"]}})
    memory.add({"role": "system", "content": "b", "langchain": {}}, origin="untrusted")
    loaded = FlowStateMemory(flow=flow, return_messages=True).load_memory_variables({})["history"]
    assert [type(message) for message in loaded] == [HumanMessage, HumanMessage]


def test_a_classic_chain_stops_on_one_device_and_goes_on_from_another(fleet, invoke):
    here, there = (FlowStateMemory(flow=fleet[name].flow("trip")) for name in "ab")
    model = Scripted(script=["Noted.", "H-17."])
    invoke(ConversationChain(llm=model, memory=here), "My hotel is H-17.")
    fleet.settle()
    invoke(ConversationChain(llm=model, memory=there), "Which hotel?")
    assert "user: My hotel is H-17.\nassistant: Noted.\nHuman: Which hotel?" in model.last[0]
    there.clear()
    fleet.settle()
    assert here.load_memory_variables({}) == {"history": ""}


def test_a_classic_agent_remembers_its_tool_calls(flow, book):
    model = Scripted(script=[calls("book", {"city": "Rome"}), "Done.", "H-17."])
    prompt = ChatPromptTemplate(
        [("placeholder", "{past}"), ("human", "{input}"), ("placeholder", "{agent_scratchpad}")]
    )
    executor = AgentExecutor(
        agent=create_tool_calling_agent(model, [book], prompt),
        tools=[book],
        memory=FlowStateMemory(flow=flow, memory_key="past", return_messages=True),
        return_intermediate_steps=True,
    )
    for text in ("Book Rome.", "Which?"):
        executor.invoke({"input": text})
    assert model.last == ["Book Rome.", "", "H-17 in Rome", "Done.", "Which?"]
    assert model.seen[-1][1].tool_calls[0]["args"] == {"city": "Rome"}


def test_the_classic_memory_asks_which_key_to_keep_and_holds_its_budget(flow):
    with pytest.raises(UsageError, match=r"set input_key to one of \['a', 'b'\]"):
        FlowStateMemory(flow=flow).save_context({"a": 1, "b": 2}, {"text": "x"})
    with pytest.raises(InvalidValue, match="flow must be"):
        FlowStateMemory(flow=flow.replica)
    assert flow.history() == []
    memory = FlowStateMemory(flow=flow, input_key="b", budget=100, memory_factory=lambda flow: Memory(flow, len))
    for number in range(20):
        memory.save_context({"a": 1, "b": f"question {number}"}, {"text": f"answer {number}"})
    history = memory.load_memory_variables({})["history"]
    assert len(history) <= 100
    assert history.endswith("answer 19")


@pytest.mark.parametrize("budget", [MIN_BUDGET - 1, None, True])
def test_a_budget_is_refused_as_the_memory_refuses_it(flow, budget):
    refusals = set()
    for take in Memory(flow).context, partial(FlowStateMiddleware, flow), partial(FlowStateMemory, flow=flow):
        with pytest.raises(UsageError) as caught:
            take(budget=budget)
        refusals.add(repr(caught.value))
    assert len(refusals) == 1


def test_a_replay_does_not_repeat_a_write_of_the_toolbox(flow, invoke):
    spend = {"changes": [{"op": "increment", "path": ["spent"], "value": 1}]}
    model = Scripted(script=[calls("flowstate_update", spend, spend), "Done.", "Done again."])
    agent = create_agent(model, middleware=[FlowStateMiddleware(flow, tools=["update"])], checkpointer=InMemorySaver())
    invoke(agent, asks("Pay twice."), THREAD)
    invoke(agent, None, next(state for state in agent.get_state_history(THREAD) if "tools" in state.next).config)
    assert flow.get()["spent"] == 2


def test_bytes_from_the_user_and_from_a_tool_reach_the_model_as_bytes(flow):
    picture = [{"type": "image", "source": {"bytes": b"\xff\xfe"}}]

    @tool
    def look() -> list:
        """Take a picture."""
        return picture

    model = Scripted(script=[calls("look", {}), "Alike."])
    create_agent(model, [look], middleware=[FlowStateMiddleware(flow)]).invoke({"messages": [HumanMessage(picture)]})
    assert [message.content for message in model.seen[-1]] == [picture, "", picture]


def test_the_classic_memory_tells_content_blocks_from_data_and_a_function_from_the_user(flow):
    memory = FlowStateMemory(flow=flow)
    memory.save_context({"input": [{"type": "hotel"}]}, {"output": [{"type": "text", "text": "Noted.", "index": 0}]})
    memory.save_context({"input": FunctionMessage("H-17", name="book")}, {"output": "Done."})
    assert [step.text for step in memory.memory.steps()] == ['[{"type": "hotel"}]', "Noted.", "H-17", "Done."]
    assert [step.origin for step in memory.memory.steps()] == ["user", "agent", "tool", "agent"]
