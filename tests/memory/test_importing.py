import json
from pathlib import Path

import pytest
from chat import assistant, calling, result, user

from flowstate.cli import main
from flowstate.edge import Replica
from flowstate.memory import InvalidTranscript, Memory, read_transcripts

ORIGINALS = Path(__file__).parents[3] / "shared" / "data" / "originals"
RUN = [user("Grüße\u2028aus 東京"), calling("look", q=1), result("seen"), calling("never_answered"), assistant("Done.")]
LINES = "\n".join(json.dumps(message, ensure_ascii=False) for message in RUN)


def read(tmp_path, content):
    path = tmp_path / "run.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return [run.messages for run in read_transcripts(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RUN, indent=2),
        json.dumps({"messages": RUN}),
        LINES,
        "\r\n" + LINES.replace("\n", "\r\n \r\n") + "\r\n",
    ],
    ids=["list", "run", "lines", "windows"],
)
def test_every_way_of_saving_a_run_reads_alike(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == [RUN]


def test_other_shapes_become_the_same_messages(tmp_path):
    expected = [[user("Hi"), calling("look", q=1), result("seen"), assistant("Done.")]]
    use = assistant([{"type": "tool_use", "id": "c", "name": "look", "input": {"q": 1}}])
    answer = user([{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "seen"}]}])
    exchanges = [
        {"request": {"messages": [user("Hi")]}, "response": use},
        {
            "request": {"messages": [user("Hi"), use, answer]},
            "response": assistant([{"type": "text", "text": "Done."}]),
        },
    ]
    assert read(tmp_path, exchanges) == expected
    acting = {
        "source": "agent",
        "tool_calls": [{"tool_call_id": "c", "function_name": "look", "arguments": {"q": 1}}],
        "observation": {"results": [{"source_call_id": "c", "content": "seen"}]},
    }
    steps = [{"source": "user", "message": "Hi"}, acting, {"source": "agent", "message": "Done."}]
    assert read(tmp_path, {"steps": steps}) == expected


@pytest.mark.skipif(not ORIGINALS.exists(), reason="needs the recorded runs")
@pytest.mark.parametrize(
    ("name", "messages", "results"),
    [
        ("anthropic_content_blocks.json", 4, 1),
        ("atif_v1.7_example.json", 4, 1),
        ("mini_swe_agent.traj.json", 36, 17),
        ("openai_messages_tau_airline.json", 32, 8),
        ("swe_agent_function_calling.traj", 24, 11),
    ],
)
def test_real_files_import_with_every_result_beside_its_call(tmp_path, name, messages, results):
    assert main(["import", str(tmp_path / "device"), "run", str(ORIGINALS / name)]) == 0
    with Replica(tmp_path / "device") as replica:
        context = Memory(replica.flow("run")).context(10**6)
    assert len(context.messages) == messages
    assert sum(message["role"] == "tool" for message in context.messages) == results
    assert "outcome unknown" not in context.text


@pytest.mark.parametrize(
    ("content", "where"),
    [
        (b"", "no messages"),
        (b"[]", "no messages"),
        (LINES.encode()[:-5], "line 5, column"),
        (LINES.encode() + b'\n\n{"role": "robot", "content": ""}', "line 7: a message's role"),
        (b'\n\n["caf\xe9"]', "line 3: not UTF-8"),
        (b"[" * 100_000, "line 1: nested too deeply"),
        ({"messages": [user("a"), 5]}, "message 2: expected a chat message"),
        ([user("a"), {"role": "user", "text": "b"}], "item 2: the message has no content"),
        ({"name": "a package"}, "found an object with name. These formats are read: ChatGPT"),
        ({"steps": [{"source": "agent", "tool_calls": 3}]}, "step 1: tool_calls"),
        (
            [{"messages": RUN}, {"messages": [{"role": "assistant", "tool_calls": [1]}]}],
            "item 2, message 1, tool call 1",
        ),
    ],
    ids=range(11),
)
def test_a_broken_file_imports_nothing_and_says_where(tmp_path, capsys, content, where):
    with pytest.raises(InvalidTranscript, match=where):
        read(tmp_path, content)
    assert main(["import", str(tmp_path / "device"), "run", str(tmp_path / "run.json")]) == 2
    assert where in capsys.readouterr().err
    assert not (tmp_path / "device").exists()


def test_several_runs_get_a_flow_each_and_nothing_is_imported_twice_by_accident(tmp_path, capsys):
    file = tmp_path / "runs.jsonl"
    file.write_text("\n".join(json.dumps({"id": name, "messages": RUN}) for name in "ab"))
    command = ["import", str(tmp_path / "device"), "runs", str(file)]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[1] == {"flow": "runs/b", "messages": 5, "tool_calls": 2, "notes": {}}
    assert main(command) == main([*command, "--run", "3"]) == 2
    assert main([*command, "--run", "2"]) == main([*command, "--run", "1", "--append"]) == 0
    with Replica(tmp_path / "device") as replica:
        found = {name: Memory(replica.flow(name)).messages() for name in replica.flows()}
    assert found == {"runs": RUN + RUN, "runs/a": RUN, "runs/b": RUN}
