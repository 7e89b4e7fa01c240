"""What a device and an aggregator have in common: a store, its open flows and the fleet's revocations."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol, TypeVar
from weakref import WeakSet, WeakValueDictionary

from ...proto.errors import Corrupted, Evicted, StorageError, UnknownFlow, UsageError
from ...proto.identity import Signer
from ...proto.names import FLEET_FLOW
from ..document.classes import Classes
from ..environment import Environment
from ..graph.ancestry import Heads
from ..storage.chunks import Absent, Incomplete, Trimmed
from ..storage.database import Database
from ..storage.folder.pins import Pins
from ..storage.store import Store
from .erasing.cleanup import Cleanup
from .open_flow import REMOVED, OpenFlow
from .revocations import Trust

CACHED_FLOWS = 64
_FETCH_ATTEMPTS = 3

T = TypeVar("T")


class Listener:
    """What a host tells its owner, and asks of it. By default nothing happens, and nothing can be fetched."""

    applies_deletions = False
    """Whether the flows that the operator has deleted are removed and refused. A bundle keeps what it was given."""
    folds_arrivals = False
    """Whether states are worked out as their nodes arrive. An aggregator holds far more than it reads."""

    def flow_left(self, name: str) -> None:
        """In the transaction after which a flow is no longer synced."""

    def flow_removed(self, name: str) -> None:
        """In the transaction that removes a flow: every other record of its name must go too."""

    def flow_added(self, name: str) -> None:
        """In the transaction that makes a flow."""

    def writing(self, name: str) -> None:
        """In each transaction that adds nodes to the flow other than by sync."""

    def revised(self) -> None:
        """Under the lock, when values that are held in memory may have been erased."""

    def incomplete(self, flow: OpenFlow) -> None:
        """In a transaction that leaves the flow with incomplete nodes."""

    def clear_indexes(self) -> None:
        """Without the lock, after an erasure or an eviction."""

    def fetch(self, flow: OpenFlow, chunks: list[bytes]) -> None:
        """Bring bulk chunks, or with none named, an evicted flow. Raises Evicted."""
        raise Evicted(f"a large value of flow {flow.name!r} has not arrived here: its writer has yet to send it")

    def has_trimmed(self, flow: OpenFlow, node: bytes) -> bool:
        """Whether a node that is not here is known to lie below the flow's base. Only the aggregator can tell."""
        return False

    def fetch_trimmed(self, flow: OpenFlow, error: Trimmed, attempt: int) -> None:
        """Bring what a read needs from below the flow's base, and more with each attempt. Raises Evicted."""
        raise error


class Writer(Protocol):
    """A handle that may write."""

    flow: OpenFlow
    last_read: Heads
    last_read_id: str


class Queue(Protocol):
    """Holds writes that are yet to be stored."""

    def close(self) -> None: ...


@dataclass
class Transaction:
    """What the database's own rollback does not cover."""

    restore: dict[object, Callable[[], None]] = field(default_factory=dict)
    """For each handle whose last read has moved, how to put it back."""
    writes: int = 0
    half_written: bool = False
    """A transaction inside this one failed after it had written."""


class Host:
    """`open_database` is given the function that the database must call after each rollback."""

    def __init__(
        self,
        open_database: Callable[[Callable[[], None]], Database],
        signer: Signer,
        fleet: bytes | None,
        environment: Environment,
        listener: Listener,
    ) -> None:
        self.signer, self.environment, self.listener = signer, environment, listener
        self.database = open_database(self.drop_caches)
        self.store = Store(self.database, signer, fleet)
        self.trust = Trust(lambda: self.find(FLEET_FLOW), lambda: bool(self.store.setting("revocations")))
        self.being_read: dict[int, list[list[bytes]]] = {}
        """The chunks that reads in progress have fetched, and that a quota must leave alone."""
        self.transaction: Transaction | None = None
        """The one that a handle has open, under the lock."""
        self.classes: Classes | None = None
        """Those of `types=`."""
        self.writers: WeakSet[Writer] = WeakSet()
        self.pins = Pins()
        self.queues: dict[Queue, Callable[[OpenFlow], None]] = {}
        """With each, a call that waits until its writes for a flow are stored, if this thread may wait."""
        self.cleanup = Cleanup(self.store, listener.clear_indexes)
        self._open: WeakValueDictionary[str, OpenFlow] = WeakValueDictionary()
        self._recent: dict[str, OpenFlow] = {}
        self._first_new = 1 << 62  # the lowest number of a flow that was made here
        self._stamp: object = None

    @property
    def fleet(self) -> bytes | None:
        """None until a device has joined."""
        return self.store.fleet

    @property
    def is_aggregator(self) -> bool:
        return self.signer.key == self.fleet

    def loaded(self, value: T) -> T:
        """A value that was read, as the user gets it."""
        return self.classes.load(value) if self.classes else value

    def lowered(self, value: T) -> T:
        """A user's delta or metadata, as it is checked, redacted and stored."""
        return self.classes.lower(value) if self.classes else value

    def drop_caches(self) -> None:
        """The numbers of flows and segments that were rolled back will be given out again."""
        self._stamp = None
        self.trust.unsettle()
        for name, flow in list(self._open.items()):
            flow.stamp = None
            try:
                flow.forget()
                gone = self.store.number_of(name) != flow.number
            except StorageError:
                flow.revision, gone = -1, flow.number >= self._first_new  # the next use looks again
            if gone:
                del self._open[name]
                self._recent.pop(name, None)

    def refresh(self, flow: OpenFlow | None = None) -> None:
        """Notice the revocations that another process has stored, and what it has done to `flow`."""
        stamp = self.database.foreign_commits()
        if flow is not None and flow.stamp != stamp:
            sql = "SELECT revision, evicted, trims FROM flows WHERE id = ?"
            ((revision, evicted, trims),) = self.database.rows(sql, flow.number) or [(REMOVED, None, 0)]
            flow.evicted, flow.head_table.checked = evicted is not None, False
            if revision != flow.revision:
                flow.forget()
                self.listener.revised()
            elif trims != flow.trims:
                flow.forget()
            flow.stamp = stamp
        if stamp != self._stamp:
            self.trust.reload()
            if not self.database.is_writing():
                self.trust.settle()  # whoever committed them has applied them
            self._stamp = stamp

    def refresh_if_open(self, flow: OpenFlow) -> None:
        """For states and nodes, which outlive their replica."""
        with self.database.lock, suppress(UsageError):
            self.refresh(flow)

    def find(self, name: str) -> OpenFlow | None:
        with self.database.lock:
            flow = self._open.get(name)
            if flow is not None and name != FLEET_FLOW:
                self.refresh(flow)
            if flow is None or flow.revision == REMOVED:
                number = self.store.number_of(name)
                if number is None:
                    return None
                flow = self._open[name] = OpenFlow(self.database, number, name)
                flow.fleet = self.store.current_fleet
            self._recent.pop(name, None)
            self._recent[name] = flow
            if len(self._recent) > CACHED_FLOWS:
                del self._recent[next(iter(self._recent))]
            return flow

    def existing(self, name: str) -> OpenFlow:
        """For work on a flow that may have been dropped or deleted meanwhile, and must not be made again."""
        if (flow := self.find(name)) is None:
            raise UnknownFlow(f"there is no flow {name!r} here")
        return flow

    def ensure(self, name: str) -> OpenFlow:
        flow = self.find(name)
        if flow is None:
            with self.database.write(flows=[name]):
                if self.store.add_flow(name):
                    self.listener.flow_added(name)
                self._first_new = min(self._first_new, self.store.number_of(name) or 0)
                flow = self.find(name)
        if flow is None:
            raise Corrupted(f"the list of flows in {self.database.path} was altered")
        return flow

    def last_reads(self, flow: OpenFlow) -> list[Heads]:
        """Of this process's handles, as far as their nodes are known here."""
        ids = sorted({one.last_read_id for one in self.writers if one.flow is flow and one.last_read})
        found = ([flow.position_of(bytes.fromhex(node)) or 0 for node in state_id.split("+")] for state_id in ids)
        return [tuple(sorted(heads)) for heads in found if all(heads)]

    def fetching(self, flow: OpenFlow, read: Callable[[], T]) -> T:
        """Run `read`, fetching what it finds missing. No network is waited for under the lock."""
        fetched: list[list[bytes]] = []
        try:
            while True:
                try:
                    return read()
                except Absent as absent:
                    if self.database.is_locked() or fetched.count(absent.chunks) >= _FETCH_ATTEMPTS:
                        raise
                    fetched.append(absent.chunks)
                    self.being_read[id(fetched)] = fetched
                    try:
                        if isinstance(absent, Trimmed):
                            self.listener.fetch_trimmed(flow, absent, fetched.count([]) - 1)
                        else:
                            self.listener.fetch(flow, absent.chunks)
                    except Evicted as error:
                        if isinstance(absent, Incomplete):
                            # Without the cause, records that are only out of reach would seem lost.
                            raise Incomplete(f"{absent}. Fetching them failed: {error}", absent.chunks) from error
                        raise
        finally:
            if fetched:
                del self.being_read[id(fetched)]
