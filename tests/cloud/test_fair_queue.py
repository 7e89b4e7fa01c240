"""The queue in virtual time."""

import random
from collections import Counter

import inside
import pytest

from flowstate.cloud.gate import Request
from flowstate.cloud.serving import fair_queue
from flowstate.cloud.serving.fair_queue import FairQueue
from flowstate.proto.messages import Message


def request(account, link=0, size_bytes=100, attempt=0):
    key = str(account).encode()
    return Request(Message(4, key, b"", b"%8d" % link, b"%d" % attempt, b"", b""), key, account, size_bytes)


def keep_busy(queue, costs, turns, links=None):
    """Every link asks again as soon as it is answered. Returns the time that each account had."""
    for account in costs:
        for link in range((links or {}).get(account, 1)):
            queue.put(request(account, link), 0)
    had = Counter()
    for _ in range(turns):
        taken = queue.take().request
        queue.done(costs[taken.name])
        had[taken.name] += costs[taken.name]
        assert queue.put(taken, 0)
    return had


def test_accounts_get_equal_time_whatever_their_requests_cost_and_however_many_links_they_have():
    costs = {"quiet": 0.002, "other": 0.003, "costly": 0.015, "cloned": 0.002}
    had = keep_busy(FairQueue(), costs, 5000, links={"cloned": 8})
    assert max(had.values()) < 1.05 * min(had.values()) and len(had) == 4


def test_a_newcomer_waits_at_most_a_round_and_has_saved_little_up():
    queue = FairQueue()
    keep_busy(queue, dict.fromkeys("abc", 0.01), 1000)
    assert keep_busy(queue, dict.fromkeys("abcd", 0.01), 4)["d"] > 0
    assert keep_busy(queue, dict.fromkeys("abcd", 0.01), 400)["d"] == pytest.approx(1, abs=0.08)


def test_a_stall_of_the_database_does_not_starve_whoever_was_in_hand():
    queue = FairQueue()
    queue.put(request("unlucky"), 0)
    queue.put(request("other"), 0)
    assert queue.take().request.name == "unlucky"
    queue.done(600)
    assert keep_busy(queue, {"unlucky": 0.005, "other": 0.005}, 100)["unlucky"] > 0


def test_a_window_is_answered_in_order_and_takes_turns_with_other_devices():
    queue, order = FairQueue(), []
    for one in [request("a", attempt=0), request("a", attempt=1), request("a", attempt=2), request("b")]:
        assert queue.put(one, 0)
    while waiting := queue.take():
        order.append(waiting.request.name + waiting.request.message.request.decode())
        queue.done(0.01)
    assert (order, queue.size_bytes) == (["a0", "b0", "a1", "a2"], 0)


@pytest.mark.parametrize("size_bytes", [100, 200_000])
def test_full_windows_leave_room_for_another_devices_first_request(size_bytes):
    queue = FairQueue()
    assert sum(queue.put(request(n % 20, size_bytes=size_bytes), 0) for n in range(2000)) <= 200
    assert queue.put(request("late", size_bytes=size_bytes), 0)


def test_it_is_bounded_in_bytes_for_each_account_and_in_time():
    queue = FairQueue()
    assert sum(queue.put(request(n, size_bytes=1 << 20), 0) for n in range(100)) == fair_queue.MAX_BYTES >> 20
    queue = FairQueue()
    assert sum(queue.put(request("noisy", link), 0) for link in range(100)) == fair_queue.MAX_PER_ACCOUNT
    assert queue.put(request("quiet"), 0)
    for cost_s, most in [(0.01, 100), (5, fair_queue.MIN_REQUESTS), (0, fair_queue.MAX_REQUESTS)]:
        queue = FairQueue()
        keep_busy(queue, {"a": cost_s}, 500)
        for number in range(10_000):
            queue.put(request(number), 0)
        assert len(queue) == pytest.approx(most, abs=1)


def test_those_turned_away_are_spread_out_at_the_pace_of_the_worker():
    queue = FairQueue()
    keep_busy(queue, {"noisy": 0.01}, 500)
    waits = [queue.reserve(b"%d" % number, 50.0) for number in range(1000)]
    assert waits == sorted(waits) and waits[-1] - waits[0] == pytest.approx(10, rel=0.01)
    assert max(queue.reserve(b"noisy", 50.0) for _ in range(10_000)) < 0.1
    assert queue.reserve(b"next", 50.0) == pytest.approx(waits[-1] + 0.01)
    assert max(queue.reserve(b"%d" % number, 50.0) for number in range(10_000)) == fair_queue.MAX_RETRY_S


def test_under_lasting_overload_nobody_stays_out_by_bad_luck():
    queue, rng, refusals, worst = FairQueue(), random.Random(1), Counter(), 0
    for attempt in range(20_000):  # four times what the worker can do
        one = request(rng.randrange(1000))
        if queue.put(one, 0):
            refusals[one.name] = 0
        else:
            queue.reserve(one.account, 0)
            refusals[one.name] += 1
            worst = max(worst, refusals[one.name])
        if attempt % 4 == 0 and queue.take():
            queue.done(0.01)
    assert 3 <= worst <= 8  # a lottery would refuse some device about 30 times in a row


def test_it_forgets_accounts_that_have_gone():
    queue = FairQueue()
    for number in range(30_000):
        queue.put(request(number), 0)
        queue.take()
        queue.done(0.001)
    assert 0 < inside.longest_collection(queue) <= fair_queue.MAX_REQUESTS
