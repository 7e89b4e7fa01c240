"""Decides whether a call runs, is answered from the record, or is refused; and records what came of it.

    with a key     It happens once for each tool and key.
    in a run       The nth call with some name and arguments gets the nth recorded output, not counting failures.
    with neither   It runs, unless it has side effects and repeats what another Memory did for the same request.

In each case a call with side effects is refused while an earlier one like it has an unknown outcome. Once that
is settled, its retry gets the output; without a key, only if no other action has come between.
"""

import logging
import secrets
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ...edge import DELETE, Append, Flow, InvalidValue, UsageError, check_size
from ..errors import AmbiguousCall, KeyReused, OutcomeUnknown, OutputErased, OutputNotStored, RepeatedCall, SettledCall
from ..log import UPGRADED, Draft, Log
from ..messages.steps import Step, is_request
from ..messages.words import shorten
from . import filing
from .calls import Options, ToolCall, begin_call, describe, end_call, recorded, status_of
from .earlier import Calls, RecentCalls, RunCalls, is_followed_by_action, last_action, newest_outcomes
from .failures import leaves_outcome_unknown
from .filing import BY_KEY, OLD_CALLS, OLD_KEYS, OLD_RUN, OPEN, RUNS, Slot
from .identity import Owner
from .request import Likeness, Request

MAX_ERROR_CHARS = 4000

_logger = logging.getLogger("flowstate.memory")

Pair = tuple[Step, Step | None]


@dataclass(frozen=True)
class Attempt:
    start: Step
    slot: Slot | None


class Recorder:
    """`find` gives a step that the present state may no longer hold."""

    def __init__(
        self,
        flow: Flow,
        run: str | None,
        edit: Callable[[], AbstractContextManager[Draft]],
        tidy: Callable[[Draft], None],
        find: Callable[[Log, str], Step | None],
    ) -> None:
        self._flow, self._run, self._edit, self._tidy, self._find = flow, run, edit, tidy, find
        self._id = secrets.token_hex(6)
        self._running: set[str] = set()
        self._done: set[str] = set()  # the run's calls whose outcome this Memory's caller has had
        # Calls outside a run whose outcome it has yet to get, each with what the user had last said then.
        self._awaited: dict[str, str | None] = {}
        self.forget()

    def forget(self) -> None:
        """After an erasure or a revision, what was read of the earlier calls no longer holds."""
        self._run_calls, self._recent = RunCalls(self._anywhere), RecentCalls(self._id)
        self._unfiled: list[Step] | None = None  # the calls of release 0.1 whose hashes an erasure has taken

    def start(
        self, options: Options, arguments: dict[str, Any], key: str | None, owner: Callable[[], Owner | None]
    ) -> Attempt | ToolCall:
        """The recorded call to answer with, or a new attempt that is now due."""
        guarded = key is not None or (options.replay and (options.side_effects or self._run is not None))
        while True:  # again only if another Memory has written meanwhile
            with self._edit() as draft:
                log, request = draft.log, Request(self._flow, draft, options, arguments, owner() if guarded else None)
                slot: Slot | None = None
                if key is not None:
                    slot = BY_KEY, options.name, filing.as_key(draft.policy, key)
                    answer = self._by_key(log, request, slot, key)
                elif guarded and self._run is not None:
                    slot = RUNS, filing.as_key(draft.policy, self._run)
                    answer = self._in_run(log, request, slot)
                else:
                    answer = self._unnamed(draft, request) if guarded else None
                if answer:
                    return answer
                step = begin_call(draft, options, arguments, by=self._id, **(request.identity() if guarded else {}))
                if slot:
                    draft.delta[(log.key, *slot)] = Append([step.id, None])
                elif guarded:
                    draft.delta[log.key, OPEN, step.id] = True
                with self._flow.transaction():
                    if guarded and len(Log(log.key).at(self._flow.peek())) != len(log):
                        continue
                    about = {"name": options.name, "call": step.id, "status": "started"}
                    draft.commit(checkpoint=False, meta={"tool": about})
                self._running.add(step.id)
                if guarded and not slot:
                    self._awaited[step.id] = self._recent.request
                return Attempt(step, slot)

    def _by_key(self, log: Log, request: Request, slot: Slot, key: str) -> ToolCall | None:
        pairs = [pair for pair in self._under_key(log, slot, key) if _binds(*pair) and request.is_of_kind(pair[0])]
        if not pairs:
            self._check_erased_old_keys(log, request)
            return None
        # The key says which call it is. Where an erasure has left nothing to check that by, the key is believed.
        likenesses = [request.likeness(start) for start, _ in pairs]
        others = (Likeness.OTHER_ARGUMENTS, Likeness.OTHER_OWNER)
        same = [describe(*pair) for pair, likeness in zip(pairs, likenesses, strict=True) if likeness not in others]
        if same:  # devices that were apart may each have made the call. One that has an output answers for all
            return _answer(min(same, key=lambda call: call.status != "ok"))
        if Likeness.OTHER_OWNER in likenesses:
            raise AmbiguousCall(request.name, pairs[0][0].id)
        raise KeyReused(request.name, key)

    def _under_key(self, log: Log, slot: Slot, key: str) -> Iterator[Pair]:
        listed = filing.entries(log.view(*filing.old_key_slot(slot[1], key))) + filing.entries(log.view(*slot))
        for start_id, end_id in filing.ends(listed).items():
            if (pair := self._pair(log, start_id, end_id)) is None:
                raise UsageError(f"{slot[1]} was called with the key {key!r}, and its record was erased; use a new key")
            yield pair

    def under_key(self, name: str, key: str) -> list[ToolCall]:
        with self._edit() as draft:
            try:
                slot = BY_KEY, name, filing.as_key(draft.policy, key)
            except InvalidValue:  # the redaction refuses this key, so only release 0.1 can have used it
                slot = BY_KEY, name, ""
            return [describe(*pair) for pair in self._under_key(draft.log, slot, key)]

    def _check_erased_old_keys(self, log: Log, request: Request) -> None:
        """Release 0.1 kept only the hashes of keys, which go with an erasure. This call may be one of those."""
        if not request.side_effects or log.view(OLD_KEYS) is None:
            return
        if self._unfiled is None:
            filed = filing.filed_by_hash(log)
            old = [pair for pair in recorded(list(log.newest_first())[::-1]) if filing.is_old(pair[0])]
            self._unfiled = [start for start, end in old if start.id not in filed and not _is_settled(end)]
        calls = Calls()
        for start in self._unfiled:
            # An agent's loop keys its calls by the model's ids, which no later request can repeat.
            if "hidden" not in start.details or start.id in self._recent.at(log).ends:
                calls.add(start)
        calls.ends.update(newest_outcomes(log, calls.like(request.name, request.signatures)))
        for start, end in self._like(log, request, calls):
            if not _is_settled(end):
                raise OutputErased(request.name, start.id)
            self._unfiled = None

    def _in_run(self, log: Log, request: Request, slot: Slot) -> ToolCall | None:
        doubtful = None
        for start, end in self._like(log, request, self._run_calls.at(log, slot, self._done), self._done):
            likeness = request.likeness(start)
            if likeness is Likeness.SAME or (likeness is Likeness.ERASED and _is_settled(end)):
                call = _answer(describe(start, end))
                if request.side_effects and _is_settled(end) and is_followed_by_action(log, start, by=self._id):
                    raise SettledCall(request.name, start.id)
                self._done.add(start.id)
                return call
            if likeness is not Likeness.OTHER_ARGUMENTS:
                doubtful = doubtful or _doubt(request, start, end, likeness)
        if not request.side_effects:
            return None
        if doubtful:
            raise doubtful
        if self._run_calls.lost:
            raise UsageError(f"the record of the run {self._run!r} was erased, so it cannot resume; name a new run")
        if self._run != OLD_RUN and log.view(OLD_CALLS) is not None:
            for start, _ in self._like(log, request, self._recent.at(log)):
                if filing.is_old(start):
                    raise RepeatedCall(request.name, start.id, old=True)
        return None

    def _unnamed(self, draft: Draft, request: Request) -> ToolCall | None:
        log, unsettled = draft.log, Calls()
        recent = self._recent.at(log)
        self._awaited = {call: said for call, said in self._awaited.items() if said == self._recent.request}
        for call_id in (*filing.keys_at(log, OPEN), *self._awaited):
            if start := self._anywhere(log, call_id):
                unsettled.add(start)
        if self._awaited:
            unsettled.ends.update(newest_outcomes(log, self._awaited))
        for calls in (unsettled, recent):
            for start, end in self._like(log, request, calls):
                if (likeness := request.likeness(start)) is Likeness.OTHER_ARGUMENTS:
                    continue
                if start.id in self._awaited and likeness in (Likeness.SAME, Likeness.ERASED):
                    call = _answer(describe(start, end))
                    if is_followed_by_action(log, start):
                        raise SettledCall(request.name, start.id)
                    del self._awaited[start.id]
                    return call
                if likeness is Likeness.ERASED and _is_settled(end):
                    continue
                if likeness is not Likeness.SAME:
                    raise _doubt(request, start, end, likeness)
                if status_of(end) == "outcome unknown":
                    self._awaited[start.id] = self._recent.request
                    raise OutcomeUnknown(request.name, start.id)
                if answer := self._resume_old(draft, request):
                    return answer
                raise RepeatedCall(request.name, start.id, old=filing.is_old(start))
        return self._resume_old(draft, request)

    def _resume_old(self, draft: Draft, request: Request) -> ToolCall | None:
        """Release 0.1 recorded a call on the promise to replay it. That is kept where it is the likely reading: for
        its last action, if repeating it is the first thing that happens after the upgrade, and no request is waiting.
        """
        log = draft.log
        if log.view(OLD_CALLS) is None or log.view(UPGRADED) or any(map(is_request, islice(log.newest_first(), 1))):
            return None
        for start, end in self._like(log, request, last_action(log)):
            if request.likeness(start) is Likeness.SAME:
                call = _answer(describe(start, end))
                draft.commit(checkpoint=False)
                _logger.warning("%s was answered from the record of release 0.1, once; name your runs", request.name)
                return call
        return None

    def _like(self, log: Log, request: Request, calls: Calls, done: Container[str] = ()) -> Iterator[Pair]:
        """The calls that stand in the way of this one, as far as their names and stored arguments tell."""
        for start_id in calls.like(request.name, request.signatures, done):
            pair = None if start_id in self._running else self._pair(log, start_id, calls.ends[start_id])
            if pair and _binds(*pair) and request.is_of_kind(pair[0]):
                yield pair

    def _pair(self, log: Log, start_id: str, end_id: object) -> Pair | None:
        start, end = self._anywhere(log, start_id), self._anywhere(log, end_id)
        if start is None or "call" not in start.details:
            return None
        return start, end if end and "outcome" in end.details else None

    def _anywhere(self, log: Log, step_id: object) -> Step | None:
        return log.get(step_id) or self._find(log, step_id) if isinstance(step_id, str) else None

    def returned(self, attempt: Attempt, output: object, began: float) -> None:
        duration_s = time.perf_counter() - began
        printable = False
        try:
            check_size(output)
            printable = self._flow.replica.redaction is None  # no path of a redaction can reach into a repr
            self._finish(attempt, output, None, duration_s)
        except InvalidValue:  # the call did happen, so its caller gets the output and the record says what it can
            told = shorten(repr(output), MAX_ERROR_CHARS) if printable else f"<{type(output).__name__}>"
            self._finish(attempt, told, None, duration_s, lost=True)

    def raised(self, attempt: Attempt, error: BaseException, handled: BaseException | None, began: float) -> None:
        text = shorten(f"{type(error).__name__}: {error}", MAX_ERROR_CHARS)
        unknown = attempt.start.details["call"]["side_effects"] and leaves_outcome_unknown(error, handled)
        self._finish(attempt, None, text, time.perf_counter() - began, **({"unknown": True} if unknown else {}))

    def ended(self, attempt: Attempt) -> None:
        """The function is no longer running, whether or not an outcome was written."""
        self._running.discard(attempt.start.id)

    def _finish(
        self, attempt: Attempt, output: object, error: str | None, duration_s: float | None, **more: Any
    ) -> None:
        with self._edit() as draft:
            self._write_outcome(draft, attempt, end_call(draft, attempt.start, output, error, duration_s, **more))
            if not more.get("unknown"):
                self._awaited.pop(attempt.start.id, None)
                if attempt.slot and attempt.slot[0] == RUNS:
                    self._done.add(attempt.start.id)

    def _write_outcome(self, draft: Draft, attempt: Attempt, end: Step) -> None:
        start, key, status = attempt.start, draft.log.key, status_of(end)
        if attempt.slot:
            draft.delta[(key, *attempt.slot)] = Append([start.id, end.id])
        elif status != "outcome unknown" and draft.log.view(OPEN, start.id):
            draft.delta[key, OPEN, start.id] = DELETE
        self._tidy(draft)
        about = {"name": start.details["call"]["name"], "call": start.id, "status": status}
        draft.commit(meta={"tool": about | {"duration_s": end.details["outcome"]["duration_s"]}})

    def settle(self, steps: Iterable[Step], call_id: str, output: object, error: str | None) -> None:
        """`steps` are those in effect. A call that is filed can be settled even if it is not among them."""
        with self._edit() as draft:
            log, slot = draft.log, None
            pair = in_effect = next((pair for pair in recorded(steps) if pair[0].id == call_id), None)
            for listed in filing.slots(log):
                if call_id in (ends := filing.ends(filing.entries(log.view(*listed)))):
                    slot, pair = listed, self._pair(log, call_id, ends[call_id])
            if pair is None and log.view(OPEN, call_id):
                pair = self._pair(log, call_id, None)
            if pair is None or call_id in self._running or not _is_unsettled(log, self._flow, *pair):
                raise UsageError(f"{call_id!r} is not a call whose outcome is unknown, erased or not stored")
            # A call has one result in the context, and this one takes the place of a time-out's.
            shown = in_effect is not None and in_effect[1] is None
            if in_effect and in_effect[1] in draft.path and status_of(in_effect[1]) == "outcome unknown":
                draft.path.remove(in_effect[1])
                draft.remove(in_effect[1])
                shown = True
            end = end_call(draft, pair[0], output, error, None, shown=shown, settled=True)
            self._write_outcome(draft, Attempt(pair[0], slot), end)
            self._awaited.pop(call_id, None)
            if error is None and self._run is None and slot is None:
                self._recent.at(log)
                self._awaited[call_id] = self._recent.request


def _binds(start: Step, end: Step | None) -> bool:
    """Whether a call stands in the way of making it again."""
    status = status_of(end)
    return status in ("ok", "erased") or (bool(start.details["call"].get("side_effects")) and status != "error")


def _is_settled(end: Step | None) -> bool:
    return end is not None and bool(end.details["outcome"].get("settled"))


def _is_unsettled(log: Log, flow: Flow, start: Step, end: Step | None) -> bool:
    """Whether its outcome is open, or an erasure has taken what the call was known by."""
    if status_of(end) != "ok":
        return status_of(end) != "error"
    digest = start.details["call"].get("unredacted")
    unfiled = filing.is_old(start) and log.view(OLD_KEYS) is not None and start.id not in filing.filed_by_hash(log)
    return not _is_settled(end) and (start.erased or unfiled or bool(digest and flow.matches(digest, b"") is None))


def _doubt(request: Request, start: Step, end: Step | None, likeness: Likeness) -> UsageError:
    if likeness is Likeness.ERASED or status_of(end) == "erased":
        return OutputErased(request.name, start.id)
    return AmbiguousCall(request.name, start.id)


def _answer(call: ToolCall) -> ToolCall:
    errors = {"outcome unknown": OutcomeUnknown, "erased": OutputErased, "not stored": OutputNotStored}
    if call.status in errors:
        raise errors[call.status](call.name, call.id)
    return call
