"""Erasing from a base. Its nodes are gone, so no warrant can name them, and its states are searched instead.

Only the aggregator does so. Its warrant `TRIMMED_PAST` then makes every replica give up its own copy of that history
for the aggregator's base, so all of them read the same again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from rpds import HashTrieMap

from ....proto import values
from ....proto.bases import Applied, BaseState, NamedNode
from ....proto.records import Kind, Operation, TextEdit
from ....proto.routes import ITEM_PREFIX
from ....proto.value_types.typed_value import TypedValue
from ....proto.values import Path
from ....proto.warrants import TRIMMED_PAST
from ...document.backlog import Backlog
from ...document.base import Visitor, decode_state, encode_state, moved
from ...document.cells import TEXTS, Cell, Write
from ...document.items import NO_ITEMS
from ...document.members import Members
from ...graph.ancestry import Heads
from ...history.erasing.erasure import replace_base
from ...history.erasing.warrants import Warrants
from ...history.host import Host
from ...history.values import Values
from .derived import SALT
from .stored import Record, content, records
from .strings import Sought


class Selection:
    """What an erasure asks for: a text, some paths, or with neither everything."""

    def __init__(self, source: Values, text: str | None, paths: set[Path] | None) -> None:
        self.source, self._paths = source, paths
        self._sought = None if text is None else Sought(text)

    def takes_key(self, path: Path) -> bool:
        if self._sought:
            return self._sought.in_value(path)
        return self._paths is None or any(path[:depth] in self._paths for depth in range(1, len(path)))

    def takes_whole(self, path: Path) -> bool:
        return self.takes_key(path) or path in (self._paths or ())

    def takes_value(self, kind: Kind, path: Path, stored: bytes | None) -> bool:
        if stored is None or self.takes_whole(path):
            return stored is not None
        below = [one[len(path) :] for one in self._paths or () if one[: len(path)] == path and kind is Kind.SET]
        if not (self._sought or below):
            return False
        value = content(self.source, Record(0, 0, b"", None, stored, Operation(kind, path, stored)))
        return self._sought.in_value(value) if self._sought else any(_has(value, rest) for rest in below)


def _has(value: Any, path: Path) -> bool:
    value = value.data if type(value) is TypedValue else value
    return not path or (type(value) is dict and path[0] in value and _has(value[path[0]], path[1:]))


class BaseErasure:
    """The flow's base without the selection. `struck` are the kept nodes that the same erasure shortens."""

    def __init__(self, selection: Selection, struck: Collection[int]) -> None:
        self._selection, self._flow = selection, selection.source.flow
        assert self._flow.base
        self.found: dict[tuple[int, Path], None] = {}
        """The position and the path of what goes."""
        self._texts: set[tuple[Path, bytes]] = set()  # with first versions. Without its history, a text goes whole
        self._appends: dict[int, dict[Path, list[bool]]] = {}  # which of a node's stay, where not all do
        flow, self._base = self._flow, self._flow.base.content
        for heads in {*flow.base_states, *map(flow.heads, flow.branches())}:
            moved(flow.engine.root(heads), _TextFinder(selection, self._texts))
        self.edits = [one for one in (records(flow) if self._texts else ()) if self._is_edit(one.operation)]
        """The kept edits of those texts, which must go too."""
        struck = {*struck, *(one.position for one in self.edits)}
        self._states = [self._state(one) for heads, one in flow.base_states.items() if not self._goes(heads, struck)]
        self._named = list(map(self._node, self._base.named))

    def records(self, host: Host) -> Iterator[tuple[str, Path, str]]:
        """The node, path and author of what goes from trimmed nodes."""
        flow, named = self._flow, {one.position for one in self._base.named}
        for position, path in self.found:
            if position in named:
                yield flow.id_of(position).hex(), path, host.store.author_name(flow.header(position).author)
            elif flow.is_trimmed(position):
                yield "", path, ""

    def apply(self, host: Host, warrants: list[bytes]) -> None:
        """In the transaction that then writes the erase node with these."""
        flow, fleet = self._flow, host.signer.key
        applied = [
            Applied(chunk, fleet, sorted(Warrants(host, flow).get(chunk).bounds.keys() - {TRIMMED_PAST}))
            for chunk in flow.chunks.add(warrants)
        ]
        listed = {one.chunk: one for one in (*self._base.warrants, *applied)}
        replace_base(flow, self._base._replace(states=self._states, named=self._named, warrants=[*listed.values()]))
        host.cleanup.schedule()

    def _goes(self, heads: Heads, struck: Collection[int]) -> bool:
        """Whether the state is better worked out again, from a lower one and the shortened nodes."""
        graph = self._flow.graph
        is_above = any(other != heads and graph.includes(heads, other) for other in self._flow.base_states)
        return is_above and any(graph.includes(heads, (position,)) for position in struck)

    def _is_edit(self, operation: Operation | None) -> bool:
        return bool(
            operation
            and operation.kind is Kind.EDIT
            and operation.value
            and self._is_of_text(operation.path, operation.value)
        )

    def _is_of_text(self, path: Path, edit: bytes) -> bool:
        return (path, TextEdit(*values.decode(edit)).first) in self._texts

    def _state(self, state: BaseState) -> BaseState:
        root, backlogs = decode_state(state)
        left = self._cell(root, ()), list(map(self._backlog, backlogs))
        return encode_state(tuple(state.heads), *left, Visitor(lambda page: page.held or ()))

    def _takes(self, position: int, kind: Kind, path: Path, stored: bytes | None) -> bool:
        if takes := self._selection.takes_value(kind, path, stored):
            self.found[position, path] = None
        return takes

    def _cell(self, cell: Cell, path: Path) -> Cell:
        total, items, members = cell.total, cell.items, cell.members
        writes = tuple(self._write(write, path) for write in cell.writes)
        if total:
            shown = values.encode([values.decode(one.value) for one in total.progress.values()])
            total = None if self._takes(max(total.writers()), Kind.MAX, path, shown) else total
        if items:
            listed = [item for part in (*(page.held or () for page in items.pages), items.tail) for item in part]
            left, staying = [], dict[int, list[bool]]()
            for position, value in listed:
                staying.setdefault(position, []).append(stays := not self._takes(position, Kind.APPEND, path, value))
                left += [(position, value)] * stays
            for position in (position for position, flags in staying.items() if not all(flags)):
                self._appends.setdefault(position, {})[path] = staying[position]
            items = NO_ITEMS.extend(left) if left else None
        if members:
            kept = [(one, by) for one, by in members.items() if not self._takes(by[0], Kind.ADD, path, one)]
            members = None if self._selection.takes_whole(path) else Members.of(kept)
        children = {key: self._cell(child, (*path, key)) for key, child in cell.children.items()}
        if path and self._selection.takes_key(path):
            return Cell()
        return Cell(writes, total, items, members).with_children(children)

    def _write(self, write: Write, path: Path) -> Write:
        if not path:  # the claims, of which only the claimed paths are users' data
            grant = values.decode(write.value or b"") if write.kind is Kind.CLAIMED else None
            if grant and self._selection.takes_key(tuple(grant[1])):
                return write._replace(value=values.encode([grant[0], [], *grant[2:]]))
            return write
        if (path, write.first) in self._texts:
            if write.value:
                self.found[write.position, path] = None
            return write._replace(value=None, unmerged=True)  # the mark by which later edits of it read as nothing
        if write.kind in (Kind.SET, Kind.ITEM, *TEXTS):
            goes = self._takes(write.position, Kind.TEXT if write.kind in TEXTS else write.kind, path, write.value)
        else:  # it holds no data, but shows an empty dict or list
            goes = write.kind is not Kind.DELETE and self._selection.takes_whole(path)
        return write._replace(value=None) if goes else write

    def _backlog(self, backlog: Backlog) -> Backlog:
        takes = self._selection.takes_key
        return backlog._replace(
            paths=HashTrieMap({path: flags for path, flags in backlog.paths.items() if not (path and takes(path))}),
            deletions=HashTrieMap({path: view for path, view in backlog.deletions.items() if not takes(path)}),
            cleared=frozenset(path for path in backlog.cleared if not takes(path)),
        )

    def _node(self, node: NamedNode) -> NamedNode:
        goes = SALT.encode() in node.note or self._takes(node.position, Kind.META, (), node.note or None)
        return node._replace(edits=list(self._edits(node)), note=b"" if goes else node.note)

    def _edits(self, node: NamedNode) -> Iterator[bytes]:
        edits = {tuple(values.decode(at)): edit for at, edit in zip(node.edits[::2], node.edits[1::2], strict=True)}
        for path, staying in self._appends.get(node.position, {}).items():  # the ids of items count the erased ones
            present, flags = edits.get(at := (*path, ITEM_PREFIX), b"\1" * len(staying)), list(staying)
            edits[at] = bytes([bool(one and flags and flags.pop()) for one in reversed(present)][::-1])
        for path, edit in edits.items():
            if path[-1] == ITEM_PREFIX:
                goes = self._selection.takes_whole(path[:-1])
            else:
                goes = self._takes(node.position, Kind.EDIT, path, edit) or self._is_of_text(path, edit)
            yield from () if goes else (values.encode(path), edit)


class _TextFinder(Visitor):
    """Notes the selected texts that began in the trimmed history."""

    def __init__(self, selection: Selection, texts: set[tuple[Path, bytes]]) -> None:
        super().__init__(lambda page: ())
        self._selection, self._texts = selection, texts

    def text(self, path: Path, write: Write) -> None:
        flow = self._selection.source.flow
        is_old = not (origin := flow.position_of(write.first)) or flow.is_trimmed(origin)
        if is_old and self._selection.takes_value(Kind.TEXT, path, write.value):
            self._texts.add((path, write.first))
