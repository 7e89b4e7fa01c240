"""What goes with an erasure although it holds no text: whatever could confirm a guess at what was erased."""

from __future__ import annotations

from collections.abc import Iterator

from ....proto import values
from ....proto.records import Kind
from ...history.values import Values
from . import first_release
from .stored import Record, records

SALT = "_salt"
"""The only key in the metadata of a node that holds the salt of `Flow.digest`."""
SALT_BYTES = 32

_SALT_START = values.encode({SALT: bytes(SALT_BYTES)})[:-SALT_BYTES]


def derived(source: Values, chosen: set[tuple[int, int]], text: str | None) -> Iterator[Record]:
    """`chosen` has the position and number of each record that the erasure takes anyway.

    A digest may be of data that the flow never held, so no search can tell which to take. Every salt goes instead.
    """
    hashes = []
    for record in records(source.flow):
        if record.operation and record.operation.kind is Kind.META and (record.stored or b"").startswith(_SALT_START):
            yield record
        elif first_release.holds_hash(record):
            hashes.append(record)
    yield from first_release.telling_hashes(source, hashes, chosen, text)
