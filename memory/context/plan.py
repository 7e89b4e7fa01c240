"""Decides which turns are shown whole and which in digests.

Providers bill a repeated prefix at about a tenth. So a context grows by appending until it is full, and is then
compacted by a large step: the turns that were whole become one more digest, and older digests stay as they are. Only
when those fill their share are the newest of them, or all, made anew as one. The plan is found by going through the
turns from the first, so it follows from what is stored, and a restart gives the same bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from ..errors import BudgetTooSmall
from ..messages.steps import Step, is_request, is_system
from ..messages.words import CountTokens
from .shown import MIN_TURN_TOKENS, Shown, cost

MAX_LATER_SYSTEM = 3
MIN_REQUEST_TOKENS = 128  # a request is never shortened to less

# Shares of the room that the system messages and the request leave. benchmarks/context.py measures a change.
DIGEST_TOKENS, DIGEST_SHARE = 750, 0.27  # their sum is the most for one digest
REQUIRED_SHARE = 0.75  # it may grow to this for the user's words and what was done, which leaves room to append…
SMALL_REQUIRED_SHARE, SMALL_REQUIRED_TOKENS = 0.95, 1000  # …and in a small budget to the less of these
RESULT_SHARE, LARGE_RESULT_SHARE = 0.35, 0.6  # the least that a long newest turn is cut to, and in a large budget
TAIL_SHARE = 0.08  # for the turns that stay whole in a compaction
QUESTION_SHARE = 0.15  # likewise, if the newest is the user's answer to the one before
SIGNED_SHARE = 0.2  # with this much left, a result is cut so that the thinking before it stays valid
SIGNED_SPARE = 0.3  # left free, once a model has signed its thinking

FACT_POWER = 0.7  # a digest grows with this power of the facts in its turns
PROSE_WEIGHT = 0.05  # of text without identifiers, beside them
MIN_FACT_TOKENS = 120
LABEL_TOKENS = 10


@dataclass(frozen=True)
class _Sizes:
    most_share: float  # of the room, for one digest
    all_digests: float  # times the most for one
    fact_share: float  # of that most, for turns whose facts would fill the room


TIGHT_TOKENS = 700  # with less room a compaction costs little and every token counts, so digests are fuller
_TIGHT, _ROOMY = _Sizes(0.9, 1.0, 0.9), _Sizes(0.8, 1.2, 0.7)


def kept_verbatim(steps: Sequence[Step]) -> list[Step]:
    """The system prompt, the newest later system messages, and the provider's own newest compaction."""
    prompt = list(takewhile(is_system, steps))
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
    squeezed: bool = False  # it got less than it needs, to make room for a long turn


@dataclass
class Plan:
    layers: list[Layer] = field(default_factory=list)
    limits: dict[int, int] = field(default_factory=dict)  # of the turns after the layers that are not whole
    tokens: int = 0

    @property
    def start(self) -> int:
        return self.layers[-1].end if self.layers else 0


@dataclass(frozen=True)
class _Needs:
    """What no digest may replace, as in a Layer, and the tokens that this leaves."""

    pinned: dict[int, int | None]
    aside: int | None
    room: int

    @property
    def sizes(self) -> _Sizes:
        return _TIGHT if self.room < TIGHT_TOKENS else _ROOMY

    @property
    def most(self) -> int:
        """Tokens for one digest."""
        return int(min(DIGEST_TOKENS + self.room * DIGEST_SHARE, self.room * self.sizes.most_share))


class Planner:
    def __init__(self, turns: Sequence[Shown], budget: int, count: CountTokens) -> None:
        self._turns, self._budget, self._count = turns, budget, count
        self._costs = [shown.tokens(budget) for shown in turns]
        self._steps = [shown.turn.step for shown in turns]

    def plan(self) -> Plan:
        """Raises BudgetTooSmall."""
        plan, last, thinks = Plan(), len(self._turns) - 1, False
        for now, shown in enumerate(self._turns):
            room, thinks = self._budget - plan.tokens, thinks or shown.signed
            plan.tokens += self._costs[now]
            # A compaction costs a turn in progress its signed thinking, so room is made before such a turn begins.
            is_due = thinks and bool(plan.layers) and self._steps[now].role == "user"
            if plan.tokens <= self._budget * (1 - SIGNED_SPARE * is_due):
                continue
            if now < last and self._steps[now + 1].role == "user" and not shown.turn.exchanges:
                continue  # no model is asked before the user's reply, which says what will matter
            if shown.signed and shown.turn.exchanges and room >= self._budget * SIGNED_SHARE:
                limit = max(room * 2 // 3, int(self._budget * SIGNED_SHARE))
                if shown.cut(limit):
                    plan.limits[now], plan.tokens = limit, self._budget - room + limit
                    continue
            try:
                plan = self._compact(plan, now, SIGNED_SPARE * thinks)
            except BudgetTooSmall:
                if now == last:
                    raise
                plan = Plan(tokens=self._budget + 1)
        return plan

    def _required(self, now: int) -> _Needs:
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
        if aside == now:  # the newest turn shows it
            return _Needs(pinned, None, room - asked + cost(self._turns[now].aside, self._count))
        return _Needs(pinned, aside, room - asked)

    def _compact(self, plan: Plan, now: int, spare_share: float) -> Plan:
        """Keeps as many of the older digests as leave room for one of all that follows them."""
        needs = self._required(now)
        spare = int(max(needs.room - 2 * MIN_TURN_TOKENS, 0) * spare_share)
        needs, budget = replace(needs, room=needs.room - spare), self._budget - spare
        room, is_users = needs.room, self._steps[now].role == "user" and not self._turns[now].turn.exchanges
        whole = 0 if now in needs.pinned else self._costs[now]
        # A long result or reply gives way to a digest. What the user said does not.
        cut = max(int(room * RESULT_SHARE), min(room - needs.most, int(room * LARGE_RESULT_SHARE)))
        least = whole if is_users and whole <= room else min(whole, max(cut, MIN_TURN_TOKENS))
        for keep in range(len(plan.layers), 0, -1):
            if self._still_serve(plan.layers[:keep], needs):
                layers = self._with_digest(plan.layers[:keep], now, needs)
                free = budget - self._with_tail(layers, now, needs).tokens + whole
                if free >= least and sum(layer.tokens for layer in layers) <= needs.most * needs.sizes.all_digests:
                    return self._with_tail(layers, now, needs, None if whole <= free else free)
        (layer,) = self._with_digest([], now, needs)
        free = budget - self._with_tail([layer], now, needs).tokens + whole
        if (given_up := min(least - free, layer.tokens)) > 0:
            smaller = self._layer(0, layer.end, now, needs, layer.tokens - given_up)
            layer, free = replace(smaller, squeezed=given_up > layer.tokens // 10), free + given_up
        return self._with_tail([layer], now, needs, None if whole <= free else free)

    def _with_digest(self, kept: Sequence[Layer], now: int, needs: _Needs) -> list[Layer]:
        start = kept[-1].end if kept else 0
        end = self._tail_start(start, now, needs)
        return [*kept, self._layer(start, end, now, needs, self._digest_tokens(start, end, needs))]

    @staticmethod
    def _still_serve(layers: Sequence[Layer], needs: _Needs) -> bool:
        """Whether they show all that must stand whole among their turns."""
        end, standing = layers[-1].end, dict(pin for layer in layers for pin in layer.pinned)
        if any(layer.squeezed for layer in layers):
            return False
        if needs.aside is not None and needs.aside < end and all(layer.aside != needs.aside for layer in layers):
            return False
        return all(standing.get(at, 0) == limit for at, limit in needs.pinned.items() if at < end)

    def _tail_start(self, start: int, now: int, needs: _Needs) -> int:
        """The first of the turns that stay whole."""
        end, tokens = now, 0 if now in needs.pinned else self._costs[now]
        while end > max(start, 0 if needs.aside is None else needs.aside + 1):
            tokens += 0 if end - 1 in needs.pinned else self._costs[end - 1]
            is_answered = end == now and self._steps[now].role == "user"
            if tokens > needs.room * (QUESTION_SHARE if is_answered else TAIL_SHARE):
                break
            end -= 1
        return end

    def _digest_tokens(self, start: int, end: int, needs: _Needs) -> int:
        """It grows more slowly than what it stands for, so that making one digest of two frees room."""
        turns = [at for at in range(start, end) if at not in needs.pinned]
        room, most = max(needs.room, 1), needs.most
        tokens = sum(min(self._costs[at], room) for at in turns)
        required = sum(self._turns[at].required_tokens for at in turns) + (0 if start else LABEL_TOKENS)
        facts = sum(min(self._turns[at].fact_tokens, room // 2) for at in turns)
        share = needs.sizes.fact_share * ((facts + tokens * PROSE_WEIGHT) / room) ** FACT_POWER
        wanted = required + max(int(most * share), min(facts, MIN_FACT_TOKENS))
        ceiling = max(room * REQUIRED_SHARE, min(room * SMALL_REQUIRED_SHARE, SMALL_REQUIRED_TOKENS))
        allowed = max(most, min(required + most // 2, int(ceiling)))
        return min(wanted, allowed, tokens + LABEL_TOKENS * (len(turns) + 1))

    def _layer(self, start: int, end: int, now: int, needs: _Needs, tokens: int) -> Layer:
        pinned = tuple((at, limit) for at, limit in sorted(needs.pinned.items()) if start <= at < end)
        aside = needs.aside if needs.aside is not None and needs.aside >= start else None
        total = tokens + sum(limit or self._costs[at] for at, limit in pinned)
        total += 0 if aside is None else cost(self._turns[aside].aside, self._count)
        return Layer(start, end, now, tokens, pinned, aside, total)

    def _with_tail(self, layers: list[Layer], now: int, needs: _Needs, newest: int | None = None) -> Plan:
        tail = range(layers[-1].end, now + 1)
        limits = {at: limit for at, limit in ({now: newest} | needs.pinned).items() if limit and at in tail}
        tokens = sum(limits.get(at, self._costs[at]) for at in tail) + sum(layer.total_tokens for layer in layers)
        return Plan(layers, limits, tokens)
