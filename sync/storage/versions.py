"""Tells cheaply which flows have changed, for an index over many of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import MappingProxyType

from ...proto.names import FLEET_FLOW
from .database import Database

_SQL = """SELECT name, CASE WHEN evicted IS NULL THEN revision || ' ' || coalesce(
              (SELECT group_concat(hex(substr(id, 1, 8))) FROM heads WHERE flow = flows.id), '') END
          FROM flows WHERE {} AND name != ?"""


class FlowVersions:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._last: dict[bool, tuple[object, Mapping[str, str | None]]] = {}

    def of(self, names: Iterable[str]) -> dict[str, str | None]:
        return dict(row for name in names for row in self._database.rows(_SQL.format("name = ?"), name, FLEET_FLOW))

    def under(self, prefix: str, revised: bool) -> Mapping[str, str | None]:
        """The same object for as long as nothing has been written."""
        database = self._database
        with database.lock:
            stamp = prefix, database.foreign_commits(), database.value("SELECT total_changes()")
            if revised not in self._last or self._last[revised][0] != stamp or database.is_writing():
                # The plus keeps SQLite off the index of names: few flows are revised.
                condition = "revision > 0 AND +name >= ? AND +name < ?" if revised else "name >= ? AND name < ?"
                rows = database.rows(_SQL.format(condition), prefix, prefix + "\U0010ffff" * 65, FLEET_FLOW)
                self._last[revised] = None if database.is_writing() else stamp, MappingProxyType(dict(rows))
            return self._last[revised][1]
