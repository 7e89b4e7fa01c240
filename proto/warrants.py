"""A warrant is a member's signed order to erase parts of nodes.

It can be checked by itself. So a node with parts left out is accepted before the erase node that comes after it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from .errors import ForgedMessage, MalformedMessage
from .identity import SIGNATURE_BYTES, Signer, read_certificate, unseal
from .limits import CHUNK_BYTES, MAX_RECORDS
from .names import FLEET_FLOW
from .packing import array_of, fields, pack, unpack

WARRANT = b"flowstate warrant\x00"
TRIMMED_PAST = bytes(32)
"""In place of a node's id: the aggregator has erased from its base, which every replica must then take."""
_ROOM_BYTES = CHUNK_BYTES - (24 << 10)  # the rest is for the certificate and the signature
_BOUNDS_AT_ONCE = 4096


class Warrant(NamedTuple):
    key: bytes
    any_author: bool
    """Whether its signer may erase what others wrote."""
    bounds: dict[bytes, list[int]]
    """For each node, the start and the stop of each stretch of parts."""

    def parts(self, node: bytes, author: bytes, count: int) -> set[int]:
        """Which of a node's `count` parts it erases."""
        bounds = self.bounds.get(node, []) if self.any_author or author == self.key else []
        return {
            n for start, stop in zip(bounds[::2], bounds[1::2], strict=True) for n in range(start, min(stop, count))
        }


def write_warrants(
    signer: Signer, certificate: bytes, flow: str, targets: Iterable[tuple[bytes, set[int]]]
) -> Iterator[bytes]:
    """As many as it takes for each to fit in a chunk."""
    entries: dict[bytes, list[int]] = {}
    size_bytes = 0
    for node, parts in targets:
        bounds = list(_bounds(parts)) or [0, 0] * (node == TRIMMED_PAST)
        for start in range(0, len(bounds), _BOUNDS_AT_ONCE):
            some = bounds[start : start + _BOUNDS_AT_ONCE]
            cost = 40 + len(pack(some))
            if size_bytes + cost > _ROOM_BYTES:
                yield signer.seal(WARRANT, [signer.key, certificate, flow, list(entries.items())])
                entries, size_bytes = {}, 0
            entries.setdefault(node, []).extend(some)
            size_bytes += cost
    if entries:
        yield signer.seal(WARRANT, [signer.key, certificate, flow, list(entries.items())])


def _bounds(parts: set[int]) -> Iterator[int]:
    for _, stretch in groupby(enumerate(sorted(parts)), lambda pair: pair[1] - pair[0]):
        numbers = [number for _, number in stretch]
        yield from (numbers[0], numbers[-1] + 1)


def read_warrant(sealed: bytes, fleet: bytes | None, flow: str) -> Warrant:
    """Raises PeerError unless it is genuine, and for this flow."""
    item = unpack(sealed[:-SIGNATURE_BYTES], "a warrant")
    key, certified, named, entries = fields(item, "a warrant", bytes, bytes, str, list)
    unseal(key, WARRANT, sealed, "a warrant")
    certificate = read_certificate(fleet or b"", certified) if certified else None
    if named != flow or (flow == FLEET_FLOW and key != fleet) or (certificate and certificate.key != key):
        raise ForgedMessage("a warrant is for another flow, or shows another's certificate")
    bounds = {}
    for entry in entries:
        node, numbers = fields(entry, "a warrant's entry", bytes, list)
        array_of(numbers, "a warrant's parts", int, 2 * MAX_RECORDS)
        if len(node) != 32 or len(numbers) % 2 or numbers != sorted(numbers) or min(numbers, default=0) < 0:
            raise MalformedMessage("a warrant names an impossible node or part")
        bounds[node] = numbers
    return Warrant(key, key == fleet or bool(certificate and certificate.may_erase(flow)), bounds)
