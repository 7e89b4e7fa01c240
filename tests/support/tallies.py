"""Updates whose sum shows whether any was lost, repeated or torn."""

from flowstate.edge import Append, Increment


def tally(writer, n):
    return {"count": Increment(1), "log": Append((writer, n)), ("last", writer): n}


def assert_all_there(state, writers, each):
    assert state["count"] == len(state["log"]) == len(writers) * each
    for writer in writers:
        assert [n for who, n in state["log"] if who == writer] == list(range(each))
    assert state["last"] == dict.fromkeys(writers, each - 1) and not state.conflicts
