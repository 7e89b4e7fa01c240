"""The fleet that the demo runs on: real processes and a real broker, or the in-process network."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...cloud import Aggregator
from ...proto import errors
from .device import Traveller

_START_S = 20
_EXIT_S = 3


@dataclass(frozen=True)
class DemoFleet:
    aggregator: Aggregator
    ask: Callable[..., Any]
    """(device, a method of Traveller, its arguments…) gives the method's result."""
    cut: Callable[[], None]
    heal: Callable[[], None]
    broker: str | None
    """Its address; None on the in-process network."""


@contextmanager
def real_fleet(root: Path, names: Sequence[str]) -> Iterator[DemoFleet]:
    from ...cloud import Service
    from ...cloud.broker.process import LocalBroker, free_port

    url = f"nats://127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        devices = {name: stack.enter_context(_device_process(root / name)) for name in names}
        aggregator = stack.enter_context(Aggregator.create(root / "cloud", nats=url, managed=True))
        network = stack.enter_context(ExitStack())

        def connect() -> None:
            network.enter_context(LocalBroker(url))
            if not network.enter_context(Service(aggregator, nats=url)).wait_connected(_START_S):
                raise errors.NetworkError(f"the demo's aggregator did not reach its broker at {url}")

        def ask(name: str, *request: Any) -> Any:
            return _ask(name, devices[name], request)

        connect()
        for name in names:
            ask(name, "join", aggregator.invite(), name)
        yield DemoFleet(aggregator, ask, network.close, connect, url)


@contextmanager
def simulated_fleet(root: Path, names: Sequence[str]) -> Iterator[DemoFleet]:
    from ...simulations import Simulation

    with Simulation(devices=list(names), seed=1, live=False) as sim:
        travellers = {name: Traveller(sim[name]) for name in names}

        def ask(name: str, action: str, *arguments: Any) -> Any:
            sim.run(1)  # virtual time stands still otherwise, and last-write-wins needs an order
            return getattr(travellers[name], action)(*arguments)

        yield DemoFleet(sim.cloud, ask, lambda: sim.partition(*([name] for name in (*names, "cloud"))), sim.heal, None)
        for name in (*names, "cloud"):
            shutil.copytree(sim.folder(name), root / name)


@contextmanager
def _device_process(folder: Path) -> Iterator[subprocess.Popen[str]]:
    # It ends when its standard input closes, so not even kill -9 of the demo leaves it behind. In a session of its own
    # it does not hear Ctrl-C, which is the demo's to handle.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.device", str(folder)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_EXIT_S)
        process.kill()
        process.wait()


def _ask(name: str, process: subprocess.Popen[str], request: Sequence[Any]) -> Any:
    assert process.stdin is not None and process.stdout is not None
    with suppress(BrokenPipeError):
        print(json.dumps(request), file=process.stdin, flush=True)
    line = process.stdout.readline()
    if not line:
        raise errors.FlowStateError(f"the demo's {name} process ended early, with status {process.wait()}")
    answer = json.loads(line)
    if "error" in answer:
        raise getattr(errors, answer["error"], errors.FlowStateError)(answer["message"])
    return answer["result"]
