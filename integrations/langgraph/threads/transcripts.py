"""Storage for LangGraph's TranscriptChannel.

Two devices can append different messages under one transcript id and number, so entries belong to the
checkpoint that points at them. They are shared between checkpoints like the items of any list.
"""

from collections.abc import Collection, Mapping
from itertools import chain

from langchain_core.messages import HumanMessage
from langgraph._internal._typing import MISSING
from langgraph.checkpoint.base import TranscriptConflictError
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _Transcript, _TranscriptEntry, _TranscriptRef, _TranscriptWrite

from ....edge import InvalidValue, UsageError
from ....memory import ERASED
from ....proto.thread_events import Ref, Saved
from ..encoding.values import Values
from .thread import Thread


class BrokenTranscript(InvalidValue, ValueError):
    """A write or pointer that breaks LangGraph's rules for transcripts, which ask for a ValueError."""


class TranscriptTaken(UsageError, TranscriptConflictError):
    """Another run appended there first. LangGraph answers by forking the transcript."""


def _find(thread: Thread, ns: str, near: str, transcript: str, head: int) -> tuple[Saved, list[Ref]]:
    """Entries up to `head`, two references each (id and message), as seen from the checkpoint `near`."""
    lineage = thread.namespaces[ns]
    for saved in chain(lineage.ancestors(near), lineage.checkpoints.values()):
        for name, stored_head, entries in saved.transcripts.values():
            if name == transcript and 0 <= head <= stored_head:
                return saved, thread.values_of(saved).list_refs(entries)[: 2 * head]
    raise BrokenTranscript(f"transcript {transcript!r} is not stored up to entry {head}")


def read(thread: Thread, ns: str, near: str, ref: _TranscriptRef, serde: SerializerProtocol) -> _Transcript:
    saved, refs = _find(thread, ns, near, ref.transcript_id, ref.head)
    items = [thread.values_of(saved).read(item, serde) for item in refs]
    entries = [
        _TranscriptEntry(seq, name, HumanMessage(ERASED, id=name) if value is MISSING else value)
        for seq, (name, value) in enumerate(zip(items[::2], items[1::2], strict=False), 1)
    ]
    return _Transcript(ref.transcript_id, entries, thread.namespaces[ns].transcript_heads[ref.transcript_id] > ref.head)


def check_replay(
    thread: Thread, saved: Saved, given: Mapping[str, _TranscriptRef | _TranscriptWrite], serde: SerializerProtocol
) -> None:
    """A checkpoint that is put again must name the transcripts and messages that it named before."""
    for channel, value in given.items():
        ref = _TranscriptRef(value.transcript_id, value.head)
        if saved.transcripts.get(channel, ())[:2] != ref:
            raise BrokenTranscript(f"checkpoint {saved.id!r} is stored with another pointer on {channel!r}")
        stored = {(entry.seq, entry.message_id) for entry in read(thread, saved.ns, saved.id, ref, serde).entries}
        if any((entry.seq, entry.message_id) not in stored for entry in getattr(value, "entries", ())):
            raise TranscriptTaken(f"checkpoint {saved.id!r} is stored with other messages on {channel!r}")


def write(
    thread: Thread,
    ns: str,
    parent: str,
    near: str,
    given: Mapping[str, _TranscriptRef | _TranscriptWrite],
    changed: Collection[str],
    values: Values,
    serde: SerializerProtocol,
) -> dict[str, tuple[str, int, Ref]]:
    if len({value.transcript_id for value in given.values()}) < len(given):
        raise BrokenTranscript("one checkpoint writes a transcript twice")
    pointers = {}
    for channel, value in given.items():
        if isinstance(value, _TranscriptRef):
            value = _TranscriptWrite(value.transcript_id, value.head, value.head)
        _check_entries(value, channel in changed)
        if channel in changed:
            source = _extended(thread, ns, parent, value)
            refs = _find(thread, ns, parent, source, value.base)[1] if source else []
        else:
            refs = _find(thread, ns, near, value.transcript_id, value.head)[1]
        for entry in value.entries:
            refs += [values.write_inline(entry.message_id), values.write_item(entry.value, serde, (channel,))]
        pointers[channel] = value.transcript_id, value.head, values.write_list(refs)
    return pointers


def _check_entries(value: _TranscriptWrite, changed: bool) -> None:
    name = f"transcript {value.transcript_id!r}"
    if value.head < value.base or [entry.seq for entry in value.entries] != list(range(value.base + 1, value.head + 1)):
        raise BrokenTranscript(f"{name}: the entries must be numbered {value.base + 1} to {value.head}")
    if not all(isinstance(entry.message_id, str) and entry.message_id for entry in value.entries):
        raise BrokenTranscript(f"{name}: every entry needs a message_id")
    if value.entries and not changed:
        raise BrokenTranscript(f"{name}: a channel without a new version cannot add entries")
    if (value.parent_transcript_id is None) != (value.fork_seq is None):
        raise BrokenTranscript(f"{name}: give both parent_transcript_id and fork_seq, or neither")


def _extended(thread: Thread, ns: str, parent: str, value: _TranscriptWrite) -> str | None:
    """The transcript whose first `base` entries this write builds on."""
    lineage, name = thread.namespaces[ns], f"transcript {value.transcript_id!r}"
    saved = lineage.checkpoints.get(parent)
    held = {transcript: head for transcript, head, _ in saved.transcripts.values()} if saved else {}
    if value.transcript_id in lineage.transcript_heads:
        if held.get(value.transcript_id) != value.base:
            raise BrokenTranscript(f"{name}: the parent checkpoint does not point at entry {value.base}")
        if value.entries and lineage.transcript_heads[value.transcript_id] > value.base:
            raise TranscriptTaken(f"{name} already holds entry {value.base + 1}")
        return value.transcript_id
    if value.base != (value.fork_seq or 0):
        raise BrokenTranscript(f"{name} is new, so its base must be its fork_seq or 0")
    if value.parent_transcript_id is not None and held.get(value.parent_transcript_id, -1) < value.base:
        raise BrokenTranscript(f"{name}: the parent checkpoint does not hold the entries that it forks from")
    return value.parent_transcript_id
