"""A fleet whose brokers run from generated configurations, with TLS and logins."""

import contextlib

from commands import run_json
from servers import NatsServer, free_broker_port
from wire import BareClient

from flowstate.cloud import Aggregator, Service
from flowstate.cloud.serving.tuning import ServiceTuning
from flowstate.edge import Replica
from flowstate.proto.identity import Signer
from flowstate.sync.environment import Environment
from flowstate.sync.nats.network import NatsNetwork
from flowstate.sync.storage.folder.key_file import read_keys


class SecuredFleet(contextlib.ExitStack):
    """With `managed` the service runs the broker. Otherwise `configure` and `run_server` do, as an operator would."""

    def __init__(self, root, *, managed=False, servers=1, suffix="", nats=None):
        self._options = {"environment": Environment(network=NatsNetwork(nats))} if nats else {}
        super().__init__()
        self.root, self.folder = root, root / "fleet"
        self.ports = [free_broker_port() for _ in range(servers)]
        self.url = ",".join(f"tls://127.0.0.1:{port}" for port in self.ports) + suffix
        self.aggregator = self.enter_context(Aggregator.create(self.folder, nats=self.url, managed=managed))
        self.key = self.aggregator.host.signer.key
        self.service = None

    def serve(self):
        self.service = self.enter_context(Service(self.aggregator, tuning=ServiceTuning(logins_s=0.05)))
        assert self.service.wait_connected(20)

    def lose(self, *patterns):
        """Stop the service, delete those files of the fleet's folder, and start it again."""
        self.service.stop()
        self.aggregator.close()
        for pattern in patterns:
            for path in list(self.folder.glob(pattern)):
                path.unlink()
        self.aggregator = self.enter_context(Aggregator(self.folder))
        self.serve()

    def configure(self, out, *flags):
        return run_json("cloud", "broker-config", self.folder, *([self.root / out] if out else []), *flags)

    def run_server(self, config, port):
        return self.enter_context(NatsServer(port, self.root / config))

    def device(self, name, token=None, timeout=30, **options):
        replica = self.enter_context(Replica(self.root / name, **self._options | options))
        replica.join(token or self.aggregator.invite(), name=name, timeout=timeout)
        return replica

    def signer(self, name):
        return Signer(read_keys(self.root / name / "device.key", None).seed)

    def client(self, login=None, port=None, **options):
        return self.enter_context(BareClient(port or self.ports[0], login=login, **options))

    def admits(self, login, port=None):
        with BareClient(port or self.ports[0], login=login) as client:
            return not client.errors and not client.ended.is_set()
