"""What differs between two states, with long lists and texts cut to where they start to differ."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

from ..edge import DELETE
from ..proto.values import Path
from ..sync.document.reading import equal
from ..sync.flow.reader import FlowReader
from ..sync.flow.threads.view import compare, is_checkpoint_id
from .models import Change, Diff, Line
from .previews import Previewer
from .text import is_bookkeeping, path_text, visible

_COMPARED_LINES, _SHOWN_LINES, _LINE_CHARS, _CONTEXT_LINES = 1000, 200, 500, 2
_LEAD_CHARS = 60


def diff(reader: FlowReader, before: str, after: str | None, start: int, limit: int) -> Diff:
    before, after = (at if at and is_checkpoint_id(at) else reader.get(at).id for at in (before, after))
    found = sorted(compare(reader, before, after).items(), key=lambda item: is_bookkeeping(item[0]))
    previewer = Previewer()
    return Diff(
        before=before,
        after=after,
        total=len(found),
        next=start + limit if start + limit < len(found) else None,
        items=[_change(previewer, path, *values) for path, values in found[start : start + limit]],
    )


def _change(previewer: Previewer, path: Path, old: Any, new: Any) -> Change:
    shared, lines = 0, None
    if type(old) is type(new) is list:
        while shared < min(len(old), len(new)) and equal(old[shared], new[shared]):
            shared += 1
    elif type(old) is type(new) is str:
        shared = max(_common_prefix(old, new) - _LEAD_CHARS, 0)
        lines = _lines(old.split("\n"), new.split("\n")) if "\n" in old or "\n" in new else None
    before, after = (None if value is DELETE else previewer.short_preview(value, path, shared) for value in (old, new))
    return Change(path=path_text(path), before=before, after=after, lines=lines)


def _common_prefix(old: Sequence[str], new: Sequence[str]) -> int:
    """The length of their common start."""
    lengths = range(min(len(old), len(new)))
    return bisect_left(lengths, True, key=lambda at: old[: at + 1] != new[: at + 1])


def _lines(old: list[str], new: list[str]) -> list[Line] | None:
    """None if the change is too large to show by lines."""
    head = max(_common_prefix(old, new) - _CONTEXT_LINES, 0)
    tail = max(_common_prefix(old[head:][::-1], new[head:][::-1]) - _CONTEXT_LINES, 0)
    tail = min(tail, max(min(len(old), len(new)) - head - 2 * _CONTEXT_LINES, 0))
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    if max(len(old), len(new)) > _COMPARED_LINES:
        return None
    lines = []
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES):
        lines.append(Line(kind="gap", text=f"line {head + group[0][3] + 1}"))
        for tag, old_from, old_to, new_from, new_to in group:
            lines += [Line(kind="same" if tag == "equal" else "removed", text=visible(t)) for t in old[old_from:old_to]]
            if tag != "equal":
                lines += [Line(kind="added", text=visible(text)) for text in new[new_from:new_to]]
    return lines if len(lines) <= _SHOWN_LINES and all(len(line.text) <= _LINE_CHARS for line in lines) else None
