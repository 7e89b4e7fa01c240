"""Tells cheaply which flows have changed, for an index over many of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from ...proto.names import FLEET_FLOW, MAIN, literal_start, matches
from .database import Database

_GROUP_FLOWS = 128
_VERSIONS = """SELECT name, CASE WHEN evicted IS NULL THEN revision || ' ' || coalesce(
                   (SELECT group_concat(hex(substr(id, 1, 8))) FROM heads WHERE flow = flows.id), '') END
               FROM flows WHERE {} AND name != ?"""
# The plus keeps SQLite off the index of names, where another condition leaves fewer rows.
_UNDER = "+name >= ? AND +name < ?"
_GROUP = """SELECT (SELECT group_concat(position) FROM heads WHERE flow BETWEEN ?1 AND ?2),
                   sum(id), sum(revision), count(evicted) FROM flows WHERE id BETWEEN ?1 AND ?2"""

Versions = Mapping[str, str | None]


class MainHeads(NamedTuple):
    name: str
    revision: int
    state: str
    """Its id, or empty without nodes."""


def main_heads(database: Database, pattern: str) -> dict[int, MainHeads]:
    """By their numbers, the flows that match a glob. It opens none, and runs on PostgreSQL too."""
    sql = """SELECT flows.id, name, revision, heads.id FROM flows LEFT JOIN heads ON flow = flows.id AND branch = ?
             WHERE name >= ? AND name < ? AND name != ? ORDER BY name, heads.id"""
    start, found = literal_start(pattern), dict[int, MainHeads]()
    for number, name, revision, head in database.rows(sql, MAIN, start, start + "\U0010ffff" * 65, FLEET_FLOW):
        if number in found:
            found[number] = MainHeads(name, revision, f"{found[number].state}+{head.hex()}")
        elif matches(name, [pattern]):
            found[number] = MainHeads(name, revision, head.hex() if head else "")
    return found


class FlowVersions:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._last: dict[bool, tuple[object, Versions]] = {}
        self._groups: dict[int, tuple[object, dict[str, str | None]]] = {}

    def of(self, names: Iterable[str]) -> Versions:
        return dict(row for name in names for row in self._select("name = ?", name))

    def under(self, prefix: str, revised: bool) -> Versions:
        """The same object for as long as nothing has been written."""
        database, bounds = self._database, (prefix, prefix + "\U0010ffff" * 65)
        with database.lock:
            if database.is_writing():  # it may be rolled back, so nothing is kept
                return dict(self._select(f"revision >= ? AND {_UNDER}", int(revised), *bounds))
            stamp = prefix, database.foreign_commits(), database.value("SELECT total_changes()")
            if revised not in self._last or self._last[revised][0] != stamp:
                found = dict(self._select(f"revision > 0 AND {_UNDER}", *bounds)) if revised else self._all(bounds)
                self._last[revised] = stamp, MappingProxyType(found)
            return self._last[revised][1]

    def _all(self, bounds: tuple[str, str]) -> dict[str, str | None]:
        """It reads again only the groups of flows in which a head has moved."""
        found: dict[str, str | None] = {}
        for first in range(0, (self._database.value("SELECT max(id) FROM flows") or 0) + 1, _GROUP_FLOWS):
            numbers = first, first + _GROUP_FLOWS - 1
            stamp = bounds, self._database.rows(_GROUP, *numbers)
            if first not in self._groups or self._groups[first][0] != stamp:
                self._groups[first] = stamp, dict(self._select(f"id BETWEEN ? AND ? AND {_UNDER}", *numbers, *bounds))
            found |= self._groups[first][1]
        return found

    def _select(self, condition: str, *parameters: object) -> list[tuple[str, str | None]]:
        return self._database.rows(_VERSIONS.format(condition), *parameters, FLEET_FLOW)
