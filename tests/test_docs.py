"""Every Python block in the README and the docs runs, and every link between their pages leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from flowstate.proto import limits

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def name(page):
    return str(page.relative_to(ROOT))


def program(page):
    """The page's Python blocks as one program, each on the lines that it has in the page."""
    text, source = page.read_text("utf-8"), ""
    for block in FENCE.finditer(text):
        if block[2] in ("python", "py"):
            source += "\n" * (text.count("\n", 0, block.start(3)) - source.count("\n"))
            source += re.sub(f"(?m)^{block[1]}", "", block[3])
    return source


def run(page, folder):
    script = folder / f"{page.name}.py"
    script.write_text(program(page), "utf-8")
    return subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=name)
def test_the_python_blocks_of_a_page_run(page, tmp_path):
    done = run(page, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_blocks_share_a_namespace_and_a_failure_names_its_line_in_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```text\nnot code\n```\n- then\n  ```python\n  1 / x\n  ```\n")
    done = run(page, tmp_path)
    assert "line 9" in done.stderr and "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text("utf-8")))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_limit_is_listed_with_its_value():
    listed = {}
    for number, unit, constant in re.findall(
        r"\| ([\d,]+) ?(\w*) \| `(\w+)` \|", (ROOT / "docs/limits.md").read_text()
    ):
        listed[constant] = int(number.replace(",", "")) << {"KiB": 10, "MiB": 20, "GiB": 30}.get(unit, 0)
    wanted = {name for name in vars(limits) if name.startswith("MAX_")} | listed.keys()
    assert listed == {name: getattr(limits, name) for name in wanted}
