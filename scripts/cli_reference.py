"""Writes the reference in docs/cli.md from the commands themselves. With --check it only says whether that is stale."""

import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from flowstate.cli.command import Command, LazyCommand
from flowstate.cli.commands import SECTIONS

PAGE = Path(__file__).parents[1] / "docs" / "cli.md"
START, END = "<!-- From here on, scripts/cli_reference.py writes this section. -->\n", "<!-- End of its part. -->\n"
EXPLAINED_ONCE = {"--json", "--secret-file", "--branch", "--timeout", "DIR", "FLOW", "STATE"}
"""The page's rules explain these, so a command's row only names them."""


def leaves(one: click.Command, prefix: str = "") -> Iterator[tuple[str, Command]]:
    if isinstance(one, LazyCommand):
        yield f"{prefix}{one.name}", one.load()
    for child in getattr(one, "commands", {}).values():
        yield from leaves(child, f"{prefix}{one.name} ")


def spelling(parameter: click.Parameter, context: click.Context) -> str:
    value = parameter.make_metavar(context)
    if not isinstance(parameter, click.Option):
        return value
    value = "" if parameter.is_flag else f" {value.strip('[]')}"
    return ", ".join(parameter.opts) + value + "…" * parameter.multiple


def meaning(parameter: click.Parameter) -> str:
    about = parameter.to_info_dict()
    if about["envvar"]:
        return f"or `{about['envvar']}`: {parameter.help}"
    default = isinstance(parameter, click.Option) and about["default"]
    return f"{parameter.help} (default: `{default}`)" if default else str(parameter.help)


def row(name: str, command: Command) -> str:
    context = click.Context(command)
    usage, lines = [name], [" ".join(f"{command.short_help} {inspect.cleandoc(command.help or '')}".split())]
    for parameter in command.params:
        text = spelling(parameter, context)
        shared = text.split()[0].strip("[]") in EXPLAINED_ONCE
        if isinstance(parameter, click.Argument) or parameter.required:
            usage.append(text.rpartition(", ")[2])
        elif shared and not text.startswith(("--json", "--secret-file")):
            usage.append(f"[{text.split()[0]}]")
        if not shared:
            lines.append(f"`{text}` {meaning(parameter)}")
    if command.at_most_one:
        amount = "Exactly" if command.exactly_one else "At most"
        lines.append(f"{amount} one of {', '.join(f'`{flag}`' for flag in command.at_most_one)}.")
    cells = f"`{' '.join(usage)}`", "<br>".join(lines)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def reference() -> str:
    return "".join(
        f"\n### {title}\n\n| `flowstate` | What it does |\n|---|---|\n"
        + "".join(row(*leaf) for one in commands for leaf in leaves(one))
        for title, commands in SECTIONS.items()
    )


if __name__ == "__main__":
    page = PAGE.read_text("utf-8")
    before, _, after = re.split(f"{re.escape(START)}|{re.escape(END)}", page)
    fresh = f"{before}{START}{reference()}\n{END}{after}"
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(fresh, "utf-8")
    elif fresh != page:
        sys.exit("docs/cli.md is stale: run python scripts/cli_reference.py")
