"""How far apart devices are asked to send their live writes. No I/O.

An exchange costs as much as dozens of the nodes in it. So when small exchanges take over half of the worker's time,
devices are told to wait between them, and each brings more. A write after a pause is never held back.
"""

from __future__ import annotations

from ...proto.messages import MAX_GAP_S, MessageKind
from ..gate import Request

SMALL_BYTES = 32 << 10
_TARGET_SHARE = 0.5
_MIN_GAP_S = 0.02
_MIN_PERIOD_S = 0.1


def is_small_exchange(request: Request) -> bool:
    return request.message.kind == MessageKind.EXCHANGE and request.size_bytes <= SMALL_BYTES


class Pacing:
    def __init__(self, now: float) -> None:
        self.gap_s = 0.0
        self._since, self._worked_s = now, 0.0

    def worked(self, work_s: float) -> None:
        """On small exchanges."""
        self._worked_s += work_s

    def update(self, now: float) -> float:
        """The gap. It changes only once the last one has had time to show."""
        if (elapsed_s := now - self._since) >= max(self.gap_s, _MIN_PERIOD_S):
            gap_s = max(self.gap_s, _MIN_GAP_S) * min(self._worked_s / elapsed_s, 1) / _TARGET_SHARE
            self.gap_s = min(gap_s, MAX_GAP_S) if gap_s > _MIN_GAP_S else 0.0
            self._since, self._worked_s = now, 0.0
        return self.gap_s
