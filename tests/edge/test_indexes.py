import pytest

from flowstate.edge import Replica, StorageError
from flowstate.edge.indexes import MAX_OPEN, Indexes


def store(opened, *words):
    with opened as db:
        db.execute("CREATE TABLE IF NOT EXISTS words (word)")
        db.executemany("INSERT INTO words VALUES (?)", [(word,) for word in words])
        return [word for (word,) in db.execute("SELECT word FROM words")]


def on_disk(folder, word):
    return any(word in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_an_index_outlives_a_restart_but_not_a_clearing_by_anyone(tmp_path):
    with Replica(tmp_path) as replica:
        store(replica.index("../any name\0"), "porcupine")
    with Replica(tmp_path) as replica, Replica(tmp_path) as other:
        assert store(replica.index("../any name\0")) == ["porcupine"]
        assert on_disk(tmp_path, b"porcupine")
        other.clear_indexes()
        assert not on_disk(tmp_path, b"porcupine")
        assert store(replica.index("../any name\0")) == []


def test_without_a_folder_nothing_reaches_the_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Replica(":memory:") as replica:
        store(replica.index("x"), "porcupine")
        assert store(replica.index("x")) == ["porcupine"]
        replica.clear_indexes()
        assert store(replica.index("x")) == []
    assert list(tmp_path.iterdir()) == []


def test_a_failed_transaction_leaves_nothing():
    indexes = Indexes(None)
    store(indexes.open("x"), "kept")
    with pytest.raises(StorageError, match="no such table"), indexes.open("x") as db:
        db.execute("INSERT INTO words VALUES ('lost')")
        db.execute("SELECT * FROM nowhere")
    assert store(indexes.open("x")) == ["kept"]


def test_a_damaged_index_starts_afresh(tmp_path):
    indexes = Indexes(tmp_path)
    store(indexes.open("x"), "old")
    indexes.close()
    (path,) = tmp_path.iterdir()
    path.write_bytes(b"not a database" * 100)
    assert store(indexes.open("x"), "new") == ["new"]
    indexes.close()


def test_more_indexes_than_can_be_open_keep_their_own_words(tmp_path):
    indexes, names = Indexes(tmp_path), [str(number) for number in range(MAX_OPEN + 2)]
    for name in names:
        store(indexes.open(name), name)
    assert [store(indexes.open(name)) for name in names] == [[name] for name in names]
    indexes.close()
