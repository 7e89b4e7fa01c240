"""Updates with a key, which a repeat does not write again.

A key is noted in the transaction of its node, in a table beside the log, so that no rewind, trim or eviction forgets
it. It does not sync: two devices that chose one key would lose a write or not, depending on when they had synced.
Only keyed hashes are stored, and an erasure takes those of the deltas.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any

from ...proto import values
from ...proto.errors import InvalidValue, LimitExceeded, UsageError
from ...proto.limits import MAX_DEPTH, MAX_KEY_BYTES
from ..document.delta_checks import check_delta
from .writable import Delta, WritableBranch

MAX_REMEMBERED_KEYS = 100_000
_HASH_BYTES = 16


def check_key(key: object) -> None:
    if type(key) is not str or not 0 < len(key.encode(errors="surrogatepass")) <= MAX_KEY_BYTES:
        raise InvalidValue(f"an update's key must be text of 1 to {MAX_KEY_BYTES} bytes, not {values.show(key)}")


def write_once(branch: WritableBranch, key: str, delta: Delta, write: Callable[[], str]) -> str:
    """The id that `write` returns, or returned when this replica first used the key on this branch."""
    check_key(key)
    check_delta(delta)
    database, flow = branch.host.database, branch.flow
    name = database.vault.tag(b"update key", values.encode([flow.name, branch.name, key]))[:_HASH_BYTES]
    digest = database.vault.tag(name, _digest(branch.policy.redacted(delta), 0))[:_HASH_BYTES]

    def attempt() -> str:
        with branch.transaction():
            sql = "SELECT node, delta FROM update_keys WHERE flow = ? AND name = ?"
            for node, first in database.rows(sql, flow.number, name):
                if first not in (None, digest):
                    raise UsageError(
                        f"the key {values.show(key)} was used for another update, {node.hex():.12}: choose a new one"
                    )
                return str(node.hex())
            state_id = write()
            number = (database.value("SELECT max(number) FROM update_keys WHERE flow = ?", flow.number) or 0) + 1
            row = flow.number, name, number, bytes.fromhex(state_id), digest
            database.run("INSERT INTO update_keys VALUES (?, ?, ?, ?, ?)", *row)
            if number > MAX_REMEMBERED_KEYS:
                sql = "DELETE FROM update_keys WHERE flow = ? AND number <= ?"
                database.run(sql, flow.number, number - MAX_REMEMBERED_KEYS)
            return state_id

    state_id = branch.run(attempt, writes=True)
    if not database.is_writing():
        branch.host.cleanup.finish()  # a redaction may have erased
    return state_id


def _digest(value: Any, depth: int) -> bytes:
    """Equal for equal deltas, in any process. What cannot be stored is left for the write to refuse."""
    if depth > 4 * MAX_DEPTH:
        raise LimitExceeded(f"the delta is nested more than {MAX_DEPTH} levels deep, or holds itself")
    kind = type(value)
    digest = sha256(b"dict" if isinstance(value, Mapping) else kind.__name__.encode())
    if isinstance(value, Mapping | set | frozenset):
        parts = value.items() if isinstance(value, Mapping) else value
        digest.update(b"".join(sorted(_digest(part, depth + 1) for part in parts)))
    elif kind is list or kind is tuple:
        digest.update(b"".join(_digest(part, depth + 1) for part in value))
    elif dataclasses.is_dataclass(kind):
        digest.update(_digest([getattr(value, field.name) for field in dataclasses.fields(kind)], depth + 1))
    elif values.numpy_of(kind) and getattr(value, "ndim", 0) and value.dtype.kind in "biufc":
        digest.update(repr((value.dtype.str, value.shape)).encode())
        digest.update(value.ravel().view("u1"))  # it may be too large to encode
    else:
        try:
            digest.update(values.encode(value))
        except InvalidValue:  # DELETE, or a patch's index or values
            digest.update(repr(value).encode())
    return digest.digest()
