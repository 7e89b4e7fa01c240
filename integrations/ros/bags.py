"""Reading the raw messages of an MCAP file or a ROS 2 bag, a chunk at a time. Damage raises, and is never skipped."""

from __future__ import annotations

import io
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path, PurePosixPath
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple

import zstandard
from mcap import records
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader, breakup_chunk
from ruamel.yaml import YAML

from ...edge import FlowStateError, InvalidValue, LimitExceeded

MAX_RECORD_BYTES = 512 << 20
"""One message, or one chunk of an MCAP file, after decompression."""
_MCAP, _SQLITE, _ZSTD, _ROS1 = b"\x89MCAP0\r\n", b"SQLite format 3\0", b"\x28\xb5\x2f\xfd", b"#ROSBAG"
_METADATA = "metadata.yaml"


class Channel(NamedTuple):
    topic: str
    type: str
    encoding: str
    definition_format: str
    definition: str


class Message(NamedTuple):
    channel: Channel
    time_ns: int
    data: bytes


class Bag:
    """A bag's folder, its metadata.yaml, or one storage file."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.parent if path.name == _METADATA else path
        self.files, self.count, self.distro = [path], None, None
        if not path.exists():
            raise InvalidValue(f"there is no file or folder {path}")
        if not path.is_dir():
            return
        if not (path / _METADATA).exists():
            raise InvalidValue(f"{path} has no {_METADATA}: if its recording was cut off, run `ros2 bag reindex` on it")
        with _reading(path / _METADATA, ": `ros2 bag reindex` makes it anew"):
            about = YAML(typ="safe").load(path / _METADATA)["rosbag2_bagfile_information"]
            self.files = [path / PurePosixPath(name).name for name in about["relative_file_paths"]]
            self.count, self.distro = int(about["message_count"]), about.get("ros_distro")
        for file in self.files:
            if not file.is_file():
                raise InvalidValue(f"{path} is incomplete: {file.name!r} is missing")

    def messages(self) -> Iterator[Message]:
        """File by file, each in the order of its times. An MCAP file without an index is read as it was written."""
        found = 0
        for file in self.files:
            with _reading(file):
                for message in _file_messages(file):
                    found += 1
                    yield message
        if found < (self.count or 0):
            raise InvalidValue(
                f"{self.path} is cut off: it holds {found:,} of its {self.count:,} messages. "
                "To take those, run `ros2 bag reindex` on it"
            )


@contextmanager
def _reading(file: Path, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except FlowStateError as error:
        raise type(error)(f"{file}: {error}") from None
    except OSError as error:
        raise InvalidValue(f"cannot read {file}: {error.strerror or error}") from error
    except Exception as error:  # the parsers raise whatever damaged bytes lead them to
        cause = f"{type(error).__name__}: {printable(error)}"
        raise InvalidValue(f"{file} is cut off or damaged ({cause}){remedy}") from error


def printable(error: Exception) -> str:
    """A parser's message quotes the file, which may hold a terminal's control codes."""
    return "".join(one if one.isprintable() else "?" for one in " ".join(str(error)[:400].split()))


def _file_messages(file: Path, unpacked: bool = False) -> Iterator[Message]:
    with file.open("rb") as stream:
        start = stream.read(len(_SQLITE))
        stream.seek(0)
        if start.startswith(_MCAP):
            yield from _mcap_messages(stream)
        elif start == _SQLITE:
            yield from _sqlite_messages(file)
        elif start.startswith(_ZSTD) and not unpacked:
            with NamedTemporaryFile(prefix="flowstate-bag-") as plain:  # both formats need to seek
                shutil.copyfileobj(zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True), plain)
                plain.flush()
                yield from _file_messages(Path(plain.name), True)
        elif start.startswith(_ROS1):
            raise InvalidValue("it is a ROS 1 bag: turn it into a ROS 2 bag with `rosbags-convert`")
        else:
            raise InvalidValue("it is neither an MCAP file nor a bag's database" if start else "it is empty or cut off")


def _message(channel: Channel, time_ns: int, data: bytes) -> Message:
    if data.startswith(_ZSTD):  # as neither CDR nor JSON does
        reader, parts = zstandard.ZstdDecompressor().stream_reader(data), io.BytesIO()
        while part := reader.read(1 << 16):
            _check_size(parts.tell() + parts.write(part))
        data = parts.getvalue()
    return Message(channel, time_ns, data)


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_RECORD_BYTES:
        raise LimitExceeded(f"it has a message or chunk of over {MAX_RECORD_BYTES >> 20} MiB")


def _mcap_messages(stream: IO[bytes]) -> Iterator[Message]:
    stream.seek(-len(_MCAP), io.SEEK_END)
    if stream.tell() == 0 or stream.read() != _MCAP:
        raise InvalidValue("it is cut off, or still being recorded. `mcap recover` saves what is there")
    stream.seek(0)
    reader = SeekingReader(stream, validate_crcs=True, record_size_limit=MAX_RECORD_BYTES)
    summary = reader.get_summary()
    if summary and summary.chunk_indexes and summary.channels and summary.schemas:
        _check_size(max(max(one.uncompressed_size, one.chunk_length) for one in summary.chunk_indexes))
        listed = reader.iter_messages()
    else:
        listed = _mcap_in_file_order(stream)  # which the library would sort in memory
    channels, found = dict[int, Channel](), 0
    for schema, channel, message in listed:
        if channel.id not in channels:
            name, form, text = (schema.name, schema.encoding, schema.data) if schema else ("", "", b"")
            definition = text.decode(errors="replace")
            channels[channel.id] = Channel(channel.topic, name, channel.message_encoding, form, definition)
        found += 1
        yield _message(channels[channel.id], message.log_time, message.data)
    if summary and summary.statistics and found < summary.statistics.message_count:
        raise InvalidValue(f"its index leads to {found:,} of {summary.statistics.message_count:,} messages")


def _mcap_in_file_order(stream: IO[bytes]) -> Iterator[tuple[records.Schema | None, records.Channel, records.Message]]:
    schemas: dict[int, records.Schema | None] = {0: None}
    channels: dict[int, records.Channel] = {}
    stream.seek(0)
    for outer in StreamReader(stream, emit_chunks=True, validate_crcs=True, record_size_limit=MAX_RECORD_BYTES).records:
        if isinstance(outer, records.Chunk):
            _check_size(outer.uncompressed_size)
        for record in breakup_chunk(outer, validate_crc=True) if isinstance(outer, records.Chunk) else [outer]:
            if isinstance(record, records.Schema):
                schemas[record.id] = record
            elif isinstance(record, records.Channel):
                channels[record.id] = record
            elif isinstance(record, records.Message):
                channel = channels[record.channel_id]
                yield schemas[channel.schema_id], channel, record


def _sqlite_messages(file: Path) -> Iterator[Message]:
    # `immutable` writes nothing beside the bag, but would miss the messages that are still in a log.
    mode = "mode=ro" if Path(f"{file}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{file.absolute().as_uri()}?{mode}", uri=True)) as database:
        page_bytes = database.execute("PRAGMA page_size").fetchone()[0]
        if file.stat().st_size % page_bytes:  # SQLite would read the rest of the last page as zeros
            raise InvalidValue("it is cut off")
        definitions: dict[str, Any] = {}
        if database.execute("PRAGMA table_info(message_definitions)").fetchall():
            rows = database.execute("SELECT topic_type, encoding, encoded_message_definition FROM message_definitions")
            definitions = {name: rest for name, *rest in rows}
        channels = {
            number: Channel(topic, name, encoding, *definitions.get(name, ("", "")))
            for number, topic, name, encoding in database.execute(
                "SELECT id, name, type, serialization_format FROM topics"
            )
        }
        for number, *rest in database.execute("SELECT topic_id, timestamp, data FROM messages ORDER BY timestamp, id"):
            yield _message(channels[number], *rest)
