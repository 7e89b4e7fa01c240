"""Shell completion. The scripts only ask `flowstate __complete`, so they stay right from one release to the next.

Names come from other devices, so no script evaluates one: each is passed as data, and quoted when it is inserted.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

from ...proto.errors import FlowStateError
from ..arguments import Args, Commands, Parser
from ..display.output import safe, say
from ..folders import open_either
from .secret import using_secret

MAX_OFFERS = 2000
_RECENT_STATES = 20
_PATHS = dict.fromkeys(["DIR", "OUT"], "folders") | dict.fromkeys(["FILE", "NEW_FILE", "BUNDLE", "SCENARIO"], "files")
_STATES = "STATE", "BEFORE", "AFTER"

_SCRIPTS = {
    "bash": r"""_flowstate() {
    local kind line
    COMPREPLY=()
    {
        read -r kind
        while IFS= read -r line; do COMPREPLY+=("$line"); done
    } <<<"$("${1/#\~\//$HOME/}" __complete bash "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null)"
    case $kind in
        files) compopt -o default 2>/dev/null ;;
        folders) compopt -o dirnames 2>/dev/null ;;
    esac
    return 0
}
complete -F _flowstate flowstate""",
    "zsh": r"""#compdef flowstate
_flowstate() {
    local -a lines
    local program=${${(Q)words[1]}/#\~\//$HOME/}
    lines=("${(@f)$("$program" __complete zsh "${(@Q)words[2,CURRENT-1]}" "$words[CURRENT]" 2>/dev/null)}")
    case $lines[1] in
        files) compset -P '--*='; _files ;;
        folders) compset -P '--*='; _files -/ ;;
        *) shift lines; _describe flowstate lines ;;
    esac
}
if [[ $funcstack[1] == _flowstate ]]; then _flowstate "$@"; else compdef _flowstate flowstate; fi""",
    "fish": r"""function __flowstate_complete
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    set -l lines (flowstate __complete fish $words[2..] "$current" 2>/dev/null)
    switch "$lines[1]"
        case files
            __fish_complete_path (string replace -r -- '^--[^=]*=' '' "$current")
        case folders
            __fish_complete_directories (string replace -r -- '^--[^=]*=' '' "$current")
        case '*'
            string join -- \n $lines[2..]
    end
end
complete -c flowstate -f -k -a '(__flowstate_complete)'""",
}


def register(commands: Commands) -> None:
    parser = commands.add(
        "completion",
        _completion,
        "print the script that makes Tab work in your shell",
        details="It completes commands, flags, folders, flows, branches, states and devices.",
        example='eval "$(flowstate completion bash)"   # in ~/.bashrc\n'
        'eval "$(flowstate completion zsh)"    # in ~/.zshrc, after compinit\n'
        "flowstate completion fish > ~/.config/fish/completions/flowstate.fish",
        json=False,
    )
    parser.add_argument("shell", metavar="SHELL", choices=tuple(_SCRIPTS), help="bash, zsh or fish")


def _completion(args: Args) -> None:
    for line in _SCRIPTS[args.shell].splitlines():
        say(line)


def complete(parser: Parser, arguments: Sequence[str]) -> int:
    """Answer a script: a line that says `files`, `folders` or `words`, and then one for each word.

    Bash gives the line up to the cursor and the part that it will replace. The others give the finished words, and
    then the unfinished one as it was typed.
    """
    if len(arguments) < 2 or arguments[0] not in _SCRIPTS:
        return 2
    shell, *words, typed = arguments
    line, quote = _split("".join(words) if shell == "bash" else typed)
    current = line[-1]
    kind, offers = _offers(parser, line[1:-1] if shell == "bash" else words, current)
    print(kind)
    for word in [word for word in offers if word.startswith(current) and safe(word) == word][:MAX_OFFERS]:
        about = safe(offers[word])
        if shell == "bash":  # it replaces only what follows the last colon, equals sign or open quote
            print(_quoted(word[max(len(current) - len(_split(quote + typed)[0][-1]), 0) :], quote))
        elif shell == "zsh":
            print(re.sub(r"([\\:])", r"\\\1", word) + (f":{about}" if about else ""))
        else:
            print(f"{word}\t{about}")
    return 0


def _split(line: str) -> tuple[list[str], str]:
    """The words of an unfinished line, the last of which may be empty, and the quote that is still open."""
    for quote in "", "'", '"':
        with suppress(ValueError):
            *words, last = shlex.split(f"{line}_{quote}")
            return [*words, last[:-1]], quote
    return [""], ""


def _quoted(text: str, quote: str) -> str:
    if quote == "'":
        return text.replace("'", r"'\''")
    if quote == '"':
        return re.sub(r'([$`"\\])', r"\\\1", text).replace("!", r'"\!"')
    return re.sub(r"([^\w@%+=:,./\x80-\U0010ffff-])", r"\\\1", text)


def _offers(parser: Parser, words: Sequence[str], current: str) -> tuple[str, dict[str, str]]:
    """The kind of thing that goes here, and each word that could, with its description."""
    while words and words[0] in parser.subcommands:
        parser, words = parser.subcommands[words[0]], words[1:]
    if parser.subcommands and words:
        return "words", {}
    flags = {flag: action for action in parser._actions for flag in action.option_strings}
    places = [action for action in parser._actions if not action.option_strings]
    given: dict[str, str] = {}
    waiting: argparse.Action | None = None
    takes_flags = True
    for word in words:
        if word == "--" and takes_flags:
            takes_flags = False
        elif takes_flags and not waiting and word.startswith("-") and word != "-":
            flag, equals, value = word.partition("=")
            if flag in flags and equals:
                given[flags[flag].dest] = value
            elif flag in flags and flags[flag].nargs != 0:
                waiting = flags[flag]
        elif waiting or places:
            given[(waiting or places.pop(0)).dest], waiting = word, None

    before = ""
    if takes_flags and not waiting and (current.startswith("-") or not places):
        flag, equals, _ = current.partition("=")
        if not equals or flag not in flags:
            return "words", {flag: action.help or "" for flag, action in flags.items() if flag.startswith("--")}
        before, waiting = f"{flag}=", flags[flag]
    if parser.subcommands:
        return "words", {name: child.summary for name, child in parser.subcommands.items()}
    action = waiting or next(iter(places), None)
    if action is None:
        return "words", {}
    if kind := _PATHS.get(str(action.metavar)):
        return kind, {}
    offers = dict.fromkeys(map(str, action.choices), "") if action.choices else {}
    with suppress(FlowStateError, OSError):  # Tab is no place for an error
        offers = offers or _stored(action, given)
    return "words", {before + word: about for word, about in offers.items()}


def _stored(action: argparse.Action, given: dict[str, str]) -> dict[str, str]:
    """What the folder on the command line holds."""
    kind = action.dest if action.dest in ("flow", "branch", "device") else action.metavar
    if kind not in ("flow", "branch", "device", *_STATES) or "folder" not in given:
        return {}
    from ...cloud import Aggregator
    from ..display.states import short, summarise
    from ..folders import glance, is_evicted

    folder, secret = (os.path.expanduser(os.path.expandvars(given.get(key, ""))) for key in ("folder", "secret_file"))
    with using_secret(secret if os.path.isfile(secret) else None), open_either(folder) as holder:
        if kind == "flow":
            return dict.fromkeys(holder.flows(), "")
        if kind == "device":
            return {device.name: "" for device in holder.devices()} if isinstance(holder, Aggregator) else {}
        if "flow" not in given or is_evicted(holder, given["flow"]):
            return {}
        if kind == "branch":
            return dict.fromkeys(glance(holder, given["flow"]).branches(), "")
        nodes = glance(holder, given["flow"], given.get("branch", "main")).history(limit=_RECENT_STATES)
        return {short(node.id): f"{node.author}: {summarise(node)}" for node in reversed(nodes)}
