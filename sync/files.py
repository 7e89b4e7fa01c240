"""Small files that are written once: keys and a fleet's settings."""

from __future__ import annotations

import errno
import os
import tempfile
from pathlib import Path

from ..proto.errors import Corrupted, DiskFull, StorageError


def disk_error(error: OSError, doing: str) -> StorageError:
    kind = DiskFull if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else StorageError
    return kind(f"cannot {doing}: {error.strerror or error}")


def create_once(path: Path, data: bytes) -> bool:
    """Create the file whole or not at all, readable by its owner alone. False if somebody else was first."""
    try:
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.link(draft, path)
        except FileExistsError:
            return False
        finally:
            os.unlink(draft)
        for folder in (path.parent, path.parent.parent):  # the folder may be new as well
            if os.access(folder, os.R_OK):
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
    except OSError as error:
        raise disk_error(error, f"write {path}") from error
    return True


def create_key(path: Path, seed: bytes) -> bool:
    return create_once(path, seed.hex().encode() + b"\n")


def read_key(path: Path) -> bytes:
    try:
        seed = bytes.fromhex(path.read_text())
    except OSError as error:
        raise disk_error(error, f"read the key {path}") from error
    except ValueError:
        seed = b""
    if len(seed) != 32:
        raise Corrupted(f"{path} is not a key: restore it from a backup")
    return seed
