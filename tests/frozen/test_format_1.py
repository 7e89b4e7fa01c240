"""What the first release stored opens, whole, in this one. If a test here fails, mend the library, not the files."""

import asyncio
import hashlib
import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from frozen_agents import INCREMENT, NOTES, THREAD, charge, travel_graph
from frozen_chats import ASKED, ASKING, booking_agent
from langgraph.types import Command
from llama_index.core.base.llms.types import ChatMessage, ImageBlock, TextBlock, ToolCallBlock
from spelling import spelled, spelled_values

from flowstate import audit
from flowstate.cloud import Aggregator
from flowstate.cloud.aggregator import CLOUD_SCHEMA
from flowstate.cloud.postgres_schema import read_tables, statements
from flowstate.cloud.service import Service
from flowstate.edge import Increment, Replica, WrongSecret
from flowstate.integrations.langgraph import FlowStateStore
from flowstate.integrations.llamaindex import FlowStateChatStore, FlowStateMemoryBlock
from flowstate.integrations.openai import FlowStateSession
from flowstate.integrations.tools import Toolbox
from flowstate.memory import Memory

HERE = Path(__file__).parent
ROOT, FROZEN = HERE.parents[1], HERE / "format-1"
EXPECTED = json.loads((FROZEN / "expected.json").read_text())
STATES = EXPECTED["states"]
DEVICES = ["plain", "encrypted"]


def held_by(holder):
    return [state for state in STATES if holder in state["held"]]


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FROZEN, tmp_path / "copy")


@pytest.fixture
def opened(copy, nats_server):
    """Opens a copied folder by its name. No aggregator answers at the broker until a test serves one."""
    with ExitStack() as stack:

        def open_folder(name):
            if name == "fleet":
                return stack.enter_context(Aggregator(copy / name, durability="normal"))
            secret = bytes.fromhex(EXPECTED["secret"]) if name == "encrypted" else None
            return stack.enter_context(Replica(copy / name, nats=nats_server.url, secret=secret, durability="normal"))

        yield open_folder


def check_state(expected, state_id, values, conflicts):
    sides = {
        spelled(path): [[spelled(one.value), one.author, one.node] for one in candidates]
        for path, candidates in conflicts.items()
    }
    assert {**expected, "id": state_id, "values": spelled_values(values), "conflicts": sides} == expected


def check_states(holder, states):
    assert states
    for expected in states:
        state = holder.flow(expected["flow"]).get(expected["id"])
        check_state(expected, state.id, state.to_dict(), state.conflicts)


def test_the_stored_files_and_the_vectors_are_unchanged():
    pinned = dict(line.split("  ")[::-1] for line in (HERE / "format-1.sha256").read_text().splitlines())
    files = [ROOT / "docs" / "format-vectors.json", *filter(Path.is_file, FROZEN.rglob("*"))]
    assert {str(path.relative_to(ROOT)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files} == pinned


@pytest.mark.parametrize("name", [*DEVICES, "fleet"])
def test_a_folder_verifies_and_reads_every_state_offline(opened, name):
    holder = opened(name)
    nodes = holder.verify()
    check_states(holder, held_by(name)[::-1])  # the newest first, so that they come from the stored snapshots
    assert {flow: holder.flow(flow).get().id for flow in EXPECTED["present"][name]} == EXPECTED["present"][name]
    for expected in EXPECTED["nodes"]:
        node = holder.flow(expected["flow"]).node(expected["id"])
        assert {key: spelled(getattr(node, key.strip("'"))) for key in expected["fields"]} == expected["fields"]
    assert sorted(holder.flow("records").branches()) == sorted(EXPECTED["branches"])
    assert holder.verify() == nodes


@pytest.mark.parametrize("name", DEVICES)
def test_a_device_remembers_its_membership_and_what_is_unsent(opened, name):
    status = opened(name).status()
    assert (status.name, status.key, status.fleet) == (name, EXPECTED["keys"][name], EXPECTED["fleet"])
    assert (status.unacknowledged, status.unsent_chunks) == ({f"unsent/{name}": 2}, 1)


def test_postgres_gets_the_tables_that_it_had(copy):
    """Changing them takes a migration, and a test of it that starts from this file."""
    assert set((copy / "postgres.sql").read_text().split(";\n")[:-1]) == set(statements(read_tables(CLOUD_SCHEMA)))


def test_the_encrypted_folder_needs_its_secret(copy):
    with pytest.raises(WrongSecret):
        Replica(copy / "encrypted", secret=bytes(32))


def test_the_aggregator_remembers_its_members_and_its_feed(opened):
    fleet, feed = opened("fleet"), EXPECTED["feed"]
    assert {device.name: (device.allow, device.may_erase, device.revoked) for device in fleet.devices()} == {
        "plain": (("*",), True, False),
        "encrypted": (("*",), False, False),
        "stolen": (("revocation",), False, True),
        "rover": (("records",), False, False),
    }
    assert fleet.verify() == feed["nodes"]
    assert [change.node for change in fleet.changes(feed["cursor"])] == [feed["next"]]
    assert fleet.readmit("stolen") == {"revocation": 1}
    assert fleet.flow("revocation").get() == EXPECTED["readmitted"]


def test_the_fleet_goes_on_and_a_new_device_joins_with_an_old_token(opened, nats_server):
    fleet, plain, encrypted, new = map(opened, ["fleet", *DEVICES, "new"])
    with Service(fleet, nats=nats_server.url):
        assert [(report.sent, report.received) for report in (plain.sync(), encrypted.sync())] == [(2, 0), (2, 2)]
        for device in (plain, encrypted):
            device.flow("records").update({"n": Increment(1)})
        new.join(EXPECTED["token"], name="new")
        new.follow("*")
        for device in (plain, encrypted, plain, new):
            device.sync()
        for holder in (encrypted, new):  # the first fetches what it had evicted
            check_states(holder, STATES)
        for holder in (fleet, plain, encrypted, new):
            assert holder.flow("records").get()["n"] == 114.5
            assert holder.verify() == EXPECTED["feed"]["nodes"] + 6
        assert not any(device.status().unacknowledged or device.status().cloned for device in (plain, encrypted))


def test_the_history_bundle_checks_and_refills_an_aggregator(copy, opened):
    with audit.check(copy / "history.fsb", EXPECTED["fleet"]) as bundle:
        for expected in held_by("fleet"):
            proof = bundle.proof(expected["flow"], expected["id"])
            check_state(expected, proof.state_id, proof.values, proof.conflicts)
    (copy / "fleet" / "flowstate.db").unlink()
    fleet = opened("fleet")
    assert sum(audit.load(fleet, copy / "history.fsb").nodes.values()) == fleet.verify() == EXPECTED["feed"]["nodes"]
    check_states(fleet, held_by("fleet"))
    assert fleet.set_aside("stolen") == {"revocation": 1}


def test_a_welcome_enrols_its_device_which_then_loads_what_it_may_read(copy, opened):
    rover = opened("rover")
    assert audit.load(rover, copy / "welcome.fsb", fleet=EXPECTED["fleet"]).joined == "rover"
    assert list(audit.load(rover, copy / "history.fsb").nodes) == ["records"]
    check_states(rover, [state for state in STATES if state["flow"] == "records"])


def test_the_proofs_of_a_state_and_of_a_node_check():
    with audit.check(FROZEN / "state.fsb", EXPECTED["fleet"]) as bundle:
        proof = bundle.proof()
        assert (bundle.exporter, proof.state_id) == ("plain", EXPECTED["branches"]["main"])
        hotel = {"id": "H-9", "room": {"beds": 2}}
        assert proof.values == {"hotel": hotel, "n": 112.5, "note": "zero one 2 two \U0001f916"}
    with audit.check(FROZEN / "nodes.fsb", EXPECTED["fleet"]) as bundle:
        [node] = bundle.proof().nodes()
        assert (node.id, list(node.records)) == (EXPECTED["branches"]["by-sea"], [("set", ("ship",), "S-1")])


@pytest.mark.parametrize("name", DEVICES)
def test_a_memory_reads_replays_and_goes_on(opened, name):
    replica = opened(name)
    memory, expected = Memory(replica.flow("memory")), EXPECTED["memory"]
    messages = memory.messages()
    assert (messages[:2], messages[-2:]) == (expected["first"], expected["last"])
    assert [(call.name, call.status, call.arguments["tags"]) for call in memory.calls()] == [
        ("charge", "ok", {"a", "b"})
    ]
    assert charge(memory, pytest.fail) == {"receipt": "RC-1001"}
    memory.extend(expected["first"][:1], keys=["first"])
    assert memory.messages() == messages
    memory.add({"role": "user", "content": "One more thing."})
    text = memory.context().text
    assert all(part in text for part in ("Paid, with the receipt RC-1001.", "No tours.", "One more thing."))
    assert "RC-1001" in memory.recall("RC-1001")[0].step.text
    assert any(hit.abandoned for hit in memory.recall("TR-77", abandoned=True))

    assert Toolbox(replica.flow("tools")).call("flowstate_update", INCREMENT).data["repeated"]
    assert replica.flow("tools").get() == {"spent": 5}


@pytest.mark.parametrize("name", DEVICES)
def test_a_langgraph_thread_resumes_from_its_interrupt(opened, name):
    replica = opened(name)
    graph = travel_graph(replica)
    assert [one.value for one in graph.get_state(THREAD).interrupts] == ["Pay?"]
    assert [len(state.values["messages"]) for state in graph.get_state_history(THREAD)] == [3, 2, 2, 1, 0]
    values = graph.invoke(Command(resume="approve"), THREAD)
    said = [(message.type, message.text) for message in values.pop("messages")]
    assert said == [("human", "window seat"), ("ai", "noted"), ("human", "pay"), ("ai", "approve")]
    assert values == {"notes": NOTES + "More.", "seats": [12, 13], "hotel": {"id": "H-17"}}
    assert FlowStateStore(replica).get(("users", "ada"), "seat").value == {"prefers": "window"}


@pytest.mark.parametrize("name", DEVICES)
def test_a_langchain_agent_replays_its_call_and_goes_on(opened, name):
    agent, model = booking_agent(opened(name), pytest.fail, [ASKING, "Done."])
    assert agent.invoke({"messages": [ASKED]})["messages"][2].text == "booked H-17"
    for seen in model.seen:  # before the replay and after it
        assert [(message.type, message.id, message.content) for message in seen] == [
            ("human", "m1", [{"type": "text", "text": "Book this."}, {"type": "image", "data": b"\xff\0"}]),
            ("ai", "m2", [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}]),
            ("tool", "m3", "booked H-17"),
        ]
        assert seen[1].tool_calls == [{"type": "tool_call", "id": "c1", "name": "book", "args": {"city": "Rome"}}]
        assert seen[2].tool_call_id == "c1"


@pytest.mark.parametrize("name", DEVICES)
def test_a_llamaindex_chat_reads_with_its_archive_and_its_block(opened, name):
    replica = opened(name)
    store, block = FlowStateChatStore(replica), FlowStateMemoryBlock(flow=replica.flow("llamaindex"))
    archived, *active = asyncio.run(store.get_messages("llamaindex", None))
    assert archived.blocks == [TextBlock(text="Book this."), ImageBlock(image=b"\xff\0", image_mimetype="image/png")]
    call = ToolCallBlock(tool_call_id="c1", tool_name="book", tool_kwargs={"city": "Rome"})
    assert active == asyncio.run(store.get_messages("llamaindex"))
    assert active == [
        ChatMessage(role="assistant", blocks=[call]),
        ChatMessage("[erased]", role="tool", additional_kwargs={"tool_call_id": "c1"}),
    ]
    asyncio.run(block.aput([archived]))  # which it has already
    assert block.memory.messages() == [{"role": "user", "content": "Book this.\n[image]"}]
    assert "user: Book this." in asyncio.run(block.aget())[0].content


@pytest.mark.parametrize("name", DEVICES)
def test_an_openai_session_gives_its_items_back(opened, name):
    replica = opened(name)
    for budget in None, 1000:
        assert asyncio.run(FlowStateSession("openai", replica, budget=budget).get_items()) == [
            {"role": "user", "content": "Book Rome."},
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"},
            {"type": "function_call", "call_id": "c1", "name": "book", "arguments": '{"city": "Rome"}'},
            {"type": "function_call_output", "call_id": "c1", "output": "booked H-17"},
        ]
