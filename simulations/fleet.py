"""A fleet in virtual time: the production replicas and aggregator."""

from __future__ import annotations

import inspect
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, Self, cast

from ..cloud import Aggregator
from ..edge import Replica
from ..proto.errors import UsageError
from ..sync.environment import Tuning
from .checks import invariants
from .checks.settling import settle
from .files import suggest
from .ledger.record import CLOUD
from .violations import BrokenInvariant
from .world.world import World, check_device_names

_REPLICA_OPTIONS = (
    "quota_bytes",
    "uplink_bytes_per_s",
    "redact",
    "types",
    "checkpoint_threshold",
    "checkpoint_embedder",
)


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
        self.internal = World(seed, live, tuning or Tuning(), _check_delivery)
        """For the checks and the scenarios. It is no part of the API."""
        # Faults cause warnings by the thousand. They still reach any handler that the user has set up.
        self._null_handler = logging.NullHandler()
        logging.getLogger("flowstate").addHandler(self._null_handler)
        try:
            self.internal.first_boot(self.internal.cloud, CLOUD in encrypted)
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
        try:
            self.internal.close()
        finally:
            logging.getLogger("flowstate").removeHandler(self._null_handler)

    # The fleet

    def __getitem__(self, name: str) -> Replica:
        """The device's replica. After a crash or a restore it is a new object, so ask again."""
        if name == CLOUD:
            return self.cloud  # type: ignore[return-value]
        return self.internal.replica(name)

    @property
    def cloud(self) -> Aggregator:
        return self.internal.aggregator

    @property
    def devices(self) -> list[str]:
        return self.internal.devices

    @property
    def faults(self) -> Counter[str]:
        """How often each fault has really occurred, as opposed to being possible."""
        return self.internal.broker.faults

    def is_up(self, name: str) -> bool:
        return self.internal.host(name).up

    def folder(self, name: str) -> Path:
        return self.internal.host(name).folder

    def bytes_sent(self, name: str) -> int:
        return self.internal.bytes_sent(name)

    def bytes_received(self, name: str) -> int:
        return self.internal.bytes_received(name)

    def add_device(
        self,
        name: str,
        *,
        allow: Sequence[str] | None = None,
        read: Sequence[str] = (),
        join: bool = True,
        encrypted: bool = False,
        may_erase: bool = False,
    ) -> Replica:
        """A new device. Joining takes virtual time, and raises if the aggregator cannot be reached."""
        host = self.internal.new_device(name)
        self.internal.first_boot(host, encrypted)
        if join:
            self[name].join(self.cloud.invite(allow, read=read, may_erase=may_erase), name=name)
            self.set_live(name, host.live)
        return self[name]

    def set_live(self, name: str, live: bool) -> None:
        """Whether the device syncs in the background, now and after each reboot."""
        host = self.internal.device(name)
        host.live = live
        if host.up:
            self[name].start_sync(peers=host.peers) if live else self[name].stop_sync()

    def reopen(self, name: str, **options: Any) -> Replica:
        """Restart the device with these arguments of `Replica`, such as `quota_bytes`. They last through reboots."""
        host = self.internal.device(name)
        for key in options.keys() - _REPLICA_OPTIONS:
            raise UsageError(f"a simulated replica has no option {key!r}; {suggest(key, _REPLICA_OPTIONS)}")
        if self.internal.scheduler.task is not None:
            raise UsageError("an agent cannot restart a machine; schedule that with `at`")
        Replica(":memory:", **options).close()  # a bad value is refused before anything stops
        host.options = options
        host.boot()
        return self[name]

    # Time

    @property
    def now(self) -> float:
        """Seconds of virtual time since the fleet was enrolled."""
        return self.internal.scheduler.now

    def run(self, seconds: float) -> None:
        """Let virtual time pass. In an agent, this is how to sleep."""
        self.internal.host(CLOUD)
        self.internal.scheduler.run(check_seconds("seconds", seconds))

    def settle(self, timeout: float = 3600) -> None:
        """Run until all that can sync has. Raises BrokenInvariant if that is not over in `timeout` seconds."""
        self.internal.host(CLOUD)
        if not settle(self.internal, check_seconds("timeout", timeout)):
            raise BrokenInvariant(self.seed, self.internal.ledger.violations)

    def at(self, time_s: float, action: Callable[[], object]) -> None:
        """Call `action()` at that virtual time, or at once when time next runs if it has passed."""
        self.internal.plan(check_seconds("time_s", time_s), action)

    def every(
        self, period_s: float, action: Callable[[], object], *, start_s: float | None = None, until_s: float = math.inf
    ) -> None:
        """Call `action()` again and again, first at `start_s` or after one period."""

        def tick(time_s: float) -> None:
            schedule(time_s + period_s)
            action()

        def schedule(time_s: float) -> None:
            if time_s <= until_s:
                self.internal.plan(time_s, partial(tick, time_s))

        check_seconds("period_s", period_s, 0.001)
        schedule(self.now + period_s if start_s is None else max(self.now, check_seconds("start_s", start_s)))

    def spawn(self, name: str, agent: Callable[[Any], object]) -> None:
        """Run `agent(replica)` on a device, or `agent(aggregator)` on "cloud". After a crash it starts again.

        It waits in the simulation's `run`, in `sync` or `changes`, or as a generator by yielding seconds.
        """
        if inspect.iscoroutinefunction(agent) or inspect.isasyncgenfunction(agent):
            raise UsageError("an agent must be a plain function or a generator: asyncio does not run in virtual time")

        def run(program: object) -> None:
            steps = agent(program)
            if inspect.isgenerator(steps):
                for seconds in steps:
                    self.run(cast(float, seconds))

        self.internal.host(name).spawn(run)

    def _enrol(self, names: list[str], encrypted: list[str], may_erase: list[str]) -> None:
        """Enrolment takes a round trip each, and ends just before time 0."""
        self.internal.scheduler.now = -1.0 - len(names)
        rights = sorted({name in may_erase for name in names})
        tokens = {right: self.cloud.invite(uses=len(names), may_erase=right) for right in rights}
        for name in names:
            self.internal.first_boot(self.internal.new_device(name), name in encrypted)
            self[name].join(tokens[name in may_erase], name=name)
        self.internal.scheduler.run(-self.now)
        assert self.now == 0
        for name in names:
            self.set_live(name, self.internal.live)
        for host in self.internal.hosts.values():
            host.timeline[:] = [(0.0, "connected")]


def _check_delivery(world: World, name: str) -> None:
    invariants.check_delivery(world.device(name), world.ledger, world.now)
