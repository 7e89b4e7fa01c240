"""The CRDT document: from a state's nodes to its values. No I/O: nodes come from a `Source`.

A state is defined by the naive replay in docs/format.md, which the tests keep as their oracle. Everything here is a
shortcut that must give the same result, whatever is cached and in whatever order the nodes arrived.
It may import only `proto` and `graph`.
"""
