"""Checks the lists that Insert, Remove and Move have edited: no item is lost, and none is doubled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ...edge import Node
from ...proto.values import encode
from ..observing import ELSEWHERE, ERASED, records


def doubled(nodes: Sequence[Node], path: tuple[Any, ...], shown: list[Any]) -> Iterator[str]:
    """No list may hold a value more often than it was put there."""
    added, assigned = Counter[bytes](), Counter[bytes]()
    for node in nodes:
        inserted = 0
        for kind, at, value, _ in records(node):
            if at[: len(path)] == path and (value is ERASED or value is ELSEWHERE):
                return
            if at == path and kind == "list":
                inserted = value[3] if value[1] == 1 else 0
            elif at == path and kind == "set" and type(value) is list:
                assigned |= Counter(map(encode, value))
            elif (at == path and kind == "append") or (at[:-1] == path and kind == "item" and inserted):
                inserted -= kind == "item"
                added[encode(value)] += 1
    for listed in (one for one in shown if type(one) is list):
        if Counter(map(encode, listed)) - (added | assigned):
            yield f"{listed!r:.80} holds an item more often than it was written"


def lost(live: list[Any], shown: list[Any]) -> Iterator[str]:
    """`live` has the values of an item's live records, if nobody removed it. `shown` has the versions of its list."""
    held = {encode(item) for listed in shown if type(listed) is list for item in listed}
    if live and held.isdisjoint(map(encode, live)):
        yield f"nobody removed the item {live[0]!r:.60}, and it is not in its list"
