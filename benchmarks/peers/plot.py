"""One panel for each table that has a target, with a bar for each contender."""

import math
import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from report import is_peer, show
from results import OURS, Table

COLUMNS = 3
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
    values = [value for _, value in bars] + limits
    low, high = min(values) / 3, max(values)
    axes.set(xscale="log", xlim=(low, high * (high / low) ** 0.35))
    for at, (name, value) in enumerate(bars):
        colour = COLOURS[OURS if name.startswith(OURS) else "peer" if is_peer(name) else "reference"]
        axes.barh(at, value - low, left=low, height=0.7, color=colour)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.6}
        axes.annotate(show(value, unit), (value, at), (4, 0), textcoords="offset points", va="center", bbox=backing)
    for at in range(len(bars), len(bars) + len(table.unreached)):
        axes.annotate("out of reach", (low, at), (4, 0), textcoords="offset points", va="center", color="#777777")
    for limit in limits:
        axes.axvline(limit, **TARGET_STYLE)
    names = [textwrap.fill(name, 26) for name in (*(name for name, _ in bars), *table.unreached)]
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(max(len(names), 4) - 0.4, -0.6)
    axes.tick_params(which="both", length=0, labelbottom=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    met = sum(target.met for target in table.targets[:1])
    verdict = f": target {'met' if met else 'missed'}" if limits else ""
    title = f"{textwrap.fill(table.title, 46)}\n({column.removesuffix(', long')}{verdict})"
    axes.set_title(title, fontsize=10, fontweight="bold", loc="right")


def draw(tables: list[Table], caption: str, path: Path) -> None:
    tables = [table for table in tables if table.targets] or tables
    columns, rows = min(len(tables), COLUMNS), math.ceil(len(tables) / COLUMNS)
    figure = Figure(figsize=(max(5 * columns, 8), 2.9 * rows + 0.9), dpi=110, layout="constrained")
    for at, table in enumerate(tables):
        _panel(figure.add_subplot(rows, columns, at + 1), table)
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    keys.append(Line2D([], [], label="target", **TARGET_STYLE))
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"Shorter is better; each panel has its own logarithmic scale\n{caption}")
    figure.savefig(path)
