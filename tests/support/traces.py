"""Looks for a text in a folder as someone with the disk would: in raw bytes, free pages included, and decompressed."""

import re
import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import zstandard

_FRAME = re.compile(re.escape(zstandard.FRAME_HEADER))


def marker(rng):
    """Letters and digits, so that a search index keeps it as one word."""
    return "m" + rng.randbytes(16).hex()[1:]


def amid_noise(rng, text, size):
    """Compression leaves this as it is, so that even a torn copy shows."""
    return rng.randbytes(size // 2) + text.encode() + rng.randbytes(size // 2)


def traces(folder, text):
    """The names of the files that hold either half of the text: a page may end in the middle of it."""
    halves = text[: len(text) // 2].encode(), text[len(text) // 2 :].encode()
    with tempfile.TemporaryDirectory() as scratch:
        # By another process: closing a database's file in this one would drop the locks that SQLite holds on it.
        subprocess.run(["cp", "-R", f"{folder}/.", scratch], check=True)
        files = {path: [path.read_bytes()] for path in Path(scratch).rglob("*") if path.is_file()}
        for path, contents in files.items():
            contents += _cells(path) if path.suffix == ".db" else ()
            contents += [plain for data in contents for plain in _frames(data)]
        found = (path for path, contents in files.items() if any(half in data for data in contents for half in halves))
        return sorted(path.name for path in found)


def _cells(path):
    with closing(sqlite3.connect(path)) as db:
        db.text_factory = bytes
        tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage").fetchall()
        rows = (row for (table,) in tables for row in db.execute(f'SELECT * FROM "{table.decode()}"'))
        return [cell for row in rows for cell in row if type(cell) is bytes]


def _frames(data):
    for match in _FRAME.finditer(data):
        with suppress(zstandard.ZstdError):
            yield zstandard.ZstdDecompressor().decompressobj().decompress(memoryview(data)[match.start() :])
