"""Copies another saver's threads into a FlowStateSaver, and compares the copy with the original."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, PendingWrite, get_checkpoint_metadata
from langgraph.checkpoint.serde.types import _TranscriptRef, _TranscriptWrite

from ...edge import InvalidValue, MalformedMessage, UsageError
from .saver import FlowStateSaver, threads_of
from .threads.reading import address

Progress = Callable[[int, int], object]


class ImportedThread(NamedTuple):
    """What became of one thread."""

    thread_id: str
    checkpoints: int
    """How many the source has."""
    added: int
    skipped: str | None = None
    """Why it was left as it is: it was deleted here, or something in it was erased."""
    problem: str | None = None


class ThreadsNotImported(UsageError):
    """Some threads could not be copied, or differ from their originals. `threads` has every thread's outcome."""

    def __init__(self, threads: Sequence[ImportedThread]) -> None:
        super().__init__(list(threads))
        self.threads = list(threads)

    def __str__(self) -> str:
        failed = [thread for thread in self.threads if thread.problem]
        first = f"{failed[0].thread_id!r}: {failed[0].problem}"
        return f"{len(failed):,} of {len(self.threads):,} threads do not match the source. The first is {first}"


class Link(NamedTuple):
    """A checkpoint's place in its thread."""

    id: str
    ns: str
    parent: str


class Source(Protocol):
    def links(self) -> Mapping[str, list[Link]]:
        """Each thread's checkpoints, in any order."""

    def read(self, thread_id: str, link: Link) -> tuple[CheckpointTuple, list[str]]:
        """A checkpoint, and the task path of each of its pending writes."""

    def transcript(self, thread_id: str, link: Link, ref: _TranscriptRef) -> Sequence[Any]:
        """The entries of a TranscriptChannel."""


def import_threads(
    source: BaseCheckpointSaver[Any],
    saver: FlowStateSaver,
    *,
    thread_ids: Iterable[str] | None = None,
    progress: Progress | None = None,
) -> list[ImportedThread]:
    """Copy threads, by default all, with their history, subgraphs and pending interrupts. Only what is new is added.

        import_threads(PostgresSaver(connection), FlowStateSaver(replica, allow=[State]), progress=print)

    `progress` is called with the number of checkpoints done, and their total.
    Raises ThreadsNotImported, after trying every thread, if any does not then read as it does in the source.
    """
    if not isinstance(source, BaseCheckpointSaver) or not isinstance(saver, FlowStateSaver):
        raise InvalidValue("import_threads takes the saver to read, and then a FlowStateSaver")
    if isinstance(thread_ids, str):
        raise InvalidValue("thread_ids is a list of ids, not one id")
    return copy_threads(_SaverSource(source, thread_ids), saver, progress)


def copy_threads(source: Source, saver: FlowStateSaver, progress: Progress | None) -> list[ImportedThread]:
    threads, outcomes, done = source.links(), [], 0
    total = sum(map(len, threads.values()))
    # Oldest first, so that the threads are listed in the order that they had.
    for thread_id, links in sorted(threads.items(), key=lambda item: max(item[1], default=())):
        copy, problem = _Copy(source, saver, thread_id, links), None
        try:
            for count, _ in enumerate(copy.write(), 1):
                if progress and count < len(links):
                    progress(done + count, total)
            copy.compare()
        except (UsageError, MalformedMessage) as error:
            problem = str(error)
        outcomes.append(ImportedThread(thread_id, len(links), copy.added, copy.skipped, problem))
        done += len(links)
        if progress:
            progress(done, total)
    if any(outcome.problem for outcome in outcomes):
        raise ThreadsNotImported(outcomes)
    return outcomes


def _link(found: CheckpointTuple) -> Link:
    parent = (found.parent_config or {}).get("configurable", {}).get("checkpoint_id")
    return Link(found.checkpoint["id"], found.config["configurable"].get("checkpoint_ns") or "", parent or "")


class _SaverSource:
    def __init__(self, saver: BaseCheckpointSaver[Any], thread_ids: Iterable[str] | None) -> None:
        self._saver, self._thread_ids = saver, thread_ids

    def links(self) -> dict[str, list[Link]]:
        threads: dict[str, list[Link]] = defaultdict(list)
        for wanted in [None] if self._thread_ids is None else dict.fromkeys(map(str, self._thread_ids)):
            for found in self._saver.list(None if wanted is None else {"configurable": {"thread_id": wanted}}):
                threads[str(found.config["configurable"]["thread_id"])].append(_link(found))
            if wanted is not None and wanted not in threads:
                raise InvalidValue(f"the source has no thread {wanted!r}")
        return threads

    def read(self, thread_id: str, link: Link) -> tuple[CheckpointTuple, list[str]]:
        if (found := self._saver.get_tuple(address(thread_id, link.ns, link.id))) is None:
            raise UsageError(f"checkpoint {link.id} left the source during the import; run it again")
        # No saver gives the paths back. They only order the writes, so numbers serve.
        runs = groupby(found.pending_writes or (), key=lambda write: write[0])
        return found, [f"{number:08}" for number, (_, writes) in enumerate(runs) for _ in writes]

    def transcript(self, thread_id: str, link: Link, ref: _TranscriptRef) -> Sequence[Any]:
        return self._saver.get_transcript(config=address(thread_id, link.ns, link.id), ref=ref).entries


def _parents_first(links: Iterable[Link]) -> list[Link]:
    """By id, which is by time, unless a clock stepped back."""
    waiting = {(link.ns, link.id): link for link in sorted(links)}
    ordered: list[Link] = []
    for key in list(waiting):
        line = []
        while link := waiting.pop(key, None):
            line.append(link)
            key = link.ns, link.parent
        ordered += reversed(line)
    return ordered


def _tally(writes: Iterable[PendingWrite] | None) -> Counter[tuple[str, str]]:
    return Counter((task, channel) for task, channel, _ in writes or ())


class _Copy:
    """One thread. What was done to it here, since an earlier import, is never undone."""

    def __init__(self, source: Source, saver: FlowStateSaver, thread_id: str, links: list[Link]) -> None:
        self._source, self._saver, self._thread_id = source, saver, thread_id
        self._links = _parents_first(links)
        self._transcript_heads: dict[tuple[str, str], int] = {}
        self._went_on_here = False
        self.added = 0
        self.skipped: str | None = None

    def write(self) -> Iterator[None]:
        """Yields after each checkpoint."""
        here = {}
        for found in self._saver.list({"configurable": {"thread_id": self._thread_id}}):
            here[_link(found)] = _tally(found.pending_writes)
            self._note_transcripts(_link(found).ns, found.checkpoint["channel_values"])
        if here and self._has_erasures():
            if self._links[-1] not in here:
                raise UsageError("something in it was erased here, which adding the source's rest could bring back")
            self.skipped = "something in it was erased here, and stays erased"
            return
        # What is missing before a checkpoint that is here was pruned, on one side or the other.
        last = {link.ns: number for number, link in enumerate(self._links) if link in here}
        self._links = [link for n, link in enumerate(self._links) if link in here or n > last.get(link.ns, -1)]
        oldest = min(self._links).id if last else ""
        self._went_on_here = any(link.id > oldest for link in here.keys() - set(self._links))
        if self._went_on_here and any(link not in here for link in self._links):
            raise UsageError("the source has new checkpoints, but this thread has others here; nothing was added")
        for link in self._links:
            found, paths = self._source.read(self._thread_id, link)
            if link not in here:
                self._put(link, found)
                if not self.added and self._saver.get_tuple(address(self._thread_id, link.ns, link.id)) is None:
                    self.skipped = "it was deleted here, and stays deleted"
                    return
                self.added += 1
            held, given = here.get(link, Counter()), _tally(found.pending_writes)
            self._went_on_here |= bool(held - given)
            if given - held and not self._went_on_here:
                self._put_writes(link, found.pending_writes or [], paths)
            yield

    def _has_erasures(self) -> bool:
        with threads_of(self._saver).existing(self._thread_id) as thread:
            return thread is not None and any(node.erased for node in thread.flow.history())

    def _note_transcripts(self, ns: str, values: Mapping[str, Any]) -> None:
        for value in values.values():
            if isinstance(value, _TranscriptRef):
                key = ns, value.transcript_id
                self._transcript_heads[key] = max(value.head, self._transcript_heads.get(key, 0))

    def _put(self, link: Link, found: CheckpointTuple) -> None:
        values, changed = dict(found.checkpoint["channel_values"]), dict(found.checkpoint["channel_versions"])
        for name, ref in found.checkpoint["channel_values"].items():
            if isinstance(ref, _TranscriptRef):
                base = self._transcript_heads.get((link.ns, ref.transcript_id))
                if base is not None and ref.head <= base:
                    changed.pop(name, None)
                else:
                    entries = self._source.transcript(self._thread_id, link, ref)[base:]
                    values[name] = _TranscriptWrite(ref.transcript_id, base or 0, ref.head, entries)
        parent = address(self._thread_id, link.ns, link.parent)
        self._saver.put(parent, {**found.checkpoint, "channel_values": values}, found.metadata, changed)
        self._note_transcripts(link.ns, found.checkpoint["channel_values"])

    def _put_writes(self, link: Link, writes: Sequence[PendingWrite], paths: Sequence[str]) -> None:
        config = address(self._thread_id, link.ns, link.id)
        for (task, path), rows in groupby(zip(writes, paths, strict=True), key=lambda row: (row[0][0], row[1])):
            self._saver.put_writes(config, [(channel, value) for (_, channel, value), _ in rows], task, path)

    def compare(self) -> None:
        """Raises UsageError, which names the first difference."""
        if self.skipped:
            return
        for link in self._links:
            copy = self._saver.get_tuple(address(self._thread_id, link.ns, link.id))
            if copy is None:
                raise UsageError(f"checkpoint {link.id} is missing here")
            original = self._parts(self._source.read(self._thread_id, link)[0], self._source.transcript)
            copied = self._parts(copy, _SaverSource(self._saver, ()).transcript)
            for name in {**original, **copied}:
                if name not in original or name not in copied or not self._same(original[name], copied[name]):
                    raise UsageError(f"checkpoint {link.id} differs here in {name}")
        for ns, link in {} if self._went_on_here else {link.ns: link for link in self._links}.items():
            head = self._saver.get_tuple(address(self._thread_id, ns, ""))
            if head is None or _link(head) != link:
                raise UsageError(f"checkpoint {link.id} is the latest in the source, but not here")

    def _parts(self, found: CheckpointTuple, transcript: Callable[..., Sequence[Any]]) -> dict[str, Any]:
        """With redaction on, values are meant to differ, so only their presence counts."""
        link = _link(found)
        parts: dict[str, Any] = {"its metadata": get_checkpoint_metadata({}, found.metadata)}
        for name, value in found.checkpoint["channel_values"].items():
            if isinstance(value, _TranscriptRef):
                value = [list(entry[:3]) for entry in transcript(self._thread_id, link, value)]
            parts[f"the channel {name!r}"] = value
        for task, channel, value in () if self._went_on_here else found.pending_writes or ():
            parts.setdefault(f"the write of task {task} to {channel!r}", []).append(value)
        header = {key: value for key, value in found.checkpoint.items() if key != "channel_values"}
        if threads_of(self._saver).replica.redaction:
            parts = dict.fromkeys(parts)
        return {**parts, "its parent": link.parent, "its versions": header}

    def _same(self, original: Any, copy: Any) -> bool:
        """Equal sets may be packed differently, and arrays and NaN cannot be compared unpacked."""
        if self._saver.serde.dumps_typed(original) == self._saver.serde.dumps_typed(copy):
            return True
        if type(original) is type(copy) is dict:
            return original.keys() == copy.keys() and all(self._same(original[key], copy[key]) for key in original)
        if type(original) is type(copy) is list:
            return len(original) == len(copy) and all(map(self._same, original, copy))
        with suppress(ValueError):
            return type(original) is type(copy) and bool(original == copy)
        return False
