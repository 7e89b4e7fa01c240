"""What gets installed: all of it, in layers, and working away from the checkout."""

import ast
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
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
# Within a folder, a subfolder imports only the subfolders that are listed for it.
ROOMS = {
    "sync/graph": "",
    "sync/document": "graph",
    "sync/storage": "graph",
    "sync/history": "graph document storage",
    "sync/flow": "graph document storage history",
    "sync/protocol": "graph history",
    "sync/nats": "",
    "edge/checkpoints": "",
    "edge/redaction": "",
    "proto/value_types": "",
    "cloud/broker": "",
    "cloud/postgres": "",
    "cloud/serving": "broker",
    "cloud/trimmed": "",
    "memory/messages": "",
    "memory/context": "messages",
    "memory/importing": "messages",
    "memory/recall": "messages",
    "memory/recorder": "messages",
    "integrations/tools": "",
    "integrations/langchain": "tools",
    "integrations/langgraph": "",
    "integrations/llamaindex": "",
    "integrations/yjs": "",
    "integrations/redis": "",
    "integrations/ros": "",
    "simulations/ledger": "",
    "simulations/world": "ledger",
    "simulations/checks": "ledger world",
    "simulations/report": "ledger world",
    "simulations/scenarios": "ledger world checks",
    "cli/display": "",
    "cli/commands": "display",
    "cli/demo": "display",
}


def package_of(source):
    return ".".join(["flowstate", *source.parent.parts])


MODULES = {f"{package_of(source)}.{source.stem}".removesuffix(".__init__"): source for source in SOURCES}


@cache
def tree_of(source):
    return ast.parse((ROOT / source).read_bytes())


@cache
def walk(node):
    if isinstance(node, ast.Module):
        return [inner for block in node.body for inner in walk(block)]
    return list(ast.walk(node))


@cache
def imports(source):
    """Those inside functions and under TYPE_CHECKING too."""
    return list(imports_in(source))


def imports_in(source):
    for node in walk(tree_of(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package_of(source))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imported_sources(source):
    ours = (name for name in imports(source) if name.startswith("flowstate."))
    return {MODULES.get(name) or MODULES[name.rpartition(".")[0]] for name in ours} - {source}


def room_of(source):
    return "/".join(source.parts[:2]) if len(source.parts) > 2 else None


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    """Functions, classes, variables, and the attributes that are set on `self`."""
    for node in walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def foreign_attributes(tree):
    """The private attributes that a module uses and does not define. Without types, this goes by their names."""
    defined = {block: set(defined_in(block)) for block in tree.body}
    for block in tree.body:
        for node in walk(block):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                owners = {other for other, names in defined.items() if node.attr in names}
                # `super()._x` and `self._other._x` are not the class's own `_x`.
                if not (owners if isinstance(node.value, ast.Name) else owners - {block}):
                    yield node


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


def test_imports_between_subfolders_run_one_way():
    assert ROOMS.keys() == set(map(room_of, SOURCES)) - {None}
    forbidden = [
        f"{source} imports {target}"
        for source in SOURCES
        for target in imported_sources(source)
        if room_of(source) and room_of(target) and target.parts[0] == source.parts[0]
        if target.parts[1] not in (source.parts[1], *ROOMS[room_of(source)].split())
    ]
    assert forbidden == []


def test_imports_within_the_langgraph_integration_run_one_way():
    order = ["encoding", "threads", "merging"]
    sources = [source for source in SOURCES if room_of(source) == "integrations/langgraph"]
    layers = {source: order.index(source.parts[2]) if source.parts[3:] else len(order) for source in sources}
    assert [(a, b) for a in sources for b in imported_sources(a) if layers.get(b, 0) > layers[a]] == []


def test_no_folder_has_more_than_25_modules():
    assert [folder for folder, count in Counter(source.parent for source in SOURCES).items() if count > 25] == []


def test_the_protocol_reaches_history_only_through_the_port():
    used = {target for source in SOURCES if room_of(source) == "sync/protocol" for target in imported_sources(source)}
    assert {target.name for target in used if room_of(target) == "sync/history"} == {"port.py"}


def test_no_modules_import_each_other_in_a_circle():
    TopologicalSorter({source: imported_sources(source) for source in SOURCES}).prepare()  # raises CycleError


def test_no_module_uses_the_private_names_of_another():
    """Other libraries' names are not judged. A module such as `_chat` is private to the package that it is in."""
    ours = {name for source in SOURCES for name in defined_in(tree_of(source))}
    ours -= {"_fields", "_connect_command", "_connect_to_server", "_transport"}  # also NamedTuple's and nats-py's
    used = [
        f"{source}:{node.lineno} uses {ast.unparse(node)}"
        for source in SOURCES
        for node in foreign_attributes(tree_of(source))
        if node.attr in ours
    ]
    for source in SOURCES:
        for name in imports(source):
            owner, private, _ = name.partition("._")
            is_own_module = f"{package_of(source)}.".startswith(f"{owner}.") and not is_private(name.split(".")[-1])
            if private and owner.startswith("flowstate.") and not name.endswith("__") and not is_own_module:
                used.append(f"{source} imports {name}")
    assert used == []


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("class A:\n def f(self, other): self._x = other._x", []),
        ("class A:\n _x = 1\ndef f(b): return b.a._x", []),
        ("def f(flow): return flow._x", ["flow._x"]),
        ("class A(Base):\n def f(self): return self._x", ["self._x"]),
        ("class A(Base):\n def _x(self): return super()._x()", ["super()._x"]),
        ("class A:\n def _x(self): return self.b._x()", ["self.b._x"]),
    ],
)
def test_the_search_for_private_attributes_tells_a_modules_own_from_others(code, found):
    assert list(map(ast.unparse, foreign_attributes(ast.parse(code)))) == found


def test_the_memory_and_the_integrations_import_only_what_is_public():
    packages = ["flowstate.audit", "flowstate.cloud", "flowstate.edge", "flowstate.memory"]
    public = {*packages, *(f"{package}.{name}" for package in packages for name in import_module(package).__all__)}
    public.add("flowstate.proto.importing.load")  # an import statement, which reaches nothing of a replica
    private = [
        f"{source} imports {name}"
        for source in SOURCES
        if source.parts[0] in ("memory", "integrations")
        for name in imports(source)
        if name.startswith("flowstate.") and name.split(".")[1] != source.parts[0] and name not in public
        if not name.startswith("flowstate.proto.thread_")  # a stored format, which the tools read too
    ]
    private += [
        f"{source}:{node.lineno} uses {ast.unparse(node)}"
        for source in SOURCES
        if source.parts[0] in ("memory", "integrations")
        for node in walk(tree_of(source))
        if isinstance(node, ast.Attribute) and node.attr in ("internal", "host")
    ]
    assert private == []


def test_the_format_and_the_merge_import_no_io():
    banned = {"aiosqlite", "asyncio", "nats", "socket", "sqlite3", "subprocess", "time"}
    pure = [
        source for source in SOURCES if source.parts[0] == "proto" or room_of(source) in ("sync/graph", "sync/document")
    ]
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
