"""What a device says about itself at the start of a round: its backlog, and a trail that shows clones.

The trail is random marks. The device adds one when it has had something to send and the aggregator has seen the last.
Two folders with one key thus grow trails that fork.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from ...proto.errors import StorageError
from ...proto.message_bodies import MARK_BYTES, TRAIL_MARKS, DeviceReport
from ..graph.ancestry import size
from ..storage.sync_state import shared_tips
from .host import Host


def backlog(host: Host) -> dict[str, int]:
    """For each flow that has any, the nodes that the aggregator has not confirmed."""
    with host.database.lock:
        flows = map(host.ensure, host.store.unsent())
        counts = {flow.name: size(flow.graph.unseen(flow.tips(), shared_tips(flow))) for flow in flows}
    return {name: count for name, count in sorted(counts.items()) if count}


def make_report(host: Host, has_sent: bool, random: Callable[[int], bytes]) -> DeviceReport:
    waiting = sum(backlog(host).values())
    marks, seen = host.store.setting("trail") or ([], True)
    if seen and (waiting or has_sent):
        with suppress(StorageError):
            with host.database.write():
                longer, seen = host.store.setting("trail") or ([], True)  # another process may have been first
                if seen:
                    longer = [*longer, random(MARK_BYTES)][-TRAIL_MARKS:]
                    host.store.set_setting("trail", [longer, False])
            marks = longer
    return DeviceReport(waiting, marks)


def report_seen(host: Host, report: DeviceReport, cloned: bool) -> None:
    if host.store.setting("trail") == [report.trail, False] or bool(host.store.setting("cloned")) != cloned:
        with suppress(StorageError), host.database.write(durable=False):
            if host.store.setting("trail") == [report.trail, False]:
                host.store.set_setting("trail", [report.trail, True])
            host.store.set_setting("cloned", cloned)
