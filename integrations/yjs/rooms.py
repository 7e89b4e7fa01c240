"""The y-websocket protocol, without I/O: connections, and the rooms in which their editors meet.

An editor holds its whole document. So the cure for any failure is to close it: it comes back with what was not saved.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...edge import (
    Flow,
    FlowStateError,
    InvalidValue,
    LimitExceeded,
    MalformedMessage,
    NotAllowed,
    UnknownFlow,
    UnknownState,
)
from .binding import TextBinding, name_of
from .document import Document, OutOfStep, state_vector
from .editor import ANSWER, ASK, SYNC, Editor, sync_message
from .encoding import Reader, numbers

MAX_AWARENESS_BYTES = 64 << 10

TRY_AGAIN = 1013
# y-websocket does not connect again after a code from 4400 to 4499.
_CODES = {
    OutOfStep: TRY_AGAIN,
    MalformedMessage: 4400,
    NotAllowed: 4403,
    UnknownFlow: 4404,
    UnknownState: 4410,
    LimitExceeded: 4413,
    InvalidValue: 4422,
}
_AWARENESS, _QUERY_AWARENESS = 1, 3
_log = logging.getLogger("flowstate.yjs")

Address = tuple[str, ...]
"""A flow's name, and the keys of the path."""


@dataclass(eq=False)
class Connection:
    address: Address
    writable: bool
    send: Callable[[bytes], None]
    close: Callable[[int, str], None]
    editor: Editor | None = None
    room: Room | None = None
    closed: bool = False


@dataclass(eq=False)
class Room:
    """The editors of one text whose documents grew from one copy of it."""

    binding: TextBinding
    connections: list[Connection] = field(default_factory=list)

    def broadcast(self, message: bytes) -> None:
        for connection in self.connections:
            connection.send(message)


class Rooms:
    """All calls come from one thread. None raises: a failure closes the connection that it concerns."""

    def __init__(self, open_flow: Callable[[str], Flow]) -> None:
        self._open_flow = open_flow
        self._rooms: dict[Address, list[Room]] = {}

    def greet(self, connection: Connection) -> None:
        """Ask for its whole document: until that is known, anything sent might double its text."""
        connection.send(sync_message(ASK, state_vector({})))

    def receive(self, connection: Connection, message: bytes) -> None:
        if not connection.closed:
            with self._closing_on_failure(connection):
                self._receive(connection, message)

    def tick(self, connection: Connection) -> None:
        if connection.editor and not connection.closed:
            with self._closing_on_failure(connection):
                connection.editor.tick()

    def leave(self, connection: Connection) -> None:
        if connection.room:
            self._save(connection)
            connection.room.connections.remove(connection)
            if not connection.room.connections:
                self._forget(connection)
            connection.editor = connection.room = None

    def _save(self, connection: Connection) -> None:
        if connection.editor and not connection.closed:  # after a failure our copy of its document may be half changed
            with self._closing_on_failure(connection):
                connection.editor.save()

    def _forget(self, connection: Connection) -> None:
        if others := [room for room in self._rooms.pop(connection.address, ()) if room is not connection.room]:
            self._rooms[connection.address] = others

    def _receive(self, connection: Connection, message: bytes) -> None:
        reader = Reader(message)
        if (kind := reader.number()) == SYNC:
            step, data = reader.number(), reader.block()
            reader.end()
            if connection.editor:
                connection.editor.receive(step, data)
            elif step == ANSWER:  # it includes the updates that came before it
                self._join(connection, Document.of(data))
        elif kind == _AWARENESS:
            _check_awareness(reader.block())
            reader.end()
            if connection.room:
                connection.room.broadcast(message)  # to its sender too, which takes silence for a dead link
        elif kind != _QUERY_AWARENESS:
            raise MalformedMessage("this is no message of the y-websocket protocol")

    def _join(self, connection: Connection, document: Document) -> None:
        address, name, has = connection.address, name_of(document), document.clocks()
        flow, path = self._open_flow(address[0]), address[1:]
        room = next((room for room in self._rooms.get(address, ()) if name in (None, room.binding.name)), None)
        if room:
            for other in room.connections:  # one may be this editor's last connection, not yet known to be dead
                self._save(other)
            room.binding.refresh(keep_side=False)
        if name:
            own = TextBinding(flow, path, document)
            own.save(connection.writable)
            shared = room.binding if room and _merges_as_the_flow_does(room.binding, own) else own.copy()
        else:
            shared = room.binding if room else TextBinding(flow, path)
            own = shared.copy()
            own.apply(document.doc.get_update())  # what was typed before the first connection
        room = room or Room(shared)
        if not room.connections and (connection.writable or not name):  # a reader's document is served to nobody else
            self._rooms.setdefault(address, []).append(room)
        room.connections.append(connection)
        connection.room, connection.editor = room, Editor(own, shared, has, connection.writable, connection.send)
        connection.editor.sync(ANSWER)
        room.broadcast(numbers(_QUERY_AWARENESS))

    @contextmanager
    def _closing_on_failure(self, connection: Connection) -> Iterator[None]:
        try:
            yield
        except FlowStateError as error:
            _log.warning("closing an editor of %r: %r", connection.address, error)
            connection.closed = True
            code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), TRY_AGAIN)
            connection.close(code, str(error))
        except BaseException:  # a panic in pycrdt is no Exception
            _log.exception("the document of %r failed", connection.address)
            self._forget(connection)
            connection.closed = True
            connection.close(1011, "the server failed")


def _merges_as_the_flow_does(shared: TextBinding, own: TextBinding) -> bool:
    """After a restart both can hold the same words under different ids, and Yjs would double them.

    Removing one copy would displace the keys that are being typed into it.
    """
    trial = shared.copy()
    try:
        trial.apply(own.document.since(trial.document.clocks()))
    except (OutOfStep, LimitExceeded):
        return False
    return str(trial.text) == (trial.refresh(keep_side=False).text or "") and trial.conflict is None


def _check_awareness(data: bytes) -> None:
    """Cursors and names are only passed on, but must not make the other editors throw."""
    if len(data) > MAX_AWARENESS_BYTES:
        raise LimitExceeded(f"an awareness message is over {MAX_AWARENESS_BYTES} bytes")
    reader = Reader(data)
    for _ in range(reader.number()):
        _client, _clock, state = reader.number(), reader.number(), reader.string()
        try:
            json.dumps(json.loads(state), allow_nan=False)
        except (ValueError, RecursionError):
            raise MalformedMessage("an awareness state is not JSON") from None
    reader.end()
