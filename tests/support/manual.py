"""What docs/cli.md promises of each command."""

import re
from pathlib import Path

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
SECTIONS = dict(re.findall(r"^### `flowstate ([^`]+)`\n(.*?)(?=^#{2,3} |\Z)", MANUAL, re.M | re.S))
_DATA = {"values", "value", "before", "after", "meta", "path", "paths", "faults", "set_aside", "unacknowledged"}
"""Under these, the keys are the user's."""


def _shapes(text):
    """The keys of each `{a, b: {c}}`, at any depth."""
    while found := re.search(r"\{([^{}]*)\}", text):
        yield {part.partition(":")[0].strip() for part in found[1].split(",")}
        text = text.replace(found[0], "")


_ALL_SHAPES = list(_shapes(MANUAL))


def assert_documented(command, document):
    """It has exactly the keys that its section gives. What lies inside may be described in another section."""
    for one in document if type(document) is list else [document]:
        assert set(one) in list(_shapes(SECTIONS[command])), f"docs/cli.md: `{command}` prints {list(one)}"
        for inner in _inside(one):
            assert any(set(inner) <= shape for shape in _ALL_SHAPES), f"docs/cli.md: `{command}` prints {list(inner)}"


def _inside(document):
    for key, value in document.items():
        # Except in the demo, `nodes` are counts by flow, or follow graph.schema.json.
        if key not in _DATA and (key != "nodes" or "network" in document):
            for one in value if type(value) is list else [value]:
                if type(one) is dict:
                    yield one
                    yield from _inside(one)
