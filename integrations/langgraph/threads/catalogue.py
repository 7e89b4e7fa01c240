"""A local index of the threads, so that a listing opens only those that it returns.

For each thread it keeps the range of its checkpoints' ids, and a mark for each value in their metadata. It only
narrows a search: what it finds is checked against the thread.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ....edge import Replica, StorageError
from .reading import Reader

UNSAVED_THREADS = 256
_UNSAVED_AFTER_A_SEARCH = 4  # describing that many again costs no more than saving them
_MAX_DEPTH = 4
_ANY = object()
_SCHEMA = "CREATE TABLE IF NOT EXISTS threads (flow TEXT PRIMARY KEY, version, lowest, highest, marks) WITHOUT ROWID"


class Entry(NamedTuple):
    version: str | None
    lowest: bytes = b""
    highest: bytes = b""
    marks: bytes = b""


def sort_key(checkpoint_id: str) -> bytes:
    return checkpoint_id.encode(errors="surrogatepass")


def _mark(key: Any, value: Any) -> bytes:
    """Equal values have equal marks. So 1, 1.0 and True have one."""
    if value is _ANY:
        value = None
    elif type(value) is not str:
        value = hash(value)  # of numbers, the same in every process
    return hashlib.blake2b(ascii((key, value)).encode(), digest_size=6).digest()


def _is_simple(value: Any) -> bool:
    return type(value) in (str, int, float, bool) and value == value


def _pairs(metadata: Mapping[Any, Any], above: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, value in metadata.items():
        if isinstance(value, Mapping) and depth < _MAX_DEPTH:
            yield from _pairs(value, f"{above}{key}.", depth + 1)
        elif value is not None:
            yield f"{above}{key}", value if _is_simple(value) else _ANY


def describe(reader: Reader, version: str | None) -> Entry:
    every = [saved for lineage in reader.thread.namespaces.values() for saved in lineage.checkpoints.values()]
    pairs = {
        pair for saved in {saved.metadata: saved for saved in every}.values() for pair in _pairs(reader.metadata(saved))
    }
    ids = [sort_key(saved.id) for saved in every] or [b""]
    return Entry(version, min(ids), max(ids), b"".join(_mark(*pair) for pair in pairs))


class Catalogue:
    """Lives in memory too, because every erasure empties the replica's indexes. Needs the saver's lock."""

    def __init__(self, replica: Replica, prefix: str) -> None:
        self._replica, self._prefix = replica, prefix
        self._entries: dict[str, Entry] = {}
        self._unsaved: set[str] = set()
        self._is_loaded = False
        self._versions: Mapping[str, str | None] = {}

    def note(self, flow: str, entry: Entry) -> None:
        self._entries[flow] = entry
        self._unsaved.add(flow)
        if len(self._unsaved) >= UNSAVED_THREADS:
            self.save()

    def find(
        self, wanted: Mapping[str, Any], describe_flow: Callable[[str, str | None], Entry]
    ) -> list[tuple[str, Entry]]:
        """The flows that may have a checkpoint with this metadata."""
        self.load()
        if (versions := self._replica.versions(self._prefix)) is not self._versions:
            entries = self._entries
            for flow, version in versions.items():
                if flow not in entries or (entries[flow][0] != version and version is not None):
                    self.note(flow, describe_flow(flow, version))
            if len(entries) > len(versions):
                self._entries = {flow: entries[flow] for flow in versions}
            self._versions = versions
            if len(self._unsaved) > _UNSAVED_AFTER_A_SEARCH:
                self.save()
        found: Iterable[tuple[str, Entry]] = self._entries.items()
        for key, value in wanted.items():
            if _is_simple(value) and isinstance(key, str) and key.count(".") < _MAX_DEPTH:
                exact, other = _mark(key, value), _mark(key, _ANY)
                found = [pair for pair in found if exact in pair[1][3] or other in pair[1][3]]
        return [pair for pair in found if pair[1][2]]

    def load(self) -> None:
        if not self._is_loaded:
            with suppress(StorageError), self._replica.index(f"langgraph threads {self._prefix}") as index:
                index.execute(_SCHEMA)
                rows = index.execute("SELECT * FROM threads").fetchall()
                stored = {row[0]: tuple.__new__(Entry, row[1:]) for row in rows}
                self._entries = stored | self._entries
            self._is_loaded = True

    def save(self) -> None:
        """Only what is still true, so nothing that was erased since. A full disk costs only time."""
        unsaved, self._unsaved = self._unsaved & self._entries.keys(), set()
        with suppress(StorageError), self._replica.index(f"langgraph threads {self._prefix}") as index:
            index.execute(_SCHEMA)
            is_empty = index.execute("SELECT 1 FROM threads LIMIT 1").fetchone() is None
            versions = self._replica.versions(self._prefix if is_empty else unsaved)
            current = ((flow, self._entries.get(flow), version) for flow, version in versions.items())
            rows = [
                (flow, *entry) for flow, entry, version in current if entry and version and entry.version == version
            ]
            index.executemany("INSERT OR REPLACE INTO threads VALUES (?, ?, ?, ?, ?)", rows)
