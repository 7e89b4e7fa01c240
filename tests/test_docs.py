"""Every Python block in the README and the docs runs, and every link between their pages leads somewhere.

The shell blocks are in test_docs_commands.py.
"""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from flowstate.proto import limits

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FRAMEWORK_PAGES = [ROOT / "docs" / "integrations.md", ROOT / "docs" / "langgraph.md"]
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


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from the frameworks themselves
@pytest.mark.parametrize("page", FRAMEWORK_PAGES, ids=name)
def test_the_python_blocks_of_a_page_on_frameworks_run(page, tmp_path, monkeypatch):
    """In this process, which has them loaded: a new one would spend its time importing."""
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text(program(page), "utf-8")
    runpy.run_path("page.py", run_name="__main__")["replica"].close()


@pytest.mark.parametrize("page", [page for page in PAGES if program(page) and page not in FRAMEWORK_PAGES], ids=name)
def test_the_python_blocks_of_a_page_run(page, tmp_path):
    done = run(page, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_blocks_share_a_namespace_and_a_failure_names_its_line_in_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```text\nnot code\n```\n- then\n  ```python\n  1 / x\n  ```\n")
    done = run(page, tmp_path)
    assert "line 9" in done.stderr and "ZeroDivisionError" in done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text("utf-8")))
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def constant(dotted):
    """Read from the source, since some of these modules take seconds to import."""
    module, _, wanted = dotted.rpartition(".")
    if not module:
        return getattr(limits, wanted)
    for statement in ast.parse((ROOT / f"{module.replace('.', '/')}.py").read_bytes()).body:
        if isinstance(statement, ast.Assign) and wanted in ast.unparse(statement.targets[0]).strip("()").split(", "):
            exec(ast.unparse(statement), found := {})
            return found[wanted]


def test_every_limit_is_listed_with_its_value():
    listed, text = {}, (ROOT / "docs/reference.md").read_text()
    units = {"": 1, "B": 1, "s": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
    for limit, dotted in re.findall(r"\| ([^|\n]+) \| `([\w.]+)` \|$", text, re.MULTILINE):
        number, _, unit = limit.partition(" ")
        listed[dotted] = int(number.replace(",", "")) * units[unit]
    wanted = {name for name in vars(limits) if name.startswith("MAX_")} | listed.keys()
    assert listed == {name: constant(name) for name in wanted}
