"""Whether two readings of a text merge, as docs/format.md gives it, one character at a time."""

import re
from itertools import pairwise, product
from typing import NamedTuple


class Char(NamedTuple):
    text: str
    node: bytes
    number: object


class Change(NamedTuple):
    start: int
    stop: int
    inserted: tuple


class Conflict(Exception):
    pass


def spelled(chars):
    return "".join(char.text for char in chars)


def changes(chars, before, after):
    found, at, is_open = [], 0, False
    for char in chars:
        if (char in before) != (char in after):
            start, _, inserted = found.pop() if is_open else Change(at, at, ())
            found.append(Change(start, at + (char in before), inserted + (char,) * (char in after)))
        if char in before or char in after:
            is_open = (char in before) != (char in after)
        at += char in before
    return found


def lines(text, at, inserted):
    if inserted.endswith("\n") and (at == 0 or text[at - 1] == "\n"):
        return inserted[:-1].split("\n")
    if inserted.startswith(("\n", "\r\n")) and (at == len(text) or text[at] in "\r\n"):
        return re.split("\r?\n", inserted)[1:]
    return None


def three_way(chars, before, one, other):
    """The characters that are left out as repeats."""
    text, left_out = spelled(char for char in chars if char in before), set()

    def order(change):
        return change.start, change.stop, [chars.index(char) for char in change.inserted]

    def removed(change):
        return text[change.start : change.stop]

    pairs = product(changes(chars, before, one), changes(chars, before, other))
    pairs = [sorted(pair, key=order) for pair in pairs if max(c.start for c in pair) <= min(c.stop for c in pair)]
    void, rest = set(), []
    for a, b in pairs:
        if (a.start, a.stop, spelled(a.inserted)) == (b.start, b.stop, spelled(b.inserted)):
            left_out |= set(b.inserted) - set(a.inserted)
        elif a.start == a.stop == b.start == b.stop:
            ours, theirs = (lines(text, a.start, spelled(change.inserted)) for change in (a, b))
            if ours is None or theirs is None:
                raise Conflict
            shared = any(x[n : n + len(y)] == y for x, y in [(ours, theirs), (theirs, ours)] for n in range(len(x)))
            twice = set(b.inserted[: len(a.inserted)]) if shared else set()
            both = lines(text, a.start, spelled(c for c in chars if c in a.inserted + b.inserted and c not in twice))
            if both != max(ours, theirs, key=len) if shared else sorted(both or []) != sorted(ours + theirs):
                raise Conflict
            left_out |= twice
        else:
            rest.append((a, b))
            for x, y in (a, b), (b, a):
                if spelled(x.inserted) == removed(x) and y.start <= x.start and x.stop <= y.stop:
                    void.add(x)
                    left_out |= set(x.inserted)
    groups = []
    for a, b in rest:
        if a in void or b in void:
            continue
        for x, y in (a, b), (b, a):
            if x.start < y.stop and y.start < x.stop:
                clash = x.inserted or y.inserted
            elif x.start == x.stop:
                clash = "\n" in removed(y) and lines(text, x.start, spelled(x.inserted)) is None
            else:
                clash = removed(y).startswith(removed(x)) and not y.inserted
            if clash:
                raise Conflict
        joined = {a, b}.union(*(group for group in groups if group & {a, b}))
        groups = [*(group for group in groups if not group & joined), joined]
    for group in (sorted(group, key=order) for group in groups):
        inserted = [char for change in group for char in change.inserted]
        if any(chars.index(x) >= chars.index(y) for x, y in pairwise(inserted)):
            raise Conflict
        for n in range(1, len(group)):
            left = " " + text[: group[0].start] + "".join(spelled(change.inserted) for change in group[:n])
            right = "".join(spelled(change.inserted) for change in group[n:]) + text[max(c.stop for c in group) :] + " "
            if left[-1] not in " \t\r\n" and right[0] not in " \t\r\n":
                raise Conflict
    return left_out
