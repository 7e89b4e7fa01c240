"""A session's requests for new bases, one at a time. What each asks is for `BasePort` to say."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...proto.errors import FlowStateError
from ...proto.message_bodies import BaseReply, BaseRequest, PastReply, PastRequest
from ...proto.messages import MessageKind
from ..history.port import SyncPort, Wish
from .requests import Reply, Request, Requests
from .tasks import Tasks


class BaseExchange:
    """`on_nodes` and `on_outcome` are the `Session`'s."""

    def __init__(
        self,
        port: SyncPort,
        tasks: Tasks,
        requests: Requests,
        on_nodes: Callable[[], None],
        on_outcome: Callable[[FlowStateError | None, bool], None],
    ) -> None:
        self._port, self._tasks, self._requests = port, tasks, requests
        self._on_nodes, self._on_outcome = on_nodes, on_outcome

    def request(self) -> Request | None:
        requests = self._requests
        if not self._tasks.bases or requests.is_asking(MessageKind.BASE) or requests.is_asking(MessageKind.PAST):
            return None
        for name in list(self._tasks.bases):
            try:
                if found := self._port.bases.request(name, requests.pace.room_bytes):
                    wish, body = found
                    kind = MessageKind.BASE if isinstance(body, BaseRequest) else MessageKind.PAST
                    return Request(kind, body, partial(self._on_reply, wish, body), reply_bytes=body.room_bytes)
                self._tasks.end_base(name)
            except FlowStateError as error:
                self._fail(name, error)
        return None

    def _on_reply(self, wish: Wish, asked: BaseRequest | PastRequest, reply: Reply) -> bool:
        body = BaseReply.read(reply.body) if isinstance(asked, BaseRequest) else PastReply.read(reply.body)
        self._tasks.base_replies += 1
        try:
            is_done = self._port.bases.take(wish, asked, body)
        except FlowStateError as error:
            self._fail(asked.flow, error)
            return False
        if is_done:
            self._port.finish_erasure()
            self._on_nodes()
            self._tasks.end_base(asked.flow)
        return not is_done

    def _fail(self, name: str, error: FlowStateError) -> None:
        """Without the base the flow goes on as it is, unless the wish for it stands."""
        self._tasks.base_errors[name] = error
        if self._port.bases.wish_of(name):
            self._tasks.block(name, error)
            self._on_outcome(error, False)
        else:
            self._tasks.end_base(name)
