"""Texts as their edits put them together: no record need hold a word that a reader of the state sees."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ....proto import values
from ....proto.records import Kind, TextEdit
from ....proto.values import Path
from ...document.cells import TEXTS, Write
from ...document.text.diff import splices
from ...document.text.weave import Splices, spliced
from ...graph.ancestry import Heads
from ...history.open_flow import OpenFlow
from ...storage.chunks import Trimmed

_CACHED_CHARS = 32 << 20

Place = tuple[int, int]


class Version(NamedTuple):
    position: int
    path: Path


class _Edit(NamedTuple):
    edited: Sequence[Version]
    splices: Splices | None
    """None unless they apply to the one version that was edited, as it stands."""


class Passage(NamedTuple):
    """A stretch of a text in which characters from different records meet."""

    versions: Sequence[Version]
    """One version, or the concurrent ones whose merge it is from."""
    whole: str
    start: int
    stop: int


class TextHistory:
    def __init__(self, flow: OpenFlow, reach: int) -> None:
        self._flow = flow
        self._reach = reach
        self._edits: dict[Version, _Edit] = {}
        self._children: defaultdict[Version, list[Version]] = defaultdict(list)
        self._forked: set[Path] = set()
        self._texts: dict[Version, str | None] = {}
        self._cached_chars = 0
        self._differences: dict[tuple[Version, Version], Splices] = {}
        self._traced: set[tuple[Version, Place]] = set()  # or each merge would double the ways back

    def add(self, version: Version, kind: Kind, value: Any) -> list[Passage]:
        """Take a text or an edit, after those of its node's ancestors. Returns what it put together."""
        if kind is Kind.TEXT:
            self._edits[version] = _Edit((), None)
            self._remember(version, value if type(value) is str else None)
            return []
        _, ids, changes, hidden, _ = TextEdit(*value)
        named = (Version(self._flow.position_of(node) or 0, version.path) for node in ids)
        edited = [one for one in named if one in self._edits and one != version]
        plain = len(edited) == len(ids) == 1 and not hidden
        self._edits[version] = _Edit(edited, changes if plain else None)
        for one in edited:
            self._children[one].append(version)
            if len(self._children[one]) > 1:
                self._forked.add(version.path)
        if not plain:
            self._texts.pop(version, None)
            text = self._text(version)
            return [Passage([version], text, 0, len(text))] if text else []
        before = self._text(edited[0])
        text = None if before is None else spliced(before, changes)
        self._remember(version, text)
        if before is not None:  # an edit writes a whole word again, but its letters came from the edits before
            exact = [
                (at + n, gone, added)
                for at, count, new in changes
                for n, gone, added in splices(before[at : at + count], new)
            ]
            self._edits[version] = _Edit(edited, exact)
        return [Passage([version], text, *place) for place in self._around(changes)] if text else []

    def _around(self, changes: Splices) -> list[Place]:
        places: list[Place] = []
        shift = 0
        for at, removed, inserted in changes:
            start, stop = max(at + shift - self._reach, 0), at + shift + len(inserted) + self._reach
            places.append((places.pop()[0] if places and start <= places[-1][1] else start, stop))
            shift += len(inserted) - removed
        return places

    def merged(self, starts: Sequence[int]) -> Iterator[Passage]:
        """What merges and rewinds put together, given the first node of each segment. Call it after every `add`."""
        flow = self._flow
        paths = {version.path for version in self._children} if flow.rewound_since(0) else self._forked
        if not paths:
            return
        states: set[Heads] = {flow.heads(branch) for branch in flow.branches()}
        for start in starts:
            segment = flow.graph.segment(start >> 32)
            if len(segment.parents) > 1:
                states.add(flow.graph.reduce(segment.parents))
            if segment.target is not None:
                states.add((start,))
        seen = set()
        for heads in sorted(states):
            for path in paths:
                writes = self._writes(heads, path)
                for first in {write.first for write in writes}:
                    group = [write for write in writes if write.first == first]
                    key = path, tuple((write.position, write.hidden) for write in group)
                    if (len(group) > 1 or group[0].hidden) and key not in seen:
                        seen.add(key)
                        for text in filter(None, map(self._read, group if group[0].unmerged else group[:1])):
                            yield Passage([Version(write.position, path) for write in group], text, 0, len(text))

    def sources(self, passage: Passage, places: Callable[[str], Iterator[Place]]) -> set[Version]:
        """The versions that have any character of what `places` finds in the passage, less some given before."""
        versions, whole, offset, stop = passage
        held = [(offset + start, offset + end) for start, end in places(whole[offset:stop])]
        if not held:
            return set()
        queue = [(one, _earlier(held, splices(self._text(one) or "", whole))) for one in versions]
        found = set(versions)
        while queue:
            version, held = queue.pop()
            held = [place for place in held if (version, place) not in self._traced]
            if not held or version not in self._edits:
                continue
            self._traced.update((version, place) for place in held)
            found.add(version)
            edit = self._edits[version]
            for one in edit.edited:
                if edit.splices is None and (one, version) not in self._differences:
                    self._differences[one, version] = splices(self._text(one) or "", self._text(version) or "")
                changes = self._differences[one, version] if edit.splices is None else edit.splices
                queue.append((one, _earlier(held, changes)))
        return found

    def built_on(self, versions: set[Version]) -> set[Version]:
        """These versions and all later ones, which cannot be read without them and may hold pieces of them."""
        found, queue = set(versions), list(versions)
        while queue:
            later = set(self._children.get(queue.pop(), ())) - found
            found |= later
            queue += later
        return found & self._edits.keys()

    def _text(self, version: Version) -> str | None:
        if version not in self._texts:
            writes = self._writes((version.position,), version.path)
            own = next((write for write in writes if write.position == version.position), None)
            self._remember(version, None if own is None else self._read(own))
        return self._texts[version]

    def _remember(self, version: Version, text: str | None) -> None:
        self._cached_chars += len(text or "")
        if self._cached_chars > _CACHED_CHARS:
            self._texts, self._cached_chars = {}, len(text or "")
        self._texts[version] = text

    def _writes(self, heads: Heads, path: Path) -> list[Write]:
        try:
            cell = self._flow.with_state(heads, lambda root: root.at(path))
        except Trimmed:  # so nobody can read it here. Its records are searched all the same
            return []
        return [write for write in cell.writes if write.kind in TEXTS and write.value]

    def _read(self, write: Write) -> str | None:
        data = self._flow.value(write.value or b"")
        text = values.decode(data) if data else None
        return text if type(text) is str else None


def _earlier(places: list[Place], changes: Splices) -> list[Place]:
    """Where the characters at `places` were before the changes, less those that the changes inserted."""
    kept = []
    done = shift = 0
    for at, removed, inserted in (*changes, (1 << 62, 0, "")):
        for start, stop in places:
            low, high = max(start - shift, done), min(stop - shift, at)
            if low < high:
                kept.append((low, high))
        done, shift = at + removed, shift + len(inserted) - removed
    return kept
