import pytest

from flowstate.edge import Replica
from flowstate.memory import Memory


@pytest.fixture
def flow(tmp_path):
    with Replica(tmp_path / "device", durability="normal") as replica:
        yield replica.flow("agent")


@pytest.fixture
def memory(flow):
    return Memory(flow)
