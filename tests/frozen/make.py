"""Writes format-1/ and its pinned hashes. See README.md here before you run it.

What each state must read as is stated beside the write that makes it, and is never read back from the library.
"""

import asyncio
import hashlib
import json
import os
import shutil
import sqlite3
import struct
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
from llama_index.core.base.llms.types import ChatMessage, ImageBlock, TextBlock, ToolCallBlock

from flowstate import audit
from flowstate.cloud import Aggregator
from flowstate.cloud.aggregator import CLOUD_SCHEMA
from flowstate.cloud.postgres_schema import read_tables, statements
from flowstate.cloud.service import Service
from flowstate.edge import DELETE, Add, Append, Atomic, Discard, Increment, Replica, Text
from flowstate.integrations.langgraph import FlowStateStore
from flowstate.integrations.llamaindex import FlowStateChatStore, FlowStateMemoryBlock
from flowstate.integrations.openai import FlowStateSession
from flowstate.integrations.tools import Toolbox
from flowstate.memory import Memory

HERE = Path(__file__).resolve().parent
ROOT, FOLDER, PINS = HERE.parents[1], HERE / "format-1", HERE / "format-1.sha256"

sys.path.insert(0, str(ROOT / "tests" / "support"))
from frozen_agents import INCREMENT, NOTES, THREAD, charge, travel_graph  # noqa: E402
from frozen_chats import ASKED, ASKING, booking_agent  # noqa: E402
from servers import NatsServer  # noqa: E402
from spelling import spelled, spelled_values  # noqa: E402

SECRET = bytes(range(32))
NO_BROKER = "nats://127.0.0.1:1"
"""The stored address. Whoever opens the folders names a broker of their own."""
MILLENNIUM_S = 1000 * 365 * 86400
HOLDERS = ["plain", "encrypted", "fleet"]

VALUES = {
    "none": None,
    "bools": [True, False],
    "ints": [0, -1, 255, 2**63 - 1, -(2**63), 2**64 - 1, 2**64, -(2**200)],
    "floats": [0.1, -0.0, 1.0, 5e-324, float("inf"), float("-inf"), *struct.unpack(">d", b"\xff\xf8\0\0\0\0\0\x01")],
    "strings": ["", "é日本\U0001f916", "nul\0", "\ud83d", "\ud83d\ude00"],
    "bytes": b"\0\xff",
    "list": [[], {"z": 1, "a": 2}, {3}],
    "tuple": (1, ("two", [3.0]), ()),
    "set": {1, "a", (2, None), b"b"},
    "empty": {"set": set(), "dict": {}, "list": []},
    "keys": {"s": 1, 2: 2, b"b": 3, None: 4, UUID(int=5): 5, date(2030, 1, 6): 6, ("t", 7): 7},
    "other keys": {1.5: "float", True: "bool", Decimal(2): "decimal"},
    "datetimes": [
        datetime(2030, 1, 2, 3, 4, 5, 6),
        datetime(2030, 10, 27, 2, 30, fold=1),
        datetime(1, 1, 1, tzinfo=UTC),
        datetime(2030, 1, 2, tzinfo=timezone(-timedelta(hours=3, minutes=30))),
    ],
    "date": date(9999, 12, 31),
    "decimals": [Decimal("1.50"), Decimal("-0"), Decimal("1E+30"), Decimal("NaN")],
    "uuid": UUID("12345678-1234-5678-1234-567812345678"),
    "matrix": np.arange(6, dtype="<f4").reshape(2, 3).T,
    "arrays": [np.array([1, -2], ">i2"), np.array([True]), np.array(1.5, "<f2"), np.zeros((0, 3), "<u8")],
    "more arrays": [np.array([1j], "<c8"), np.array(["é"], "<U2"), np.array([b"hi"]), np.array(["2030"], "<M8[s]")],
    "records": np.array([(1, [0.5, 2])], [("id", "<u2"), ("at", "<f4", (2,))]),
    "scalars": [np.float32(0.5), np.float64(2), np.int8(-3), np.bool_(True), np.str_("é"), np.timedelta64(4, "ms")],
}
LARGE = {
    "text": "Cut into two chunks. " * 7000,
    "list": [f"item {number % 7}" for number in range(3000)],
    "bytes": bytes(range(256)) * 300,
    "array": (np.arange(40_000) % 251).astype("<f4").reshape(200, 200),
    "holds an array": Atomic({"frame": np.ones(3000, "<f8"), "camera": 2}),
}


def said(role, content):
    return {"role": role, "content": content}


class Story:
    """Two devices and their aggregator, and the record of what they must read as."""

    def __init__(self, root, broker, stack):
        self.root, self.broker, self.stack = root, broker, stack
        self.states, self.nodes, self.present, self.facts = [], [], {}, {}
        self.fleet = stack.enter_context(Aggregator.create(root / "fleet", NO_BROKER))
        stack.enter_context(Service(self.fleet, nats=broker))
        self.plain = self.device("plain", may_erase=True)
        self.encrypted = self.device("encrypted", secret=SECRET)

    def device(self, name, secret=None, **invitation):
        replica = self.stack.enter_context(Replica(self.root / name, nats=self.broker, secret=secret))
        replica.join(self.fleet.invite(expires_s=MILLENNIUM_S, **invitation), name=name)
        replica.follow("*")
        return replica

    def sync(self):
        for replica in (self.plain, self.encrypted, self.plain):
            replica.sync()

    def reads(self, flow, heads, values, conflicts=None, *, held=HOLDERS, present=True):
        """`conflicts` has, for each path, its candidates as (value, author, node). `held` is who has it offline."""
        state_id = heads if isinstance(heads, str) else "+".join(sorted(heads))
        sides = {
            spelled(path): [[spelled(value), author, node] for value, author, node in candidates]
            for path, candidates in (conflicts or {}).items()
        }
        self.states.append(
            {"flow": flow.name, "id": state_id, "held": held, "values": spelled_values(values), "conflicts": sides}
        )
        if present:
            for holder in held:
                self.present.setdefault(holder, {})[flow.name] = state_id
        return state_id

    def node(self, flow, node, **fields):
        self.nodes.append({"flow": flow.name, "id": node, "fields": spelled_values(fields)})
        return node

    def evictions(self):
        """First, since it evicts all that is there."""
        elsewhere, scan = ["plain", "fleet"], np.full(5000, 7, "<i4")
        idle, scans = self.plain.flow("evicted/flow"), self.plain.flow("evicted/tensor")
        self.reads(idle, idle.update({"idle": True}), {"idle": True}, held=elsewhere)
        self.reads(scans, scans.update({"scan": scan}), {"scan": scan}, held=elsewhere)
        self.reads(scans, scans.update({"scan": DELETE, "done": 1}), {"done": 1})
        self.sync()
        in_use = self.encrypted.flow(scans.name)
        done = self.encrypted.compact(max_bytes=0, idle_s=0)
        assert done.evicted_flows == (idle.name,) and done.evicted_chunks and in_use.get() == {"done": 1}

    def values(self):
        flow = self.plain.flow("values/é")
        self.reads(flow, flow.update(VALUES), VALUES)
        flow = self.encrypted.flow("large")
        values = {**LARGE, "holds an array": LARGE["holds an array"].value}
        self.reads(flow, flow.update(LARGE), values)
        longer = [*LARGE["list"], "one more"]
        self.reads(flow, flow.update({"list": longer}), values := {**values, "list": longer})
        node = flow.update({"list": Append(LARGE["text"]), "frames": Append(LARGE["array"])})
        self.reads(flow, node, values := {**values, "list": [*longer, LARGE["text"]], "frames": [LARGE["array"]]})
        lines = [f"a body that is cut into chunks {'.' * 1000} {number}" for number in range(40)]
        self.reads(flow, flow.update({"lines": Append(*lines)}), {**values, "lines": lines})

    def records(self):
        flow = self.plain.flow("records")
        hotel = {"id": "H-17", "room": {"beds": 2}}
        delta = {"hotel": hotel, "n": Increment(2), "log": Append("a"), "tags": Add(1, 2), "note": Text("one two")}
        first = flow.update(delta, meta={"tool": "book", "n": (1, b"x")}, origin="user", checkpoint=True)
        values = {"hotel": hotel, "n": 2, "log": ["a"], "tags": {1, 2}, "note": "one two"}
        self.reads(flow, first, values)
        about = {"author": "plain", "kind": "update", "branch": "main"}
        self.node(flow, first, **about, parents=(), meta={"tool": "book", "n": (1, b"x")}, origin="user")
        self.node(flow, first, generation=1, checkpoint=True, non_deterministic=False, author_key=self.plain.key)

        hotel = {"id": "H-9", "room": {"beds": 2}}
        delta = {"hotel": hotel, "n": Increment(0.5), "tags": Discard(1), "note": Text("one 2 two \U0001f916")}
        second = flow.update(delta, origin="untrusted", non_deterministic=True)
        values = {"hotel": hotel, "n": 2.5, "log": ["a"], "tags": {2}, "note": "one 2 two \U0001f916"}
        self.reads(flow, second, values)
        self.node(flow, second, parents=(first,), origin="untrusted", checkpoint=False, non_deterministic=True)

        third = flow.update({("hotel", "room"): DELETE, "log": DELETE, "note": Text("one 2")}, origin="tool")
        abandoned = {"hotel": {"id": "H-9"}, "n": 2.5, "tags": {2}, "note": "one 2"}
        self.reads(flow, self.node(flow, third, origin="tool"), abandoned)
        rewound = self.reads(flow, flow.rewind(second, meta={"why": "no room"}), values)
        self.node(flow, rewound, kind="rewind", target=second, meta={"why": "no room"})
        again = self.reads(flow, flow.rewind(third), abandoned)
        self.node(flow, again, kind="rewind", target=third, origin="agent")
        self.reads(flow, flow.rewind(rewound), values)
        values = {**values, "note": "zero one 2 two \U0001f916"}
        self.reads(flow, flow.update({"note": Text(values["note"])}), values)

        by_train = flow.branch("by-train")
        self.reads(flow, self.node(flow, by_train.base, kind="branch", branch="by-train"), values, present=False)
        train = by_train.update({"train": "T-4", "n": Increment(10)})
        self.reads(flow, train, {**values, "train": "T-4", "n": 12.5}, present=False)
        flown = self.reads(flow, flow.update({"n": Increment(100)}), {**values, "n": 102.5})
        merged = self.reads(flow, flow.merge("by-train"), values := {**values, "train": "T-4", "n": 112.5})
        self.node(flow, merged, kind="merge", parents=tuple(sorted([train, flown])))
        by_sea = flow.branch("by-sea").update({"ship": "S-1"})
        self.reads(flow, by_sea, {**values, "ship": "S-1"}, present=False)
        self.facts["branches"] = {"main": merged, "by-train": train, "by-sea": by_sea}

    def merges(self):
        ours = self.plain.flow("merges")
        start = {"target": "none", "gone": 0, "map": {"a": 1, "b": 1}, "tags": {"x"}, "n": 0, "log": []}
        self.reads(ours, ours.update({**start, "note": Text("red green blue")}), {**start, "note": "red green blue"})
        self.sync()
        theirs = self.encrypted.flow("merges")
        shared = {"n": Increment(0.1), "same": 1}
        delta = {"target": "north", "gone": DELETE, "map": DELETE, "tags": Discard("x"), "log": Append("p1", "p2")}
        p = ours.update({**delta, **shared, "note": Text("pink green blue")})
        delta = {"target": "south", "gone": 2, "map": {"a": 1, "b": 2}, "tags": Add("x"), "log": Append("e1", "e2")}
        e = theirs.update({**delta, **shared, "note": Text("red green navy")})
        self.sync()

        # Both are of one generation, so their ids decide which is newer.
        targets = [("north", "plain", p), ("south", "encrypted", e)][:: 1 if p > e else -1]
        log = ["e1", "e2", "p1", "p2"] if p > e else ["p1", "p2", "e1", "e2"]
        values = {"target": targets[0][0], "gone": 2, "map": {"a": 1, "b": 2}, "tags": {"x"}, "n": 0.2, "same": 1}
        values |= {"log": log, "note": "pink green navy"}
        conflicts = {("target",): targets, ("gone",): [(2, "encrypted", e), (DELETE, "plain", p)]}
        of_map = {("map",): [({"a": 1, "b": 2}, "encrypted", e), (DELETE, "plain", p)]}
        self.reads(ours, [p, e], values, conflicts | of_map)
        ours.get()
        values |= {"map": {"a": 3}, "note": "pink lime navy"}
        self.reads(ours, ours.update({"map": {"a": 3}, "note": Text("pink lime navy")}), values, conflicts)

        ours = self.plain.flow("rewinds")
        kept = ours.update({"n": Increment(1), "note": Text("a b c")})
        ours.update({"n": Increment(10), "note": Text("A b c")})
        self.sync()
        unseen = self.encrypted.flow("rewinds").update({"n": Increment(100), "note": Text("A b C")})
        self.reads(ours, [unseen, ours.rewind(kept)], {"n": 101, "note": "a b C"})
        self.sync()
        ours.get()
        self.reads(ours, ours.update({"note": Text("a B C")}), {"n": 101, "note": "a B C"})

    def joins(self):
        flow = self.plain.flow("joins")
        first = flow.update({"n": 0})
        self.reads(flow, [flow.update(first, {"n": Increment(n)}) for n in range(1, 19)], {"n": 171})
        flow.get()
        self.reads(flow, flow.update({"n": Increment(1)}), {"n": 172})
        join = next(node.id for node in flow.history() if node.kind == "join")
        self.node(flow, join, kind="join", generation=3)

    def erasures(self):
        """A device erases another's records, in a large body too; the aggregator erases a path."""
        ours = self.encrypted.flow("erasures")
        gone, lines = "erased@example.org", [f"{'.' * 1000} {number}" for number in range(40)]
        first = ours.update({"contact": "nobody", "card": {"number": "4111"}, "hotel": "H-17"})
        delta = {"contact": gone, ("guests", gone): 1, "log": Append(f"mailed {gone}", "paid")}
        second = ours.update(delta, meta={"to": gone})
        third = ours.update({"log": Append(*lines, gone), "letter": f"Dear {gone}. " * 1000})
        self.sync()
        theirs = self.plain.flow("erasures")
        theirs.erase(gone)
        self.sync()
        clouds = self.fleet.flow("erasures")
        clouds.erase(path=("card", "number"))
        self.reads(ours, first, {"contact": "nobody", "card": {}, "hotel": "H-17"})
        values = {"card": {}, "guests": {}, "hotel": "H-17", "log": ["paid"]}
        self.reads(ours, self.node(ours, second, meta={}, erased=4), values)
        values = {**values, "log": ["paid", *lines]}
        self.reads(ours, third, values)
        self.reads(ours, self.node(ours, theirs.base, kind="erase", author="plain"), values)
        self.reads(ours, self.node(ours, clouds.base, kind="erase", author="cloud"), values)

    def revocation(self):
        stolen = self.device("stolen", allow=["revocation"])
        flow = stolen.flow("revocation")
        self.reads(flow, self.node(flow, flow.update({"known": 1}), revoked=False), {"known": 1})
        stolen.sync()
        self.sync()
        self.fleet.revoke("stolen")
        self.node(flow, flow.update({"built on": 2}), author="stolen", revoked=True)
        self.carry(stolen, self.plain)
        built = self.plain.flow("revocation").update({"member": 3})
        self.reads(flow, built, {"known": 1, "built on": 2, "member": 3})
        flow.update({"set aside": 4})
        self.carry(stolen, self.plain)
        self.facts["readmitted"] = {"known": 1, "built on": 2, "member": 3, "set aside": 4}

    def carry(self, source, target):
        audit.export_history(source, file := self.root / "carried.fsb")
        audit.load(target, file)
        file.unlink()

    def memory(self):
        memory = Memory(self.plain.flow("memory"))
        opening = [said("system", "You book trips."), said("user", "I am erased@example.org.")]
        memory.extend(opening, keys=["first", "second"])
        memory.begin("Book the hotel")
        charge(memory, lambda: {"receipt": "RC-1001"})
        memory.compress("Paid, with the receipt RC-1001.")
        tour = memory.begin("Book a tour")
        memory.add(said("assistant", "The abandoned tour is TR-77."))
        memory.revise(tour.id, "No tours.")
        closing = [said("user", [{"type": "text", "text": "Thanks."}]), said("assistant", "Goodbye.")]
        memory.extend(closing)
        memory.flow.erase("erased@example.org")
        self.facts["memory"] = {"first": [opening[0], said("user", "[erased]")], "last": closing}

        tools = self.plain.flow("tools")
        assert not Toolbox(tools).call("flowstate_update", INCREMENT).is_error
        self.reads(tools, tools.peek().id, {"spent": 5})

    def langgraph(self):
        graph = travel_graph(self.encrypted)
        graph.invoke({"messages": ["window seat"], "notes": NOTES, "seats": [12], "hotel": {"id": "H-17"}}, THREAD)
        graph.invoke({"messages": ["pay"], "notes": "More.", "seats": [13]}, THREAD)
        FlowStateStore(self.encrypted).put(("users", "ada"), "seat", {"prefers": "window"})

    def langchain(self):
        """It stops after its tool has run, as if the model were out of reach."""
        agent, _ = booking_agent(self.plain, lambda: "booked H-17", [ASKING, ConnectionError()])
        with suppress(ConnectionError):
            agent.invoke({"messages": [ASKED]})

    async def llamaindex(self):
        store, block = FlowStateChatStore(self.plain), FlowStateMemoryBlock(flow=self.plain.flow("llamaindex"))
        call = ToolCallBlock(tool_call_id="c1", tool_name="book", tool_kwargs={"city": "Rome"})
        messages = [
            ChatMessage(blocks=[TextBlock(text="Book this."), ImageBlock(image=b"\xff\0", image_mimetype="image/png")]),
            ChatMessage("Deleted."),
            ChatMessage(role="assistant", blocks=[call]),
            ChatMessage("booked for erased@example.org", role="tool", additional_kwargs={"tool_call_id": "c1"}),
        ]
        await store.add_messages("llamaindex", messages)
        await store.delete_message("llamaindex", 1)
        await block.aput(await store.archive_oldest_messages("llamaindex", 1))
        block.flow.erase("erased@example.org")

    async def openai_agents(self):
        await FlowStateSession("openai", self.plain).add_items(
            [
                {"role": "user", "content": "Book Rome."},
                {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"},
                {"type": "function_call", "call_id": "c1", "name": "book", "arguments": '{"city": "Rome"}'},
                {"type": "function_call_output", "call_id": "c1", "output": "booked H-17"},
            ]
        )

    def snapshots(self):
        """After the compaction, which would drop them. It is heavy enough for one, with a page of appended items."""
        flow = self.plain.flow("snapshots")
        start = flow.update({"n": Increment(0.25), "tags": Add("a"), "note": Text("one"), "map": {"a": {"b": 1}}})
        sides = [(side, "plain", flow.update(start, {"side": side})) for side in ("left", "right")]
        sides.sort(key=lambda side: side[2], reverse=True)
        flow.get()
        flow.update({"note": Text("one two"), "log": Append(*range(140))})
        values = {"tags": {"a"}, "note": "one two", "map": {"a": {"b": 1}}, "log": [*range(140)], "side": sides[0][0]}
        for step in range(1, 7):
            node = flow.update({"n": Increment(1), "weight": str(step) * 12_000})
            self.reads(flow, node, {**values, "n": step + 0.25, "weight": str(step) * 12_000}, {("side",): sides})
        self.sync()
        self.encrypted.flow(flow.name).get(), self.fleet.flow(flow.name).get()

    def bundles(self):
        audit.export_history(self.fleet, self.root / "history.fsb")
        flow = self.plain.flow("records")
        audit.export_state(flow, self.root / "state.fsb", self.facts["branches"]["main"], paths=["hotel", "n", "note"])
        audit.export_nodes(flow, self.root / "nodes.fsb", [self.facts["branches"]["by-sea"]])
        with Replica(self.root / "rover") as rover:
            audit.certify(self.fleet, rover.key, "rover", self.root / "welcome.fsb", allow=["records"])
        (self.root / "rover" / "flowstate.db").unlink()

    def unsent(self):
        for name, replica in (("plain", self.plain), ("encrypted", self.encrypted)):
            flow, scan = replica.flow(f"unsent/{name}"), np.full(5000, len(name), "<i4")
            self.reads(flow, flow.update({"n": Increment(1)}), {"n": 1}, held=[name])
            self.reads(flow, flow.update({"scan": scan}), {"n": 1, "scan": scan}, held=[name])

    def tell(self):
        self.evictions()
        for part in (self.values, self.records, self.merges, self.joins, self.erasures, self.memory, self.langgraph):
            part()
        self.langchain()
        asyncio.run(self.llamaindex())
        asyncio.run(self.openai_agents())
        self.revocation()
        self.sync()
        assert self.plain.compact().packed_nodes and self.encrypted.compact().packed_nodes
        self.snapshots()
        self.bundles()
        self.unsent()
        Memory(self.plain.flow("memory")).recall("receipt")  # leaves a search index
        changes = self.fleet.changes(limit=1000)
        self.facts |= {
            "fleet": self.fleet.fleet,
            "secret": SECRET.hex(),
            "token": self.fleet.invite(expires_s=MILLENNIUM_S),
            "keys": {"plain": self.plain.key, "encrypted": self.encrypted.key},
            "feed": {"nodes": len(changes), "cursor": changes[-2].cursor, "next": changes[-1].node},
        }
        self.fleet.compact()
        return {**self.facts, "present": self.present, "nodes": self.nodes, "states": self.states}


def check_storage(root):
    """That the story still fills the tables that it is meant to."""
    everywhere = ["nodes", "chunk_data", "snapshots", "pages", "certificates"]
    on_devices = ["packs", "follows", "flows WHERE receipt IS NOT NULL", "heads WHERE unsent"]
    wanted = {"plain": on_devices, "encrypted": [*on_devices, "flows WHERE evicted IS NOT NULL"], "fleet": ["changes"]}
    for holder, tables in wanted.items():
        with closing(sqlite3.connect(f"{(root / holder / 'flowstate.db').as_uri()}?immutable=1", uri=True)) as database:
            for table in everywhere + tables:
                assert database.execute(f"SELECT 1 FROM {table}").fetchone(), f"{holder} has nothing in {table}"


def main():
    if FOLDER.exists():
        sys.exit(f"{FOLDER} exists. What a release has stored must never be made again: see README.md beside it.")
    os.environ["PATH"] += os.pathsep + "/usr/sbin"  # where Debian puts nats-server
    for name in [name for name in os.environ if name.startswith("FLOWSTATE_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        with NatsServer() as broker, ExitStack() as stack:
            expected = Story(root, broker.url, stack).tell()
        shutil.rmtree(root / "stolen")
        for lock in root.rglob("*.lock"):
            lock.unlink()
        (root / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        (root / "postgres.sql").write_text(";\n".join(statements(read_tables(CLOUD_SCHEMA))) + ";\n")
        check_storage(root)
        for path in filter(Path.is_file, root.rglob("*")):
            assert not path.name.endswith(("-wal", "-shm", "-journal")), f"{path} was left open"
            assert not any(text.encode() in path.read_bytes() for text in (temporary, str(ROOT), broker.url)), path
        shutil.copytree(root, FOLDER)
    files = sorted(filter(Path.is_file, FOLDER.rglob("*")))
    pinned = [ROOT / "docs" / "format-vectors.json", *files]
    PINS.write_text("".join(f"{hashlib.sha256(p.read_bytes()).hexdigest()}  {p.relative_to(ROOT)}\n" for p in pinned))
    print(f"Wrote {len(files)} files, {sum(path.stat().st_size for path in files) // 1000} kB, and {PINS.name}.")


if __name__ == "__main__":
    main()
