"""Erasure across devices and the aggregator: who gets it, who may order it, and that nobody brings the data back."""

import os
import random
import shutil

import numpy as np
import pytest
from commands import run
from process_fleet import ProcessFleet
from servers import wait_until
from traces import amid_noise, marker, traces

from flowstate.cloud import Aggregator
from flowstate.edge import DELETE, Add, Append, Discard, NetworkError, Text


def level(*devices):
    for device in (*devices, *devices):
        device.sync()


def holding(rng, secret):
    """One of each way in which a record is stored."""
    return {
        "small": amid_noise(rng, secret, 200),
        "large": amid_noise(rng, secret, 200_000),
        "log": Append(secret, "kept"),
        ("users", secret): 1,
    }


LEFT = {"log": ["kept"], "users": {}}


def trip(holder):
    return holder.flow("trip").get().to_dict()


@pytest.mark.parametrize("eraser", ["author", "officer", "cloud"])
def test_it_reaches_a_device_that_was_away_and_one_that_joins_later(fleet, rng, eraser):
    secret = marker(rng)
    holders = {"author": fleet.device("author"), "officer": fleet.device("officer", may_erase=True)}
    away = fleet.device("away")
    away.follow("*")
    holders["officer"].follow("*")
    holders["author"].flow("trip").update(holding(rng, secret))
    level(*holders.values(), away)
    assert traces(fleet.folder / "away", secret)

    assert {**holders, "cloud": fleet.cloud}[eraser].flow("trip").erase(secret).refused == ()
    level(*holders.values())
    away.flow("trip").update({"log": Append("meanwhile")})
    late = fleet.device("late")
    late.follow("*")
    level(away, late, *holders.values())

    for holder in (*holders.values(), away, late, fleet.cloud):
        assert trip(holder) == {"log": ["kept", "meanwhile"], "users": {}}
        assert holder.verify() >= 3
    assert traces(fleet.folder, secret) == []


def test_what_is_erased_before_the_first_sync_never_leaves_the_device(fleet, rng):
    secret, device = marker(rng), fleet.device("one")
    device.flow("trip").update(holding(rng, secret))
    device.flow("trip").erase(secret)
    device.sync()
    assert trip(fleet.cloud) == LEFT
    assert sum(map(len, fleet.requests)) < 20_000
    assert traces(fleet.folder, secret) == []


def test_a_device_restored_from_an_old_backup_does_not_bring_it_back(fleet, rng, tmp_path_factory):
    secret, device, backup = marker(rng), fleet.device("one"), tmp_path_factory.mktemp("backup") / "one"
    device.flow("trip").update(holding(rng, secret))
    device.close()
    shutil.copytree(fleet.folder / "one", backup)  # which has yet to send it
    device = fleet.device("one", join=False)
    device.sync()
    fleet.cloud.flow("trip").erase(secret)
    device.close()
    shutil.rmtree(fleet.folder / "one")
    shutil.copytree(backup, fleet.folder / "one")

    restored = fleet.device("one", join=False)
    restored.sync()

    assert trip(restored) == trip(fleet.cloud) == LEFT
    assert traces(fleet.folder, secret) == []


def test_old_requests_that_arrive_again_do_not_bring_back_its_nodes_or_chunks(fleet, rng):
    secret, device = marker(rng), fleet.device("one")
    device.flow("trip").update(holding(rng, secret))
    device.sync()
    fleet.cloud.flow("trip").erase(secret)
    fleet.cloud.close()
    fleet.cloud = Aggregator(fleet.folder / "cloud")  # which has forgotten that it saw them
    for request in fleet.requests[1:]:
        assert fleet.cloud.internal.handle(request)
        assert traces(fleet.folder / "cloud", secret) == []
    assert trip(fleet.cloud) == LEFT


def test_a_value_that_had_half_arrived_goes_too(fleet, rng):
    secret, author, reader = marker(rng), fleet.device("author"), fleet.device("reader")
    author.flow("trip").update({"large": b"".join(amid_noise(rng, secret, 2000) for _ in range(300)), "n": 1})
    author.sync()
    reader.follow("*")
    start = len(fleet.replies)
    fleet.on_reply = lambda data: data if sum(map(len, fleet.replies[start:])) < 300_000 else b""
    with pytest.raises(NetworkError):
        reader.sync(timeout=20)
    assert traces(fleet.folder / "reader", secret)
    fleet.on_reply = lambda data: data

    author.flow("trip").erase(secret)
    level(author, reader)

    assert trip(reader) == {"n": 1}
    assert traces(fleet.folder, secret) == []


def test_it_reaches_history_that_was_packed(fleet, rng):
    secret, device = marker(rng), fleet.device("one")
    flow = device.flow("trip")
    for number in range(300):
        flow.update({"log": Append(secret if number % 50 == 7 else number)})
    device.sync()
    device.compact()
    assert device.host.database.value("SELECT count(*) FROM packs")
    flow.erase(secret)
    assert trip(device) == {"log": [number for number in range(300) if number % 50 != 7]}
    assert (traces(fleet.folder / "one", secret), device.verify()) == ([], 301)


def test_absent_values_are_fetched_to_be_searched_unless_they_are_numbers(fleet, rng):
    secret, author, reader = marker(rng), fleet.device("author"), fleet.device("reader", may_erase=True)
    cloud = np.frombuffer(rng.randbytes(1_000_000), "u1")
    author.flow("trip").update({"scan": amid_noise(rng, secret, 100_000), "cloud": cloud, "to": secret})
    author.sync()
    flow = reader.flow("trip", tensors="on-demand")
    reader.sync()
    fleet.on_reply = lambda data: b""
    offline = flow.erase(secret)
    assert ([record.path for record in offline.records], offline.unsearched) == ([("to",)], 1)
    fleet.on_reply, start = lambda data: data, len(fleet.replies)
    online = flow.erase(secret)
    assert ([record.path for record in online.records], online.unsearched) == ([("scan",)], 0)
    assert sum(map(len, fleet.replies[start:])) < 500_000
    level(reader, author)
    assert traces(fleet.folder, secret) == []


def test_a_device_erases_only_its_own_records_and_uncovers_none(fleet):
    one, two = fleet.device("one"), fleet.device("two")
    old = one.flow("trip").update({"user": {"card": "old"}, "by one": "ada@example.org"})
    two.follow("*")
    level(one, two)
    two.flow("trip").update({("user", "card"): "new", "by two": "ada@example.org"})

    by_text, by_path = two.flow("trip").erase("ada@example.org"), two.flow("trip").erase(path="user")
    level(two, one)

    assert [(record.path, record.author) for record in by_text.records] == [(("by two",), "two")]
    assert [(record.path, record.author) for record in by_text.refused] == [(("by one",), "one")]
    assert {record.node for record in by_path.refused} == {old}
    assert trip(one) == trip(two) == trip(fleet.cloud) == {"user": {}, "by one": "ada@example.org"}


def test_a_copy_written_while_away_needs_erasing_again(fleet, rng):
    secret, one, away = marker(rng), fleet.device("one"), fleet.device("away")
    one.flow("trip").update({"to": secret})
    away.follow("*")
    level(one, away)
    away.flow("trip").update({"copy": trip(away)["to"]})
    fleet.cloud.flow("trip").erase(secret)
    level(away, one)
    assert trip(one) == {"copy": secret}
    fleet.cloud.flow("trip").erase(secret)
    level(away, one)
    assert traces(fleet.folder, secret) == []


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLOWSTATE_TEST_SEEDS", 3))))
def test_concurrent_erasures_and_writes_end_alike_everywhere(fleet, seed):
    rng = random.Random(seed)
    secrets = [marker(rng) for _ in range(3)]
    devices = [fleet.device(f"device-{n}", may_erase=True) for n in range(3)]
    for _ in range(50):
        device, word, key = rng.choice(devices), rng.choice([*secrets, "plain"]), rng.choice("ab")
        flow, chance = device.flow("trip"), rng.random()
        if chance < 0.25:
            device.sync()
        elif chance < 0.37:
            flow.erase(rng.choice(secrets))
        elif chance < 0.42 and flow.history():
            flow.rewind(rng.choice(flow.history()).id)
        else:
            changes = [
                {key: rng.choice([word, {word: 1, "x": word}, DELETE, amid_noise(rng, word, 20_000)])},
                {"log": Append(word), "seen": Add(word)},
                {"note": Text(f"{flow.get().get('note', '')} {word}")},
            ]
            flow.update(rng.choice(changes) | rng.choice(changes))
    level(*devices)
    for device, secret in zip(devices, secrets, strict=True):
        device.flow("trip").erase(secret)
    level(*devices)

    def everything(holder):
        flow = holder.flow("trip")
        states = [flow.get(node.id).to_dict() for node in flow.history()]
        return holder.verify(), trip(holder), states, [node.erased for node in flow.history()]

    assert [everything(device) for device in devices] == [everything(fleet.cloud)] * 3
    assert [traces(fleet.folder, secret) for secret in secrets] == [[], [], []]


def test_the_command_on_a_running_aggregator_reaches_a_live_device(tmp_path, rng):
    secret = marker(rng)
    with ProcessFleet(tmp_path) as fleet:
        device = fleet.open().join("one")
        device.flow("trip").update(holding(rng, secret))
        device.sync()
        device.start_sync()
        assert traces(fleet.cloud, secret)

        run("erase", fleet.cloud, "trip", "--text", secret)

        wait_until(lambda: trip(device) == LEFT, 60)
        device.sync()
        assert traces(tmp_path, secret) == []  # the service's log too


@pytest.mark.parametrize("what", [{"text": "example.org"}, {"path": "guests"}, {"everything": True}])
def test_an_element_that_may_not_be_erased_stays_discarded(fleet, what):
    one, two = fleet.device("one"), fleet.device("two")
    one.flow("trip").update({"guests": Add("ada@example.org", "kept")})
    two.follow("*")
    level(one, two)
    two.flow("trip").update({"guests": Add("bob@example.org")})
    two.flow("trip").update({"guests": Discard("ada@example.org", "bob@example.org")})
    assert len(two.flow("trip").erase(**what).records) == 2
    level(two, one)
    assert trip(one) == trip(two) == {"guests": {"kept"}}
