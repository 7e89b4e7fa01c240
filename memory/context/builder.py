"""Builds what the model is shown: digests of earlier work, and the turns since then as they were added.

Whatever the budget and the token counter, a context fits the budget and is one that its provider accepts. The system
prompt is whole and the user's request is there, or BudgetTooSmall is raised.
"""

import copy
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ...edge import DELETE, Flow, State
from ..errors import BudgetTooSmall
from ..messages.neutral import Format, Message, as_text
from ..messages.steps import Step, is_system, pair
from ..messages.words import CountTokens, fit, shorten
from . import excerpts
from .digest import Digest
from .plan import Layer, Plan, Planner
from .shown import Entry, Shown, cost, note, render, unsigned

MIN_BUDGET = 16
HEADING = "Earlier, in excerpts:"
CONFLICT_SHARE = 0.2
MAX_CONFLICTS = 20
CONFLICT_CHARS = 160


@dataclass(frozen=True)
class Context:
    """`messages` for the provider, and the same as plain `text`. `tokens` counts that text, attachments and thinking.

    `steps` has, for each message, the step that it shows; or None for one that the memory wrote.
    """

    messages: list[Message]
    text: str
    tokens: int
    steps: list[Step | None] = field(default_factory=list, repr=False)


def checksum(messages: Iterable[Message], before: bytes = b"") -> bytes:
    """Of a run of messages, to find out whether a model was given these."""
    for message in messages:
        before = hashlib.sha256(before + json.dumps(message, default=repr, skipkeys=True).encode()).digest()
    return before


def list_conflicts(flow: Flow, state: State, key: str) -> list[str]:
    """One line for each open conflict outside the memory itself."""
    lines = []
    conflicts = [(path, sides) for path, sides in state.conflicts.items() if path[0] != key]
    for path, sides in conflicts[:MAX_CONFLICTS]:
        told = []
        for side in sides:
            value = "deleted" if side.value is DELETE else shorten(as_text([side.value])[1:-1], CONFLICT_CHARS)
            mark = {"untrusted": " [untrusted]", "tool": " [tool output]"}.get(flow.node(side.node).origin, "")
            told.append(f"{value} from {str(side.author)[:32]}{mark}")
        lines.append(excerpts.one_line(f"{'.'.join(map(str, path))}: " + " or ".join(told)))
    return lines + ([f"and {len(conflicts) - MAX_CONFLICTS} more"] if len(conflicts) > MAX_CONFLICTS else [])


def _format_of(steps: Sequence[Step]) -> Format:
    """That of the newest call or result that the application added, or else of its newest message with only one."""
    added = [s for s in steps if len(s.neutral.formats) == 1 and not {"call", "outcome"} & s.details.keys()]
    telling = [step for step in added if step.calls or step.results] or added
    return next(iter(telling[-1].neutral.formats)) if telling else "chat"


class Builder:
    """`matches` is `Flow.matches`, for the steps that say which context they were written after."""

    def __init__(self, count: CountTokens, matches: Callable[[list[int], bytes], bool | None] | None = None) -> None:
        self._count, self._matches = count, matches
        self._shown: dict[object, Shown] = {}
        self._layers: dict[object, list[Entry]] = {}

    def build(
        self, steps: Sequence[Step], conflicts: Sequence[str], budget: int, format: Format | None = None
    ) -> Context:
        target = format or _format_of(steps)
        turns, room = self._show(steps, target, format is not None), budget
        while True:  # the parts are counted apart, and a counter need not add up
            try:
                entries = self._arrange(turns, conflicts, room)
            except BudgetTooSmall as error:
                raise BudgetTooSmall(budget, error.needed + budget - room) from None
            if target == "responses":  # an output may come long after its call, and stays where it came
                entries = _in_order(entries, steps)
            text = render(entries)
            tokens = (self._count(text) if text else 0) + sum(entry.unseen_tokens(self._count) for entry in entries)
            if tokens <= budget:
                messages, shown = copy.deepcopy([entry.message for entry in entries]), [e.step for e in entries]
                return Context(messages, text, tokens, shown)
            room -= max(min(tokens - budget, room // 4), (budget - room) // 2, 1)

    def _show(self, steps: Sequence[Step], target: Format, strict: bool) -> list[Shown]:
        fresh: dict[object, Shown] = {}
        for turn in pair(steps):
            key = (target, strict, *((step.id, step.erased, step.note) for step in turn.steps))
            fresh[key] = self._shown.get(key) or Shown(turn, self._count, target, strict=strict)
        self._shown = fresh
        return list(fresh.values())

    def _arrange(self, turns: list[Shown], conflicts: Sequence[str], budget: int) -> list[Entry]:
        warning = []
        if conflicts:
            listed = "\n ".join(["Open conflicts, to resolve before relying on these values:", *conflicts])
            if sum(shown.tokens(budget) for shown in turns) + self._count(listed) >= budget:
                listed = fit(listed, int(budget * CONFLICT_SHARE), self._count)
            warning = [note(listed)] if listed else []
        taken = cost(warning, self._count)
        try:
            plan = Planner(turns, budget - taken, self._count).plan()
        except BudgetTooSmall as error:
            raise BudgetTooSmall(
                budget, int(error.needed / (1 - CONFLICT_SHARE * bool(conflicts))) + 2 * bool(conflicts)
            ) from None
        entries, fresh = list[Entry](), dict[object, list[Entry]]()
        for layer in plan.layers:
            key = (layer, budget, *turns[: layer.made_at + 1], render(entries))
            fresh[key] = self._layers.get(key) or self._digest(turns, layer, render(entries), budget)
            entries += fresh[key]
        self._layers = fresh
        return self._with_turns(entries, warning, turns, plan)

    def _digest(self, turns: list[Shown], layer: Layer, before: str, budget: int) -> list[Entry]:
        ages, followers = [], Counter[str]()
        for shown in reversed(
            turns[: layer.made_at + 1]
        ):  # by device, so that work done apart is as fresh on both sides
            ages.append(followers[shown.turn.step.device])
            followers[shown.turn.step.device] += 1
        ages.reverse()
        standing = {at: unsigned(turns[at].within(limit)) for at, limit in layer.pinned}
        quoted = set(range(layer.start, layer.end)) - standing.keys()
        if layer.aside is not None:
            standing[layer.aside] = turns[layer.aside].aside
        places = sorted(standing)
        after = [shown.whole for shown in turns[layer.end : layer.made_at + 1] if shown.tokens(budget) <= budget // 2]
        visible = "\n".join([before, *map(render, (*standing.values(), *after))])
        steps = (shown.turn.step for shown in reversed(turns[: layer.made_at + 1]))
        asked = next((step.content for step in steps if step.role == "user"), "")
        room = layer.tokens - (0 if HEADING in before else self._count(HEADING)) - 2
        digest = Digest([shown.lines for shown in turns[: layer.made_at + 1]], ages, self._count, quoted)
        sections = digest.sections(
            room,
            [at + 1 for at in places],
            shown=visible,
            asked=asked,
            request_budget=room * 4 // 5 if layer.start else None,
        )
        entries, headed = [], HEADING in before
        for text, at in zip(sections, [*places, None], strict=True):
            if text:
                entries.append(note(text if headed else f"{HEADING}\n{text}"))
                headed = True
            entries += [] if at is None else standing[at]
        return [Entry(entry.message, entry.text, entry.step) for entry in entries]

    def _with_turns(self, entries: list[Entry], warning: list[Entry], turns: list[Shown], plan: Plan) -> list[Entry]:
        """Appends the turns after the digests.

        Signed thinking is valid only after the very messages that the model was given. Where those have changed it
        is left out; and a turn in progress, which is refused without its thinking, is then told as text.
        """
        spoke = [at for at, shown in enumerate(turns) if shown.turn.step.role == "user"]
        made_at = plan.layers[-1].made_at if plan.layers else -1
        changed, summed, before = False, 0, b""
        for at in range(plan.start, len(turns) + 1):
            shown = turns[at] if at < len(turns) else None
            if warning and not (shown and is_system(shown.turn.step) and not plan.layers):
                prompt = next((n for n, e in enumerate(entries) if not (e.step and is_system(e.step))), len(entries))
                entries[prompt:prompt], warning, changed = warning, [], True
            if shown is None:
                break
            own = shown.within(plan.limits.get(at))
            if shown.signed or "after" in shown.turn.step.details:
                before, summed = checksum((entry.message for entry in entries[summed:]), before), len(entries)
                given, finished = shown.turn.step.details.get("after"), bool(spoke) and at < spoke[-1]
                valid = at > made_at and not changed
                if given is not None:
                    valid = bool(self._matches and self._matches(given, before))
                if not valid or (finished and plan.layers):
                    in_progress = not finished and bool(shown.turn.exchanges)
                    own = shown.within(plan.limits.get(at), as_text=True) if in_progress else unsigned(own)
                    changed |= at > made_at and not valid
            entries += own
        return entries


def _in_order(entries: list[Entry], steps: Sequence[Step]) -> list[Entry]:
    places = {step.id: at for at, step in enumerate(steps)}
    order = [-1]
    for entry in entries:
        order.append(places.get(entry.place, order[-1]))
    return [entries[at] for at in sorted(range(len(entries)), key=lambda at: order[at + 1])]
