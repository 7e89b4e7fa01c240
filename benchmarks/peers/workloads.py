"""What is written. Step `n` appends one item to `log` and changes three variables, and depends only on `n`."""

import json
import math
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

PATTERNS = {"chat": "booking.jsonl", "coding": "coding.jsonl", "flight": "robot/*.tum.txt"}


@dataclass(frozen=True)
class Workload:
    kind: str
    data: Path | None

    def __reduce__(self):
        return Workload, (self.kind, self.data)  # without what is cached

    @property
    def files(self) -> list[Path]:
        return sorted(self.data.glob(PATTERNS[self.kind])) if self.data else []

    @cached_property
    def runs(self) -> list[list]:
        if self.kind == "flight":
            return [_read_flight(path) for path in self.files] or [_generated_flight()]
        return _read_runs(self.files[0]) if self.files else _generated_runs(self.kind)

    @cached_property
    def items(self) -> list:
        """A history that is longer than the data starts on it again."""
        if not (items := [item for run in self.runs for item in run]):
            raise ValueError(f"{self.files[0]} is empty")
        return items

    def item(self, n: int):
        return self.items[n % len(self.items)]

    def variables(self, n: int) -> dict:
        item = self.item(n)
        if self.kind == "flight":
            return {"turn": n, "altitude": item[3], "range": math.hypot(item[1], item[2])}
        text = str(item.get("content") or "")
        return {"turn": n, "tokens": len(text) // 4, "status": f"{item.get('role')}: {text[:16]}"}

    def step(self, n: int) -> dict:
        return {"log": self.item(n), **self.variables(n)}

    def state(self, steps: range, whole: bool = True) -> dict:
        """What these steps leave. Unless `whole`, the log is cut to its last item."""
        return {"log": [self.item(n) for n in (steps if whole else steps[-1:])], **self.variables(steps[-1])}

    def describe(self) -> str:
        source = ", ".join(path.name for path in self.files) or "generated"
        return f"{source}; {len(self.items):,} items, {json_bytes(self.items) / len(self.items):,.0f} B each as JSON"


def json_bytes(value) -> int:
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


def _read_runs(path: Path) -> list[list]:
    with path.open(encoding="utf-8-sig") as lines:
        return [run for line in lines if line.strip() and (run := json.loads(line)["messages"])]


def _read_flight(path: Path) -> list[list[float]]:
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    return [[float(word) for word in line.split()] for line in lines if line.strip() and not line.startswith("#")]


def _generated_runs(kind: str) -> list[list]:
    rng = random.Random(kind)
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(2, 9))) for _ in range(2000)]
    text = rng.choices(words, [1 / rank for rank in range(1, 2001)], k=50_000)
    runs, messages, mean_words = (200, 26, 80) if kind == "chat" else (60, 70, 220)

    def message(n: int) -> dict:
        content = " ".join(rng.choices(text, k=1 + int(rng.expovariate(1 / mean_words))))
        return {"role": ("user", "assistant")[n % 2], "content": content}

    return [[message(n) for n in range(messages)] for _ in range(runs)]


def _generated_flight() -> list[list[float]]:
    rng, pose, poses = random.Random(0), [0.0] * 7, []
    for n in range(6000):
        pose = [round(value + rng.gauss(0, 0.02), 8) for value in pose]
        poses.append([1.4e9 + n / 20, *pose])
    return poses
