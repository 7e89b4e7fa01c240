"""Devices write without pause while real processes are killed and real connections go bad. Nothing may be lost."""

import random
import shutil
import signal

import pytest
from process_fleet import ProcessFleet, flowstate, health
from servers import NatsServer, wait_until

from flowstate.cloud import Aggregator
from flowstate.edge import NetworkError, Replica


@pytest.fixture
def fleet(tmp_path):
    with ProcessFleet(tmp_path) as fleet:
        yield fleet.open()


@pytest.fixture
def busy(fleet):
    fleet.write("a"), fleet.write("b")
    fleet.let_sync()
    return fleet


def test_each_part_is_killed_in_turn_and_then_all_at_once(busy):
    busy.broker.kill()
    busy.let_write()
    assert health(busy.services[-1].address)[0] == 503
    busy.broker.start()
    busy.let_sync()

    busy.services[-1].kill()
    busy.let_write()
    busy.serve()
    busy.let_sync()

    busy.writers[0].kill()
    busy.write("a")
    busy.let_sync()

    for part in [busy.broker, busy.services[-1], *busy.running()]:
        part.kill()
    busy.write("a"), busy.write("b")
    busy.let_write()
    busy.broker.start()
    busy.serve()
    busy.check_nothing_is_lost()


def test_the_link_is_cut_stalled_throttled_and_forgotten(busy):
    for fault in (busy.proxy.cut, busy.proxy.stall):
        fault()
        busy.let_write(15)
        busy.proxy.heal()
        busy.let_sync()
    busy.proxy.throttle(20_000)
    busy.let_sync()
    busy.proxy.heal()
    busy.proxy.forget()
    busy.let_sync()
    busy.check_nothing_is_lost()


def test_the_broker_is_replaced_by_one_at_another_address(busy):
    replacement = busy.enter_context(NatsServer())
    busy.broker.kill()
    busy.let_write()
    busy.services[-1].process.terminate()
    assert busy.services[-1].process.wait(30) == 0
    busy.proxy.target_port = replacement.port
    busy.serve("--nats", replacement.url)
    busy.check_nothing_is_lost()


def test_a_second_aggregator_on_the_folder_takes_over(busy):
    busy.serve()
    busy.let_write(20)
    busy.services[0].kill()
    busy.check_nothing_is_lost()


@pytest.mark.parametrize("loss", ["restored", "emptied"])
def test_idle_live_devices_refill_an_aggregator_that_lost_what_it_had_acknowledged(busy, loss):
    busy.services[-1].kill()
    backup = shutil.copytree(busy.cloud, busy.root / "backup")
    busy.serve()
    busy.let_write()
    busy.stop_writing()
    with Replica(busy.root / "a") as a:
        a.start_sync()
        a.sync()
        items = len(a.flow("shared").get()["items"])
        busy.services[-1].kill()
        for file in busy.cloud.glob("flowstate.db*"):
            file.unlink()
        if loss == "restored":
            shutil.copytree(backup, busy.cloud, dirs_exist_ok=True)
        busy.serve()
        with Aggregator(busy.cloud) as cloud:
            assert cloud.restore_status()
            cloud.confirm_restore()
            busy.token = cloud.invite(uses=10)
        watcher = busy.join("watcher")
        flow = watcher.flow("shared")
        watcher.start_sync()
        wait_until(lambda: flow.peek().get("count") == items, 40, "a to refill the aggregator, b's writes too")
    busy.check_nothing_is_lost()


def test_a_large_value_crosses_a_slow_link_that_is_cut_midway_without_starting_again(fleet):
    scan = random.Random(1).randbytes(1_500_000)
    a, b = fleet.join("a"), fleet.join("b")
    a.flow("map").update({"scan": scan})
    fleet.proxy.throttle(600_000)
    a.start_sync()
    wait_until(lambda: fleet.proxy.bytes_up > 1_000_000, 60)
    fleet.proxy.cut()
    wait_until(lambda: a.status().last_error)
    fleet.proxy.heal()
    a.sync(timeout=60)
    assert fleet.proxy.bytes_up < len(scan) * 1.4
    flow = b.flow("map")
    b.sync()
    assert flow.get()["scan"] == scan


def test_a_black_hole_hangs_neither_writes_nor_sync_nor_close(fleet):
    a = fleet.join("a")
    a.start_sync()
    a.sync()
    fleet.proxy.stall()
    for seed in range(4):
        a.flow("map").update({"scan": random.Random(seed).randbytes(500_000)})
    with pytest.raises(NetworkError):
        a.sync(timeout=0.5)
    assert a.status().unacknowledged == {"map": 4}
    a.close()
    fleet.proxy.heal()
    flowstate("sync", fleet.root / "a")
    with Replica(fleet.root / "a") as a:
        assert not any(a.status().unacknowledged.values())


def test_a_frozen_aggregator_answers_late_and_nothing_is_applied_twice(busy):
    process = busy.services[-1].process
    process.send_signal(signal.SIGSTOP)
    busy.let_write(100)
    process.send_signal(signal.SIGCONT)
    busy.check_nothing_is_lost()
