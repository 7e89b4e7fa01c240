"""Claims as users hold and see them. Devices and the aggregator share this, and differ in their `Arbiter`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

from ...proto import values
from ...proto.claims import TICKET_BYTES, Action, ClaimReply, ClaimRequest, Outcome
from ...proto.errors import Claimed, InvalidValue, LeaseLost, LimitExceeded, NetworkError, UsageError
from ...proto.limits import INLINE_VALUE_BYTES, MAX_DEPTH, MAX_LEASE_S
from ...proto.message_bodies import Refusal
from ...proto.messages import error_of
from ...proto.names import MAIN
from ...proto.nodes import time_of
from ...proto.records import Kind, Operation
from ...proto.values import Path, show, show_path
from ..document.claims import Claims, Grant
from ..document.planning import as_path
from .retries import write_once
from .writable import Delta
from .writer import FlowWriter

_ATTEMPTS = 3


class Arbiter(Protocol):
    """The way to the aggregator."""

    def ask(self, request: ClaimRequest) -> ClaimReply:
        """A grant's node is here when this returns, and after BEHIND the flow is synced. Raises NetworkError."""

    def release(self, request: ClaimRequest, wait: bool) -> None:
        """Now if it can, and otherwise with a later sync."""


@dataclass(frozen=True)
class Claim:
    """A lease that has not been ended. One that has expired is listed until its path is claimed again."""

    flow: str
    path: Path
    """Empty if it was erased."""
    holder: str
    token: int
    expires: datetime | None
    """By the aggregator's clock."""


def claim_of(flow: str, grant: Grant) -> Claim:
    expires = time_of(grant.expires_ms) if grant.expires_ms else None
    return Claim(flow, grant.path, grant.name, grant.token, expires)


def list_claims(handle: FlowWriter) -> list[Claim]:
    return handle.internal.run(lambda: [claim_of(handle.name, one) for one in _present(handle).live.values()])


def _present(handle: FlowWriter) -> Claims:
    """The caller holds the lock."""
    flow = handle.internal.flow
    return Claims(flow.engine.root(flow.heads(MAIN)))


def claim(handle: FlowWriter, arbiter: Arbiter, key: Any, ttl_s: float | None, take_over: bool) -> Lease:
    branch, path = handle.internal, as_path(key)
    ttl_ms, encoded = _ttl_ms(ttl_s), values.encode(list(path))
    if len(path) > MAX_DEPTH or len(encoded) > INLINE_VALUE_BYTES:
        raise LimitExceeded(f"a claimed path has at most {MAX_DEPTH} keys and {INLINE_VALUE_BYTES} bytes")
    if branch.name != MAIN:
        raise UsageError(f"a claim is for the whole flow: make it on the main branch, not on {branch.name!r}")
    _check_may_wait(handle)
    branch.policy.check_writable(handle.name)
    environment, action = branch.host.environment, Action.TAKE_OVER if take_over else Action.CLAIM
    for _ in range(_ATTEMPTS):
        seen, asked_at = branch.run(lambda: _present(handle).top), environment.monotonic()
        request = ClaimRequest(handle.name, action, environment.random(TICKET_BYTES), encoded, ttl_ms, seen)
        reply = _checked(arbiter.ask(request))
        if reply.outcome == Outcome.HELD:
            raise Claimed(f"cannot claim {show_path(path)} of flow {handle.name!r}: {reply.text}", reply.holder)
        if reply.outcome == Outcome.DONE:
            lease = Lease(handle, arbiter, request, reply, asked_at)
            try:
                handle.get()
            except Exception:
                arbiter.release(ClaimRequest(handle.name, Action.RELEASE, request.ticket), wait=False)
                raise
            return lease
    raise NetworkError(f"cannot claim {show_path(path)}: this device cannot catch up with flow {handle.name!r}")


def _ttl_ms(ttl_s: Any) -> int:
    ttl_s = values.plain_scalar(ttl_s)
    if ttl_s is not None and (type(ttl_s) not in (int, float) or not 0 < ttl_s <= MAX_LEASE_S):
        raise InvalidValue(f"ttl_s must be None, or seconds above 0 and up to {MAX_LEASE_S}, not {show(ttl_s)}")
    return math.ceil((ttl_s or 0) * 1000)


def _check_may_wait(handle: FlowWriter) -> None:
    handle.internal.host.database.check_open()
    with handle.internal.lock:
        if handle.internal.host.transaction:
            raise UsageError("a lease cannot be claimed, renewed or released inside a transaction")


def _checked(reply: ClaimReply) -> ClaimReply:
    if reply.outcome == Outcome.REFUSED:
        raise error_of(Refusal(reply.cause, reply.text, 0))
    return reply


class Lease:
    """One holder's right to a path and all below it. Made by `claim`; a `with` block releases it at its end."""

    def __init__(
        self, handle: FlowWriter, arbiter: Arbiter, request: ClaimRequest, reply: ClaimReply, asked_at: float
    ) -> None:
        self._handle, self._arbiter, self._request, self._asked_at = handle, arbiter, request, asked_at
        self._grant = reply.node
        self._last = reply.node  # the newest node under it, which has seen all the others
        self._released = False
        self.path: Path = tuple(values.decode(request.path))
        self.token = reply.token
        """Higher than that of every earlier lease in the flow. Pass it to whatever else must refuse a former holder."""

    @property
    def remaining_s(self) -> float:
        """For how long nobody else can be granted the path, unless the operator breaks the lease. 0 once it is over.

        It counts down from when this process asked, so it ends before the aggregator's time does.
        """
        if self._released or not self._is_live():
            return 0.0
        ttl_s = self._request.ttl_ms / 1000 or math.inf
        return max(self._asked_at + ttl_s - self._handle.internal.host.environment.monotonic(), 0.0)

    def renew(self) -> None:
        """Start its time anew, even if that has run out. Raises LeaseLost if it has passed on, and NetworkError."""
        self._check_held()
        _check_may_wait(self._handle)
        asked_at, request = (
            self._handle.internal.host.environment.monotonic(),
            self._request._replace(action=Action.RENEW, path=b"", after=self._grant),
        )
        for _ in range(_ATTEMPTS):
            outcome = _checked(self._arbiter.ask(request)).outcome
            if outcome == Outcome.DONE:
                self._asked_at = asked_at
                return
            if outcome == Outcome.ENDED:
                raise LeaseLost(f"{self._about()} has passed to another, or was broken")
        raise NetworkError(f"cannot renew {self._about()}: the aggregator lacks its grant")

    def release(self) -> None:
        """End it, once its writes have reached the aggregator. Offline, that happens with the next sync."""
        if not self._released:
            _check_may_wait(self._handle)
            request = ClaimRequest(self._handle.name, Action.RELEASE, self._request.ticket, after=self._last)
            self._arbiter.release(request, wait=True)
            self._released = True

    def update(
        self,
        delta: Delta,
        *,
        checkpoint: bool | None = None,
        meta: dict[Any, Any] | None = None,
        origin: str = "agent",
        non_deterministic: bool = False,
        key: str | None = None,
    ) -> str:
        """Like the flow's `update`, offline too. It counts only if the aggregator gets it before the lease passes on.

        Otherwise all of it is kept in `state.stale`, and only a `Spend` or `Give` in it counts, since the goods are
        gone. If this replica knows that already, it keeps the write in that way and raises LeaseLost.
        """
        self._check_held()
        branch = self._handle.internal
        delta, options = branch.host.lowered(delta), branch.options(checkpoint, meta, origin, non_deterministic)
        options.meta.append(Operation(Kind.LEASE, (), values.encode(self.token)))
        branch.run(self._catch_up)
        written = None

        def write() -> str:
            nonlocal written
            return (written := branch.submit(None, delta, options))

        node = write() if key is None else write_once(branch, key, delta, write)
        if node == written:  # a repeat's node is older, and a release must wait for the newest
            self._last = bytes.fromhex(node)
        if branch.run(lambda: branch.flow.position_of(bytes.fromhex(node)) in _present(self._handle).stale):
            lost = "this key was first used under an earlier lease, which" if self._is_live() else self._about()
            raise LeaseLost(f"{lost} has passed to another, or was broken. The write is in `state.stale`", node)
        return node

    def _catch_up(self) -> None:
        """The handle may have written on an older state since, and a write that has not seen its grant is stale."""
        branch = self._handle.internal
        own = filter(None, map(branch.flow.position_of, (self._grant, self._last)))
        branch.note_read(branch.flow.graph.reduce([*branch.last_read, *own]))

    def _is_live(self) -> bool:
        return self._handle.internal.run(lambda: self.token in _present(self._handle).live)

    def _check_held(self) -> None:
        if self._released:
            raise UsageError(f"{self._about()} was released: claim it again")

    def _about(self) -> str:
        return f"the lease on {show_path(self.path)} of flow {self._handle.name!r}"

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Lease {self.token} on {show_path(self.path)} of {self._handle.name!r}>"
