"""The same broker with nats-py alone, and with a CRDT's updates published on it."""

import asyncio
import threading
import time
from pathlib import Path

import nats
from arrivals import PAUSE_S, Arrivals
from workers import load
from workloads import Workload


class Client:
    def __init__(self, url: str) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._nats = self._run(nats.connect(url))

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _subscribe(self, subject: str, callback) -> None:
        self._run(self._nats.subscribe(subject, cb=callback))
        for _ in range(2):  # the first can overtake the subscription
            self._run(self._nats.flush(60))


class Bare(Client):
    def listen(self) -> None:
        async def echo(message) -> None:
            await message.respond(message.data)

        self._subscribe("bench.echo", echo)

    def ask(self, count: int, paced: bool) -> list[float]:
        async def ask() -> list[float]:
            costs = []
            for _ in range(count):
                await asyncio.sleep(PAUSE_S * paced)
                start = time.perf_counter()
                await self._nats.request("bench.echo", bytes(600), timeout=60)
                costs.append(time.perf_counter() - start)
            return costs

        return self._run(ask())


class Relayed(Client, Arrivals):
    """Its document stays on the event loop's thread, as pycrdt requires."""

    def __init__(self, url: str, store: str, folder: Path, workload: Workload) -> None:
        super().__init__(url)
        self._subject, self._store = f"bench.{store.partition(':')[0]}", load(store)(folder, workload)
        self._on_loop(self._store.start)

    def _on_loop(self, action, *arguments) -> None:
        async def call() -> None:
            action(*arguments)

        self._run(call())

    def write_after_pause(self, n: int) -> float:
        async def write() -> float:
            await asyncio.sleep(PAUSE_S)
            store, start = self._store, time.perf_counter()
            store.keep(update := store.edit(store.workload.item(n), store.workload.variables(n)))
            await self._nats.publish(self._subject, update)
            await self._nats.flush(60)  # or waking the caller would hold the message up
            return start

        return self._run(write())

    def listen(self) -> None:
        async def receive(message) -> None:
            self._store.apply(message.data)
            self._store.keep(message.data)
            self.arrived(int(self._store.read(None, False)["turn"]))

        super().listen()
        self._subscribe(self._subject, receive)

    def check_stored(self, documents: dict[str, range]) -> None:
        self._on_loop(self._store.check_stored, documents)
