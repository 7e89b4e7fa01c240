"""Recorded links: CSV files of bandwidth, loss and latency over time. A trace starts again when it ends."""

from __future__ import annotations

import bisect
import csv
import difflib
import io
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..files import InvalidScenario, read_text, suggest

OUTAGE_KBPS = 10
MAX_TITLE_ROWS = 50

# Header, less everything but letters: the quantity, and the factor to its unit here.
_COLUMNS = {
    "durationms": ("duration", 0.001),
    "durations": ("duration", 1.0),
    "ts": ("time", 1.0),
    "times": ("time", 1.0),
    "timems": ("time", 0.001),
    "bandwidthkbps": ("bandwidth", 1.0),
    "bandwidthmbps": ("bandwidth", 1000.0),
    "loss": ("loss", 1.0),
    "pingdroprate": ("loss", 1.0),
    "latencyms": ("latency", 0.001),
    "pinglatencyms": ("latency", 0.001),
    "state": ("state", 1.0),
}
_UNITS = {"ms": "ms", "kbps": "kbps|kbit/s", "mbps": "mbps|mbit/s", "loss": "", "rate": "", "s": "s|sec"}
"""By the end of a column's header: the unit that may also stand after each number, or in a row below the header."""
_UP = ("connected", "up", "online")
_DOWN = (
    *("disconnected", "down", "offline", "obstructed", "searching", "booting", "stowed", "sleeping"),
    *("no_sats", "no_downlink", "no_pings", "no_schedule", "thermal_shutdown"),
)
_COMMENT = re.compile(r"#(\s|$)")  # and not a spreadsheet's #N/A
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SPELLINGS = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}


class Sample(NamedTuple):
    duration_s: float
    bandwidth_kbps: float
    loss: float
    """Of a round trip, as a ping measures it."""
    latency_s: float | None
    """Of a round trip too."""

    @property
    def out(self) -> bool:
        return self.bandwidth_kbps < OUTAGE_KBPS or self.loss >= 1


class Trace:
    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples
        self._ends = list(itertools.accumulate(sample.duration_s for sample in samples))
        self.length_s = self._ends[-1]

    def since(self, time_s: float) -> Iterator[tuple[float, Sample]]:
        """Without end: each sample from `time_s` on, with the time at which it is over."""
        laps, within = divmod(time_s, self.length_s)
        for position in itertools.count(bisect.bisect_right(self._ends, within)):
            lap, index = divmod(position, len(self.samples))
            yield (laps + lap) * self.length_s + self._ends[index], self.samples[index]

    def sample(self, time_s: float) -> Sample:
        return next(self.since(time_s))[1]

    def sent(self, start_s: float, size_bytes: int, limit_s: float) -> float:
        """When the last byte has left; infinite if that takes more than `limit_s`."""
        kilobits, time_s = size_bytes / 125, start_s
        for end_s, sample in self.since(start_s):
            if sample.bandwidth_kbps and kilobits / sample.bandwidth_kbps <= end_s - time_s:
                return time_s + kilobits / sample.bandwidth_kbps
            if end_s > start_s + limit_s:
                break
            if end_s > time_s:
                kilobits -= sample.bandwidth_kbps * (end_s - time_s)
                time_s = end_s
        return math.inf

    def change(self, time_s: float) -> tuple[bool, float]:
        """Whether the link is out at `time_s`, and until when that holds."""
        out, until_s = self.sample(time_s).out, time_s
        for end_s, sample in itertools.islice(self.since(time_s), len(self.samples) + 1):
            if sample.out != out:
                return out, until_s
            until_s = end_s
        return out, math.inf


def read_trace(path: str | Path) -> Trace:
    """Raises InvalidScenario, with the line and the column, for anything that it would have to guess."""
    path = Path(path)
    delimiter, header, rows = _table(path)
    columns: dict[str, tuple[int, float]] = {}
    for index, title in enumerate(header):
        if _key(title) in _COLUMNS:
            quantity, factor = _COLUMNS[_key(title)]
            if quantity in columns:
                raise InvalidScenario(f"{path}: two columns give the {quantity}; remove one")
            columns[quantity] = index, factor / 100 if "%" in title else factor
    for title in header:
        # Other columns are ignored, so a misspelt one would quietly make the link better than it was.
        close = difflib.get_close_matches(_key(title), _COLUMNS, 1, cutoff=0.8)
        if close and _COLUMNS[close[0]][0] in {"bandwidth", "loss", "latency"} - columns.keys():
            raise InvalidScenario(f"{path}: the column {title!r} is not known; use bandwidth_kbps, loss or latency_ms")
    numeric = [index for quantity, (index, _) in columns.items() if quantity != "state"]
    for line, row in rows:
        if len(row) <= max(index for index, _ in columns.values()) or any(row[len(header) :]):
            raise InvalidScenario(f"{path}, line {line}: has {len(row)} cells, and the header has {len(header)}")
    rows = _without_units(rows, {index: _key(header[index]) for index in numeric})
    if not rows:
        raise InvalidScenario(f"{path}: has a header and no rows")
    mark = _decimal_mark([_bare(row[index]) for _, row in rows for index in numeric], delimiter)

    def column(quantity: str, most: float = math.inf) -> list[float]:
        if quantity not in columns:
            return []
        index, factor = columns[quantity]
        values = []
        for line, row in rows:
            try:
                values.append(_number(row[index], mark, factor, most))
            except ValueError as error:
                raise InvalidScenario(f"{path}, line {line}, column {header[index]}: {error}") from None
        return values

    durations = column("duration") or _gaps(path, column("time"), [line for line, _ in rows])
    if sum(durations) < 0.001 * len(rows):
        raise InvalidScenario(f"{path}: its rows last less than a millisecond each; check the unit of time")
    bandwidths, losses, latencies = column("bandwidth"), column("loss", 1), column("latency")
    samples = []
    for n, (line, row) in enumerate(rows):
        state = row[columns["state"][0]].lower() if "state" in columns else "up"
        if state not in _UP + _DOWN:
            cause = f"{state[:40]!r} is not a state; {suggest(state, _UP + _DOWN)}"
            raise InvalidScenario(f"{path}, line {line}, column state: {cause}")
        bandwidth = 0.0 if state in _DOWN else bandwidths[n] if bandwidths else math.inf
        samples.append(Sample(durations[n], bandwidth, losses[n] if losses else 0, latencies[n] if latencies else None))
    return Trace(samples)


def _key(title: str) -> str:
    return re.sub("[^a-z]", "", title.lower())


def _table(path: Path) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """The delimiter, the header, and the numbered rows below it that are neither empty nor comments."""
    text = read_text(path, "replace")  # only titles and notes need more than ASCII
    for delimiter in ",;\t| ":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        try:
            for _, header in itertools.islice(rows, MAX_TITLE_ROWS):
                found = {_COLUMNS[_key(title)][0] for title in header if _key(title) in _COLUMNS}
                if found & {"duration", "time"} and found - {"duration", "time"}:
                    kept = [(n, row) for n, row in rows if any(row) and row != header and not _COMMENT.match(row[0])]
                    return delimiter, header, kept
        except csv.Error as error:
            raise InvalidScenario(f"{path}, line {reader.line_num}: {error}") from error
    raise InvalidScenario(
        f"{path}: found no header in the first {MAX_TITLE_ROWS} lines. A trace needs a column duration_ms or t_s, "
        "and one or more of bandwidth_kbps, loss, latency_ms and state"
    )


def _without_units(rows: list[tuple[int, list[str]]], keys: dict[int, str]) -> list[tuple[int, list[str]]]:
    """Any other unit than the header's stays, and is refused as no number."""
    named = False
    for index, key in keys.items():
        if unit := next(unit for ending, unit in _UNITS.items() if key.endswith(ending)):
            ending = re.compile(rf"[(\[]?(?<![a-z/])({unit})[)\]]?$", re.IGNORECASE)
            named = named or any(ending.match(row[index]) for _, row in rows[:1])
            for _, row in rows:
                row[index] = ending.sub("", row[index]).rstrip()
    return rows[1:] if named and not any(re.search(r"\d", rows[0][1][index]) for index in keys) else rows


def _bare(cell: str) -> str:
    return re.sub("[\\s'\u2019%]", "", cell).replace("\u2212", "-")


def _decimal_mark(cells: list[str], delimiter: str) -> str | None:
    """The mark that the file's unambiguous numbers use. None where 1.234 could be either of two numbers."""
    for cell in cells:
        fitting = [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(cell)]
        if len(fitting) == 1:
            return fitting[0]
    return "." if delimiter == "," and not any("," in cell for cell in cells) else None


def _number(cell: str, mark: str | None, factor: float, most: float) -> float:
    text = _bare(cell)
    if "\ufffd" in text:
        raise ValueError(f"{cell[:40]!r} is not Unicode text; save the file as UTF-8")
    if mark is None and _EITHER_MARK.fullmatch(text):
        raise ValueError(f"{cell!r} could hold a decimal mark or a thousands separator; save without separators")
    if not _SPELLINGS[mark or "."].fullmatch(text) or not re.match(r"[^eE]*\d", text):
        raise ValueError(f"{cell[:40]!r} is not a number" if cell else "the cell is empty")
    value = float(text.replace(".", "").replace(",", ".") if mark == "," else text.replace(",", ""))
    value *= 0.01 if "%" in cell and most == 1 else factor
    if not 0 <= value <= most or value == math.inf:
        raise ValueError(f"{cell!r} must be " + ("between 0 and 1, or a percentage" if most == 1 else "0 or more"))
    return value


def _gaps(path: Path, times: list[float], lines: list[int]) -> list[float]:
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    for line, gap in zip(lines[1:], gaps, strict=True):
        if gap < 0:
            raise InvalidScenario(f"{path}, line {line}: time runs backwards; sort the rows by time")
    return [*gaps, gaps[-1] if gaps else 1.0]
