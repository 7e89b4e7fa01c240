"""A real nats-server and `flowstate cloud serve` with its defaults, on loopback."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import workers

from flowstate import cli
from flowstate.cloud import Aggregator

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
import process_fleet
from servers import NatsServer, Proxy
from wire import BareClient

__all__ = ["BareClient", "Fleet", "NatsServer", "Served", "running_fleet"]


class Served(process_fleet.Served):
    def __init__(self, folder: Path, log: Path, *options: str) -> None:
        def serve(*_) -> None:
            os.dup2(stream.fileno(), 2)
            cli.main(["cloud", "serve", str(folder), "--http", "127.0.0.1:0", *options])

        if not workers.is_trial:
            return super().__init__(folder, log, *options)
        for module in "cloud.service", "cloud.serving.http", "cli.commands.cloud", "inspector", "sync.nats.network":
            importlib.import_module(f"flowstate.{module}")  # once, for every process that is forked from here on
        with log.open("w") as stream:
            self._log, self.process = log, workers.Forked(serve)


class Fleet:
    def __init__(self, folder: Path, broker: NatsServer, proxy: Proxy) -> None:
        self.broker, self.proxy, self._folder, self._service = broker, proxy, folder, None
        with Aggregator.create(folder, nats=broker.url) as aggregator:
            self.token = aggregator.invite(uses=1000)
            self.counted_token = aggregator.invite(uses=1000, nats=proxy.url)

    @property
    def pid(self) -> int:
        return self._service.process.pid

    @property
    def counted_bytes(self) -> int:
        """All of TCP's payload, both ways, for the devices that joined with `counted_token`."""
        return self.proxy.bytes_up + self.proxy.bytes_down

    def restart(self) -> None:
        self.stop()
        self._service = Served(self._folder, self._folder.with_suffix(".log")).__enter__()

    def stop(self) -> None:
        if self._service:
            self._service.kill()


@contextmanager
def running_fleet(folder: Path) -> Iterator[Fleet]:
    with NatsServer() as broker, Proxy(broker.port) as proxy:
        fleet = Fleet(folder, broker, proxy)
        try:
            fleet.restart()
            yield fleet
        finally:
            fleet.stop()
