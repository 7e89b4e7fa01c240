import gc

import pytest
from servers import NatsServer, Proxy


def pytest_collection_finish():
    # Every framework is imported by now. Each full collection would walk all their objects again.
    gc.freeze()


@pytest.fixture
def nats_server():
    with NatsServer() as server:
        yield server


@pytest.fixture
def proxy(nats_server):
    with Proxy(nats_server.port) as proxy:
        yield proxy
