"""What a device adds to a write: its rights, redaction, automatic checkpoints, and waking whoever waits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..proto.errors import NotAllowed
from ..proto.nodes import Flag, NodeKind
from ..proto.records import Operation
from ..sync.flow.branch import Branch
from ..sync.flow.erase.plan import sign_warrants
from ..sync.flow.writable import Delta, WritableBranch, Write, WritePolicy
from ..sync.graph.ancestry import Heads
from ..sync.history.authoring import Draft
from ..sync.history.open_flow import OpenFlow
from .checkpoints.policy import Checkpoints
from .redaction.policy import Redacted, Redaction
from .redaction.streams import Streams
from .redaction.tag_keys import with_fingerprint
from .syncing import Syncer


class DeviceWritePolicy(WritePolicy):
    def __init__(
        self, syncer: Syncer, redaction: Redaction | None, checkpoints: Checkpoints, on_write: Callable[[], None]
    ) -> None:
        self._syncer, self._redaction, self._checkpoints, self._on_write = syncer, redaction, checkpoints, on_write

    def check_writable(self, flow: str) -> None:
        membership = self._syncer.known_membership
        if membership is not None and not membership.certificate.may_write(flow):
            allowed = list(membership.certificate.write)
            right = "reading it" if membership.certificate.may_read(flow) else allowed
            raise NotAllowed(f"this device may not write to the flow {flow!r}: its invitation allows only {right}")

    def submit(self, branch: WritableBranch, state_id: str | None, delta: Delta, write: Write) -> str:
        """A delta can complete a secret whose first pieces are stored. Those are erased in the same transaction."""
        if (redaction := self._redaction) is None:
            return write(state_id, delta)
        if type(delta) is Redacted or not isinstance(delta, Mapping):
            return write(state_id, redaction.delta(delta))
        host, flow = branch.host, branch.flow

        def join_pieces() -> tuple[Streams, Delta]:
            streams = Streams(
                redaction, host, flow, branch.last_read if state_id is None else branch.own_heads(state_id)
            )
            return streams, streams.joined(delta)

        streams, joined = branch.run(join_pieces)
        if not streams.targets:
            node = write(state_id, redaction.delta(joined))
        else:
            with branch.transaction():
                streams, joined = branch.run(join_pieces)  # another thread may have written
                if warrants := sign_warrants(host, flow, streams.targets):
                    self.check_writable(flow.name)
                    branch.erase(streams.base, warrants)
                node = write(None if warrants else state_id, redaction.delta(joined))
            self._on_write()
            if not host.database.is_writing():  # otherwise the next sync, erasure or opening does it
                host.cleanup.finish()
        with branch.lock:
            streams.written()
        return node

    def redacted(self, delta: Delta) -> Delta:
        return delta if self._redaction is None else self._redaction.delta(delta)

    def meta(self, meta: dict[Any, Any]) -> dict[Any, Any]:
        return meta if self._redaction is None else self._redaction.meta(meta)

    def is_checkpoint(self, branch: Branch, base: Heads, operations: list[Operation], given: bool | None) -> bool:
        return self._checkpoints.decide(branch, base, operations, given)

    def amend(self, flow: OpenFlow, base: Heads, draft: Draft) -> Draft:
        if self._redaction is None:
            return draft
        return draft._replace(operations=with_fingerprint(self._redaction, flow, base, draft.operations))

    def wrote(self, branch: WritableBranch, draft: Draft) -> None:
        if draft.kind is NodeKind.UPDATE:
            self._checkpoints.wrote(branch, branch.last_read, bool(draft.flags & Flag.CHECKPOINT))
        elif draft.kind is NodeKind.REWIND:
            self._checkpoints.forget(branch)
        transaction = branch.host.transaction
        if transaction is None or transaction.writes <= 1:  # whoever is woken waits for the transaction's end
            self._on_write()

    def rolled_back(self) -> None:
        self._checkpoints.forget()
