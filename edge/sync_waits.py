"""How long a blocking call waits for the network: for as long as something moves."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..proto.errors import NetworkError
from ..sync.environment import Attachment
from ..sync.protocol.requests import Requests, is_transient
from ..sync.protocol.session import Session

FETCH_TIMEOUT_S = 10
STALL_S = 30
"""A `sync` without a timeout gives up when nothing has moved for so long."""


def waits(requests: Requests, left_s: float, until_stalled: bool, most_s: float) -> Iterator[float]:
    """The times to wait, one after another, until a deadline or else until sync has stalled."""
    if until_stalled:
        left_s, most_s = STALL_S, min(most_s, 1)
    while left_s > 0:
        parts, wait_s = requests.parts_moved, min(left_s, most_s)
        yield wait_s
        left_s = left_s - wait_s if wait_s < left_s else 0
        if until_stalled and requests.parts_moved > parts:
            left_s = STALL_S
        elif until_stalled and requests.may_be_moving:  # one message and its retry may take longer than that
            left_s = max(left_s, most_s)


def wait_for_round(
    session: Session, attachment: Attachment, is_done: Callable[[int], bool], moved: Callable[[], int] = int
) -> int:
    """Start a round, and wait for as long as something arrives. Returns its number, which `is_done` is given too."""
    requests, state = session.requests, session.state
    stale, heard, seen = requests.error, requests.bytes_received, -1
    number = state.demand_round()
    attachment.wake()

    def ended() -> bool:
        error = None if requests.error is stale or requests.unanswered else requests.error
        offline = isinstance(error, NetworkError) and requests.bytes_received == heard
        return is_done(number) or offline or (error is not None and not is_transient(error))

    # On a slow link one reply can take longer than that, and the transport knows that it is moving.
    while seen < (seen := moved() + state.nodes_received + session.tasks.base_replies) or requests.in_flight:
        if attachment.wait(ended, FETCH_TIMEOUT_S):
            break
    return number
