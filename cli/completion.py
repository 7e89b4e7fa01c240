"""Tab completion: click's, with the names that the folder on the command line holds.

Names come from other devices, so no shell may evaluate one: each is passed as data, and quoted when it is inserted.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click
from click.shell_completion import CompletionItem, FishComplete, ShellComplete, ZshComplete

from ..proto.errors import FlowStateError
from .command import command
from .commands import flowstate
from .display.output import safe
from .folders import is_evicted, open_either, preview_flow, using_secret

MAX_OFFERS = 2000
_RECENT_STATES = 20

_Offers = list[CompletionItem[str]]


class _Shell(ShellComplete):
    def get_completions(self, args: list[str], incomplete: str) -> _Offers:
        found = super().get_completions(args, incomplete)
        # Click drops the start of --flag=value, and the shells replace the whole word.
        flag = "".join(re.findall(r"^--[\w-]+=", incomplete))
        return [
            CompletionItem(flag * (one.type == "plain") + one.value, one.type, safe(one.help or ""))
            for one in found[:MAX_OFFERS]
            if safe(one.value) == one.value
        ]


class _Zsh(_Shell, ZshComplete):
    pass


class _Fish(_Shell, FishComplete):
    # A name may hold a comma, and the newest state comes first.
    source_template = FishComplete.source_template.replace('split ","', 'split -m1 ","').replace("--no-files", "-f -k")


class _Bash(_Shell):
    """Click's own script inserts names unquoted, and cuts the typed word at a colon."""

    source_template = r"""%(complete_func)s() {
    local item
    while IFS= read -r item; do
        case $item in
            plain,*) COMPREPLY+=("${item#plain,}") ;;
            file,*) compopt -o default ;;
            dir,*) compopt -o dirnames ;;
        esac
    done < <(env TYPED="${COMP_LINE:0:COMP_POINT}" REPLACED="$2" %(complete_var)s=bash_complete "${1/#\~\//$HOME/}")
}
complete -F %(complete_func)s %(prog_name)s
"""

    def get_completion_args(self) -> tuple[list[str], str]:
        words, self._quote = _split(os.environ["TYPED"])
        # Bash replaces only what follows the last colon, equals sign or open quote.
        self._kept = max(len(words[-1]) - len(_split(self._quote + os.environ["REPLACED"])[0][-1]), 0)
        return words[1:-1], words[-1]

    def format_completion(self, item: CompletionItem[str]) -> str:
        text = item.value[self._kept :]
        if self._quote == "'":
            text = text.replace("'", r"'\''")
        elif self._quote == '"':
            text = re.sub(r'([$`"\\])', r"\\\1", text).replace("!", r'"\!"')
        else:
            text = re.sub(r"([^\w@%+=:,./\x80-\U0010ffff-])", r"\\\1", text)
        return f"{item.type},{text}"


def _split(line: str) -> tuple[list[str], str]:
    """The words of an unfinished line, the last of which may be empty, and the quote that is still open."""
    for quote in "", "'", '"':
        with suppress(ValueError):
            *words, last = shlex.split(f"{line}_{quote}")
            return [*words, last[:-1]], quote
    return [""], ""


_SHELLS: dict[str, type[_Shell]] = {"bash": _Bash, "zsh": _Zsh, "fish": _Fish}


@command(
    'eval "$(flowstate completion bash)"   # in ~/.bashrc',
    'eval "$(flowstate completion zsh)"    # in ~/.zshrc, after compinit',
    "flowstate completion fish > ~/.config/fish/completions/flowstate.fish",
    json=False,
)
@click.argument("shell", metavar="SHELL", type=click.Choice(_SHELLS), help="bash (4 or later), zsh or fish")
def completion(shell: str) -> None:
    """It completes commands, flags, folders, flows, branches, the newest states and devices, up to 2,000 words."""
    print(_for_shell(shell).source(), end="")


def answer_shell(instruction: str) -> int:
    """Print what a script asks for with _FLOWSTATE_COMPLETE=SHELL_complete."""
    if (shell := instruction.removesuffix("_complete")) not in _SHELLS:
        return 2
    print(_for_shell(shell).complete())
    return 0


def _for_shell(shell: str) -> _Shell:
    return _SHELLS[shell](flowstate, {}, "flowstate", "_FLOWSTATE_COMPLETE")


def _from_folder(names: Callable[[Any, dict[str, str]], dict[str, str]]) -> Callable[..., _Offers]:
    """`names` gets the open folder and the arguments so far, and returns each name with its description."""

    def complete(context: click.Context, _: click.Parameter, typed: str) -> _Offers:
        # When the line ends in a flag that waits for its value, click leaves the arguments unparsed.
        places = [one.name for one in context.command.params if isinstance(one, click.Argument)]
        given = dict(zip(places, context.args, strict=False)) | {k: v for k, v in context.params.items() if v}
        folder, secret = (os.path.expanduser(os.path.expandvars(given.get(k, ""))) for k in ("folder", "secret_file"))
        with (
            suppress(FlowStateError, OSError),  # Tab is no place for an error
            using_secret(secret if os.path.isfile(secret) else None),
            open_either(folder) as holder,
        ):
            found = names(holder, given) if folder and not is_evicted(holder, given.get("flow_name", "")) else {}
            return [CompletionItem(name, help=about) for name, about in found.items() if name.startswith(typed)]
        return []

    return complete


@_from_folder
def complete_flows(holder: Any, given: dict[str, str]) -> dict[str, str]:
    return dict.fromkeys(holder.flows(), "")


@_from_folder
def complete_devices(holder: Any, given: dict[str, str]) -> dict[str, str]:
    return {device.name: "" for device in holder.devices()} if hasattr(holder, "devices") else {}


@_from_folder
def complete_branches(holder: Any, given: dict[str, str]) -> dict[str, str]:
    return dict.fromkeys(preview_flow(holder, given.get("flow_name", "")).branches(), "")


@_from_folder
def complete_states(holder: Any, given: dict[str, str]) -> dict[str, str]:
    from .display.states import short, summarise

    nodes = preview_flow(holder, given.get("flow_name", ""), given["branch"]).history(limit=_RECENT_STATES)
    return {short(node.id): f"{node.author}: {summarise(node)}" for node in reversed(nodes)}
