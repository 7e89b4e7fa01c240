"""An immutable map for the keys of a path, whatever their types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from rpds import HashTrieMap

V = TypeVar("V")


class Children(Generic[V]):
    """rpds panics when keys of two types have one hash, as "" and 0 do. Inside a tuple they are merely unequal."""

    __slots__ = ("_trie",)

    def __init__(self, trie: HashTrieMap[tuple[Any], V]) -> None:
        self._trie = trie

    @classmethod
    def of(cls, pairs: Iterable[tuple[Any, V]]) -> Children[V]:
        return cls(HashTrieMap({(key,): value for key, value in pairs}))

    def get(self, key: Any, default: V) -> V:
        return self._trie.get((key,), default)

    def __getitem__(self, key: Any) -> V:
        return self._trie[key,]

    def insert(self, key: Any, value: V) -> Children[V]:
        return Children(self._trie.insert((key,), value))

    def discard(self, key: Any) -> Children[V]:
        return Children(self._trie.discard((key,)))

    def __len__(self) -> int:
        return len(self._trie)

    def __iter__(self) -> Iterator[Any]:
        return (key for (key,) in self._trie)

    keys = __iter__

    def values(self) -> Iterable[V]:
        return self._trie.values()

    def items(self) -> Iterator[tuple[Any, V]]:
        return ((key, value) for (key,), value in self._trie.items())
