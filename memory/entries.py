"""A step as entries of the log: a stand-in that holds nothing that anybody said, and then the step itself.

Erasure removes whole entries. The stand-in then takes the step's place, so a call keeps its result, a summary knows its
steps, and a replay knows that the call was made.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise
from typing import Any

from ..edge import InvalidValue
from .messages.formats import check_stored, outline
from .messages.neutral import ERASED
from .messages.steps import KINDS, ORIGINS, Step

ENTRIES = 2  # for each step


def encode(step: Step) -> list[dict[str, Any]]:
    about = {"id": step.id, "kind": step.kind, "origin": step.origin, "device": step.device, **step.details}
    if step.non_deterministic:
        about["non_deterministic"] = True
    stand_in = {**about, "erased": True, "outline": outline(step.message) if step.message else ERASED}
    if about.get("goal"):
        stand_in["goal"] = ERASED
    if step.neutral.signed:
        stand_in["after"] = []
    if "call" in about:
        stand_in["call"] = {**step.details["call"], "arguments": {}}
    if "outcome" in about:
        outcome = {name: value for name, value in step.details["outcome"].items() if name != "output"}
        stand_in["outcome"] = {**outcome, "error": outcome.get("error") and ERASED}
    if step.erased:  # carried across a revision
        return [{"_": stand_in}] * ENTRIES
    return [{"_": stand_in}, {"says": step.note if step.message is None else step.message, "_": about}]


def decode(record: object) -> Step | None:
    """None for anything that is not a step: other writers share the flow, and must not make it unreadable."""
    if not isinstance(record, Mapping) or not isinstance(record.get("_"), Mapping):
        return None
    details = dict(record["_"])
    says = details.pop("outline", None) if details.get("erased") else record.get("says")
    step_id, kind, origin, device = (details.pop(name, None) for name in ("id", "kind", "origin", "device"))
    flagged = details.pop("non_deterministic", False) is True
    if not isinstance(step_id, str) or not isinstance(kind, str) or kind not in KINDS:
        return None
    if any(not isinstance(details.get(name, kind_of()), kind_of) for name, kind_of in _DETAILS.items()):
        return None
    origin = origin if isinstance(origin, str) and origin in ORIGINS else "untrusted"
    if kind != "message":
        return Step(step_id, kind, origin, None, says, flagged, str(device), details) if isinstance(says, str) else None
    try:
        return Step(step_id, kind, origin, check_stored(says), "", flagged, str(device), details)
    except InvalidValue:
        return None


_DETAILS: dict[str, type] = {
    "base": str,  # the state that the step was written on
    "covers": list,  # a summary's steps
    "at": str,  # the first of them, whose place the summary takes
    "request": str,  # the newest of the user's messages among them
    "goal": str,  # of a summary that closed a subgoal; automatic summaries have none
    "key": str,  # the caller's name for a message, which is recorded once
    "after": list,  # for signed thinking, `Flow.digest` of the context that the model had been given
    "call": dict,
    "outcome": dict,
}


def steps_in(entries: Iterable[object]) -> Iterator[Step | None]:
    """One for each entry: None for what is no step, and for a stand-in whose step follows it."""
    for step, following in pairwise(chain(map(decode, entries), [None])):
        yield None if step and step.erased and following and following.id == step.id else step
