"""The weave of a text: every character that its versions inserted, with who inserted and who removed it.

An insertion goes straight after the character that its writer saw before it; of several there, the newer comes first.
This is the RGA order.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence, Set
from itertools import accumulate, compress
from typing import NamedTuple

from ...graph.ancestry import GENERATION

_MEASURED_VIEWS = 16
"""Half as many writers' lines of edits are woven without looking at every run again."""

Splices = Sequence[tuple[int, int, str]]


def spliced(text: str, splices: Splices) -> str | None:
    """None if a splice lies outside the text."""
    parts: list[str] = []
    done = 0
    for at, removed, inserted in splices:
        parts += text[done:at], inserted
        done = at + removed
    return "".join(parts) + text[done:] if done <= len(text) else None


class Edit(NamedTuple):
    position: int
    edited: Sequence[int]
    """The versions that it builds on. With none, it makes no sense."""
    splices: Splices = ()
    hidden: frozenset[int] = frozenset()
    """The versions that were undone for its writer, and so do not count for its splices."""


class _Run(NamedTuple):
    text: str
    inserter: int
    removers: tuple[int, ...]


class Weave:
    """Versions are numbered as they are added; a set of them is a bit mask. Number 0 is the base.

    Old versions are folded into the base, each as in effect or as undone. It then suits only those who agree on that.
    """

    def __init__(self, base: int, text: str | None) -> None:
        self.horizon = 0  # versions up to this generation may be part of the base, and no longer known
        self.opaque = 0  # up to this one, it is not even known which
        self.left_out: frozenset[int] = frozenset()  # the folded versions that count as undone
        self._folded: set[int] = set()
        self._restart(base, text)

    @classmethod
    def at(cls, version: int, text: str, hidden: Iterable[int]) -> Weave:
        """One that starts from a version's text, with no knowledge of its past."""
        weave = cls(version, text)
        weave.horizon = weave.opaque = version & GENERATION
        weave.left_out = frozenset(hidden)
        weave._folded.add(version)
        return weave

    def _restart(self, base: int, text: str | None) -> None:
        self.views: dict[int, int | None] = {base: None if text is None else 1}  # None: the version is unreadable
        self._positions = [base]
        self._widths: dict[int, list[int]] = {}  # for the latest views, how much of each run they see
        self._runs = [_Run(text, 0, ())] if text else []

    def among(self, nodes: Iterable[int]) -> set[int]:
        """Those of the nodes that are known as versions."""
        numbered = set(self._positions)
        return {node for node in nodes if node in numbered or node in self._folded}

    def suits(self, undone: Iterable[int]) -> bool:
        return self.left_out == {at for at in undone if at in self._folded or at & GENERATION <= self.opaque}

    def add(self, edit: Edit, older: Callable[[int, int], bool]) -> None:
        self.views[edit.position] = None
        if not edit.edited or any(self.views[version] is None for version in edit.edited):
            return
        view, number = self.view(edit.edited), len(self._positions)
        standing = self.without(view, edit.hidden)[0]
        widths = self._widths.pop(standing, None) or self._measure(standing)
        ends = [0, *accumulate(widths)]  # the text's length after so many runs
        if edit.splices and sum(edit.splices[-1][:2]) > ends[-1]:
            return
        self._widths[standing] = widths[:]
        self._widths[standing | 1 << number] = widths
        while len(self._widths) > _MEASURED_VIEWS:
            del self._widths[next(iter(self._widths))]
        self._positions.append(edit.position)
        self.views[edit.position] = view | 1 << number
        runs = self._runs
        for at, removed, inserted in reversed(edit.splices):  # so that the runs before each stay where they were
            stop = self._cut(ends, at + removed) if removed else 0
            count = len(runs)
            place = self._cut(ends, at)
            for n in range(place, stop + len(runs) - count if removed else 0):
                if widths[n]:
                    runs[n], widths[n] = runs[n]._replace(removers=(*runs[n].removers, number)), 0
            if inserted:
                # Versions may be added in any causal order, so newer insertions can be here already.
                while place < len(runs) and older(edit.position, self._positions[runs[place].inserter]):
                    place += 1
                runs.insert(place, _Run(inserted, number, ()))
                for each in self._widths.values():
                    each.insert(place, len(inserted) if each is widths else 0)

    def _cut(self, ends: list[int], offset: int) -> int:
        """Make a run end after this many characters. Returns the index of the next."""
        after = bisect_left(ends, offset)
        if ends[after] > offset:
            run, length = self._runs[after - 1], offset - ends[after - 1]
            head, tail = run.text[:length], run.text[length:]
            self._runs[after - 1 : after] = run._replace(text=head), run._replace(text=tail)
            for widths in self._widths.values():
                widths[after - 1 : after] = (len(head), len(tail)) if widths[after - 1] else (0, 0)
            ends[after:] = [offset]
        return after

    def collapse(self, edit: Edit) -> None:
        """Make the base of a version on which alone all later ones build."""
        view = self.views[edit.position]
        undone = edit.hidden - {edit.position}
        standing, hidden = self.without(view or 0, undone)
        text = None if view is None else self.read(standing)
        self._folded.update(at for n, at in enumerate(self._positions) if (view or 0) >> n & 1)
        self.left_out, self.horizon = frozenset(hidden), edit.position & GENERATION
        self._restart(edit.position, text)

    def fold(self, keep: int, undone: frozenset[int]) -> None:
        """Make part of the base whatever the last `keep` versions all build on, betting that later ones will too."""
        if len(self._positions) < 2 * keep:
            return
        common = -1
        for position in self._positions[-keep:]:
            common &= self.views.get(position) or -1
        last = (~common & common + 1).bit_length() - 2  # the end of its unbroken start
        if last < max(keep // 4, 1):
            return
        folded = (2 << last) - 1
        standing, hidden = self.without(folded, undone)
        self.left_out = frozenset(hidden)
        self._folded.update(self._positions[: last + 1])
        runs: list[_Run] = []
        for text, inserter, removers in self._runs:
            if (inserter <= last and not standing >> inserter & 1) or any(standing >> one & 1 for one in removers):
                run = _Run("", 0, ())  # an insertion before it must still stop here
            else:
                run = _Run(text, max(inserter - last, 0), tuple(one - last for one in removers if one > last))
            if runs and runs[-1][1:] == run[1:] == (0, ()):
                run = run._replace(text=runs.pop().text + run.text)
            runs.append(run)
        views = {at: view >> last for at, view in self.views.items() if view and view & folded == folded}
        self.horizon = max([self.horizon, *(position & GENERATION for position in self.views.keys() - views.keys())])
        self.views, self._runs, self._widths = dict(views), runs, {}
        self._positions[1 : last + 1] = []

    def view(self, versions: Iterable[int]) -> int:
        view = 0
        for version in versions:
            view |= self.views[version] or 0
        return view

    def without(self, view: int, undone: Set[int]) -> tuple[int, tuple[int, ...]]:
        """The view less the `undone` versions, and the positions of those that it had. The base must suit them."""
        numbered = enumerate(self._positions) if undone else ()
        found = {at: 1 << n for n, at in numbered if at in undone and view >> n & 1 and at not in self._folded}
        return view & ~sum(found.values()), tuple(sorted({*found, *self.left_out}))

    def read(self, view: int) -> str:
        return "".join([run.text for run in compress(self._runs, self._widths.get(view) or self._measure(view))])

    def _measure(self, view: int) -> list[int]:
        has = [bit == "1" for bit in reversed(f"{view:0{len(self._positions)}b}")]
        return [
            len(text) if has[inserter] and not (removers and any(has[number] for number in removers)) else 0
            for text, inserter, removers in self._runs
        ]
