"""All that one simulation consists of: its clock, broker, machines and ledger."""

from __future__ import annotations

import os
import resource
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random

from ...cloud import Aggregator
from ...edge import Replica
from ...proto.errors import UsageError
from ...proto.names import is_name
from ...sync.environment import Tuning
from ..files import suggest
from ..ledger.record import CLOUD, Ledger
from ..scheduler import Event, Scheduler
from .hosts import CloudHost, DeviceHost, Host
from .network import Broker
from .wires import DOWN, UP, Conditions

MAX_DEVICES = 1000


def check_device_names(names: Sequence[str]) -> None:
    if len(names) > MAX_DEVICES:
        raise UsageError(f"a simulation has at most {MAX_DEVICES} devices")
    for name, times in Counter(map(repr, names)).items():
        if times > 1:
            raise UsageError(f"two devices are named {name}")
    for name in names:
        if name == CLOUD or not is_name(name):
            raise UsageError(f"{name!r:.60} cannot name a device: use 1 to 256 bytes of text, other than {CLOUD!r}")


class World:
    def __init__(self, seed: int, live: bool, tuning: Tuning, on_delivery: Callable[[World, str], None]) -> None:
        self.seed = seed
        self.live = live
        self.scheduler = Scheduler()
        self.broker = Broker(
            self.scheduler,
            seed,
            tuning,
            lambda name: self.hosts[name].note_state(),
            lambda name: on_delivery(self, name),
        )
        self.ledger = Ledger(self.scheduler, self.broker.faults, lambda name, event: self.hosts[name].note(event))
        self.hosts: dict[str, Host] = {}
        self.conditions = Conditions()
        self.flapping: dict[str, Event] = {}
        self.active_faults: dict[tuple[str, str], list[Callable[[], object]]] = {}
        """The faults of a scenario file that are under way, by the part that they affect and its machine."""
        self.results: dict[str, str] = {}
        """A scenario's own invariants, each with what it measured."""
        self.plans = 0
        """Raising it cancels all that is planned."""
        self.faults_ended_s: float | None = None
        self.closed = False
        self.faults = self.broker.faults
        self.root = Path(tempfile.mkdtemp(prefix="flowstate-simulation-", dir=_fast_folder()))
        self.archive = self.root / "archive"
        self.archive.mkdir()
        self._delete_folders = weakref.finalize(self, shutil.rmtree, self.root, ignore_errors=True)
        self.cloud = self.hosts[CLOUD] = CloudHost(CLOUD, self.root / CLOUD, seed, self.broker, self.ledger)

    def close(self) -> None:
        self.closed = True
        try:
            for host in self.hosts.values():
                host.stop()
        finally:
            self._delete_folders()

    @property
    def now(self) -> float:
        return self.scheduler.now

    @property
    def devices(self) -> list[str]:
        return [name for name in self.hosts if name != CLOUD]

    @property
    def aggregator(self) -> Aggregator:
        if not self.host(CLOUD).up or self.cloud.aggregator is None:
            raise UsageError("the aggregator is down; let time pass until it has rebooted")
        return self.cloud.aggregator

    def replica(self, name: str) -> Replica:
        host = self.device(name)
        if not host.up or host.replica is None:
            raise UsageError(f"{name} is down; let time pass until it has rebooted")
        return host.replica

    def host(self, name: str) -> Host:
        if self.closed:
            raise UsageError("the simulation is closed")
        if name not in self.hosts:
            raise UsageError(f"the simulation has no machine {name!r}; {suggest(str(name), self.hosts)}")
        return self.hosts[name]

    def device(self, name: str) -> DeviceHost:
        host = self.host(name)
        if not isinstance(host, DeviceHost):
            raise UsageError("this applies to devices, and not to the aggregator")
        return host

    def new_device(self, name: str) -> DeviceHost:
        check_device_names([*self.devices, name])
        _allow_open_files(len(self.hosts) + 1)
        folder = self.root / f"device-{len(self.hosts)}"  # a name is users' text, and no path
        host = self.hosts[name] = DeviceHost(name, folder, self.seed, self.broker, self.ledger, live=self.live)
        host.port.wire.conditions = self.conditions
        return host

    def first_boot(self, host: Host, encrypted: bool) -> None:
        if encrypted:
            host.secret = Random(f"{self.seed} secret {host.name}").randbytes(32)
            self.faults[f"encrypted folder, {host.role}"] += 1
        host.boot()

    def plan(self, time_s: float, action: Callable[[], object]) -> None:
        if not callable(action):
            raise UsageError(f"the action must be a function to call later, not {action!r:.60}")
        plans = self.plans
        self.scheduler.at(time_s, lambda: self.plans == plans and action())

    def bytes_sent(self, name: str) -> int:
        return self._bytes(name, UP, DOWN)

    def bytes_received(self, name: str) -> int:
        return self._bytes(name, DOWN, UP)

    def _bytes(self, name: str, of_device: str, of_cloud: str) -> int:
        if self.host(name) is self.cloud:
            return self.broker.aggregator_bytes[of_cloud]
        return self.device(name).port.wire.bytes[of_device]


def _allow_open_files(machines: int) -> None:
    """Each machine keeps five files open, and the usual soft limits are 256 and 1,024."""
    wanted, (soft, hard) = 5 * machines + 128, resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        if hard != resource.RLIM_INFINITY and hard < wanted:
            raise UsageError(f"{machines} machines need {wanted} open files, and `ulimit -Hn` allows {hard}")
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _fast_folder() -> str | None:
    """Memory, where Linux offers enough of it and the user has not chosen a place."""
    if "TMPDIR" not in os.environ and os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 1 << 30:
        return "/dev/shm"
    return None
