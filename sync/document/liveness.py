"""Which records a window's resets leave live, at a cost that does not grow with how often they were repeated.

A dict assignment does not rewrite the leaves that it keeps. So that it survives a concurrent deletion whole, it
shields them: from the deletion, and from whatever the deleting side did to them first.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from ...proto.values import Path
from ..graph.ancestry import GENERATION, NEVER, within
from .window import Clock, Group, Line, Record, Window

_FEW_CLOCKS = 4


class Resets:
    """The records of one group and path, which supersede what they see."""

    def __init__(self, window: Window, lines: dict[int, Line], kill_depth: int) -> None:
        self._window = window
        self.lines = lines
        self.kill_depth = kill_depth  # the length of their path if they are kills, and otherwise NEVER
        self.incoming = any(within(window.incoming, line[-1].position) for line in lines.values())

    @cached_property
    def _clocks(self) -> list[Clock]:
        each = (self._window.clock(line[-1].position) for line in self.lines.values())
        clocks = list({id(clock): clock for clock in each}.values())
        return clocks if len(clocks) <= _FEW_CLOCKS else [Clock.joined(clocks)]

    def follow(self, record: Record) -> bool:
        """Whether any comes after the record. Before the window, only the incoming ones count."""
        window = self._window
        if not within(window.spans, record.position):
            return self.incoming and window.has_seen(record.position)
        chain, generation = window.chain(record.position), record.position & GENERATION
        if (line := self.lines.get(chain)) and window.follows(line[-1], record):
            return True
        return any(clock.get(chain, 0) >= generation for clock in self._clocks)


class Shield(NamedTuple):
    """The dict assignments at one path, and the kills at and above it."""

    path: Path
    keeps: list[Line]
    kills: list[Line]


class Scope(NamedTuple):
    """All that bears on the records at one path."""

    path: Path = ()
    kills: tuple[Resets, ...] = ()
    shields: tuple[Shield, ...] = ()


class Liveness:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._first_kills: dict[tuple[Path, int], list[int]] = {}

    def below(self, scope: Scope, key: object) -> Scope:
        path = (*scope.path, key)
        kills, shields = scope.kills + self.resets(Group.KILLS, path), scope.shields
        if kills and (keeps := self._window.lines(Group.KEEPS, path)):
            shields += (Shield(path, list(keeps.values()), [line for one in kills for line in one.lines.values()]),)
        return Scope(path, kills, shields)

    def resets(self, group: Group, path: Path) -> tuple[Resets, ...]:
        lines = self._window.lines(group, path)
        return (Resets(self._window, lines, len(path) if group is Group.KILLS else NEVER),) if lines else ()

    def is_live(self, record: Record, resets: Iterable[Resets], scope: Scope) -> bool:
        for one in resets:
            if one.follow(record) and not (
                scope.shields and all(self._spared(record, line, one.kill_depth, scope) for line in one.lines.values())
            ):
                return False
        return True

    def live(self, group: Group, resets: Iterable[Resets], scope: Scope) -> Iterator[Record]:
        """The window's live records of a group."""
        for line in self._window.lines(group, scope.path).values():
            for record in reversed(line):
                if self.is_live(record, resets, scope):
                    yield record
                elif not scope.shields:
                    break

    def _spared(self, record: Record, resets: Line, kill_depth: int, scope: Scope) -> bool:
        window, end = self._window, len(resets)
        while end and window.follows(resets[end - 1], record):
            keep = self._protector(record.position, resets[end - 1].position, kill_depth, scope)
            if not keep:
                return False
            end = window.seen(resets, keep)  # it shields from all the earlier ones too, back to those that it saw
        return True

    def _protector(self, entry: int, reset: int, kill_depth: int, scope: Scope) -> int:
        """A dict assignment that has seen the entry but not the reset, nor been seen by a kill since the reset."""
        sees = self._window.sees
        for shield in scope.shields:
            for line in shield.keeps:
                at = bisect_left(line, True, key=lambda keep: sees(keep.position, reset))
                if at and sees(keep := line[at - 1].position, entry) and not sees(reset, keep):
                    if kill_depth <= len(shield.path):
                        return keep
                    if any(not sees(kill, keep) for kill in self._kills_since(shield, reset)):
                        return keep
        return 0

    def _kills_since(self, shield: Shield, node: int) -> list[int]:
        """From each line, the first kill that has seen the node."""
        found = self._first_kills.get((shield.path, node))
        if found is None:
            sees = self._window.sees
            found = self._first_kills[shield.path, node] = [
                line[bisect_left(line, True, key=lambda kill: sees(kill.position, node))].position
                for line in shield.kills
                if sees(line[-1].position, node)
            ]
        return found

    def ceiling(self, path: Path) -> int:
        """NEVER, unless a new shield at `path` may protect what the starting document has already dropped.

        The merge must then start again, from a state whose generations are all below the result.
        """
        window, scope, lowest = self._window, Scope(), NEVER
        for key in path:
            scope = self.below(scope, key)
        if not scope.shields or scope.shields[-1].path != path:
            return NEVER
        _, keeps, kills = scope.shields[-1]
        incoming = window.incoming
        new_kills = [line for line in kills if within(incoming, line[-1].position)]
        below = [*window.lines(Group.ANY_BELOW, path).values(), *kills]
        applied = [line for line in below if not within(incoming, line[0].position)]
        for line in keeps:
            for keep, _, _, _ in line:
                if not within(incoming, keep):
                    if keep & GENERATION < lowest and any(
                        within(incoming, kill) for kill in window.concurrent(new_kills, keep)
                    ):
                        lowest = keep & GENERATION
                elif applied and any(window.concurrent(kills, keep)):
                    for other in applied:
                        if other[0].position & GENERATION < lowest:
                            missed = other[(at := window.seen(other, keep)) : at + 1]
                            if missed and not within(incoming, missed[0].position):
                                lowest = min(lowest, missed[0].position & GENERATION)
                    break  # the later ones have missed no more
        return lowest
