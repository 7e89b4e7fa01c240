"""The HTML report: one page with inline SVG, which loads nothing and runs no script."""

from __future__ import annotations

import html
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .facts import Facts
from .units import show_bytes, show_time

MAX_ROWS = 200
_WIDTH, _LEFT, _RIGHT = 1060, 110, 24
_STATES = {
    "connected": "#cfe3d4",
    "poor link": "#f0d584",
    "peers only": "#7fb0d9",
    "one way": "#e8964a",
    "cut off": "#c2453a",
    "disk full": "#8a67b8",
    "down": "#39414d",
}
_TICKS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 604800)
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;color:#1d232b;background:#fff;max-width:1060px;margin:32px auto;padding:0 20px}
h1{font-size:28px;margin:0}h1 small,.note,th,.tile span{color:#5a6472;font-weight:400}h1 small{font-size:16px}
h2{font-size:18px;margin:32px 0 2px}p{margin:6px 0;max-width:52em}.note{font-size:14px}
.verdict{padding:10px 14px;border-radius:6px;margin:16px 0;background:#e6f2e9;color:#19562b;overflow-wrap:anywhere}
.verdict.broken{background:#fbe7e4;color:#8f2117}ul{margin:4px 0}
.tiles{display:grid;grid-template-columns:repeat(auto-fit,minmax(165px,1fr));gap:10px}
.tile{border:1px solid #dde2e8;border-radius:6px;padding:10px 14px}
.tile b{display:block;font-size:21px;white-space:nowrap}
.tile span{font-size:13px;display:block;line-height:1.3}
.pair{display:grid;grid-template-columns:repeat(auto-fit,minmax(min(420px,100%),1fr));gap:0 36px}
.chart{overflow-x:auto}svg{width:100%;min-width:720px;display:block}svg text{font-size:12px;fill:#5a6472}
svg .event{fill:#1d232b;stroke:#fff;stroke-width:2.5px;stroke-linejoin:round;paint-order:stroke}
.rows{max-height:420px;overflow:auto}table{border-collapse:collapse;width:100%;font-size:14px}
td,th{text-align:left;padding:5px 12px 5px 0;border-bottom:1px solid #e8ebef;vertical-align:top}
th{position:sticky;top:0;background:#fff}td{overflow-wrap:break-word;max-width:260px}
.n{text-align:right;font-variant-numeric:tabular-nums;white-space:nowrap}code{font:13px ui-monospace,monospace}
.key{display:inline-block;margin-right:14px}
.key i{display:inline-block;width:12px;height:12px;margin:0 5px -1px 0;border-radius:2px}
"""


def _text(value: object) -> str:
    """Users' text stays text: no markup, control characters or lone surrogates."""
    return html.escape("".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value)))


def render(report: Facts) -> str:
    devices = [machine for machine in report.machines if machine["name"] != "cloud"]
    tiles = [
        *((_text(result), _text(invariant)) for invariant, result in report.results.items()),
        (f"{report.writes:,}", f"writes on {len(devices):,} device{'s' * (len(devices) != 1)}"),
        (show_time(report.converged_after_s), "to converge after the last write or repair"),
        (show_time(report.upload_delay_s["longest"]), "longest wait to reach the aggregator"),
        (show_bytes(sum(device["bytes_sent"] for device in devices)), "sent by devices"),
        (f"{len(report.conflicts):,}", f"open conflict{'s' * (len(report.conflicts) != 1)}"),
        (f"{len(report.lost_to_last_write_wins):,}", "changes that last-write-wins would have lost"),
    ]
    legend = "".join(f'<span class="key"><i style="background:{c}"></i>{state}</span>' for state, c in _STATES.items())
    traffic = [
        [
            _text(device["name"]),
            f"{device['writes']:,}",
            f"{max((nodes for _, nodes in device['backlog']), default=0):,}",
            show_bytes(device["bytes_sent"]),
            show_bytes(device["bytes_received"]),
        ]
        for device in devices
    ]
    faults = [[_text(fault), f"{count:,}"] for fault, count in report.faults.items()]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(report.scenario)}: a FlowState simulation</title><style>{_STYLE}</style></head><body>
<h1>{_text(report.scenario)} <small>seed {report.seed} · {show_time(report.end_s)} of virtual time</small></h1>
<p>{_text(report.story)}</p>
{_verdict(report)}
<div class="tiles">{"".join(f'<div class="tile"><b>{big}</b><span>{small}</span></div>' for big, small in tiles)}</div>
<h2>Links and machines</h2><p class="note">{legend}<span class="key">◆ event</span></p>
{_timeline(report)}
<h2>Backlog</h2><p class="note">Nodes that some device holds and the aggregator does not.</p>
{_backlog(report.machines[0]["backlog"], report.end_s)}
<div class="pair"><section><h2>Conflicts that FlowState kept</h2>
<p class="note">Every side is there, with its author, until somebody decides.</p>{_conflicts(report)}</section>
<section><h2>What last-write-wins would have lost</h2>
<p class="note">The same writes, with the newest clock winning at each path.</p>{_losses(report)}</section>
<section><h2>Traffic</h2>{_table(["Device", "#Writes", "#Peak backlog", "#Sent", "#Received"], traffic)}</section>
<section><h2>Faults that occurred</h2>{_table(["Fault", "#Times"], faults)}</section></div>
</body></html>
"""


def _verdict(report: Facts) -> str:
    if report.violations:
        items = "".join(
            f"<li><b>{_text(one['invariant'])}</b>, at {show_time(one['time_s'])}: {_text(one['detail'])}</li>"
            for one in report.violations
        )
        return f'<div class="verdict broken"><b>An invariant was broken.</b><ul>{items}</ul></div>'
    if not report.checked:
        return '<p class="note">The invariants have not been checked yet.</p>'
    destroyed = f" Writes whose only copy the scenario destroyed: {report.writes_destroyed:,}."
    held = _text("; ".join(report.invariants).capitalize())
    return f'<div class="verdict"><b>Every invariant held.</b> {held}.{destroyed * bool(report.writes_destroyed)}</div>'


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML already. A title that starts with # heads a column of numbers."""
    if not rows:
        return "<p>None.</p>"
    styles = [' class="n"' if title.startswith("#") else "" for title in titles]

    def row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}{s}>{cell}</{tag}>" for s, cell in zip(styles, cells, strict=True)) + "</tr>\n"

    body = row("th", (title.lstrip("#") for title in titles)) + "".join(row("td", cells) for cells in rows[:MAX_ROWS])
    more = f'<p class="note">And {len(rows) - MAX_ROWS:,} more in the JSON report.</p>' * (len(rows) > MAX_ROWS)
    return f'<div class="rows"><table>{body}</table></div>{more}'


def _place(item: dict[str, Any]) -> str:
    return f'<code>{_text(item["path"])}</code><br><span class="note">{_text(item["flow"])}</span>'


def _conflicts(report: Facts) -> str:
    def side(one: dict[str, str]) -> str:
        return f'<code>{_text(one["value"])}</code> <span class="note">by {_text(one["author"])}</span>'

    rows = [[_place(conflict), "<br>".join(map(side, conflict["candidates"]))] for conflict in report.conflicts]
    return _table(["Path", "Candidates"], rows)


def _losses(report: Facts) -> str:
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for write in report.lost_to_last_write_wins:
        groups.setdefault((write["flow"], write["path"], write["kind"]), []).append(write)
    rows = []
    for writes in sorted(groups.values(), key=len):
        authors = [author for author, _ in Counter(write["author"] for write in writes).most_common()]
        names = ", ".join(authors[:3]) + (f" and {len(authors) - 3} more" if authors[3:] else "")
        example = f"{'such as ' * (len(writes) > 1)}{writes[0]['kind']} <code>{_text(writes[0]['value'])}</code>"
        rows.append(
            [_place(writes[0]), f'{example}<br><span class="note">by {_text(names)}</span>', f"{len(writes):,}"]
        )
    return _table(["Path", "Lost", "#Changes"], rows)


def _x(time_s: float, end_s: float) -> float:
    return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * min(time_s / (end_s or 1), 1), 1)


def _chart(label: str, height: int, end_s: float, shapes: Iterable[str]) -> str:
    step_s = next((step for step in _TICKS_S if end_s / step <= 10), 30 * 86400 * (1 + int(end_s // (300 * 86400))))
    axis = "".join(
        f'<path d="M{_x(time_s, end_s)} 0V{height + 4}" stroke="#dde2e8"/>'
        f'<text x="{_x(time_s, end_s)}" y="{height + 18}" text-anchor="middle">{show_time(time_s)}</text>'
        for time_s in range(0, int(end_s) + 1, step_s)
    )
    frame = f'<svg viewBox="0 0 {_WIDTH} {height + 24}" role="img" aria-label="{label}">'
    return f'<div class="chart">{frame}{axis}\n{"".join(shapes)}</svg></div>'


def _timeline(report: Facts) -> str:
    pitch = 24 if len(report.machines) <= 24 else 14 if len(report.machines) <= 50 else 3
    thickness = pitch * 3 // 4 if pitch > 3 else 3
    shapes = []
    for n, machine in enumerate(report.machines):
        y, name = 6 + n * pitch, machine["name"]
        middle = y + thickness / 2
        if pitch > 3 or n % 10 == 0:
            label = name if len(name) <= 15 else f"{name[:7]}…{name[-7:]}"
            shapes.append(f'<text x="{_LEFT - 8}" y="{middle + 4}" text-anchor="end">{_text(label)}</text>')
        for start_s, until_s, state in machine["timeline"]:
            x = _x(start_s, report.end_s)
            width = max(_x(until_s, report.end_s) - x, 0.4)
            shapes.append(
                f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{thickness}" fill="{_STATES[state]}">'
                f"<title>{_text(name)}: {state} for {show_time(until_s - start_s)} from {show_time(start_s)}</title>"
                "</rect>\n"
            )
        shapes += [
            f'<path d="M{_x(time_s, report.end_s)} {middle - 6}l6 6-6 6-6-6z" fill="#1d232b" stroke="#fff">'
            f"<title>{_text(name)}: {_text(text)} at {show_time(time_s)}</title></path>\n"
            for time_s, text in machine["events"]
        ]
        if pitch > 20:
            shapes += _captions(machine["events"], middle, report.end_s)
    return _chart("The state of each link over time", 8 + pitch * len(report.machines), report.end_s, shapes)


def _captions(events: list[tuple[float, str]], middle: float, end_s: float) -> Iterator[str]:
    """Name each event that has room on its right. The others keep their tooltip."""
    edges = [*(_x(time_s, end_s) for time_s, _ in events), _WIDTH]
    for (x, next_x), (_, text) in zip(itertools.pairwise(edges), events, strict=True):
        if next_x - x > 18 + 6.5 * len(text):
            yield f'<text class="event" x="{x + 10:.1f}" y="{middle + 4}">{_text(text)}</text>\n'


def _backlog(series: list[tuple[float, int]], end_s: float) -> str:
    # One column for each half pixel, with its peak and its last value, so that a long run stays a small page.
    columns: dict[float, tuple[int, int]] = {}
    for time_s, total in series:
        x = round(_x(time_s, end_s) * 2) / 2
        columns[x] = max(total, columns.get(x, (0, 0))[0]), total
    top, height = max([1, *(peak for peak, _ in columns.values())]), 150

    def y(nodes: int) -> float:
        return round(height - (height - 10) * nodes / top, 1)

    line = "".join(f"H{x}V{y(peak)}V{y(last)}" for x, (peak, last) in columns.items())
    shapes = [
        f'<path d="M{_LEFT} {y(nodes)}H{_WIDTH - _RIGHT}" stroke="#dde2e8"/>'
        f'<text x="{_LEFT - 8}" y="{y(nodes) + 4}" text-anchor="end">{nodes:,}</text>'
        for nodes in sorted({0, top // 2, top})
    ]
    shapes.append(f'<path d="M{_LEFT} {height}{line}H{_WIDTH - _RIGHT}V{height}" fill="#3a6fb033" stroke="#3a6fb0"/>')
    return _chart("The fleet's backlog over time", height, end_s, shapes)
