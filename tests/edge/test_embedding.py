"""What a program meets when it cancels, holds a state for long, or passes odd values."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import msgpack
import numpy
import pytest

from flowstate.edge import Append, AsyncReplica, InvalidValue, Redaction, Replica, UsageError
from flowstate.proto import values


@pytest.mark.parametrize("read", [list, len, lambda state: "ada@example.org" in state], ids=["keys", "len", "in"])
def test_a_held_state_loses_the_keys_that_another_process_erases(tmp_path, read):
    with Replica(tmp_path, durability="normal") as one, Replica(tmp_path, durability="normal") as other:
        one.flow("f").update({"ada@example.org": 1})
        state = one.flow("f").get()
        other.flow("f").erase("ada@example.org")
        assert not read(state)


def test_a_held_list_view_follows_an_erasure(tmp_path):
    with Replica(tmp_path, durability="normal") as one, Replica(tmp_path, durability="normal") as other:
        flow = one.flow("f")
        flow.update({"log": ["ada", "x"]})
        flow.update({"log": Append("bob", "y", "z")})
        view = flow.get().view("log")
        assert len(view) == 5
        flow.erase("ada")
        assert (len(view), view[0], view[-1]) == (3, "bob", "z")
        other.flow("f").erase("bob")
        assert (len(view), view[-1]) == (2, "z")


def test_no_error_of_a_callback_ends_the_watching(caplog):
    def fail(change):
        raise asyncio.CancelledError

    with Replica(":memory:") as replica:
        flow, changes = replica.flow("f"), Queue()
        flow.watch(fail)
        flow.watch(changes.put)
        flow.update({"x": 1})
        assert changes.get(timeout=5).state["x"] == 1
    assert "a watcher of flow 'f' failed" in caplog.text


@pytest.mark.parametrize("closing", [False, True])
def test_an_async_watch_that_has_ended_calls_back_no_more(closing):
    async def main():
        async with AsyncReplica(":memory:") as replica:
            flow, changes, handed_over = await replica.flow("f"), [], threading.Event()
            watch = await flow.watch(changes.append)
            loop = asyncio.get_running_loop()
            schedule = loop.call_soon_threadsafe
            loop.call_soon_threadsafe = lambda *args, **kwargs: (schedule(*args, **kwargs), handed_over.set())[0]
            flow.blocking.update({"x": 1})
            assert handed_over.wait(5)
            replica.blocking.close() if closing else watch.cancel()
            await asyncio.sleep(0.02)
            assert not changes

    asyncio.run(main())


def test_a_cancelled_call_of_watch_leaves_no_watch():
    async def main():
        async with AsyncReplica(":memory:") as replica:
            flow, changes, later = await replica.flow("f"), [], asyncio.Queue()
            with replica.blocking.host.database.lock, pytest.raises(TimeoutError):
                await asyncio.wait_for(flow.watch(changes.append), 0.05)
            await asyncio.sleep(0.05)
            await flow.watch(later.put)
            await flow.update({"x": 1})
            await later.get()
            assert not changes

    asyncio.run(main())


@pytest.mark.parametrize("call", ["__aenter__", "close"])
def test_a_replica_is_closed_though_its_opening_or_closing_is_cancelled(call):
    replica = AsyncReplica(":memory:")

    async def main():
        loop, busy = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        await replica.flows()
        loop.run_in_executor(None, busy.wait, 5)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(getattr(replica, call)(), 0.01)
        busy.set()

    asyncio.run(main())
    with pytest.raises(UsageError, match="closed"):
        replica.blocking.flows()


@pytest.mark.parametrize("path", ["guest.dob", ("guest", "dob"), ["guest", "dob"]])
def test_a_value_is_redacted_at_a_path_in_any_form(path):
    assert Redaction(["guest.dob"]).value("1990", path) == "[redacted]"


def test_a_numpy_string_is_a_key_like_any_other_to_a_policy():
    row = dict(zip(numpy.array(["dob", "a.dob", "phone"]), ["1990", "1990", "4155550123"], strict=True))
    assert list(Redaction(["**.dob"]).value(row).values()) == ["[redacted]", "[redacted]", "[phone]"]


def test_a_detector_that_fails_inside_an_extension_lets_nothing_through():
    policy = Redaction(custom={"broken": lambda text: [(0, int(text))]})
    with pytest.raises(ValueError, match="invalid literal"):
        policy.packed(msgpack.packb(msgpack.ExtType(1, msgpack.packb("ada@example.org"))))


def test_subclasses_of_numpy_scalars_are_refused_and_so_cannot_pass_a_policy():
    class Name(numpy.str_):
        pass

    with Replica(":memory:", redact=Redaction()) as replica:
        for value in Name("ada@example.org"), numpy.rec.array([("ada@example.org",)], dtype=[("to", "U20")])[0]:
            with pytest.raises(InvalidValue, match="not a supported type"):
                replica.flow("f").update({"x": value})


def test_the_fields_that_a_view_of_records_leaves_out_are_not_stored():
    table = numpy.zeros(2, [("age", "i4"), ("name", "S12"), ("seat", "i2")])
    table["age"], table["name"], table["seat"] = 36, b"Ada Lovelace", 7
    view = table[["age", "seat"]]
    for value in view, view[0], view.view([("guest", view.dtype)]):
        data = values.encode(value)
        assert b"Lovelace" not in data and (values.decode(data) == value).all()


def test_nor_are_they_in_a_large_array(tmp_path):
    table = numpy.zeros(100_000, [("age", "i4"), ("name", "S12"), ("seat", "i2")])
    table["age"], table["name"] = 36, b"Ada Lovelace"
    with Replica(tmp_path) as replica:
        replica.flow("f").update({"guests": table[["age", "seat"]]})
        stored = replica.flow("f").get()["guests"]
    assert b"Lovelace" not in stored.view("u1").tobytes() and (stored["age"] == 36).all()


def test_an_array_that_is_mapped_from_a_file_is_redacted(tmp_path):
    mapped = numpy.memmap(tmp_path / "mapped", "U20", "w+", shape=1)
    mapped[0] = "ada@example.org"
    assert Redaction().value(mapped).tolist() == ["[email]"]
