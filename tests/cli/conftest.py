import shutil

import pytest
from commands import run

from flowstate.cloud import Service
from flowstate.cloud.aggregator import Aggregator
from flowstate.edge import Append, Increment
from flowstate.simulations import Simulation


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def served(nats_server):
    run("cloud", "init", "fleet", "--nats", nats_server.url)
    with Aggregator("fleet") as aggregator, Service(aggregator) as service:
        assert service.wait_connected(20)
        yield aggregator


@pytest.fixture(scope="session")
def _merged_fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet")
    with Simulation(devices=["ann", "bob"], seed=1) as sim:
        ann, bob = sim["ann"].flow("trip"), sim["bob"].flow("trip")
        ids = {
            "first": ann.update({"hotel": {"name": "none", "nights": 2}, "spent": Increment(10), "log": Append("go")})
        }
        sim["ann"].flow("quiet").update({"x": 1})
        sim.settle()
        bob.get()
        sim.partition(["ann"], ["bob", "cloud"])
        ids["ann"] = ann.update({("hotel", "name"): "Miramar", "spent": Increment(5)})
        ids["car"] = ann.update({"car": True})
        ids["rewind"] = ann.rewind(ids["ann"])
        ids["bob"] = bob.update({("hotel", "name"): "Casa Azul", "log": Append("museum")})
        bob.branch("plan-b").update({"boat": 1})
        sim.heal()
        sim.settle()
        for name in ("ann", "bob", "cloud"):
            shutil.copytree(sim.folder(name), root / name)
    return root, ids


@pytest.fixture
def ids(_merged_fleet, tmp_path):
    """Fills the folder with the devices ann and bob and the aggregator cloud, with one conflict in `trip`."""
    root, ids = _merged_fleet
    shutil.copytree(root, tmp_path, dirs_exist_ok=True)
    return ids
