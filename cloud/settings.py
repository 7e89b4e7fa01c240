"""A fleet's settings file. Its URLs may hold passwords, so it is its owner's alone, and no error quotes it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import core_schema as schema

from ..proto.errors import UsageError
from ..proto.versions import SETTINGS
from ..sync.nats.address import check_url
from .json_files import checked_text, read_json

KEY_FILE, SETTINGS_FILE = "fleet.key", "fleet.json"
DATABASE_VARIABLE = "FLOWSTATE_DATABASE"
_KEYS = {
    "nats": checked_text(check_url),
    "managed": schema.bool_schema(),
    "database": schema.with_default_schema(schema.nullable_schema(schema.str_schema()), default=None),
}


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
    return Settings(**read_json(path, _KEYS, SETTINGS, "correct it, or restore it from a backup"))
