"""Files that a running broker may read at any moment."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from ...sync.storage.folder.files import disk_error


def replace_file(path: Path, data: bytes) -> bool:
    """Whole or not at all. False if it held that already. A new file is its owner's alone; an old one keeps its
    owners and mode, which may be what lets the broker's user read it."""
    try:
        old = path.stat() if path.exists() else None
        if old is not None and old.st_size == len(data) and path.read_bytes() == data:
            return False
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(descriptor, "wb") as file:
                if old is not None:
                    with contextlib.suppress(PermissionError):
                        os.fchown(descriptor, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
                        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, path)
        except BaseException:
            os.unlink(draft)
            raise
    except OSError as error:
        raise disk_error(error, f"write {path}") from error
    return True
