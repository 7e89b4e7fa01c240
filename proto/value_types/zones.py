"""The names of time zones. A stored offset always wins, since machines' tables of zones differ."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone, tzinfo
from functools import lru_cache

from ..importing import load

_KEY = re.compile(r"[A-Za-z0-9_+-]{1,32}(/[A-Za-z0-9_+-]{1,32}){0,2}")


class FixedZone(tzinfo):
    """For a zone that this machine lacks, or for which it has another offset at that time."""

    def __init__(self, offset: timedelta = timedelta(0), key: str = "") -> None:
        self.offset, self.key = offset, key

    def utcoffset(self, _: datetime | None) -> timedelta:
        return self.offset

    def dst(self, _: datetime | None) -> timedelta:
        return timedelta(0)

    def tzname(self, _: datetime | None) -> str:
        return self.key

    def __repr__(self) -> str:
        return f"FixedZone({self.offset!r}, {self.key!r})"


def zone_name(time: datetime) -> tuple[str, bool] | None:
    """With whether it names a zone of the IANA's table, or only an offset, as "CEST" does."""
    if (offset := time.utcoffset()) is None:
        return None
    key = getattr(time.tzinfo, "key", None) or getattr(time.tzinfo, "zone", None)  # zoneinfo's, or pytz's
    if type(key) is str and _KEY.fullmatch(key):
        return key, True
    name = time.tzname() if type(time.tzinfo) is timezone else None
    return None if name is None or name == timezone(offset).tzname(None) else (name, False)


def in_zone(time: datetime, name: str, is_key: bool) -> datetime:
    """`time` has its offset."""
    offset = time.utcoffset()
    if offset is None or type(is_key) is not bool or (is_key and not _KEY.fullmatch(name)):
        raise ValueError("not the name of a time zone")
    if not is_key:
        return time.replace(tzinfo=timezone(offset, name))
    zoned = time.replace(tzinfo=_zone(name))
    return zoned if zoned.utcoffset() == offset else time.replace(tzinfo=FixedZone(offset, name))


@lru_cache(maxsize=1024)
def _zone(key: str) -> tzinfo | None:
    zoneinfo = load("zoneinfo")
    try:
        zone: tzinfo = zoneinfo.ZoneInfo(key)
    except (LookupError, ValueError, OSError, ImportError, TypeError):  # every replica must accept the value
        return None
    return zone
