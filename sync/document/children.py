"""An immutable map for the keys of a path, whatever their types. A small one is copied; a large one is a trie."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

from rpds import HashTrieMap

V = TypeVar("V")
_MAX_COPIED = 48


class _Trie(Generic[V]):
    """rpds panics when keys of two types have one hash, as "" and 0 do. Inside a tuple they are merely unequal."""

    __slots__ = ("trie",)

    def __init__(self, trie: HashTrieMap[tuple[Any], V]) -> None:
        self.trie = trie

    def get(self, key: Any, default: V) -> V:
        return self.trie.get((key,), default)

    def __getitem__(self, key: Any) -> V:
        return self.trie[key,]

    def __len__(self) -> int:
        return len(self.trie)

    def __iter__(self) -> Iterator[Any]:
        return (key for (key,) in self.trie)

    keys = __iter__

    def values(self) -> Iterable[V]:
        return self.trie.values()

    def items(self) -> Iterator[tuple[Any, V]]:
        return ((key, value) for (key,), value in self.trie.items())


Children: TypeAlias = dict[Any, V] | _Trie[V]
"""Never changed in place. The order of its keys means nothing."""


def children_of(found: dict[Any, V]) -> Children[V]:
    return found if len(found) <= _MAX_COPIED else _Trie(HashTrieMap({(key,): one for key, one in found.items()}))


def updated(children: Children[V], added: Mapping[Any, V], removed: Iterable[Any]) -> Children[V]:
    if isinstance(children, dict):
        copy = {**children, **added}
        for key in removed:
            copy.pop(key, None)
        return children_of(copy)
    trie = children.trie
    for key, value in added.items():
        trie = trie.insert((key,), value)
    for key in removed:
        trie = trie.discard((key,))
    return _Trie(trie)
