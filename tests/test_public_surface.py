"""A program that follows the last release's docs keeps working, or the changelog gives the step that mends it.

public_surface.txt lists that release's names, and changes only at a release. Run this file to print today's list.
tests/frozen holds the other promise, that what a release stored still opens.
"""

import ast
import dataclasses
import enum
import inspect
import re
import sys
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Generic
from unittest.mock import Mock

import click

from flowstate import inspector
from flowstate.cli.commands import flowstate
from flowstate.cloud import Aggregator, Service
from flowstate.cloud.serving import http
from flowstate.edge import Replica
from flowstate.integrations import mcp
from flowstate.integrations.tools import Toolbox

ROOT = Path(__file__).parents[1]
RELEASED = Path(__file__).with_name("public_surface.txt")
MANUAL = Path(__file__).parents[1] / "docs" / "reference.md"

INTEGRATIONS = [f"integrations.{name}" for name in ("langchain", "langgraph", "llamaindex", "mcp", "openai", "tools")]
INTEGRATIONS += ["integrations.redis", "integrations.ros"]
PACKAGES = ["audit", "cli", "cloud", "edge", "inspector", "memory", "simulations", *INTEGRATIONS]

# Calls return these, so their members are promised. They cannot be imported, so their names and modules are not.
RETURNED = {
    "audit.Proof.writers()[]": "audit.proofs.Authorship",
    "audit.Repair.losses[]": "audit.salvage.Loss",
    "audit.SignedNode.records[]": "audit.signed_nodes.Record",
    "cloud.Aggregator.flow()": "cloud.flow.CloudFlow",
    "edge.State.view(dict)": "sync.flow.state.DictView",
    "edge.State.view(list)": "sync.flow.state.ListView",
    "memory.AsyncMemory.tool()": "memory.asynchronous.AsyncTool",
    "memory.Memory.tool()": "memory.recorder.tools.Tool",
    "memory.Step.calls[]": "memory.messages.steps.Call",
    "memory.Step.results[]": "memory.messages.neutral.Result",
    "simulations.BrokenInvariant.violations[]": "simulations.violations.Violation",
    "simulations.Simulation.conditions()": "simulations.world.wires.Conditions",
}
# Callers only pass these on. A FlowReader is any flow.
OPAQUE = {"Backup", "FlowReader", "Neutral", "Trace"}
# Only the library makes these, and so it is with errors and most records.
MADE_HERE = {"AsyncFlow", "AsyncLease", "Bundle", "CloudFlow", "Flow", "Lease", "Proof", "State", "Watch", "WriteQueue"}
RECORDS_MADE_BY_CALLERS = {
    "Add",
    "Append",
    "Atomic",
    "Candidate",
    "Discard",
    "Increment",
    "Insert",
    "Move",
    "Remove",
    "Text",
}
# No underscore, and yet no promise.
WITHHELD_ARGUMENTS = {"tuning", "environment"}
WITHHELD_MEMBERS = {"Committed.to_json", "Step.details"}

PROTOCOLS = {"__aenter__", "__call__", "__enter__", "__getitem__"}
TOKEN = "x" * 32


def is_ours(kind):
    return kind.__module__.startswith("flowstate.")


def load(name):
    module, _, member = name.rpartition(".")
    return getattr(import_module(f"flowstate.{module}"), member)


@cache
def exported():
    names = [f"{package}.{name}" for package in PACKAGES for name in import_module(f"flowstate.{package}").__all__]
    return {name: load(name) for name in names}


def classes():
    named = {name: kind for name, kind in exported().items() if inspect.isclass(kind)}
    return named | {name: load(where) for name, where in RETURNED.items()}


def foreign_bases(kind):
    bases = {base for own in filter(is_ours, kind.__mro__) for base in own.__bases__}
    return [base for base in bases - {object, Generic} if not is_ours(base)]


def assigned_attributes(kind):
    if not inspect.isfunction(init := vars(kind).get("__init__")) or dataclasses.is_dataclass(kind):
        return []
    nodes = ast.walk(ast.parse(f"if True:\n{inspect.getsource(init)}"))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return [node.attr for node in stored if ast.unparse(node.value) == "self"]


def members(kind):
    """By name; None for an attribute. What a framework's base class declares is the framework's to change."""
    found = {}
    for own in filter(is_ours, reversed(kind.__mro__)):
        found |= dict.fromkeys([*inspect.get_annotations(own), *assigned_attributes(own)]) | dict(vars(own))
    inherited = {name for base in foreign_bases(kind) for name in (*dir(base), *getattr(base, "model_fields", ()))}
    return {
        name: member
        for name, member in found.items()
        if (name in PROTOCOLS or not name.startswith("_"))
        and name not in (*inherited, "internal", "host")  # those two are for our own tools
        and f"{kind.__name__}.{name}" not in WITHHELD_MEMBERS
    }


def has_public_constructor(name, kind):
    is_record = dataclasses.is_dataclass(kind) or issubclass(kind, tuple | enum.Enum | BaseException)
    if is_record or name in RETURNED:
        return kind.__name__ in RECORDS_MADE_BY_CALLERS
    return kind.__name__ not in MADE_HERE and inspect.isfunction(kind.__init__) and is_ours(kind.__init__)


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [one for one in listed if one.name not in {"self", "cls", *WITHHELD_ARGUMENTS}]


def show(default):
    return default.__name__ if inspect.isclass(default) else repr(default)


def call_lines(name, function):
    """One line for all that can be passed by position, and one for each keyword-only parameter."""
    positional = []
    for one in parameters(function):
        default = "" if one.default is one.empty else f"={show(one.default)}"
        if one.kind is one.KEYWORD_ONLY:
            yield f"{name}(*, {one.name}{default})"
        else:
            unnamed = {one.POSITIONAL_ONLY: "_", one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}
            positional.append(unnamed.get(one.kind, "") + one.name * (one.kind is not one.POSITIONAL_ONLY) + default)
    yield f"{name}({', '.join(positional)})" + " is awaited" * inspect.iscoroutinefunction(function)


def class_lines(name, kind):
    if name not in RETURNED:
        yield f"{name} is a class"
    ancestors = {other for other, base in exported().items() if base is not kind and base in kind.__mro__[1:]}
    for base in ancestors | {base.__name__.partition("[")[0] for base in foreign_bases(kind)}:
        yield f"{name} derives from {base}"
    if hasattr(kind, "_fields"):  # callers unpack it, so it cannot grow
        yield f"{name} unpacks to {', '.join(kind._fields)}"
    if has_public_constructor(name, kind):
        yield from call_lines(name, kind.__init__)
    for member, value in members(kind).items():
        if field := getattr(kind, "model_fields", {}).get(member):
            yield f"{name}(*, {member}{'' if field.is_required() else f'={show(field.default)}'})"
        if isinstance(value, staticmethod | classmethod):
            yield f"{name}.{member} needs no instance"
            value = value.__func__
        if inspect.isfunction(value):
            yield from call_lines(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}"


def python_lines():
    for name, kind in classes().items():
        yield from class_lines(name, kind)
    for name, value in exported().items():
        if inspect.isfunction(value):
            yield from call_lines(name, value)
        elif not inspect.isclass(value):
            yield f"{name} = {value!r}"


def command_lines(name, command):
    yield name
    context = click.Context(command)
    for word in getattr(command, "commands", ()):
        yield from command_lines(f"{name} {word}", command.resolve_command(context, [word])[1])
    for place, one in enumerate([one for one in command.params if isinstance(one, click.Argument)], 1):
        word = one.make_metavar(context).strip("[]")
        yield f"{name} argument {place}: {word}{'?' * (not one.required)}{parameter_facts(one)}"
        yield from (f"{name} {word} may be {choice}" for choice in getattr(one.type, "choices", ()))
    for one in [one for one in command.params if isinstance(one, click.Option)]:
        for flag in one.opts:
            yield f"{name} {flag}{' VALUE' * (not one.is_flag)}{', required' * one.required}{parameter_facts(one)}"
        yield from (f"{name} {one.opts[-1]} may be {choice}" for choice in getattr(one.type, "choices", ()))


def parameter_facts(parameter):
    default = parameter.to_info_dict()["default"]
    return ", repeatable" * parameter.multiple + (
        "" if default is None or default is False else f", default {default!r}"
    )


def property_lines(name, schema):
    for key in schema["properties"]:
        yield f"{name} {key}" + ", required" * (key in schema.get("required", ()))


def inspector_lines(app):
    description = app.openapi()
    yield from ("inspector GET /", f"inspector GET {app.openapi_url}")
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            yield (name := f"inspector {method.upper()} {path}")
            for one in operation.get("parameters", ()):
                default = f", default {one['schema']['default']!r}" if "default" in one["schema"] else ""
                yield f"{name} {one['in']} {one['name']}{', required' * one['required']}{default}"
            if body := operation.get("requestBody"):
                model = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                yield from property_lines(f"{name} body", description["components"]["schemas"][model])


def served_lines():
    for route in http.create_app(Mock(), None, None, None).routes:
        keys = re.findall(r'query_params.get\("(\w+)"', inspect.getsource(route.endpoint))
        for method in route.methods - {"HEAD"}:
            yield (name := f"service {method} {route.path}")
            yield from (f"{name} query {key}" for key in keys)
    with Replica(":memory:") as replica:
        yield from inspector_lines(inspector.create_app(replica, TOKEN))
        toolbox = Toolbox(replica)
        guarded = inspect.getclosurevars(mcp.create_http_app(toolbox, token=TOKEN)).nonlocals["inner"]
        yield from (f"mcp {route.path}" for route in guarded.routes)
        for tool in toolbox.schemas("responses"):
            yield f"tool {tool['name']}"
            yield from property_lines(f"tool {tool['name']}", tool["parameters"])


def setting_lines():
    for path in (
        path for folder in ("sync", "edge", "cloud", "inspector", "cli") for path in (ROOT / folder).rglob("*.py")
    ):
        yield from (f"variable {name}" for name in re.findall(r'"(FLOWSTATE_\w+)"', path.read_text("utf-8")))
    with TemporaryDirectory() as folder, Aggregator.create(folder, "nats://127.0.0.1:1") as aggregator:
        metrics = Service(aggregator)._dispatcher.metrics().decode()
    yield from (f"metric {one}" for one in re.findall(r"# TYPE (flowstate_\w+(?<!_created) \w+)", metrics))


def surface():
    return sorted({*python_lines(), *command_lines("flowstate", flowstate), *served_lines(), *setting_lines()})


def subject(line):
    """The name that a line is about: the member, keyword, command or flag at its end."""
    facts = r"=.*|\((?!\*).*| (is|derives|unpacks|needs|may be|argument|VALUE|counter|gauge|histogram)\b.*|, (def|re).*"
    return re.findall(r"\w+", re.sub(facts, "", line))[-1]


def unexplained(broken, changelog):
    steps = re.search(r"(?s)### To upgrade\n(.*?)\n##", changelog)[1]
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", steps))))
    return sorted(line for line in broken if subject(line) not in named)


def test_what_the_release_documented_is_there_or_has_an_upgrade_step():
    broken = set(RELEASED.read_text("utf-8").splitlines()) - set(surface())
    assert unexplained(broken, (ROOT / "CHANGELOG.md").read_text("utf-8")) == []


def test_only_an_upgrade_step_that_names_a_change_excuses_it():
    broken = ["edge.Flow.get(state_id=None)", "edge.Replica.sync(*, timeout=30.0)", "flowstate log --all"]
    changelog = "### To upgrade\n\n- Pass `timeout=`. Then get on.\n\n### Fixed\n\n- `--all`\n"
    assert unexplained(broken, changelog) == [broken[0], broken[2]]


def annotated():
    """Each promised annotation, with its place and the module whose names it uses."""
    functions = {name: value for name, value in exported().items() if inspect.isfunction(value)}
    for name, kind in classes().items():
        if has_public_constructor(name, kind):
            functions[name] = kind.__init__
        for member, value in members(kind).items():
            value = value.func if isinstance(value, cached_property) else getattr(value, "fget", value)
            if inspect.isfunction(value := getattr(value, "__func__", value)):
                functions[f"{name}.{member}"] = value
            elif member in (fields := inspect.get_annotations(kind)):
                yield f"{name}.{member}", fields[member], kind.__module__
    for name, function in functions.items():
        yield name, inspect.signature(function).return_annotation, function.__module__
        yield from ((name, one.annotation, function.__module__) for one in parameters(function))


def test_no_promised_name_takes_or_returns_an_internal_type():
    known = {kind.__name__ for kind in classes().values()} | OPAQUE
    leaks = {
        f"{place}: {word}"
        for place, annotation, module in annotated()
        for word in set(re.findall(r"\w+", str(annotation))) - known
        if inspect.isclass(kind := vars(sys.modules[module]).get(word)) and is_ours(kind)
    }
    assert not leaks


def test_the_manual_names_each_package():
    text = MANUAL.read_text("utf-8")
    assert [name for name in PACKAGES if f".{name.rpartition('.')[2]}`" not in text] == []


if __name__ == "__main__":
    print(*surface(), sep="\n")
