"""Decides which turns are shown whole and which in digests.

Providers bill a repeated prefix at about a tenth. So a context grows by appending until it is full, and is then
compacted by a large step: the turns that were whole become one more digest, and older digests stay as they are. Only
when those fill their share is everything digested anew. The plan is found by going through the turns from the first,
with no look at later ones, so it follows from what is stored and a restart gives the same bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import BudgetTooSmall
from ..messages.steps import Step, is_request, is_system
from ..messages.words import CountTokens
from .digest import required_tokens
from .shown import MIN_TURN_TOKENS, Shown, cost

MAX_PROMPT_MESSAGES = 16  # system messages at the start
MAX_LATER_SYSTEM = 3
MIN_REQUEST_TOKENS = 128  # a request is never shortened to less

# Shares of what the system messages and the request leave of the budget.
DIGEST_SHARE = 0.3
TAIL_SHARE = 0.12  # for whole turns, after a compaction
LAYERED_SHARE = 0.7  # the most that digests and whole turns may fill after one that adds a digest
LAYER_RATIO = 0.2  # of an added digest to the turns that it stands for
SMALL_DIGEST_TOKENS = 600  # a small budget gives a digest up to this many…
SMALL_DIGEST_SHARE = 0.6  # …or this share
SIGNED_SHARE = 0.2  # with this much left, a result is cut so that the thinking before it stays valid


def kept_verbatim(steps: Sequence[Step]) -> list[Step]:
    """The system prompt, the newest later system messages, and the provider's own newest compaction."""
    prompt = [step for at, step in enumerate(steps[:MAX_PROMPT_MESSAGES]) if all(map(is_system, steps[: at + 1]))]
    later = [step for step in steps[len(prompt) :] if is_system(step)]
    prompt = prompt or later[:1]
    repeated = {step.text: step for step in later if step not in prompt}
    newest = [step for step in later if repeated.get(step.text) is step][-MAX_LATER_SYSTEM:]
    return prompt + newest + [step for step in steps if step.neutral.compaction][-1:]


@dataclass(frozen=True)
class Layer:
    """The turns from `start` to before `end` as a digest of `tokens`, made when the turn `made_at` was the newest.

    `pinned` turns stand whole in their place, or within the tokens given. Of an `aside`, the user's words do.
    """

    start: int
    end: int
    made_at: int
    tokens: int
    pinned: tuple[tuple[int, int | None], ...]
    aside: int | None
    total_tokens: int


@dataclass
class Plan:
    layers: list[Layer] = field(default_factory=list)
    limits: dict[int, int] = field(default_factory=dict)  # of the turns after the layers that are not whole
    tokens: int = 0

    @property
    def start(self) -> int:
        return self.layers[-1].end if self.layers else 0


class Planner:
    def __init__(self, turns: Sequence[Shown], budget: int, count: CountTokens) -> None:
        self._turns, self._budget, self._count = turns, budget, count
        self._costs = [shown.tokens(budget) for shown in turns]
        self._steps = [shown.turn.step for shown in turns]

    def plan(self) -> Plan:
        """Raises BudgetTooSmall."""
        plan, last = Plan(), len(self._turns) - 1
        for now, shown in enumerate(self._turns):
            room = self._budget - plan.tokens
            plan.tokens += self._costs[now]
            if plan.tokens <= self._budget:
                continue
            if now < last and self._steps[now + 1].role == "user" and not shown.turn.exchanges:
                continue  # no model is asked before the user's reply, which says what will matter
            if shown.signed and shown.turn.exchanges and room >= self._budget * SIGNED_SHARE and shown.cut(room):
                plan.limits[now], plan.tokens = room, self._budget
                continue
            try:
                plan = self._compact(plan, now)
            except BudgetTooSmall:
                if now == last:
                    raise
                plan = Plan(tokens=self._budget + 1)
        return plan

    def _required(self, now: int) -> tuple[dict[int, int | None], int | None, int]:
        """The pinned turns with their limits, the turn with an aside, and the tokens that they leave."""
        steps = self._steps[: now + 1]
        verbatim = {step.id for step in kept_verbatim(steps)}
        pinned: dict[int, int | None] = {at: None for at, step in enumerate(steps) if step.id in verbatim}
        spoken = [at for at, step in enumerate(steps) if step.role == "user"]
        request = next((at for at in reversed(spoken) if is_request(steps[at])), spoken[-1] if spoken else None)
        aside = next((at for at in range(now, request or -1, -1) if self._turns[at].aside), None)
        fixed = sum(self._costs[at] for at in pinned)
        fixed += 0 if aside is None else cost(self._turns[aside].aside, self._count)
        newest = 0 if now in pinned or now == request else self._costs[now]
        asked = least = 0 if request is None else self._costs[request]
        if request is not None and not steps[request].neutral.opaque_tokens:
            least = min(asked, MIN_REQUEST_TOKENS)
        if (needed := fixed + least + min(newest, MIN_TURN_TOKENS)) > self._budget:
            raise BudgetTooSmall(self._budget, needed)
        room = self._budget - fixed
        if request is not None:
            pinned[request] = None
            if asked > max(least, room - min(newest, max(MIN_TURN_TOKENS, room // 8))):
                asked = pinned[request] = max(least, room // 2 if newest else room * 3 // 4)
        return pinned, aside, room - asked

    def _compact(self, plan: Plan, now: int) -> Plan:
        pinned, aside, room = self._required(now)
        costs = [0 if at in pinned else tokens for at, tokens in enumerate(self._costs[: now + 1])]
        if aside == now:
            room, aside = room + cost(self._turns[now].aside, self._count), None
        limits = {at: limit for at, limit in pinned.items() if limit}
        share = max(int(room * DIGEST_SHARE), min(int(room * SMALL_DIGEST_SHARE), SMALL_DIGEST_TOKENS))
        share = min(share, sum(costs[:now]))
        tail = costs[now]
        left = max(room - share, min(room, MIN_TURN_TOKENS))
        if tail > (left if self._turns[now].turn.exchanges else room):  # what somebody said gives way to no digest
            tail = limits[now] = left
        end, most = now, min(max(tail, int(room * TAIL_SHARE)), room - share)
        while end > max(plan.start, (aside or -1) + 1) and tail + costs[end - 1] <= most:
            end -= 1
            tail += costs[end]

        def layer(start: int, tokens: int) -> Layer:
            own = tuple((at, pinned[at]) for at in sorted(pinned) if start <= at < end)
            words = aside if aside is not None and aside >= start else None
            total = tokens + sum(limit or self._costs[at] for at, limit in own)
            total += 0 if words is None else cost(self._turns[words].aside, self._count)
            return Layer(start, end, now, tokens, own, words, total)

        def with_tail(layers: list[Layer]) -> Plan:
            shown = sum(limits.get(at, self._costs[at]) for at in range(end, now + 1))
            tokens = shown + sum(layer.total_tokens for layer in layers)
            return Plan(layers, {at: limit for at, limit in limits.items() if at >= end}, tokens)

        standing = {at: limit for layer in plan.layers for at, limit in layer.pinned}
        standing_asides = [layer.aside for layer in plan.layers]
        if (
            plan.layers
            and all(at in standing and standing[at] == pinned[at] for at in pinned if at < plan.start)
            and (aside is None or aside >= plan.start or aside in standing_asides)
        ):
            lines = [self._turns[at].lines for at in range(plan.start, end) if at not in pinned]
            tokens = required_tokens(lines) + int(sum(costs[plan.start : end]) * LAYER_RATIO)
            layered = with_tail([*plan.layers, layer(plan.start, tokens)])
            if layered.tokens <= self._budget - room * (1 - LAYERED_SHARE):
                return layered
        lines = [self._turns[at].lines for at in range(end) if at not in pinned]
        share = max(share, min(required_tokens(lines) + share // 2, room * 4 // 5))
        return with_tail([layer(0, max(min(share, room - tail), 0))])
