"""The definition of a state, as docs/format.md gives it, with no shortcut. It shares no merge code with the product."""

import math
from collections import defaultdict
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import combining_oracle as combining
from claims_oracle import claim_records, judge
from routes_oracle import list_versions
from three_way_oracle import Char, Conflict, three_way

from flowstate.edge import DELETE, UNREADABLE, Candidate
from flowstate.proto import values
from flowstate.proto.records import Kind, is_amount

KILLS = {Kind.SET, Kind.DELETE, Kind.TEXT, Kind.EDIT, Kind.PLACE}
DICTS = {Kind.DICT, Kind.KEEP, Kind.LIST}
TEXTS = {Kind.TEXT, Kind.EDIT}
ABSENT = object()


class Op(NamedTuple):
    node: bytes
    index: int
    kind: Kind
    path: tuple
    data: bytes | None
    """None once erased."""

    @property
    def value(self):
        return values.decode(self.data)


def under(path, prefix):
    return path[: len(prefix)] == prefix


def canonical(value):
    if type(value) is dict:
        return "dict", sorted((repr(key), canonical(item)) for key, item in value.items())
    if type(value) is list and value and all(type(one) is Candidate for one in value):
        return [(canonical(one.value), one.author, one.node) for one in value]
    if type(value) is set:
        return "set", sorted(map(repr, value))
    return repr(value)


class Oracle:
    def __init__(self, flow):
        store, fleet = flow.internal.flow, flow.internal.host.fleet
        self.headers, self.ops, self.claims = {}, {}, {}
        for first, last in store.graph.unseen(store.tips()).values():
            for _, node in store.sealed(first, last):
                self.headers[node.id] = node.header
                operations = store.body(node)[0]._replace(owns=None).operations()[0]
                self.claims[node.id] = claim_records(operations)
                self.ops[node.id] = [
                    Op(node.id, n, kind, path, data and store.value(data))
                    for n, (kind, path, data) in enumerate(operations)
                    if path and (data is not None or kind in KILLS | DICTS)
                    if kind not in combining.LOWERING or combining.owns(node.header.author, fleet, values.decode(data))
                ]
        self.by_fleet = {node for node, header in self.headers.items() if header.author == fleet}
        self.past = {}  # each node with its ancestors
        self.list_key = {}
        self.flips = {}
        for node in sorted(self.headers, key=self.age):
            header = self.headers[node]
            self.past[node] = self.closure(header.parents) | {node}
            self.list_key[node] = (*max((self.list_key[p] for p in header.parents), default=()), self.age(node))
            if header.kind == 1:
                before, wanted = self.in_effect(header.parents), self.in_effect(header.target_ids())
                self.flips[node] = before - wanted, wanted - before
        self.weave, self.view, self.merges = cache(self.weave), cache(self.view), {}

    def age(self, node):
        return self.headers[node].generation, node

    def closure(self, heads):
        return frozenset().union(*(self.past[head] for head in heads))

    def in_effect(self, heads):
        nodes = self.closure(heads)
        rewinds = [node for node in self.flips if node in nodes]
        return nodes - {
            node
            for rewind in rewinds
            for node in self.flips[rewind][0]
            if not any(rewind in self.past[later] and node in self.flips[later][1] for later in rewinds)
        }

    def sees(self, one, other):
        return other.node in self.past[one.node]

    def concurrent(self, one, other):
        return not self.sees(one, other) and not self.sees(other, one)

    def state(self, state_id):
        """The values, and for each conflict its candidates' values."""
        heads = [] if state_id == "root" else [bytes.fromhex(h) for h in state_id.split("+")]
        self.effect = self.in_effect(heads)
        self.leases, stale = judge({node: self.claims[node] for node in self.closure(heads)}, self.by_fleet, self.past)
        self.stale = stale & self.effect
        self.all = [op for node in sorted(self.effect, key=self.age) for op in self.ops[node]]
        self.all = [op for op in self.all if op.node not in stale or op.kind in combining.LOWERING]
        shields = [
            (keep, kill)
            for keep in self.all
            if keep.kind in (Kind.KEEP, Kind.LIST)
            for kill in self.all
            if kill.kind in KILLS and under(keep.path, kill.path) and self.concurrent(keep, kill)
        ]

        def supersedes(op, entry):
            if op.kind in (Kind.ADD, Kind.DISCARD):
                covers = (entry.kind, entry.path, entry.data) == (Kind.ADD, op.path, op.data)
            else:
                covers = (op.kind in KILLS and under(entry.path, op.path)) or (
                    op.kind in DICTS and entry.path == op.path
                )
            return (
                covers
                and self.sees(op, entry)
                and not any(
                    under(entry.path, keep.path)
                    and self.sees(keep, entry)
                    and self.concurrent(op, keep)
                    and self.sees(kill, op)
                    for keep, kill in shields
                )
            )

        self.live = []
        for op in self.all:
            # An add also says "this is a set", as if it added a hidden element.
            for one in [op, op._replace(data=b"")] if op.kind is Kind.ADD else [op]:
                self.live = [entry for entry in self.live if not supersedes(one, entry)]
                self.live += [] if one.kind is Kind.DISCARD else [one]
        self.conflicts = {}
        return self.children(()), self.conflicts

    def children(self, path):
        keys = {op.path[len(path)] for op in self.live if len(op.path) > len(path) and under(op.path, path)}
        found = {key: self.read((*path, key)) for key in keys}
        return {key: value for key, value in found.items() if value is not ABSENT}

    def read(self, path):
        here = [op for op in self.live if op.path == path and op.data is not None]
        amounts = [op.value for op in here if op.kind is Kind.INCREMENT]
        appends = sorted(
            (op for op in here if op.kind is Kind.APPEND), key=lambda op: (self.list_key[op.node], op.index)
        )
        adds = [op for op in here if op.kind is Kind.ADD]
        assigned_sets = {op.node for op in here if op.kind is Kind.SET and op.data == values.encode(set())}
        used = set()

        def on_top(base, node=None):
            if type(base) is int or (type(base) is float and math.isfinite(base)):
                used.add("number")
                exact = sum(map(Fraction, [base, *amounts]))
                return base if not amounts else float(exact) if float in map(type, [base, *amounts]) else int(exact)
            if type(base) is list:
                used.add("list")
                return base + [op.value for op in appends]
            if type(base) is set and not base:
                used.add("set")
                return {op.value for op in adds if op.data and (op.node == node or op.node not in assigned_sets)}
            return base

        scales = combining.progress(here)

        def assigned(op):
            furthest = [value for scale in scales for value in scale([op.value])]
            plain = on_top(combining.patched(self, here, op.value)[0], op.node)
            return [plain] * (not furthest or (bool(amounts) and is_amount(op.value))) + furthest

        below = self.children(path)
        candidates = [below] if below or any(op.kind in DICTS - {Kind.LIST} for op in here) else []
        for op in reversed(here):
            if op.kind is Kind.SET:
                candidates += assigned(op)
            elif op.kind is Kind.LIST:
                candidates += map(on_top, list_versions(self.live, op, self.contested))
            elif op.kind in TEXTS and self.readable(op):
                group = [o for o in here if o.kind in TEXTS and self.first(o) == self.first(op) and self.readable(o)]
                undone = self.headers.keys() - self.effect
                if (merged := self.merged(group, undone)) is not None:
                    readings = [merged]
                elif (own := self.merged([op], undone)) is not None:
                    readings = [own]
                else:
                    readings = [self.visible(self.view(op), path, view) for view in self.rewound(op, undone)[1:]]
                candidates += ("".join(char.text for char in reading) for reading in readings)
        deleted = bool(candidates) and any(op.kind is Kind.DELETE and self.contested(op) for op in here)
        orphaned = bool(candidates) and any(self.by_words(op) and not self.readable(op) for op in here)
        for name, present, empty in ("number", amounts, 0), ("list", appends, []), ("set", adds, set()):
            if present and name not in used:
                candidates.append(on_top(empty))
        candidates += combining.stock(here)
        starts = [[op.value] for op in here if op.kind is Kind.SET]
        candidates += (scale([])[0] for scale in scales if not any(map(scale, starts)))
        is_erased = any((op.kind, op.path, op.data) == (Kind.SET, path, None) for op in self.live)
        if not candidates and not is_erased and any(op.kind is Kind.PATCH for op in here):
            candidates, deleted = [UNREADABLE], any(op.kind is Kind.DELETE and self.contested(op) for op in here)
        candidates += [DELETE] * deleted + [UNREADABLE] * orphaned
        candidates += combining.patch_conflicts(self, here) if candidates else []
        distinct = [one for n, one in enumerate(candidates) if canonical(one) not in map(canonical, candidates[:n])]
        if len(distinct) > 1:
            self.conflicts[path] = distinct
        return distinct[0] if distinct else ABSENT

    def contested(self, deletion):
        return any(
            under(op.path, deletion.path)
            and op.kind not in (Kind.DELETE, Kind.DISCARD)
            and (op.path != deletion.path or op.kind in KILLS | DICTS | {Kind.PATCH})
            and self.concurrent(op, deletion)
            for op in self.all
        )

    def version(self, node, path):
        return next((op for op in reversed(self.ops.get(node, [])) if op.kind in TEXTS and op.path == path), None)

    def first(self, op):
        return op.node if op.kind is Kind.TEXT else op.data and op.value[0]

    def edited(self, op):
        return [] if op.kind is Kind.TEXT else [self.version(node, op.path) for node in op.value[1]]

    def view(self, op):
        view, queue = set(), [op]
        while queue:
            if (one := queue.pop()).node not in view:
                view.add(one.node)
                queue += self.edited(one)
        return frozenset(view)

    def readable(self, op):
        known = self.__dict__.setdefault("_readable", {})
        if op.data is None:
            return False
        if op not in known:
            known[op] = op.kind is Kind.TEXT or (
                all(
                    one
                    and one.node != op.node
                    and self.sees(op, one)
                    and self.first(one) == self.first(op)
                    and self.readable(one)
                    for one in self.edited(op)
                )
                and (seen := self.merged(self.edited(op), set(op.value[3]))) is not None
                and all(at + removed <= len(seen) for at, removed, _ in op.value[2])
            )
        return known[op]

    def weave(self, view, path):
        """Every character in order, and the nodes that removed each."""
        chars, removers = [], defaultdict(set)
        for node in sorted(view, key=self.age):
            op = self.version(node, path)
            if op.kind is Kind.TEXT:
                chars = [Char(text, node, n) for n, text in enumerate(op.value)]
                continue
            seen, before = self.merged(self.edited(op), set(op.value[3])), self.view(op) - {node}
            for char in set(self.visible(before, path, before - set(op.value[3]))) - set(seen):
                removers[char].add(node)
            for at, removed, inserted in op.value[2]:
                for char in seen[at : at + removed]:
                    removers[char].add(node)
                after = at + (self.by_words(op) and removed > 1)
                place = chars.index(seen[after - 1]) + 1 if after else 0
                chars[place:place] = [Char(text, node, (at, n)) for n, text in enumerate(inserted)]
        return chars, removers

    def visible(self, view, path, standing):
        chars, removers = self.weave(view, path)
        return [char for char in chars if char.node in standing and not removers[char] & standing]

    def by_words(self, op):
        return op.kind is Kind.EDIT and len(op.value) == 5

    def rewound(self, op, undone):
        """For a version and the rewinds that its writer had not seen: the shared start, the version, the rewinds."""
        view = self.view(op)
        written, standing = view - set(op.value[3] if op.kind is Kind.EDIT else ()) | {op.node}, view - undone
        flipped = written ^ standing
        later = {node for node in view - flipped if self.view(self.version(node, op.path)) & flipped}
        return written - later, written, standing - later

    def merged(self, versions, undone):
        """The characters of some versions together. None if they conflict."""
        key = frozenset(versions), frozenset(undone)
        if key not in self.merges:
            self.merges[key] = self.merge(sorted(key[0], key=lambda op: self.age(op.node)), key[1])
        return self.merges[key]

    def merge(self, versions, undone):
        path, view = versions[0].path, frozenset().union(*map(self.view, versions))
        chars, left_out, together = self.weave(view, path)[0], set(), set()

        def reading(nodes, less=()):
            return {char for char in self.visible(view, path, nodes) if char not in less}

        try:
            for op in versions if any(map(self.by_words, versions)) else ():
                own, standing = three_way(chars, *map(reading, self.rewound(op, undone))), self.view(op) - undone
                if together:
                    own |= three_way(
                        chars, reading(together & standing), reading(together, left_out), reading(standing, own)
                    )
                left_out, together = left_out | own, together | standing
        except Conflict:
            return None
        return [char for char in self.visible(view, path, view - undone) if char not in left_out]
