"""Records: the operations inside a node, their salted digest, and the chunks that large values become."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from enum import IntEnum
from functools import lru_cache
from hashlib import sha256, shake_128
from operator import add
from struct import Struct
from typing import Any, NamedTuple

from . import claims, combining, values
from .errors import LimitExceeded, MalformedMessage
from .limits import (
    CHUNK_BYTES,
    INLINE_BODY_BYTES,
    INLINE_VALUE_BYTES,
    MAX_BODY_BYTES,
    MAX_DEPTH,
    MAX_EDITED_VERSIONS,
    MAX_KEY_BYTES,
    MAX_RECORDS,
    MAX_TENSOR_BYTES,
    MAX_VALUE_BYTES,
    MAX_VALUE_CHUNKS,
)
from .names import is_key
from .packing import array_of, check_arrays, fields, pack, unpack
from .routes import is_list_edit, is_place
from .values import Path
from .versions import NODES

SEED_BYTES = SALT_BYTES = 16
_REFERENCE = b"\xc1"  # the one byte that never starts a msgpack value
_WHOLE_REFERENCE = _REFERENCE + b"\x93"
_SEEDED = b"\x92\xc4\x10"  # how a body with its seed starts
_BYTES = {bytes}
_SALTS = [Struct("16s" * count).unpack for count in range(33)]
_NUMBER_BYTES = [1] * 0x80 + [0] * 0x4A + [5, 9, 2, 3, 5, 9, 2, 3, 5, 9] + [0] * 12 + [1] * 0x20
"""By its first byte, the length of a msgpack number. Any bytes of that length are one."""
_new = tuple.__new__  # a named tuple's own constructor runs Python, which doubles its cost
_finish = type(sha256()).digest


class Kind(IntEnum):
    META = 0
    SET = 1
    DELETE = 2
    DICT = 3
    """The path is a dict, and the node writes all of its leaves."""
    KEEP = 4
    """The path was assigned a dict, some of whose leaves were there already and are not written again."""
    INCREMENT = 5
    APPEND = 6
    ADD = 7
    DISCARD = 8
    TEXT = 9
    EDIT = 10
    ERASE = 11
    """Refers to a warrant. Like META, it has no path and is no part of the state."""
    ALLOT = 12
    SPEND = 13
    GIVE = 14
    MAX = 15
    MIN = 16
    ADVANCE = 17
    PATCH = 18
    CLAIM = 19
    """The aggregator's decision on a lease. Like the next two, it has no path."""
    CLAIMED = 20
    """The path of a grant. It is a record of its own so that it can be erased."""
    LEASE = 21
    """The token of the lease that the node was written under."""
    LIST = 22
    """The path is a list that is edited in place. Like KEEP, it relies on what is below it."""
    PLACE = 23
    """Where an item of such a list is. It supersedes the item's earlier records."""
    ITEM = 24
    """The value of the item that its node places."""


class Form(IntEnum):
    """What must be known about a large value without its chunks."""

    OTHER = 0
    LIST = 1
    """Appended items merge into a list, and conflict with anything else."""
    BULK = 2
    """Its chunks may travel after its node, stay behind, and be evicted."""
    NUMBERS = 3
    """Bulk, and an array of numbers, which no search for a text need fetch."""


class Operation(NamedTuple):
    kind: Kind
    path: Path
    value: bytes | None
    """An encoded value or a reference to chunks; empty where the kind has none, and None once erased."""


class TextEdit(NamedTuple):
    """The value of an EDIT record. A version of a text is named by its node's id."""

    first: bytes
    edited: list[bytes]
    splices: list[tuple[int, int, str]]
    """Position, characters removed, and text inserted."""
    hidden: list[bytes]
    """The versions that were undone for its writer."""
    by_words: bool = False
    """Whether it conflicts with a concurrent edit at the same place. Those of node version 1 are mixed with it."""


class Reference(NamedTuple):
    """Stands in a record for a value that is too large to be inline."""

    size: int
    form: int
    chunks: list[bytes]

    @property
    def is_list(self) -> bool:
        return self.form == Form.LIST

    @property
    def is_bulk(self) -> bool:
        return self.form >= Form.BULK

    def encode(self) -> bytes:
        return _REFERENCE + pack([self.size, int(self.form), self.chunks])


def is_reference(value: bytes) -> bool:
    return value[:1] == _REFERENCE


def may_refer(body: bytes) -> bool:
    """False if an encoded body certainly holds no reference."""
    return 0xC1 in body and _WHOLE_REFERENCE in body  # one byte is far quicker to look for


def read_reference(value: bytes) -> Reference:
    if not value.startswith(_WHOLE_REFERENCE):  # `may_refer` would miss it
        raise MalformedMessage("a reference must be an array of 3 fields, in its shortest encoding")
    size, form, chunks = fields(unpack(value[1:], "a reference"), "a reference", int, int, list)
    array_of(chunks, "a reference's chunks", bytes, MAX_VALUE_CHUNKS, 32)
    if not 0 < size <= min(len(chunks) * CHUNK_BYTES, MAX_TENSOR_BYTES if form >= Form.BULK else MAX_VALUE_BYTES):
        raise MalformedMessage("a reference's size does not fit its chunks")
    if not 0 <= form < len(Form):
        raise MalformedMessage("a reference has an unknown form")
    return Reference(size, form, chunks)


def holds_list(value: bytes) -> bool:
    if is_reference(value):
        return read_reference(value).is_list
    return 0x90 <= value[0] <= 0x9F or value[0] in (0xDC, 0xDD)


def split(data: bytes) -> list[bytes]:
    return [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]


def _length_bytes(value: bytes) -> int:
    """How much of a long list, str or bytes is its type and length; 0 for anything else."""
    return 3 if value[0] in (0xC5, 0xDA, 0xDC) else 5 if value[0] in (0xC6, 0xDB, 0xDD) else 0


def can_grow(value: bytes) -> bool:
    return _length_bytes(value) > 0


def extends(value: bytes, before: bytes) -> bool:
    start, old_start = _length_bytes(value), _length_bytes(before)
    return bool(start and old_start) and value.startswith(before[old_start:], start)


def split_growing(value: bytes) -> list[bytes]:
    """Cut a value that grows at its end so that its next version shares all but the last few parts."""
    start = _length_bytes(value)
    parts = [value[:start]]
    for size in CHUNK_BYTES, CHUNK_BYTES // 8, CHUNK_BYTES // 64:
        while len(value) - start > size:
            parts.append(value[start : start + size])
            start += size
    return [*parts, value[start:]]


def chunk_id(chunk: bytes) -> bytes:
    """A chunk is a salt and then its content, so its id says nothing about content that can be guessed."""
    return sha256(b"flowstate chunk\x00" + chunk).digest()


class Body(NamedTuple):
    seed: bytes | None
    parts: Sequence[Any]
    """Key, value, key, value… Without the seed each is [salt, bytes], or [digest] where it was erased."""
    warrants: Sequence[bytes] = ()
    """Without the seed: the chunks that allow what is left out."""
    version: int = NODES.newest
    """Of its node. A record that came with a later version is skipped, as the release of that version skips it."""
    in_erase_node: bool = False
    """Then all but warrants are skipped: no warrant reaches an erase node, so a value in it could never be erased."""
    owns: Callable[[list[Any]], bool] | None = None
    """Tells from the value of a spend or give whether the node's author owns the share. If not, it is skipped."""

    @classmethod
    def build(cls, seed: bytes, operations: Sequence[Operation]) -> Body:
        if len(operations) > MAX_RECORDS:
            raise LimitExceeded(
                f"one update writes {len(operations)} records; the limit is {MAX_RECORDS}. "
                "Split it, or wrap a large dict or set in Atomic"
            )
        parts: list[bytes | None] = []
        for kind, path, value in operations:
            parts += _encode_key(kind, path), value
        return cls(seed, parts)

    @classmethod
    def decode(cls, data: bytes, version: int = NODES.newest, in_erase_node: bool = False) -> Body:
        if len(data) > INLINE_BODY_BYTES:
            check_arrays(data, "a node's body", (2, 2 * MAX_RECORDS, 2))
        item = unpack(data, "a node's body")
        if (
            data[:3] == _SEEDED
            and type(parts := item[1]) is list
            and {*map(type, parts)} == _BYTES
            and not len(parts) % 2
        ):
            return _new(cls, (item[0], parts, (), version, in_erase_node, None))  # the usual body
        seed, parts = fields(item, "a node's body", (bytes, list), list)
        warrants = array_of(seed, "a body's warrants", bytes, 2 * MAX_RECORDS, 32) if type(seed) is list else ()
        seed = None if type(seed) is list else seed
        array_of(parts, "a node's records", list if seed is None else bytes, 2 * MAX_RECORDS)
        if len(parts) % 2 or (seed is not None and len(seed) != SEED_BYTES):
            raise MalformedMessage("a node's body has half a record or a seed of the wrong length")
        if seed is None:
            for part in parts:
                array_of(part, "a record", bytes, 2)
                if not part or len(part[0]) != (32 if len(part) == 1 else SALT_BYTES):
                    raise MalformedMessage("a record has a salt or digest of the wrong length")
        return cls(seed, parts, warrants, version, in_erase_node)

    def encode(self) -> bytes:
        data = pack([self.warrants if self.seed is None else self.seed, self.parts])
        if len(data) > MAX_BODY_BYTES and self.seed is not None:
            raise LimitExceeded(f"one update writes {len(data)} bytes of records; the limit is {MAX_BODY_BYTES}")
        return data

    def digest(self) -> bytes:
        """The hash of every part's salted hash. It stays the same when a part is erased."""
        if self.seed is not None:
            return _digest(self.seed, self.parts)
        hashes = [part[0] if len(part) == 1 else sha256(part[0] + part[1]).digest() for part in self.parts]
        return sha256(b"".join(hashes)).digest()

    def without(self, erased: Container[int], *warrants: bytes) -> Body:
        """This body less the parts at these indexes, and less the seed, from which their salts would follow."""
        parts = self.parts
        if self.seed is not None:
            parts = [[salt, part] for salt, part in zip(_salts(self.seed, len(parts)), parts, strict=True)]
        parts = [[sha256(p[0] + p[1]).digest()] if n in erased and p[1:] else p for n, p in enumerate(parts)]
        return self._replace(seed=None, parts=parts, warrants=sorted({*self.warrants, *warrants}))

    def erased(self) -> set[int]:
        """The indexes of the parts that are left out."""
        return set() if self.seed is not None else {n for n, part in enumerate(self.parts) if len(part) == 1}

    def references(self) -> list[Reference]:
        found = []
        for value in self._plain()[1::2]:
            if value and is_reference(value):
                try:
                    found.append(read_reference(value))
                except MalformedMessage:
                    continue  # `operations` skips the record, so nobody needs its chunks
        return found

    def chunks(self) -> dict[bytes, bool]:
        """The chunks that the records and warrants name, and whether each is bulk alone."""
        found = dict.fromkeys(self.warrants, False)
        for reference in self.references():
            for chunk in reference.chunks:
                found[chunk] = reference.is_bulk and found.get(chunk, True)
        return found

    def operations(self) -> tuple[list[Operation], list[str]]:
        """The operations that make sense, and a reason for each record that every replica skips."""
        return self._operations(self._plain(), set(), [])

    def net_operations(self, overwritten: set[bytes]) -> Sequence[Operation]:
        """For reading a line of nodes backwards. A record whose key is in `overwritten` is left out, unread.

        It adds the keys of this body's own assignments, which leave nothing of an earlier record with the same key.
        """
        parts = self._plain()
        if overwritten.issuperset(parts[::2]):
            return ()
        assigned: list[bytes] = []
        operations = self._operations(parts, overwritten, assigned)[0]
        if not (operations and operations[0][0] in CLAIM_KINDS):  # a node under a lease may turn out stale
            overwritten.update(assigned)
        return operations

    def _operations(
        self, parts: Sequence[bytes | None], left_out: set[bytes], assigned: list[bytes]
    ) -> tuple[list[Operation], list[str]]:
        operations, skipped, each, has_claims = [], [], iter(parts), False
        for index, (key, value) in enumerate(zip(each, each, strict=True)):
            if key is None or key in left_out:
                continue
            try:
                kind, path = _decode_key(key)
                if self.in_erase_node and kind is not Kind.ERASE:
                    raise MalformedMessage(f"{kind.name} cannot be in an erase node")
                if kind > _ERASE and self.version == 1:
                    raise MalformedMessage("unknown kind of operation")
                if value and kind in _TAKE_ANY and value[0] != _REFERENCE[0] and len(value) <= INLINE_VALUE_BYTES:
                    if _NUMBER_BYTES[value[0]] != len(value):
                        values.decode_checked(value)
                        if self.version == 1 and values.needs_version_2(value):
                            raise MalformedMessage(f"{kind.name} cannot take this value in a node of version 1")
                elif value is not None:
                    _check_value(kind, value)
                    has_claims |= kind in CLAIM_KINDS
                    if kind in LOWERING and self.owns and not self.owns(values.decode(value)):
                        raise MalformedMessage(f"{kind.name} names a share that is not its author's")
                    if value and self.version == 1 and _first_version(kind, value) > 1:
                        raise MalformedMessage(f"{kind.name} cannot take this value in a node of version 1")
                operations.append(_new(Operation, (kind, path, value)))
                if kind in _ASSIGNMENTS:
                    assigned.append(key)
            except MalformedMessage as error:
                skipped.append(f"record {index}: {error}")
        return claims_first(operations) if has_claims else operations, skipped

    def _plain(self) -> Sequence[bytes | None]:
        return self.parts if self.seed is not None else [part[1] if part[1:] else None for part in self.parts]


def claims_first(operations: list[Operation]) -> list[Operation]:
    """So that a node's first operation tells whether it has to do with a lease."""
    return sorted(operations, key=lambda one: one.kind not in CLAIM_KINDS)


def plain_digest(data: bytes) -> bytes | None:
    """The digest of the usual body, which is inline, has its seed and names no chunk. None for any other."""
    if len(data) <= INLINE_BODY_BYTES and data[:3] == _SEEDED and not may_refer(data):
        seed, parts = unpack(data, "a node's body")
        if type(parts) is list and not len(parts) % 2:
            try:
                return _digest(seed, parts)
            except TypeError:  # a part is not bytes, and `Body.decode` says so
                pass
    return None


def _digest(seed: bytes, parts: Sequence[bytes]) -> bytes:
    hashes = map(_finish, map(sha256, map(add, _salts(seed, len(parts)), parts)))  # no Python runs for a part
    return sha256(b"".join(hashes)).digest()


def _salts(seed: bytes, count: int) -> Sequence[bytes]:
    stream = shake_128(b"flowstate salts\x00" + seed).digest(SALT_BYTES * count)
    if count < len(_SALTS):
        return _SALTS[count](stream)
    return [stream[start : start + SALT_BYTES] for start in range(0, len(stream), SALT_BYTES)]


@lru_cache(maxsize=4096)
def _encode_key(kind: Kind, path: Path) -> bytes:
    key = values.encode([int(kind), *path])
    if len(key) > MAX_KEY_BYTES or len(path) > MAX_DEPTH:
        raise LimitExceeded(
            f"the path {values.show_path(path[:6])} is longer than {MAX_KEY_BYTES} bytes or {MAX_DEPTH} keys"
        )
    return key


@lru_cache(maxsize=4096)
def _decode_key(key: bytes) -> tuple[Kind, Path]:
    item = values.decode_checked(key) if len(key) <= MAX_KEY_BYTES else None
    if type(item) is not list or not item or type(item[0]) is not int or not 0 <= item[0] < len(Kind):
        raise MalformedMessage("unknown kind of operation")
    kind, path = Kind(item[0]), tuple(item[1:])
    if len(path) > MAX_DEPTH or not all(map(is_key, path)) or bool(path) == (kind in _PATHLESS):
        raise MalformedMessage("impossible path")
    return kind, path


def _check_value(kind: Kind, value: bytes) -> None:
    if kind in (Kind.DELETE, Kind.DICT, Kind.KEEP):
        if value:
            raise MalformedMessage(f"{kind.name} takes no value")
    elif is_reference(value) and kind in (Kind.META, Kind.SET, Kind.APPEND, Kind.ITEM, Kind.TEXT, Kind.ERASE):
        if read_reference(value).is_bulk and kind not in _TAKE_ANY:
            raise MalformedMessage(f"{kind.name} cannot take a bulk value")
    elif len(value) > INLINE_VALUE_BYTES and kind is not Kind.EDIT:
        raise MalformedMessage("an inline value is too large")
    elif not _FITS.get(kind, lambda _: True)(values.decode_checked(value)):
        raise MalformedMessage(f"{kind.name} cannot take this value")


def is_amount(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def node_version(operations: Sequence[Operation]) -> int:
    """The lowest that has all these records."""
    for kind, _, value in operations:
        if kind > _ERASE or (value and kind is not _ERASE and _first_version(kind, value) > 1):
            return 2
    return 1


def _first_version(kind: Kind, value: bytes) -> int:
    return 2 if (not value.startswith(_FOUR_FIELDS) if kind is _EDIT else values.needs_version_2(value)) else 1


def _is_edit(value: Any) -> bool:
    if type(value) is list and len(value) == 5 and value[4] is True:
        value = value[:4]
    first, edited, splices, hidden = fields(value, "an edit", bytes, list, list, list)
    array_of(hidden, "an edit's undone versions", bytes, MAX_EDITED_VERSIONS, 32)
    array_of(edited, "an edit's versions", bytes, MAX_EDITED_VERSIONS, 32)
    end = -1
    for splice in splices:
        at, removed, _ = fields(splice, "a splice", int, int, str)
        if at <= end or removed < 0:
            return False
        end = at + removed
    return len(first) == 32 and bool(edited)


_FITS: dict[Kind, Callable[[Any], bool]] = {
    Kind.META: lambda value: type(value) is dict,
    Kind.CLAIM: lambda value: bool(claims.Decision.read(value)),
    Kind.CLAIMED: claims.is_claimable,
    Kind.LEASE: claims.is_token,
    Kind.INCREMENT: is_amount,
    Kind.ALLOT: lambda value: combining.is_share_change(value, 1),
    Kind.SPEND: lambda value: combining.is_spending(value, 1),
    Kind.GIVE: lambda value: combining.is_spending(value, 2),
    Kind.MAX: lambda value: combining.rank(value) is not None,
    Kind.MIN: lambda value: combining.rank(value) is not None,
    Kind.ADVANCE: combining.is_advance,
    Kind.PATCH: combining.is_patch,
    Kind.ADD: values.is_element,
    Kind.DISCARD: values.is_element,
    Kind.TEXT: lambda value: type(value) is str,
    Kind.EDIT: _is_edit,
    Kind.LIST: is_list_edit,
    Kind.PLACE: is_place,
    Kind.ERASE: lambda value: False,  # a warrant is always a chunk
}
_EDIT, _ERASE = Kind.EDIT, Kind.ERASE  # every kind after ERASE came with node version 2
_FOUR_FIELDS = b"\x94", b"\xdc\0\4", b"\xdd\0\0\0\4"
_ASSIGNMENTS = frozenset({Kind.SET, Kind.DICT, Kind.KEEP})
_TAKE_ANY = (Kind.SET, Kind.APPEND, Kind.ITEM)
LOWERING = frozenset({Kind.SPEND, Kind.GIVE})
"""These take from the share of their author."""
CLAIM_KINDS = frozenset({Kind.CLAIM, Kind.CLAIMED, Kind.LEASE})
_PATHLESS = (*CLAIM_KINDS, Kind.META, Kind.ERASE)
