"""A device's way to the aggregator for its leases, and the releases that it has yet to deliver."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from ..proto import values
from ..proto.claims import Action, ClaimReply, ClaimRequest, Outcome
from ..proto.errors import FlowStateError, NetworkError, StorageError
from ..proto.names import MAIN
from ..sync.document.claims import Claims
from ..sync.environment import Attachment
from ..sync.history.host import Host
from ..sync.protocol.claim_exchange import Ask
from ..sync.protocol.requests import is_transient
from ..sync.protocol.session import Session

_SETTING = "releases"


class DeviceArbiter:
    """`in_use` and `wait_for_round` are those of `syncing.py`."""

    def __init__(
        self,
        host: Host,
        in_use: Callable[[], AbstractContextManager[tuple[Session, Attachment]]],
        wait_for_round: Callable[[Session, Attachment, Callable[[int], bool]], int],
    ) -> None:
        self._host, self._in_use, self._wait = host, in_use, wait_for_round
        self._awaited: dict[bytes, bytes] = {}  # by ticket: the node of a release that a thread waits for

    def ask(self, request: ClaimRequest) -> ClaimReply:
        ask, reply = Ask(request, self._may_end_own(request)), None
        try:
            reply = self._ask(ask)
            return reply
        finally:
            ask.given_up = True
            # A copy that got no answer may have been granted, or may yet be.
            is_open = ask.sent > (reply is not None) and not (reply and reply.outcome == Outcome.DONE)
            if is_open and request.action != Action.RENEW:
                with suppress(FlowStateError):
                    self.release(ClaimRequest(request.flow, Action.RELEASE, request.ticket), wait=False)

    def _may_end_own(self, request: ClaimRequest) -> bool:
        """A plain claim does too, if this device's lease has expired."""
        if request.action != Action.CLAIM:
            return request.action == Action.TAKE_OVER
        path = tuple(values.decode(request.path))
        with self._host.database.lock:
            self._host.refresh(flow := self._host.existing(request.flow))
            grants = Claims(flow.engine.root(flow.heads(MAIN))).live.values()
            return any(one.holder == self._host.signer.key and one.covers(path) for one in grants)

    def _ask(self, ask: Ask) -> ClaimReply:
        flow = self._host.existing(ask.body.flow)
        with self._in_use() as (session, attachment):

            def is_done(number: int) -> bool:
                if ask.reply is None or ask.reply.outcome == Outcome.BEHIND:
                    return ask.reply is not None and session.state.compared_round >= number
                return ask.body.action == Action.RENEW or self._has(flow.name, ask.reply.node)

            session.state.demand_round()  # first, so that the session does not take the last one for this one's
            session.claims.asks.append(ask)
            number = self._wait(session, attachment, is_done)
            if ask.reply is not None and is_done(number):
                return ask.reply
            error = session.tasks.blocked.get(flow.name) or session.requests.error
        if error is not None and not is_transient(error):
            raise error
        raise NetworkError(f"a lease in flow {flow.name!r} needs the aggregator: {error or 'it does not answer'}")

    def release(self, request: ClaimRequest, wait: bool) -> None:
        with self._host.database.write():
            self._store([*self.stored(), request])
        if not wait:
            return
        self._awaited[request.ticket] = b""
        try:
            with self._in_use() as (session, attachment):

                def is_done(number: int) -> bool:
                    node = self._awaited.get(request.ticket, b"")
                    return self._has(request.flow, node) if node else session.state.compared_round >= number

                self._wait(session, attachment, is_done)
        finally:
            self._awaited.pop(request.ticket, None)

    def _has(self, name: str, node: bytes) -> bool:
        with self._host.database.lock:
            return not node or bool((flow := self._host.find(name)) and flow.position_of(node))

    def stored(self) -> list[ClaimRequest]:
        return [ClaimRequest(*one) for one in self._host.store.setting(_SETTING) or ()]

    def released(self, request: ClaimRequest, reply: ClaimReply) -> None:
        """One that is refused for now is sent again, unless this device has lost the write that it waits for."""
        if request.ticket in self._awaited:
            self._awaited[request.ticket] = reply.node
        with suppress(StorageError), self._host.database.write(durable=False):
            rest, flow = [one for one in self.stored() if one != request], self._host.find(request.flow)
            if reply.outcome == Outcome.BEHIND and not (flow and not flow.deleted and flow.position_of(request.after)):
                rest.append(request._replace(after=b""))
            elif reply.outcome == Outcome.BEHIND or reply.cause == "restored":
                return
            self._store(rest)

    def _store(self, requests: list[ClaimRequest]) -> None:
        self._host.store.set_setting(_SETTING, [[one.flow, int(one.action), *one[2:]] for one in requests])
