"""An action is never silently skipped or repeated."""

import asyncio
import functools
import hashlib
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
from chat import assistant, user
from frozen_agents import charge as frozen_charge

from flowstate.edge import Append, LimitExceeded, Replica
from flowstate.memory import AmbiguousCall, Memory, OutcomeUnknown, OutputErased, RepeatedCall

DONE = []


@pytest.fixture(autouse=True)
def nothing_done():
    DONE.clear()


def valve(position):
    DONE.append(position)
    return f"{position} #{len(DONE)}"


def test_a_memory_for_each_request_acts_each_time_or_says_why_not(flow):
    def request(position, said=None):
        memory = Memory(flow)
        memory.extend([user(said)] if said else [])
        return memory.tool(valve)(position)

    request("open"), request("closed")
    with pytest.raises(RepeatedCall, match=r"run=.*with_key"):
        request("open")
    request("open", "Open it.")
    with pytest.raises(RepeatedCall):  # the request is being retried
        request("open", "Open it.")
    Memory(flow).add(assistant("It is open."))
    assert request("open", "Open it.") == "open #4" and DONE == ["open", "closed", "open", "open"]


def test_a_read_is_replayed_only_in_its_run(flow):
    def balance(run):
        return Memory(flow, run=run).tool(side_effects=False, non_deterministic=True)(valve)("read")

    assert [balance(run)[-1] for run in (None, None, "a", "a", "b", None)] == list("123345")


@pytest.mark.parametrize("seed", range(8))
def test_every_call_acts_once_replays_its_own_output_or_is_refused(flow, seed):
    """The oracle is the rule itself, on lists."""
    rng, runs, keys, since_user = random.Random(seed), {}, {}, []
    for number in range(25):
        run = rng.choice([None, None, "a", "b"])
        memory, counts = Memory(flow, run=run), {}
        tool = memory.tool(valve)
        for _ in range(rng.randrange(4)):
            if rng.random() < 0.2:
                memory.add(user(f"Request {rng.random()}."))
                since_user.clear()
            position, key, before = rng.choice("xy"), rng.choice([None, None, None, "k", "l"]), len(DONE)
            if key:
                output = tool.with_key(key + position)(position)
                assert output == keys.setdefault(key + position, f"{position} #{before + 1}")
            elif run:
                outputs, nth = runs.setdefault((run, position), []), counts.get(position, 0)
                outputs += [f"{position} #{before + 1}"] * (nth == len(outputs))
                assert (output := tool(position)) == outputs[nth]
                counts[position] = nth + 1
            elif any(other != number and earlier == position for other, earlier in since_user):
                with pytest.raises(RepeatedCall):
                    tool(position)
                output = None
            else:
                assert (output := tool(position)) == f"{position} #{before + 1}"
            assert len(DONE) - before == (output == f"{position} #{before + 1}")
            since_user += [(number, position)] * (len(DONE) - before)


def test_a_long_lived_memory_notices_what_another_has_done(flow):
    ours, theirs = Memory(flow).tool(valve), Memory(flow).tool(valve)
    ours("open"), ours("open"), theirs("closed")
    with pytest.raises(RepeatedCall):
        ours("closed")


class Account:
    def __init__(self, name):
        self.name, self.paid, self.lock = name, [], threading.Lock()

    def pay(self, amount):
        self.paid.append(amount)
        return valve(self.name)


def closure(name):
    holder = {"name": name}

    def pay(amount):
        return valve(holder["name"])

    return pay


def decorated_in_its_class(memory, name):
    class Wallet(Account):
        @memory.tool(name="pay")
        def pay(self, amount):
            return valve(self.name)

    return Wallet(name).pay


OWNERS = {
    "method": lambda memory, name: memory.tool(Account(name).pay),
    "closure": lambda memory, name: memory.tool(closure(name)),
    "partial": lambda memory, name: memory.tool(functools.partial(Account.pay, Account(name))),
    "class body": decorated_in_its_class,
    "lambda": lambda memory, name: memory.tool({"ann": lambda n: valve("ann"), "bob": lambda n: valve("bob")}[name]),
}


@pytest.mark.parametrize("tool", OWNERS.values(), ids=OWNERS)
def test_nobody_gets_another_instances_or_closures_output(flow, tool):
    def pay(run, *names):
        memory = Memory(flow, run=run)
        return [tool(memory, name)(5) for name in names]

    assert pay("both", "ann", "bob") == ["ann #1", "bob #2"] == pay("both", "bob", "ann")[::-1]
    assert pay("one", "ann") == ["ann #3"]
    for run in ("one", None):
        with pytest.raises(AmbiguousCall, match="name="):
            pay(run, "bob")
    assert pay("one", "ann", "bob") == ["ann #3", "bob #4"]


def test_a_key_is_not_answered_for_another_instance_and_a_name_says_that_it_is_the_same(flow):
    ann = Account("ann")
    first = Memory(flow).tool(ann.pay).with_key("k")(5)
    assert Memory(flow).tool(ann.pay).with_key("k")(5) == first  # although the call has changed `ann`
    with pytest.raises(AmbiguousCall):
        Memory(flow).tool(Account("bob").pay).with_key("k")(5)
    assert Memory(flow).tool(name="pay")(Account("ann, renamed").pay).with_key("k")(5) == first and DONE == ["ann"]


def test_methods_of_different_classes_are_different_tools(flow):
    class Email:
        def send(self, text):
            return valve("email")

    class Sms:
        def send(self, text):
            return valve("sms")

    for run in (None, "r"):
        assert [Memory(flow, run=run).tool(kind().send)("hi")[0] for kind in (Email, Sms)] == ["e", "s"]
    assert [Memory(flow).tool(kind().send).with_key("k")("hi")[0] for kind in (Email, Sms)] == ["e", "s"]


@pytest.mark.parametrize("held_by", [lambda db: db, Account, lambda db: Account(["EUR", db])])
def test_what_cannot_be_looked_into_is_the_same_only_as_itself(flow, held_by):
    def insert(db):
        return Memory(flow, run="r").tool(lambda: type(db).__name__)()

    with closing(sqlite3.connect(":memory:")) as one, closing(sqlite3.connect(":memory:")) as other:
        assert insert(first := held_by(one)) == insert(first)
        with pytest.raises(AmbiguousCall):
            insert(held_by(other))


RESUMING = """
import sys
from flowstate.edge import Replica
from flowstate.memory import Memory

class Account:
    def __init__(self, name):
        self.name, self.paid, self.tags = name, 0, {"a", "b", "c"}

    def pay(self, amount):
        self.paid += amount
        print("paid", self.name)
        return self.name

memory, ann, bob = Memory(Replica(sys.argv[1]).flow("x"), run="r"), Account("ann"), Account("bob")
print([memory.tool(globals()[name].pay)(5) for name in sys.argv[2:]])
"""


def test_instances_are_known_again_in_another_process(tmp_path):
    def run(*names):
        return subprocess.check_output([sys.executable, "-c", RESUMING, tmp_path, *names], text=True).splitlines()

    assert run("ann", "ann") == ["paid ann", "paid ann", "['ann', 'ann']"]
    assert run("ann", "ann", "bob") == ["paid bob", "['ann', 'ann', 'bob']"]


@pytest.mark.parametrize("how", [{}, {"run": "r"}, {"key": "k"}])
def test_after_a_time_out_a_charge_is_not_made_again_until_it_is_settled(flow, how):
    def charge(amount):
        valve(amount)
        raise TimeoutError("no answer")

    def tool(memory):
        return memory.tool(charge).with_key(how["key"]) if "key" in how else memory.tool(charge)

    memory = Memory(flow, run=how.get("run"))
    with pytest.raises(TimeoutError):
        tool(memory)(5)
    assert "outcome unknown" in memory.context().text
    memory.add(user("Well?"))
    for retrying in (Memory(flow, run=how.get("run")), memory):
        with pytest.raises(OutcomeUnknown) as raised:
            tool(retrying)(5)
    memory.settle(raised.value.call_id, output="RC-1001")
    assert tool(memory)(5) == "RC-1001" and DONE == [5]
    assert "RC-1001" in memory.context().text and "outcome unknown" not in memory.context().text


@pytest.mark.parametrize("run", [None, "r"])
def test_a_settled_output_does_not_answer_a_call_that_other_actions_have_followed(flow, run):
    memory = Memory(flow, run=run)

    @memory.tool
    def move(position):
        output = valve(position)
        if len(DONE) == 1:
            raise TimeoutError
        return output

    with pytest.raises(TimeoutError):
        move("open")
    memory.settle(memory.calls()[0].id, output="open #1")
    move("closed")
    with pytest.raises(RepeatedCall, match=r"settled.*with_key"):
        move("open")
    if run:  # a resumed run makes the calls in their order again
        resumed = Memory(flow, run=run).tool(name="move")(valve)
        assert [resumed(position) for position in ("open", "closed", "open")] == ["open #1", "closed #2", "open #3"]


def test_a_lost_answer_counts_after_a_refused_connection(memory):
    def with_fallback():
        try:
            raise ConnectionRefusedError
        except OSError:
            raise httpx.RemoteProtocolError("Server disconnected without sending a response.")  # noqa: B904

    with pytest.raises(httpx.RemoteProtocolError):
        memory.tool(with_fallback)()
    assert memory.calls()[0].status == "outcome unknown"


def test_instances_on_different_flows_are_told_apart(flow):
    def pay(name):
        return Memory(flow, run="r").tool(Account(flow.replica.flow(name)).pay)(5)

    assert pay("ann") == pay("ann")
    with pytest.raises(AmbiguousCall):
        pay("bob")


def test_a_retry_gets_the_output_that_another_memory_has_settled(flow):
    @Memory(flow).tool
    def charge():
        valve("charged")
        raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        charge()
    operator = Memory(flow)
    operator.settle(operator.calls()[0].id, output="RC-1001")
    assert charge() == "RC-1001" and DONE == ["charged"]


def with_urllib(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b"", timeout=0.1)


def with_httpx(url):
    with httpx.Client(trust_env=False, verify=False, timeout=0.1) as client:
        client.post(url).raise_for_status()


@pytest.mark.parametrize("post", [with_urllib, with_httpx])
@pytest.mark.parametrize(
    ("server", "status"),
    [
        ("is silent", "outcome unknown"),
        (b"", "outcome unknown"),
        (b"HTTP/1.0 504 Gateway Timeout\r\n\r\n", "outcome unknown"),
        (b"HTTP/1.0 402 Payment Required\r\n\r\n", "error"),
        ("refuses", "error"),
    ],
)
def test_real_clients_failures_are_told_apart(memory, post, server, status):
    def answer():
        connection, _ = listener.accept()
        with connection, suppress(OSError):
            connection.recv(65536)
            connection.sendall(server)

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if server != "refuses":
            listener.listen()
        if isinstance(server, bytes):
            threading.Thread(target=answer, daemon=True).start()
        with pytest.raises((OSError, httpx.HTTPError)):
            memory.tool(post)(f"http://127.0.0.1:{listener.getsockname()[1]}/")
    assert [call.status for call in memory.calls()] == [status]


def test_a_time_out_counts_through_a_wrapper_but_not_from_the_callers_own_handler(memory):
    def wrapped():
        raise RuntimeError("the payment failed") from ConnectionResetError()

    def declined():
        raise LookupError("declined")

    with pytest.raises(RuntimeError):
        memory.tool(wrapped)()
    try:
        raise TimeoutError
    except TimeoutError:
        with pytest.raises(LookupError):
            memory.tool(declined)()
    assert [call.status for call in memory.calls()] == ["outcome unknown", "error"]


def test_a_cancelled_call_is_unknown_only_if_it_had_begun(memory):
    async def main():
        began = asyncio.Event()

        @memory.tool
        async def charge():
            began.set()
            await asyncio.sleep(60)

        for waiting in (lambda: asyncio.sleep(0), began.wait):
            task = asyncio.create_task(charge())
            await waiting()
            task.cancel()
            await asyncio.wait([task])
        with pytest.raises(OutcomeUnknown):
            await charge()

    asyncio.run(main())
    assert [call.status for call in memory.calls()] == ["error", "outcome unknown"]


def test_memories_that_race_for_a_key_act_once(flow):
    ready = threading.Barrier(4)

    def race(_):
        tool = Memory(flow).tool(valve)
        for key in map(str, range(10)):
            ready.wait()
            with suppress(OutcomeUnknown):
                tool.with_key(key)(key)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(race, range(4)))
    assert list("0123456789") == DONE


def test_names_of_runs_and_keys_have_a_limit(flow):
    for attempt in (lambda: Memory(flow, run="x" * 513), lambda: Memory(flow).tool(valve).with_key("x" * 513)):
        with pytest.raises(LimitExceeded, match="512"):
            attempt()


@pytest.fixture
def released(tmp_path):
    with Replica(shutil.copytree(Path(__file__).parents[1] / "frozen/format-1/plain", tmp_path / "plain")) as replica:
        yield replica.flow("memory")


def test_the_first_releases_calls_are_a_run_of_their_own(released):
    for _ in range(2):
        assert frozen_charge(Memory(released, run="0.1"), pytest.fail) == {"receipt": "RC-1001"}
    released.erase("visa")
    with pytest.raises(OutputErased):
        frozen_charge(Memory(released, run="0.1"), pytest.fail)


def test_a_key_of_the_first_release_does_not_act_again_once_its_hash_is_erased(released):
    """The frozen call is filed under a key as that release would have done it."""
    (hashed,) = released.get()["memory"]["_calls"].values()
    slot = hashlib.sha256(b"list('charge','order-7')").hexdigest()[:24]
    released.update({("memory", "_keyed", slot): Append(*hashed)})
    released.erase("visa"), released.erase(path=("memory", "_keyed", slot))
    memory = Memory(released)
    charge = memory.tool(name="charge")(valve).with_key("order-7")
    with pytest.raises(OutputErased) as raised:
        charge("visa")
    memory.settle(raised.value.call_id, error="refunded")
    assert charge("visa") == charge("visa") == "visa #1"


@pytest.mark.parametrize("said", [[], [user("Pay again.")]])
def test_the_first_releases_last_action_is_resumed_at_most_once(released, caplog, said):
    Memory(released).extend(said)
    if not said:
        assert frozen_charge(Memory(released), pytest.fail) == {"receipt": "RC-1001"} and "0.1" in caplog.text
    assert frozen_charge(Memory(released), lambda: "new") == "new"
