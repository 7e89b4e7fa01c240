"""What the Network protocol promises, held to on real NATS and on the simulated network alike."""

import random
import time

import pytest
from servers import NatsServer, Proxy, wait_until
from wire import BareClient, ScriptedMachine

from flowstate.proto.limits import MAX_MESSAGE_BYTES
from flowstate.simulations.scheduler import Scheduler
from flowstate.simulations.world.network import Broker
from flowstate.sync.environment import Tuning
from flowstate.sync.nats.network import NatsNetwork
from flowstate.sync.nats.tuning import NatsTuning

SUBJECT = ScriptedMachine.request_subject


def echo(data):
    return [("test.device.a", b"re:" + data[: MAX_MESSAGE_BYTES - 3])]


class Real:
    now = staticmethod(time.monotonic)
    run = staticmethod(time.sleep)

    def __init__(self):
        self.server = NatsServer().start()
        self.proxy = Proxy(self.server.port)
        self.attachments, self.responder, self.handle = [], None, None

    def attach(self, machine):
        self.attachments.append(NatsNetwork(NatsTuning(silence_s=0.5)).attach(machine, self.proxy.url))
        return self.attachments[-1]

    def serve(self, handle):
        self.handle, self.responder = handle, BareClient(self.server.port, SUBJECT, handle)

    def publish(self, subject, data):
        with BareClient(self.server.port) as client:
            client.publish(subject, data)
            client.flush()

    def stop(self):
        self.server.kill()

    def start(self):
        self.server.start()
        if self.responder:
            self.responder.close()
            self.serve(self.handle)

    def cut(self):
        self.proxy.stall()

    def heal(self):
        self.proxy.heal()

    def until(self, done):
        wait_until(done)

    def close(self):
        for part in [*self.attachments, self.proxy, *filter(None, [self.responder])]:
            part.close()
        self.server.kill()


class Simulated:
    def __init__(self):
        self.scheduler = Scheduler()
        self.broker = Broker(self.scheduler, 1, Tuning())
        self.run, self.publish = self.scheduler.run, self.broker.publish
        self.stop, self.start = self.broker.stop, self.broker.start

    def now(self):
        return self.scheduler.now

    def attach(self, machine):
        return self.broker.network(machine.inbox_subject.rpartition(".")[2]).attach(machine, "nats://simulated")

    def serve(self, handle):
        self.broker.serve(SUBJECT, handle)

    def cut(self):
        self.broker.cut("a", "both")

    def heal(self):
        self.broker.heal("a")

    def until(self, done):
        assert self.scheduler.run_until(done, 60)

    def close(self):
        pass


@pytest.fixture(params=[Real, Simulated])
def world(request):
    world = request.param()
    yield world
    world.close()


def connect(world, machine):
    attachment = world.attach(machine)
    assert attachment.wait(lambda: machine.connections, 20)
    return attachment


def ask(attachment, machine, *requests):
    machine.outbox.extend(requests)
    attachment.wake()
    assert attachment.wait(lambda: not machine.outbox, 20)


def test_requests_and_answers_arrive_unchanged_from_one_thread_on_a_rising_clock(world):
    world.serve(echo)
    machine = ScriptedMachine()
    requests = [b"", b"\r\nPUB x 0\r\n\0", random.Random(1).randbytes(MAX_MESSAGE_BYTES)]
    ask(connect(world, machine), machine, *requests)
    assert machine.received == [echo(request)[0][1] for request in requests]
    assert len(machine.threads) == 1
    assert machine.times == sorted(machine.times)


def test_once_connected_a_machine_gets_its_inbox_and_broadcasts_but_not_anothers_inbox(world):
    a, b = ScriptedMachine("a"), ScriptedMachine("b")
    connect(world, a), connect(world, b)
    world.publish(a.inbox_subject, b"for a")
    world.publish(a.broadcast_subject, b"for all")
    world.until(lambda: len(a.received) == 2 and b.received)
    assert (sorted(a.received), b.received) == ([b"for a", b"for all"], [b"for all"])


def test_messages_for_peers_reach_their_subjects_with_no_aggregator_and_are_never_reported_as_lost(world):
    a, b, c = (ScriptedMachine(name) for name in "abc")
    attachment, _, _ = (connect(world, machine) for machine in (a, b, c))
    a.peer_outbox.extend([("test.device.nobody", b"lost"), (b.inbox_subject, b"for b"), (a.broadcast_subject, b"all")])
    attachment.wake()
    world.until(lambda: len(b.received) == 2 and c.received and a.received)
    assert (a.received, sorted(b.received), c.received) == ([b"all"], [b"all", b"for b"], [b"all"])
    assert a.reasons == []


def test_a_peer_is_answered_without_a_wake_even_while_a_request_is_unanswered(world):
    world.serve(lambda data: [])
    a, b = ScriptedMachine("a"), ScriptedMachine("b")
    b.outbox.append(b"never answered")
    b.receive = lambda data, now: b.peer_outbox.append((a.inbox_subject, b"echo " + data))
    attachment, _ = connect(world, a), connect(world, b)
    a.peer_outbox.append((b.inbox_subject, b"x"))
    attachment.wake()
    assert attachment.wait(lambda: a.received == [b"echo x"], 20)


def test_a_machine_without_a_broadcast_subject_gets_only_its_inbox(world):
    machine = ScriptedMachine()
    machine.broadcast_subject = ""
    connect(world, machine)
    world.publish(ScriptedMachine.broadcast_subject, b"for all")
    world.publish(machine.inbox_subject, b"for a")
    world.until(lambda: machine.received)
    world.run(0.05)
    assert machine.received == [b"for a"]


def test_a_machine_is_polled_at_its_deadline_without_being_woken(world):
    world.serve(lambda data: [])
    machine = ScriptedMachine(timeout_s=0.05)
    machine.outbox.append(b"x")
    assert connect(world, machine).wait(lambda: machine.unanswered >= 3, 20)
    assert (machine.connections, machine.reasons) == (1, [])


def test_a_request_that_nobody_listens_for_is_unreachable_until_somebody_does(world):
    machine = ScriptedMachine()
    attachment = connect(world, machine)
    machine.outbox.append(b"x")
    attachment.wake()
    assert attachment.wait(lambda: machine.reasons, 20)
    world.serve(echo)
    assert attachment.wait(lambda: machine.received == [b"re:x"], 20)
    assert machine.connections == 1


def test_a_broker_that_is_absent_at_first_is_reported_and_then_found(world):
    world.serve(echo)
    world.stop()
    machine = ScriptedMachine()
    machine.outbox.append(b"x")
    attachment = world.attach(machine)
    assert attachment.wait(lambda: machine.reasons, 20)
    assert not machine.connections
    world.start()
    assert attachment.wait(lambda: machine.received == [b"re:x"], 20)


def test_a_restarted_broker_is_reported_and_both_subscriptions_come_back(world):
    world.serve(echo)
    machine = ScriptedMachine()
    attachment = connect(world, machine)
    world.stop()
    assert attachment.wait(lambda: machine.reasons, 20)
    world.start()
    assert attachment.wait(lambda: machine.connections == 2, 20)
    ask(attachment, machine, b"x")
    world.publish(machine.broadcast_subject, b"for all")
    assert attachment.wait(lambda: machine.received == [b"re:x", b"for all"], 20)


def test_a_black_hole_is_noticed_through_unanswered_requests_and_outlived(world):
    world.serve(echo)
    machine = ScriptedMachine(timeout_s=0.2)
    attachment = connect(world, machine)
    world.cut()
    machine.outbox.append(b"x")
    attachment.wake()
    assert attachment.wait(lambda: machine.reasons, 20)
    assert machine.unanswered and not machine.received
    world.heal()
    assert attachment.wait(lambda: b"re:x" in machine.received, 20)
    assert machine.connections >= 2


def test_wait_is_true_at_once_if_done_and_false_only_after_its_time(world):
    attachment = connect(world, ScriptedMachine())
    started = world.now()
    assert attachment.wait(lambda: False, 0.2) is False
    assert world.now() - started >= 0.199
    assert wait_until(lambda: attachment.wait(lambda: True, 0)) is True


def test_after_close_the_machine_is_never_called_and_nothing_waits(world):
    world.serve(echo)
    machine = ScriptedMachine()
    attachment = connect(world, machine)
    attachment.close()
    calls = len(machine.times)
    machine.outbox.append(b"x")
    attachment.wake()
    world.publish(machine.inbox_subject, b"late")
    world.run(0.25)
    assert attachment.wait(lambda: False, 3600) is False
    attachment.close()
    assert len(machine.times) == calls
