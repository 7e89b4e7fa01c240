"""A LangGraph checkpointer on a FlowState replica."""

import asyncio
import builtins
import glob
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.types import _Transcript, _TranscriptRef

from ...edge import AsyncReplica, Erasure, InvalidValue, Replica, UnknownFlow
from . import approvals, heads, transcripts
from .approvals import ApprovalConflict
from .events import Hidden, Saved
from .grouping import Call, Queue
from .heads import Head
from .merging import Graph, next_version
from .reading import Reader, address
from .recording import Recorder, Target
from .serializer import AllowListSerializer
from .thread import MAX_PREFIX_BYTES, Thread, blocking, flow_name, log, thread_id_of

OPEN_THREADS = 32


class FlowStateSaver(BaseCheckpointSaver[int]):
    """Keeps each thread in the flow `prefix + thread_id`. One saver serves sync and async graphs.

    `allow` lists the application's classes that stored values may name, or state schemas that mention them.
    With `follow`, sync fetches every thread under the prefix; without, only those that were opened here.
    """

    def __init__(
        self,
        replica: Replica | AsyncReplica,
        *,
        allow: Iterable[type | tuple[str, str]] = (),
        prefix: str = "langgraph/threads/",
        follow: bool = True,
    ) -> None:
        replica = blocking(replica)
        if not (isinstance(prefix, str) and prefix.isprintable() and 0 < len(prefix.encode()) <= MAX_PREFIX_BYTES):
            raise InvalidValue(f"the prefix must be printable text of 1 to {MAX_PREFIX_BYTES} bytes")
        super().__init__(serde=AllowListSerializer(allow))
        self._replica, self._prefix, self._follow = replica, prefix, follow
        # LangGraph makes shallow copies of a saver, which share these.
        self._lock = threading.RLock()
        self._threads: OrderedDict[str, Thread] = OrderedDict()
        self._recorder = Recorder(bytes.fromhex(replica.key)[:8])
        self._queue = Queue(self._recorder)
        if follow:
            replica.follow(glob.escape(prefix) + "*")

    def _thread(self, thread_id: str, *, create: bool) -> Thread | None:
        if (thread := self._threads.pop(thread_id, None)) is None:
            try:
                flow = self._replica.flow(flow_name(self._prefix, thread_id), create=create or not self._follow)
            except UnknownFlow:
                return None
            thread = Thread(thread_id, flow)
        self._threads[thread_id] = thread
        if len(self._threads) > OPEN_THREADS:
            self._threads.popitem(last=False)
        thread.refresh()
        return thread

    @contextmanager
    def _existing(self, thread_id: object) -> Iterator[Thread | None]:
        with self._lock:
            yield self._thread(str(thread_id), create=False)

    @contextmanager
    def _open(self, thread_id: object) -> Iterator[Thread]:
        with self._lock:
            thread = self._thread(str(thread_id), create=True)
            assert thread is not None
            yield thread

    def _thread_ids(self) -> Iterator[str]:
        for name in self._replica.flows():
            if name.startswith(self._prefix):
                found = thread_id_of(self._prefix, self._replica.flow(name, create=False))
                if found is not None:
                    yield found

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        target, device = Target.of(config), self._recorder.device
        with self._existing(target.thread_id) as thread:
            if thread is not None:
                lineage = thread.namespaces[target.ns]
                ends = lineage.heads(device)
                if not target.ns:
                    if len(ends) > max(thread.reported_heads, 1):
                        log.warning("Thread %r has %d heads; see heads(), merge() and choose()", thread.id, len(ends))
                    thread.reported_heads = len(ends)
                wanted = target.checkpoint or (ends[0][0] if ends else "")
                if lineage.visible(wanted):
                    position = lineage.position(wanted, device)
                    self._recorder.note_read(thread, target, position)
                    if ends[:1] == [position]:
                        thread.shown[target.ns] = position
                    return Reader(thread, self.serde).checkpoint(target.ns, position)
            self._recorder.note_missing(target)
            return None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Newest first in causal order, thread by thread."""
        options = (config or {}).get("configurable") or {}
        bound = str(((before or {}).get("configurable") or {}).get("checkpoint_id") or "")
        left = float("inf") if limit is None else limit
        for thread_id in self._thread_ids() if options.get("thread_id") is None else [options["thread_id"]]:
            target = Target.of({"configurable": {**options, "thread_id": thread_id}})
            with self._existing(thread_id) as thread:
                found = self._select(thread, target, options.get("checkpoint_ns"), bound) if thread else []
            for saved in found:
                if left <= 0:
                    return
                if listed := self._listed(target, saved, filter or {}):
                    left -= 1
                    yield listed

    def _select(self, thread: Thread, target: Target, ns: str | None, bound: str) -> builtins.list[Saved]:
        spaces = thread.namespaces
        lineages = spaces.values() if ns is None else [spaces[ns]]
        found = [s for each in lineages for s in each.checkpoints.values() if target.checkpoint in ("", s.id)]
        if last := next((each.checkpoints[bound] for each in spaces.values() if bound in each.checkpoints), None):
            found = [saved for saved in found if spaces.order(saved) < spaces.order(last)]
        elif bound and target.run is None:  # a run's bound is missing only while it is on its way here
            found = [saved for saved in found if saved.id < bound]
        if target.run is not None and len(ends := spaces[""].heads(self._recorder.device)) > 1:
            # A subgraph that is replayed must not pick up its state from the other head.
            foreign = spaces[""].checkpoints.keys() - spaces[""].contributors(last.id if last else ends[0][0])
            found = [saved for saved in found if saved.under not in foreign]
        return sorted(found, key=spaces.order, reverse=True)

    def _listed(self, target: Target, saved: Saved, wanted: Mapping[str, Any]) -> CheckpointTuple | None:
        with self._open(target.thread_id) as thread:
            lineage, reader = thread.namespaces[saved.ns], Reader(thread, self.serde)
            if not lineage.visible(saved.id):
                return None
            if wanted and any(reader.metadata(saved).get(key) != value for key, value in wanted.items()):
                return None
            position = lineage.position(saved.id, self._recorder.device)
            if lineage.heads(self._recorder.device)[:1] == [position]:
                thread.shown[saved.ns] = position
            if target.run is not None:
                self._recorder.note_read(thread, target._replace(ns=saved.ns), position)
            return reader.checkpoint(saved.ns, position)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        target, metadata = Target.of(config), get_checkpoint_metadata(config, metadata)

        def record(thread: Thread) -> None:
            self._recorder.put(Reader(thread, self.serde), target, checkpoint, metadata, new_versions)

        self._write(Call([target, target._replace(checkpoint=checkpoint["id"])], record))
        return address(target.thread_id, target.ns, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        target = Target.of(config)

        def record(thread: Thread) -> None:
            self._recorder.put_writes(thread, target, writes, task_id, task_path, self.serde)

        self._write(Call([target], record))

    def _write(self, call: Call) -> None:
        with self._queue.holding(call), self._lock:
            if not call.done:
                with self._open(call.targets[0].thread_id) as thread:
                    self._queue.run(call, thread)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        target = Target.of(config)
        with self._open(target.thread_id) as thread:
            return Reader(thread, self.serde).delta_history(target.ns, self._meant(thread, target), channels)

    def get_transcript(self, *, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        target = Target.of(config)
        with self._open(target.thread_id) as thread:
            return transcripts.read(thread, target.ns, self._meant(thread, target), ref, self.serde)

    def _meant(self, thread: Thread, target: Target) -> str:
        ends = thread.namespaces[target.ns].heads(self._recorder.device)
        return target.checkpoint or (ends[0][0] if ends else "")

    def get_next_version(self, current: int | None, channel: None) -> int:
        version: int = next_version(current)
        return version

    def delete_thread(self, thread_id: str) -> None:
        """Delete the thread on every device, whatever is still added to it. Its content stays, until `erase`."""
        with self._existing(thread_id) as thread:
            if thread:
                thread.delete()

    def erase(self, thread_id: str, text: str | None = None, *, dry_run: bool = False) -> Erasure:
        """Remove for good, on every device, the messages and values that hold `text`; without it, the whole thread."""
        with self._existing(thread_id) as thread:
            return thread.erase(text, dry_run) if thread else Erasure((), ())

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        runs = set(_many(run_ids, "run_ids"))
        for thread_id in self._thread_ids() if runs else ():
            with self._open(thread_id) as thread:
                reader = Reader(thread, self.serde)
                every = [saved for lineage in thread.namespaces.values() for saved in lineage.checkpoints.values()]
                self._hide(thread, [saved for saved in every if str(reader.metadata(saved).get("run_id", "")) in runs])

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """With "keep_latest" every head stays, and so does the value of a DeltaChannel."""
        if strategy not in ("keep_latest", "delete"):
            raise InvalidValue(f'the strategy is "keep_latest" or "delete", not {strategy!r}')
        for thread_id in _many(thread_ids, "thread_ids"):
            with self._existing(thread_id) as thread:
                if thread and strategy == "delete":
                    thread.delete()
                elif thread:
                    old: builtins.list[Saved] = []
                    for lineage in thread.namespaces.values():
                        kept = {head[0] for head in lineage.heads(self._recorder.device)}
                        old += [saved for saved in lineage.checkpoints.values() if saved.id not in kept]
                    self._hide(thread, old)

    def _hide(self, thread: Thread, checkpoints: Sequence[Saved]) -> None:
        if named := tuple(
            (saved.ns, saved.id) for saved in checkpoints if thread.namespaces[saved.ns].visible(saved.id)
        ):
            life = thread.life_for(*named[0], self._recorder.device)
            thread.commit({life: [Hidden(thread.namespaces.clock + 1, named)]})

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        with self._existing(source_thread_id) as source:
            if source and source.id != str(target_thread_id):
                with self._open(target_thread_id) as target:
                    target.copy_from(source)

    def heads(self, config: RunnableConfig) -> builtins.list[Head]:
        """The thread's heads, starting with the one that this device continues. More than one: it has diverged."""
        target = Target.of(config)
        with self._existing(target.thread_id) as thread:
            return heads.report(thread, target.ns, self._recorder.device) if thread else []

    def conflicts(self, config: RunnableConfig) -> builtins.list[ApprovalConflict]:
        """The interrupts, in the graph and its subgraphs, that the thread's heads answered differently."""
        with self._existing(Target.of(config).thread_id) as thread:
            return approvals.find(Reader(thread, self.serde), self._recorder.device) if thread else []

    def choose(self, head: Head) -> None:
        """Continue from this head on every device. The other heads stay in the history.

        Raises UnknownState if the thread has moved on from it.
        """
        if not isinstance(head, Head):
            raise InvalidValue(f"choose takes one of the results of heads(), not {type(head).__name__}")
        with self._open(Target.of(head.config).thread_id) as thread:
            heads.choose(thread, self._recorder, head)

    def merge(self, graph: Graph, config: RunnableConfig, *, resolve: Mapping[str, Any] | None = None) -> None:
        """Join the thread's heads with the graph's reducers. With one head it does nothing.

        `resolve` gives, for a channel in conflict, its value or a function of the list of the heads' values.
        Raises MergeConflict, and writes nothing, if a decision is missing or a head is not idle.
        """
        saver = getattr(graph, "checkpointer", None)
        if not isinstance(saver, FlowStateSaver) or saver._threads is not self._threads:
            raise InvalidValue("merge takes a graph that was compiled with this saver")
        with self._existing(Target.of(config).thread_id) as thread:
            if thread:
                heads.merge(Reader(thread, saver.serde), self._recorder, graph, resolve or {})

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, filter=filter, before=before, limit=limit)
        while listed := await asyncio.to_thread(lambda: next(found, None)):
            yield listed

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await asyncio.to_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await asyncio.to_thread(self.get_delta_channel_history, config=config, channels=channels)

    async def aget_transcript(self, *, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        return await asyncio.to_thread(self.get_transcript, config=config, ref=ref)

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    async def aerase(self, thread_id: str, text: str | None = None, *, dry_run: bool = False) -> Erasure:
        return await asyncio.to_thread(self.erase, thread_id, text, dry_run=dry_run)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await asyncio.to_thread(self.delete_for_runs, run_ids)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await asyncio.to_thread(self.prune, thread_ids, strategy=strategy)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await asyncio.to_thread(self.copy_thread, source_thread_id, target_thread_id)

    async def aheads(self, config: RunnableConfig) -> builtins.list[Head]:
        return await asyncio.to_thread(self.heads, config)

    async def aconflicts(self, config: RunnableConfig) -> builtins.list[ApprovalConflict]:
        return await asyncio.to_thread(self.conflicts, config)

    async def achoose(self, head: Head) -> None:
        await asyncio.to_thread(self.choose, head)

    async def amerge(self, graph: Graph, config: RunnableConfig, *, resolve: Mapping[str, Any] | None = None) -> None:
        await asyncio.to_thread(self.merge, graph, config, resolve=resolve)


def _many(ids: Sequence[str], name: str) -> list[str]:
    if isinstance(ids, str):
        raise InvalidValue(f"{name} is a list of ids, not one id")
    return [str(each) for each in ids]
