from contextlib import closing

import pytest
from direct_network import DirectFleet

from flowstate.edge import InvalidValue, UsageError


@pytest.mark.parametrize(
    ("allow", "may_erase", "accepted"),
    [
        (["site/a/*", "map"], True, True),
        (["site/*", "map", "more"], True, True),
        (["*"], True, True),
        (["*"], False, False),
        (["site/a/*"], True, False),
        (["site/a/1*", "map"], True, False),
        (["site/a/?", "map"], True, False),
    ],
)
def test_joining_again_can_widen_a_keys_rights_and_never_seems_to_narrow_them(tmp_path, allow, may_erase, accepted):
    with closing(DirectFleet(tmp_path)) as fleet:
        device = fleet.device("a", allow=["site/a/*", "map"], may_erase=True)
        token = fleet.cloud.invite(allow, may_erase=may_erase)
        if accepted:
            device.join(token, name="a")
        else:
            with pytest.raises(InvalidValue, match="flowstate rekey"):
                device.join(token, name="a")
            fleet.device("b", join=False).join(token, name="b")  # the refusal took no use of it
        assert list(fleet.cloud.devices()[0].allow) == (allow if accepted else ["site/a/*", "map"])


def test_a_name_that_looks_like_a_key_does_not_draw_that_keys_revocation(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        fleet.device("a")
        key = fleet.cloud.devices()[0].key
        fleet.device(key), fleet.device(key[:8])
        with pytest.raises(UsageError, match="whole key"):
            fleet.cloud.revoke(key[:8])
        fleet.cloud.revoke(key)
        assert [device.name for device in fleet.cloud.devices() if device.revoked] == ["a"]
