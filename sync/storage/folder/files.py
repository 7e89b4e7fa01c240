"""A folder's files: made whole or not at all, and readable by their owner alone."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ....proto.errors import DiskFull, StorageError, UsageError


def folder_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(os.fspath(path)):
        raise UsageError(f"{path!r:.80} is not the path of a folder")
    try:
        return Path(path).expanduser().absolute()
    except (RuntimeError, TypeError, OSError) as error:
        raise UsageError(f"{path!r:.80} is not the path of a folder: {error}") from error


def disk_error(error: OSError, doing: str) -> StorageError:
    kind = DiskFull if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else StorageError
    return kind(f"cannot {doing}: {error.strerror or error}")


def create_once(path: Path, data: bytes) -> bool:
    """False if somebody else was first."""
    try:
        _publish(path, data, os.link)
    except FileExistsError:
        return False
    except OSError as error:
        raise disk_error(error, f"write {path}") from error
    return True


def replace(path: Path, data: bytes) -> None:
    try:
        _publish(path, data, os.replace)
    except OSError as error:
        raise disk_error(error, f"write {path}") from error


def _publish(path: Path, data: bytes, move: Callable[[str, Path], None]) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        move(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    for folder in (path.parent, path.parent.parent):  # the folder may be new as well
        if os.access(folder, os.R_OK):
            flush(folder)


def flush(path: Path) -> None:
    """Make a closed file, or a folder's list of files, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create_private(path: str) -> None:
    """An empty database, whose mode SQLite gives its other files. Opening one in use would drop SQLite's locks."""
    if not os.path.exists(path):
        descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(path), prefix=f".{os.path.basename(path)}.")
        os.close(descriptor)
        try:
            with suppress(FileExistsError):
                os.link(draft, path)
        finally:
            os.unlink(draft)


def out_of_room(path: str) -> bool:
    """SQLite reports a quota or a file size limit as a plain I/O error. Asking for room again tells them apart."""
    try:
        size = max(os.path.getsize(name) for name in (path, path + "-wal") if os.path.exists(name))
        with tempfile.TemporaryFile(dir=os.path.dirname(path), buffering=0) as probe:
            os.pwrite(probe.fileno(), b"\x00", size + (64 << 10))
    except OSError as error:
        return isinstance(disk_error(error, ""), DiskFull)
    return False
