"""A LangGraph thread's view as people read it: a list of messages becomes numbered turns, and the rest is a state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...sync.flow.threads.objects import calls_of, is_message, speaker, text_of
from .output import Styled, say
from .states import say_values


def say_thread(values: Mapping[Any, Any], indent: str = "") -> None:
    for key, value in values.items():
        if is_conversation(value):
            say(f"{indent}{key}:")
            say_turns(value, f"{indent}  ")
        elif key == "other_heads" and not indent and type(value) is list:
            for head in value:
                say(Styled("another head:", "red"))
                say_thread(head if type(head) is dict else {"value": head}, "  ")
        elif type(value) is dict and value:
            say(f"{indent}{key}:")
            say_thread(value, f"{indent}  ")
        else:
            say_values({key: value}, {}, indent=indent)


def is_conversation(value: Any) -> bool:
    return type(value) is list and bool(value) and all(map(is_message, value))


def say_turns(messages: list[dict[str, Any]], indent: str = "") -> None:
    turn = 0
    for message in messages:
        if message["role"] == "user":
            say(Styled(f"{indent}# turn {(turn := turn + 1)}", "dim"))
        text, calls = text_of(message), [f"calls {name} {arguments}" for name, arguments in calls_of(message)]
        first, *rest = (text.split("\n") if text or not calls else []) + calls
        say(indent, Styled(f"{speaker(message)}:", "cyan"), f" {first}")
        for line in rest:
            say(f"{indent}    {line}")
