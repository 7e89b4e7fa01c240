"""Small files that are written whole or not at all, readable by their owner alone: keys and settings."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..proto.errors import DiskFull, StorageError, UsageError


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
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
