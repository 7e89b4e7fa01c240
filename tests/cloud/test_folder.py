"""A fleet's folder after its files were lost or edited."""

import json
import shutil
import traceback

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_and_key_read_the_same_after_an_editor_saved_them(tmp_path, encoding):
    with Aggregator.create(tmp_path, NATS, managed=1) as aggregator:
        fleet = aggregator.fleet
        assert aggregator.managed is True
    edited = json.dumps({"format": "1", "nats": NATS, "managed": "false"}, indent=1)
    for name, text in ("fleet.json", edited), ("fleet.key", (tmp_path / "fleet.key").read_text()):
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    with Aggregator(tmp_path) as aggregator:
        assert (aggregator.fleet, aggregator.nats, aggregator.managed) == (fleet, NATS, False)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("1,", '"one",', '"format" must be a valid integer'),
        ("false", '"hunter2"', '"managed" must be a valid boolean'),
        (NATS, "tls://me:hunter2@host:port", '"nats" is refused: the NATS URL is not valid'),
        ('"nats"', '"url"', '"nats" is missing'),
        ("false", 'false, "databse": "postgresql://me:hunter2@host/db"', '"databse" is not a key'),
        ("false", 'false, "database": ["hunter2"]', '"database" must be a valid string'),
        ("false", "False", "is not JSON: .* line 4"),
        ("tls", "tlß", "must be saved as UTF-8"),
    ],
)
def test_a_mistake_in_the_settings_is_named_and_no_value_is_quoted(tmp_path, old, new, cause):
    Aggregator.create(tmp_path, NATS, managed=False).close()
    path = tmp_path / "fleet.json"
    path.write_text(path.read_text().replace(old, new), "cp1252")
    with pytest.raises(Corrupted, match=rf"fleet\.json.*{cause}") as raised:
        Aggregator(tmp_path)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_the_brokers_files_are_written_again_when_they_are_deleted(tmp_path):
    with Aggregator.create(tmp_path, NATS) as aggregator:
        folder = BrokerFolder(aggregator, tmp_path / "broker", NATS)
        folder.refresh()
        written = {path: path.read_bytes() for path in folder.path.iterdir()}
        shutil.rmtree(folder.path)
        assert folder.refresh() == Needs.RELOAD
        assert {path: path.read_bytes() for path in folder.path.glob("*")} == written
