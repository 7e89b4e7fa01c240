"""Finds a text that came into a LangGraph thread in pieces, so that no one part holds all of it.

The pieces are the passages of a text that grew, or the strings and messages that were written to one place one after
another. Where they spell the text, each string at that place which shows some of it goes too: earlier versions, and
the writes. So does an earlier version of a message that grew.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from ..threads.objects import MAX_DEPTH
from ..threads.parts import ADDRESS_BYTES, MAX_PARTS, is_stored
from .strings import Sought
from .thread_layout import UNKNOWN, Event, Part, Ref, read_part

Place = tuple[object, ...]  # a channel's name, and the keys of dicts below it

_INPUT = "__start__"  # this channel holds the others by name
_TELLING_CHARS = 16  # a message this long that starts another counts as its version: adding chunks changes the id


class _TooLarge(Exception):
    """No saver would read it."""


def pieces_of(sought: Sought, parts: Mapping[bytes, Part], events: Sequence[Event]) -> set[bytes]:
    """The addresses of the parts that hold a piece. `events` are one life's, ancestors first."""
    strings = _Strings(parts)
    for event in events:
        strings.add(event)
    found = set(_earlier_versions(sought, parts.values()))
    for place, run in strings.runs():
        whole = "".join([(part.text or "")[part.repeated :] for part in run])
        for start, stop in sought.places(whole) if sought.in_text(whole) else ():
            found.update(_reaching(run, start, stop))
            found.update(
                text
                for text in strings.at[place]
                if whole.find(text, max(start - len(text) + 1, 0), stop + len(text) - 1) >= 0
            )
    return {address for address, part in parts.items() if part.kind != "key" and part.text in found}


def _earlier_versions(sought: Sought, parts: Iterable[Part]) -> Iterator[str]:
    messages = {(part.message_id, part.text) for part in parts if part.message_id is not None and part.text}
    for message_id, whole in messages:
        for start, _ in islice(sought.places(whole), 1) if sought.in_text(whole) else ():
            for other_id, text in messages:
                is_version = len(text) >= _TELLING_CHARS or (message_id and other_id == message_id)
                if is_version and len(text) > start and whole.startswith(text):
                    yield text


def _reaching(run: list[Part], start: int, stop: int) -> Iterator[str]:
    end = 0
    for part in run:
        begin = end - part.repeated
        end = begin + len(part.text or "")
        if part.text and begin < stop and end > start:
            yield part.text


class _Strings:
    def __init__(self, parts: Mapping[bytes, Part]) -> None:
        self.at: dict[Place, set[str]] = defaultdict(set)
        """Every string and passage that was at a place. Not the items of a list."""
        self._parts, self._left = parts, 0
        self._pages: dict[Ref, list[Part]] = {}
        self._seen: set[tuple[Place, Ref]] = set()
        self._versions: dict[Place, list[list[Part]]] = defaultdict(list)
        self._parents: dict[tuple[str, str], tuple[str, str]] = {}
        self._writes: dict[tuple[str, str], list[tuple[Place, list[Part]]]] = defaultdict(list)

    def add(self, event: Event) -> None:
        is_write = event.parent is None
        if event.parent is not None:
            self._parents[event.ns, event.checkpoint] = event.ns, event.parent
        for name, ref in event.channels:
            place, self._left = () if name == _INPUT else (name,), MAX_PARTS
            if is_write or (place, ref) not in self._seen:
                self._seen.add((place, ref))
                with suppress(_TooLarge):
                    found = list(self._walk(self._part(ref), place, is_write, 0))
                    self._writes[event.ns, event.checkpoint] += found if is_write else []

    def runs(self) -> Iterator[tuple[Place, list[Part]]]:
        """Each text that no later one extends, and the writes on the way to each last checkpoint."""
        for place, versions in self._versions.items():
            yield from ((place, version) for version in versions)
        for end in (self._parents.keys() | self._writes.keys()) - set(self._parents.values()):
            line = {end: None}
            while (end := self._parents.get(end, end)) not in line:
                line[end] = None
            written: dict[Place, list[Part]] = defaultdict(list)
            for checkpoint in reversed(line):
                for place, run in self._writes.get(checkpoint, ()):
                    written[place] += run
            yield from written.items()

    def _part(self, ref: Ref) -> Part:
        return self._parts.get(ref[:ADDRESS_BYTES], UNKNOWN) if is_stored(ref) else read_part(ref)

    def _members(self, part: Part, depth: int) -> list[Part]:
        members: list[Part] = []
        for ref in part.refs:
            member = self._part(ref)
            if member.kind == "page" and ref not in self._pages and depth < MAX_DEPTH:
                self._pages[ref] = self._members(member, depth + 1)
            found = self._pages.get(ref, [member])
            self._left -= len(found) + 1
            if self._left < 0:
                raise _TooLarge
            members += found
        return members

    def _walk(self, part: Part, place: Place, is_write: bool, depth: int) -> Iterator[tuple[Place, list[Part]]]:
        if part.kind == "text" or (part.kind == "item" and part.text):
            run = self._members(part, depth) if part.kind == "text" else [part]
            self._note_version(place, run)
            yield place, run
        elif part.kind == "list" and is_write:
            yield (*place, None), [item for item in self._members(part, depth) if item.text]
        elif depth >= MAX_DEPTH:
            return
        elif part.kind == "entry" and len(part.refs) == 2:
            key, value = map(self._part, part.refs)
            yield from self._walk(value, (*place, key.text), is_write, depth + 1)
        elif part.kind in ("dict", "snapshot", "overwrite", "send"):
            for member in self._members(part, depth):
                yield from self._walk(member, () if part.kind == "send" else place, is_write, depth + 1)

    def _note_version(self, place: Place, run: list[Part]) -> None:
        versions, known = self._versions[place], 0
        for at in range(len(versions) - 1, max(len(versions) - 5, -1), -1):  # writes come between a text's versions
            if run[: len(versions[at])] == versions[at]:
                known = len(versions.pop(at))
                break
        versions.append(run)
        self.at[place].update(part.text for part in run[known:] if part.text)
