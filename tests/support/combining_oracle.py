"""Stock, progress and patches as docs/format.md defines them, from one path's live records, oldest first."""

from collections import Counter, defaultdict
from contextlib import suppress
from datetime import date, datetime

import numpy as np

from flowstate.edge import UNREADABLE, TypedValue
from flowstate.proto import values
from flowstate.proto.errors import PeerError
from flowstate.proto.identity import read_certificate
from flowstate.proto.records import Kind

LOWERING = Kind.SPEND, Kind.GIVE


def owns(author, fleet, value):
    if author == fleet or value[1] == author.hex()[:12]:
        return True
    with suppress(PeerError):
        certificate = fleet and type(value[-1]) is bytes and read_certificate(fleet, value[-1])
        return certificate and (certificate.key, certificate.name) == (author, value[1])


def stock(records):
    shares = Counter()
    for op in records:
        if op.kind in (Kind.ALLOT, Kind.SPEND, Kind.GIVE):
            amount, device, *receiver = (one for one in op.value if type(one) is not bytes)
            shares.update({device: amount if op.kind is Kind.ALLOT else -amount, **dict.fromkeys(receiver, amount)})
    return [max(shares.total(), 0), *[dict(shares)] * (min(shares.values()) < 0)] if shares else []


def family(value):
    if type(value) is datetime:
        return "time" if value.tzinfo else "local time"
    return {int: "number", float: "number", str: "text", date: "date"}.get(type(value)) if value == value else None


def progress(records):
    """For each scale, a function from a list of at most one assigned value to the furthest, if that is on the scale."""
    scales = defaultdict(list)
    for op in records:
        if op.kind is Kind.ADVANCE:
            scales[op.kind, values.encode(op.value[1])].append(op.value[0])
        elif op.kind in (Kind.MAX, Kind.MIN):
            scales[op.kind, values.encode(family(op.value))].append(op.value)

    def furthest(kind, order, reached):
        def on(start):
            if kind is Kind.ADVANCE:
                fits = all(type(one) in (str, int, TypedValue) and one in order for one in start)
                return [max(reached + start, key=order.index)] if fits else []
            fits = all(type(one) is not np.ndarray and family(one) == order for one in start)
            choose = max if kind is Kind.MAX else min
            return [choose(reached + start, key=lambda one: (one, values.encode(one)))] if fits else []

        return on

    return [furthest(kind, values.decode(order), reached) for (kind, order), reached in sorted(scales.items())]


def cells(patch):
    dtype, _, triples, data, _ = patch.value
    numbers, at, width = [], 0, np.dtype(dtype).itemsize
    for gap, length, times in zip(triples[::3], triples[1::3], triples[2::3], strict=True):
        for _ in range(times):
            numbers += range(at + gap, at := at + gap + length)
    return {number: data[n * width : (n + 1) * width] for n, number in enumerate(numbers)}


def fits(patch, array):
    return type(array) is np.ndarray and patch.value[:2] == [array.dtype.str, list(array.shape)]


def patched(oracle, records, array):
    """The array's sides."""
    writes = defaultdict(list)
    for op in records:
        for number, value in cells(op).items() if op.kind is Kind.PATCH and fits(op, array) else ():
            writes[number].append((op, value))
    found = {}
    for number, each in writes.items():
        left = [(op, v) for op, v in each if not any(o.node != op.node and oracle.sees(o, op) for o, _ in each)]
        left.sort(key=lambda write: (oracle.age(write[0].node), write[1]), reverse=True)
        found[number] = list(dict.fromkeys(value for _, value in left))
    sides = [array.copy() if found else array for _ in range(max(map(len, found.values()), default=1))]
    for side, copy in enumerate(sides):
        for number, each in found.items():
            copy.flat[number] = np.frombuffer(each[side if side < len(each) else 0], array.dtype)[0]
    return sides


def patch_conflicts(oracle, records):
    arrays = [op.value for op in reversed(records) if op.kind is Kind.SET]
    strays = [op for op in records if op.kind is Kind.PATCH and not any(fits(op, array) for array in arrays)]
    generations = [oracle.age(op.node)[0] for op in records if op.kind is Kind.SET]

    def is_replacement(array):
        made_on = [op.value[4] or oracle.age(op.node)[0] for op in records if op.kind is Kind.PATCH and fits(op, array)]
        return any(one < min(generations) for one in made_on)

    sides = [side for one in arrays for side in patched(oracle, records, one)[1:] + [one] * is_replacement(one)]
    return sides + [UNREADABLE] * bool(strays)
