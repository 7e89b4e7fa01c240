"""What sync keeps between messages: what the other side is believed to hold, and who follows which flows."""

from __future__ import annotations

from math import inf

from ...proto.errors import Corrupted, PeerError
from ...proto.limits import MAX_FOLLOWS
from ...proto.message_bodies import Follow
from ...proto.names import is_name, matches
from ...proto.packing import array_of, pack, unpack
from ..graph.ancestry import Heads
from .database import Database
from .flow_log import FlowLog
from .heads import Eviction
from .store import Store, Summary


def shared_tips(flow: FlowLog) -> Heads:
    """Of what the aggregator holds too. Nodes after these tips are unsent, so no queue is needed."""
    stored = flow.database.value("SELECT shared FROM flows WHERE id = ?", flow.number)
    try:
        return () if stored is None else tuple(array_of(unpack(stored, "it"), "it", int, len(stored)))
    except (PeerError, TypeError):
        return ()


def unsent_tips(database: Database) -> list[tuple[str, int, bytes]]:
    """The flow, position and id of each tip that the aggregator has not acknowledged."""
    sql = "SELECT name, position, heads.id FROM heads JOIN flows ON flows.id = flow WHERE unsent = 1 ORDER BY flow"
    return database.rows(sql)


class AggregatorState:
    """What a device believes of the aggregator, kept in the database. It is a guess, which every exchange corrects."""

    def __init__(self, store: Store) -> None:
        self._store, self._database = store, store.database

    def shared(self, flow: FlowLog) -> Heads:
        return shared_tips(flow)

    def note_shared(self, flow: FlowLog, shared: Heads, receipt: bytes = b"") -> None:
        database = self._database
        with database.write(durable=False):
            database.run("UPDATE flows SET shared = ?1 WHERE id = ?2 AND shared IS NOT ?1", pack(shared), flow.number)
            if receipt:
                stored = pack([sorted(map(flow.id_of, shared)), receipt])
                database.run("UPDATE flows SET receipt = ?1 WHERE id = ?2 AND receipt IS NOT ?1", stored, flow.number)
            sent = set(shared)
            rows = database.rows("SELECT position, unsent FROM heads WHERE flow = ? AND tip = 1", flow.number)
            changes = [(not unsent, flow.number, tip) for tip, unsent in rows if bool(unsent) == (tip in sent)]
            database.run_many("UPDATE heads SET unsent = ? WHERE flow = ? AND position = ?", changes)

    def unsent(self) -> list[str]:
        return self._store.unsent()

    def audited(self, name: str, summary: Summary | None = None) -> int:
        """The hash of the other side's missing chunks when we last found that we could supply none."""
        if summary:
            return summary.audited
        return self._database.value("SELECT audited FROM flows WHERE name = ?", name) or 0

    def note_audited(self, name: str, lacking: int) -> None:
        with self._database.write(durable=False):
            self._database.run("UPDATE flows SET audited = ? WHERE name = ?", lacking, name)


class PeerState:
    """The same for a peer, in memory. It starts from what the aggregator holds, which a peer is likely to have too."""

    def __init__(self, store: Store) -> None:
        self._database = store.database
        self._shared: dict[str, tuple[object, Heads]] = {}
        self._audited: dict[str, int] = {}

    def shared(self, flow: FlowLog) -> Heads:
        revision, shared = self._shared.get(flow.name, (None, ()))
        return shared if revision == (flow.revision, flow.trims) else shared_tips(flow)

    def note_shared(self, flow: FlowLog, shared: Heads, receipt: bytes = b"") -> None:
        self._shared[flow.name] = (flow.revision, flow.trims), shared

    def unsent(self) -> list[str]:
        rows = unsent_tips(self._database)
        return list({name: None for name, tip, _ in rows if tip not in self._shared.get(name, (0, ()))[1]})

    def audited(self, name: str, summary: Summary | None = None) -> int:
        return self._audited.get(name, 0)

    def note_audited(self, name: str, lacking: int) -> None:
        self._audited[name] = lacking


class FollowTables:
    """This replica's own follows, and the scopes of the devices that it answers. Each call stands alone."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def own(self, after: int, most: int) -> dict[int, Follow]:
        """By their numbers, in order."""
        sql = "SELECT number, is_pattern, text FROM follows WHERE number > ? ORDER BY number LIMIT ?"
        rows = self._database.rows(sql, after, most)
        if not all(is_name(text) for _, _, text in rows):
            raise Corrupted("the list of followed flows was altered")
        return {number: Follow(bool(is_pattern), text) for number, is_pattern, text in rows}

    def own_patterns(self) -> list[str]:
        return [text for (text,) in self._database.rows("SELECT text FROM follows WHERE is_pattern")]

    def removals(self) -> int:
        """It rises whenever a follow or a flow is removed."""
        return self._database.value("SELECT value FROM counters WHERE name = 'removals'") or 0

    def note_removal(self) -> None:
        """In the caller's transaction. A scope only grows, so every session starts a new one."""
        self._database.next_number("removals")

    def last_number(self) -> int:
        return self._database.value("SELECT max(number) FROM follows") or 0

    def scope_step(self, device: bytes, scope: bytes) -> tuple[bytes, bytes] | None:
        """The scope that this one extends, and the packed follows that it adds."""
        rows = self._database.rows("SELECT previous, added FROM scopes WHERE device = ? AND id = ?", device, scope)
        return next(iter(rows), None)

    def add_scope(self, device: bytes, scope: bytes, previous: bytes, added: list[Follow]) -> None:
        with self._database.write(durable=False):
            if self._database.value("SELECT count(*) FROM scopes WHERE device = ?", device) > 2 * MAX_FOLLOWS:
                self.drop_scopes(device)  # clones leave them behind
            sql = "INSERT INTO scopes VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
            self._database.run(sql, device, scope, previous, pack(added))

    def drop_scopes(self, device: bytes) -> None:
        """The device then sends its follows again."""
        with self._database.write(durable=False):
            self._database.run("DELETE FROM scopes WHERE device = ?", device)

    def drop_all_scopes(self) -> None:
        if self._database.value("SELECT 1 FROM scopes LIMIT 1"):
            with self._database.write(durable=False):
                self._database.run("DELETE FROM scopes")


def evictions(database: Database) -> dict[str, Eviction]:
    rows = database.rows("SELECT name, evicted FROM flows WHERE evicted IS NOT NULL")
    return {name: Eviction.open(database.vault, name, stored) for name, stored in rows}


def update_eviction(database: Database, name: str, eviction: Eviction) -> None:
    sql = "UPDATE flows SET evicted = ? WHERE name = ? AND evicted IS NOT NULL"
    database.run(sql, eviction.seal(database.vault, name), name)


def dropped_flows(database: Database) -> dict[str, Eviction]:
    """On a device: the flows that it has dropped, and that a pattern would otherwise bring back."""
    rows = database.rows("SELECT name, record FROM dropped")
    return {name: Eviction.open(database.vault, name, stored) for name, stored in rows}


def is_dropped(database: Database, name: str) -> bool:
    return bool(database.value("SELECT 1 FROM dropped WHERE name = ?", name))


def note_dropped(database: Database, name: str, record: Eviction) -> None:
    database.run("INSERT OR REPLACE INTO dropped VALUES (?, ?)", name, record.seal(database.vault, name))


def forget_dropped(database: Database, name: str) -> None:
    database.run("DELETE FROM dropped WHERE name = ?", name)


def keep_s(database: Database, name: str) -> float | None:
    """How much of a flow's history this device wants, by the flow's own choice or its newest pattern's. None is all."""
    own = database.value("SELECT keep_s FROM follows WHERE is_pattern = 0 AND text = ?", name)
    sql = "SELECT text, keep_s FROM follows WHERE is_pattern = 1 AND keep_s IS NOT NULL ORDER BY number DESC"
    if own is None:
        own = next((seconds for pattern, seconds in database.rows(sql) if matches(name, [pattern])), None)
    return own if isinstance(own, float) and own < inf else None


def keeps_any(database: Database) -> bool:
    return bool(database.value("SELECT 1 FROM follows WHERE keep_s IS NOT NULL LIMIT 1"))


def is_on_demand(flow: FlowLog) -> bool:
    return bool(flow.database.value("SELECT on_demand FROM flows WHERE id = ?", flow.number))


def flows_with_chunks(database: Database, one_state: int, other_state: int) -> list[str]:
    sql = "SELECT name FROM flows WHERE id IN (SELECT DISTINCT flow FROM chunks WHERE state IN (?, ?)) ORDER BY id"
    return [name for (name,) in database.rows(sql, int(one_state), int(other_state))]


def count_chunks(database: Database, state: int) -> int:
    return int(database.value("SELECT count(*) FROM chunks WHERE state = ?", int(state)))
