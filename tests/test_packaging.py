"""What gets installed: all of it, in layers, and working away from the checkout."""

import ast
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOT_INSTALLED = {"benchmarks", "build", "dist", "docs", "examples", "scripts", "tests"}
FOLDERS = sorted({path.parent.name for path in ROOT.glob("[a-z]*/*.py")} - NOT_INSTALLED)
SOURCES = [path.relative_to(ROOT) for folder in FOLDERS for path in sorted((ROOT / folder).rglob("*.py"))]

# A folder imports only from folders of a lower layer.
ORDER = ["proto", "sync", "edge cloud", "audit memory", "inspector integrations simulations", "cli"]
LAYERS = {folder: layer for layer, folders in enumerate(ORDER) for folder in folders.split()}


def package_of(source):
    return ".".join(["flowstate", *source.parent.parts])


def imports(source):
    for node in ast.walk(ast.parse((ROOT / source).read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package_of(source))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_the_package_list_is_complete():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted({package_of(source) for source in SOURCES})


def test_every_package_has_an_init_and_is_marked_as_typed():
    needed = {source.parent / "__init__.py" for source in SOURCES} | {Path(folder, "py.typed") for folder in FOLDERS}
    assert [path for path in needed if not (ROOT / path).exists()] == []
    assert not (ROOT / "__init__.py").exists()


def test_imports_run_one_way():
    assert sorted(LAYERS) == FOLDERS
    upward = [
        f"{source} imports {name}"
        for source in SOURCES
        for name in imports(source)
        if name.startswith("flowstate.")
        and (target := name.split(".")[1]) != source.parts[0]
        and LAYERS[target] >= LAYERS[source.parts[0]]
    ]
    assert upward == []


def test_the_memory_and_the_integrations_import_only_what_is_public():
    packages = ["flowstate.audit", "flowstate.edge", "flowstate.memory"]
    public = {*packages, *(f"{package}.{name}" for package in packages for name in import_module(package).__all__)}
    public.add("flowstate.proto.importing.load")  # an import statement, which reaches nothing of a replica
    private = [
        f"{source} imports {name}"
        for source in SOURCES
        if source.parts[0] in ("memory", "integrations")
        for name in imports(source)
        if name.startswith("flowstate.") and name.split(".")[1] != source.parts[0] and name not in public
    ]
    assert private == []


def test_the_format_and_the_merge_import_no_io():
    banned = {"aiosqlite", "asyncio", "nats", "socket", "sqlite3", "subprocess", "time"}
    pure = [source for source in SOURCES if source.parts[0] == "proto" or source.parts[:2] == ("sync", "document")]
    assert pure
    assert [(source, name) for source in pure for name in imports(source) if name.split(".")[0] in banned] == []


@pytest.mark.timeout(600)
def test_the_demo_runs_from_a_wheel_built_from_a_git_url(tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "GIT_"))}

    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source, venv = tmp_path / "source", tmp_path / "venv"
    for folder in [*FOLDERS, "tests"]:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *command, cwd=source)

    # `pip install git+…` takes these same two steps: it builds a wheel from a clone, and installs it.
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    run(*pip, "wheel", "--no-deps", f"git+{source.as_uri()}")
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    # Scenarios, templates and the like must be there too, and the tests must not.
    assert packed == {f"flowstate/{name}" for name in run("git", "ls-files", *FOLDERS, cwd=source).splitlines()}

    run(sys.executable, "-m", "venv", "--without-pip", venv)
    python = venv / "bin" / "python"
    run(*pip, "--python", python, "install", "--no-compile", "-c", ROOT / "constraints.txt", wheel)
    where = run(python, "-c", "import flowstate.edge as edge; print(edge.__file__)")
    assert Path(where.strip()).is_relative_to(venv)
    outcome = json.loads(run(venv / "bin" / "flowstate", "demo", "--json"))
    assert (outcome["network"], len(outcome["conflicts"])) == ("nats", 1)
