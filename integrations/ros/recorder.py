"""Recording live topics. A callback never waits for the disk and never raises, and no message is lost uncounted."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from ...edge import Atomic, Flow, FlowStateError, Increment, QueuedWrite, UsageError, WritesLost
from .messages import to_value, type_name, variable_of

log = logging.getLogger("flowstate.ros")

DROPPED = "_dropped"
"""The variable that counts, for each topic, the messages that could not be recorded."""
_WARN_EVERY_S = 10


class Recorder:
    """Writes each message as an update of its topic's variable. `limits` are those of `Flow.queue`.

    with Recorder(replica.flow("run-7")) as recorder:
        recorder.subscribe(node, LaserScan, "scan", qos_profile_sensor_data)
        rclpy.spin(node)
    """

    def __init__(self, flow: Flow, *, typestore: Any = None, **limits: int) -> None:
        self._flow, self._typestore, self._queue = flow, typestore, flow.queue(**limits)
        self._subscriptions: dict[str, tuple[Any, Any]] = {}
        self._lock = threading.Lock()
        self._dropped, self._unwritten = Counter[str](), Counter[str]()
        self._warn_at, self._closed = 0.0, False

    @property
    def dropped(self) -> dict[str, int]:
        """For each variable, how many messages came while the queue was full or could not be stored."""
        with self._lock:
            return dict(self._dropped)

    def subscribe(self, node: Any, kind: Any, topic: str, qos: Any) -> None:
        """Record a topic through an `rclpy` node. The other arguments are those of its `create_subscription`."""
        resolved = node.resolve_topic_name(topic)  # with the node's namespace and remappings
        if self._closed or resolved in self._subscriptions:
            raise UsageError("the recorder is closed" if self._closed else f"{resolved} is being recorded already")
        clock = node.get_clock()

        def receive(message: Any) -> None:
            self.record(resolved, message, clock.now().nanoseconds)

        self._subscriptions[resolved] = node, node.create_subscription(kind, topic, receive, qos)

    def record(self, topic: str, message: Any, time_ns: int | None = None) -> bool:
        """Queue a copy of a message, from a callback of your own. Returns False if it was dropped.

        `time_ns` is by ROS's clock, which may be simulated, and goes into the node's `meta`.
        """
        variable = variable_of(topic)
        with self._lock:
            gap = self._unwritten.pop(variable, 0)
        try:
            delta: dict[Any, Any] = {variable: Atomic(to_value(message, self._typestore))}
            if gap:  # with the next message, so that the history shows where they are missing
                delta[DROPPED, variable] = Increment(gap)
            meta = {"type": type_name(type(message)), "time_ns": time.time_ns() if time_ns is None else time_ns}
            put = partial(self._queue.put, delta, origin="tool", meta=meta)
            try:
                written = put()
            except WritesLost:  # those were counted when they failed
                written = put()
        except FlowStateError as error:
            self._drop(variable, gap, error)
            return False
        written.add_done_callback(partial(self._settled, variable, gap))
        return True

    def close(self) -> None:
        """Unsubscribe, and wait for the disk. Raises if the count of dropped messages cannot be written either."""
        self._closed = True
        try:
            while self._subscriptions:
                node, subscription = self._subscriptions.popitem()[1]
                node.destroy_subscription(subscription)
        finally:
            with suppress(WritesLost):
                self._queue.close()
            with self._lock:
                gaps, self._unwritten = self._unwritten, Counter()
            if gaps:
                self._flow.update({(DROPPED, name): Increment(gap) for name, gap in gaps.items()}, origin="tool")

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _settled(self, variable: str, gap: int, written: QueuedWrite) -> None:
        if error := written.exception():
            self._drop(variable, gap, error)

    def _drop(self, variable: str, gap: int, cause: BaseException) -> None:
        with self._lock:
            self._dropped[variable] += 1
            self._unwritten[variable] += gap + 1
            if time.monotonic() < self._warn_at:
                return
            self._warn_at, total = time.monotonic() + _WARN_EVERY_S, self._dropped.total()
        log.warning("dropped a message of %s, and %d in all: %s", variable, total, cause)
