"""What is asked of every contender, and how it is timed and checked. Each has a module, to import only its own."""

import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from workers import BenchmarkError, peak_bytes
from workloads import Workload

DOCUMENT = "run"
FULL_LOG_BYTES = 1000 * 4096


def connect(folder: Path, durable: bool) -> sqlite3.Connection:
    """As FlowState opens its own. It is not `durable` only while a history is built, which is not measured."""
    folder.mkdir(parents=True, exist_ok=True)
    connection = sqlite3.connect(folder / "store.db", isolation_level=None, check_same_thread=False)
    connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
    return connection


def disk_bytes(folder: Path, pattern: str = "*") -> int:
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file())


def timed(action: Callable, *arguments) -> tuple[float, object]:
    start = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - start, result


class Store(ABC):
    """A folder of documents, of which one is selected."""

    def __init__(self, folder: Path, workload: Workload, durable: bool = True) -> None:
        self.folder, self.workload, self.durable = folder, workload, durable
        workload.step(0)  # the data is loaded before anything is timed

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def select(self, document: str) -> None: ...

    @abstractmethod
    def write(self, item, variables: dict) -> None:
        """One step, committed."""

    @abstractmethod
    def read(self, version=None, whole: bool = True) -> dict:
        """The variables and the log as plain values: all of the log, or a list of its last item."""

    @abstractmethod
    def close(self) -> None: ...

    def version(self):
        """What `read` needs to find the present state again."""
        raise NotImplementedError

    def compact(self) -> None:  # noqa: B027
        """Make the folder as small as the contender's manual says how to."""

    def rest(self) -> None:  # noqa: B027
        """What its manual advises, so that the next opening is quick."""

    def clocks(self) -> tuple[float, float]:
        """The wall and processor time that writes are charged by."""
        return time.perf_counter(), time.process_time()

    def timed(self, action: Callable, *arguments) -> tuple[float, object]:
        return timed(action, *arguments)

    def peak_bytes(self) -> int:
        """Of the process that holds its documents."""
        return peak_bytes()

    def start(self, document: str = DOCUMENT) -> None:
        self.open()
        self.select(document)

    def warm_up(self, most: int, then: str = DOCUMENT) -> None:
        """Fill SQLite's log from another document: a flush costs more while that file still grows."""
        self.start("warm-up")
        for n in range(most):
            if disk_bytes(self.folder, "*-wal") >= FULL_LOG_BYTES:
                break
            self.write_steps(range(n, n + 1))
        self.select(then)

    def write_steps(self, steps: range) -> list[tuple[float, float]]:
        costs = []
        for n in steps:
            item, variables = self.workload.item(n), self.workload.variables(n)
            wall, cpu = self.clocks()
            self.write(item, variables)
            wall_after, cpu_after = self.clocks()
            costs.append((wall_after - wall, cpu_after - cpu))
        return costs

    def time_read(self, version, steps: range, whole: bool) -> float:
        seconds, found = self.timed(self.read, version, whole)
        self.expect(found, self.workload.state(steps, whole))
        return seconds

    def time_opening(self, steps: range) -> float:
        """Open, and read the variables and the last item."""
        seconds = self.timed(self.start)[0] + self.time_read(None, steps, False)
        self.close()
        return seconds

    def check_stored(self, documents: dict[str, range]) -> None:
        """Open the folder again, and compare all of each document with the steps that were written to it."""
        self.close()
        self.open()
        for document, steps in documents.items():
            self.select(document)
            self.expect(self.read(), self.workload.state(steps))
        self.close()

    def check_merged(self, shared: range, ours: range, theirs: range) -> None:
        """Either side may come first, and either side's variables may show."""
        found = self.read()
        logs = [[self.workload.item(n) for n in (*shared, *a, *b)] for a, b in ((ours, theirs), (theirs, ours))]
        self.expect(found.pop("log") in logs, True)
        for key in self.workload.variables(0):
            self.expect(found[key] in [self.workload.variables(side[-1])[key] for side in (ours, theirs)], True)

    def expect(self, found, wanted) -> None:
        if found != wanted:
            raise BenchmarkError(f"{type(self).__name__} did not read back the values that it was given")


class UpdateLog(Store):
    """A CRDT document in memory, each of whose updates is a row. A snapshot replaces the rows at rest."""

    @abstractmethod
    def load(self, updates: list[bytes]) -> None:
        """Start a new document from these."""

    @abstractmethod
    def edit(self, item, variables: dict) -> bytes:
        """One step, in memory. Returns its update."""

    @abstractmethod
    def apply(self, update: bytes) -> None: ...

    @abstractmethod
    def snapshot(self) -> bytes: ...

    @abstractmethod
    def known(self):
        """Its version vector."""

    @abstractmethod
    def since(self, known=None) -> bytes:
        """One update, with all that the holder of this version vector lacks."""

    def open(self) -> None:
        self.database = connect(self.folder, self.durable)
        self.database.execute("CREATE TABLE IF NOT EXISTS updates (document TEXT, data BLOB)")

    def select(self, document: str) -> None:
        self.document = document
        rows = self.database.execute("SELECT data FROM updates WHERE document = ? ORDER BY rowid", (document,))
        self.load([data for (data,) in rows])

    def write(self, item, variables: dict) -> None:
        self.keep(self.edit(item, variables))

    def keep(self, update: bytes) -> None:
        self.database.execute("INSERT INTO updates VALUES (?, ?)", (self.document, update))

    def rest(self) -> None:
        self.database.execute("BEGIN")
        self.database.execute("DELETE FROM updates WHERE document = ?", (self.document,))
        self.keep(self.snapshot())
        self.database.execute("COMMIT")

    def compact(self) -> None:
        self.database.execute("VACUUM")

    def close(self) -> None:
        self.database.close()

    def catch_up(self, steps: range) -> dict:
        """An empty document takes all of this one, in the same process."""
        self.start()
        cpu = self.clocks()[1]
        exporting, update = self.timed(self.since)
        self.select("received")
        importing, _ = self.timed(self.apply, update)
        committing, _ = self.timed(self.keep, update)
        cpu = self.clocks()[1] - cpu
        reading = self.time_read(None, steps, False)
        return {"time": exporting + importing + committing, "CPU": cpu, "first read": reading, "import": importing}

    def export(self) -> bytes:
        self.start()
        self.close()
        return self.since()

    def diverge(self, ours: range, theirs: range) -> bytes:
        """Store one side. Returns what `time_merge` needs: the other side, as another author wrote it."""
        self.start()
        known = self.known()
        for n in theirs:
            self.edit(self.workload.item(n), self.workload.variables(n))
        update = self.since(known)
        self.select(DOCUMENT)
        self.write_steps(ours)
        self.rest()
        self.close()
        return update

    def time_merge(self, update: bytes) -> float:
        self.start()
        self.read(None, False)
        return self.timed(self.apply, update)[0] + self.timed(self.read, None, False)[0]
