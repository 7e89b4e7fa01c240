"""One editor's side of Yjs's sync protocol, without I/O.

The server keeps a copy of what each editor is known to have, so every burst is written on exactly the state that it
was typed on. A shared document gathers the saved edits, is corrected to the flow's merge, and is passed on. Editors
thereby have the same Yjs ids, to which their cursors refer.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from ...edge import LimitExceeded, MalformedMessage, NotAllowed
from .binding import Shown, TextBinding
from .document import Clocks, OutOfStep, covers, state_vector
from .encoding import block, encode, numbers

PAUSE_S, BURST_S = 0.3, 1.5
"""A burst of edits ends with a pause, or when it has lasted this long."""

SYNC = 0
ASK, ANSWER, UPDATE = 0, 1, 2


def sync_message(step: int, data: bytes) -> bytes:
    return numbers(SYNC, step) + block(data)


class Editor:
    def __init__(
        self, own: TextBinding, shared: TextBinding, has: Clocks, writable: bool, send: Callable[[bytes], None]
    ) -> None:
        self._own, self._shared, self._sent, self._writable, self._send = own, shared, has, writable, send
        self._unconfirmed: tuple[bytes, Shown, str | None] | None = None  # an update on its way, and the base then
        self._questions = 0  # one follows each such update, and its answer tells that the update has arrived
        self._burst: tuple[float, float] | None = None  # the times of its first and last edit

    def receive(self, step: int, data: bytes) -> None:
        if step == ASK:
            self._send(sync_message(ANSWER, encode((), ())))  # it is sent everything unasked
        elif step == ANSWER and self._questions:  # which only repeats the edits that came before it
            self._questions -= 1
            if not self._questions and self._confirm() and not self._own.agrees:
                self.sync()
        elif step in (ANSWER, UPDATE):
            self._edit(data)
        else:
            raise MalformedMessage("this is no message of Yjs's sync protocol")

    def _edit(self, data: bytes) -> None:
        try:
            update = self._own.check(data)
        except OutOfStep:
            self._confirm()  # it may have been typed between an update and its question
            update = self._own.check(data)
        if not self._writable and (update.items or not covers(self._own.document.footprint(), update.deleted)):
            raise NotAllowed("this token may only read")
        self._own.document.apply(update)
        now = time.monotonic()
        self._burst = self._burst[0] if self._burst else now, now

    def _confirm(self) -> bool:
        """Returns whether any keys crossed the update. They are saved first: Yjs would mix two edits of one word."""
        if self._unconfirmed is None:
            return False
        (data, shown, base), self._unconfirmed = self._unconfirmed, None
        if self._own.edited:
            self.save()
        self._own.document.apply(self._own.document.checked(data, whole=True))
        self._own.advance(shown, crossed := self._own.base != base)
        return crossed

    def tick(self) -> None:
        if self._burst and time.monotonic() < min(self._burst[0] + BURST_S, self._burst[1] + PAUSE_S):
            return
        if self._unconfirmed is None and (self._burst or self._own.behind):
            self.sync()
        elif self._burst:
            self._burst = None
            self.save()

    def save(self) -> bool:
        """Returns False during a conflict, in which each editor stays on its own side."""
        self._own.save(self._writable)
        if self._own.in_conflict():
            return False
        # At once, or the shared document would take these edits from the flow, under other ids.
        own, shared = self._own.document, self._shared.document
        with suppress(OutOfStep, LimitExceeded):
            if self._writable:
                shared.apply(shared.checked(own.since(shared.clocks())))
            if self._writable or covers(shared.footprint(), own.footprint()):
                return True
        self._shared = self._own.copy()  # from now on it meets the others through the flow alone
        return True

    def sync(self, step: int = UPDATE) -> None:
        self._burst = None
        source = self._shared if self.save() else self._own
        shown = source.refresh(keep_side=source is self._own)
        clocks = source.document.clocks()
        if clocks == self._sent and step == UPDATE:
            self._own.advance(shown, crossed=False)
            return
        data, self._sent = source.document.since(self._sent), clocks
        self._send(sync_message(step, data))
        if source is not self._own:
            self._send(sync_message(ASK, state_vector(clocks)))
            self._unconfirmed = data, shown, self._own.base
            self._questions += 1
