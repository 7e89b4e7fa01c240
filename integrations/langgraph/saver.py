"""A LangGraph checkpointer on a FlowState replica."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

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

from ...edge import AsyncReplica, Erasure, InvalidValue, Replica
from ...proto.thread_events import Hidden, Position, Saved
from . import listing
from .encoding.serializer import AllowListSerializer
from .merging import approvals, heads, resuming
from .merging.approvals import ApprovalConflict
from .merging.attached import Attached
from .merging.heads import Head
from .merging.joining import Graph, next_version
from .threads import transcripts
from .threads.collection import Threads
from .threads.grouping import Call, Queue
from .threads.reading import Reader, address
from .threads.recording import Recorder, Target
from .threads.thread import MAX_PREFIX_BYTES, Thread, blocking, log

AnyGraph = TypeVar("AnyGraph", bound=Graph)

_RESUME = "__flowstate_resume"  # carries a run's resume from the event loop to the thread that reads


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
        serde = AllowListSerializer(allow)
        super().__init__(serde=serde)
        # LangGraph makes shallow copies of a saver, which share these.
        self._replica = replica
        self._threads = Threads(replica, prefix, follow, serde)
        self._existing, self._open = self._threads.existing, self._threads.open
        self._recorder = Recorder(bytes.fromhex(replica.key)[:8])
        self._attached = Attached(serde.classes, self._recorder.device)
        self._queue = Queue(self._recorder)

    def attach(self, graph: AnyGraph) -> AnyGraph:
        """Hand the saver a graph that was compiled with it, and get the graph back.

        From then on the classes in its schemas are allowed, and a thread's idle heads are merged when it is read,
        unless that needs a decision.
        """
        self._saver_of(graph, "attach")
        with self._threads.lock:
            self._attached.add(graph)
        return graph

    def _saver_of(self, graph: Graph, doing: str) -> "FlowStateSaver":
        saver = getattr(graph, "checkpointer", None)
        if not isinstance(saver, FlowStateSaver) or saver._threads is not self._threads:
            raise InvalidValue(f"{doing} takes a graph that was compiled with this saver")
        return saver

    def _settle(self, thread: Thread) -> None:
        self._attached.settle(Reader(thread, self.serde), lambda graph: self.merge(graph, address(thread.id, "", "")))

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        target, device = Target.of(config), self._recorder.device
        if not (target.ns or target.checkpoint):
            self._threads.sweep()
        with self._existing(target.thread_id) as thread:
            if thread is not None:
                position = None if target.checkpoint else self._latest(thread, config)
                lineage = thread.namespaces[target.ns]
                if position is None or lineage.heads(device) == [position]:
                    position = lineage.position(position[0] if position else target.checkpoint, device)
                if lineage.visible(position[0]):
                    self._recorder.note_read(thread, target, position)
                    if lineage.heads(device)[:1] == [position]:
                        thread.shown[target.ns] = position
                    return Reader(thread, self.serde).checkpoint(target.ns, position)
            self._recorder.note_missing(target)
            return None

    def _latest(self, thread: Thread, config: RunnableConfig) -> Position | None:
        options, device = config["configurable"], self._recorder.device
        if ns := options.get("checkpoint_ns"):
            return heads.latest_in_subgraph(thread, ns, (options.get("checkpoint_map") or {}).get("", ""), device)
        self._settle(thread)
        ends = thread.namespaces[""].heads(device)
        if len(ends) > 1 and (resume := options.get(_RESUME, resuming.resume_of_caller())) is not None:
            return resuming.head_for(Reader(thread, self.serde), ends, resume)
        return ends[0] if ends else None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Newest first: within a thread in causal order, and across threads by the time in the checkpoints' ids."""
        options, wanted = (config or {}).get("configurable") or {}, filter or {}
        bound = str(((before or {}).get("configurable") or {}).get("checkpoint_id") or "")
        target = Target.of({"configurable": {**options, "thread_id": ""}})

        def in_thread(thread: Thread | None) -> Iterator[tuple[Thread, Saved]]:
            if thread:
                with self._threads.lock:
                    selected = listing.select(
                        thread, target, options.get("checkpoint_ns"), bound, self._recorder.device
                    )
                yield from ((thread, saved) for saved in selected)

        if options.get("thread_id") is None:
            self._threads.sweep()
            flows = self._threads.find(wanted, self.serde)
            found = listing.across(flows, bound, lambda name: in_thread(self._threads.in_flow(name)))
        else:
            with self._existing(options["thread_id"]) as thread:
                if thread and target.run is None and not (bound or target.checkpoint):
                    self._settle(thread)
            found = in_thread(thread)
        listed = (self._listed(thread, target, saved, wanted) for thread, saved in found)
        yield from islice((each for each in listed if each), None if limit is None else max(limit, 0))

    def _listed(
        self, thread: Thread, target: Target, saved: Saved, wanted: Mapping[str, Any]
    ) -> CheckpointTuple | None:
        with self._threads.lock:
            thread.refresh()
            lineage, reader = thread.namespaces[saved.ns], Reader(thread, self.serde)
            if not (lineage.visible(saved.id) and listing.matches(reader, saved, wanted)):
                return None
            position = lineage.position(saved.id, self._recorder.device)
            if lineage.heads(self._recorder.device)[:1] == [position]:
                thread.shown[saved.ns] = position
            if target.run is not None:
                self._recorder.note_read(thread, target._replace(thread_id=thread.id, ns=saved.ns), position)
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
        with self._queue.holding(call), self._threads.lock:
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
        """Delete the thread on every device, whatever is still added to it, and erase its content."""
        self._delete([str(thread_id)])

    def delete_threads(self, *, filter: Mapping[str, Any]) -> dict[str, Erasure]:
        """Delete each thread that has a checkpoint with this metadata, such as `{"user_id": "ada"}`.

        Returns what was erased, by thread id.
        """
        if not isinstance(filter, Mapping) or not filter or any(value is None for value in filter.values()):
            raise InvalidValue('delete_threads takes the metadata of its threads, as in filter={"user_id": "ada"}')
        keys = [*filter, *(key for value in filter.values() if isinstance(value, Mapping) for key in value)]
        if operators := [key for key in keys if str(key).startswith("$")]:
            raise InvalidValue(f"delete_threads matches equal values, and has no {operators[0]}: call it for each one")
        if (policy := self._replica.redaction) and policy.value(dict(filter), ("meta",)) != filter:
            raise InvalidValue("the replica's redaction keeps this value out of metadata, so no thread is found by it")
        return self._delete([*self._having(filter)])

    def _having(self, wanted: Mapping[str, Any]) -> Iterator[str]:
        """Pruned checkpoints count too."""
        with self._threads.lock:
            for name, _ in self._threads.find(wanted, self.serde):
                if thread := self._threads.in_flow(name):
                    reader = Reader(thread, self.serde)
                    every = (saved for lineage in thread.namespaces.values() for saved in lineage.checkpoints.values())
                    if any(listing.matches(reader, saved, wanted) for saved in every):
                        yield thread.id

    def _delete(self, thread_ids: Sequence[str]) -> dict[str, Erasure]:
        done = self._threads.delete(thread_ids)
        for thread_id, erasure in done.items():
            if authors := sorted({record.author for record in erasure.refused}):
                log.warning(
                    "Thread %r is deleted. What %s wrote to it is erased once their savers run", thread_id, authors
                )
        return done

    def erase(self, thread_id: str, text: str | None = None, *, dry_run: bool = False) -> Erasure:
        """Remove for good, on every device, the messages and values that hold `text`; without it, the whole thread."""
        with self._existing(thread_id) as thread:
            if thread is None:
                return Erasure((), ())
            if text is not None:
                thread.flow.get()
                with self._threads.erasing():
                    erasure = thread.flow.erase(text, dry_run=dry_run)
                thread.refresh()
                return erasure
            return thread.delete(dry_run=True) if dry_run else self._threads.delete([thread.id])[thread.id]

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        runs = set(_many(run_ids, "run_ids"))
        with self._threads.lock:
            for name in {name for run in runs for name, _ in self._threads.find({"run_id": run}, self.serde)}:
                if thread := self._threads.in_flow(name):
                    reader = Reader(thread, self.serde)
                    every = [saved for lineage in thread.namespaces.values() for saved in lineage.checkpoints.values()]
                    self._hide(thread, [saved for saved in every if str(reader.metadata(saved).get("run_id")) in runs])

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """With "keep_latest" every head stays, and so does the value of a DeltaChannel."""
        if strategy not in ("keep_latest", "delete"):
            raise InvalidValue(f'the strategy is "keep_latest" or "delete", not {strategy!r}')
        if strategy == "delete":
            self._delete(_many(thread_ids, "thread_ids"))
            return
        for thread_id in _many(thread_ids, "thread_ids"):
            with self._existing(thread_id) as thread:
                if thread:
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
            if thread and self._attached.graphs:
                self._settle(thread)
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
        saver = self._saver_of(graph, "merge")
        with self._existing(Target.of(config).thread_id) as thread:
            if thread:
                heads.merge(Reader(thread, saver.serde), self._recorder, graph, resolve or {})

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if (resume := resuming.resume_of_caller()) is not None:
            config = {**config, "configurable": {**config["configurable"], _RESUME: resume}}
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

    async def adelete_threads(self, *, filter: Mapping[str, Any]) -> dict[str, Erasure]:
        return await asyncio.to_thread(self.delete_threads, filter=filter)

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


def threads_of(saver: FlowStateSaver) -> Threads:
    return saver._threads
