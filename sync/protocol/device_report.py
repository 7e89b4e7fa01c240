"""What a device says about itself at the start of a round: its backlog, and a trail that shows clones.

The trail is random marks. The device adds one when it has had something to send and the aggregator has seen the last.
Two folders with one key thus grow trails that fork.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...proto.errors import StorageError
from ..graph.ancestry import size
from ..storage.store import Store
from .peer_state import shared_tips

MARK_BYTES = 8
TRAIL_MARKS = 4


def backlog(store: Store) -> dict[str, int]:
    """For each flow that has any, the nodes that the aggregator has not confirmed."""
    with store.database.lock:
        flows = map(store.ensure, store.unsent())
        counts = {flow.name: size(flow.graph.unseen(flow.tips(), shared_tips(flow))) for flow in flows}
    return {name: count for name, count in sorted(counts.items()) if count}


def make_report(store: Store, has_sent: bool, random: Callable[[int], bytes]) -> list[Any]:
    waiting = sum(backlog(store).values())
    marks, seen = store.setting("trail") or ([], True)
    if seen and (waiting or has_sent):
        with suppress(StorageError):
            with store.database.write():
                longer, seen = store.setting("trail") or ([], True)  # another process may have been first
                if seen:
                    longer = [*longer, random(MARK_BYTES)][-TRAIL_MARKS:]
                    store.set_setting("trail", [longer, False])
            marks = longer
    return [waiting, marks]


def report_seen(store: Store, report: list[Any], cloned: bool) -> None:
    if store.setting("trail") == [report[1], False] or bool(store.setting("cloned")) != cloned:
        with suppress(StorageError), store.database.write(durable=False):
            if store.setting("trail") == [report[1], False]:
                store.set_setting("trail", [report[1], True])
            store.set_setting("cloned", cloned)
