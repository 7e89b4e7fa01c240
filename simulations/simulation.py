"""`Simulation`: the faults that can be injected into a fleet, and the final check."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from ..proto.errors import DiskFull, UsageError
from .checks import invariants
from .checks.one_value import check_states
from .checks.settling import settle
from .files import suggest
from .fleet import Fleet, check_seconds
from .ledger.record import CLOUD
from .observing import certified_keys, without_classes
from .report.outcome import Report, build_report
from .report.units import show_time
from .violations import BrokenInvariant
from .world.hosts import DATABASE, Backup, DeviceHost, Host
from .world.traces import Trace, read_trace
from .world.wires import Conditions

MAX_CLOCK_OFFSET_S = 1000 * 365 * 86400.0
_RETRY_S = 2.0


class Simulation(Fleet):
    """Enrolled devices and an aggregator named "cloud". Nothing moves between them until virtual time runs.

    With `live`, each device syncs in the background; without, only when its `sync` is called. A method that takes
    `*names` applies to every device when it is given none. Use a simulation from one thread.
    """

    # Faults of the network

    def partition(self, *groups: Iterable[str]) -> None:
        """Split the fleet: a machine reaches only those in its group. Devices in no group stay as they are.

        A group without "cloud" is a site that has kept its broker. A device that is alone there has lost its link.
        """
        if any(isinstance(group, str) for group in groups):
            raise UsageError('each group must be a list of names, as in partition(["a"], ["b", "cloud"])')
        sides = [[self.internal.host(name).name for name in group] for group in groups]
        if len({name for side in sides for name in side}) != sum(len(set(side)) for side in sides):
            raise UsageError("a name is in two groups of the partition")
        for side in sides:
            names = [name for name in dict.fromkeys(side) if name != CLOUD]
            if CLOUD not in side and len(names) == 1:
                self.cut(names[0])
                continue
            site = self.internal.broker.new_site() if names and CLOUD not in side else None
            for name in names:
                self.heal(name)
                if site:
                    self.internal.broker.move(name, site)

    def cut(self, name: str, *, direction: str = "both") -> None:
        """Silently drop what the device's link carries: "both" ways, only "up" to the aggregator, or only "down"."""
        self._stop_flapping(name)
        self.internal.broker.cut(name, direction)
        self.faults["link cut" if direction == "both" else "link cut one way"] += 1

    def heal(self, *names: str) -> None:
        """End cuts, flapping and partitions."""
        for name in names or self.devices:
            self._stop_flapping(name)
            self.internal.broker.heal(name)

    def flap(self, name: str, *, up_s: float, down_s: float) -> None:
        """Take the link down and up, for random times around these, until it is healed."""
        spans = {True: check_seconds("down_s", down_s, 0.01), False: check_seconds("up_s", up_s, 0.01)}
        random = Random(f"{self.seed} flap {name} {self.now}")

        def turn(down: bool) -> None:
            self.faults["link flapped"] += down
            self.internal.broker.cut(name) if down else self.internal.broker.unblock(name)
            self.internal.flapping[name] = self.internal.scheduler.after(
                spans[down] * (0.5 + random.random()), lambda: turn(not down)
            )

        self._stop_flapping(name)
        turn(True)

    def cascade(self, *names: str, gap_s: float, for_s: float) -> None:
        """Cut the links one by one, `gap_s` apart; `for_s` after the last, heal them as slowly in a random order."""
        for name, from_s, until_s in cascade_times(self, names or self.devices, gap_s, for_s):
            self.internal.plan(from_s, partial(self.cut, name))
            if until_s < math.inf:
                self.internal.plan(until_s, partial(self.heal, name))

    def shape(self, *names: str, **conditions: float) -> None:
        """Set any of loss, duplication, reordering and corruption (chances), delay_s and bandwidth_kbps."""
        for key in conditions.keys() - vars(self.internal.conditions).keys():
            raise UsageError(f"a link has no condition {key!r}; {suggest(key, vars(self.internal.conditions))}")
        changed = replace(self.internal.conditions, **conditions)
        if not names:
            self.internal.conditions = changed
        for host in [self.internal.device(name) for name in names or self.devices]:
            host.port.wire.conditions = replace(host.port.wire.conditions, **conditions)
            host.note_state()

    def conditions(self, name: str) -> Conditions:
        return self.internal.device(name).port.wire.conditions

    def replay(self, name: str, trace: str | os.PathLike[str] | Trace | None, *, start_s: float = 0) -> None:
        """Have the link follow a recorded CSV trace from `start_s` into it, in a loop. None ends that."""
        self.internal.device(name)
        recorded = trace if trace is None or isinstance(trace, Trace) else read_trace(Path(trace))
        self.internal.broker.replay(name, recorded, check_seconds("start_s", start_s))

    def stop_broker(self) -> None:
        self.faults["broker stopped"] += self.internal.broker.running
        self.internal.broker.stop()
        for host in self.internal.hosts.values():
            host.note_state()

    def start_broker(self) -> None:
        if not self.internal.broker.running:
            self.internal.broker.start()
            self.internal.cloud.note_state()
            self.internal.scheduler.after(1, self.internal.cloud.announce)

    # Faults of machines. Each takes a device's name or "cloud".

    def crash(self, name: str, *, down_s: float = 5, boundary: int | None = None) -> None:
        """Cut the power, now or at a commit: boundary 0 is just before the next, 1 just after it, and so on.

        A call that the crash interrupts raises Crashed.
        """
        host = self.internal.host(name)
        if boundary is not None and (type(boundary) is not int or boundary < 0):
            raise UsageError(f"boundary must be a whole number, 0 or more, not {boundary!r}")
        host.down_s = check_seconds("down_s", down_s, endless=True)
        if boundary is not None:
            host.disk.boundaries_left = boundary
        elif host.up:
            host.note("crash between commits")
            host.crash()

    def fill_disk(self, name: str) -> None:
        self.internal.host(name).disk.full = True
        self.internal.host(name).note_state()

    def free_disk(self, name: str) -> None:
        self.internal.host(name).disk.full = False
        self.internal.host(name).note_state()

    def set_clock(self, name: str, *, offset_s: float = 0, rate: float = 1) -> None:
        """Jump the wall clock to the true time plus `offset_s`, and let it run at `rate`: 0 freezes it."""
        if not abs(offset_s) <= MAX_CLOCK_OFFSET_S or not 0 <= rate <= 100:
            raise UsageError("a clock's offset must be within 1,000 years, and its rate from 0 to 100")
        self.internal.host(name).set_clock(offset_s, rate)
        if offset_s or rate != 1:
            shift = f"{show_time(abs(offset_s))} {'ahead' if offset_s > 0 else 'behind'}" * bool(offset_s)
            pace = "" if rate == 1 else f"at rate {rate:g}" if rate else "frozen"
            self.internal.host(name).note("clock upset", f"({', '.join(filter(None, [shift, pace]))})")

    def backup(self, name: str) -> Backup:
        return self.internal.host(name).backup()

    def restore(self, name: str, backup: Backup) -> None:
        """Replace the machine's folder with its backup, and reboot it."""
        host = self.internal.host(name)
        if backup.machine != name:
            raise UsageError(f"that is a backup of {backup.machine}, not of {name}; `clone` copies a device")
        if self.internal.scheduler.task is not None:
            raise UsageError("an agent cannot restore a machine; schedule that with `at`")
        host.note("restored from a backup")
        self._reinstall(host, backup)

    def empty_aggregator(self) -> None:
        """Delete the aggregator's database, keep its key, and reboot it."""
        files = {name: file for name, file in self.backup(CLOUD).files.items() if not name.startswith(DATABASE)}
        self.internal.cloud.note("database emptied")
        self._reinstall(self.internal.cloud, Backup(CLOUD, files))

    def clone(self, name: str, new_name: str) -> None:
        """Boot another machine from a copy of the device's folder. To the fleet both are the same device."""
        original = self.internal.device(name)
        host = self.internal.new_device(new_name)
        host.live, host.peers, host.secret, host.options = (
            original.live,
            original.peers,
            original.secret,
            original.options,
        )
        host.opened, host.patterns = set(original.opened), set(original.patterns)
        self.internal.ledger.wiped[new_name] |= self.internal.ledger.wiped[
            name
        ]  # what the original evicted, the copy lacks too
        host.note("cloned", f"from {name}")
        self._reinstall(host, original.backup())

    def go_rogue(self, name: str, rogue: bool = True) -> None:
        """Have a member abuse its key: it signs nonsense, forges others' nodes and forks its own history."""
        host = self.internal.device(name)
        if rogue:
            host.events.append((self.now, "went rogue"))
        host.set_rogue(rogue)

    # The operator

    def revoke(self, name: str) -> None:
        """Revoke the device's key, and so its clones': now, or as soon as the aggregator is able to."""
        self._operate(name, lambda key: self.cloud.revoke(key))

    def readmit(self, name: str) -> None:
        """Admit the revoked device's work that has reached the aggregator since. It too waits for the aggregator."""

        def readmit(key: str) -> None:
            if bytes.fromhex(key) in self.internal.ledger.revocations.revoked(CLOUD):
                self.cloud.readmit(key)

        self._operate(name, readmit)

    def _operate(self, name: str, action: Callable[[str], object]) -> None:
        key = self.internal.ledger.keys[self.internal.device(name).name].hex()
        with suppress(DiskFull):
            if self.internal.cloud.up and any(device.key == key for device in self.cloud.devices()):
                action(key)
                return
        self.internal.plan(self.now + _RETRY_S, partial(self._operate, name, action))

    # The final check

    def check(self) -> None:
        """End all agents, plans and faults, let the fleet settle, and raise BrokenInvariant unless all is well."""
        if self.internal.scheduler.task is not None:
            raise UsageError("check ends every agent, so an agent cannot call it")
        if any(self.internal.device(name).port.site for name in self.devices):
            self._end_faults(keep_sites=True)  # each must first converge by itself
            settle(self.internal, invariants.SETTLE_S)
        check_states(self.internal)
        self._end_faults()
        with without_classes(*(host.store for host in self.internal.hosts.values() if host.up)):
            invariants.check(self.internal)
        if self.internal.ledger.violations:
            raise BrokenInvariant(self.seed, self.internal.ledger.violations)

    def report(self, name: str = "simulation", story: str = "") -> Report:
        """What has happened so far. Call `check` first for a verdict on every invariant."""
        return build_report(self.internal, name, story)

    def _end_faults(self, keep_sites: bool = False) -> None:
        self.internal.faults_ended_s = self.now
        self.internal.plans += 1
        for name in self.devices:
            self._stop_flapping(name)
            self.internal.broker.unblock(name) if keep_sites else self.internal.broker.heal(name)
        self.shape(loss=0, duplication=0, reordering=0, corruption=0)
        self.start_broker()
        for name, host in self.internal.hosts.items():
            host.disk.boundaries_left = None
            self.free_disk(name)
            host.end_agents()
            if isinstance(host, DeviceHost):
                host.set_rogue(False)
                self.replay(name, None)
            if not host.up:
                host.boot()
            if isinstance(host, DeviceHost) and self[name].name is not None:
                self.set_live(name, True)

    def _reinstall(self, host: Host, backup: Backup) -> None:
        before = self.internal.ledger.nodes_of(host.name)
        host.install(backup)
        if host is self.internal.cloud:
            self.internal.ledger.restores.restored(before, certified_keys(host.folder / DATABASE))
        host.boot()

    def _stop_flapping(self, name: str) -> None:
        if self.internal.device(name).name in self.internal.flapping:
            self.internal.flapping.pop(name).cancel()


def cascade_times(sim: Simulation, names: Iterable[str], gap_s: float, for_s: float) -> list[tuple[str, float, float]]:
    """Each link, with the times of its cut and its repair."""
    order = [sim.internal.device(name).name for name in names]
    last_s = check_seconds("gap_s", gap_s) * (len(order) - 1) + check_seconds("for_s", for_s, endless=True)
    sim.faults["cascade of cuts"] += 1
    turns = {name: n for n, name in enumerate(sim.random.sample(order, len(order)))}
    return [(name, sim.now + n * gap_s, sim.now + last_s + turns[name] * gap_s) for n, name in enumerate(order)]
