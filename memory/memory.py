"""An agent's memory: Grow, Compress, Maintain and Revise on a flow."""

import copy
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Literal, ParamSpec, TypeVar, overload

from ..edge import Flow, InvalidValue, LimitExceeded, Redacted, UsageError
from . import revision, tree
from .compression import Compressor
from .context.builder import MIN_BUDGET, Builder, Context, checksum, list_conflicts
from .context.old_items import unwrapped
from .context.window import window
from .errors import SummaryRejected
from .log import Draft, Log
from .messages.formats import check_format, check_message, read, to_data, translate
from .messages.neutral import Format, Message
from .messages.steps import Origin, Step, check_origin, check_text, is_system, least_trusted, origin_of, pair
from .messages.words import CountTokens, estimate_tokens
from .recall.index import Embedder, Hit, Recall
from .recorder.calls import Options, ToolCall, begin_call, describe, end_call, recorded
from .recorder.filing import OPEN, check_name
from .recorder.recorder import Recorder
from .recorder.tools import Tool, wrap
from .redacting import as_stored
from .revision import Revision
from .summaries import Summariser, Validator, validate

P = ParamSpec("P")
R = TypeVar("R")

MAX_HITS = 1000


def _check_count(what: str, number: object, least: int) -> None:
    if not isinstance(number, int) or isinstance(number, bool) or number < least:
        raise UsageError(f"{what} must be a whole number, {least} or more, not {number!r}")


def _is_spoken(step: Step) -> bool:
    return step.kind == "message" and "hidden" not in step.details


class Memory:
    """Everything is kept in the flow, under `key`, so a new Memory on the same flow goes on where the last one stopped.

    A write builds on the flow's present state, and so moves the handle's base there. Threads may share a Memory.
    `run` names one piece of work: a Memory with the same name gets the recorded outputs of its tool calls.
    """

    def __init__(
        self,
        flow: Flow,
        count_tokens: CountTokens | None = None,
        *,
        summariser: Summariser | None = None,
        validator: Validator | None = None,
        embedder: Embedder | None = None,
        restore: Callable[[Revision], object] | None = None,
        key: str = "memory",
        run: str | None = None,
    ) -> None:
        if not hasattr(flow, "peek") or inspect.iscoroutinefunction(flow.update):
            remedy = "; use AsyncMemory" if hasattr(flow, "blocking") else ""
            raise UsageError(f"a Memory needs a Flow, from Replica.flow(name), not {type(flow).__name__}{remedy}")
        self.flow, self.key = flow, key
        if hasattr(flow, "pin_history"):  # the aggregator's handles have no need to
            flow.pin_history()
        self.count_tokens = count_tokens or estimate_tokens
        self._restore = restore
        self._lock = threading.RLock()
        self._log = Log(check_text("the key", key))
        self._builder = Builder(self.count_tokens, self.flow.matches)
        self._revision: int | None = None
        self._compressor = Compressor(summariser, validator or validate, self.count_tokens)
        self._given: bytes | None = None  # the checksum of a context that no message has followed yet
        self._recall = Recall(flow, key, embedder)
        self.run = None if run is None else check_name("a run's name", run)
        self._worker = ThreadPoolExecutor(1, "flowstate-recorder")  # its thread starts with the first awaited call
        self._recorder = Recorder(flow, self.run, self._edit, self._compressor.tidy, self._recall.find)

    @contextmanager
    def _edit(self) -> Iterator[Draft]:
        with self._read() as log:
            yield Draft(self.flow, log)

    @contextmanager
    def _read(self) -> Iterator[Log]:
        with self._lock:
            if (revised := self.flow.revision) != self._revision:  # so no erased text stays in a cache
                self._log, self._builder, self._revision = (
                    Log(self.key),
                    Builder(self.count_tokens, self.flow.matches),
                    revised,
                )
                self._recorder.forget()
            yield self._log.at(self.flow.peek())

    def add(self, message: object, *, origin: Origin | None = None) -> Step:
        """Records a chat message or a Responses item, as a dict or an SDK's object. Its role gives its origin."""
        return self.extend([message], origin=origin)[0]

    def extend(
        self,
        messages: Iterable[object],
        *,
        origin: Origin | None = None,
        keys: Iterable[str | None] | None = None,
    ) -> list[Step]:
        """Records several messages in one node: all of them, or none.

        `keys` names each message. One whose key is known is left out; one that two devices add apart is shown once.
        """
        checked = [check_message(message) for message in messages]
        given = None if origin is None else check_origin(origin)
        names = [None] * len(checked) if keys is None else [k if k is None else check_text("a key", k) for k in keys]
        if len(names) != len(checked):
            raise InvalidValue(f"there are {len(checked)} messages but {len(names)} keys")
        bindings = [self._binding(message, follows_context=not at) for at, message in enumerate(checked)]
        with self._edit() as draft:
            steps: list[Step] = []
            for message, name, binding in zip(checked, names, bindings, strict=True):
                if name is None or not draft.has_key(name):
                    details = binding if name is None else {**binding, "key": name}
                    steps.append(draft.step("message", given or origin_of(message), message, **details))
                    self._compressor.tidy(draft)
            if steps:
                draft.commit()
                self._given = None
            return steps

    def _binding(self, message: Message, *, follows_context: bool) -> dict[str, Any]:
        """What signed thinking was made after, where that is known. Redaction may have broken its signature."""
        neutral, given = read(message), self._given
        if neutral.signed and read(self.as_stored(message)).thinking != neutral.thinking:
            return {"after": []}
        return {"after": self.flow.digest(given)} if neutral.signed and given and follows_context else {}

    def as_stored(self, message: object) -> Message:
        """The message as `add` would keep it, after the replica's redaction. Writes nothing."""
        return as_stored(self.flow.replica, self.key, to_data(message))

    def context(self, budget: int = 2000, *, format: Format | None = None) -> Context:
        """What the model should see now, in at most `budget` tokens. Writes nothing, and raises BudgetTooSmall.

        Messages keep the shape that they were added in. With a `format`, those of another are translated to it.
        """
        _check_count("the budget", budget, MIN_BUDGET)
        with self._read() as log:
            conflicts = list_conflicts(self.flow, log.state, log.key)
            steps = window(log, budget)
            steps = list(unwrapped(steps)) if format == "responses" else steps
            context = self._builder.build(steps, conflicts, budget, check_format(format))
            self._given = checksum(context.messages)
            return context

    def steps(self, limit: int | None = None) -> list[Step]:
        """Every step that is in effect, compressed ones too, oldest first; with `limit`, the newest so many."""
        return self._newest(limit, lambda step: True)

    def messages(self, limit: int | None = None, *, format: Format | None = None) -> list[Message]:
        """The whole transcript, as it was added or translated to `format`; with `limit`, the newest so many added."""
        added = [step.message for step in self._newest(limit, _is_spoken) if step.message]
        target = check_format(format)
        return [one for message in added for one in translate(message, target)] if target else added

    def _newest(self, limit: int | None, wanted: Callable[[Step], bool]) -> list[Step]:
        _check_count("the limit", 0 if limit is None else limit, 0)
        with self._read() as log:
            steps = (step for step in log.newest_first() if wanted(step) and not log.is_removed(step.id))
            return list(itertools.islice(steps, limit))[::-1]

    def step(self, step_id: str) -> Step:
        """Any step by its id, even an abandoned one."""
        with self._read() as log:
            step = log.get(check_text("a step's id", step_id)) or self._recall.find(log, step_id)
        if step is None:
            raise UsageError(f"this memory has no step {step_id!r}")
        return copy.deepcopy(step)

    def pop(self, *, leaving: object = None) -> Message | None:
        """Takes back the newest message, and puts `leaving`, a message or a list of them, in its place."""
        left = [] if leaving is None else leaving if isinstance(leaving, list) else [leaving]
        replacements = [check_message(message) for message in left]
        with self._edit() as draft:
            log = draft.log
            for newest in self._newest(1, _is_spoken):
                while newest not in draft.path:  # a summary of it gives way to its steps
                    holders = (step for step in reversed(draft.path) if newest in log.leaves([step]))
                    if (summary := next(holders, None)) is None:
                        break
                    draft.swap([summary], log.covered(summary))
                    draft.remove(summary)
                draft.path = [step for step in draft.path if step.id != newest.id]
                draft.remove(newest)
                for replacement in replacements:
                    draft.step("message", least_trusted([newest.origin, origin_of(replacement)]), replacement)
                draft.commit()
                return newest.message
        return None

    def clear(self) -> None:
        """Starts afresh. The flow's history keeps the old steps, as abandoned ones, and runs and keys stay used."""
        with self._read() as log:
            if len(log):
                empty: dict[Any, Any] = {(log.key, name): {} for name in ("_path", "_removed", "_keys", OPEN)}
                empty[log.key, "log"] = []
                self.flow.update(log.state.id, Redacted(empty))

    def begin(self, goal: str) -> Step:
        """Opens a subgoal, inside the one that is open."""
        with self._edit() as draft:
            if sum(step.kind == "subgoal" for step in draft.path) >= tree.MAX_DEPTH:
                raise LimitExceeded(f"{tree.MAX_DEPTH} subgoals are open; compress one before beginning another")
            step = draft.step("subgoal", "agent", check_text("a goal", goal))
            draft.commit(checkpoint=True)
            return step

    def grow(
        self,
        action: str,
        observation: object,
        *,
        origin: Origin = "tool",
        non_deterministic: bool = False,
        side_effects: bool = False,
    ) -> Step:
        """Records an action and what was observed, and returns the observation's step."""
        options = Options("act", side_effects, non_deterministic, check_origin(origin))
        with self._edit() as draft:
            start = begin_call(draft, options, {"action": check_text("an action", action)})
            end = end_call(draft, start, observation, None, None)
            self._compressor.tidy(draft)
            draft.commit()
            return end

    def compress(self, summary: str | None = None) -> Step:
        """Closes the innermost open subgoal, or with none open the steps since the last one that was closed.

        Raises SummaryRejected, having written nothing, if the validator refuses `summary`.
        """
        with self._edit() as draft:
            opened = [at for at, step in enumerate(draft.path) if step.kind == "subgoal"]
            closed = [at + 1 for at, step in enumerate(draft.path) if "goal" in step.details]
            steps = [step for step in draft.path[(opened or closed or [0])[-1] :] if not is_system(step)]
            turns = [turn for turn in pair(steps) if not turn.step.neutral.compaction]
            if turns and any(exchange.result is None for exchange in turns[-1].exchanges):
                turns.pop()  # a model that asks for this in a tool call is still waiting for the result
            covered = {step.id for turn in turns for step in turn.steps}
            steps = [step for step in steps if step.id in covered]
            if not steps:
                raise UsageError("there is nothing to compress: no subgoal is open and no step has been added since")
            goal, evidence = steps[0].note if opened else "", draft.log.leaves(steps)
            validator = self._compressor.validator
            if summary is None:
                summary = self._compressor.write(goal, steps[bool(opened) :], evidence, validator, ())
            elif problems := list(validator(check_text("a summary", summary), evidence)):
                raise SummaryRejected(problems)
            step = self._compressor.summary(draft, steps, summary, goal)
            draft.swap(steps, [step])
            self._compressor.tidy(draft)
            draft.commit(checkpoint=True)
            return step

    def maintain(
        self,
        summary_id: str | None = None,
        *,
        on_failure: Literal["summarise", "revise"] = "summarise",
        validator: Validator | None = None,
    ) -> list[str]:
        """Validates a summary in the context, the newest by default, and returns the problems that it had.

        A failed one is written anew. If that fails too, or `on_failure` says so, its subgoal is revised.
        """
        if on_failure not in ("summarise", "revise"):
            raise InvalidValue(f"on_failure must be 'summarise' or 'revise', not {on_failure!r}")
        validator = validator or self._compressor.validator
        with self._edit() as draft:
            summaries = [step for step in draft.path if step.kind == "summary" and summary_id in (None, step.id)]
            if not summaries:
                if summary_id is None:
                    return []
                raise UsageError(f"{summary_id!r} is not a summary in the context")
            old = summaries[-1]
            steps, evidence, goal = draft.log.covered(old), draft.log.leaves([old]), old.details.get("goal")
            if not (problems := list(validator(old.note, evidence))):
                return []
            if on_failure == "summarise" and steps:
                work = [step for step in steps if step.kind != "subgoal"]
                try:
                    text = self._compressor.write(goal or "", work, evidence, validator, problems)
                except SummaryRejected:
                    if goal is None:
                        raise  # nobody chose an automatic summary's boundary, so work is not rewound to it unasked
                else:
                    draft.swap([old], [self._compressor.summary(draft, steps, text, goal)])
                    draft.remove(old)
                    draft.commit()
                    return problems
            self.revise(old.id, "Its summary failed validation: " + "; ".join(problems))
            return problems

    def revise(self, to: str | None = None, hint: str = "") -> Revision:
        """Undoes this agent's work since the start of a subgoal, or since just before a step, and resumes there.

        `to` is the id of a subgoal, a summary or a step; by default the open subgoal, or else the last one closed.
        """
        if not isinstance(hint, str):
            raise InvalidValue(f"a hint must be a string, not {type(hint).__name__}")
        with self._read() as log:
            target = revision.boundary(log, to, self.flow.replica.key[:8])
            revised = revision.revise(self.flow, log, target, hint, self.count_tokens)
            self._recorder.forget()
        if self._restore:
            self._restore(revised)
        return revised

    def rewind(self, state_id: str) -> list[ToolCall]:
        """Rewinds the whole flow, and returns the abandoned calls with side effects: the world is not rewound."""
        with self._read():
            self._recorder.forget()
            return revision.rewind(self.flow, self.key, state_id)

    def recall(self, query: str, *, limit: int = 5, abandoned: bool = False) -> list[Hit]:
        """The past steps that best match `query`, best first. With `abandoned`, those of abandoned branches too."""
        _check_count("the limit", limit, 1)
        if not isinstance(query, str):
            raise InvalidValue(f"a query must be a string, not {type(query).__name__}")
        with self._read() as log:
            return self._recall.search(log, query, min(limit, MAX_HITS), abandoned)

    def tree(self) -> tree.Subgoal:
        """All the steps in effect, under their subgoals."""
        with self._read() as log:
            return copy.deepcopy(tree.build(log))

    @overload
    def tool(self, function: Callable[P, R], /) -> Tool[P, R]: ...

    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = ...,
        side_effects: bool = ...,
        non_deterministic: bool = ...,
        origin: Origin = ...,
        replay: bool = ...,
        in_context: bool = ...,
    ) -> Callable[[Callable[P, R]], Tool[P, R]]: ...

    def tool(
        self,
        function: Callable[P, R] | None = None,
        /,
        *,
        name: str | None = None,
        side_effects: bool = True,
        non_deterministic: bool = False,
        origin: Origin = "tool",
        replay: bool = True,
        in_context: bool = True,
    ) -> Any:
        """Decorates a function, so that its calls are recorded, and answered from the record in a run or under a key.

        With side effects, the decorated function raises RepeatedCall rather than repeat an earlier Memory's call, and
        OutcomeUnknown, OutputNotStored or OutputErased where an earlier call has no output to give.
        """
        name = "" if name is None else check_text("a tool's name", name)
        options = Options(name, side_effects, non_deterministic, check_origin(origin), replay, in_context)
        if function is None:
            return lambda function: wrap(function, self._recorder, options, self._worker)
        return wrap(function, self._recorder, options, self._worker)

    def calls_with_key(self, name: str, key: str) -> list[ToolCall]:
        """The calls of a tool that were made under a key, abandoned ones too, oldest first."""
        return self._recorder.under_key(check_text("a tool's name", name), check_name("a key", key))

    def calls(self) -> list[ToolCall]:
        """The calls recorded by `tool` and `grow` that are in effect, oldest first."""
        return [describe(*call) for call in recorded(self.steps())]

    def settle(self, call_id: str, *, output: object = None, error: str | None = None) -> None:
        """Records the outcome of a call that has none to replay. After an `error` it is made again when due."""
        error = None if error is None else check_text("an error", error)
        with self._lock:
            self._recorder.settle(self.steps(), call_id, output, error)
