"""Release 0.1 stored a session's Responses items inside chat messages, several in one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...edge import InvalidValue
from ..messages.formats import check_stored, translate
from ..messages.steps import Step


def unwrapped(steps: Iterable[Step]) -> Iterator[Step]:
    """Each item as a step of its own, as it would be stored today."""
    for step in steps:
        if step.message and "openai_agents" in step.message and (parts := _parts(step)):
            longest = max(parts, key=lambda part: len(part.text))  # if that is cut, its id leads to the whole
            yield from (p if p is longest else replace(p, id=f"{step.id}.{n}") for n, p in enumerate(parts))
        else:
            yield step


def _parts(step: Step) -> list[Step]:
    try:
        return [replace(step, message=check_stored(item)) for item in translate(step.message or {}, "responses")]
    except InvalidValue:  # that release took any dict for an item
        return []
