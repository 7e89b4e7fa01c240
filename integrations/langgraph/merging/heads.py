"""Reports a thread's heads, and reduces them to one by a choice or a merge."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any

from langchain_core.runnables import RunnableConfig

from ....edge import InvalidValue, UnknownState
from ....proto.thread_events import Batch, Event, Position
from ....proto.thread_lineage import Lineage, fold
from ..threads.reading import Reader, address
from ..threads.recording import Recorder, Target
from ..threads.thread import Thread
from . import approvals
from .joining import Graph, Merge, MergeConflict, state_channels

_CALL_NUMBER = re.compile(r"\|\d+(?=\||$)")  # a node's second call of a subgraph runs under "node|1"


@dataclass(frozen=True)
class Head:
    """One end of a thread. `config` works wherever LangGraph takes one; `device` signed its last step."""

    config: RunnableConfig
    device: str
    _position: Position = field(repr=False)


def report(thread: Thread, ns: str, device: bytes) -> list[Head]:
    lineage = thread.namespaces[ns]
    return [Head(address(thread.id, ns, at[0]), thread.author(lineage.end(at)), at) for at in lineage.heads(device)]


def _diverged(thread: Thread, device: bytes) -> dict[str, list[Position]]:
    return {ns: heads for ns, lineage in thread.namespaces.items() if len(heads := lineage.heads(device)) > 1}


def _keep(thread: Thread, recorder: Recorder, ns: str, kept: Position, heads: list[Position]) -> tuple[str, Batch]:
    others = [head for head in heads if head != kept]
    return thread.life_for(ns, kept[0], recorder.device), recorder.batch(thread, ns, kept, others)


def _commit(thread: Thread, events: list[tuple[str, Event]]) -> None:
    added = defaultdict(list)
    for life, event in events:
        added[life].append(event)
    thread.commit(added)


def _is_remembering(ns: str) -> bool:
    """A subgraph compiled with checkpointer=True keeps its state between turns, under a name without a task's id."""
    return bool(ns) and ":" not in ns


def _only_in_others(root: Lineage, own: str, heads: list[Position]) -> set[str]:
    return {checkpoint for head in heads for checkpoint in root.contributors(head[0])} - root.contributors(own)


def _outside(lineage: Lineage, foreign: set[str], device: bytes) -> Position | None:
    """The latest position of a subgraph that did not run under these checkpoints of the graph."""
    heads = lineage.heads(device)
    found = [head for head in heads if lineage.checkpoints[head[0]].under not in foreign]
    for head in () if found else heads:
        steps = pairwise(lineage.ancestors(head[0]))
        found += islice(((parent.id, child.consumed) for child, parent in steps if parent.under not in foreign), 1)
    return found[0] if found else None


def latest_in_subgraph(thread: Thread, ns: str, under: str, device: bytes) -> Position | None:
    """While a thread has several heads, a subgraph remembers only what happened on the way to the one that runs it."""
    root = thread.namespaces[""]
    foreign: set[str] = set()
    if _is_remembering(ns) and len(ends := root.heads(device)) > 1:
        foreign = _only_in_others(root, under if under in root.checkpoints else ends[0][0], ends)
    return _outside(thread.namespaces[ns], foreign, device)


def choose(thread: Thread, recorder: Recorder, head: Head) -> None:
    ns = Target.of(head.config).ns
    lineage = thread.namespaces[ns]
    heads = lineage.heads(recorder.device)
    if head._position not in heads:
        raise UnknownState(f"thread {thread.id!r} has moved on from that head; call heads() again")
    if len(heads) > 1:
        events: list[tuple[str, Event]] = [_keep(thread, recorder, ns, head._position, heads)]
        # Subgraphs follow the head that was chosen, or else its device.
        writer = lineage.end(head._position).writer
        given_up = set() if ns else _only_in_others(lineage, head._position[0], heads)
        for name, inner in thread.namespaces.items():
            if name != ns and (not ns or name.startswith(f"{ns}|")) and (ends := inner.heads(writer)):
                if _is_remembering(name):
                    events.append(_keep(thread, recorder, name, _outside(inner, given_up, writer) or ("", b""), ends))
                elif len(ends) > 1:
                    events.append(_keep(thread, recorder, name, ends[0], ends))
        _commit(thread, events)


def _differ_only_in_merges(reader: Reader, ns: str, heads: list[Position]) -> bool:
    lineage = reader.thread.namespaces[ns]
    contained = [lineage.contributors(head[0]) for head in heads]
    apart = lineage.in_order(set.union(*contained) - set.intersection(*contained))
    is_same_work = all(saved.merged and not reader.metadata(saved).get("resolved_channels") for saved in apart)
    return is_same_work and not any(fold(lineage.line(head)) for head in heads)


def _agree(thread: Thread, recorder: Recorder, ns: str, heads: list[Position]) -> tuple[str, Batch]:
    """Every device keeps the same head under the same id. New merges would be two heads again, without end."""
    checkpoints = thread.namespaces[ns].checkpoints
    life, batch = _keep(thread, recorder, ns, min(heads, key=lambda at: (checkpoints[at[0]].writer, at)), heads)
    return life, batch._replace(id=hashlib.sha256(ascii(sorted(heads)).encode()).digest()[: len(batch.id)])


def merge(reader: Reader, recorder: Recorder, graph: Graph, resolve: Mapping[str, Any]) -> None:
    thread = reader.thread
    graphs = {
        "": graph,
        **{ns: inner for ns, inner in graph.get_subgraphs(recurse=True) if isinstance(inner, type(graph))},
    }
    if unknown := resolve.keys() - {name for each in graphs.values() for name in state_channels(each)}:
        raise InvalidValue(f"resolve names {sorted(unknown)}, but the graph has no such channel")
    diverged = _diverged(thread, recorder.device)
    if not diverged:
        return
    if disputes := approvals.find(reader, recorder.device):
        answers = " and ".join(f"{answer.value!r} on {answer.device!r}" for answer in disputes[0].answers)
        told = answers if all(answer.recorded for answer in disputes[0].answers) else "on more than one device"
        raise MergeConflict(f"an interrupt was answered {told}; choose() the head that stands", approvals=disputes)
    lineage = thread.namespaces[""]
    for head in lineage.heads(recorder.device):
        if graph.get_state(address(thread.id, "", head[0])).next:
            raise MergeConflict(
                f"the head from {thread.author(lineage.end(head))!r} still has steps to run; "
                "finish that run first, or choose() a head"
            )
    if _diverged(thread, recorder.device) != diverged:
        raise MergeConflict("the thread moved on during the merge; call merge() again")
    merged = {ns for ns, heads in diverged.items() if _differ_only_in_merges(reader, ns, heads)}
    owners = {ns: graphs.get(ns) or graphs.get(_CALL_NUMBER.sub("", ns)) for ns in diverged if ns not in merged}
    merges = {ns: Merge(reader, owner, ns, diverged[ns]) for ns, owner in owners.items() if owner}
    for each in merges.values():
        each.join(resolve)
    if conflicts := {name: found for each in merges.values() for name, found in each.conflicts.items()}:
        reasons = "; ".join(f"{name!r}: {conflict.reason}" for name, conflict in conflicts.items())
        raise MergeConflict(f"cannot merge {reasons}. Pass resolve={{channel: value}}", channels=conflicts)
    events: list[tuple[str, Event]] = []
    for ns, heads in diverged.items():
        if ns in merges:
            life, saved = recorder.describe(reader, ns, heads[0][0], *merges[ns].checkpoint(), near=heads[0][0])
            events.append((life, saved._replace(replaces=tuple(heads), merged=tuple(at[0] for at in heads[1:]))))
        elif ns in merged:
            events.append(_agree(thread, recorder, ns, heads))
        else:
            events.append(_keep(thread, recorder, ns, heads[0], heads))
    _commit(thread, events)
