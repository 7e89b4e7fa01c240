"""The operator removes the flows of deleted threads, while savers have them open."""

from contextlib import closing

from direct_network import DirectFleet
from trip_agent import Device

from flowstate.cli import main


def config(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def test_only_deleted_threads_go_and_their_runs_do_not_revive_them(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        replica = fleet.device("laptop")
        agent = Device(replica)
        for thread_id in "jane-doe", "reused", "kept":
            agent.say("hi", config=config(thread_id))
        replica.flow("langgraph/threads/other").update({"deleted": ["a file"]})
        last = agent.saver.get_tuple(config("jane-doe"))
        agent.saver.delete_thread("jane-doe")
        agent.saver.delete_thread("reused")
        agent.say("again", config=config("reused"))
        replica.sync()
        assert main(["cloud", "delete", str(tmp_path / "cloud"), "--match", "langgraph/*", "--deleted-threads"]) == 0
        replica.sync()
        left = [f"langgraph/threads/{name}" for name in ("kept", "other", "reused")]
        assert agent.saver.get_tuple(config("jane-doe")) is None
        assert {one.config["configurable"]["thread_id"] for one in agent.saver.list(None)} == {"kept", "reused"}
        assert replica.flows() == fleet.cloud.flows() == left
        assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"jane-doe" in path.read_bytes()]

        agent.saver.put(last.config, {**last.checkpoint, "id": last.checkpoint["id"][:-4] + "late"}, {}, {})
        assert agent.saver.get_tuple(config("jane-doe")) is None
        agent.say("new", config=config("jane-doe"))
        assert [one.text for one in agent.graph.get_state(config("jane-doe")).values["messages"]] == ["new", "re new"]
