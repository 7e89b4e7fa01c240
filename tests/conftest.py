import gc
import os
import sys

import pytest
from servers import NatsServer, Proxy

# Container images often forbid bytecode. The tests start hundreds of processes, which must not each compile what they
# import, nor keep OpenBLAS's idle threads spinning.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """It imports every framework. Each full run of the garbage collector would walk all their objects again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def nats_server():
    with NatsServer() as server:
        yield server


@pytest.fixture
def proxy(nats_server):
    with Proxy(nats_server.port) as proxy:
        yield proxy
