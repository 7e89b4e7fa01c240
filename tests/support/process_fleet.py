"""A fleet of real processes: nats-server, `flowstate cloud serve`, and devices behind a proxy."""

import http.client
import json
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from servers import FLOWSTATE, NatsServer, Proxy, wait_until

from flowstate.cloud import Aggregator
from flowstate.edge import Replica


def fetch(address, path, token=None, method="GET"):
    connection = http.client.HTTPConnection(*address, timeout=20)
    try:
        connection.request(method, path, headers={"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def health(address, method="GET", path="/healthz"):
    status, body = fetch(address, path, method=method)
    return status, json.loads(body or "null")


def metrics(address, token):
    """Each series, as it is written, with its value."""
    status, body = fetch(address, "/metrics", token)
    assert status == 200, body
    return {name: float(value) for name, value in re.findall(r"^([^#\s]+) (\S+)$", body, re.MULTILINE)}


def flowstate(*arguments):
    done = subprocess.run([*FLOWSTATE, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Served:
    """`flowstate cloud serve`, started and healthy."""

    def __init__(self, folder, log, *options):
        self._log = log
        with log.open("w") as stream:
            command = [*FLOWSTATE, "cloud", "serve", folder, "--http", "127.0.0.1:0", *options]
            self.process = subprocess.Popen(command, stderr=stream)

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        try:
            wait_until(lambda: "serving fleet" in self.log or self.process.poll() is not None, 60)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.kill()
            raise
        self.address = "127.0.0.1", int(re.search(r":(\d+)/healthz", self.log)[1])
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __exit__(self, *_):
        self.kill()


class Writer:
    def __init__(self, folder, label):
        self.folder, self.label = folder, label
        self._output = folder.with_name(f"{label}.out")
        with self._output.open("w") as stream:
            command = [sys.executable, Path(__file__).with_name("endless_writer.py"), folder, label]
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stream)

    @property
    def returned(self):
        """The items whose update has returned."""
        return self._output.read_text().split("\n")[:-1]

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()


class ProcessFleet(ExitStack):
    def __init__(self, root):
        super().__init__()
        self.root, self.cloud = root, root / "cloud"
        self.services, self.writers = [], []

    def open(self):
        self.broker = self.enter_context(NatsServer())
        self.proxy = self.enter_context(Proxy(self.broker.port))
        with Aggregator.create(self.cloud, nats=self.broker.url) as aggregator:
            self.token = aggregator.invite(uses=10, nats=self.proxy.url)
        self.serve()
        return self

    def serve(self, *options):
        log = self.root / f"cloud-{len(self.services)}.log"
        self.services.append(self.enter_context(Served(self.cloud, log, *options)))
        return self.services[-1]

    def join(self, name):
        replica = Replica(self.root / name)
        self.callback(replica.close)
        replica.join(self.token, name=name)
        return replica

    def write(self, name):
        """Start a process that writes without end on the device `name`, which joins first if it is new."""
        if not (self.root / name).exists():
            self.join(name).close()
        self.writers.append(Writer(self.root / name, f"{name}{len(self.writers)}"))
        self.callback(self.writers[-1].kill)
        return self.writers[-1]

    def running(self):
        return [writer for writer in self.writers if not writer.process.stdin.closed]

    def let_write(self, count=10):
        for writer, goal in [(writer, len(writer.returned) + count) for writer in self.running()]:
            wait_until(lambda w=writer, goal=goal: len(w.returned) >= goal, 60, f"{writer.label} to write")

    def let_sync(self):
        """Wait until live sync has brought the aggregator a write from each device that is newer than this call."""
        self.let_write(1)
        wanted = {writer.returned[-1] for writer in self.running()}
        with Aggregator(self.cloud) as cloud:
            wait_until(
                lambda: "shared" in cloud.flows() and wanted <= set(cloud.flow("shared").get().get("items", [])),
                90,
                f"{wanted} to reach the aggregator",
            )

    def stop_writing(self):
        running = self.running()
        for writer in running:
            writer.process.stdin.close()
        assert [writer.process.wait(90) for writer in running] == [0] * len(running)

    def check_nothing_is_lost(self):
        """A new device reads every write that returned, once and in order, and all replicas agree and verify."""
        self.stop_writing()
        late = self.join("late")
        flow = late.flow("shared")
        late.sync()
        state = flow.get()
        assert state["count"] == len(state["items"]) and not state.conflicts
        for writer in self.writers:
            found, returned = [i for i in state["items"] if i.startswith(f"{writer.label}:")], writer.returned
            # A process can be killed between its commit and saying so.
            extra = [f"{writer.label}:{len(returned)}"] if writer.process.returncode else []
            assert returned and found in (returned, returned + extra)
        nodes = late.verify()
        for folder in sorted({writer.folder for writer in self.writers}):
            with Replica(folder) as replica:
                replica.sync()
                assert (replica.flow("shared").get().id, replica.verify()) == (state.id, nodes)
        with Aggregator(self.cloud) as cloud:
            assert (cloud.flow("shared").get().id, cloud.verify()) == (state.id, nodes)
        assert not [service.log for service in self.services if "Traceback" in service.log]
