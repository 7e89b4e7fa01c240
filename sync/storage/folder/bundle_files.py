"""The files of exports: written whole or not at all, and read as they are or as pasted base64."""

from __future__ import annotations

import base64
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from ....proto.bundles import MAGIC, InvalidBundle
from ....proto.errors import UsageError
from .files import disk_error, flush

File = str | os.PathLike[str] | IO[bytes]
MAX_TEXT_BYTES = 4 << 20
"""Of a bundle in base64."""
_SPOOLED_BYTES = 8 << 20
_ENCODED_MAGIC = base64.b64encode(MAGIC[:15]).decode()


def _path(file: File) -> Path | None:
    if isinstance(file, str | os.PathLike) and os.fspath(file) and "\0" not in os.fspath(file):
        return Path(os.path.expanduser(file))  # unlike Path's, it leaves a name such as ~old.fsb alone
    if isinstance(file, io.TextIOBase) or not (hasattr(file, "read") or hasattr(file, "write")):
        raise UsageError(f"a file is a path or an open binary file, not {file!r:.60}")
    return None


def describe(file: File) -> str:
    return os.fspath(file) if isinstance(file, str | os.PathLike) else "the bundle"


@contextmanager
def writing(file: File) -> Iterator[Callable[[bytes], object]]:
    """Nothing reaches `file` until the block has ended well. A new file is readable by its owner alone."""
    path = _path(file)
    try:
        if path is not None and (path.is_file() or not path.exists()):
            with _replacing(path.resolve()) as draft:
                yield draft.write
            return
        with ExitStack() as stack:  # a pipe or a device must be written to, not replaced
            stream = stack.enter_context(path.open("wb")) if path else cast(IO[bytes], file)
            spool = stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOLED_BYTES))
            yield spool.write
            spool.seek(0)
            shutil.copyfileobj(spool, stream)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise disk_error(error, f"write {describe(file)}") from error


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".flowstate-export.")
    try:
        with os.fdopen(descriptor, "wb") as draft:
            yield draft
            draft.flush()
            os.fsync(descriptor)
        os.replace(name, path)
        with suppress(OSError):  # not every file system on a USB stick can
            flush(path.parent)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(name)


@contextmanager
def reading(file: File) -> Iterator[Callable[[int], bytes]]:
    """A function that reads so many bytes of the bundle, or fewer at its end."""
    with ExitStack() as stack:
        path = _path(file)
        try:
            stream = stack.enter_context(path.open("rb")) if path else cast(IO[bytes], file)
        except OSError as error:
            raise UsageError(f"cannot read {describe(file)}: {error.strerror}") from error

        def from_stream(size_bytes: int) -> bytes:
            data = b""
            try:
                while len(data) < size_bytes and (more := stream.read(size_bytes - len(data))):
                    data += more
            except OSError as error:
                raise disk_error(error, f"read {describe(file)}") from error
            return data

        def read(size_bytes: int) -> bytes:
            data = start.read(size_bytes)
            return data + from_stream(size_bytes - len(data))

        first = from_stream(len(MAGIC))
        start = io.BytesIO(first if first == MAGIC else _decoded(first + from_stream(MAX_TEXT_BYTES)))
        yield read


def _decoded(data: bytes) -> bytes:
    """A tool's answer gives a bundle in base64, which reaches a file through chats, mail and editors."""
    text = "".join(data.decode(json.detect_encoding(data), "replace").split()).strip("\"'`\x1a")
    if not text.startswith(_ENCODED_MAGIC):
        return data
    if len(data) > MAX_TEXT_BYTES:
        raise InvalidBundle(f"as base64 it may take {MAX_TEXT_BYTES:,} bytes: decode it first")
    try:
        return base64.b64decode(text.rstrip("=") + "=" * (-len(text.rstrip("=")) % 4), validate=True)
    except ValueError:
        raise InvalidBundle("its base64 is damaged or cut short") from None
