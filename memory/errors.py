"""What the memory raises, beyond the errors of the flow under it."""

from collections.abc import Sequence

from ..edge import NetworkError, UsageError


class SummaryRejected(UsageError):
    """The validator refused a summary, and nothing was written."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(list(problems))
        self.problems = list(problems)

    def __str__(self) -> str:
        return "the summary was rejected: " + "; ".join(self.problems)


class BudgetTooSmall(UsageError):
    """The system messages, the user's request and a little of the newest turn take `needed` tokens."""

    def __init__(self, budget: int, needed: int) -> None:
        super().__init__(budget, needed)
        self.budget, self.needed = budget, needed

    def __str__(self) -> str:
        return (
            f"a budget of {self.budget} tokens cannot hold the system messages, the user's request and the newest "
            f"turn; raise it to at least {self.needed}, and well beyond that to leave room for earlier work"
        )


class _Unsettled(UsageError):
    def __init__(self, name: str, call_id: str) -> None:
        super().__init__(name, call_id)
        self.name, self.call_id = name, call_id


class RepeatedCall(UsageError):
    """A call with side effects repeats an earlier Memory's, and may be either that one resumed or a new action."""

    def __init__(self, name: str, call_id: str, old: bool = False) -> None:
        super().__init__(name, call_id, old)
        self.name, self.call_id, self._old = name, call_id, old

    def __str__(self) -> str:
        told = (
            f"{self.name} was called with these arguments before, and the user has said nothing new since, so this may "
            f"be a restart or a new action. Say which: name each piece of work, Memory(flow, run=...), or give each "
            f"action a key, {self.name}.with_key(key)(...). A new name or key acts once, and replays after that"
        )
        old = ". Release 0.1 recorded that call: resume its work with run='0.1', or start afresh with memory.clear()"
        return told + old * self._old


class AmbiguousCall(RepeatedCall):
    """A call repeats an earlier one, but perhaps on another instance or closure."""

    def __str__(self) -> str:
        return (
            f"{self.name} was called with these arguments before, on an instance or closure that is not known to be "
            f"this one. If it is, say so with memory.tool(name={self.name!r}) on the function or the bound method. If "
            f"not, give each its own name=, its own Memory(flow, run=...) or its own with_key(key)"
        )


class SettledCall(RepeatedCall):
    """A call repeats a settled one after other actions, and may be either its retry or a new action."""

    def __str__(self) -> str:
        return (
            f"{self.name} with these arguments was settled, and other actions have followed it, so this may be its "
            f"retry or a new action. In place of a retry use the settled output; give a new action a key, "
            f"{self.name}.with_key(key)(...)"
        )


class KeyReused(UsageError):
    """A key was used before for a call of this tool with other arguments."""

    def __init__(self, name: str, key: str) -> None:
        super().__init__(name, key)
        self.name, self.key = name, key

    def __str__(self) -> str:
        return f"the key {self.key!r} was used for a call of {self.name} with other arguments; choose a new one"


class OutcomeUnknown(_Unsettled):
    """A call with side effects crashed, timed out or lost its connection. Find out what happened, and `settle` it."""

    def __str__(self) -> str:
        return (
            f"outcome unknown: {self.name} was called before and may have taken effect; check, then call "
            f"memory.settle({self.call_id!r}, output=...) or memory.settle({self.call_id!r}, error=...)"
        )


class OutputErased(_Unsettled):
    """A call was made, and its output or arguments have been erased since. `Memory.settle` says how to go on."""

    def __str__(self) -> str:
        return (
            f"{self.name} was called before, and its output or arguments have been erased (or redacted without a "
            f"key=); give one with memory.settle({self.call_id!r}, output=...), or allow a new call with error=..."
        )


class OutputNotStored(_Unsettled):
    """A call with side effects was made, and a flow could not store its output. `Memory.settle` says how to go on."""

    def __str__(self) -> str:
        return (
            f"{self.name} was called before, but its output could not be stored; give another with "
            f"memory.settle({self.call_id!r}, output=...), or allow a new call with error=..."
        )


class InvalidTranscript(UsageError):
    """A file is not a transcript. The message says where it broke."""


class ModelError(NetworkError):
    """A model could not be reached or loaded, or gave no usable answer."""
