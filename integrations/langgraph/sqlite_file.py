"""Imports the file of a SqliteSaver without the application: its classes stay packed, and none is imported."""

import dataclasses
import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import ormsgpack
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple, writes_sort_key
from langgraph.checkpoint.serde.jsonplus import EXT_DELTA_SNAPSHOT, EXT_PYDANTIC_V2, JsonPlusSerializer
from langgraph.checkpoint.serde.types import _DeltaSnapshot, _TranscriptRef
from langgraph.types import Interrupt, Overwrite, Send

from ...edge import InvalidValue, MalformedMessage, Replica
from .importing import ImportedThread, Link, Progress, copy_threads
from .saver import FlowStateSaver
from .threads.reading import address

_FORMATS = ("msgpack", "null", "bytes", "bytearray")
_MESSAGES = {(cls.__module__, cls.__name__): cls for cls in (AIMessage, HumanMessage, SystemMessage, ToolMessage)}
_INTERRUPT_FIELDS = {field.name for field in dataclasses.fields(Interrupt)}
_WHERE = "WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"


class _KeepingPacked(JsonPlusSerializer):
    """Unpacks only the classes that the saver splits or outlines. Any other value is written back byte for byte."""

    def __init__(self) -> None:
        super().__init__(allowed_msgpack_modules=None)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] not in _FORMATS:
            raise InvalidValue(
                f"a value is in the format {data[0]!r}, which only your own saver can read: pass that to import_threads"
            )
        try:
            return self._unpack(data[1]) if data[0] == "msgpack" else super().loads_typed(data)
        except (ValueError, TypeError) as error:
            raise MalformedMessage(f"a value in the file is damaged: {error}") from error

    def _unpack(self, data: bytes) -> Any:
        return ormsgpack.unpackb(data, ext_hook=self._extension, option=ormsgpack.OPT_NON_STR_KEYS)

    def _extension(self, code: int, data: bytes) -> Any:
        if code == EXT_DELTA_SNAPSHOT:
            return _DeltaSnapshot(self._unpack(data))
        match self._unpack(data) if code <= EXT_PYDANTIC_V2 else None:
            case ["langgraph.types", "Send", [node, argument]]:
                return Send(node, argument)
            case ["langgraph.types", "Overwrite", {"value": value}]:
                return Overwrite(value)
            case ["langgraph.types", "Interrupt", dict(fields)] if fields.keys() == _INTERRUPT_FIELDS:
                return Interrupt(**fields)
            case [str(module), str(name), dict(fields), *_] if (module, name) in _MESSAGES:
                return _MESSAGES[module, name](**fields)
        return ormsgpack.Ext(code, data)


class SqliteFile:
    """The tables are read directly, since SqliteSaver would alter an older file, and hides the tasks' paths."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._serde = database, _KeepingPacked()
        database.execute("BEGIN")  # one view of the file, whatever still writes to it
        columns = [row[1] for row in database.execute("PRAGMA table_info(writes)")]
        self._task_path = "task_path" if "task_path" in columns else "''"
        self._links: dict[str, list[Link]] = defaultdict(list)
        sql = "SELECT thread_id, checkpoint_id, checkpoint_ns, coalesce(parent_checkpoint_id, '') FROM checkpoints"
        for thread_id, *link in database.execute(sql):
            self._links[thread_id].append(Link(*link))

    def import_into(self, replica: Replica, prefix: str, progress: Progress) -> list[ImportedThread]:
        saver = FlowStateSaver(replica, prefix=prefix, follow=False)
        saver.serde = self._serde
        return copy_threads(self, saver, progress)

    def links(self) -> dict[str, list[Link]]:
        return self._links

    def read(self, thread_id: str, link: Link) -> tuple[CheckpointTuple, list[str]]:
        key, load = (thread_id, link.ns, link.id), self._serde.loads_typed
        row = self._database.execute(f"SELECT type, checkpoint, metadata FROM checkpoints {_WHERE}", key).fetchone()
        sql = f"SELECT {self._task_path}, task_id, idx, channel, type, value FROM writes {_WHERE}"
        writes = sorted(self._database.execute(sql, key), key=lambda write: writes_sort_key(*write[:3]))
        checkpoint, metadata = load(row[:2]), None
        with suppress(ValueError, TypeError):
            metadata = json.loads(row[2] or "{}")
        whole = isinstance(checkpoint, dict) and {"id", "channel_values", "channel_versions"} <= checkpoint.keys()
        if not whole or not isinstance(metadata, dict):
            raise MalformedMessage(f"checkpoint {link.id} is damaged in the file")
        parent = address(thread_id, link.ns, link.parent) if link.parent else None
        pending = [(write[1], write[3], load(write[4:])) for write in writes]
        found = CheckpointTuple(address(*key), checkpoint, cast(CheckpointMetadata, metadata), parent, pending)
        return found, [write[0] for write in writes]

    def transcript(self, thread_id: str, link: Link, ref: _TranscriptRef) -> Sequence[Any]:
        raise InvalidValue("a SqliteSaver's file holds no transcripts")


@contextmanager
def open_sqlite_file(path: str | os.PathLike[str]) -> Iterator[SqliteFile]:
    """For reading only."""
    Path(path).open("rb").close()  # SQLite would not say why it cannot
    try:
        with closing(sqlite3.connect(f"{Path(path).resolve().as_uri()}?mode=ro", uri=True)) as database:
            yield SqliteFile(database)
    except sqlite3.Error as error:
        raise InvalidValue(f"{path} cannot be read as the file of a SqliteSaver: {error}") from error
