"""The weave of a text: every character that its versions inserted, with who inserted and who removed it.

An insertion goes straight after the character that its writer saw before it; of several there, the newer comes first.
This is the RGA order. A reading of the weave is the text of some versions. Whether concurrent versions may be read
together, or conflict, is for `three_way` to say.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence, Set
from functools import cmp_to_key
from itertools import accumulate, compress
from typing import NamedTuple

from ...graph.ancestry import GENERATION
from . import three_way
from .three_way import Places, Reading

_MEASURED_VIEWS = 16
"""Half as many writers' lines of edits are woven without looking at every run again."""

Splices = Sequence[tuple[int, int, str]]
Older = Callable[[int, int], bool]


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
    by_words: bool = False


class _Run(NamedTuple):
    text: str
    inserter: int
    removers: tuple[int, ...]


class Weave:
    """Versions are numbered as they are added; a set of them is a bit mask. Number 0 is the base.

    Old versions are folded into the base, each as in effect or as undone. It then suits only those who agree on that.
    """

    def __init__(self, base: int, text: str | None, older: Older) -> None:
        self._older = older
        self._by_words: set[int] = set()
        self.horizon = 0  # versions up to this generation may be part of the base, and no longer known
        self.opaque = 0  # up to this one, it is not even known which
        self.left_out: frozenset[int] = frozenset()  # the folded versions that count as undone
        self._folded: set[int] = set()
        self._restart(base, text)

    @classmethod
    def at(cls, edit: Edit, text: str, older: Older) -> Weave:
        """One that starts from a version's text, with no knowledge of its past."""
        weave = cls(edit.position, text, older)
        weave.horizon = weave.opaque = edit.position & GENERATION
        weave.left_out = edit.hidden
        weave._folded.add(edit.position)
        if edit.by_words:
            weave._by_words.add(edit.position)
        return weave

    def _restart(self, base: int, text: str | None) -> None:
        self.views: dict[int, int | None] = {base: None if text is None else 1}  # None: the version is unreadable
        self._positions = [base]
        self._pasts = [1]  # the view of each numbered version
        self._written = {base: 1}  # each view less what was undone for its writer
        self._by_words &= {base}
        self._widths: dict[int, list[int]] = {}  # for the latest views, how much of each run they see
        self._runs = [_Run(text, 0, ())] if text else []

    def among(self, nodes: Iterable[int]) -> set[int]:
        """Those of the nodes that are known as versions."""
        numbered = set(self._positions)
        return {node for node in nodes if node in numbered or node in self._folded}

    def suits(self, undone: Iterable[int]) -> bool:
        return self.left_out == {at for at in undone if at in self._folded or at & GENERATION <= self.opaque}

    def add(self, edit: Edit) -> None:
        self.views[edit.position] = None
        if not edit.edited or any(self.views[version] is None for version in edit.edited):
            return
        repeats = self._repeats(edit.edited, edit.hidden)
        if repeats is None:
            return  # there was no one text to edit
        view, number = self.view(edit.edited), len(self._positions)
        standing = self.without(view, edit.hidden)[0]
        widths = self._widths.pop(standing, None) or self._measure(standing)
        if edit.splices and sum(edit.splices[-1][:2]) > sum(widths) - len(repeats):
            return
        self._widths[standing] = widths[:]
        self._widths[standing | 1 << number] = widths
        while len(self._widths) > _MEASURED_VIEWS:
            del self._widths[next(iter(self._widths))]
        self._positions.append(edit.position)
        self._pasts.append(view | 1 << number)
        self.views[edit.position], self._written[edit.position] = view | 1 << number, standing | 1 << number
        if edit.by_words:
            self._by_words.add(edit.position)
        if repeats:
            ends = [0, *accumulate(len(run.text) for run in self._runs)]
            for at, count in reversed(_stretches(repeats)):
                self._remove(ends, at, count, widths)
        ends = [0, *accumulate(widths)]  # the text's length after so many runs
        for at, removed, inserted in reversed(edit.splices):  # so that the runs before each stay where they were
            # A replacement goes inside what it replaces, so that what others put before or after that stays there.
            inside = int(edit.by_words and removed > 1 and inserted != "")
            place = self._remove(ends, at + inside, removed - inside, widths)
            if inserted:
                self._insert(place, inserted, widths)
            if inside:
                self._remove(ends, at, 1, widths)

    def _remove(self, ends: list[int], at: int, count: int, widths: list[int]) -> int:
        """Mark characters as removed by the last version. Returns the index of the run after the one before them."""
        runs, number = self._runs, len(self._positions) - 1
        stop = self._cut(ends, at + count) if count else 0
        before = len(runs)
        place = self._cut(ends, at)
        for n in range(place, stop + len(runs) - before if count else 0):
            if widths[n]:
                runs[n], widths[n] = runs[n]._replace(removers=(*runs[n].removers, number)), 0
        return place

    def _insert(self, place: int, text: str, widths: list[int]) -> None:
        runs, positions = self._runs, self._positions
        # Versions may be added in any causal order, so newer insertions can be here already.
        while place < len(runs) and self._older(positions[-1], positions[runs[place].inserter]):
            place += 1
        runs.insert(place, _Run(text, len(positions) - 1, ()))
        for each in self._widths.values():
            each.insert(place, len(text) if each is widths else 0)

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
        views = {
            at: view >> last
            for at, view in self.views.items()
            if view and view & folded == folded and self._written[at] & folded == standing
        }
        self.horizon = max([self.horizon, *(position & GENERATION for position in self.views.keys() - views.keys())])
        self.views, self._runs, self._widths = dict(views), runs, {}
        self._positions[1 : last + 1] = []
        self._pasts = [past >> last | 1 for past in self._pasts[last:]]
        self._written = {at: self._written[at] >> last | 1 for at in views}
        self._by_words &= views.keys()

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

    def merged(self, versions: Sequence[int], undone: Set[int]) -> str | None:
        """The text of some readable versions together. None if they conflict."""
        repeats = self._repeats(versions, undone)
        if repeats is None:
            return None
        standing = self.without(self.view(versions), undone)[0]
        return three_way.read(self._chars(), self._reading(standing, repeats)) if repeats else self.read(standing)

    def apart(self, version: int, undone: Set[int]) -> list[str]:
        """A version's own text. If it conflicts with a rewind: the text that the rewind left, and the one written."""
        if (text := self.merged([version], undone)) is not None:
            return [text]
        written, standing = self._written[version], self.without(self.view([version]), undone)[0]
        return [self.read(standing & ~self._built_on(written ^ standing)), self.read(written)]

    def _repeats(self, versions: Sequence[int], undone: Set[int]) -> Places | None:
        """Merge each version with the rewinds that its writer had not seen, and then with the older versions."""
        repeats: Places = frozenset()
        if self._by_words.isdisjoint(versions):
            return repeats
        together = 0
        for version in sorted(set(versions), key=cmp_to_key(self._compare_ages)):
            written, standing = self._written[version], self.without(self.view([version]), undone)[0]
            own: Places | None = frozenset()
            if written != standing:
                later = self._built_on(written ^ standing)
                own = self._three_way(written & ~later, self._reading(written), self._reading(standing & ~later))
            if own is not None and together:
                new = self._three_way(
                    together & standing, self._reading(together, repeats), self._reading(standing, own)
                )
                own = None if new is None else own | new
            if own is None:
                return None
            repeats, together = repeats | own, together | standing
        if not repeats:
            return repeats
        reading = self._reading(together)
        return frozenset(at for at in repeats if reading[at])

    def _compare_ages(self, one: int, other: int) -> int:
        return -1 if self._older(one, other) else 1

    def _three_way(self, before: int, one: Reading, other: Reading) -> Places | None:
        return three_way.repeats(self._chars(), self._reading(before), one, other)

    def _built_on(self, versions: int) -> int:
        """The other versions that have one of these in their past."""
        return sum(1 << n for n, past in enumerate(self._pasts) if past & versions) & ~versions

    def _chars(self) -> str:
        return "".join([run.text for run in self._runs])

    def _reading(self, view: int, left_out: Iterable[int] = ()) -> Reading:
        runs = zip(self._runs, self._widths.get(view) or self._measure(view), strict=True)
        reading = bytearray().join([b"\1" * width if width else bytes(len(run.text)) for run, width in runs])
        for at in left_out:
            reading[at] = 0
        return bytes(reading)

    def _measure(self, view: int) -> list[int]:
        has = [bit == "1" for bit in reversed(f"{view:0{len(self._positions)}b}")]
        return [
            len(text) if has[inserter] and not (removers and any(has[number] for number in removers)) else 0
            for text, inserter, removers in self._runs
        ]


def _stretches(places: Places) -> list[tuple[int, int]]:
    """The start and length of each unbroken stretch, ascending."""
    starts, lasts = (
        sorted(at for at in places if at - 1 not in places),
        sorted(at for at in places if at + 1 not in places),
    )
    return [(start, last + 1 - start) for start, last in zip(starts, lasts, strict=True)]
