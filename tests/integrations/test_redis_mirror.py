"""The mirror, on a real Redis."""

import json
import os
import random
import shutil
import threading
import traceback
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from postgres import PostgresServer
from programs import program
from redis_server import RedisServer
from servers import free_port, wait_until
from shared_fleet import SharedFleet

from flowstate.audit import from_json
from flowstate.cloud import backup, postgres_schema
from flowstate.edge import DELETE, Append, Increment, InvalidValue, NetworkError, UsageError
from flowstate.integrations.redis import Mirror

PASSWORD = "tr0ub4dor"


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def fleet(tmp_path):
    with SharedFleet(tmp_path, None) as fleet:
        fleet.robot = fleet.device("robot", may_erase=True)
        yield fleet


def write(fleet, name, delta):
    fleet.robot.flow(name).update(delta)
    fleet.robot.sync()


def documents(redis, prefix="flowstate:"):
    return {name: json.loads(text) for name, text in redis.client.hgetall(f"{prefix}flows").items()}


def mirrored(redis):
    return {name: from_json(document["values"]) for name, document in documents(redis).items()}


def present(aggregator):
    return {name: aggregator.flow(name).get().to_dict() for name in aggregator.flows()}


class Interrupted:
    """An aggregator that calls `action` just after the mirror has opened its nth flow."""

    def __init__(self, aggregator, nth, action):
        self._aggregator, self._left, self._action = aggregator, nth, action

    def __getattr__(self, name):
        return getattr(self._aggregator, name)

    def flow(self, name, **options):
        flow, self._left = self._aggregator.flow(name, **options), self._left - 1
        if self._left == 0:
            flow.get = lambda state=flow.get(): self._action() and state  # noqa: B008
        return flow


@contextmanager
def running(mirror):
    stop = threading.Event()
    thread = threading.Thread(target=mirror.run, args=[stop])
    thread.start()
    try:
        yield
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()


def test_a_state_is_json_with_its_conflicts_and_a_name_stays_text(fleet, redis):
    name, other = "cell 7/{é}", fleet.device("other")
    write(fleet, name, {"battery": 0.5, "pose": {"x": 1}, "door": "open", "gap": float("nan"), "v": np.ones(2)})
    other.flow(name).update({"door": "shut"})
    other.sync()
    with Mirror(fleet.first, redis.url) as mirror:
        assert mirror.catch_up() == 1
    state = fleet.first.flow(name).get()
    values = {"battery": 0.5, "pose": {"x": 1}, "door": state["door"], "gap": {"$float": "nan"}}
    values["v"] = {"$array": {"dtype": "<f8", "shape": [2], "data": [1.0, 1.0]}}
    assert documents(redis) == {name: {"state": state.id, "values": values, "conflicts": [["door"]], "omitted": {}}}


def test_a_new_mirror_goes_on_from_the_cursor_and_writes_only_what_changed(fleet, redis):
    for name in "abc":
        write(fleet, name, {"n": 1})
    assert Mirror(fleet.first, redis.url).catch_up() == 3
    assert json.loads(redis.client.get("flowstate:cursor"))["cursor"] == fleet.first.changes()[-1].cursor
    assert Mirror(fleet.second, redis.url).catch_up() == 0
    write(fleet, "b", {"n": 2})
    assert Mirror(fleet.second, redis.url).catch_up() == 1
    assert mirrored(redis) == {"a": {"n": 1}, "b": {"n": 2}, "c": {"n": 1}}


def test_what_is_too_large_is_named_and_the_rest_is_mirrored(fleet, redis):
    large = {"scan": np.zeros(300_000, "u1"), "log": Append(*["x" * 999] * 300), "deep": {"text": "é" * 100_000}}
    write(fleet, "a", {**large, "short": Append(*range(1000)), "battery": 20})
    Mirror(fleet.first, redis.url).catch_up()
    assert documents(redis)["a"]["omitted"] == dict.fromkeys(large, "too large")
    assert mirrored(redis) == {"a": {"short": list(range(1000)), "battery": 20}}


def test_an_array_that_comes_after_its_node_is_mirrored_when_it_is_there(fleet, redis):
    scan, mirror, handle = np.random.default_rng(1).random(5000), Mirror(fleet.first, redis.url), fleet.handle
    seen = []

    def look_after_each_request(request):
        replies = handle(request)
        mirror.catch_up()
        seen.append(documents(redis).get("a", {}).get("omitted"))
        return replies

    fleet.handle = look_after_each_request
    write(fleet, "a", {"scan": scan})
    assert {"scan": "not here yet"} in seen and seen[-1] == {}
    assert np.array_equal(mirrored(redis)["a"]["scan"], scan)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_it_equals_the_aggregator_whatever_happens_on_either_side(tmp_path, redis, kind, monkeypatch):
    monkeypatch.setattr(postgres_schema, "PARTITIONS", 2)
    with ExitStack() as stack:
        database = stack.enter_context(PostgresServer()).url if kind == "postgres" else None
        fleet = stack.enter_context(SharedFleet(tmp_path, database))
        fleet.robot, rng = fleet.device("robot", may_erase=True), random.Random(1)
        mirrors = [Mirror(aggregator, redis.url) for aggregator in fleet.serving]
        for step in range(18 * int(os.environ.get("FLOWSTATE_TEST_SEEDS", 1))):
            name = rng.choice("abcd")
            write(fleet, name, {rng.choice("xy"): rng.choice([step, DELETE]), "n": Increment()})
            match rng.randrange(8):
                case 0:
                    fleet.robot.flow(name).erase(path="x")
                case 1:
                    fleet.first.delete_flows(name)
                case 2:
                    redis.client.flushall()
                case 3:
                    redis.client.delete(rng.choice(["flowstate:flows", "flowstate:cursor"]))
            fleet.robot.sync()
            if rng.random() < 0.6:
                rng.choice(mirrors).catch_up()
                assert mirrored(redis) == present(fleet.first)


def test_a_running_mirror_removes_what_is_erased_or_deleted_and_outlives_redis(fleet, redis, caplog):
    write(fleet, "a", {"pin": "493817", "n": 1})
    write(fleet, "b", {"n": 2})
    with running(Mirror(fleet.second, redis.url)):
        wait_until(lambda: len(mirrored(redis)) == 2)
        fleet.robot.flow("a").erase("493817")
        fleet.robot.sync()
        fleet.first.delete_flows("b")
        wait_until(lambda: mirrored(redis) == {"a": {"n": 1}})
        redis.kill()
        wait_until(lambda: "trying again" in caplog.text)
        redis.start()
        wait_until(lambda: mirrored(redis) == {"a": {"n": 1}})


def test_redis_is_emptied_in_the_middle_of_a_step(fleet, redis):
    for name in "ab":
        write(fleet, name, {"n": 1})
    mirror = Mirror(Interrupted(fleet.first, 3, redis.client.flushall), redis.url)
    mirror.catch_up()
    write(fleet, "a", {"n": 2})
    mirror.catch_up()
    assert mirrored(redis) == {"a": {"n": 2}, "b": {"n": 1}}


def test_a_slow_mirror_does_not_write_back_what_another_has_removed(fleet, redis):
    write(fleet, "a", {"pin": "493817"})

    def overtake():
        fleet.robot.flow("a").erase("493817")
        fleet.robot.sync()
        return Mirror(fleet.second, redis.url).catch_up()

    assert Mirror(Interrupted(fleet.first, 1, overtake), redis.url).catch_up() == 0
    assert mirrored(redis) == {"a": {}}


def test_it_is_killed_between_two_transactions_of_one_step(fleet, redis):
    for number in range(24):
        fleet.robot.flow(f"robot-{number:02}").update({"notes": "x" * 250_000, "n": number})
    fleet.robot.sync()
    source = """
        from flowstate.cloud import Aggregator
        from flowstate.integrations.redis import Mirror

        class Dying(Aggregator):
            def flow(self, name, **options):
                return os.kill(os.getpid(), 9) if name == "robot-20" else super().flow(name, **options)

        Mirror(Dying(sys.argv[1]), sys.argv[2]).run()
    """
    with program(source, fleet.folder, redis.url) as process:
        assert process.wait(60) == -9
    assert 0 < len(mirrored(redis)) < 24
    Mirror(fleet.first, redis.url).catch_up()
    assert mirrored(redis) == present(fleet.first)


@pytest.mark.parametrize("sees_the_hold", [True, False])
def test_after_a_restore_it_hands_nothing_out_and_then_shows_what_the_aggregator_has(fleet, redis, sees_the_hold):
    write(fleet, "a", {"n": 1})
    backup(fleet.first, fleet.root / "copy")
    write(fleet, "a", {"n": 2})
    write(fleet, "later", {"n": 3})
    Mirror(fleet.first, redis.url).catch_up()
    restored = fleet.open(fleet.root / "copy")
    mirror = Mirror(restored, redis.url)
    if sees_the_hold:
        assert mirror.catch_up() == 0 and redis.client.keys() == []
    restored.confirm_restore()
    mirror.catch_up()
    assert mirrored(redis) == {"a": {"n": 1}}


def test_it_stops_when_its_database_is_replaced_under_it(fleet, redis):
    mirror = Mirror(fleet.first, redis.url)
    backup(fleet.first, fleet.root / "copy")
    shutil.move(fleet.root / "copy" / "flowstate.db", fleet.folder / "flowstate.db")
    with pytest.raises(UsageError, match="was replaced: start the mirror again"):
        mirror.run()


def test_two_fleets_need_two_prefixes(fleet, redis, tmp_path):
    write(fleet, "a", {"n": 1})
    Mirror(fleet.first, redis.url).catch_up()
    with SharedFleet(tmp_path / "other", None) as other:
        with pytest.raises(UsageError, match="not this fleet's"):
            Mirror(other.first, redis.url)
        Mirror(other.first, redis.url, prefix="other:").catch_up()
    assert mirrored(redis) == {"a": {"n": 1}}


def test_no_error_tells_the_password(fleet, monkeypatch):
    write(fleet, "a", {"n": 1})
    with RedisServer(PASSWORD) as redis:
        here = f"127.0.0.1:{redis.port}"
        for url, kind, cause in [
            (f"redis://:{PASSWORD}@127.0.0.1:{free_port()}", NetworkError, "127.0.0.1.*refused"),
            (f"redis://:{PASSWORD}x@{here}", UsageError, "refused the login"),
            (f"redis://nobody:{PASSWORD}@{here}", UsageError, "refused the login"),
            (f"redis://{here}", UsageError, "refused the login"),
            (f"redis://{here}/99?password={PASSWORD}", NetworkError, "out of range"),
            (f"redis://127.0.0.1:{PASSWORD}", InvalidValue, "must be redis://"),
            (f"redis://{here}?{PASSWORD}=1", InvalidValue, "must be redis://"),
            (f"http://:{PASSWORD}@{here}", InvalidValue, "must be redis://"),
            *((f"redis://{here}{mark}{PASSWORD}@{here}", InvalidValue, "Percent-encode") for mark in "/?#"),
        ]:
            with pytest.raises(kind, match=cause) as caught:
                Mirror(fleet.first, url)
            assert PASSWORD not in "".join(traceback.format_exception(caught.value)) and not caught.value.__context__
        monkeypatch.setenv("FLOWSTATE_REDIS_PASSWORD", PASSWORD)
        Mirror(fleet.first, redis.url).catch_up()
        assert mirrored(redis) == {"a": {"n": 1}}
