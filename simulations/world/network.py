"""A broker in virtual time. It drives the production machines as the NATS transport does.

Each device has one wire to the broker, and the aggregator stands beside the broker. A partition puts devices on a site:
a leaf node whose hub is out of reach. Their connections stay up, and their messages reach only each other.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from random import Random
from typing import NamedTuple

from ...proto.errors import UsageError
from ...sync.environment import Machine, Tuning
from ...sync.protocol.device import DeviceSync
from ..scheduler import Crashed, Event, Scheduler
from .traces import Trace
from .wires import DIRECTIONS, DOWN, UP, Wire

WATCHDOG_S = 10.0
"""How long a dead wire goes unnoticed by a connection that sends nothing."""
MAX_RECONNECT_S = 2.0
TRANSFER_GRACE_S = 2.0
"""As on NATS, a request does not time out while a slow transfer is moving, nor for this long after."""

Handler = Callable[[bytes], Iterable[tuple[str, bytes]]]


class Site(NamedTuple):
    number: int
    noticed_s: float
    """When the leaf node notices that its hub is gone. Until then, requests vanish."""


class Broker:
    def __init__(
        self,
        scheduler: Scheduler,
        seed: int,
        tuning: Tuning,
        on_change: Callable[[str], None] = lambda name: None,
        on_delivery: Callable[[str], None] = lambda name: None,
    ) -> None:
        self.scheduler, self.tuning = scheduler, tuning
        self.faults: Counter[str] = Counter()
        self.running = True
        self.aggregator_bytes = {UP: 0, DOWN: 0}
        self.intercept: Callable[[str, str, bytes], bytes | None] | None = None
        """Sees (device, direction, message) before the wire does, and returns what to carry, or None to drop it."""
        self.on_change, self.on_delivery = on_change, on_delivery
        self._seed = seed
        self._ports: dict[str, Port] = {}
        self._handlers: dict[str, Handler] = {}
        self._subscribers: dict[str, list[Connection]] = {}
        self._trace_events: dict[str, Event] = {}

    def network(self, name: str) -> Port:
        if name not in self._ports:
            self._ports[name] = Port(self, name, Random(f"{self._seed} wire {name}"))
        return self._ports[name]

    def serve(self, subject: str, handle: Handler) -> None:
        self._handlers[subject] = handle

    def unserve(self, subject: str) -> None:
        self._handlers.pop(subject, None)

    def publish(self, subject: str, data: bytes, sender: Port | None = None) -> None:
        """From a device to those on its site, or from the aggregator."""
        for connection in self._subscribers.get(subject, ()):
            if connection._port.site == (sender and sender.site):
                self.aggregator_bytes[DOWN] += 0 if sender else len(data)
                connection.carry(DOWN, data)

    def links_beside(self, port: Port) -> list[tuple[bytes, bytes]]:
        """The key and the link of each other device that is syncing on the same site."""
        others = (other for other in self._ports.values() if other is not port and other.site == port.site)
        machines = (connection.machine for other in others for connection in other.connections)
        return [(machine.login.key, machine.own.link) for machine in machines if isinstance(machine, DeviceSync)]

    def stop(self) -> None:
        self.running = False
        for port in self._ports.values():
            for connection in port.connections:
                connection.drop("the broker closed the connection")

    def start(self) -> None:
        self.running = True
        for name in self._ports:
            self._changed(name)

    def cut(self, name: str, direction: str = "both") -> None:
        if direction not in DIRECTIONS:
            raise UsageError(f"the direction must be both, up or down, not {direction!r}")
        self.network(name).wire.blocked |= DIRECTIONS[direction]
        self._changed(name)

    def heal(self, name: str) -> None:
        self.network(name).site = None
        self.unblock(name)

    def unblock(self, name: str) -> None:
        """Repair the device's own wire, wherever it leads."""
        self.network(name).wire.blocked = frozenset()
        self._changed(name)

    def new_site(self) -> Site:
        self.faults["site cut off"] += 1
        number = self.faults["site cut off"]
        return Site(number, self.scheduler.now + WATCHDOG_S * Random(f"{self._seed} site {number}").random() ** 2)

    def move(self, name: str, site: Site) -> None:
        self.network(name).site = site
        self._changed(name)

    def replay(self, name: str, trace: Trace | None, start_s: float = 0.0) -> None:
        wire = self.network(name).wire
        wire.trace, wire.trace_offset_s = trace, start_s - self.scheduler.now
        self._follow_trace(name)

    def _follow_trace(self, name: str) -> None:
        wire = self.network(name).wire
        if name in self._trace_events:
            self._trace_events.pop(name).cancel()
        # The microsecond keeps rounding from landing just before the edge.
        time_s = self.scheduler.now + wire.trace_offset_s + 1e-6
        wire.out, until_s = wire.trace.change(time_s) if wire.trace else (False, math.inf)
        if wire.out:
            self.faults["outage in a trace"] += 1
        if until_s < math.inf:
            self._trace_events[name] = self.scheduler.at(
                until_s - wire.trace_offset_s, partial(self._follow_trace, name)
            )
        self._changed(name)

    def _changed(self, name: str) -> None:
        for connection in self._ports[name].connections:
            connection.wire_changed()
        self.on_change(name)


class Port:
    """One device's place in the network: its wire, its site and its connections."""

    def __init__(self, broker: Broker, name: str, random: Random) -> None:
        self.broker, self.name, self.random = broker, name, random
        self.wire = Wire(random, broker.faults)
        self.site: Site | None = None
        """None beside the aggregator."""
        self.connections: list[Connection] = []

    def attach(self, machine: Machine, url: str) -> Connection:
        connection = Connection(self, machine)
        self.connections.append(connection)
        return connection

    def lose_power(self) -> None:
        for connection in list(self.connections):
            connection.crashed = True
            connection.close()


class Connection:
    """A machine that is attached, and its connection to the broker, which comes and goes."""

    def __init__(self, port: Port, machine: Machine) -> None:
        self.machine = machine
        self.up = self.closed = self.crashed = False
        self._port, self._broker, self._scheduler = port, port.broker, port.broker.scheduler
        self._subjects: tuple[str, ...] = ()
        self._unanswered = 0
        self._epoch = 0
        """Counts the connections: what was in flight on one dies with it."""
        self._wakers: list[Callable[[], None]] = []
        self._timer: Event | None = None
        self._timer_s = math.inf
        self._pending: Event | None = self._scheduler.after(0, self._connect)
        """The next attempt to connect, or the watchdog of a connection on a dead wire."""
        self.wake()

    def wake(self) -> None:
        self._poll_at(self._scheduler.now)

    def wait(self, done: Callable[[], bool], timeout_s: float) -> bool:
        self._scheduler.run_until(lambda: self.closed or done(), timeout_s, self._wakers)
        if self.crashed:
            raise Crashed
        return not self.closed and done()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._disconnect()
            self._port.connections.remove(self)
            self._notify()

    def wire_changed(self) -> None:
        dead = self._port.wire.dead
        if self.up and not dead:
            self._plan(None)
        elif self.up and self._pending is None:
            self._plan(self._scheduler.after(WATCHDOG_S, partial(self.drop, "the broker does not answer")))
        elif not self.up and not dead and self._pending is None:
            self._plan(self._scheduler.after(self._port.random.random() * MAX_RECONNECT_S, self._connect))

    def drop(self, reason: str) -> None:
        if self.up:
            self._disconnect()
            self._port.wire.flush()
            self.wire_changed()
            self._unreachable(self._epoch, reason)

    def carry(self, direction: str, data: bytes, subject: str | None = None) -> None:
        """What goes up without a subject is a request to the aggregator."""
        intercept = self._broker.intercept
        carried = intercept(self._port.name, direction, data) if intercept else data
        if carried is not None:
            arrive = partial(self._reach_broker, subject) if direction == UP else self._reach_device
            for time_s, copy in self._port.wire.carry(direction, carried, self._scheduler.now):
                self._scheduler.at(time_s, partial(arrive, self._epoch, copy))

    def _plan(self, event: Event | None) -> None:
        if self._pending:
            self._pending.cancel()
        self._pending = event

    def _connect(self) -> None:
        self._pending = None
        if self._port.wire.dead or not self._broker.running:
            self._unreachable(self._epoch, "cannot connect to the broker")
            return
        self.up = True
        self._subjects = tuple(filter(None, [self.machine.inbox_subject, self.machine.broadcast_subject]))
        for subject in self._subjects:
            self._broker._subscribers.setdefault(subject, []).append(self)
        self.machine.connected(self._scheduler.now)
        self._poll()

    def _disconnect(self) -> None:
        self._plan(None)
        for subject in self._subjects:
            self._broker._subscribers[subject].remove(self)
        self.up, self._subjects = False, ()
        self._epoch += 1

    def _reach_broker(self, subject: str | None, epoch: int, data: bytes) -> None:
        # A request outlives a sender that closed or crashed, but not the wire that it is on.
        if UP in self._port.wire.blocked or not self._broker.running or (epoch != self._epoch and not self.closed):
            return
        site, handle = self._port.site, self._broker._handlers.get(self.machine.request_subject)
        if subject is not None:
            self._broker.publish(subject, data, self._port)
        elif handle and site is None:
            self._broker.aggregator_bytes[UP] += len(data)
            for outgoing in handle(data):
                self._broker.publish(*outgoing)
        elif site is not None and self._scheduler.now < site.noticed_s:
            self._broker.faults["message cut off"] += 1
        elif DOWN not in self._port.wire.blocked:
            refuse = partial(self._unreachable, epoch, "no responders: the aggregator is away")
            self._scheduler.after(self._port.wire.conditions.delay_s, refuse)

    def _reach_device(self, epoch: int, data: bytes) -> None:
        if epoch == self._epoch and DOWN not in self._port.wire.blocked:
            self.machine.receive(data, self._scheduler.now)
            self._broker.on_delivery(self._port.name)
            self._poll()

    def _unreachable(self, epoch: int, reason: str) -> None:
        if epoch == self._epoch:
            self.machine.unreachable(reason, self._scheduler.now)
            self._poll()

    def _poll_at(self, time_s: float) -> None:
        if time_s < self._timer_s:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_s = self._scheduler.at(time_s, self._on_timer), time_s

    def _on_timer(self) -> None:
        self._timer, self._timer_s = None, math.inf
        self._poll()

    def _poll(self) -> None:
        machine, now, wire = self.machine, self._scheduler.now, self._port.wire
        moving_until_s = -math.inf if wire.dead else wire.moving_until_s + TRANSFER_GRACE_S
        if self.up and machine.times_out_at <= now < moving_until_s:
            self._poll_at(moving_until_s)
            self._notify()
            return
        while self.up:
            if (request := machine.poll(now)) is not None:
                self.carry(UP, request)
            for subject, data in machine.poll_peers(now):
                self.carry(UP, data, subject)
            if request is None:
                break
        timed_out, self._unanswered = machine.unanswered > self._unanswered, machine.unanswered
        if timed_out and wire.dead:
            self.drop("the broker does not answer")
        if self.up:
            self._poll_at(machine.deadline())
        self._notify()

    def _notify(self) -> None:
        for wake in self._wakers:
            wake()
