import json
import random
import threading

import pytest

from flowstate.cloud.broker.roster import INVITATION_GRACE_S, RECOVERY_S, Roster, start_roster, update_roster
from flowstate.cloud.membership import Logins
from flowstate.proto.errors import Corrupted, UpgradeRequired

KEYS = [bytes([number]) * 32 for number in range(12)]


def logins(devices=(), invitations=(), revoked=()):
    return Logins(devices=frozenset(devices), invitations=frozenset(invitations), revoked=frozenset(revoked))


@pytest.mark.parametrize("seed", range(3))
def test_whatever_the_database_forgets_the_roster_is_all_that_it_ever_listed_less_all_that_it_revoked(tmp_path, seed):
    rng, history = random.Random(seed), []
    for now in range(12):
        history.append(logins(rng.sample(KEYS, 2), (), rng.sample(KEYS, rng.random() < 0.3)))
        revoked = {key for one in history for key in one.revoked}
        assert update_roster(tmp_path, history[-1], now).devices == {k for h in history for k in h.devices} - revoked


def test_an_invitation_stays_for_a_while_after_the_database_stops_listing_it(tmp_path):
    def listed(now, *keys):
        return {key for key, _ in update_roster(tmp_path, logins(invitations=keys), now).invitations}

    a, b = KEYS[:2]
    assert listed(0, a, b) == listed(10, b) == listed(9 + INVITATION_GRACE_S, b) == {a, b}
    assert listed(10 + INVITATION_GRACE_S, b) == listed(10 * INVITATION_GRACE_S, b) == {b}


def test_recovery_opens_only_when_both_roster_and_database_are_lost_and_closes_by_itself(tmp_path):
    new, rebuilt, lost = folders = [tmp_path / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
    start_roster(new)
    assert not update_roster(new, logins(), 5).recovery_until
    assert not update_roster(rebuilt, logins(KEYS), 5).recovery_until
    assert update_roster(lost, logins(), 5).recovery_until == 5 + RECOVERY_S
    assert update_roster(lost, logins(KEYS), 4 + RECOVERY_S).recovery_until
    assert not update_roster(lost, logins(KEYS), 5 + RECOVERY_S).recovery_until


def test_writers_at_once_lose_nothing(tmp_path):
    threads = [threading.Thread(target=update_roster, args=[tmp_path, logins([key]), 0]) for key in KEYS]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert update_roster(tmp_path, logins(), 0) == Roster(devices=frozenset(KEYS))


@pytest.mark.parametrize(
    "change",
    [
        {"devices": ["00"]},
        {"revoked": 3},
        {"invitations": []},
        {"sites": [1]},
        {"sites": "depot"},
        {"removed_sites": [""]},
        {"recovery_until": 1e999},
        {"format": 9},
    ],
    ids=str,
)
def test_a_roster_that_cannot_be_read_is_refused_and_left_alone(tmp_path, change):
    start_roster(tmp_path)
    path = tmp_path / "broker.json"
    path.write_text(text := json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UpgradeRequired if "format" in change else Corrupted, match=rf"broker\.json.*{min(change)}"):
        update_roster(tmp_path, logins(KEYS), 0)
    assert path.read_text() == text
