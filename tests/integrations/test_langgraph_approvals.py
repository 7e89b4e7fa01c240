"""Interrupts that are answered on another device, or on two."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.types import Command
from trip_agent import TRIP, start

from flowstate.edge import UnknownState
from flowstate.integrations.langgraph import FlowStateSaver, MergeConflict


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


def test_a_tool_calling_agent_is_approved_on_another_device(sim):
    booked = []

    def agent(name, reply):
        def book(hotel: str):
            """Book a hotel."""
            booked.append((name, hotel))
            return "confirmed"

        review = [HumanInTheLoopMiddleware({"book": True})]
        model = Scripted(messages=iter([reply]))
        return create_agent(model, [book], middleware=review, checkpointer=FlowStateSaver(sim[name]))

    a = agent("a", AIMessage("", tool_calls=[{"name": "book", "args": {"hotel": "H-17"}, "id": "1"}]))
    b, c = agent("b", "Booked."), agent("c", "Cancelled.")
    a.invoke({"messages": ["Book H-17"]}, TRIP)
    sim.settle()
    b.invoke(Command(resume={"decisions": [{"type": "approve"}]}), TRIP)
    c.invoke(Command(resume={"decisions": [{"type": "reject"}]}), TRIP)
    sim.settle()
    [conflict] = a.checkpointer.conflicts(TRIP)
    decisions = {answer.device: answer.value["decisions"][0]["type"] for answer in conflict.answers}
    assert (decisions, booked) == ({"b": "approve", "c": "reject"}, [("b", "H-17")])
    a.checkpointer.choose(next(head for head in a.checkpointer.heads(TRIP) if head.device == "b"))
    sim.settle()
    assert [message.text for message in c.get_state(TRIP).values["messages"]] == [
        "Book H-17",
        "",
        "confirmed",
        "Booked.",
    ]


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_approve_here_and_deny_there_is_a_conflict(sim, nested, by_id):
    a, b = start(sim, "pay", nested=nested)
    [asked] = a.graph.get_state(TRIP).interrupts
    a.answer({asked.id: "approve"} if by_id else "approve")
    b.answer({asked.id: "deny"} if by_id else "deny")
    sim.settle()
    assert (a.said, b.said) == (["pay", "approve"], ["pay", "deny"])
    assert a.disputes == b.disputes == [("Pay 120?", {"a": "approve", "b": "deny"})]
    with pytest.raises(MergeConflict, match="'approve' on 'a' and 'deny' on 'b'") as raised:
        a.merge(verdict="deny")
    assert raised.value.approvals == a.saver.conflicts(TRIP)

    mine, theirs = a.saver.heads(TRIP)
    a.saver.choose(theirs)
    sim.settle()
    assert a.said == b.said == ["pay", "deny"]
    assert (a.disputes, b.disputes, len(b.heads)) == ([], [], 1)
    with pytest.raises(UnknownState):
        a.saver.choose(mine)


@pytest.mark.parametrize("nested", [False, True])
def test_an_answer_that_made_no_checkpoint_is_still_a_head(sim, nested):
    a, b = start(sim, "pay", nested=nested)
    a.answer("deny")
    b.answer("maybe")
    sim.settle()
    assert a.disputes == [("Pay 120?", {"a": "deny", "b": "maybe"})]
    assert [each.value for each in b.graph.get_state(TRIP).interrupts] == ["Sure?"]
    a.saver.choose(a.saver.heads(TRIP)[1])
    a.answer("approve")
    assert (a.said, a.heads) == (["pay", "approve"], ["a"])


@pytest.mark.parametrize("nested", [False, True])
def test_answers_to_a_second_question_conflict_too(sim, nested):
    a, b = start(sim, "pay", nested=nested)
    a.answer("maybe")
    sim.settle()
    a.answer("approve")
    b.answer("deny")
    sim.settle()
    assert a.disputes == [("Sure?", {"a": "approve", "b": "deny"})]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("again", ["approve", "deny"])
def test_an_answer_changed_by_time_travel_conflicts_with_a_head_built_on_the_first(sim, nested, again):
    a, b = start(sim, "pay", nested=nested)
    asked = a.graph.get_state(TRIP).config
    b.answer("approve")
    sim.settle()
    assert a.said == ["pay", "approve"]
    b.say("thanks")
    a.graph.invoke(None, asked)
    a.answer(again)
    sim.settle()
    assert a.disputes == b.disputes == ([("Pay 120?", {"a": "deny", "b": "approve"})] if again == "deny" else [])


def test_equal_answers_are_no_conflict(sim):
    a, b = start(sim, "pay")
    a.answer("approve")
    b.answer("approve")
    sim.settle()
    assert (a.disputes, a.heads) == ([], ["a", "b"])


def test_answers_that_langgraph_did_not_save_count_as_a_conflict(sim):
    a, b = start(sim, "pay")
    a.answer("approve")
    b.answer("deny", "exit")
    sim.settle()
    [conflict] = a.saver.conflicts(TRIP)
    assert [(answer.device, answer.recorded) for answer in conflict.answers] == [("a", True), ("b", False)]


def test_opposite_choices_leave_both_heads(sim):
    a, b = start(sim, "pay")
    a.answer("approve")
    b.answer("deny")
    sim.settle()
    for device in (a, b):
        device.saver.choose(device.saver.heads(TRIP)[0])
    sim.settle()
    assert a.disputes == [("Pay 120?", {"a": "approve", "b": "deny"})]
