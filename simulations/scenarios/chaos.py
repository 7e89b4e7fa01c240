"""The scenario that draws everything from its seed.

Each seed turns on only some kinds of fault and of operation, since one kind often hides the bugs of another. A run is
short and small: many brief runs find more than a few long ones, and a failure is easier to read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from random import Random
from typing import Any

import numpy

from ...edge import (
    DELETE,
    Add,
    Advance,
    Allot,
    Append,
    Atomic,
    Discard,
    Flow,
    Give,
    Increment,
    Insert,
    Max,
    Min,
    Move,
    Patch,
    Remove,
    Replica,
    Spend,
    Text,
)
from ...proto.errors import (
    DiskFull,
    Evicted,
    InsufficientShare,
    InvalidValue,
    NetworkError,
    NotAllowed,
    PeerError,
    Revoked,
    UnknownFlow,
    UsageError,
)
from ...proto.value_types.typed_value import TypedValue
from ...sync.environment import Tuning
from ..checks.one_value import check_states
from ..ledger.record import CLOUD
from ..observing import is_unreadable
from ..simulation import Simulation
from ..violations import COUNTERS
from .claiming import plan_claiming
from .random_faults import DURATION_S, FAULTS, RandomFaults
from .scenario import Scenario, Step
from .shortening import plan_shortening

FLOWS = ("shared", "other")
BRIEF_FLOW = "brief"


def chaos(seed: int) -> Scenario:
    random = Random(f"{seed} fleet")
    devices = list("abcd"[: random.choice((2, 2, 3, 3, 3, 4))])
    encrypted = [name for name in (CLOUD, *devices) if random.random() < 0.25]
    may_erase = [name for name in devices if random.random() < 0.5]
    story = "Devices, writes, faults and rates are all drawn from the seed."
    tuning = Tuning(base_slack=random.choice((0, 0, 1, 3)))  # or runs as short as these would never get a base
    steps: list[Step] = [lambda sim: _RandomRun(sim).schedule()]
    return Scenario("chaos", story, devices, DURATION_S, steps, encrypted, may_erase, tuning)


class _RandomRun:
    def __init__(self, sim: Simulation) -> None:
        self.sim, self.random = sim, sim.random
        self._faults = RandomFaults(sim)
        self._serial = 0
        self._retyped = False
        """A number may now stand where a dict, list or text was, so that some writes are rightly refused."""
        self._secrets: list[tuple[str, str]] = []
        self._handles: dict[tuple[str, str], Flow] = {}
        self._flows = FLOWS[: self.random.choice((1, 2))]
        self._operations = [self.assign, self.count, *self._some(_OPERATIONS, 0.6)]

    def _some(self, names: tuple[str, ...], chance: float, of: object = None) -> list[Callable[..., object]]:
        return [getattr(of or self, name) for name in names if self.random.random() < chance]

    def schedule(self) -> None:
        sim, random = self.sim, self.random
        for name in sim.devices:
            if random.random() < 0.05:
                sim.reopen(name, quota_bytes=300_000)
            if random.random() < 0.5:
                sim[name].follow("*", tensors=random.choice((None, None, "on-demand")))
            if random.random() < 0.05:
                sim[name].start_sync(peers=False)
        for _ in range(random.randint(6, 10)):
            name, time_s = random.choice(sim.devices), random.uniform(0, DURATION_S)
            for _ in range(random.choice((1, 1, 2, 5))):
                time_s = min(time_s + random.choice((0, 0.005, 0.3)), DURATION_S)
                sim.at(time_s, partial(self.write, name))
        for fault in self._some(FAULTS, random.choice((0.1, 0.2, 0.45)), self._faults):
            sim.at(random.uniform(0, DURATION_S * 0.8), fault)
        for combination in self._some(_COMBINATIONS, 0.25):
            combination()
        if random.random() < 0.2:
            sim.at(random.uniform(0, DURATION_S), self.write_in_the_cloud)
        sim.every(DURATION_S / 6, partial(check_states, sim.internal))
        if random.random() < 0.7:
            self._faults.shape_links()
        if random.random() < 0.2:
            sim.set_live(sim.devices[-1], False)
            sim.spawn(sim.devices[-1], self.sync_now_and_then)
        if (own := Random(f"{sim.internal.seed} leaving")).random() < 0.2:
            self.a_flow_that_leaves(own)
        if (own := Random(f"{sim.internal.seed} shortening")).random() < 0.4:
            plan_shortening(sim, own, self._flows, self.write, DURATION_S)
        if (own := Random(f"{sim.internal.seed} claiming")).random() < 0.25:
            plan_claiming(sim, own, self._flows, DURATION_S)

    # Combinations: operations and faults that find bugs only together

    def secrets_and_erasures(self) -> None:
        self._operations += [self.write_secret] * (1 + len(self._operations) // 2)
        for _ in range(self.random.randint(2, 4)):
            self.sim.at(self.random.uniform(DURATION_S / 3, DURATION_S), self.erase)

    def tensors_and_compaction(self) -> None:
        self._operations += [self.attach] * self.random.randrange(3)
        for _ in range(self.random.randint(2, 3)):
            self.sim.at(self.random.uniform(DURATION_S / 4, DURATION_S), self.compact)

    def a_site_without_the_cloud(self) -> None:
        """It lasts, so that `check` has the site converge by itself. One of its devices may be revoked."""
        sim, random = self.sim, self.random
        site, time_s = random.sample(sim.devices, random.randint(2, len(sim.devices))), random.uniform(0, 8)
        sim.at(time_s, partial(sim.partition, site))
        if random.random() < 0.5:
            sim.at(time_s + random.uniform(0, 10), partial(sim.revoke, site[0]))
            if random.random() < 0.6:
                sim.at(random.uniform(DURATION_S - 5, DURATION_S - 3), partial(sim.heal, site[1]))
                sim.at(DURATION_S, partial(sim.readmit, site[0]))

    def a_revoked_key_erases(self) -> None:
        """Among peers who have not heard, and whose work then carries the erasure up."""
        sim, random = self.sim, self.random
        site = random.sample(sim.devices, random.randint(2, len(sim.devices)))
        time_s = random.uniform(2, DURATION_S / 2)

        def use(name: str, action: Callable[[Flow], object]) -> None:
            with suppress(DiskFull, Evicted, Revoked, *[InvalidValue] * self._retyped):
                if sim.is_up(name):
                    action(sim[name].flow(FLOWS[0]))

        way: dict[str, Any] = random.choice(({"path": "n"}, {"path": "n"}, {"everything": True}))
        for name in site:
            sim.at(random.uniform(0, 1), partial(use, name, self.count))
            sim.at(random.uniform(0, time_s + 3), partial(self.write, name))
        sim.at(time_s, partial(sim.partition, site))
        sim.at(time_s + random.uniform(0, 2), partial(sim.revoke, site[0]))
        sim.at(time_s + random.uniform(2, 6), partial(use, site[0], lambda flow: flow.erase(**way)))
        sim.at(time_s + random.uniform(6, 10), partial(use, site[1], self.count))
        if random.random() < 0.5:
            sim.at(time_s + random.uniform(10, 14), partial(sim.heal, site[1]))

    def a_flow_that_leaves(self, random: Random) -> None:
        """Devices write to it, drop it and unfollow it, before and after the operator deletes it."""
        sim = self.sim

        def write(name: str) -> None:
            with suppress(DiskFull, Evicted, NotAllowed, UnknownFlow):
                if sim.is_up(name):
                    sim[name].flow(BRIEF_FLOW).update({"n": Increment(1)})

        def drop(name: str) -> None:
            with suppress(DiskFull, UsageError):
                if sim.is_up(name):
                    sim[name].drop(BRIEF_FLOW)

        def delete(_: str) -> None:
            with suppress(DiskFull):
                if sim.is_up(CLOUD):
                    sim.cloud.delete_flows(match=BRIEF_FLOW)

        def follow(name: str) -> None:
            with suppress(DiskFull, UsageError):
                if sim.is_up(name):
                    random.choice((sim[name].follow, sim[name].unfollow))(random.choice(("*", "b*")))

        for action, times in (write, 8), (drop, 3), (delete, random.randint(1, 2)), (follow, 4):
            for _ in range(times):
                sim.at(random.uniform(0, DURATION_S), partial(action, random.choice(sim.devices)))

    def sync_now_and_then(self, replica: Replica) -> Iterator[float]:
        while True:
            yield self.random.uniform(1, 12)
            with suppress(NetworkError, DiskFull, PeerError, NotAllowed):
                replica.sync(timeout=self.random.choice((0.05, 3, 15)))

    # Writes

    def write(self, name: str) -> None:
        sim, random = self.sim, self.random
        name = random.choice([one for one in sim.devices if one[0] == name])
        if not sim.is_up(name):
            return
        key = name, random.choice(self._flows)
        self._serial += 1
        with suppress(DiskFull, Evicted, Revoked, UnknownFlow, *[InvalidValue] * self._retyped):
            flow = self._handles.get(key)
            if flow is None or flow.replica is not sim[name] or flow.internal.flow is not sim[name].host.find(key[1]):
                flow = self._handles[key] = sim[name].flow(key[1])
            elif random.random() < 0.7:
                flow.get()
            random.choice(self._operations)(flow)

    def write_in_the_cloud(self) -> None:
        if self.sim.is_up(CLOUD) and (names := self.sim.cloud.flows()):
            with suppress(DiskFull, Evicted):
                self.assign(self.sim[CLOUD].flow(self.random.choice(names)))

    def _value(self) -> Any:
        return self.random.choice((self._serial, f"v{self._serial}", self._serial + 0.5, 1, True, None))

    def _past(self, flow: Flow) -> str:
        """From the ledger, since listing a trimmed history would fetch it."""
        ledger = self.sim.internal.ledger
        past = ledger.with_ancestors(map(bytes.fromhex, set(flow.base.split("+")) - {"root"}))
        newest = sorted(past, key=lambda node: (ledger.headers[node].generation, node))[-6:]
        return self.random.choice(["root", *(node.hex() for node in newest)])

    def assign(self, flow: Flow) -> None:
        flow.update({self.random.choice(("x", "y", ("tree", "p"), ("tree", "q"))): self._value()})

    def assign_typed(self, flow: Flow) -> None:
        fields = {"id": self._value(), "wait": timedelta(self._serial), "seen": frozenset({self._serial})}
        flow.update({self.random.choice(("x", ("tree", "p"))): TypedValue("Goal", fields)})

    def retry(self, flow: Flow) -> None:
        """Twice at once, and with so few keys also later, after whatever has happened to the device."""
        amount = self.random.randint(1, 3)
        first, again = (flow.update({"n": Increment(amount)}, key=f"order {amount}") for _ in range(2))
        if again != first:
            self.sim.internal.ledger.violate(COUNTERS, f"node {first[:12]} was written again under its key")

    def count(self, flow: Flow) -> None:
        flow.update({"n": Increment(self.random.randint(1, 99)), "f": Increment(self.random.random())})

    def append(self, flow: Flow) -> None:
        flow.update({"log": Append(*(f"{self._serial}.{n}" for n in range(self.random.randint(1, 3))))})

    def route(self, flow: Flow) -> None:
        state, random = flow.get(flow.base), self.random
        route, stops = state.get("route"), [f"stop {self._serial}.{n}" for n in range(3)]
        changes: list[Any] = [stops, Append(*stops[:2])]
        if type(route) is list and route:
            index, to = random.randrange(len(route)), random.randrange(len(route))
            changes += [Insert(index, stops[0]), Remove(index), Move(index, to), Move(0, to)] * 3
        with suppress(*[InvalidValue] * (("route",) in state.conflicts or type(route) is not list)):
            flow.update({"route": random.choice(changes)})

    def tag(self, flow: Flow) -> None:
        flow.update({"tags": self.random.choice((Add, Add, Discard))(self.random.randrange(3))})

    def edit(self, flow: Flow) -> None:
        text = flow.get(flow.base).get("notes") or ""
        at = self.random.choice((len(text), self.random.randint(0, len(text))))
        added = self.random.choice((f"é{self._serial}", f" é{self._serial} ", " done\n"))
        flow.update({"notes": Text(text[:at] + added + text[at + self.random.randrange(3) :])})

    def combine(self, flow: Flow) -> None:
        """Stock, progress and a map. The stock keeps to one flow, since it stops most rewinds."""
        random, host, state = self.random, flow.internal.host, flow.get(flow.base)
        stages, me = ("open", "claimed", "done"), host.store.author_name(host.signer.key)
        other = random.choice([name for name in self.sim.devices if name != me])
        delta: dict[str, Any] = {"stage": Advance(random.choice(stages), stages), "best": Max(random.randrange(99))}
        delta["least"] = Min(random.random())
        patch = Patch(random.choice((random.randrange(3), (..., random.randrange(3)))), random.randrange(3))
        delta["map"] = patch if hasattr(state.get("map"), "shape") else numpy.zeros((3, 3), "u1")
        flow.update(delta)
        if flow.name == FLOWS[1]:
            for change in Allot({me: random.randrange(3), other: 1}), Spend(random.randrange(3)), Give(1, other):
                with suppress(InsufficientShare):
                    flow.update({"stock": change})

    def reset(self, flow: Flow) -> None:
        key, value = self.random.choice((("n", 0), ("log", []), ("tags", set()), ("x", Atomic({"k": self._serial}))))
        flow.update({key: value})

    def delete(self, flow: Flow) -> None:
        flow.update({self.random.choice(("x", "n", "log", "tree", "notes", ("tree", "p"), "map", "stock")): DELETE})

    def reshape(self, flow: Flow) -> None:
        flow.update({self.random.choice(("tree", "y")): {self.random.choice("pq"): self._value(), "r": {"s": 1}}})

    def attach(self, flow: Flow) -> None:
        size = self.random.choice((17_000, 40_000, 70_000, 70_000, 70_000, 170_000))
        flow.update({"blob": Random(self._serial % 3).randbytes(size)})

    def write_on_the_past(self, flow: Flow) -> None:
        flow.update(self._past(flow), {"x": self._value()})

    def rewind(self, flow: Flow) -> None:
        try:
            flow.rewind(self._past(flow))
        except UsageError as error:
            if not any(cause in str(error) for cause in ("the stock at", "the share at", "is in conflict there")):
                raise

    def resolve(self, flow: Flow) -> None:
        start_s = self.sim.now
        for path, sides in list(flow.get().conflicts.items())[:1]:
            self._retyped = self._retyped or self.random.random() < 0.3
            try:
                flow.resolve(path, 0 if self._retyped else self.random.choice)
            except UsageError:
                # While a tensor is fetched the conflict can end, and one that was missing can prove equal.
                if self.sim.now == start_s and path != ("stock",) and not is_unreadable([side.value for side in sides]):
                    raise

    def branch(self, flow: Flow) -> None:
        if "plan" in flow.branches() and self.random.random() < 0.5:
            flow.merge("plan")
        else:
            self.random.choice((self.assign, self.count, self.append, self.rewind))(flow.branch("plan"))

    def write_secret(self, flow: Flow) -> None:
        """Write a text that will be erased, in one of the places where one can hide."""
        random = self.random
        secret = f"{random.getrandbits(48):012x}@example.com"
        self._secrets.append((flow.name, secret))
        padding = random.randbytes(9000).hex() * (random.random() < 0.3)
        notes = flow.get(flow.base).get("notes") or ""
        deltas: list[dict[Any, Any]] = [
            {"x": f"{secret}{padding}", "y": self._value()},
            {("people", secret): self._serial},
            {"log": Append(f"{self._serial}.0", secret)},
            {"tags": Add(secret)},
            {"x": TypedValue("Person", {"email": secret})},
            {"notes": Text(f"{notes} {secret}")},
            {"tree": {"p": secret, "q": self._value()}},
        ]
        flow.update(random.choice(deltas), meta={"asked by": secret} if random.random() < 0.2 else None)

    def erase(self) -> None:
        sim, random, name = self.sim, self.random, self._faults.host()
        if self._secrets and sim.is_up(name):
            flow, secret = random.choice(self._secrets)
            if random.random() < 0.25:
                sim.crash(name, down_s=random.uniform(0, 3), boundary=random.randrange(3))
            with suppress(DiskFull, Evicted, Revoked):
                if flow in sim[name].flows():
                    path = random.choice(("x", "tree", ("tree", "p"), "log", "n", "notes", "people", "blob", "route"))
                    ways: list[dict[str, Any]] = [
                        *[{"text": secret}] * 7,
                        {"path": path},
                        {"path": path},
                        {"everything": True},
                    ]
                    sim[name].flow(flow).erase(**random.choice(ways))

    def compact(self) -> None:
        sim, random, name = self.sim, self.random, self._faults.device()
        if sim.is_up(name):
            for flow in self._flows * (random.random() < 0.7):
                self._handles.pop((name, flow), None)  # or the flow would count as in use
            if random.random() < 0.35:
                sim.crash(name, down_s=random.uniform(0, 3), boundary=random.randrange(6))
            with suppress(DiskFull):
                sim[name].compact(random.choice((None, 0, 0)), idle_s=random.choice((0, 0, 3600)))


_OPERATIONS = (
    *("append", "tag", "edit", "reset", "delete", "reshape", "attach"),
    *("write_on_the_past", "rewind", "resolve", "branch", "route", "route", "retry", "assign_typed", "combine"),
)
_COMBINATIONS = ("secrets_and_erasures", "tensors_and_compaction", "a_site_without_the_cloud", "a_revoked_key_erases")
