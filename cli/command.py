"""What we add to click's commands: loading on use, examples, --json, and flags that exclude each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import pairwise, takewhile
from typing import Any

import click
from click.core import ParameterSource

from .folders import using_secret


class Command(click.Command):
    """Its callback returns the exit status (None is 0), or raises a FlowStateError."""

    def __init__(
        self,
        name: str,
        examples: Sequence[str],
        at_most_one: Sequence[str] = (),
        exactly_one: Sequence[str] = (),
        **rest: Any,
    ) -> None:
        super().__init__(name, **rest)
        self.examples, self.at_most_one, self.exactly_one = examples, at_most_one or exactly_one, exactly_one

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # completion
            return super().parse_args(ctx, args)
        flags = {flag: one for one in self.get_params(ctx) if isinstance(one, click.Option) for flag in one.opts}
        # Click would take the second flag for the value, and `erase --path $UNSET --dry-run` would be no dry run.
        for flag, value in pairwise(takewhile(lambda word: word != "--", args)):
            if flag in flags and not flags[flag].is_flag and value.partition("=")[0] in flags:
                ctx.fail(f"Option {flag!r} requires an argument.")
        try:
            rest = super().parse_args(ctx, args)
        except click.UsageError as error:
            error.ctx = ctx  # which says whose --help to see, and which click's parser sometimes leaves out
            raise
        sources = {flag: ctx.get_parameter_source(flags[flag].name) for flag in self.at_most_one}
        given = [flag for flag, source in sources.items() if source is ParameterSource.COMMANDLINE]
        if len(given) > 1:
            ctx.fail(f"{given[1]} is not allowed with {given[0]}.")
        if self.exactly_one and not given:
            ctx.fail(f"Give one of {', '.join(self.exactly_one)}.")
        return rest

    def invoke(self, ctx: click.Context) -> Any:
        with using_secret(ctx.params.pop("secret_file", None)):
            return super().invoke(ctx)

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(f"\n  {self.short_help}\n")
        super().format_help_text(ctx, formatter)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write("\nExample:\n" + "".join(f"  {line}\n" for line in self.examples))


def command(*examples: str, json: bool = True, **rules: Sequence[str]) -> Callable[[Callable[..., Any]], Command]:
    """Declare a command. With `json` it gets the flag --json, as the parameter `as_json`. `rules` are Command's."""

    def declare(function: Callable[..., Any]) -> Command:
        declared = click.command(None, Command, examples=examples, **rules)(function)
        return click.option("--json", "as_json", is_flag=True, help="print JSON")(declared) if json else declared

    return declare


class LazyCommand(click.Command):
    """A name and a summary, which is all that a list of commands needs. `target` is module:name, from `commands`."""

    def __init__(self, name: str, target: str, summary: str) -> None:
        super().__init__(name, short_help=summary)
        self._module, self._attribute = target.split(":")

    def load(self) -> Command:
        loaded: Command = getattr(import_module(f".{self._module}", f"{__package__}.commands"), self._attribute)
        loaded.short_help = self.short_help
        return loaded


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # as they were declared, not sorted

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, found, rest = super().resolve_command(ctx, args)
        return name, found.load() if isinstance(found, LazyCommand) else found, rest
