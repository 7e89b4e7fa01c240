"""Reads the entries of a thread. Any member may have written anything in their place."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

from ....proto.errors import MalformedMessage, UpgradeRequired
from ....proto.thread_events import Event, unpack


def unpack_entry(life: Any, entry: Any) -> list[Event]:
    """Whatever format it names. No events for what is no entry of a thread."""
    with suppress(MalformedMessage):
        if type(life) is str and type(entry) is bytes:
            return unpack(entry, life, newest=math.inf)
    return []


def read_entry(life: Any, entry: Any) -> list[Event]:
    try:
        return unpack(entry, life) if type(life) is str and type(entry) is bytes else []
    except (MalformedMessage, UpgradeRequired):
        if unpack_entry(life, entry):
            raise
        return []
