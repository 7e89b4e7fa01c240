"""A step: one immutable entry of the memory, and the checks on what goes into it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from ...edge import InvalidValue
from .formats import read
from .neutral import FORMATS, Call, Message, Neutral, Result

Origin = Literal["user", "agent", "tool", "untrusted"]

ORIGINS: tuple[Origin, ...] = ("user", "agent", "tool", "untrusted")  # most trusted first
ROLE_ORIGINS: dict[str, Origin] = {
    "system": "user",
    "developer": "user",
    "user": "user",
    "assistant": "agent",
    "tool": "tool",
    "function": "tool",
}
KINDS = ("message", "subgoal", "summary", "hint")


def least_trusted(origins: Iterable[Origin]) -> Origin:
    return max(origins, key=ORIGINS.index, default="agent")


def origin_of(message: Message) -> Origin:
    """The origin that follows from a message's role."""
    return ROLE_ORIGINS[read(message).role]


def check_origin(origin: object) -> Origin:
    for known in ORIGINS:
        if origin == known:
            return known
    raise InvalidValue(f"the origin must be one of {', '.join(ORIGINS)}, not {origin!r}")


def check_text(what: str, text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InvalidValue(f"{what} must be a string that is not empty")
    return text


@dataclass(frozen=True)
class Step:
    """A message, the opening of a subgoal, a summary, or a hint left by an abandoned branch."""

    id: str
    kind: str
    origin: Origin
    message: Message | None = field(default=None, compare=False)
    note: str = ""  # the goal, summary or hint
    non_deterministic: bool = False
    device: str = ""
    details: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # bookkeeping: see entries.py

    @cached_property
    def neutral(self) -> Neutral:
        return read(self.message) if self.message else Neutral("", frozenset(FORMATS), self.note)

    @property
    def role(self) -> str | None:
        """As in a chat: "tool" for whatever holds results, "assistant" for a model's Responses items."""
        return self.neutral.role or None

    @property
    def erased(self) -> bool:
        """Whether only its place, its role and the ids of its calls are left."""
        return bool(self.details.get("erased"))

    @cached_property
    def content(self) -> str:
        """The text without the tool calls."""
        return "\n".join(filter(None, [*(result.told for result in self.results), self.neutral.said]))

    @property
    def calls(self) -> tuple[Call, ...]:
        return self.neutral.calls

    @property
    def results(self) -> tuple[Result, ...]:
        return self.neutral.results

    @cached_property
    def text(self) -> str:
        """All that the step says, tool calls included."""
        return "\n".join(filter(None, [self.content, *(f"{call.name} {call.arguments}" for call in self.calls)]))

    def to_dict(self) -> dict[str, Any]:
        fields = ("id", "kind", "role", "text", "origin", "non_deterministic", "device", "erased")
        return {name: getattr(self, name) for name in fields}


def is_system(step: Step) -> bool:
    return step.role in ("system", "developer") and step.origin == "user"


def is_request(step: Step) -> bool:
    """Whether the user said it."""
    return step.role == "user" and step.origin == "user"


@dataclass(frozen=True)
class Exchange:
    """A call, and its result if one was recorded."""

    asked_in: Step
    call: Call
    answered_in: Step | None = None
    result: Result | None = None


@dataclass(eq=False)
class Turn:
    """One message, or one response of a model with the results of its calls. It is shown and summarised as one."""

    steps: list[Step]

    @property
    def step(self) -> Step:
        return self.steps[0]

    @cached_property
    def exchanges(self) -> list[Exchange]:
        found: list[Exchange] = []
        waiting = defaultdict[tuple[str, str], list[int]](list)
        for step in self.steps:
            for result in step.results:
                if slots := waiting[result.kind, result.call_id]:
                    at = slots.pop(0)
                    found[at] = replace(found[at], answered_in=step, result=result)
            for call in step.calls:
                waiting[call.kind, call.id].append(len(found))
                found.append(Exchange(step, call))
        return found

    @cached_property
    def strays(self) -> list[tuple[Step, Result]]:
        """The results that answer no call."""
        matched = {id(exchange.result) for exchange in self.exchanges}
        return [(step, result) for step in self.steps for result in step.results if id(result) not in matched]


def _continues(before: Step, step: Step) -> bool:
    """Whether two Responses items are of one response. The API refuses reasoning without the items after it."""
    if not (before.neutral.item and step.neutral.item and before.role == step.role == "assistant"):
        return False
    if before.neutral.compaction or step.neutral.compaction:
        return False
    if before.neutral.item == "message" == step.neutral.item:
        return "id" in (step.message or {}) and (before.message or {}).get("phase") == "commentary"
    return not (before.neutral.item == "message" and step.neutral.item == "reasoning")


def pair(steps: Iterable[Step]) -> list[Turn]:
    """Groups steps into turns, ordered by their last step.

    Real runs reuse call ids, so a result answers the nearest call before it that has its id and no result yet.
    """
    steps = list(steps)
    joined = list(range(len(steps)))  # for each step, a later one of its turn, or itself

    def last(at: int) -> int:
        while joined[at] != at:
            joined[at] = joined[joined[at]]
            at = joined[at]
        return at

    waiting: dict[tuple[str, str], list[int]] = {}
    callers: dict[str, int] = {}
    for at, step in enumerate(steps):
        earlier = [at - 1] if at and _continues(steps[at - 1], step) else []
        earlier += [callers[step.neutral.caller]] if step.neutral.caller in callers else []
        earlier += [slots.pop() for result in step.results if (slots := waiting.get((result.kind, result.call_id)))]
        for other in earlier:
            joined[last(other)] = at
        for call in step.calls:
            slots = waiting.get((call.kind, call.id), [])
            waiting[call.kind, call.id] = [*(slot for slot in slots if last(slot) == at), at]
            callers.update({call.id: at} if call.may_wait and call.id else {})
    groups = defaultdict[int, list[Step]](list)
    for at, step in enumerate(steps):
        groups[last(at)].append(step)
    return [Turn(groups[at]) for at in sorted(groups)]
