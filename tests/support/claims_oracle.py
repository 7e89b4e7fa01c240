"""Leases and stale writes, as docs/format.md defines them, with no shortcut."""

from flowstate.proto import values
from flowstate.proto.records import Kind


def claim_records(operations):
    found = {}
    for kind, _, data in operations:
        if kind in (Kind.CLAIM, Kind.CLAIMED, Kind.LEASE) and data:
            found.setdefault(kind, values.decode(data))
    return found


def judge(records, by_fleet, past):
    """The live tokens and the stale nodes. `records` has those of a state's nodes, and `past` each node's ancestors."""
    decisions = {node: one[Kind.CLAIM] for node, one in records.items() if Kind.CLAIM in one and node in by_fleet}
    grants = {number: node for node, (number, token, *_) in decisions.items() if number == token}

    def overlap(one, other):
        paths = [records[node].get(Kind.CLAIMED) for node in (one, other)]
        return all(paths) and all(a == b for a, b in zip(*paths, strict=False))

    def enders(token):
        grant = grants[token]
        later = [node for number, node in grants.items() if number > token and grant not in past[node]]
        return [node for node, one in decisions.items() if token in one[5]] + [n for n in later if overlap(n, grant)]

    def stands(node, token):
        return token in grants and grants[token] in past[node] and all(node in past[end] for end in enders(token))

    leased = {node: one[Kind.LEASE] for node, one in records.items() if Kind.LEASE in one and node not in decisions}
    return {token for token in grants if not enders(token)}, {n for n, token in leased.items() if not stands(n, token)}
