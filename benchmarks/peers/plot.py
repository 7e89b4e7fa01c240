"""One panel for each table that has a target, with a bar for each contender."""

import math
import textwrap
from pathlib import Path

from bench import DELTA
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from report import is_peer, show
from results import OURS, Table

COLUMNS = 3
CUT_AT = 3
"""A bar is cut at this multiple of FlowState's, or of the target."""
COLOURS = {OURS: "#1f6fb4", "peer": "#e39a3b", "reference": "#a8adb3"}
TARGET_STYLE = {"color": "#222222", "linestyle": (0, (3, 2)), "linewidth": 1.1}


def _bars(table: Table) -> list[tuple[str, float]]:
    """A table that compares a long history with a short one shows both."""
    first, *others = table.units
    columns = [first, others[0]] if first.endswith(", long") else [first]
    return [
        (f"{name},{column.partition(',')[2]}" if len(columns) > 1 else name, line[column])
        for name, line in table.lines.items()
        for column in columns
        if column in line
    ]


def _panel(axes: Axes, table: Table) -> None:
    (column, unit), bars = next(iter(table.units.items())), _bars(table)
    limits = [target.reference * target.most for target in table.targets[:1]]
    widest = CUT_AT * max(limits + [value for name, value in bars if name.startswith(OURS)][:2])
    end = max(limits + [min(value, widest) for _, value in bars])
    for at, (name, value) in enumerate(bars):
        colour = COLOURS[OURS if name.startswith(OURS) else "peer" if is_peer(name) else "reference"]
        axes.barh(at, min(value, end), height=0.7, color=colour)
        if value > end:
            axes.barh(at, end / 12, left=end * 0.85, height=0.7, color="none", edgecolor="white", hatch="////", lw=0)
        _label(axes, show(value, unit), min(value, end), at)
    for at in range(len(bars), len(bars) + len(table.unreached)):
        _label(axes, "out of reach", 0, at)
    for limit in limits:
        axes.axvline(limit, **TARGET_STYLE)
    names = [name.replace(DELTA, "DeltaChannel") for name in (*(name for name, _ in bars), *table.unreached)]
    axes.set_yticks(range(len(names)), [textwrap.fill(name, 26) for name in names])
    axes.set(xlim=(0, end * 1.3), ylim=(max(len(names), 5) - 0.4, -0.6), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    met, count = sum(target.met for target in table.targets), len(table.targets)
    verdict = {0: "", 1: f"; target {'met' if met else 'missed'}"}.get(count, f"; {met} of {count} targets met")
    title = f"{textwrap.fill(table.title, 44)}\n({column.removesuffix(', long')}{verdict})"
    axes.set_title(title, fontsize=10, fontweight="bold", loc="right")


def _label(axes: Axes, text: str, x: float, y: float) -> None:
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.6}
    axes.annotate(text, (x, y), (4, 0), textcoords="offset points", va="center", bbox=backing)


def draw(tables: list[Table], caption: str, path: Path) -> None:
    tables = [table for table in tables if table.targets] or tables
    columns, rows = min(len(tables), COLUMNS), math.ceil(len(tables) / COLUMNS)
    figure = Figure(figsize=(max(5 * columns, 8), 2.9 * rows + 0.9), dpi=110, layout="constrained")
    for at, table in enumerate(tables):
        _panel(figure.add_subplot(rows, columns, at + 1), table)
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    keys.append(Line2D([], [], label="target", **TARGET_STYLE))
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"Shorter is better; each panel has its own scale from zero, and a hatched bar is cut\n{caption}")
    figure.savefig(path)
