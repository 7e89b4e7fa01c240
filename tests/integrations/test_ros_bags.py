"""Importing bags that `rosbags` and `mcap` wrote."""

import os
import random
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from mcap.writer import CompressionType, IndexType
from programs import program
from ros_bags import CLOUD, POSE, cdr, cloud, drive, expected, pose, recorded, write_bag, write_mcap
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from ruamel.yaml import YAML

from flowstate.edge import InvalidValue, Replica, UsageError, WritesLost
from flowstate.integrations.ros import Imported, import_bag, is_bag

ROBOT = Path(__file__).parents[3] / "shared" / "data" / "robot"
DRIVE = list(drive())


def split(path, storage):
    parts = [write_bag(path.with_name(f"part_{n}"), some, storage) for n, some in [(9, DRIVE[:9]), (10, DRIVE[9:])]]
    about = YAML().load(parts[0] / "metadata.yaml")
    path.mkdir()
    files = [Path(shutil.move(next(part.glob("part_*")), path)).name for part in parts]
    about["rosbag2_bagfile_information"].update(relative_file_paths=files, message_count=len(DRIVE))
    YAML().dump(about, path / "metadata.yaml")
    return path


def as_humble_records(path):
    with closing(sqlite3.connect(next(path.glob("*.db3")))) as database:
        database.execute("DROP TABLE message_definitions")
    return path


BAGS = {
    "sqlite3": lambda path: write_bag(path, DRIVE),
    "sqlite3 without definitions": lambda path: as_humble_records(write_bag(path, DRIVE)),
    "sqlite3 out of order": lambda path: write_bag(path, DRIVE[::-1]),
    "sqlite3, file compressed": lambda path: write_bag(path, DRIVE, compression="FILE"),
    "sqlite3, messages compressed": lambda path: write_bag(path, DRIVE, compression="MESSAGE"),
    "sqlite3, split": lambda path: split(path, "SQLITE3"),
    "one database": lambda path: next(write_bag(path, DRIVE).glob("*.db3")),
    "mcap": lambda path: write_bag(path, DRIVE, "MCAP"),
    "mcap, by its metadata": lambda path: write_bag(path, DRIVE, "MCAP", "STORAGE") / "metadata.yaml",
    "mcap, file compressed": lambda path: write_bag(path, DRIVE, "MCAP", "FILE"),
    "mcap, messages compressed": lambda path: write_bag(path, DRIVE, "MCAP", "MESSAGE"),
    "mcap, split": lambda path: split(path, "MCAP"),
    "file, topic by topic": lambda path: write_mcap(path.with_suffix(".mcap"), sorted(DRIVE, key=lambda one: one[:3])),
    "file, lz4": lambda path: write_mcap(path.with_suffix(".MCAP"), DRIVE, compression=CompressionType.LZ4),
    "file, no index": lambda path: write_mcap(path.with_suffix(".mcap"), DRIVE, index_types=IndexType.NONE),
    "file, no chunks": lambda path: write_mcap(path.with_suffix(".mcap"), DRIVE, use_chunking=False),
}


@pytest.mark.parametrize("kind", BAGS)
def test_every_kind_of_bag_gives_the_same_flow(replica, tmp_path, kind):
    (tmp_path / "run #1?").mkdir()
    bag = BAGS[kind](tmp_path / "bag")
    for made in list(tmp_path.glob("bag*")):
        shutil.move(made, tmp_path / "run #1?")
    bag = tmp_path / "run #1?" / bag.relative_to(tmp_path)
    assert is_bag(bag) and not is_bag("run.json")
    assert import_bag(replica, "run", bag) == Imported({"pose": 30, "lidar/points": 3}, 33)
    assert recorded(replica.flow("run")) == expected(DRIVE)
    assert replica.flow("run").history()[0].time == datetime(2023, 11, 14, 22, 13, 20, 999000, UTC)


@pytest.mark.parametrize("kind", BAGS)
def test_a_bag_that_is_cut_off_anywhere_leaves_no_flow(replica, tmp_path, kind):
    bag = BAGS[kind](tmp_path / "bag")
    file = max(one for one in [*tmp_path.glob("bag.*"), *tmp_path.glob("bag/*")] if one.suffix != ".yaml")
    whole, rng = file.read_bytes(), random.Random(1)
    for size in 0, 8, len(whole) - 4096, len(whole) - 9, rng.randrange(len(whole)):
        file.write_bytes(whole[:size])
        with pytest.raises(InvalidValue, match=f"{file.name}.*(cut off|neither)"):
            import_bag(replica, "run", bag)
    assert replica.flows() == []


def test_other_damage_is_named_and_leaves_no_flow(replica, tmp_path):
    def refused(path, cause, **options):
        with pytest.raises(InvalidValue, match=cause):
            import_bag(replica, "run", path, **options)
        assert replica.flows() == []

    refused(tmp_path / "none", "there is no file or folder")
    refused(write_bag(tmp_path / "empty", []), "no messages to import: it is empty")
    refused(write_bag(tmp_path / "short", [*DRIVE, ("/pose", POSE, 2 * 10**18, b"\0\1\0\0\1")]), "'/pose' at 2000")
    file = write_mcap(tmp_path / "a.mcap", DRIVE, compression=CompressionType.NONE)
    file.write_bytes(file.read_bytes().replace(b"map\0", b"mop\0", 1))
    refused(file, "damaged.*crc")
    file.write_bytes(b"#ROSBAG V2.0\n")
    refused(file, "ROS 1 bag")
    refused(write_mcap(file, DRIVE, encoding="protobuf"), "'protobuf'.*exclude that topic")
    refused(write_mcap(file, [DRIVE[0], ("pose", *DRIVE[0][1:])]), "variable 'pose', which is taken")
    bag = split(tmp_path / "bag", "SQLITE3")
    refused(bag, r"topic like '/scan': its topics are \['/lidar/points', '/pose'\]", topics="/scan")
    refused(bag, "distro must be one of", distro="noetic")
    with closing(sqlite3.connect(bag / "part_10.db3")) as database, database:
        database.execute("DELETE FROM messages WHERE id > 20")
    refused(bag, "holds 29 of its 33 messages")
    (bag / "part_10.db3").unlink()
    refused(bag, "'part_10.db3' is missing")
    (bag / "metadata.yaml").write_text("rosbag2_bagfile_information:\n  version: 5")
    refused(bag, "metadata.yaml is cut off or damaged")
    (bag / "metadata.yaml").unlink()
    refused(bag, "ros2 bag reindex")


def test_messages_that_are_still_in_the_databases_log_are_imported(replica, tmp_path):
    file = next(write_bag(tmp_path / "bag", DRIVE).glob("*.db3"))
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode=WAL")
        database.execute("INSERT INTO messages SELECT NULL, topic_id, timestamp + 5, data FROM messages WHERE id = 1")
        assert import_bag(replica, "run", file).added == 34


def test_topics_are_chosen_by_globs_and_a_flow_with_other_data_needs_append(replica, tmp_path):
    bag = write_bag(tmp_path / "bag", DRIVE)
    assert import_bag(replica, "run", bag, topics=["lidar/*"]).topics == {"lidar/points": 3}
    with pytest.raises(UsageError, match="holds other data already"):
        import_bag(replica, "run", bag, exclude="/lidar/*")
    assert import_bag(replica, "run", bag, exclude="/lidar/*", append=True).topics == {"pose": 30}
    assert import_bag(replica, "run", bag, topics="/pose", append=True).added == 0
    assert len(recorded(replica.flow("run"))) == 33


def test_a_type_that_the_bag_does_not_define_is_read_from_the_users_package(replica, tmp_path):
    name, text = "acme/msg/Grip", "std_msgs/Header header\nfloat32[] force  # µN\nbyte mode\n"
    store = get_typestore(Stores.ROS2_HUMBLE)
    store.register(get_types_from_msg(text, name))
    grips = [("/grip", name, 5, {"header": DRIVE[0][3]["header"], "force": np.ones(2, "f4"), "mode": 200})]
    bag = as_humble_records(write_bag(tmp_path / "bag", grips, store=store))
    with pytest.raises(InvalidValue, match="does not define 'acme/msg/Grip'"):
        import_bag(replica, "run", bag)
    (folder := tmp_path / "src/acme/msg").mkdir(parents=True)
    (folder / "Grip.msg").write_text("\x1b[32m" + text)
    with pytest.raises(InvalidValue, match=r"Grip\.msg is no message definition") as caught:
        import_bag(replica, "run", bag, definitions=folder)
    assert str(caught.value).isprintable()
    for flow, encoding in enumerate(["utf-8", "utf-8-sig", "cp1252"]):
        (folder / "Grip.msg").write_text(text, encoding, newline="\r\n")
        import_bag(replica, str(flow), bag, definitions=[tmp_path / "src", folder.parent, folder][flow])
        assert recorded(replica.flow(str(flow))) == expected(grips)


def test_mcap_files_with_idl_or_json(replica, tmp_path):
    idl = f"{'=' * 80}\nIDL: acme/msg/Level\nmodule acme {{ module msg {{ struct Level {{ int32 data; }}; }}; }};\n"
    data = cdr("std_msgs/msg/Int32", {"data": -7})
    import_bag(replica, "a", write_mcap(tmp_path / "a", [("/n", "acme/msg/Level", 1, data)], ("ros2idl", idl)))
    file = write_mcap(tmp_path / "b", [("n", "Level", 1, b'{"data": -7}')], ("jsonschema", "{}"), "json")
    import_bag(replica, "b", file)
    assert replica.flow("a").get()["n"] == replica.flow("b").get()["n"] == {"data": -7}


def test_an_import_that_is_killed_goes_on_where_it_was(replica, tmp_path):
    messages = [one for one in drive(900) if one[1] == POSE]
    bag, reports = write_mcap(tmp_path / "a.mcap", messages), []
    source = """
        from flowstate.integrations.ros import import_bag
        def progress(stage, done, total):
            if stage == "importing" and done:
                os.kill(os.getpid(), 9)
        import_bag(Replica(sys.argv[1]), "run", sys.argv[2], progress=progress)
    """
    with program(source, tmp_path / "device", bag) as process:
        assert process.wait(60) == -9
    [so_far] = replica.flow("run").get()["_imports"].values()
    assert 0 < so_far["messages"] < so_far["of"] == 900
    assert import_bag(replica, "run", bag, progress=lambda *one: reports.append(one)).added == 900 - so_far["messages"]
    assert recorded(replica.flow("run")) == expected(messages)
    assert (reports[0], reports[-1]) == (("checking", 256, None), ("importing", 900, 900))


@pytest.mark.skipif(not ROBOT.is_dir(), reason="needs the shared data")
@pytest.mark.parametrize(("flight", "storage"), [("MH_01", "MCAP"), ("V2_02", "SQLITE3")])
def test_a_real_flight_and_scan_come_back_bit_for_bit(replica, tmp_path, flight, storage):
    rows = np.loadtxt(ROBOT / f"euroc_{flight}_vio_stereo.tum.txt").tolist()
    rows = rows if os.environ.get("FLOWSTATE_TEST_SEEDS") else rows[::10]
    messages = [("/pose", POSE, int(time * 1e9), pose(int(time * 1e9), rest)) for time, *rest in rows]
    points, end = np.load(ROBOT / "lidar_source.npy"), messages[-1][2] + 1
    messages.append(("/points", CLOUD, end, cloud(end, points)))
    import_bag(replica, "flight", write_bag(tmp_path / "bag", messages, storage))
    assert recorded(replica.flow("flight")) == expected(messages)
    assert np.array_equal(replica.flow("flight").get()["points"]["data"].view("<f4").reshape(-1, 4), points)


@pytest.mark.parametrize(
    ("topic", "data"),
    [("x" * 5000, b"1"), ("/", b"1"), ("b", b"{"), *(("b", b"[" * n + b"]" * n) for n in (63, 64, 65, 66, 9999))],
    ids=len,
)
def test_a_last_message_at_the_limits_is_imported_or_leaves_no_flow(replica, tmp_path, topic, data):
    file = write_mcap(tmp_path / "a", [("a", "A", 1, b"1"), (topic, "A", 2, data)], ("jsonschema", "{}"), "json")
    try:
        assert import_bag(replica, "run", file).added == len(replica.flow("run").history()) == 2
    except InvalidValue:
        assert replica.flows() == []


def test_a_gap_that_a_failed_write_left_is_never_taken_for_a_whole_import(tmp_path):
    def embed(texts):
        if any("broken" in text for text in texts):
            raise RuntimeError("no model")
        return np.ones((len(texts), 2))

    said = [("/say", "std_msgs/msg/String", n, {"data": text}) for n, text in enumerate(["first", "broken", "last"])]
    file = write_mcap(tmp_path / "a", said)
    with Replica(tmp_path / "device", checkpoint_embedder=embed) as replica, pytest.raises(WritesLost):
        import_bag(replica, "run", file)
    with Replica(tmp_path / "device") as replica, pytest.raises(UsageError, match="lacks some of the bag's messages"):
        import_bag(replica, "run", file)
