"""A history as a Mermaid flowchart or a Graphviz graph, with arrows from parent to child.

Users' text appears only inside labels, where every character that either language could act on is escaped.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ...edge import Node
from .output import safe
from .states import marks_of, short, summarise

_MERMAID_EDGES, _MERMAID_CHARS = 500, 50_000
"""Past either, Mermaid draws nothing unless it is configured to."""
_LABEL_CHARS = 120
_STYLES = {
    # the class: its Mermaid style, and its DOT attributes
    "undone": ("stroke-dasharray:4,color:#888", 'style="rounded,dashed", fontcolor=gray50'),
    "revoked": ("stroke:#c00", "color=red3"),
    "checkpoint": ("stroke-width:3px", "penwidth=3"),
}


def mermaid(nodes: Sequence[Node]) -> Iterator[str]:
    names = _names(nodes)
    yield "flowchart TB"
    for node in nodes:
        style = _style(node)
        yield f'  {names[node.id]}["{"<br>".join(map(_for_mermaid, _label(node)))}"]{f":::{style}" if style else ""}'
    for parent, child, restores in _edges(nodes, names):
        yield f"  {parent} {'-.->' if restores else '-->'} {child}"
    for name, (look, _) in _STYLES.items():
        yield f"  classDef {name} {look}"


def fits_mermaid(lines: Sequence[str]) -> bool:
    edges = sum("->" in line for line in lines)
    return edges <= _MERMAID_EDGES and sum(len(line) + 1 for line in lines) <= _MERMAID_CHARS


def dot(nodes: Sequence[Node]) -> Iterator[str]:
    names = _names(nodes)
    yield "digraph history {"
    yield '  node [shape=box, style=rounded, fontname="sans-serif"]'
    for node in nodes:
        label, style = "\\n".join(map(_for_dot, _label(node))), _style(node)
        yield f'  {names[node.id]} [label="{label}"{f", {_STYLES[style][1]}" if style else ""}]'
    for parent, child, restores in _edges(nodes, names):
        yield f"  {parent} -> {child}{' [style=dashed]' if restores else ''}"
    yield "}"


def _names(nodes: Sequence[Node]) -> dict[str, str]:
    return {node.id: f"n{number}" for number, node in enumerate(nodes, 1)}


def _edges(nodes: Sequence[Node], names: dict[str, str]) -> Iterator[tuple[str, str, bool]]:
    """The last part says whether the parent is the state that a rewind restores."""
    for node in nodes:
        for parent in node.parents:
            if parent in names:
                yield names[parent], names[node.id], parent in (node.target or "")


def _label(node: Node) -> list[str]:
    marks, summary = ", ".join(marks_of(node)), summarise(node)
    summary = summary if len(summary) <= _LABEL_CHARS else f"{summary[: _LABEL_CHARS - 3]}..."
    return [safe(f"{short(node.id)} {node.author}{f' ({marks})' if marks else ''}"), safe(summary)]


def _style(node: Node) -> str | None:
    return next((name for name in _STYLES if getattr(node, name)), None)


def _for_mermaid(text: str) -> str:
    # A label may be read as HTML, Markdown, mathematics and icons, so only what is inert in them all is left.
    # Even in quotes, `direction LR` makes a statement of its line.
    return re.sub(r"[^A-Za-z0-9 ,=()]|(?<=direction) ", lambda match: f"#{ord(match[0])};", text)


def _for_dot(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
