"""A call that is about to be made, and how it compares with a recorded one."""

from enum import Enum, auto
from typing import Any

from ...edge import Flow, InvalidValue, check_size
from ..log import Draft
from ..messages.steps import Step
from .calls import Options, stored_arguments
from .earlier import signature
from .identity import Owner


class Likeness(Enum):
    SAME = auto()
    OTHER_ARGUMENTS = auto()
    OTHER_OWNER = auto()
    """Another instance or closure, or the same one with something changed: nobody can tell which."""
    UNKNOWN_OWNER = auto()
    """An erasure has voided the digest of the instance or closure."""
    ERASED = auto()
    """The arguments are gone, or the digest of what a redaction took from them is void."""


class Request:
    def __init__(
        self, flow: Flow, draft: Draft, options: Options, arguments: dict[str, Any], owner: Owner | None
    ) -> None:
        self._flow, self._owner = flow, owner
        self.name, self.side_effects = options.name, options.side_effects
        check_size(arguments)
        try:
            self._given = signature(arguments)
            stored = signature(stored_arguments(draft, arguments)) if draft.policy else self._given
        except RecursionError:
            raise InvalidValue(f"the arguments of {self.name} contain themselves or nest too deeply") from None
        self.signatures = list(dict.fromkeys([stored, self._given]))
        """Those under which it would be recorded, with the replica's redaction and without."""

    def identity(self) -> dict[str, Any]:
        """What tells it from other calls, beyond its name and stored arguments."""
        identity: dict[str, Any] = {"unredacted": self._flow.digest(self._given)} if len(self.signatures) > 1 else {}
        if owner := self._owner:
            identity["owner"] = self._flow.digest(owner.digest.encode()) if owner.holds_data else owner.digest
            identity |= {"class": owner.kind} if owner.kind else {}
        return identity

    def is_of_kind(self, start: Step) -> bool:
        """Methods of different classes are different tools, whatever their names."""
        kind = start.details["call"].get("class")
        return not (kind and self._owner and self._owner.kind) or kind == self._owner.kind

    def likeness(self, start: Step) -> Likeness:
        call = start.details["call"]
        if start.erased:
            return Likeness.ERASED
        if signature(call.get("arguments")) not in self.signatures:
            return Likeness.OTHER_ARGUMENTS
        if "unredacted" in call and not (same := self._flow.matches(call["unredacted"], self._given)):
            return Likeness.ERASED if same is None else Likeness.OTHER_ARGUMENTS
        if self._owner is None or (digest := call.get("owner")) in (None, self._owner.digest):
            return Likeness.SAME
        same = False if isinstance(digest, str) else self._flow.matches(digest, self._owner.digest.encode())
        return Likeness.SAME if same else Likeness.UNKNOWN_OWNER if same is None else Likeness.OTHER_OWNER
