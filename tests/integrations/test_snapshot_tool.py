import asyncio
import base64
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from bundles import checked, plain
from direct_network import DirectFleet
from mcp import Client

from flowstate import audit
from flowstate.edge import Redaction, Replica
from flowstate.integrations.mcp import create_server
from flowstate.integrations.openai import function_tools
from flowstate.integrations.tools import Toolbox, snapshots
from flowstate.memory import Memory

ORDER = {"item": "H-17", "price": 120}
CALL = {"id": "c1", "type": "function", "function": {"name": "buy", "arguments": '{"item": "H-17"}'}}


@pytest.fixture
def flow(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        flow = fleet.device("phone").flow("trip")
        Memory(flow).add({"role": "user", "content": "private chat"})
        flow.update({"order": ORDER, "card": "private card"})
        yield flow


def ask(tools, **arguments):
    result = tools.call("flowstate_snapshot", arguments)
    assert not result.is_error, result.text
    return result.data


def opened(answer):
    data = base64.b64decode(answer["bundle"])
    assert b"private" not in plain(data, answer["fleet"]) and len(answer["bundle"]) <= 16_000
    return checked(data, answer["fleet"])


def test_mcp_and_openai_clients_get_proof_of_an_earlier_value_and_of_nothing_else(flow):
    state, tools = flow.base, Toolbox(flow, read_only=True)
    flow.update({"order": None})
    arguments = {"path": ["order"], "state_id": state}

    async def through_mcp():
        async with Client(create_server(tools)) as client:
            return (await client.call_tool("flowstate_snapshot", arguments)).structured_content

    answer = asyncio.run(through_mcp())
    assert (answer["value"], answer["fleet"]) == (ORDER, flow.replica.status().fleet)
    assert [(one["node"], one["device"]) for one in answer["written"]] == [(state, "phone")]
    with opened(answer) as bundle:
        assert (bundle.proof().values, bundle.proof().state_id) == ({"order": ORDER}, state)
    assert "flowstate_snapshot" in [tool.name for tool in function_tools(tools)]


def test_the_conversation_is_no_part_of_the_variables_proof(flow):
    flow.update({"card": "on file"})
    with opened(ask(Toolbox(flow))) as bundle:
        assert bundle.proof().values == {"order": ORDER, "card": "on file"}


def test_a_tools_result_is_proved_with_its_call(flow):
    memory = Memory(flow)
    call = memory.add({"role": "assistant", "content": None, "tool_calls": [CALL]})
    result = memory.add({"role": "tool", "tool_call_id": "c1", "content": "receipt R-9"})
    memory.add({"role": "user", "content": "private thanks"})
    for step in call, result:
        with opened(ask(Toolbox(flow), step_id=step.id)) as bundle:
            records = [record for node in bundle.proof().nodes() for record in node.records if record.kind == "append"]
            assert [one.value["says"] for one in records if "says" in one.value] == [call.message, result.message]


def test_after_a_long_history_the_answer_proves_the_writes_and_a_file_the_state(flow, tmp_path, monkeypatch):
    for n in range(150):
        flow.update({"tick": n}, checkpoint=False)
    answer = ask(Toolbox(flow), path=["order", "price"])
    assert "does not show that nothing has replaced" in answer["proves"]
    with opened(answer) as bundle:
        assert ("set", ("order", "price"), 120) in next(bundle.proof().nodes()).records
    flow.update({"photo": os.urandom(20_000)})
    assert "narrower path" in Toolbox(flow).call("flowstate_snapshot").data["error"]
    answer = ask(tools := Toolbox(flow, snapshots=tmp_path / "proofs"))
    with audit.check(answer["file"], answer["fleet"]) as bundle:
        assert bundle.proof().values["photo"] == flow.get()["photo"] and "bundle" not in answer
    monkeypatch.setattr(snapshots, "MAX_FILES", 1)
    assert "remove some" in tools.call("flowstate_snapshot").data["error"]


def test_an_idempotency_key_that_redaction_would_change_is_known_after_a_restart():
    with Replica(":memory:", redact=Redaction(key=bytes(16))) as replica:
        call = {"changes": [{"op": "increment", "path": ["n"], "value": 1}], "idempotency_key": "pay-jane@example.com"}
        answers = [Toolbox(replica.flow("f")).call("flowstate_update", call).data for _ in range(2)]
        assert answers[1]["repeated"] and replica.flow("f").get()["n"] == 1
        assert "jane" not in str([node.meta for node in replica.flow("f").history()])
    for policy, remedy in (Redaction(), "key="), (Redaction(["meta"]), "narrower paths"):
        with Replica(":memory:", redact=policy) as replica:
            assert remedy in Toolbox(replica.flow("f")).call("flowstate_update", call).data["error"]


def test_toolboxes_that_race_for_a_key_apply_it_once_and_an_erasure_leaves_the_key_but_no_digest(replica):
    ready, flow = threading.Barrier(4), replica.flow("f")

    def call(toolbox, key, pin="482913"):
        changes = [{"op": "increment", "path": ["n"], "value": 1}, {"op": "set", "path": ["pin"], "value": pin}]
        return toolbox.call("flowstate_update", {"changes": changes, "idempotency_key": key})

    def race(toolbox):
        for key in "abcdef":
            ready.wait()
            assert not call(toolbox, key).is_error

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(race, [Toolbox(replica.flow("f")) for _ in range(4)]))
    assert flow.get()["n"] == 6 and call(Toolbox(flow), "a", "000000").is_error
    flow.erase("482913")
    assert all(call(Toolbox(flow), "a", guess).data["repeated"] for guess in ("482913", "000000"))
