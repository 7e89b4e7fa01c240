"""Says as much of some turns as fits a budget, in their own words and in their order.

Turns become lines, and lines are made of pieces. First come open subgoals and hints, the calls that changed something,
and the user's words. The rest of the budget goes greedily to the pieces that say most for their tokens: the recent
ones, and those with an identifier that is not shown yet and is likely to be needed.
"""

import bisect
import heapq
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from ..messages.words import CountTokens, identifiers, words
from .lines import MENTIONS, PENDING, UNKNOWN, Line, Part, stems
from .records import Records
from .weights import weigh

# A model copies an identifier best from under its key. What it is worth, of its weight, if it had a key…
IN_PROSE = 0.5  # …to show it without
AGAIN_WITH_KEY = 0.4  # …and to show it with its key, when it is there without
MENTION_SHARE = 0.5  # of what the user's words leave
MIN_MENTION_TOKENS = 30
USER_SHARE = 0.58  # of a digest, at most, before anything else is considered
EFFECT_SHARE = 0.5  # likewise, for the calls that changed something


def _is_echo(line: Line, part: Part, index: int) -> bool:
    """A field of an output that only repeats an argument."""
    call = line.parts[0]
    field = (part.keys[index], part.values[index])
    return part is not call and bool(field[0]) and field in zip(call.keys, call.values, strict=True)


def _identifying(part: Part, index: int) -> list[int]:
    return part.excerpt.identifying(index) if isinstance(part.excerpt, Records) else []


def _heading_cost(heading: tuple[str, ...]) -> int:
    return sum(map(len, heading)) // 4


Pick = tuple[Line, Part, int]


def required_tokens(lines: Sequence[Line]) -> int:
    """About what it takes to say all that is pinned, all that the user said and all that was done."""
    total = sum(map(_heading_cost, {line.heading for line in lines}))
    for line in lines:
        if line.parts[0].kind in ("user", "pinned"):
            total += line.cost + sum(line.parts[0].costs)
        elif line.is_effect:
            total += line.cost + sum(part.costs[index] for part, index in line.gist)
    return total


def _outcomes(lines: Sequence[Line]) -> tuple[list[Line], set[Line]]:
    """The calls that changed something, most telling first; and the failed attempts that were made again later."""
    ranked, retried, later = [], set(), defaultdict[str, list[Line]](list)
    for line in reversed([line for line in lines if line.is_effect]):
        again = any(not line.subject or line.subject & other.subject for other in later[line.tool])
        if again and line.verdict is not None and line.parts[1].values[line.verdict] not in (UNKNOWN, PENDING):
            retried.add(line)
        else:
            ranked.append((again, line))
            later[line.tool].append(line)
    return [line for _, line in sorted(ranked, key=lambda entry: entry[0])], retried


class Digest:
    """`lines` holds each turn's lines, and `ages` says how many turns followed it in its line of work.

    With `only`, the other turns are not quoted: they just tell what matters.
    """

    def __init__(
        self,
        lines: Sequence[Sequence[Line]],
        ages: Sequence[float],
        count: CountTokens,
        only: Container[int] | None = None,
    ) -> None:
        self._count = count
        every = {line: age for own, age in zip(lines, ages, strict=True) for line in own}
        self._turns = {line: number for number, own in enumerate(lines) for line in own}
        self._ages = {line: age for line, age in every.items() if only is None or self._turns[line] in only}
        self._weights = weigh(every)
        parts = [part for line in every for part in line.parts]
        self._argued = {key.rpartition(".")[2] for part in parts if part.kind == "call" for key in part.keys if key}
        self._keyed = {
            fact for part in parts for key, own in zip(part.keys, part.facts, strict=True) if key for fact in own
        }
        # A value that had a key is not listed without it, and nothing untrusted is listed without its mark.
        self._loose = {
            fact
            for line in self._ages
            for part in line.parts
            if line.trusted
            for key, facts in zip(part.keys, part.facts, strict=True)
            if not key or part.kind == "call"
            for fact in facts
            if re.search(r"[^\d.T-]", fact)
        }
        self._first = self._requests()
        self._effects, self._retried = _outcomes(list(self._ages))

    @property
    def request_tokens(self) -> int:
        """What it takes to say all that is pinned and all that the user said."""
        lines = {line for line, _, _ in self._first}
        labels = sum(line.cost for line in lines) + sum(map(_heading_cost, {line.heading for line in lines}))
        return sum(part.costs[index] for _, part, index in self._first) + labels

    @property
    def tokens(self) -> int:
        return sum(line.cost + sum(sum(part.costs) for part in line.parts) for line in self._ages)

    def _requests(self) -> list[Pick]:
        """Pinned pieces, newest first; then the user's sentences, those that say most that is new first."""
        pinned, seen = list[Pick](), set[str]()
        heap: list[tuple[float, int, float, set[str], Pick]] = []
        spoken = [line for line in self._ages if line.parts[0].kind == "user"]
        for line in reversed(self._ages):
            part = line.parts[0]
            if part.kind == "pinned":
                pinned += [(line, part, index) for index in range(len(part.costs))]
        for number, line in reversed(list(enumerate(spoken))):
            part = line.parts[0]
            urgency = 4.0 if number == len(spoken) - 1 else 1.5 if number == 0 else 1 + 1 / (len(spoken) - number)
            own = set(part.excerpt.pieces) - seen  # what the user repeated is said once, where it was said last
            seen |= own
            for index, piece in enumerate(part.excerpt.pieces):
                if piece in own:
                    heap.append((-1e9, len(heap), urgency, words(piece), (line, part, index)))
        ranked, known = [], set[str]()
        while heap:
            _, order, urgency, said, pick = heapq.heappop(heap)
            _, part, index = pick
            gain = urgency * (0.5 + len(said - known) + 3 * len(part.facts[index] - known)) / part.costs[index]
            gain *= 4 if index == 0 and len(part.costs) > 8 else 1  # a long message opens with what it is for
            if heap and gain < -heap[0][0]:
                heapq.heappush(heap, (-gain, order, urgency, said, pick))
            else:
                ranked.append(pick)
                known |= said | part.facts[index]
        return pinned + ranked

    def write(self, budget: int, *, request_budget: int | None = None) -> str:
        """At most `budget` tokens, of which the user's words get `request_budget` before anything else."""
        return self.sections(budget, (), request_budget=request_budget)[0]

    def sections(
        self, budget: int, breaks: Sequence[int], *, shown: str = "", asked: str = "", request_budget: int | None = None
    ) -> list[str]:
        """As `write`, in one text up to each turn in `breaks` and one for the rest.

        The reader has `shown` already, and is working on what was last `asked`.
        """
        share = int(budget * USER_SHARE) if request_budget is None else request_budget
        known, topics = identifiers(shown), stems(asked[:1000])
        room = int((budget - min(share, self.request_tokens)) * MENTION_SHARE)
        room = min(room, sum(len(fact) // 3 for fact in self._loose - known))
        room = room if room >= MIN_MENTION_TOKENS and self.tokens > budget else 0
        picks = self._excerpts(budget - room, share, set(known), topics, shown)
        sections: list[list[Pick]] = [[] for _ in range(len(breaks) + 1)]
        for pick in picks:
            sections[bisect.bisect_right(breaks, self._turns[pick[0]])].append(pick)
        texts = list(map(self._render, sections))
        text = "\n".join(filter(None, texts))
        if room and (mentions := self._mentions(budget - self._count(text) - 2, known | identifiers(text))):
            last = max((at for at, text in enumerate(texts) if text), default=0)
            texts[last] = f"{texts[last]}\n{mentions}".lstrip("\n")
        return texts

    def _mentions(self, budget: int, known: set[str]) -> str:
        """Names whose sentences did not fit, so that the agent can still spell them and ask `recall` about them."""
        found, budget = [], budget - self._count(MENTIONS)
        for fact in sorted(self._loose - known, key=lambda fact: (-self._weights[fact], fact))[: max(budget, 0)]:
            if (cost := self._count(f", {fact}")) <= budget:
                found.append(fact)
                budget -= cost
        return MENTIONS + ", ".join(found) if found else ""

    def _excerpts(self, budget: int, share: int, known: set[str], topics: frozenset[str], shown: str) -> list[Pick]:
        # Pieces cost a little less together than apart, so choose too many and drop the last until the text fits.
        picks = self._choose(int(budget * 1.15), share, known, topics, shown)
        low, high = 0, len(picks)
        middle = high
        while low < high:
            text = self._render(picks[:middle])
            tokens = self._count(text)
            if tokens <= budget:
                low = middle
                if tokens >= budget * 0.985:
                    break
            else:
                high = middle - 1
            spare, guess = budget - tokens, middle
            while (spare < 0 and guess > low + 1) or (spare > 0 and guess < high):
                at = guess - 1 if spare < 0 else guess
                cost = picks[at][1].costs[picks[at][2]]
                spare, guess = (min(spare + cost, 0), at) if spare < 0 else (max(spare - cost, 0), at + 1)
            middle = min(max(guess, low + 1), high)
        return picks[:low]

    def _outdated(self, shown: Container[object]) -> set[Line]:
        """The calls that would mislead without a later one, for which there was no room."""
        outdated, changed = set(self._retried), set[str]()
        for line in reversed(self._ages):
            if line.tool and not changed.isdisjoint(line.subject):
                outdated.add(line)
            elif line.is_effect and line not in shown and line not in outdated and line.verdict is None:
                changed |= line.subject
        return outdated

    def _candidates(self, outdated: set[Line], shown: str) -> list[Pick]:
        requests, said, candidates = set(self._first), set(), []
        for line in (line for line in reversed(self._ages) if line not in outdated):
            for part in line.parts:
                for index, piece in enumerate(part.excerpt.pieces):
                    if part.kind == "said" or (part.kind == "summary" and part.before.startswith("assistant")):
                        wanted = piece not in said and piece not in shown
                        said.add(piece)
                    elif part.kind == "user":
                        wanted = (line, part, index) in requests
                    else:
                        wanted = part.kind != "names" and not _is_echo(line, part, index)
                    if wanted:
                        candidates.append((line, part, index))
        return candidates

    def _choose(
        self, budget: int, request_budget: int, known: set[str], topics: frozenset[str], shown: str
    ) -> list[Pick]:
        picks: dict[Pick, None] = {}
        opened: set[Line | tuple[str, ...]] = set()
        spent, with_key = 0, {fact for fact in known if f'"{fact}"' in shown}

        def price(pick: Pick) -> tuple[list[Pick], int]:
            line, part, index = pick
            wanted = [*((line, part, at) for at in _identifying(part, index)), pick]
            first = line.parts[0]
            if line not in opened and line.is_effect:
                wanted[:0] = [(line, *piece) for piece in line.gist]
            elif line not in opened and first.kind in ("call", "summary"):  # an output needs its question
                wanted[:0] = [(line, first, at) for at, cost in enumerate(first.costs[:3]) if at == 0 or cost < 10]
            if line not in opened and line.verdict is not None:
                wanted.append((line, line.parts[1], line.verdict))  # or a failed call reads as one that worked
            wanted = [one for one in dict.fromkeys(wanted) if one not in picks]
            cost = sum(part.costs[index] for _, part, index in wanted) + (line.cost if line not in opened else 0)
            return wanted, cost + (_heading_cost(line.heading) if line.heading not in opened else 0)

        def take(wanted: list[Pick], cost: int) -> None:
            nonlocal spent
            spent += cost
            for line, part, index in wanted:
                picks[line, part, index] = None
                opened.update((line, line.heading))
                known.update(part.facts[index])
                with_key.update(part.facts[index] if part.keys[index] else ())

        def gain(pick: Pick) -> float:
            line, part, index = pick
            if part.keys[index]:
                shares = {fact: AGAIN_WITH_KEY if fact in known else 1 for fact in part.facts[index] - with_key}
            else:
                shares = {fact: IN_PROSE if fact in self._keyed else 1 for fact in part.facts[index] - known}
            fresh = math.fsum(self._weights[fact] * share for fact, share in shares.items())
            age, worth = self._ages[line], part.worth[index]
            if part.kind == "output" and part.keys[index] in self._argued:  # the kind of value that calls take
                worth, fresh = worth + 0.4, fresh * 1.3
            if part.kind == "output":
                key = next(iter(_identifying(part, index)), None)
                if not topics.isdisjoint(part.topics[index]):
                    fresh *= 1.4
                elif key is not None and not topics.isdisjoint(
                    part.topics[key]
                ):  # about the records that were asked for
                    fresh += 2 / (index - key + 2 if index > key else key - index + 1)
            if part.kind == "said" and age <= 1:  # what the newest turn answers
                worth += 1.5 + part.costs[index] / 20
            return worth / (1 + age / 3) + fresh

        def take_within(wishes: Iterable[Pick], allowed: float) -> None:
            limit = min(spent + allowed, budget)
            for pick in wishes:
                wanted, cost = price(pick)
                if spent + cost <= limit:
                    take(wanted, cost)

        take_within((pick for pick in self._first if pick[1].kind == "pinned"), max(request_budget * 1.1, budget * 0.8))
        allowed = request_budget * 1.1 - spent
        limit = spent + max(budget * EFFECT_SHARE, min(request_budget, budget - self.request_tokens))
        unsaid = set[str]()  # a booking must not be shown without its cancellation
        for line in self._effects:
            if line.gist and unsaid.isdisjoint(line.subject):
                take_within([(line, *line.gist[0])], limit - spent)
            unsaid |= set() if line in opened else line.subject
        take_within(self._first, allowed)
        candidates = self._candidates(self._outdated(opened), shown)
        heap = [(-gain(pick) / pick[1].costs[pick[2]], order) for order, pick in enumerate(candidates)]
        heapq.heapify(heap)
        deferred = defaultdict[Line, list[int]](list)  # pieces that were ranked down for their line's label
        while heap and spent < budget - 3:
            _, order = heapq.heappop(heap)
            pick = candidates[order]
            if pick in picks or spent + pick[1].costs[pick[2]] > budget:
                continue
            wanted, cost = price(pick)
            if spent + cost > budget:
                continue
            ratio = sum(map(gain, wanted)) / cost
            if heap and ratio < -heap[0][0]:
                heapq.heappush(heap, (-ratio, order))
                deferred[pick[0]].append(order)
            else:
                take(wanted, cost)
                for other in set(deferred.pop(pick[0], ())):
                    _, part, index = candidates[other]
                    heapq.heappush(heap, (-gain(candidates[other]) / part.costs[index], other))
        return list(picks)

    def _render(self, picks: Sequence[Pick]) -> str:
        chosen: dict[Part, set[int]] = {}
        for _, part, index in picks:
            chosen.setdefault(part, set()).add(index)
        used = {line for line, _, _ in picks}
        out: list[str] = []
        heading: tuple[str, ...] = ()
        for line in self._ages:
            if line in used:
                for depth, title in enumerate(line.heading):
                    if line.heading[: depth + 1] != heading[: depth + 1]:
                        out.append(" " * depth + title)
                heading = line.heading
                out += (" " * len(heading) + text for text in line.write(chosen).split("\n"))
        return "\n".join(out)
