"""Goes back to a boundary, and carries over what must outlive the abandoned branch."""

from collections.abc import Sequence
from dataclasses import dataclass

from .context.builder import is_system
from .context.digest import Digest
from .context.lines import lines_of
from .log import Draft, Log
from .messages.steps import Step, Turn, least_trusted, pair
from .messages.words import CountTokens
from .recorder.tools import ToolCall, describe, recorded

TRIED_TOKENS = 100
EFFECT_TOKENS = 80  # for each call that cannot be undone
MAX_EFFECTS = 12  # in the hint; the caller gets them all


@dataclass(frozen=True)
class Revision:
    """The state that work resumes on, the hint left in the context, and the calls whose effects remain."""

    state_id: str
    hint: str
    abandoned: list[ToolCall]


def lost_between(present: Log, past: Log) -> tuple[list[Step], list[tuple[Step, Step | None]]]:
    """The steps that going back drops, oldest first, and the calls with side effects among them."""
    kept = {step.id for step in past.newest_first()}
    steps = list(present.newest_first())[::-1]
    effects = [
        (start, end)
        for start, end in recorded(steps)
        if start.details["call"].get("side_effects") and (end or start).id not in kept
    ]
    return [step for step in steps if step.id not in kept], effects


def outlives(step: Step) -> bool:
    """What the user said stays said, and a lesson stays learnt."""
    return step.kind == "hint" or is_system(step) or (step.role == "user" and step.origin == "user")


def leave_hint(
    draft: Draft, reason: str, lost: Sequence[Step], effects: Sequence[tuple[Step, Step | None]], count: CountTokens
) -> Step:
    def tell(turns: Sequence[Turn], budget: int) -> str:
        lines = [lines_of(turn, count) for turn in turns]
        return Digest(lines, range(len(lines), 0, -1), count).write(budget).replace("\n", "; ")

    lasting = [Turn(start, [end]) for start, end in effects if describe(start, end).status != "error"]
    listed = {turn.step.id for turn in lasting}
    tried = [
        turn
        for turn in pair(step for step in lost if step.role and not outlives(step) and "hidden" not in step.details)
        if turn.step.id not in listed and all(step.origin != "untrusted" for step in turn.steps)
    ][-32:]
    told = [reason] if reason else []
    if lasting:
        more = f"; and {len(lasting) - MAX_EFFECTS} earlier calls" if len(lasting) > MAX_EFFECTS else ""
        lasting = lasting[-MAX_EFFECTS:]
        told.append("Still in effect: " + ";\n".join(tell([turn], EFFECT_TOKENS) for turn in lasting) + more)
    if tried and (text := tell(tried, TRIED_TOKENS)):
        told.append(f"Tried: {text}")
    quoted = [step for turn in (*lasting, *tried) for step in turn.steps]
    origin = least_trusted(["agent", *(step.origin for step in quoted)])
    flagged = any(step.non_deterministic for step in quoted)
    return draft.step("hint", origin, "\n".join(told) or "An earlier attempt.", non_deterministic=flagged)
