"""A fleet's settings file. Its URLs may hold passwords, so it is its owner's alone, and no error quotes it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

from ..proto.errors import Corrupted, UsageError
from ..proto.versions import SETTINGS
from ..sync.nats.address import check_url
from ..sync.storage import files

KEY_FILE, SETTINGS_FILE = "fleet.key", "fleet.json"
DATABASE_VARIABLE = "FLOWSTATE_DATABASE"


@dataclass(frozen=True, repr=False)
class Settings:
    nats: str
    managed: bool
    database: str | None = None
    """A PostgreSQL URL. Without one, the data is in the folder."""

    def encode(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if value is not None}
        return json.dumps({"format": SETTINGS.newest, **fields}, indent=2).encode() + b"\n"


def read_settings(folder: Path) -> Settings:
    path = folder / SETTINGS_FILE
    if not os.path.isfile(folder / KEY_FILE):
        if os.path.isfile(path) and os.path.isfile(folder / "flowstate.db"):
            raise UsageError(f"{folder} has a fleet's data but not its key: put {KEY_FILE} back from where you keep it")
        if os.path.isfile(path):
            raise UsageError(
                f"{folder} has a fleet's settings but not its key: put {KEY_FILE} back from where you keep it, "
                "or, if `flowstate cloud init` was cut short, run that again"
            )
        raise UsageError(f"there is no fleet in {folder}: create one with `flowstate cloud init`")
    try:
        found = json.loads(path.read_bytes())
        SETTINGS.check(found["format"], str(path))
        check_url(found["nats"])
        if not isinstance(found.get("database"), str | None):
            raise TypeError('"database" must be a URL')
        if not isinstance(found["managed"], bool):
            raise TypeError('"managed" must be true or false, without quotes')
        return Settings(found["nats"], found["managed"], found.get("database"))
    except OSError as error:
        raise files.disk_error(error, f"read {path}") from error
    except (ValueError, KeyError, TypeError, UsageError) as error:
        raise Corrupted(f'{path} must be JSON with "format", "nats" and "managed": {error}') from error
