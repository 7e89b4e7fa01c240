import pytest


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")


@pytest.fixture
def replica(tmp_path):
    from flowstate.edge import Replica

    with Replica(tmp_path / "device", durability="normal") as replica:
        yield replica


@pytest.fixture
def fleet():
    from flowstate.simulations import Simulation

    with Simulation(devices=["a", "b"], seed=1) as simulation:
        yield simulation


@pytest.fixture
def sim():
    from flowstate.simulations import Simulation

    with Simulation(devices=["a", "b", "c"], seed=1) as simulation:
        yield simulation
