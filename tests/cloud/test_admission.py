"""Whose allowance a message spends, and how much of it there is."""

import random

import inside
import pytest
from members import Member

from flowstate.cloud import Aggregator
from flowstate.cloud.gate import BURST_S, REFUSALS_PER_S, STRANGERS, Gate, RateLimit
from flowstate.proto.errors import ForgedMessage, InvalidValue, MalformedMessage, ReplayedMessage
from flowstate.proto.messages import MessageKind


@pytest.fixture
def cloud(tmp_path):
    with Aggregator.create(tmp_path, "nats://127.0.0.1:1", durability="normal") as cloud:
        yield cloud


@pytest.fixture
def gate(cloud):
    return Gate(bytes.fromhex(cloud.fleet))


def test_only_a_members_own_fresh_message_is_put_down_to_it(cloud, gate):
    member, stranger = Member(cloud).enrol("a"), Member(cloud)
    data = member.compare()
    assert gate.open(data).account == member.key
    with pytest.raises(ReplayedMessage):
        gate.open(data)
    stranger.certificate = member.certificate
    assert gate.open(stranger.compare()).account == STRANGERS
    stranger.key = member.key
    with pytest.raises(ForgedMessage):
        gate.open(stranger.compare())
    with pytest.raises(MalformedMessage):
        gate.open(member.request(MessageKind.NOTICE, []))


def test_an_enrolment_is_put_down_to_its_invitation(tmp_path, cloud, gate):
    token = cloud.invite(uses=2)
    first, second, other = (gate.open(Member(cloud).enrolment("a", t)).account for t in (token, token, cloud.invite()))
    assert first == second and len({first, other, STRANGERS}) == 3
    with Aggregator.create(tmp_path / "other", "nats://127.0.0.1:1") as foreign:
        assert gate.open(Member(cloud).enrolment("a", foreign.invite())).account == STRANGERS


def test_strangers_cannot_make_it_forget_a_request_and_its_memory_is_bounded(cloud):
    gate = Gate(bytes.fromhex(cloud.fleet), remembered_requests=4)
    member, stranger = Member(cloud).enrol("a"), Member(cloud)
    gate.open(data := member.compare())
    for sender, count in [(stranger, 20), (member, 4)]:
        for _ in range(count):
            gate.open(sender.compare())
        with pytest.raises(ReplayedMessage):
            gate.open(data)
    for _ in range(4):
        gate.open(member.compare())
    assert gate.open(data).account == member.key


@pytest.mark.parametrize("seed", range(5))
def test_the_limit_agrees_with_plain_token_buckets(seed):
    rng, rates = random.Random(seed), (10, 200_000)
    limit, now, refused = RateLimit(*rates), 0.0, 0
    buckets = {bytes([n]): ([rate * BURST_S for rate in rates], 0.0) for n in range(3)}
    for _ in range(3000):
        now += rng.choices([rng.random() / 50, 3], [300, 1])[0]
        account, size = rng.choice(list(buckets)), rng.choice([100, 100, 100, 100_000])
        held, then = buckets[account]
        held = [min(rate * BURST_S, one + rate * (now - then)) for rate, one in zip(rates, held, strict=True)]
        wait_s = max(0, (1 - held[0]) / rates[0], (size - held[1]) / rates[1])
        assert limit.spend(account, size, now) == pytest.approx(wait_s, abs=1e-6)
        buckets[account] = held if wait_s else [held[0] - 1, held[1] - size], now
        refused += bool(wait_s)
    assert 0 < refused < 3000


def test_quiet_accounts_are_forgotten_and_a_flood_is_told_only_so_often():
    limit = RateLimit(100, 1 << 20)
    for number in range(10_000):
        limit.spend(b"%d" % number, 100, number / 100)
    assert 0 < inside.longest_collection(limit) <= 3
    told = sum(limit.may_tell(b"noisy", 1000.0) for _ in range(1000))
    assert told == pytest.approx(REFUSALS_PER_S * BURST_S, abs=1)


@pytest.mark.parametrize("rates", [(0, 1 << 20), (float("nan"), 1 << 20), (10, 1000)])
def test_a_limit_that_would_stop_all_sync_is_refused(rates):
    with pytest.raises(InvalidValue, match="at least"):
        RateLimit(*rates)
