from contextlib import closing

import pytest
from direct_network import DirectFleet


@pytest.fixture
def fleet(tmp_path):
    with closing(DirectFleet(tmp_path)) as fleet:
        yield fleet
