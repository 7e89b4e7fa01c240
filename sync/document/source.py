"""What the document needs from a store, for one flow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from ...proto.bases import BaseState
from ...proto.errors import Evicted
from ...proto.records import Operation
from ...proto.values import Path
from ..graph.ancestry import Graph, Heads

Decoder = Callable[[set[bytes]], Sequence[Operation]]
"""Gives a node's operations, as `Body.net_operations` does."""


class CachedStates(Protocol):
    def between(self, lowest: int, highest: int) -> list[Heads]:
        """The cached states whose top generation lies in this range."""

    def last_on(self, first: int, last: int) -> int | None:
        """The last node of a span whose own state is cached."""

    def get(self, heads: Heads) -> bytes | None: ...

    def page(self, page: bytes) -> bytes: ...

    def save(self, heads: Heads, data: bytes, pages: dict[bytes, bytes]) -> bool:
        """False if there was no room or no right to write."""

    def has(self, heads: Heads) -> bool: ...

    def steps(self) -> list[Heads]:
        """The presents since the last saved ones, oldest first. They change in the caller's transaction."""

    def count_steps(self) -> int: ...

    def add_steps(self, states: Iterable[Heads]) -> None: ...

    def restart_steps(self, saved: list[Heads]) -> None: ...

    def drop(self) -> None: ...


class ValueSource(Protocol):
    """Enough to read the values of a state that has been worked out."""

    graph: Graph

    @property
    def state_cache(self) -> CachedStates: ...

    def id_of(self, position: int) -> bytes: ...

    def value(self, stored: bytes) -> bytes | None:
        """A record's encoded value, put together from its chunks if need be. None if those are no value."""

    def large(self, stored: bytes, unreadable: Any, whole: bool = False) -> Any:
        """The value that a reference stands for. Unless it must be `whole`, a viewer may give a description."""

    def head(self, stored: bytes) -> bytes:
        """The start of a record's encoded value, from one chunk at most. Empty if that is to be fetched later."""


class Source(ValueSource, Protocol):
    """Enough to work states out."""

    def operations(self, first: int, last: int) -> Iterator[tuple[int, Sequence[Operation], int]]:
        """For each node of a span: its position, its operations, and its size in bytes."""

    def undecoded(self, first: int, last: int) -> Iterator[tuple[int, Decoder, int]]:
        """Like `operations`, but a record costs little unless it is asked for."""

    def position_of(self, node: bytes) -> int | None: ...

    def rewound_since(self, generation: int) -> bool:
        """Whether the flow has a rewind of a higher generation."""

    def is_by_fleet(self, position: int) -> bool:
        """Whether the fleet key wrote the node."""

    def may_have_claims(self) -> bool:
        """False if the fleet key has written none of the flow's nodes."""

    @property
    def base_states(self) -> Mapping[Heads, BaseState]:
        """Those at the cut first. Empty unless nodes are trimmed, and then asking for one of them raises Evicted."""

    def is_trimmed(self, position: int) -> bool: ...

    def trimmed(self) -> Evicted:
        """The error for a state that needs a trimmed node."""

    def kept_edit(self, position: int, path: Path) -> bytes:
        """The value of an edit that is live in a base's state. At a list's path and ITEM_PREFIX, `appends_present`."""
