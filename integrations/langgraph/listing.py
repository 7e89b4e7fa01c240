"""Lists checkpoints: in causal order within a thread, and newest first across threads."""

import heapq
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any

from ...proto.thread_events import Saved
from .filters import at_key
from .threads.catalogue import Entry, sort_key
from .threads.reading import Reader
from .threads.recording import Target
from .threads.thread import Thread


def matches(reader: Reader, saved: Saved, wanted: Mapping[str, Any]) -> bool:
    metadata = reader.metadata(saved) if wanted else {}
    return all(at_key(metadata, key) == value for key, value in wanted.items())


def select(thread: Thread, target: Target, ns: str | None, bound: str, device: bytes) -> list[Saved]:
    """Newest first."""
    spaces = thread.namespaces
    lineages = spaces.values() if ns is None else [spaces[ns]]
    found = [s for each in lineages for s in each.checkpoints.values() if target.checkpoint in ("", s.id)]
    if last := next((each.checkpoints[bound] for each in spaces.values() if bound in each.checkpoints), None):
        found = [saved for saved in found if spaces.order(saved) < spaces.order(last)]
    elif bound and target.run is None:  # a run's bound is missing only while it is on its way here
        found = [saved for saved in found if saved.id < bound]
    if target.run is not None and len(ends := spaces[""].heads(device)) > 1:
        # A subgraph that is replayed must not pick up its state from the other head.
        foreign = spaces[""].checkpoints.keys() - spaces[""].contributors(last.id if last else ends[0][0])
        found = [saved for saved in found if saved.under not in foreign]
    return sorted(found, key=spaces.order, reverse=True)


class _HighestFirst(bytes):
    def __lt__(self, other: bytes) -> bool:
        return bytes.__gt__(self, other)


def across(
    flows: list[tuple[str, Entry]], bound: str, read: Callable[[str], Iterator[tuple[Thread, Saved]]]
) -> Iterator[tuple[Thread, Saved]]:
    """Between threads only the ids give an order, by their writers' clocks. A flow is read once its turn has come."""
    waiting = sorted((entry.highest, name) for name, entry in flows if not bound or entry.lowest <= sort_key(bound))
    started: list[tuple[_HighestFirst, int, tuple[Thread, Saved], Iterator[tuple[Thread, Saved]]]] = []
    numbers = count()
    while waiting or started:
        if waiting and not (started and bytes(started[0][0]) >= waiting[-1][0]):
            rest = read(waiting.pop()[1])
        else:
            *_, found, rest = heapq.heappop(started)
            yield found
        if following := next(rest, None):
            heapq.heappush(started, (_HighestFirst(sort_key(following[1].id)), next(numbers), following, rest))
