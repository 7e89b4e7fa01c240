"""The graphs that a saver was handed. They tell it which classes to store, and how to merge a thread's heads."""

from collections.abc import Callable, Iterator
from typing import Any

from langgraph.channels import BaseChannel

from ....edge import DiskFull, NotAllowed
from ....proto.thread_events import Position
from ..encoding.classes import Classes
from ..threads.reading import Reader
from ..threads.thread import log
from .joining import Graph, MergeConflict


class Attached:
    """Needs the saver's lock."""

    def __init__(self, classes: Classes, device: bytes) -> None:
        self.graphs: list[Graph] = []
        self._classes, self._device = classes, device

    def add(self, graph: Graph) -> None:
        """A graph that was built anew, as for each request, takes the place of the last one with its channels."""
        self._classes.allow_mentioned(_annotations(graph))
        self.graphs = [*(each for each in self.graphs if each.channels.keys() != graph.channels.keys()), graph]

    def settle(self, reader: Reader, merge: Callable[[Graph], None]) -> None:
        """Merge the thread's heads if a graph can, or else say once that there are several."""
        thread = reader.thread
        heads = thread.namespaces[""].heads(self._device)
        if len(heads) > 1 and thread.unmerged != (attempt := (heads, len(self.graphs))):
            thread.unmerged, reason = attempt, "see heads(), and attach() the graph to have them merged"
            fitting = [graph for graph in self.graphs if all(_fits(graph, reader, head) for head in heads)]
            if len(fitting) == 1:
                try:
                    merge(fitting[0])
                except MergeConflict:  # its message may quote the thread
                    reason = "merge() says what stands in the way"
                except (NotAllowed, DiskFull) as error:
                    reason = str(error)
            elif self.graphs:
                reason = f"{len(fitting)} attached graphs fit it, so pass the right one to merge()"
            if len(heads := thread.namespaces[""].heads(self._device)) > max(thread.reported_heads, 1):
                log.warning("Thread %r has %d heads; %s", thread.id, len(heads), reason)
        thread.reported_heads = len(heads)


def _annotations(graph: Graph) -> Iterator[Any]:
    """The types that a graph and its subgraphs declare for what they store."""
    for each in graph, *(inner for _, inner in graph.get_subgraphs(recurse=True)):
        builder = getattr(each, "builder", None)
        yield from getattr(builder, "schemas", ())
        for channel in getattr(each, "channels", {}).values():
            if isinstance(channel, BaseChannel):
                yield from (channel.ValueType, channel.UpdateType)


def _fits(graph: Graph, reader: Reader, head: Position) -> bool:
    """Whether the graph has every channel that a head has used, its nodes' among them. Another would drop some."""
    saved = reader.thread.namespaces[""].checkpoints[head[0]]
    return bool(reader.header(saved).get("channel_versions", {}).keys() <= graph.channels.keys())
