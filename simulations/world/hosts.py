"""One simulated machine: a folder on a faulty disk, a clock, and the replica or aggregator that runs there."""

from __future__ import annotations

import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, cast

from ...proto.errors import DiskFull, Evicted, PeerError
from ...proto.names import FLEET_FLOW, is_name, matches
from ...sync.environment import Attachment, Environment
from ...sync.history.host import Host as FlowHost
from ...sync.storage.folder.key_file import load_secret, read_keys
from ...sync.storage.vault import Vault
from ..ledger.record import CLOUD, Ledger
from ..observing import Chunk, Nodes, held_chunks, held_nodes
from ..scheduler import Event, Task
from ..violations import ONLY_ITS_OWN
from .disks import Disk
from .instrumented import InstrumentedAggregator, InstrumentedReplica
from .network import Broker
from .rogue import Rogue

EPOCH_S = 1_767_225_600.0
"""What a true clock shows when a simulation starts: the first of January 2026."""
BROKER_URL = "nats://simulated.invalid:4222"
DATABASE = "flowstate.db"
_BOOT_RETRY_S = 5.0
_POLL_S = 0.1
_FREE_BYTES = 1 << 40
"""A run must not depend on the real disk's free space. A simulated disk is either this free or full."""
_RESTART_S = 59.0
"""An outage of the aggregator that must make no device hold the flows of others."""


@dataclass(frozen=True)
class Backup:
    """A machine's folder as it was at one instant. It is opaque: give it to `restore`."""

    machine: str
    files: dict[str, tuple[int, bytes]]


class Host:
    def __init__(self, name: str, folder: Path, seed: int, broker: Broker, ledger: Ledger) -> None:
        self.name, self.folder = name, folder
        self.role = "aggregator" if name == CLOUD else "device"
        self.up = False
        self.secret: bytes | None = None
        self.down_s = 0.0
        """How long the next crash keeps it off."""
        self.disk = Disk(broker.faults, self)
        self.timeline: list[tuple[float, str]] = []
        self.events: list[tuple[float, str]] = []
        self._broker, self._scheduler, self._ledger = broker, broker.scheduler, ledger
        self._random = Random(f"{seed} machine {name}")
        self._clock = EPOCH_S, 1.0
        self._next_step: Event | None = None
        self._boots = 0
        self._agents: list[Callable[[Any], object]] = []
        self._tasks: list[Task] = []
        self._wakers: list[Callable[[], None]] = []

    @property
    def store(self) -> FlowHost:
        raise NotImplementedError

    def vault(self) -> Vault:
        return self.store.database.vault

    def committing(self) -> None:
        """Only the aggregator acts on it."""

    def spawn(self, agent: Callable[[Any], object]) -> None:
        self._agents.append(agent)
        if self.up:
            self._launch(agent)

    def end_agents(self) -> None:
        self._agents.clear()
        self._kill_tasks()

    def _launch(self, agent: Callable[[Any], object]) -> None:
        program = self._program()

        def run() -> None:
            agent(program)
            self._agents.remove(agent)  # it is done, and a reboot does not run it again

        self._tasks.append(Task(self._scheduler, run))

    def _kill_tasks(self) -> None:
        while self._tasks:
            self._tasks.pop().kill()

    def set_clock(self, offset_s: float, rate: float) -> None:
        self._clock = EPOCH_S + offset_s + self._scheduler.now * (1 - rate), rate

    def clock(self) -> float:
        return self._clock[0] + self._scheduler.now * self._clock[1]

    def boot(self) -> None:
        self._plan(None)
        self._halt()
        self._boots += 1
        self.up = True
        try:
            self._start()
        except DiskFull:
            self.up = False
            self._plan(self._scheduler.after(_BOOT_RETRY_S, self.boot))
        self.note_state()

    def crash(self) -> None:
        """The code that was running is still on the stack, so the rest of the shutdown comes as an event."""
        self._cut_power()

        def halt() -> None:
            self._halt()
            self._plan(self._scheduler.after(self.down_s, self.boot) if self.down_s < float("inf") else None)

        self._plan(self._scheduler.after(0, halt))

    def stop(self) -> None:
        self._plan(None)
        self._halt()

    def backup(self) -> Backup:
        # Nothing else runs, so the files are consistent. SQLite rebuilds the shared memory.
        files = [path for path in sorted(self.folder.iterdir()) if path.is_file() and not path.name.endswith("-shm")]
        return Backup(self.name, {path.name: (path.stat().st_mode, path.read_bytes()) for path in files})

    def install(self, backup: Backup) -> None:
        self.stop()
        _, chunks = self._contents()
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        for name, (mode, data) in backup.files.items():
            (self.folder / name).write_bytes(data)
            (self.folder / name).chmod(mode)
        nodes, kept = self._contents()
        self._ledger.replaced(self.name, nodes, chunks - kept)

    def _contents(self) -> tuple[Nodes, set[Chunk]]:
        nothing = Nodes(set(), set(), set()), set[Chunk]()
        if not (self.folder / DATABASE).exists():
            return nothing
        with closing(sqlite3.connect(self.folder / DATABASE)) as connection:
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchall():
                return nothing
            vault = read_keys(next(self.folder.glob("*.key")), load_secret(self.secret)).vault()
            return held_nodes(connection.execute, vault), held_chunks(connection.execute)

    def note_state(self) -> None:
        state = "down" if not self.up else "disk full" if self.disk.full else self._link_state()
        if len(self.timeline) > 1 and self.timeline[-1][0] == self._scheduler.now:
            self.timeline.pop()  # it lasted no time
        if not self.timeline or self.timeline[-1][1] != state:
            if self.timeline and self.timeline[-1][1] != "connected":
                self._ledger.repaired()
            self.timeline.append((self._scheduler.now, state))

    def note(self, fault: str, detail: str = "") -> None:
        self._broker.faults[f"{fault}, {self.role}"] += 1
        self.events.append((self._scheduler.now, f"{fault} {detail}".strip()))

    def committed(self, added: list[tuple[bytes, bytes]], now: Nodes | None) -> None:
        if new := self._ledger.new_among(self.name, added, now):
            self._committed(new)
        if now:
            self._ledger.rearranged(self.name, now)

    def _committed(self, nodes: list[tuple[bytes, bytes]]) -> None:
        self._ledger.committed(self.name, nodes)
        self._defer(partial(self._check_erasures, [node for node, _ in nodes]))

    def _check_erasures(self, nodes: list[bytes]) -> None:
        ledger = self._ledger
        for flow in sorted({ledger.headers[node].flow for node in nodes}) if ledger.erasures.orders else ():
            with suppress(Evicted):  # the flow is being fetched again, and is checked in the end
                ledger.erasures.check_arrivals(self.name, self.store, flow, nodes)

    def _defer(self, callback: Callable[[], object], delay_s: float = 0) -> None:
        """Unless the machine loses power first."""
        boots = self._boots
        self._scheduler.after(delay_s, lambda: self.up and self._boots == boots and callback())

    def _environment(self) -> Environment:
        network = None if self.name == CLOUD else self._broker.network(self.name)
        return Environment(
            self.clock,
            self._random.randbytes,
            self.disk.connect,
            network,
            self._defer,
            lambda _: _FREE_BYTES,
            self._broker.tuning,
            partial(self._scheduler.run_until, wakers=self._wakers),
            lambda: self._scheduler.now,
        )

    def _plan(self, event: Event | None) -> None:
        if self._next_step:
            self._next_step.cancel()
        self._next_step = event

    def _cut_power(self) -> None:
        if self.up:
            self.up = False
            self.disk.cut_power()
            self._disconnect()
            self.note_state()

    def _halt(self) -> None:
        self._cut_power()
        self._close()
        self.disk.close()

    def _link_state(self) -> str:
        return "connected" if self._broker.running else "cut off"

    def _program(self) -> object:
        """What an agent is given."""
        raise NotImplementedError

    def _start(self) -> None:
        raise NotImplementedError

    def _disconnect(self) -> None:
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError


class DeviceHost(Host):
    def __init__(self, *arguments: Any, live: bool) -> None:
        super().__init__(*arguments)
        self.live, self.peers = live, True
        self.options: dict[str, Any] = {}
        self.opened: set[str] = {FLEET_FLOW}
        self.patterns: set[str] = set()
        """With `opened`, all that its programs have ever asked for."""
        self.in_touch_s = 0.0
        """When it last booted, or was seen to be in touch with the aggregator."""
        self.replica: InstrumentedReplica | None = None
        self._rogue: Attachment | None = None
        self._is_rogue = False
        self.port = self._broker.network(self.name)

    @property
    def store(self) -> FlowHost:
        assert self.replica is not None
        return self.replica.host

    def asked_for(self, flow: str) -> bool:
        return flow in self.opened or matches(flow, sorted(self.patterns))

    def note_asked(self, flows: list[str], patterns: list[str]) -> None:
        self.opened.update(filter(is_name, flows))
        self.patterns.update(patterns)

    def _committed(self, nodes: list[tuple[bytes, bytes]]) -> None:
        super()._committed(nodes)
        for flow in sorted({self._ledger.headers[node].flow for node, _ in nodes}):
            if not self.asked_for(flow):
                self._broker.faults["flow relayed by a hub"] += 1
                if (away_s := self._scheduler.now - self.in_touch_s) < _RESTART_S:
                    detail = f"{self.name} took {flow!r} after only {away_s:.1f} s without the aggregator"
                    self._ledger.violate(ONLY_ITS_OWN, detail)

    def set_rogue(self, rogue: bool) -> None:
        self._is_rogue = rogue
        if self._rogue:
            self._rogue.close()
        membership = self.replica.internal.syncer.known_membership if self.up and self.replica else None
        if rogue and membership:
            random, store = Random(self._random.random()), self.store
            machine = Rogue(
                store.signer,
                membership.fleet,
                membership.certificate.sealed,
                self._ledger,
                random,
                trust=lambda: store.trust.digest,
                peers=lambda: self._broker.links_beside(self.port),
            )
            self._rogue = self.port.attach(machine, BROKER_URL)

    def _program(self) -> object:
        return self.replica

    def _start(self) -> None:
        self.replica = InstrumentedReplica(
            self.folder, self, self._ledger, secret=self.secret, environment=self._environment(), **self.options
        )
        self.in_touch_s = self._scheduler.now
        if self.live and self.replica.name is not None:
            self.replica.start_sync(peers=self.peers)
        self.set_rogue(self._is_rogue)
        for agent in self._agents:
            self._launch(agent)

    def _disconnect(self) -> None:
        self.port.lose_power()

    def _close(self) -> None:
        self._kill_tasks()
        replica, self.replica = self.replica, None
        if replica:
            replica.close()

    def _link_state(self) -> str:
        wire = self.port.wire
        if wire.dead or not self._broker.running:
            return "cut off"
        rates = wire.conditions
        poor = rates.loss + rates.corruption >= 0.05 or rates.bandwidth_kbps < 100 or rates.delay_s >= 0.3
        return "one way" if wire.blocked else "peers only" if self.port.site else "poor link" if poor else "connected"


class CloudHost(Host):
    aggregator: InstrumentedAggregator | None = None
    _polling = True  # until it has started

    @property
    def store(self) -> FlowHost:
        assert self.aggregator is not None
        return self.aggregator.host

    def _program(self) -> object:
        return self.aggregator

    def _start(self) -> None:
        options: dict[str, Any] = {"durability": "normal", "secret": self.secret, "environment": self._environment()}
        if not self.folder.exists():
            self.aggregator = cast(
                InstrumentedAggregator, InstrumentedAggregator.create(self.folder, BROKER_URL, **options)
            )
        else:
            self.aggregator = InstrumentedAggregator(self.folder, **options)
        self.aggregator.report_to(self._ledger)
        self._broker.serve(self.aggregator.internal.subject, self._handle)
        self.announce()
        self._polling = False
        self._poll_soon()
        for agent in self._agents:
            self._launch(agent)

    def committing(self) -> None:
        self._poll_soon()
        for wake in self._wakers:
            wake()

    def _poll_soon(self) -> None:
        """The service polls all the time. A poll that follows no write and no notice finds nothing, and is left out."""
        if not self._polling:
            self._polling = True
            self._defer(self._poll, _POLL_S)

    def _poll(self) -> None:
        assert self.aggregator is not None
        self._polling = False
        for subject, data in self.aggregator.internal.poll():
            self._broker.publish(subject, data)
            self._poll_soon()

    def announce(self) -> None:
        for subject, data in self.aggregator.internal.announce() if self.up and self.aggregator else ():
            self._broker.publish(subject, data)

    def _handle(self, data: bytes) -> list[tuple[str, bytes]]:
        assert self.aggregator is not None
        try:
            return self.aggregator.answer(data)
        except PeerError:
            return []

    def _disconnect(self) -> None:
        if self.aggregator:
            self._broker.unserve(self.aggregator.internal.subject)

    def _close(self) -> None:
        self._kill_tasks()
        aggregator, self.aggregator = self.aggregator, None
        if aggregator:
            aggregator.close()
