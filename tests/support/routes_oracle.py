"""Edited lists, as docs/format.md defines them."""

import re

from flowstate.proto.records import Kind

ITEM = re.compile(b"\xff\xfe\x00\x01.{12}", re.DOTALL)


def list_versions(live, mark, contested):
    """The lists that a `list` record gives, the provisional one first. `live` is oldest first."""
    below = [op for op in reversed(live) if op.path[:-1] == mark.path and op.data is not None]
    items = []
    for step in {op.path[-1] for op in below if type(op.path[-1]) is bytes and re.fullmatch(ITEM, op.path[-1])}:
        own = [op for op in below if op.path[-1] == step]
        places = []
        for op in own:
            given = [one for one in own if one.kind is Kind.ITEM and one.node == op.node]
            if op.kind is Kind.PLACE and op.value[0] == mark.value[0] and given:
                _, rank, moves, is_move, *finer = op.value
                places.append(([rank, *finer], moves, is_move, min(given, key=lambda one: one.data).value))
        removed = any(op.kind is Kind.DELETE and contested(op) for op in own)
        most = max((moves for _, moves, _, _ in places), default=0)
        repeats = [(rank, step, value) for rank, moves, is_move, value in places if not is_move and moves == most]
        readings = [(rank, step, value) for rank, _, is_move, value in places if is_move]
        readings += [min(repeats, key=lambda one: one[0])] if repeats and not removed else []
        if readings:
            items.append(readings + [None] * removed)
    lists = []
    for n in range(max(map(len, items), default=1)):
        chosen = filter(None, (readings[min(n, len(readings) - 1)] for readings in items))
        lists.append([value for _, _, value in sorted(chosen, key=lambda one: one[:2])])
    return lists
