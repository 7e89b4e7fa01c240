"""Following an aggregator's feed into Redis.

- PREFIX`flows` is a hash from a flow's name to its JSON, and PREFIX`cursor` says how far that is up to date.
- Every transaction replaces the cursor's key with a text never used before, and only if the key is as this step found
  it. So an emptied Redis is noticed at any moment, and of two mirrors neither writes an older state over a newer.
- Only a step's last transaction marks the hash as whole. One that is not whole is written again from the flows.
"""

from __future__ import annotations

import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from redis import WatchError

from ...cloud import Aggregator
from ...edge import (
    Corrupted,
    Evicted,
    InvalidValue,
    NetworkError,
    StorageError,
    UnknownFlow,
    UpgradeRequired,
    UsageError,
)
from .documents import document
from .server import Server

log = logging.getLogger("flowstate.mirror")

POLL_S = 0.2
COMPARE_S = 5.0
"""How often the names on both sides are compared, and values that were still on their way are tried again."""
MAX_RETRY_S = 10
_PAGE, _PAGES_PER_STEP = 1000, 50
_BATCH_FLOWS, _BATCH_BYTES = 500, 4 << 20


@dataclass(frozen=True)
class _Position:
    fleet: str
    cursor: str | None = None
    whole: bool = False
    waiting: list[str] = field(default_factory=list)
    """The flows with a value that the aggregator lacked. The feed does not say when it comes."""
    turn: str = ""


class Mirror:
    """`Mirror(aggregator, "redis://localhost").run()` keeps the hash `flowstate:flows` up to date.

    Raises NetworkError if Redis cannot be reached, and UsageError if it refuses the login or holds another fleet.
    """

    def __init__(self, aggregator: Aggregator, url: str, *, prefix: str = "flowstate:") -> None:
        self._aggregator, self._server = aggregator, Server(url)
        self._flows_key, self._cursor_key = (f"{prefix}{name}".encode() for name in ("flows", "cursor"))
        self._file = self._file_number()
        self._stored: bytes | None = None
        self._compare_at = 0.0
        self._written = 0
        self._held = False
        self.address = self._server.address
        """Without the login."""
        self._position()

    def catch_up(self) -> int:
        """Bring Redis up to date, and return how many flows were written or removed."""
        self._compare_at = 0.0
        return self._follow(lambda: False)

    def run(self, stop: threading.Event | None = None) -> None:
        """Follow the feed until `stop` is set, through outages of Redis and of the aggregator's database."""
        stop, retry_s = stop or threading.Event(), 0.0
        while not stop.is_set():
            try:
                self._follow(stop.is_set)
            except (NetworkError, StorageError) as error:
                if not retry_s:
                    log.warning("%s; trying again", error)
                retry_s = min(2 * retry_s + POLL_S, MAX_RETRY_S)
            else:
                if retry_s:
                    log.info("the mirror at %s is up to date again", self.address)
                retry_s = 0.0
            stop.wait(retry_s or POLL_S)

    def close(self) -> None:
        self._server.close()

    def __enter__(self) -> Mirror:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow(self, stopped: Callable[[], bool]) -> int:
        self._written = 0
        while not stopped():
            try:
                if not self._step(stopped):
                    break
            except WatchError:  # Redis was emptied or restarted, or another mirror wrote
                time.sleep(POLL_S)
        return self._written

    def _step(self, stopped: Callable[[], bool]) -> bool:
        """Returns whether the feed may have more."""
        position = self._position()
        if self._is_held():
            return False
        try:
            cursor, names, more = self._changes(position.cursor)
        except InvalidValue:
            if position.cursor is None:
                raise
            self._commit({}, _Position(position.fleet))  # the feed no longer has that cursor
            return True
        deleted = "" in names  # the feed does not keep the name of a deleted flow
        names.discard("")
        if deleted or not position.whole or time.monotonic() >= self._compare_at:
            here, there = set(self._aggregator.flows()), self._mirrored()
            names |= {*position.waiting, *(here ^ there if position.whole else here | there)}
            self._compare_at = time.monotonic() + COMPARE_S
        waiting, batch, size_bytes = set(position.waiting) - names, dict[str, str | None](), 0
        for name in sorted(names):
            if len(batch) >= _BATCH_FLOWS or size_bytes >= _BATCH_BYTES:
                if stopped() or self._is_held():
                    return False
                self._commit(batch, replace(position, whole=False))
                batch, size_bytes = {}, 0
            batch[name], waits = self._document(name)
            size_bytes += len(batch[name] or "")
            if waits:
                waiting.add(name)
        if (batch or cursor != position.cursor or not position.whole) and not self._is_held():
            self._commit(batch, _Position(position.fleet, cursor, True, sorted(waiting)))
        return more

    def _changes(self, cursor: str | None) -> tuple[str | None, set[str], bool]:
        """Many pages at once, so that a mirror that is behind writes each flow seldom."""
        names: set[str] = set()
        for _ in range(_PAGES_PER_STEP):
            page = self._aggregator.changes(cursor, limit=_PAGE)
            if not page:
                return cursor, names, False
            cursor = page[-1].cursor
            names.update(change.flow for change in page)
        return cursor, names, True

    def _document(self, name: str) -> tuple[str | None, bool]:
        try:
            try:
                flow = self._aggregator.flow(name, create=False)
            except InvalidValue:  # a field of the hash that is no flow's name
                return None, False
            return document(flow.get())
        except UnknownFlow:
            return None, False
        except (Corrupted, Evicted, UpgradeRequired) as error:  # one flow must not stop the others
            return json.dumps({"error": str(error)}), True

    def _is_held(self) -> bool:
        """A restored aggregator hands nothing out, and its feed would not tell what it has lost: start afresh."""
        if self._file_number() != self._file:
            raise UsageError(f"{self._aggregator.database_path} was replaced: start the mirror again")
        restore = self._aggregator.restore_status()
        if restore is not None:
            self._server.call(lambda redis: redis.unlink(self._flows_key, self._cursor_key).execute())
            if not self._held:
                log.warning("the mirror is empty for now, since %s", restore)
        self._held = restore is not None
        return self._held

    def _file_number(self) -> int | None:
        with suppress(OSError):  # on PostgreSQL it is a URL
            return os.stat(self._aggregator.database_path).st_ino
        return None

    def _position(self) -> _Position:
        fleet = self._aggregator.fleet
        # HLEN fails if the key is something else.
        self._stored, _ = self._server.call(lambda redis: redis.get(self._cursor_key).hlen(self._flows_key).execute())
        with suppress(TypeError, ValueError):
            position = _Position(fleet) if self._stored is None else _Position(**json.loads(self._stored))
            if position.fleet == fleet:
                return position
        raise UsageError(f"{self._cursor_key.decode()!r} in Redis at {self.address} is not this fleet's: use a prefix")

    def _mirrored(self) -> set[str]:
        [names] = self._server.call(lambda redis: redis.hkeys(self._flows_key).execute())
        return {name.decode(errors="surrogateescape") for name in names}

    def _commit(self, documents: dict[str, str | None], position: _Position) -> None:
        stored = json.dumps(asdict(replace(position, turn=secrets.token_hex(8)))).encode()

        def write(redis: Any) -> None:
            redis.watch(self._cursor_key)
            if redis.get(self._cursor_key) != self._stored:
                raise WatchError
            redis.multi()
            for name, text in documents.items():
                key = self._flows_key, name.encode(errors="surrogateescape")
                redis.hdel(*key) if text is None else redis.hset(*key, text)
            redis.set(self._cursor_key, stored).execute()

        self._server.call(write)
        self._stored, self._written = stored, self._written + len(documents)
