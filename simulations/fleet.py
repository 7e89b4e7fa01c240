"""A fleet in virtual time: the production replicas and aggregator."""

from __future__ import annotations

import inspect
import logging
import math
import os
import resource
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, Self, cast

from ..cloud import Aggregator
from ..edge import Replica
from ..proto.errors import UsageError
from ..proto.names import is_name
from ..sync.environment import Tuning
from .checks import invariants
from .checks.settling import settle
from .files import suggest
from .ledger.record import CLOUD, Ledger
from .scheduler import Event, Scheduler
from .violations import BrokenInvariant
from .world.hosts import CloudHost, DeviceHost, Host
from .world.network import Broker
from .world.wires import DOWN, UP, Conditions

MAX_DEVICES = 1000
_REPLICA_OPTIONS = ("quota_bytes", "uplink_bytes_per_s", "redact", "checkpoint_threshold", "checkpoint_embedder")


def check_device_names(names: Sequence[str]) -> None:
    if len(names) > MAX_DEVICES:
        raise UsageError(f"a simulation has at most {MAX_DEVICES} devices")
    for name, times in Counter(map(repr, names)).items():
        if times > 1:
            raise UsageError(f"two devices are named {name}")
    for name in names:
        if name == CLOUD or not is_name(name):
            raise UsageError(f"{name!r:.60} cannot name a device: use 1 to 256 bytes of text, other than {CLOUD!r}")


def check_seconds(name: str, value: float, least: float = 0, endless: bool = False) -> float:
    if not isinstance(value, int | float) or not value >= least or (value == math.inf and not endless):
        raise UsageError(f"{name} must be a number of seconds, {least:g} or more, not {value!r}")
    return value


class Fleet:
    def __init__(
        self,
        devices: Iterable[str] = ("a", "b"),
        seed: int = 1,
        *,
        live: bool = True,
        encrypted: Iterable[str] = (),
        may_erase: Iterable[str] = (),
        tuning: Tuning | None = None,
    ) -> None:
        if any(isinstance(one, str) for one in (devices, encrypted, may_erase)) or type(seed) is not int:
            raise UsageError("devices, encrypted and may_erase must be lists of names, and seed a whole number")
        names, encrypted, may_erase = list(devices), list(encrypted), list(may_erase)
        check_device_names(names)
        for name in (*encrypted, *may_erase):
            if name not in (CLOUD, *names):
                raise UsageError(f"the simulation has no machine {name!r}; {suggest(str(name), [CLOUD, *names])}")
        self.seed = seed
        self.random = Random(f"{seed} scenario")
        """For your own random choices, so that the seed repeats them too."""
        self._live = live
        self._scheduler = Scheduler()
        self._broker = Broker(self._scheduler, seed, tuning or Tuning())
        self._ledger = Ledger(self._scheduler, self._broker.faults)
        self._hosts: dict[str, Host] = {}
        self._conditions = Conditions()
        self._flapping: dict[str, Event] = {}
        self._lasting: dict[tuple[str, str], list[Callable[[], object]]] = {}
        """The faults of a scenario file that are under way, by the part that they strike and its machine."""
        self._plans = 0
        """Raising it cancels all that is planned."""
        self._mended_s: float | None = None
        self._closed = False
        self._ledger.note = lambda name, event: self._hosts[name].note(event)
        self._broker.on_change = lambda name: self._hosts[name].note_state()
        self._broker.on_delivery = lambda name: invariants.check_delivery(self._device(name), self._ledger, self.now)
        # Faults cause warnings by the thousand. They still reach any handler that the user has set up.
        self._muffler = logging.NullHandler()
        logging.getLogger("flowstate").addHandler(self._muffler)
        self._root = Path(tempfile.mkdtemp(prefix="flowstate-simulation-", dir=_fast_folder()))
        self._delete_folders = weakref.finalize(self, shutil.rmtree, self._root, ignore_errors=True)
        try:
            self._cloud = self._hosts[CLOUD] = CloudHost(CLOUD, self._root / CLOUD, seed, self._broker, self._ledger)
            self._first_boot(self._cloud, CLOUD in encrypted)
            self._enrol(names, encrypted, may_erase)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop every machine and delete its folder."""
        self._closed = True
        try:
            for host in self._hosts.values():
                host.stop()
        finally:
            logging.getLogger("flowstate").removeHandler(self._muffler)
            self._delete_folders()

    # The fleet

    def __getitem__(self, name: str) -> Replica:
        """The device's replica. After a crash or a restore it is a new object, so ask again."""
        if name == CLOUD:
            return self.cloud  # type: ignore[return-value]
        host = self._device(name)
        if not host.up or host.replica is None:
            raise UsageError(f"{name} is down; let time pass until it has rebooted")
        return host.replica

    @property
    def cloud(self) -> Aggregator:
        if not self._host(CLOUD).up or self._cloud.aggregator is None:
            raise UsageError("the aggregator is down; let time pass until it has rebooted")
        return self._cloud.aggregator

    @property
    def devices(self) -> list[str]:
        return [name for name in self._hosts if name != CLOUD]

    @property
    def faults(self) -> Counter[str]:
        """How often each fault has really occurred, as opposed to being possible."""
        return self._broker.faults

    def is_up(self, name: str) -> bool:
        return self._host(name).up

    def folder(self, name: str) -> Path:
        return self._host(name).folder

    def bytes_sent(self, name: str) -> int:
        return self._bytes(name, UP, DOWN)

    def bytes_received(self, name: str) -> int:
        return self._bytes(name, DOWN, UP)

    def add_device(
        self,
        name: str,
        *,
        allow: Sequence[str] = ("*",),
        join: bool = True,
        encrypted: bool = False,
        may_erase: bool = False,
    ) -> Replica:
        """A new device. Joining takes virtual time, and raises if the aggregator cannot be reached."""
        host = self._new_device(name)
        self._first_boot(host, encrypted)
        if join:
            self[name].join(self.cloud.invite(allow=tuple(allow), may_erase=may_erase), name=name)
            self.set_live(name, host.live)
        return self[name]

    def set_live(self, name: str, live: bool) -> None:
        """Whether the device syncs in the background, now and after each reboot."""
        host = self._device(name)
        host.live = live
        if host.up:
            self[name].start_sync(peers=host.peers) if live else self[name].stop_sync()

    def reopen(self, name: str, **options: Any) -> Replica:
        """Restart the device with these arguments of `Replica`, such as `quota_bytes`. They last through reboots."""
        host = self._device(name)
        for key in options.keys() - _REPLICA_OPTIONS:
            raise UsageError(f"a simulated replica has no option {key!r}; {suggest(key, _REPLICA_OPTIONS)}")
        if self._scheduler.task is not None:
            raise UsageError("an agent cannot restart a machine; schedule that with `at`")
        Replica(":memory:", **options).close()  # a bad value is refused before anything stops
        host.options = options
        host.boot()
        return self[name]

    # Time

    @property
    def now(self) -> float:
        """Seconds of virtual time since the fleet was enrolled."""
        return self._scheduler.now

    def run(self, seconds: float) -> None:
        """Let virtual time pass. In an agent, this is how to sleep."""
        self._host(CLOUD)
        self._scheduler.run(check_seconds("seconds", seconds))

    def settle(self, timeout: float = 3600) -> None:
        """Run until all that can sync has. Raises BrokenInvariant if that is not over in `timeout` seconds."""
        self._host(CLOUD)
        if not settle(self, check_seconds("timeout", timeout)):
            raise BrokenInvariant(self.seed, self._ledger.violations)

    def at(self, time_s: float, action: Callable[[], object]) -> None:
        """Call `action()` at that virtual time, or at once when time next runs if it has passed."""
        self._plan(check_seconds("time_s", time_s), action)

    def every(
        self, period_s: float, action: Callable[[], object], *, start_s: float | None = None, until_s: float = math.inf
    ) -> None:
        """Call `action()` again and again, first at `start_s` or after one period."""

        def tick(time_s: float) -> None:
            schedule(time_s + period_s)
            action()

        def schedule(time_s: float) -> None:
            if time_s <= until_s:
                self._plan(time_s, partial(tick, time_s))

        check_seconds("period_s", period_s, 0.001)
        schedule(self.now + period_s if start_s is None else max(self.now, check_seconds("start_s", start_s)))

    def spawn(self, name: str, agent: Callable[[Replica], object]) -> None:
        """Run `agent(replica)` on a device, beside the others. A crash ends it, and the reboot starts it again.

        It waits in the simulation's `run` or the replica's `sync`, or as a generator by yielding seconds.
        """
        if inspect.iscoroutinefunction(agent) or inspect.isasyncgenfunction(agent):
            raise UsageError("an agent must be a plain function or a generator: asyncio does not run in virtual time")

        def run(replica: Replica) -> None:
            steps = agent(replica)
            if inspect.isgenerator(steps):
                for seconds in steps:
                    self.run(cast(float, seconds))

        self._device(name).spawn(run)

    def _host(self, name: str) -> Host:
        if self._closed:
            raise UsageError("the simulation is closed")
        if name not in self._hosts:
            raise UsageError(f"the simulation has no machine {name!r}; {suggest(str(name), self._hosts)}")
        return self._hosts[name]

    def _device(self, name: str) -> DeviceHost:
        host = self._host(name)
        if not isinstance(host, DeviceHost):
            raise UsageError("this applies to devices, and not to the aggregator")
        return host

    def _new_device(self, name: str) -> DeviceHost:
        check_device_names([*self.devices, name])
        _allow_open_files(len(self._hosts) + 1)
        folder = self._root / f"device-{len(self._hosts)}"  # a name is users' text, and no path
        host = self._hosts[name] = DeviceHost(name, folder, self.seed, self._broker, self._ledger, live=self._live)
        host.port.wire.conditions = self._conditions
        return host

    def _first_boot(self, host: Host, encrypted: bool) -> None:
        if encrypted:
            host.secret = Random(f"{self.seed} secret {host.name}").randbytes(32)
            self.faults[f"encrypted folder, {host.role}"] += 1
        host.boot()

    def _enrol(self, names: list[str], encrypted: list[str], may_erase: list[str]) -> None:
        """Enrolment takes a round trip each, and ends just before time 0."""
        self._scheduler.now = -1.0 - len(names)
        rights = sorted({name in may_erase for name in names})
        tokens = {right: self.cloud.invite(uses=len(names), may_erase=right) for right in rights}
        for name in names:
            self._first_boot(self._new_device(name), name in encrypted)
            self[name].join(tokens[name in may_erase], name=name)
        self._scheduler.run(-self.now)
        assert self.now == 0
        for name in names:
            self.set_live(name, self._live)
        for host in self._hosts.values():
            host.timeline[:] = [(0.0, "connected")]

    def _plan(self, time_s: float, action: Callable[[], object]) -> None:
        if not callable(action):
            raise UsageError(f"the action must be a function to call later, not {action!r:.60}")
        plans = self._plans
        self._scheduler.at(time_s, lambda: self._plans == plans and action())

    def _bytes(self, name: str, of_device: str, of_cloud: str) -> int:
        if self._host(name) is self._cloud:
            return self._broker.aggregator_bytes[of_cloud]
        return self._device(name).port.wire.bytes[of_device]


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
