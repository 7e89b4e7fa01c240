"""Checking a bundle with nothing but the fleet's public key.

All of it is read into a temporary database and verified before anything is shown or imported.
"""

from __future__ import annotations

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..proto import values
from ..proto.bundles import MAX_CHOSEN_PATHS, MAX_FRAME_BYTES, FrameReader, InvalidBundle, Tag
from ..proto.errors import Evicted, MalformedMessage, NotAllowed, PeerError, UnknownFlow, UsageError
from ..proto.identity import Certificate, Signer, read_certificate
from ..proto.limits import CHUNK_BYTES, MAX_DEPTH
from ..proto.names import FLEET_FLOW, MAIN, is_key, is_name
from ..proto.nodes import time_of
from ..proto.packing import array_of, fields
from ..proto.parcels import Parcel, Piece
from ..proto.records import SALT_BYTES, chunk_id
from ..proto.values import Path
from ..sync.environment import Environment
from ..sync.flow.branch import Branch
from ..sync.graph.ancestry import Heads
from ..sync.history.carrying import deliver
from ..sync.history.host import Host, Listener
from ..sync.history.open_flow import OpenFlow
from ..sync.storage.folder.bundle_files import File, describe, reading
from ..sync.storage.schema import STORE_1, STORE_2
from ..sync.storage.sqlite import SqliteDatabase
from ..sync.storage.vault import Vault
from .disclosure import outermost
from .proofs import Proof
from .sections import PART_TABLE, SHOWN_TABLE, Disclosed, Part, find_heads


class Section(NamedTuple):
    scope: str
    head_ids: list[bytes] | None
    paths: list[Path]


class Contents:
    """A bundle, read into a temporary store and checked on the way."""

    def __init__(self, frames: FrameReader) -> None:
        self.manifest = manifest = frames.manifest
        self.certificate = frames.certificate
        # SQLite keeps a database without a name in memory while it is small, and deletes its file even in a crash.
        self._connection = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        environment = Environment(connect=lambda _: self._connection)
        migrations, vault = [(*STORE_1, *STORE_2, SHOWN_TABLE, PART_TABLE)], Vault(os.urandom(32), False)
        self.host = Host(
            lambda on_rollback: SqliteDatabase(None, migrations, "normal", environment, vault, on_rollback=on_rollback),
            Signer(os.urandom(32)),
            manifest.fleet,
            environment,
            _NothingToFetch(),
        )
        self.sections: dict[str, Section] = {}
        self.disclosed: dict[str, tuple[Disclosed, Heads | None]] = {}
        self.parts: dict[str, Part] = {}
        self.welcome: tuple[Certificate, str] | None = None
        self.exporter = self.certificate.name if self.certificate else self.name_of(manifest.fleet)
        self.nodes = 0
        try:
            with self.host.database.write():
                self._read(frames.items())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.host.database.close()
        self._connection.close()

    def name_of(self, key: bytes) -> str:
        return key.hex()[:12] if self.manifest.alone else self.host.store.author_name(key)

    def _read(self, items: Iterator[tuple[Tag, list[Any]]]) -> None:
        host, fleet = self.host, self.manifest.fleet
        flow: OpenFlow | None = None
        for tag, item in items:
            if tag is Tag.CERTIFICATE:
                host.store.add_certificate(read_certificate(fleet, *fields(item, "a certificate", bytes)))
            elif tag is Tag.WELCOME and self.certificate is None and not self.manifest.alone:
                sealed, nats = fields(item, "a welcome", bytes, str)
                self.welcome = read_certificate(fleet, sealed), nats
            elif tag is Tag.FLOW:
                self._end(flow)
                flow = self._begin(item)
            elif tag is Tag.CHUNK and flow:
                (data,) = fields(item, "a chunk", bytes)
                if not 0 < len(data) <= SALT_BYTES + CHUNK_BYTES:
                    raise MalformedMessage("a chunk has an impossible size")
                flow.chunks.receive(fleet, Piece(chunk_id(data), len(data), 0, data))
            elif tag is Tag.NODE and isinstance(flow, Disclosed):
                flow.take(item)
            elif tag is Tag.RUN and flow and flow.name in self.parts:
                self.nodes += self.parts[flow.name].take(item)
            elif tag is Tag.RUN and flow and not isinstance(flow, Disclosed):
                new_nodes = deliver(host, fleet, flow.name, Parcel.read([[], [], item]).runs, (), lambda _: None)
                self.nodes += 0 if flow.name == FLEET_FLOW else new_nodes
            else:
                raise MalformedMessage(f"a {tag.name.lower()} is out of place")
        self._end(flow)

    def _begin(self, item: list[Any]) -> OpenFlow:
        name, scope, head_ids, encoded = fields(item, "a flow", str, str, (list, type(None)), list)
        array_of(head_ids or [], "a state's heads", bytes, MAX_FRAME_BYTES, 32)
        paths = [_read_path(one) for one in array_of(encoded, "the paths", bytes, MAX_CHOSEN_PATHS)]
        fits = {"history": not paths, "state": head_ids is not None, "nodes": head_ids is None}.get(scope)
        if scope == "part" and head_ids is None and not paths and is_name(name):
            fits, self.parts[name] = True, Part(self.host, self.host.ensure(name))
        if not is_name(name) or name in self.sections or not fits or paths != outermost(paths):
            raise MalformedMessage("a flow comes twice, or has an impossible name, scope or path")
        if name == FLEET_FLOW and (self.sections or scope != "history"):
            raise MalformedMessage("the revocations must come first, and whole")
        if self.certificate and not self.certificate.may_read(name):
            raise NotAllowed(f"its exporter {self.exporter!r} may not use the flow {name!r}")
        self.sections[name] = Section(scope, head_ids, paths)
        return self.host.ensure(name) if scope in ("history", "part") else Disclosed(self.host, name, head_ids, paths)

    def _end(self, flow: OpenFlow | None) -> None:
        if isinstance(flow, Disclosed):
            self.disclosed[flow.name] = flow, flow.conclude()
            self.nodes += flow.count
        elif flow:
            find_heads(flow, self.sections[flow.name].head_ids or [])


class Bundle:
    """A bundle that has passed `check`. Close it, or use it in a `with`, to free its temporary file."""

    def __init__(self, frames: FrameReader) -> None:
        self.internal = held = Contents(frames)
        """For FlowState's own tools. It is no part of the API."""
        self.fleet, self.exporter, self.nodes = held.manifest.fleet.hex(), held.exporter, held.nodes
        self.time = time_of(held.manifest.time_ms)
        """When it was exported, by the exporter's clock."""

    @property
    def flows(self) -> list[str]:
        return [name for name in self.internal.sections if name != FLEET_FLOW]

    def proof(self, flow: str | None = None, state_id: str | None = None) -> Proof:
        """Of the named flow, or the only one. A history can show any of its states; by default the present."""
        held = self.internal
        held.host.database.check_open()
        if flow is None and len(self.flows) != 1:
            raise UsageError(f"the bundle holds {len(self.flows)} flows: name one")
        name = self.flows[0] if flow is None else flow
        if name not in self.flows:
            raise UnknownFlow(f"the bundle has no flow {name!r:.80}")
        _, head_ids, paths = held.sections[name]
        if name in held.parts:
            raise UsageError(f"the bundle holds a part of the history of {name!r}, which proves its nodes and no state")
        if name in held.disclosed:
            if state_id is not None:
                raise UsageError("a snapshot proves only what it was made for; a history proves each of its states")
            return Proof(held.host, *held.disclosed[name], paths, held.name_of)
        stored = held.host.ensure(name)
        if state_id is None and head_ids is not None:
            return Proof(held.host, stored, find_heads(stored, head_ids), (), held.name_of)
        return Proof(held.host, stored, Branch(held.host, stored, MAIN).heads_of(state_id), (), held.name_of)

    def close(self) -> None:
        self.internal.close()

    def __enter__(self) -> Bundle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check(file: File, fleet: str | bytes) -> Bundle:
    """Verify a whole bundle against the fleet's public key, offline. Raises InvalidBundle, with the reason."""
    key = read_key(fleet, "the fleet's key")
    with reading(file) as read, naming_in_errors(file):
        return Bundle(FrameReader(read, key))


@contextmanager
def naming_in_errors(file: File) -> Iterator[None]:
    try:
        yield
    except (PeerError, NotAllowed, InvalidBundle) as error:
        raise InvalidBundle(f"{describe(file)} is refused: {error}") from None


def read_key(key: str | bytes, what: str) -> bytes:
    if isinstance(key, str) and re.fullmatch("[0-9a-fA-F]{64}", key.strip()):
        return bytes.fromhex(key)
    if not isinstance(key, bytes) or len(key) != 32:
        raise UsageError(f"{what} has 64 hexadecimal digits, as in `flowstate status DIR --json`")
    return key


def _read_path(encoded: bytes) -> Path:
    path = values.decode_checked(encoded)
    if type(path) is not list or not 0 < len(path) <= MAX_DEPTH or not all(map(is_key, path)):
        raise MalformedMessage("it names an impossible path")
    return tuple(path)


class _NothingToFetch(Listener):
    def fetch(self, flow: OpenFlow, chunks: list[bytes]) -> None:
        raise Evicted(f"a tensor of flow {flow.name!r} is not in the bundle: its exporter did not hold it")
