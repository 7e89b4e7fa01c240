import random

import pytest
from rpds import HashTrieSet

from flowstate.proto.identity import Certificate
from flowstate.proto.names import FLEET_FLOW
from flowstate.sync.protocol.listeners import LEASE_S, Listener, Listeners
from flowstate.sync.protocol.scopes import Scope

FLOWS = ["a", "a/1", "a/12", "ab", "b/1", "b/[x]", "é", FLEET_FLOW]
PATTERNS = ["*", "a*", "a/?", "a/1", "[ab]/1", "b/[[]*", "*1", "é*"]


def listener(number, names, patterns, allowed=("*",), now=0.0):
    certificate = Certificate(1, "", b"%d" % number, tuple(allowed), (), (), b"")
    return Listener(certificate, b"link", Scope(HashTrieSet(names), tuple(patterns)), now)


@pytest.mark.parametrize("seed", range(5))
def test_it_tells_those_that_a_search_of_everyone_would(seed):
    rng, table, everyone, now = random.Random(seed), Listeners(most_filed_names=2), {}, 0.0
    for _ in range(400):
        now += rng.random() * 10
        names, patterns = rng.sample(FLOWS, rng.randrange(4)), rng.sample(PATTERNS, rng.randrange(2))
        one = listener(rng.randrange(30), names, patterns, rng.sample(PATTERNS, 2), now)
        table.listen(one)
        everyone[one.certificate.key] = one
        flows = rng.sample(FLOWS, 3)
        wanted = {
            key: moved
            for key, one in everyone.items()
            if now - one.heard_at <= LEASE_S
            and (moved := [flow for flow in flows if one.scope.covers(flow) and one.certificate.may_read(flow)])
        }
        assert {one.certificate.key: moved for one, moved in table.to_tell(flows, now)} == wanted
    table.expire(now + LEASE_S + 1)
    assert not (len(table) or table.heard or any(map(table.at_most, FLOWS)))


def test_a_commit_looks_only_at_its_audience_and_the_table_is_bounded():
    table = Listeners(most=900)
    for number in range(1000):
        table.listen(listener(number, [f"device/{number}"], ["*"], [f"device/{number}", f"site/{number // 10}/*"]))
    assert (len(table), table.at_most("device/999"), table.at_most("site/50/map")) == (900, 1, 10)


def test_a_device_is_handed_over_only_to_one_that_knows_as_much_and_spoke_later():
    table, key = Listeners(), (b"1", b"link")
    table.listen(listener(1, ["a", "b"], []))
    table.hand_over(key, 2)
    table.heard.clear()
    table.hand_over(key, 1)
    assert len(table) == 1
    table.hand_over(key, 2)
    assert len(table) == 0
