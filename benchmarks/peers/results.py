"""What a row finds. Every figure is a cost, so lower is better."""

from dataclasses import dataclass, field

OURS = "FlowState"
SECONDS, BYTES, RATIO = "s", "B", "x"


@dataclass(frozen=True)
class Target:
    measure: str
    value: float
    against: str
    reference: float
    unit: str
    most: float
    """The highest ratio of the value to the reference that meets it."""

    @property
    def ratio(self) -> float:
        return self.value / self.reference

    @property
    def met(self) -> bool:
        return self.ratio <= self.most


@dataclass
class Table:
    title: str
    method: str
    units: dict[str, str]
    """For each column. The first is the one that is plotted."""
    lines: dict[str, dict[str, float]]
    """For each contender, the columns that apply to it."""
    targets: list[Target] = field(default_factory=list)
    unreached: dict[str, str] = field(default_factory=dict)
    """Why a contender has no figure, or lacks some."""
    samples: dict[str, list] = field(default_factory=dict)


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]
