"""A fleet's folder after its files were lost or edited."""

import json
import shutil

import pytest

from flowstate.cloud import Aggregator
from flowstate.cloud.broker.folder import BrokerFolder, Needs
from flowstate.edge import Corrupted, UsageError

NATS = "tls://127.0.0.1:1"


def test_a_fleet_without_its_key_is_not_taken_for_an_empty_folder(tmp_path, database):
    Aggregator.create(tmp_path, NATS, database=database).close()
    (tmp_path / "fleet.key").unlink()
    with pytest.raises(UsageError, match=r"put fleet\.key back"):
        Aggregator(tmp_path)


def test_a_new_fleet_lets_in_nobody_from_one_that_was_in_its_folder(tmp_path):
    with Aggregator.create(tmp_path, NATS) as old:
        old.invite()
        BrokerFolder(old, tmp_path / "broker", NATS).refresh()
    for path in [tmp_path / "fleet.key", *tmp_path.glob("flowstate.db*")]:
        path.unlink()
    with pytest.raises(UsageError, match=r"broker\.json"):
        Aggregator.create(tmp_path, NATS)


def test_managed_is_true_or_false(tmp_path):
    with Aggregator.create(tmp_path, NATS, managed=1) as aggregator:
        assert aggregator.managed is True
    path = tmp_path / "fleet.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"managed": "true"}))
    with pytest.raises(Corrupted, match="true or false"):
        Aggregator(tmp_path)


def test_the_brokers_files_are_written_again_when_they_are_deleted(tmp_path):
    with Aggregator.create(tmp_path, NATS) as aggregator:
        folder = BrokerFolder(aggregator, tmp_path / "broker", NATS)
        folder.refresh()
        written = {path: path.read_bytes() for path in folder.path.iterdir()}
        shutil.rmtree(folder.path)
        assert folder.refresh() == Needs.RELOAD
        assert {path: path.read_bytes() for path in folder.path.glob("*")} == written
