"""Replaces steps on the path by a summary that was validated, and decides when that is due."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .context.plan import kept_verbatim
from .errors import SummaryRejected
from .log import Draft
from .messages.steps import Step, check_text, is_request, least_trusted, pair
from .messages.words import CountTokens
from .summaries import Summariser, SummaryRequest, Validator, extract, validate

WINDOW_STEPS = 64  # beyond this many on the path, the older half is summarised
MAX_SUMMARIES = 4  # side by side; then all but the newest become one
MAX_PINNED = 4  # hints
ATTEMPTS = 2

_logger = logging.getLogger("flowstate.memory")


class Compressor:
    def __init__(self, summariser: Summariser | None, validator: Validator, count: CountTokens) -> None:
        self._summariser, self.validator, self._count = summariser, validator, count

    def write(
        self, goal: str, steps: Sequence[Step], evidence: Sequence[Step], validator: Validator, problems: Sequence[str]
    ) -> str:
        """A summary that passes: the summariser's, which hears why it failed, or else an extract."""
        for _ in range(ATTEMPTS if self._summariser else 0):
            assert self._summariser
            text = check_text("a summariser's result", self._summariser(SummaryRequest(goal, steps, problems)))
            if not (problems := list(validator(text, evidence))):
                return text
        text = extract(SummaryRequest(goal, steps), self._count)
        # An extract only quotes, so it invents nothing. Another validator may ask for more than that.
        if validator is not validate and (problems := list(validator(text, evidence))):
            raise SummaryRejected(problems)
        return text

    @staticmethod
    def summary(draft: Draft, steps: Sequence[Step], text: str, goal: str | None) -> Step:
        requests = [step.id if is_request(step) else step.details.get("request") for step in steps]
        more: dict[str, Any] = {"request": next(filter(None, reversed(requests)), None), "goal": goal}
        return draft.step(
            "summary",
            least_trusted(["agent", *(step.origin for step in steps)]),
            text,
            non_deterministic=any(step.non_deterministic for step in steps),
            on_path=False,
            covers=[step.id for step in steps],
            at=steps[0].details.get("at", steps[0].id),
            **{name: value for name, value in more.items() if value is not None},
        )

    def tidy(self, draft: Draft) -> None:
        """Keeps the path short, however long the memory grows."""
        while len(draft.path) > WINDOW_STEPS:
            loose = [turn for turn in pair(self._unpinned(draft.path)) if turn.step.kind != "summary"]
            if sum(len(turn.steps) for turn in loose) <= WINDOW_STEPS or len(loose) < 2:
                break
            oldest: list[list[Step]] = []
            while len(oldest) < len(loose) - 1 and sum(map(len, oldest)) < WINDOW_STEPS // 2:
                oldest.append(loose[len(oldest)].steps)
            for group in self._groups(draft.path, oldest):
                self._fold(draft, group)
            self._merge(draft)
        self._merge(draft)

    def _merge(self, draft: Draft) -> None:
        summaries = [[step] for step in draft.path if step.kind == "summary"]
        for group in self._groups(draft.path, summaries) if len(summaries) > MAX_SUMMARIES else ():
            if len(group) > MAX_SUMMARIES:
                self._fold(draft, group[:-1])

    @staticmethod
    def _unpinned(path: Sequence[Step]) -> list[Step]:
        pinned = [step for step in path if step.kind == "subgoal"]
        pinned += [step for step in path if is_request(step)][:1]  # the task
        pinned += [step for step in path if step.kind == "hint"][-MAX_PINNED:]
        pinned += kept_verbatim(path)
        ids = {step.id for step in pinned}
        for turn in pair(path) if any(step.neutral.compaction for step in pinned) else ():
            ids.update(step.id for step in turn.steps if turn.step.id in ids)  # a compaction may come with calls
        return [step for step in path if step.id not in ids]

    @staticmethod
    def _groups(path: Sequence[Step], turns: Sequence[Sequence[Step]]) -> list[list[Step]]:
        """A summary crosses no subgoal's boundary, and untrusted text is kept from tainting the user's requests."""
        depths, depth = {}, 0
        for step in path:
            depth += step.kind == "subgoal"
            depths[step.id] = depth
        groups = defaultdict[tuple[int, bool], list[Step]](list)
        for turn in turns:
            groups[depths[turn[0].id], any(step.origin == "untrusted" for step in turn)] += turn
        return list(groups.values())

    def _fold(self, draft: Draft, steps: list[Step]) -> None:
        text = None
        if self._summariser:
            try:
                text = self.write("", steps, steps, self.validator, ())
            except Exception as error:  # the message being added must not be lost because a model is away
                _logger.warning("the summariser failed, so an extract is kept instead: %s", error)
        text = text or extract(SummaryRequest("", steps), self._count)
        draft.swap(steps, [self.summary(draft, steps, text, None)])
