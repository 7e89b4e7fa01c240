"""The steps that a context is built from: the path, with its recent automatic summaries opened again.

`add` summarises every few dozen steps, whatever the budget. If each summary showed at once, the beginning of the
context would change as often. So only those written before a horizon count, and the horizon moves seldom.
"""

from ..log import Log, place_hint
from ..messages.steps import Step, is_request

CHARS_PER_TOKEN = 4
BUDGETS_BACK = 2  # the horizon lies between this many budgets' worth of steps ago and twice as many


def _is_automatic(step: Step) -> bool:
    return step.kind == "summary" and "goal" not in step.details


def window(log: Log, budget: int) -> list[Step]:
    path = log.path()
    steps = _opened(log, path, _horizon(log, path, budget * CHARS_PER_TOKEN))
    for at, step in reversed(list(enumerate(steps))):  # a summary may hide the user's current request
        if is_request(step):
            break
        if (request := log.get(step.details.get("request"))) and not log.is_removed(request.id):
            return [*steps[:at], request, *steps[at:]]
    return steps


def _opened(log: Log, path: list[Step], horizon: int) -> list[Step]:
    kept, seen, stack = [], set(), list(path)
    while stack:
        step = stack.pop()
        if step.id not in seen:
            seen.add(step.id)
            if _is_automatic(step) and place_hint(step.id) >= horizon:
                stack += log.restored(log.covered(step))
            else:
                kept.append(step)
    return log.ordered(kept)


def _horizon(log: Log, path: list[Step], budget_chars: int) -> int:
    """The roundest place in the log within the range, since that seldom changes as the range moves on."""
    if not any(map(_is_automatic, path)):
        return 0
    chars, near, seen, stack = 0, 0, set(), list(path)
    while stack:
        step = stack.pop()
        if step.id in seen:
            continue
        seen.add(step.id)
        if _is_automatic(step):
            stack += log.restored(log.covered(step))
            continue
        chars += min(len(step.text) + step.neutral.opaque_tokens * CHARS_PER_TOKEN + 16, budget_chars // 2)
        if chars >= BUDGETS_BACK * budget_chars:
            near = near or place_hint(step.id)
        if chars >= 2 * BUDGETS_BACK * budget_chars:
            far = min(place_hint(step.id), near)
            shift = max((near ^ far).bit_length() - 1, 0)
            return near >> shift << shift
    return 0
