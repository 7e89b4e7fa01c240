"""The earlier calls that a new one may repeat. Each list is read once, and after that only where it has grown."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import islice, takewhile

from ..log import Log
from ..messages.steps import Step, is_request
from . import filing
from .identity import fingerprint

Find = Callable[[Log, object], Step | None]


def signature(arguments: object) -> bytes:
    return hashlib.sha256(fingerprint(arguments).encode()).digest()[:16]


class Calls:
    """The ids of calls, by their names and arguments."""

    def __init__(self) -> None:
        self._ids: defaultdict[tuple[object, bytes | None], dict[str, None]] = defaultdict(dict)
        self.ends: dict[str, object] = {}

    def add(self, step: Step) -> None:
        if call := step.details.get("call"):
            self._ids[str(call.get("name")), None if step.erased else signature(call.get("arguments"))][step.id] = None
            self.ends.setdefault(step.id, None)
        elif "outcome" in step.details and (start_id := str(step.details["outcome"].get("of"))) in self.ends:
            self.ends[start_id] = step.id

    def like(self, name: str, signatures: Iterable[bytes], done: Container[str] = ()) -> Iterator[str]:
        """Those with these arguments, oldest first, and then those whose arguments were erased. `done` only grows."""
        for arguments in (*signatures, None):
            ids = self._ids.get((name, arguments), {})
            while (oldest := next(iter(ids), None)) is not None and oldest in done:
                del ids[oldest]
            yield from (call_id for call_id in ids if call_id not in done)


class RunCalls:
    """The calls of a named run, abandoned ones too."""

    def __init__(self, find: Find) -> None:
        self._find = find
        self._calls, self._count, self._last = Calls(), 0, None
        self.lost: list[str] = []
        """Calls of which an erasure has left not even the tool's name."""

    def at(self, log: Log, slot: filing.Slot, own: Container[str]) -> Calls:
        """`own` has calls that need not be read, since this Memory has their outcomes."""
        listed = log.view(*slot)
        listed = listed if isinstance(listed, Sequence) else ()
        if not 0 < self._count <= len(listed) or listed[self._count - 1] != self._last or slot[-1] == filing.OLD_RUN:
            self._calls, self._count, self.lost = Calls(), 0, []
            for step in list(log.newest_first())[::-1] if slot[-1] == filing.OLD_RUN else ():
                if "call" not in step.details or filing.is_old(step):
                    self._calls.add(step)
        for start_id, end_id in filing.ends(filing.entries(listed[self._count :])).items():
            if start_id not in own and start_id not in self._calls.ends:
                if start := self._find(log, start_id):
                    self._calls.add(start)
                else:
                    self.lost.append(start_id)
            if end_id and start_id in self._calls.ends:
                self._calls.ends[start_id] = end_id
        self._count, self._last = len(listed), listed[-1] if len(listed) else None
        return self._calls


class RecentCalls:
    """The calls with side effects that other Memories have made since the user last said something new."""

    def __init__(self, own: str) -> None:
        self._own, self._calls = own, Calls()
        self._newest: tuple[str, int] | None = None
        self.request: str | None = None
        """The id of what the user said."""

    def at(self, log: Log) -> Calls:
        steps, newest = self._appended(log), next(_said(log), None)
        if steps is None:
            self._calls = Calls()
            self.request, steps = self._since_request(log)
        for step in reversed(steps):
            self._calls.add(step)
        self._newest = (newest.id, log.place(newest)) if newest else None
        return self._calls

    def _counts(self, step: Step) -> bool:
        call = step.details.get("call")
        return bool(call.get("side_effects")) and call.get("by") != self._own if call else "outcome" in step.details

    def _appended(self, log: Log) -> list[Step] | None:
        """None if the user has spoken, or if a merge or a revision has moved what was read before."""
        steps: list[Step] = []
        for step in _said(log) if self._newest else ():
            if self._newest and step.id == self._newest[0]:
                return steps if log.place(step) == self._newest[1] else None
            if is_request(step):
                break
            if self._counts(step):
                steps.append(step)
        return None

    def _since_request(self, log: Log) -> tuple[str | None, list[Step]]:
        """The same words again, with no answer before them, are a retry of one request and nothing new."""
        after: list[Step] = []
        before: list[Step] = []  # what came before `request`, which counts only if that proves to be a retry
        request, adjacent = None, False
        for step in _said(log):
            if is_request(step) and not log.is_removed(step.id):
                if request and step.message != request.message:
                    break
                after, before, request, adjacent = after + before, [], step, True
                if "key" in step.details:  # a retry would have had the same key, and been left out
                    break
            elif adjacent and step.role == "assistant" and not step.calls:
                break
            elif step.role in ("assistant", "tool"):
                adjacent = False
                if self._counts(step):
                    (before if request else after).append(step)
        return request.id if request else None, after


def last_action(log: Log) -> Calls:
    """The newest call with side effects, if there is one."""
    calls = Calls()
    for step in islice(filter(_is_action, log.newest_first()), 1):
        calls.add(step)
    calls.ends.update(newest_outcomes(log, calls.ends))
    return calls


def is_followed_by_action(log: Log, start: Step, by: str | None = None) -> bool:
    """Whether any Memory, or the Memory `by`, has begun a call with side effects since this one failed or began."""
    for step in log.newest_first():
        outcome = step.details.get("outcome", {})
        if step.id == start.id or (outcome.get("of") == start.id and outcome.get("unknown")):
            break
        if _is_action(step) and by in (None, step.details["call"].get("by")):
            return True
    return False


def newest_outcomes(log: Log, call_ids: Iterable[str]) -> dict[str, object]:
    wanted, found = set(call_ids), dict[str, object]()
    for step in takewhile(lambda _: wanted, log.newest_first()):
        start_id = str(step.details["outcome"].get("of")) if "outcome" in step.details else step.id
        if start_id in wanted:
            wanted.remove(start_id)
            found[start_id] = None if start_id == step.id else step.id
    return found


def _is_action(step: Step) -> bool:
    return bool(step.details.get("call", {}).get("side_effects"))


def _said(log: Log) -> Iterator[Step]:
    return (step for step in log.newest_first() if step.kind == "message")
