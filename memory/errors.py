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


class OutcomeUnknown(_Unsettled):
    """A call with side effects began and no result was recorded. Find out what happened, then `Memory.settle` it."""

    def __str__(self) -> str:
        return (
            f"outcome unknown: {self.name} was called before and may have taken effect; check, then call "
            f"memory.settle({self.call_id!r}, output=...) or memory.settle({self.call_id!r}, error=...)"
        )


class OutputErased(_Unsettled):
    """A call was made, and its recorded output has been erased since. `Memory.settle` says how to go on."""

    def __str__(self) -> str:
        return (
            f"{self.name} was called before and its output has been erased; give another with "
            f"memory.settle({self.call_id!r}, output=...), or allow a new call with error=..."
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
