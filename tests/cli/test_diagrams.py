import re
import subprocess
from xml.etree import ElementTree

import pytest
from commands import attempt, refused, run, run_json, write

from flowstate.edge import Replica

MARKUP = [
    '"]; x -> y [label="',
    "<b>&lt;</b> \\N \\",
    "`**a**` $$x$$ #35; %%{init}%%",
    "é\U0001f600\uffff\x1b\n direction LR",
]
SVG = "{http://www.w3.org/2000/svg}"


def from_dot(source):
    """The lines of each label, and the edges, as Graphviz draws them."""
    svg = subprocess.run(["dot", "-Tsvg"], input=source.encode(), capture_output=True, check=True).stdout
    groups = [(g.get("class"), g.find(f"{SVG}title").text, g) for g in ElementTree.fromstring(svg).iter(f"{SVG}g")]
    labels = {name: [text.text for text in g.iter(f"{SVG}text")] for kind, name, g in groups if kind == "node"}
    return labels, [name.split("->") for kind, name, _ in groups if kind == "edge"]


def from_mermaid(source):
    """The same, by a grammar so narrow that no label could be anything but text."""
    assert "direction " not in source
    labels, edges = {}, []
    for line in source.splitlines()[1:-3]:
        if edge := re.fullmatch(r"  (n\d+) -[-.]-?> (n\d+)", line):
            edges.append(edge.groups())
        else:
            name, label = re.fullmatch(r'  (n\d+)\["((?:[A-Za-z0-9 ,=()]|#\d+;|<br>)*)"\](?::::\w+)?', line).groups()
            labels[name] = [re.sub(r"#(\d+);", lambda m: chr(int(m[1])), part) for part in label.split("<br>")]
    return labels, edges


languages = pytest.mark.parametrize(("language", "read"), [("dot", from_dot), ("mermaid", from_mermaid)])


@languages
@pytest.mark.parametrize("flags", [[], ["-n", "3"]])
def test_a_diagram_has_the_nodes_and_edges_of_the_log(ids, language, read, flags):
    labels, edges = read(run("log", "ann", "trip", "--format", language, *flags))
    nodes = run_json("log", "ann", "trip", *flags)
    shown = {name: label[0][:8] for name, label in labels.items()}
    assert sorted(shown.values()) == sorted(node["id"][:8] for node in nodes)
    expected = [(parent[:8], node["id"][:8]) for node in nodes for parent in node["parents"]]
    assert sorted((shown[a], shown[b]) for a, b in edges) == sorted(e for e in expected if e[0] in shown.values())
    assert [label[0][:8] for label in labels.values() if "undone" in label[0]] == [ids["car"][:8]]


@languages
def test_users_text_stays_text(language, read):
    for text in MARKUP:
        write("a", "f", {"k": text})
    labels, edges = read(run("log", "a", "f", "--format", language))
    logged = [line[line.index("k = ") :] for line in run("log", "a", "f").splitlines()]
    assert sorted(label[1] for label in labels.values()) == sorted(logged) and len(edges) == len(MARKUP) - 1


def test_a_graph_too_large_for_mermaid_gets_a_remark():
    with Replica("a", durability="normal") as replica:
        flow = replica.flow("f")
        for number in range(502):
            flow.update({"k": number}, checkpoint=False)
    assert "--limit" in attempt("log", "a", "f", "--format", "mermaid").err
    assert attempt("log", "a", "f", "--format", "mermaid", "-n", 200).err == ""
    assert "leave out --json" in refused("log", "a", "f", "--format", "dot", "--json")
