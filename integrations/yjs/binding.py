"""Keeps a Yjs document and a flow's `Text` in step.

The flow is the only store. So that a document can come back to a server that has forgotten it, it carries a *mark*:
the id of a state whose text it has shown. A save that the mark did not catch up with is found by its node's `meta`,
which has the document's clocks and the ranges that it had just deleted, but nothing of its content.
"""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import copy
from typing import Any, NamedTuple

from ...edge import Candidate, Flow, InvalidValue, LimitExceeded, NotAllowed, State, Text, UnknownState
from .document import Document, Footprint, covers
from .encoding import STRING, Update

MAX_TEXT_BYTES = 1 << 20
_MARK = "document:"
_MIXED = "this Y.Doc mixes two copies of the text: keep what you need, and open a new one"
_GONE = "the text that was edited has been erased or is unknown here: keep your edits, and open a new Y.Doc"
_DROPPED = "The text was erased, and with it the edits that had not been saved."


class Shown(NamedTuple):
    """What a document showed at one time."""

    state: str
    text: str | None
    present: tuple[str, int]
    """The flow's state id and revision then."""


class TextBinding:
    """The text at `path` as a pycrdt document, `doc`. Edit `text`, or `apply` an editor's updates, and then `sync`.

    `resume` is the whole of a document that an earlier binding gave out, with any edits made since. It raises
    UnknownState if those edit a text that has been erased. One thread at a time may use a binding.
    """

    def __init__(self, flow: Flow, path: Any, resume: bytes | Document | None = None) -> None:
        self._flow, self._path = flow, path if isinstance(path, tuple) else (path,)
        self._hold(Document.of(resume) if isinstance(resume, bytes) else resume or Document())
        self.base: str | None = None
        """The state on which the next edits are written."""
        self._saved = str(self.text)  # the text when it last agreed with `base`
        self._stored: str | None = None  # what `base` had then, which under a redaction is not the same
        self._mark = ""
        self._footprint: Footprint = frozenset()
        self._seen = "", -1
        if resume is None:
            self.name = _MARK + secrets.token_hex(8)
            self.sync()
        elif name := name_of(self.document):
            self.name = name
            self._resume()
        else:
            raise InvalidValue("resume takes a document that came from a TextBinding")

    def _hold(self, document: Document) -> None:
        self.document, self.doc, self.text, self._status_map = document, document.doc, document.text, document.status

    def copy(self) -> TextBinding:
        """Another binding, with a document that can be merged with this one."""
        other = copy(self)
        other._hold(Document.of(self.doc.get_update()))
        return other

    @property
    def edited(self) -> bool:
        return str(self.text) != self._saved or "resolve" in self._status_map

    @property
    def agrees(self) -> bool:
        """Whether the text is that of `base`."""
        return str(self.text) == (self._stored or "")

    @property
    def behind(self) -> bool:
        """Whether the flow has changed since the last `sync`."""
        return self._seen != (self._flow.peek().id, self._flow.revision)

    @property
    def conflict(self) -> dict[str, Any] | None:
        """Its `id`, and its `sides`, each with an `author` and a `text`, which is None for any other value."""
        return json.loads(self._status_map["conflict"]) if "conflict" in self._status_map else None

    def check(self, update: bytes) -> Update:
        checked = self.document.checked(update)
        if any((item.key or "").startswith(_MARK) for item in checked.items):
            raise InvalidValue(_MIXED)
        if added := sum(len(item.content) for item in checked.items if item.kind == STRING):
            _check_size(len(self.text) + added - sum(stop - start for _, start, stop in checked.deleted))
        return checked

    def apply(self, update: bytes) -> None:
        """Take an editor's Yjs update. One that is corrupt, or not plain text, raises and changes nothing."""
        self.document.apply(self.check(update))

    def resolve(self, conflict_id: str) -> None:
        """End the conflict that had this id with the text as it now stands. A side that came later stays."""
        self._status_map["resolve"] = conflict_id
        self.sync()

    def sync(self) -> None:
        """Write the edits as one update, and bring in everyone else's.

        During a conflict the text stays on its own side, and edits to it settle nothing.
        """
        self.save()
        self.refresh()

    def save(self, writable: bool = True) -> None:
        """The first half of `sync`."""
        text, edited = str(self.text), self.edited
        if edited and not writable:
            raise NotAllowed("this token may only read")
        with self._transaction() if edited else nullcontext():
            if self.base is None or self._text_of(self.base) != self._stored:
                if edited:
                    self._status_map["notice"] = _DROPPED
                self.base, self._saved = None, text
                return
            if not edited:
                return
            _check_size(len(self.text))
            base, footprint = self.base, self.document.footprint()
            if seen := self._status_map.pop("resolve", ""):
                try:
                    base = self._joined(base, seen)
                except UnknownState:
                    self._status_map["notice"] = "Nothing was resolved: 'resolve' takes the id of a conflict."
            parts = sorted(list(part) for part in footprint if len(part) == 2 or part not in self._footprint)
            node = self._flow.update(base, {self._path: Text(text)}, origin="user", meta={"yjs": parts})
            if seen:
                node = self._settle_above(node)
        self.base, self._saved, self._stored, self._footprint = node, text, self._text_of(node), footprint

    def _settle_above(self, node: str) -> str:
        """Only assigning a dict ends a conflict at it. That would also end others inside it, which nobody has seen."""
        state = self._flow.get(node)
        for path in (conflicts := state.conflicts):
            if path == self._path[: len(path)]:
                if any(other[: len(path)] == path != other for other in conflicts):
                    self._status_map["notice"] = (
                        "The dict that holds this text has other conflicts: resolve those first."
                    )
                else:
                    return self._flow.update(node, {path: _below(state, path[:-1])[path[-1]]}, origin="user")
        return node

    def _transaction(self) -> AbstractContextManager[None]:
        """Writing a whole text on an erased one would bring it back, so no erasure may come between check and write."""
        return self._flow.transaction() if isinstance(self._flow, Flow) else nullcontext()

    def _joined(self, *state_ids: str) -> str:
        heads = [head for state_id in state_ids for head in self._flow.get(state_id).heads]
        return self._flow.get("+".join(heads) or state_ids[0]).id

    def advance(self, shown: Shown, crossed: bool) -> None:
        """The document had no unsaved edits, and has now been given what another one showed.

        `crossed` says that it has saved edits which the other had not seen.
        """
        self._saved, self._seen, self._footprint = str(self.text), shown.present, self.document.footprint()
        if self._text_of(shown.state) != shown.text:  # erased since
            self.base = None
        elif not crossed or self.base is None:
            self.base, self._stored = shown.state, shown.text
        elif not self._sides(self._flow.get(both := self._joined(self.base, shown.state))):
            self.base, self._stored = both, self._text_of(both)

    def in_conflict(self) -> bool:
        return bool(self._sides(self._flow.peek()))

    def refresh(self, keep_side: bool = True) -> Shown:
        """The second half of `sync`. It replaces edits that have not been saved."""
        revision, present = self._flow.revision, self._flow.peek()
        sides, state = self._sides(present), present
        if sides:
            texts = (side.node for side, text in sides if text is not None)
            state = self._flow.get((keep_side and self.base) or next(texts, sides[0][0].node))
        value = _below(state, self._path)
        if value is not None and type(value) is not str:
            raise InvalidValue(f"the value at this path is a {type(value).__name__}, not a text")
        text = value or ""
        _check_size(len(text.encode()))
        conflict = self._described(sides, present) if sides else None
        changed = text != str(self.text) or conflict != self._status_map.get("conflict")
        mark = self._status_map.get(self.name, "")
        if changed or mark != self._mark or not mark.endswith(f" {_digest(text)}") or self._seen[1] != revision:
            self._mark = f"{state.id} {_digest(text)}"
        self.document.show(text)
        for key, wanted in (self.name, self._mark), ("conflict", conflict), ("resolve", None):
            if wanted is None:
                self._status_map.pop(key, "")
            elif self._status_map.get(key) != wanted:
                self._status_map[key] = wanted
        self.base, self._saved, self._stored = state.id, text, value
        self._seen, self._footprint = (present.id, revision), self.document.footprint()
        return Shown(state.id, value, self._seen)

    def _described(self, sides: list[tuple[Candidate, str | None]], present: State) -> str:
        """As JSON. Its id stays while its sides do, or writes to other paths would make the document grow."""
        listed = [{"author": side.author, "node": side.node, "text": text} for side, text in sides]
        start, known = json.dumps({"sides": listed}, ensure_ascii=False)[:-1], self._status_map.get("conflict", "")
        return known if known.startswith(start) else f'{start}, "id": "{present.id}"}}'

    def _resume(self) -> None:
        marked, _, digest = self._status_map[self.name].partition(" ")
        with suppress(UnknownState):
            if _digest(self._text_of(marked) or "") == digest and (saves := self._saves_since(marked)) is not None:
                base = self._joined(marked, *saves)
                # Its last keys may have crossed the mark, and be in conflict with it. It stays on their side.
                self.base = saves[-1] if saves and self._sides(self._flow.get(base)) else base
                self._stored = self._text_of(self.base)
                self._saved = self._stored or ""
                return
        if _digest(str(self.text)) != digest:
            raise UnknownState(_GONE)

    def _saves_since(self, state_id: str) -> list[str] | None:
        """The nodes that were written from this document. None if one of them has been erased."""
        footprint, saves = self.document.footprint(), []
        for node in self._flow.history(since=state_id):
            parts = node.meta.get("yjs")
            if type(parts) is list and parts and all(map(_is_part, parts)) and covers(footprint, parts):
                saves.append(node.id)
        return None if saves and self._text_of(saves[-1]) is None else saves

    def _text_of(self, state_id: str) -> str | None:
        return _as_text(_below(self._flow.get(state_id), self._path))

    def _sides(self, state: State) -> list[tuple[Candidate, str | None]]:
        """Of a conflict at the path, or at a dict above it."""
        return [
            (side, _as_text(_below(side.value, self._path[len(path) :])))
            for path, sides in state.conflicts.items()
            if path == self._path[: len(path)]
            for side in sides
        ]


def name_of(document: Document) -> str | None:
    """The key of its mark. Documents with one name grew from one copy of the text, so Yjs can merge them."""
    names = [key for key in list(document.status.keys()) if key.startswith(_MARK)]
    if len(names) > 1:
        raise InvalidValue(_MIXED)
    return names[0] if names else None


def _below(value: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        if not isinstance(value, Mapping) or key not in value:
            return None
        value = value.view(key) if hasattr(value, "view") else value[key]  # a view decodes nothing beside it
    return value


def _check_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise LimitExceeded(f"a text in an editor may have at most {MAX_TEXT_BYTES} bytes")


def _as_text(value: Any) -> str | None:
    return value if type(value) is str else None


def _is_part(part: Any) -> bool:
    return type(part) is list and len(part) in (2, 3) and all(type(number) is int for number in part)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
