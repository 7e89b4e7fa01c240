"""What docs/cli.md promises of each command's JSON."""

import re
from pathlib import Path

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
_ROWS = re.findall(r"^\| (`.*?`) \| (.*) \|$", re.search(r"(?s)\n## JSON\n.*?\n#", MANUAL)[0], re.M)
JSON_KEYS = {name: keys for names, keys in _ROWS for name in re.findall("`(.*?)`", names)}
_DATA = {"values", "value", "before", "after", "meta", "path", "paths", "faults", "set_aside", "unacknowledged"}
"""Under these, the keys are the user's."""


def _shapes(text):
    """The keys of each `{a, b: {c}}`, at any depth."""
    while found := re.search(r"\{([^{}]*)\}", text):
        yield {part.partition(":")[0].strip() for part in found[1].split(",")}
        text = text.replace(found[0], "")


_ALL_SHAPES = list(_shapes(" ".join(JSON_KEYS.values())))


def assert_documented(command, document):
    """It has exactly the keys that its row gives. What lies inside may be described in another row."""
    for one in document if type(document) is list else [document]:
        assert set(one) in list(_shapes(JSON_KEYS[command])), f"docs/cli.md: `{command}` prints {list(one)}"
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
