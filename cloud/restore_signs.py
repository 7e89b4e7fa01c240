"""What a copy of a fleet's database cannot take along: its place, and the folder's record of its progress."""

from __future__ import annotations

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

from ..sync.storage.folder.files import disk_error

_PROGRESS_FILE = re.compile(r"progress-([0-9]{1,19})")
# From statx(2).
_AT_FDCWD, _STATX_BTIME, _STATX_BYTES, _BTIME_BYTES = -100, 0x800, 256, slice(80, 92)


def file_identity(path: str) -> bytes:
    """It changes when the file is copied, and not by a rename, a chown or a reboot.

    The inode alone would not do: a file that replaces a deleted one often gets its number.
    """
    try:
        status = os.stat(path)
    except OSError as error:
        raise disk_error(error, f"read {path}") from error
    return f"file {status.st_ino} {getattr(status, 'st_birthtime', None) or _linux_birth_time(path)}".encode()


def _linux_birth_time(path: str) -> str:
    """Python's `stat` leaves it out on Linux. Empty where the system keeps none."""
    statx, found = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(_STATX_BYTES)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, found) != 0:
        return ""
    return found.raw[_BTIME_BYTES].hex() if ctypes.c_uint32.from_buffer(found).value & _STATX_BTIME else ""


def read_progress(folder: Path) -> int:
    """The highest that was noted here, or 0."""
    return max(_progress_files(folder), default=0)


def note_progress(folder: Path, progress: int) -> None:
    """In a file's name, which an older copy that is laid over the folder does not overwrite.

    A read-only folder goes without.
    """
    with suppress(OSError):
        os.close(os.open(folder / f"progress-{progress}", os.O_CREAT, 0o600))
        for noted, path in _progress_files(folder).items():
            if noted < progress:
                path.unlink(missing_ok=True)


def forget_progress(folder: Path) -> None:
    """For a new fleet, in a folder where another may have been."""
    for path in _progress_files(folder).values():
        path.unlink(missing_ok=True)


def _progress_files(folder: Path) -> dict[int, Path]:
    with suppress(OSError):
        return {
            int(found[1]): folder / name for name in os.listdir(folder) if (found := _PROGRESS_FILE.fullmatch(name))
        }
    return {}
