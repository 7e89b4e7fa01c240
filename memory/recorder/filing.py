"""Where a memory lists its calls, so that each is found without reading the log.

    _runs    for each run's name, entries [id of a call's step, id of its outcome's or None]
    _by_key  the same for each tool's name and key
    _open    the ids of the calls with neither a run nor a key whose outcome is unknown, as keys

These hold no hashes: a call's arguments are only in its step, and an erasure finds a run's name or a key as it does
any text. They outlive a revision, because the effects of their calls do.

Release 0.1 filed under hashes, in `_calls` and `_keyed`. Only `_keyed` still answers a call, and the calls of that
release are known by having no `by`.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...edge import Append, LimitExceeded, Redaction
from ..log import Log
from ..messages.steps import Step, check_text

RUNS, BY_KEY, OPEN = "_runs", "_by_key", "_open"
OLD_CALLS, OLD_KEYS = "_calls", "_keyed"
OLD_RUN = "0.1"
MAX_NAME_CHARS = 512

Slot = tuple[str, ...]  # the path of a list of entries, below the memory's key


def check_name(what: str, name: object) -> str:
    checked = check_text(what, name)
    if len(checked) > MAX_NAME_CHARS:
        raise LimitExceeded(f"{what} is limited to {MAX_NAME_CHARS} characters, and this one has {len(checked):,}")
    return checked


def as_key(policy: Redaction | None, name: str) -> str:
    """Redacted as a dict's key is, so that different names stay different."""
    return str(policy.key(name)) if policy else name


def old_key_slot(name: str, key: str) -> Slot:
    return OLD_KEYS, hashlib.sha256(f"list({name!a},{key!a})".encode()).hexdigest()[:24]


def is_old(start: Step) -> bool:
    return "by" not in start.details["call"]


def entries(listed: object) -> list[list[Any]]:
    """Other writers share the flow, so whatever is no entry is passed over."""
    found = listed if isinstance(listed, Sequence) else ()
    return [entry for entry in found if isinstance(entry, list) and len(entry) in (2, 3)]


def ends(listed: Iterable[list[Any]]) -> dict[str, object]:
    """The id of each call's newest outcome, in the order in which the calls began."""
    found: dict[str, object] = {}
    for start_id, end_id, *_ in listed:
        found[str(start_id)] = end_id or found.get(str(start_id))
    return found


def keys_at(log: Log, *path: str) -> list[str]:
    table = log.view(*path)
    return [key for key in table if isinstance(key, str)] if isinstance(table, Mapping) else []


def filed_by_hash(log: Log) -> set[str]:
    """The ids of the calls of release 0.1 that still have their hashes."""
    listed = (log.view(table, name) for table in (OLD_CALLS, OLD_KEYS) for name in keys_at(log, table))
    return {str(entry[0]) for one in listed for entry in entries(one)}


def slots(log: Log) -> Iterator[Slot]:
    for table in (RUNS, OLD_KEYS):
        yield from ((table, name) for name in keys_at(log, table))
    for name in keys_at(log, BY_KEY):
        yield from ((BY_KEY, name, key) for key in keys_at(log, BY_KEY, name))


def filed_since(present: Log, past: Log) -> dict[Any, Any]:
    """The delta that tells `past` of the calls that have been filed since."""
    delta: dict[Any, Any] = {}
    for slot in slots(present):
        known = set(map(repr, entries(past.view(*slot))))
        if missing := [entry for entry in entries(present.view(*slot)) if repr(entry) not in known]:
            delta[(past.key, *slot)] = Append(*missing)
    opened = sorted(set(keys_at(present, OPEN)) - set(keys_at(past, OPEN)))
    return delta | {(past.key, OPEN, call_id): True for call_id in opened}
