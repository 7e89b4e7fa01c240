from contextlib import closing

import pytest
from damage import SECRET, Site
from direct_network import DirectFleet


@pytest.fixture
def fleet(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield fleet


@pytest.fixture(scope="session", params=["plain", "encrypted"])
def site(request, tmp_path_factory):
    return Site(tmp_path_factory.mktemp(request.param), SECRET if request.param == "encrypted" else None)
