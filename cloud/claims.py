"""The aggregator decides each claim in one transaction, on the flow's present, and writes the decision into the flow.

So the flow is the only record: a restart or another aggregator reads it, and after a restore devices bring it back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..proto import values
from ..proto.claims import Action, ClaimReply, ClaimRequest, Decision, Outcome
from ..proto.errors import Corrupted, Evicted, LimitExceeded, NotAllowed, PeerError, UsageError
from ..proto.identity import Certificate
from ..proto.limits import MAX_CLAIMS, MAX_ENDED_LEASES, REMEMBERED_CLAIMS
from ..proto.messages import Withheld, refusal_of
from ..proto.names import FLEET_FLOW, MAIN
from ..proto.nodes import NodeKind
from ..proto.records import Kind, Operation
from ..proto.values import Path, show_path
from ..sync.document.claims import Claims, Grant
from ..sync.flow.leases import Claim, claim_of
from ..sync.history.authoring import Author, Draft
from ..sync.history.host import Host
from ..sync.history.open_flow import OpenFlow
from ..sync.protocol.responder import Served
from .restores import HELD_UNTIL, Restores

_CLOCK_BITS = 44
"""Of a decision's number, which is at least the time in milliseconds. The bits above count the restores."""


class ClaimDesk:
    """It is also the `Arbiter` of the aggregator's own handles."""

    def __init__(self, host: Host, restores: Restores, await_standbys: Callable[[], None]) -> None:
        self._host, self._restores, self._await_standbys = host, restores, await_standbys

    def serve(self, device: Certificate, request: ClaimRequest) -> Served:
        """One flow's refusal must not end the device's whole round."""
        try:
            if not device.may_write(request.flow) or request.flow == FLEET_FLOW:
                raise NotAllowed(f"{device.name!r} may not write to the flow {request.flow!r}")
            reply, wrote = self._answer(device.key, request)
        except (Corrupted, Evicted, PeerError, UsageError) as error:
            cause, text, _ = refusal_of(error)
            return Served(ClaimReply(Outcome.REFUSED, cause=cause, text=text))
        return Served(reply, [request.flow] * wrote)

    def ask(self, request: ClaimRequest) -> ClaimReply:
        with self._host.database.lock:
            reply = self._answer(self._host.signer.key, request)[0]
            self._await_standbys()
        return reply

    def release(self, request: ClaimRequest, wait: bool) -> None:
        self.ask(request._replace(after=b""))  # its writes are here, unless a transaction took them back

    def listed(self, name: str) -> list[Claim]:
        """Those in force."""
        with self._host.database.lock:
            if not (flow := self._host.existing(name)).may_have_claims():
                return []
            table = _Table(self._host, flow, 0)
            return [claim_of(name, one) for one in table.live if table.is_in_force(one)]

    def end(self, name: str, path: Path) -> list[Claim]:
        """Break the leases at and below a path or, if there are none, those whose path was erased."""
        with self._host.database.lock:
            restores = self._restores_so_far()
            with self._host.database.write(flows=[name]):
                table = _Table(self._host, self._host.existing(name), restores)
                grants = [one for one in table.live if one.path[: len(path)] == path]
                if not (grants := grants or [one for one in table.live if not one.path]):
                    raise UsageError(f"flow {name!r} has no claim at or below {show_path(path)}")
                table.end(grants)
            self._await_standbys()
            return [claim_of(name, one) for one in grants]

    def _restores_so_far(self) -> int:
        state = self._restores.state()
        if state.hold:  # a member may yet bring back a lease
            raise Withheld(f"it was restored: {HELD_UNTIL}")
        return state.restores

    def _answer(self, holder: bytes, request: ClaimRequest) -> tuple[ClaimReply, bool]:
        """Also whether it wrote."""
        with self._host.database.lock:
            restores = self._restores_so_far()
            with self._host.database.write(flows=[request.flow]):
                flow = self._host.find(request.flow)
                if flow is None and request.action > Action.TAKE_OVER and not request.after:
                    return ClaimReply(Outcome.ENDED), False
                if request.after and (flow is None or not self._has(flow, request.after)):
                    return ClaimReply(Outcome.BEHIND), False
                table = _Table(self._host, flow or self._host.ensure(request.flow), restores)
                return table.answer(holder, request), table.wrote

    def _has(self, flow: OpenFlow, node: bytes) -> bool:
        self._host.refresh(flow)
        try:
            return bool(flow.position_of(node) or (flow.trims and self._host.listener.has_trimmed(flow, node)))
        except (Evicted, PeerError):
            return True  # it is kept as late work, and waiting would not bring it in


class _Table:
    """A flow's claims, during one transaction."""

    def __init__(self, host: Host, flow: OpenFlow, restores: int) -> None:
        host.refresh(flow)
        self._host, self._flow, self.wrote = host, flow, False
        self._claims = Claims(flow.engine.root(flow.heads(MAIN)))
        self.live = list(self._claims.live.values())
        self._now_ms = min(max(int(host.environment.clock() * 1000), 1), (1 << _CLOCK_BITS) - 1)
        self._number = max(self._claims.top + 1, (restores << _CLOCK_BITS) + self._now_ms)

    def is_in_force(self, grant: Grant) -> bool:
        return not 0 < grant.expires_ms <= self._now_ms and grant.holder not in self._host.trust.revoked

    def answer(self, holder: bytes, request: ClaimRequest) -> ClaimReply:
        own = next((one for one in self.live if (one.holder, one.ticket) == (holder, request.ticket)), None)
        recent, expires_ms = self._claims.recent, request.ttl_ms and self._now_ms + request.ttl_ms
        is_known = any(ticket == request.ticket for _, ticket in recent)
        if request.action == Action.RELEASE:
            if own or not (is_known or request.after):  # the claim that it gives up may still be on its way
                position = self._write(0, holder, request.ticket, 0, [own] if own else [])
                return ClaimReply(Outcome.DONE, node=self._flow.id_of(position))
            return ClaimReply(Outcome.DONE)
        if own:
            if own.expires_ms and (request.action == Action.RENEW or not self.is_in_force(own)):
                self._write(own.token, holder, own.ticket, expires_ms, [])
            return ClaimReply(Outcome.DONE, own.token, self._flow.id_of(own.position))
        if request.action == Action.RENEW or is_known:
            return ClaimReply(Outcome.ENDED)
        if len(recent) == REMEMBERED_CLAIMS and recent[0][0] > request.seen:  # its ticket may have been forgotten
            return ClaimReply(Outcome.BEHIND)
        return self._grant(holder, request, expires_ms)

    def _grant(self, holder: bytes, request: ClaimRequest, expires_ms: int) -> ClaimReply:
        path = tuple(values.decode(request.path))
        in_the_way = [one for one in self.live if one.covers(path)]
        for one in filter(self.is_in_force, in_the_way):
            is_own = one.holder == holder
            if is_own and request.action == Action.TAKE_OVER:
                if one.token > request.seen:  # the request may be older than the lease
                    return ClaimReply(Outcome.BEHIND)
            else:
                held = show_path(one.path) if one.path else "a path that was erased, and may be this one,"
                text = f"{one.name!r} holds {held} " + (
                    f"for {(one.expires_ms - self._now_ms) / 1000:.1f} s more" if one.expires_ms else "until released"
                )
                remedy = ". If that was an earlier run of this program, pass take_over=True" * is_own
                return ClaimReply(Outcome.HELD, holder=one.name, text=text + remedy)
        if len(self.live) - len(in_the_way) >= MAX_CLAIMS:
            in_the_way = list({*in_the_way, *(one for one in self.live if not self.is_in_force(one))})
            if len(self.live) - len(in_the_way) >= MAX_CLAIMS:
                raise LimitExceeded(f"flow {request.flow!r} has {MAX_CLAIMS} claims, which is the limit: release some")
        self.end(in_the_way[MAX_ENDED_LEASES:])
        token = self._number
        position = self._write(token, holder, request.ticket, expires_ms, in_the_way[:MAX_ENDED_LEASES], request.path)
        return ClaimReply(Outcome.DONE, token, self._flow.id_of(position))

    def end(self, grants: Sequence[Grant]) -> None:
        for start in range(0, len(grants), MAX_ENDED_LEASES):
            self._write(0, grants[start].holder, grants[start].ticket, 0, grants[start : start + MAX_ENDED_LEASES])

    def _write(
        self, token: int, holder: bytes, ticket: bytes, expires_ms: int, ends: Sequence[Grant], path: bytes = b""
    ) -> int:
        name = ends[0].name if ends and not token else self._host.store.author_name(holder)
        decision = Decision(self._number, token, holder, ticket, expires_ms, sorted(one.token for one in ends), name)
        operations = [Operation(Kind.CLAIM, (), values.encode(list(decision)))]
        operations += [Operation(Kind.CLAIMED, (), path)] * bool(path)
        self._number, self.wrote = self._number + 1, True
        return Author(self._host).write(self._flow, MAIN, self._flow.heads(MAIN), Draft(NodeKind.UPDATE, operations))
