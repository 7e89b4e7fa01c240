"""Checks a merged state against each write in its history, without using the code that merged it.

A write is live when no rewind undid it and nobody who had read it wrote over it. Every live write must show.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from ...edge import DELETE, Node, State
from ...proto import values
from .. import observing
from ..ledger.ancestry import Ancestry
from ..observing import ELSEWHERE, ERASED, is_unreadable, records
from ..violations import COUNTERS, ERASURE, NO_SILENT_LOSS
from ..world.rogue import ROGUE_KEY
from . import combining, routes
from .claims import broken_claims, stale_by_history

Path = tuple[Any, ...]
_ASSIGNMENTS = frozenset({"set", "delete", "text", "edit"})


class _Write(NamedTuple):
    node: int
    position: int
    kind: str
    value: Any


def broken_rules(nodes: Sequence[Node], state: State) -> Iterator[tuple[str, str]]:
    """Each invariant that `state` breaks, with the reason. `nodes` is its whole history, oldest first."""
    ancestry = Ancestry(nodes)
    stale = stale_by_history(ancestry)
    in_effect = ancestry.in_effect()
    yield from broken_claims(ancestry, stale & in_effect, state)
    writes: dict[Path, list[_Write]] = {}
    below: dict[Path, list[_Write]] = {}
    for n, node in enumerate(nodes):
        for position, (kind, path, value, _) in enumerate(records(node) if in_effect >> n & 1 else ()):
            if not path or (value is ERASED and kind not in _ASSIGNMENTS and kind != "dict"):
                continue
            if stale >> n & 1 and kind not in ("spend", "give"):
                continue
            write = _Write(n, position, kind, value)
            writes.setdefault(tuple(path), []).append(write)
            for length in range(1, len(path)):
                below.setdefault(tuple(path[:length]), []).append(write)
    document, conflicts = observing.shown(state), state.conflicts
    for key, value in document.items():
        is_patched = any(one.kind == "patch" for one in [*writes.get((key,), ()), *below.get((key,), ())])
        if key != ROGUE_KEY and is_unreadable(value) and not is_patched:
            yield NO_SILENT_LOSS, f"at {key}: a value that was written soundly cannot be read"
    unread = {key for key, value in document.items() if value is ELSEWHERE or is_unreadable(value)}
    unread.update(path[0] for path, sides in conflicts.items() if is_unreadable([side.value for side in sides]))
    unread.update(path[0] for path, here in writes.items() if any(write.value is ELSEWHERE for write in here))
    assignments = {path: [w for w in here if w.kind in _ASSIGNMENTS] for path, here in writes.items()}
    dicts = {path: [w for w in here if w.kind == "dict"] for path, here in writes.items()}
    for path, here in writes.items():
        if path[0] in unread:
            continue
        above = [path[:length] for length in range(1, len(path) + 1)]
        replacing = [write for prefix in above for write in assignments.get(prefix, ())] + below.get(path, [])
        live = _not_followed(ancestry, here, replacing)
        # Assigning a dict keeps the leaves that it repeats and drops the others, and the history does not say which.
        certain = _not_followed(ancestry, live, [write for prefix in above for write in dicts.get(prefix, ())])
        shown = _values_at(document, conflicts, path)
        # An Atomic dict above may hold a value of its own at this path.
        shadowed = any(type(write.value) is dict for prefix in above[:-1] for write in assignments.get(prefix, ()))
        exact = len(certain) == len(live) and path not in below and not shadowed
        texts_only = all(write.kind in ("text", "edit") for write in live)
        if exact and texts_only and path[0] != ROGUE_KEY and (made_up := _words(shown) - _written_words(nodes, path)):
            yield NO_SILENT_LOSS, f"at {'.'.join(map(str, path))}: nobody wrote the word {min(made_up)!r}"
        kinds = {write.kind for write in here}
        reasons = [*routes.doubled(nodes, path, shown)] if "list" in kinds and path[0] != ROGUE_KEY else []
        if "item" in kinds and "delete" not in kinds and path[0] != ROGUE_KEY:
            placed = _not_followed(ancestry, certain, [write for write in here if write.kind == "place"])
            items = [write.value for write in placed if write.kind == "item"]
            reasons += routes.lost(items, _values_at(document, conflicts, path[:-1]))
        yield from ((NO_SILENT_LOSS, f"at {path[0]}: {reason}") for reason in reasons)
        for invariant, reason in _broken_at_path(ancestry, certain, shown, exact):
            yield invariant, f"at {'.'.join(map(str, path))}: {reason}"


def _written_words(nodes: Sequence[Node], path: Path) -> set[str]:
    """An edit stores the words that it changes whole."""
    texts = []
    for kind, at, value, _ in (record for node in nodes for record in records(node)):
        if tuple(at) == path:
            texts += [splice[2] for splice in value] if kind == "edit" and type(value) is list else [value]
    return _words(texts)


def _words(texts: Sequence[Any]) -> set[str]:
    """Those in Latin letters, which are not too long to be words."""
    found = (word for text in texts if type(text) is str for word in re.findall("[0-9A-Za-zÀ-ÖØ-öø-ÿ]+", text))
    return {word for word in found if len(word) <= 100}


def _not_followed(ancestry: Ancestry, writes: list[_Write], by: list[_Write]) -> list[_Write]:
    """The writes that none of `by` came after."""
    read = 0
    last_position: dict[int, int] = {}
    for write in by:
        read |= ancestry.read[write.node] ^ 1 << write.node
        last_position[write.node] = max(write.position, last_position.get(write.node, 0))
    return [w for w in writes if not read >> w.node & 1 and last_position.get(w.node, 0) <= w.position]


def _values_at(document: dict[Any, Any], conflicts: Mapping[Path, Sequence[Any]], path: Path) -> list[Any]:
    """Every value that a reader can find at the path: in the state, or in a conflict there or above."""
    found = [document]
    for length, key in enumerate(path, 1):
        found = [value[key] for value in found if isinstance(value, dict) and key in value]
        found += [candidate.value for candidate in conflicts.get(path[:length], ())]
    return found


def _broken_at_path(ancestry: Ancestry, live: list[_Write], shown: list[Any], exact: bool) -> Iterator[tuple[str, str]]:
    def of(*kinds: str) -> list[_Write]:
        return [write for write in live if write.kind in kinds and write.value is not ERASED]

    def by(write: _Write) -> str:
        node = ancestry.nodes[write.node]
        return f"{write.value!r:.60} by {node.author} in {node.id[:12]}"

    changes = {write.kind for write in live} - _ASSIGNMENTS
    edited = any(write.kind == "edit" for write in live)
    assigned, seen = of("set", "text"), set(map(exact_bytes, shown))
    if not changes:
        for write in assigned:
            if exact_bytes(write.value) not in seen:
                yield NO_SILENT_LOSS, f"{by(write)} is neither the value nor in a conflict"
        if exact and live and all(write.value is ERASED for write in live) and shown:
            yield ERASURE, f"{shown!r:.80} shows where only erased values are left"
        if assigned and of("delete") and exact_bytes(DELETE) not in seen:
            yield NO_SILENT_LOSS, "a deletion lost to a concurrent write, and no conflict shows it"
        if (
            exact
            and assigned
            and not edited
            and seen - {exact_bytes(write.value) for write in assigned} - {exact_bytes(DELETE)}
        ):
            yield NO_SILENT_LOSS, f"{shown!r:.80} holds a value that was replaced, undone or never written"
    elif edited:
        return
    elif changes <= combining.KINDS and exact:
        writes = [(write.node, write.kind, write.value) for write in of(*changes)]
        yield from combining.broken_combination(writes, [write.value for write in assigned], shown, ancestry.follows)
    elif changes == {"increment"} and exact and all(type(write.value) in (int, float) for write in assigned):
        amounts = [write.value for write in of("increment")]
        for start in [write.value for write in assigned] or [0]:
            if not all(abs(number) < 1e300 for number in [start, *amounts]):
                continue  # the sum may have no finite float
            total = sum(map(Fraction, [start, *amounts]))
            expected = float(total) if float in map(type, [start, *amounts]) else int(total)
            if not any(type(value) is type(expected) and value == expected for value in shown):
                yield COUNTERS, f"{start} and {len(amounts)} increments make {expected}, but it shows {shown!r:.80}"
    elif changes == {"append"} and all(type(write.value) is list for write in assigned):
        items = Counter(exact_bytes(write.value) for write in of("append"))
        lists = [Counter(map(exact_bytes, value)) for value in shown if type(value) is list]
        if not any(held == items if exact and not assigned else held >= items for held in lists):
            sizes = [held.total() for held in lists]
            yield NO_SILENT_LOSS, f"{items.total()} items were appended, and the list's {sizes} are not those"
    elif changes <= {"add", "discard"} and all(type(write.value) is set for write in assigned):
        held = {exact_bytes(item) for value in shown if type(value) is set for item in value}
        discards: dict[bytes, list[_Write]] = {}
        for write in of("discard"):
            discards.setdefault(exact_bytes(write.value), []).append(write)
        for write in of("add"):
            if exact_bytes(write.value) not in held and _not_followed(
                ancestry, [write], discards.get(exact_bytes(write.value), [])
            ):
                yield NO_SILENT_LOSS, f"{by(write)} was added to the set, and is not in it"


def exact_bytes(value: Any) -> bytes:
    """Equal exactly for values of the same type and bits."""
    return b"" if value is DELETE else values.encode(value)
