"""What a policy's detectors find in what a flow has stored already."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...proto import values
from ...proto.records import Kind, Operation
from ...proto.values import Path
from ...sync.document.cells import TEXTS
from ...sync.flow.erase.search import segment_starts
from ...sync.flow.erase.stored import content, records
from ...sync.flow.erase.texts import Passage, TextHistory, Version
from ...sync.history.open_flow import OpenFlow
from ...sync.history.values import IfAbsent, Values
from . import pieces
from .finder import REACH, Finder, Found

_MAX_COMPARED_CHARS = 1 << 20


@dataclass
class Finding:
    """All that one detector found at one path."""

    detector: str
    path: Path
    """Empty for metadata."""
    data: dict[str, None] = field(default_factory=dict)
    """Each different text, oldest first."""
    nodes: dict[str, None] = field(default_factory=dict)


class Scanner(Finder):
    def scan(self, flow: OpenFlow) -> list[Finding]:
        """Every branch and all of history. The caller holds the database's lock."""
        findings: dict[tuple[Path, str], Finding] = {}

        def note(position: int, path: Path, found: Found, again: bool = True) -> None:
            finding = findings.setdefault((path, found[0]), Finding(found[0], path))
            if again or found[1] not in finding.data:
                finding.data[found[1]] = finding.nodes[flow.id_of(position).hex()] = None

        history, source = TextHistory(flow, REACH), Values(flow, IfAbsent.FETCH)
        versions: dict[Path, str] = {}
        ends: dict[Path, str] = {}
        for record in records(flow):
            position, path, operation = record.position, record.path, record.operation
            value, passages = content(source, record), []
            if operation and operation.kind in TEXTS and record.stored:
                whole = values.decode(record.stored) if operation.kind is Kind.EDIT else value
                passages = history.add(Version(position, path), operation.kind, whole)
            for found in self.inside(path if operation else record.key) + self.inside(
                None if passages else value, path
            ):
                note(position, path, found)
            text = passages[-1].whole if passages else value
            for found in self._in_pieces(operation, text, versions, ends) if operation else ():
                note(position, path, found, again=False)
            for passage in passages:
                for found in self._within(passage):
                    note(position, path, found, again=False)
        for passage in history.merged(segment_starts(flow)):
            for found in self._within(passage):
                note(*passage.versions[-1], found, again=False)
        return list(findings.values())

    def _in_pieces(
        self, operation: Operation, text: Any, versions: dict[Path, str], ends: dict[Path, str]
    ) -> Iterator[Found]:
        """What appended items hold together, and what a version held of something that the next one redacted.

        `versions` has each path's latest text, and `ends` the end of each list.
        """
        kind, path, _ = operation
        earlier, end = versions.pop(path, None), ends.pop(path, "")
        if type(text) is not str:
            return
        if kind is Kind.APPEND:
            joined, found = end + text, self.find(end + text)
            whole = self.find(text)
            # A finding that grows with each item is reported as it grows, as in a text that is edited.
            for start, stop, name in () if whole else pieces.crossing([end, text], found):
                if start > 0 or len(end) < pieces.JOINED_CHARS:
                    yield name, joined[start:stop]
            ends[path] = text[whole[-1][1] :][-pieces.JOINED_CHARS :] if whole else joined[-pieces.JOINED_CHARS :]
        elif kind in (Kind.SET, *TEXTS):
            if len(text) <= _MAX_COMPARED_CHARS:
                versions[path] = text
            if (
                earlier
                and "[" in text
                and (piece := pieces.replaced_piece(earlier, text))
                and piece[0] in self.detectors
            ):
                yield piece

    def _within(self, passage: Passage) -> Iterator[Found]:
        text = passage.whole[passage.start : passage.stop]
        for start, stop, name in self.find(text):
            is_cut = (start == 0 and passage.start > 0) or (stop == len(text) and passage.stop < len(passage.whole))
            if not is_cut:
                yield name, text[start:stop]
