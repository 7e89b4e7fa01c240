"""All of a saver's threads: those that it keeps open, the search across them, and their deletion."""

import glob
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from ....edge import Erasure, Flow, FlowStateError, Replica, UnknownFlow
from .catalogue import Catalogue, Entry, describe
from .reading import Reader
from .thread import Thread, flow_name, log, thread_id_of

OPEN_THREADS = 32
SWEPT_THREADS = 16  # in one call
_SWEEP_SHARE = 0.02  # of the time


class Threads:
    """LangGraph makes shallow copies of a saver, which share this."""

    def __init__(self, replica: Replica, prefix: str, follow: bool, serde: SerializerProtocol) -> None:
        self.lock = threading.RLock()
        self.replica, self._prefix, self._follow, self._serde = replica, prefix, follow, serde
        self._open: OrderedDict[str, Thread] = OrderedDict()
        self._catalogue = Catalogue(replica, prefix)
        self._swept: dict[str, str] = {}
        self._next_sweep = 0.0
        if follow:
            replica.follow(glob.escape(prefix) + "*")

    def _get(self, thread_id: str, *, create: bool, flow: Flow | None = None) -> Thread | None:
        former = thread = self._open.get(thread_id)
        if thread is not None:
            with suppress(UnknownFlow):  # the flow was dropped, or deleted by the operator
                thread.refresh()
                self._open.move_to_end(thread_id)
                return thread
        try:
            opens = create or not (self._follow or former)
            flow = flow or self.replica.flow(flow_name(self._prefix, thread_id), create=opens)
        except UnknownFlow:
            return None
        flow.pin_history()
        thread = self._open[thread_id] = Thread(thread_id, flow)
        thread.deleted_before = former.deleted_before | former.last_deleted if former else set()
        self._open.move_to_end(thread_id)
        if len(self._open) > OPEN_THREADS:
            self._close(self._open.popitem(last=False)[1])
        thread.refresh()
        return thread

    def _close(self, thread: Thread) -> None:
        """Now it is cheap to describe. If that fails, a listing will say why."""
        if thread.was_written:
            with suppress(FlowStateError):
                version = self.replica.versions([thread.flow.name]).get(thread.flow.name)
                thread.refresh()
                self._catalogue.note(thread.flow.name, describe(Reader(thread, self._serde), version))

    @contextmanager
    def existing(self, thread_id: object) -> Iterator[Thread | None]:
        with self.lock:
            yield self._get(str(thread_id), create=False)

    @contextmanager
    def open(self, thread_id: object) -> Iterator[Thread]:
        with self.lock:
            thread = self._get(str(thread_id), create=True)
            assert thread is not None
            yield thread

    def in_flow(self, name: str) -> Thread | None:
        """None for a flow under the prefix that is no thread's."""
        with self.lock:
            flow = self.replica.flow(name, create=False)
            thread_id = thread_id_of(self._prefix, flow)
            return None if thread_id is None else self._get(thread_id, create=False, flow=flow)

    def find(self, wanted: Mapping[str, Any], serde: SerializerProtocol) -> list[tuple[str, Entry]]:
        """The flows of the threads that may have a checkpoint with this metadata."""

        def describe_flow(name: str, version: str | None) -> Entry:
            if (thread := self.in_flow(name)) is None:
                return Entry(version)
            thread.was_written = False
            return describe(Reader(thread, serde), version)

        with self.lock:
            return self._catalogue.find(wanted, describe_flow)

    def delete(self, thread_ids: Iterable[str]) -> dict[str, Erasure]:
        """The folder's files are rewritten once for all of them."""
        done: dict[str, Erasure] = {}
        last = None
        with self.erasing():
            for thread_id in thread_ids:
                if thread := self._get(thread_id, create=False):
                    done[thread_id], last = thread.delete(), thread
            traces = last is not None and last.flow.erase(paths=[]).traces
        return {thread_id: replace(erasure, traces=traces) for thread_id, erasure in done.items()}

    def sweep(self) -> None:
        """Erase what has reached deleted threads since, and what their deleter had no right to erase.

        Nobody opens a deleted thread again, so the reads of other threads see to it, a little at a time.
        """
        with self.lock:
            if time.monotonic() < self._next_sweep:
                return
            started = time.thread_time()
            versions = self.replica.versions(self._prefix, revised=True)
            due = [
                (name, version) for name, version in versions.items() if version and self._swept.get(name) != version
            ]
            self._next_sweep = time.monotonic() + max(time.thread_time() - started - 0.001, 0) / _SWEEP_SHARE
            last = None
            for name, version in due[:SWEPT_THREADS]:
                self._swept[name] = version
                try:
                    if "erased" in (flow := self.replica.flow(name, create=False)).peek():
                        thread = Thread("", flow)
                        thread.refresh()
                        last = thread if thread.erase_deleted().records else last
                except FlowStateError as error:
                    log.warning("Could not erase the rest of the deleted thread in %r: %s", name, error)
            if last:
                with self.erasing():
                    last.flow.erase(paths=[])

    @contextmanager
    def erasing(self) -> Iterator[None]:
        """Carries the catalogue over the erasure, which empties the replica's indexes."""
        with self.lock:
            self._catalogue.load()
            yield
            self._catalogue.save()
