import pytest
from postgres import PostgresServer
from shared_fleet import SharedFleet

from flowstate.cloud import postgres_schema


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres(postgres_server, monkeypatch):
    """Each fleet has a schema of its own, so the tests share one server. Fewer partitions are made sooner."""
    monkeypatch.setattr(postgres_schema, "PARTITIONS", 2)
    monkeypatch.delenv("FLOWSTATE_DATABASE", raising=False)
    return postgres_server


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    """What `Aggregator.create` takes, for each kind in turn."""
    return request.getfixturevalue("postgres").url if request.param == "postgres" else None


@pytest.fixture
def shared(tmp_path, database):
    with SharedFleet(tmp_path, database) as fleet:
        yield fleet
