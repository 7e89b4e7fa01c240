import pytest
from servers import NatsServer, Proxy


@pytest.fixture
def nats_server():
    with NatsServer() as server:
        yield server


@pytest.fixture
def proxy(nats_server):
    with Proxy(nats_server.port) as proxy:
        yield proxy
