"""Data that arrives in pieces: a text that is written again as it grows or is edited, or a list of strings.

No piece shows what it will become, so it is stored. The update that completes a finding erases the records that hold
the earlier pieces, in its own transaction, and writes again whatever else they held.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ...proto import values
from ...proto.limits import MAX_DEPTH
from ...proto.names import is_key
from ...proto.records import Kind, is_reference
from ...proto.values import Path
from ...sync.document import reading
from ...sync.document.cells import TEXTS, Cell, Shape
from ...sync.document.deltas import Append, Text
from ...sync.flow.erase.plan import erasable_authors
from ...sync.graph.ancestry import Heads
from ...sync.history.host import Host
from ...sync.history.open_flow import OpenFlow
from ...sync.history.values import IfAbsent, Values
from . import pieces
from .pieces import JOINED_CHARS, Finding, Replacement
from .policy import Redaction

MAX_OPEN_FINDINGS = 64
"""For each flow."""
_MAX_OPEN_CHARS = 16 << 10


class _Open(NamedTuple):
    """A path's latest finding, which the next piece may continue: detectors fire before an address has ended."""

    at: int
    """Where its placeholder starts in the text, or the index of the list's item that has it."""
    stored: str
    """Its placeholder."""
    data: str


_open_findings: WeakKeyDictionary[OpenFlow, dict[Path, _Open]] = WeakKeyDictionary()


class Streams:
    """For one update on `base`. The caller holds the database's lock."""

    def __init__(self, policy: Redaction, host: Host, flow: OpenFlow, base: Heads) -> None:
        self._policy, self._host, self._flow, self.base = policy, host, flow, base
        self._open = _open_findings.setdefault(flow, {})
        self._opened: dict[Path, _Open | None] = {}
        self.targets: dict[bytes, set[int]] = {}
        """The parts to erase first, by node."""

    def joined(self, delta: Mapping[Any, Any], above: Path = ()) -> dict[Any, Any]:
        """The delta, changed so that redacting it takes out what its pieces complete."""
        result = dict(delta)
        for key, value in delta.items():
            path, kind = (*above, *key) if type(key) is tuple and not above else (*above, key), type(value)
            if kind is dict and len(path) < MAX_DEPTH:
                result[key] = self.joined(value, path)
            elif kind not in (str, Text, Append) or not path or not all(map(is_key, path)):
                continue
            elif kind is str:
                result[key] = self._text(path, value)
            elif kind is Text and type(value.text) is str:
                result[key] = Text(self._text(path, value.text))
            elif kind is Append and value.items and all(type(item) is str for item in value.items):
                result[key] = Append(*self._items(path, value.items))
        return result

    def written(self) -> None:
        """Once the update is stored."""
        if self._opened and (transaction := self._host.transaction):
            restore = partial(_open_findings.__setitem__, self._flow, dict(self._open))
            transaction.restore.setdefault((Streams, self._flow), restore)
        for path, finding in self._opened.items():
            self._open.pop(path, None)
            if finding and len(finding.data) <= _MAX_OPEN_CHARS:
                self._open[path] = finding
        while len(self._open) > MAX_OPEN_FINDINGS:
            del self._open[next(iter(self._open))]

    def _stored_path(self, path: Path) -> Path:
        stored: Path = next(iter(self._policy.value({path})))
        return stored

    def _text(self, path: Path, text: str) -> str:
        last = self._open.get(path)
        if last and text.startswith(last.stored, last.at):  # the writer read the placeholder back
            whole = text[: last.at] + last.data + text[last.at + len(last.stored) :]
            found = self._policy.replacements(whole, path)
            if any(start <= last.at and last.at + len(last.data) <= stop for start, stop, _ in found):
                text = whole
        elif last:
            self._opened[path] = None
        if found := self._policy.replacements(text, path):
            (redacted,) = pieces.without([text], found)
            start, stop, placeholder = found[-1]
            at = len(redacted) - (len(text) - stop) - len(placeholder)
            self._opened[path] = _Open(at, placeholder, text[start:stop])
            self._erase_versions(path, pieces.in_context(text, found), redacted)
        return text

    def _erase_versions(self, path: Path, findings: list[Finding], redacted: str) -> None:
        stored_path, doomed = self._stored_path(path), []
        for n, (positions, version) in enumerate(self._versions(stored_path)):
            if n == 0:
                findings = [one for one in findings if one.grew_from(version, redacted)]
                # What was stored whole was written without this policy, and is for its owner to erase.
                whole = self._policy.replacements(version, path) if findings else []
                findings = [one for one in findings if all(version[at:to] != one.data for at, to, _ in whole)]
            if not any(one.is_partly_in(version, redacted) for one in findings):
                break
            doomed += positions
        needed = self._versions_elsewhere(stored_path) if doomed else []
        for position in doomed:
            if self._may_erase(position) and not self._flow.graph.includes(needed, [position]):
                self._erase(position, self._values_at(position, stored_path, (Kind.SET, *TEXTS)))

    def _versions(self, path: Path) -> Iterator[tuple[list[int], str]]:
        """The texts that the path has had, newest first, each with the nodes that wrote it."""
        flow, heads = self._flow, self.base
        while options := (cell := flow.engine.root(heads).at(path)).options():
            shape, shown = options[0]
            text = reading.read(cell, Values(flow, IfAbsent.SKIP)) if shape is Shape.VALUE else None
            if shown is None or type(text) is not str:
                return
            positions = [write.position for write in cell.writes if write.value == shown.value]
            yield positions, text
            heads = flow.graph.reduce([parent for position in positions for parent in flow.graph.parents(position)])

    def _versions_elsewhere(self, path: Path) -> list[int]:
        """Of a `Text`, on other branches or not yet read. They could not be read without those that they edit."""
        flow = self._flow
        others = [head for head in flow.head_table.admitted() if not flow.graph.includes(self.base, [head])]
        return [
            one.position for head in others for one in flow.engine.root((head,)).at(path).writes if one.kind in TEXTS
        ]

    def _items(self, path: Path, items: tuple[str, ...]) -> list[str]:
        if not self._policy.keeps(path):
            return list(items)
        stored_path = self._stored_path(path)
        cell = self._flow.engine.root(self.base).at(stored_path)
        # A finding that one item holds is whole: in a log, the next line does not continue it.
        new = [self._policy.value(item, path) for item in items]
        positions, old = self._last_items(cell)
        offset = (cell.items.length if cell.items else 0) - len(old)
        known, found = self._continued(self._open.get(path), offset, old, new) or (old, self._completed(path, old, new))
        if not found:
            return new
        start, stop, placeholder = found[-1]
        index = bisect_right(list(accumulate(map(len, [*known, *new]))), start)
        self._opened[path] = _Open(offset + index, placeholder, "".join([*known, *new])[start:stop])
        changed = pieces.without([*known, *new], found)
        first = next((n for n, item in enumerate(old) if item != changed[n]), len(old))
        if not all(map(self._may_erase, positions[first:])):
            size = sum(map(len, known))
            return pieces.without(new, [(max(at - size, 0), to - size, name) for at, to, name in found])
        for position, count in Counter(positions[first:]).items():
            self._erase(position, self._values_at(position, stored_path, (Kind.APPEND,))[-count:])
        return changed[first:]

    def _completed(self, path: Path, old: list[str], new: list[str]) -> list[Replacement]:
        """The findings that span items, and end in a new one."""
        size = sum(map(len, old))
        found = pieces.crossing([*old, *new], self._policy.replacements("".join([*old, *new])))
        is_cut = size >= JOINED_CHARS
        found = [one for one in found if one[1] > size and not (is_cut and one[0] == 0)]
        is_named = bool(found) and self._is_named(path, "".join([*old, *new]))
        return [one for one in found if is_named or pieces.is_streamed([*old, *new], one[0], one[1])]

    def _is_named(self, path: Path, text: str) -> bool:
        """Whether it is a number under a key that says what it is, such as `card_number`."""
        return text.isdecimal() and len(text) < JOINED_CHARS and self._policy.value(int(text), path) != int(text)

    def _continued(
        self, last: _Open | None, offset: int, old: list[str], new: list[str]
    ) -> tuple[list[str], list[Replacement]] | None:
        """If the new items continue the last finding: the old ones with its data put back, and the findings."""
        if last is None or not 0 <= (n := last.at - offset) < len(old) or last.stored not in old[n]:
            return None
        before, _, after = old[n].rpartition(last.stored)
        known, start = [*old[:n], before + last.data + after, *old[n + 1 :]], sum(map(len, old[:n])) + len(before)
        size, replacements = sum(map(len, known)), self._policy.replacements("".join([*known, *new]))
        found = [one for one in replacements if one[1] > size]
        return (known, found) if found and found[0][0] <= start else None

    def _last_items(self, cell: Cell) -> tuple[list[int], list[str]]:
        """The strings that the list ends with, and the nodes that appended them."""
        positions: list[int] = []
        texts: list[str] = []
        size = 0
        for position, stored in self._newest_first(cell):
            text = None if is_reference(stored) else values.decode(stored)
            if type(text) is not str or size >= JOINED_CHARS or len(texts) >= 2 * JOINED_CHARS:
                break
            positions.append(position)
            texts.append(text)
            size += len(text)
        return positions[::-1], texts[::-1]

    def _newest_first(self, cell: Cell) -> Iterator[tuple[int, bytes]]:
        if cell.items:
            yield from reversed(cell.items.tail)
            for page in reversed(cell.items.pages):
                yield from reversed(page.items(self._flow))

    def _may_erase(self, position: int) -> bool:
        return erasable_authors(self._host, self._flow)(self._flow.header(position).author)

    def _values_at(self, position: int, path: Path, kinds: tuple[Kind, ...]) -> list[int]:
        """The indexes of the parts that hold the values of a node's records at this path."""
        body = self._flow.readable(self._flow.node(position))[0]
        (operations, skipped), erased = body.operations(), body.erased()
        parts = [key + 1 for key in range(0, len(body.parts), 2) if key not in erased]
        records = () if skipped else zip(parts, operations, strict=True)
        return [part for part, one in records if one.kind in kinds and one.path == path and one.value is not None]

    def _erase(self, position: int, parts: list[int]) -> None:
        if parts:
            self.targets.setdefault(self._flow.id_of(position), set()).update(parts)
