"""Each variable as a unit vector, and the cosine between two values of it.

A number is a direction that turns with its logarithm. Text is a bag of hashed words, in which identifiers weigh most. A
log is the words of its newest items, so its length does not matter. Only a bounded sample of any value is looked at.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from decimal import Decimal
from heapq import nsmallest
from operator import sub
from typing import Any
from zlib import crc32

from ...proto.errors import UsageError
from ...proto.importing import load
from ...proto.value_types.sizes import BUFFERS
from ...proto.value_types.typed_value import TypedValue
from ...sync.document.combining.patches import Patches

Embedder = Callable[[list[str]], Any]  # one vector for each text

BUCKETS = 1024
TURN = 1.75  # radians for each factor of e, which makes a doubling just enough for a checkpoint at 0.85
IDENTIFIER_WEIGHT = 4
LOG_ITEMS = 3
LOG_WINDOW = 2 * LOG_ITEMS  # searched for them, since items of nothing but bookkeeping do not count
SAMPLE_CHARS = 400
SAMPLE_ITEMS = 16
SAMPLE_ELEMENTS = 256

_MASK = (2 * BUCKETS - 1) * 0x0001_0001_0001_0001
_SPACES = bytes(byte if byte > 127 or chr(byte).isalnum() or chr(byte) in "_./@:-" else 32 for byte in range(256))
_MARK = re.compile(rb"[0-9_/@.]")
_TIME = re.compile(rb"\d\d:\d\d:\d\d")


class Words:
    """Its vector is made on first use, so numpy is loaded only when two sentences have to be compared."""

    __slots__ = ("_vector", "in_log", "text")

    def __init__(self, text: str, in_log: bool = False) -> None:
        half = SAMPLE_CHARS // 2
        self.text = text if len(text) <= SAMPLE_CHARS else f"{text[:half]} {text[-half:]}"
        self.in_log = in_log
        self._vector: Any = None

    def vector(self, embedder: Embedder | None) -> Any:
        if self._vector is None:
            self._vector = self._embedded(embedder) if embedder else self._hashed()
        return self._vector

    def split(self) -> list[bytes]:
        """The distinct words, with each identifier several times over."""
        spaced = self.text.encode("utf-8", "replace").translate(_SPACES) + b" "
        distinct = set(spaced.replace(b". ", b" ").replace(b": ", b" ").split())
        words = list(filter(bytes.isalpha, distinct))
        for word in distinct.difference(words):
            # A log's readings and any clock differ every time, and that is no news.
            if not (self.in_log and not word.strip(b"0123456789.:-e")) and not (b":" in word and _TIME.search(word)):
                words += [word] * (IDENTIFIER_WEIGHT if len(word) > 2 and _MARK.search(word) else 1)
        return words or [b""]

    def _hashed(self) -> Any:
        np = load("numpy")
        # Each word's 64 bits name four signed buckets, so that one collision hides nothing.
        codes = np.array([crc32(word) * 0x9E3779B97F4A7C15F39CC061 >> 20 & _MASK for word in self.split()], "<u8")
        counts = np.bincount(codes.view("<u2"), minlength=2 * BUCKETS)
        return counts[:BUCKETS] - counts[BUCKETS:]

    def _embedded(self, embedder: Embedder) -> Any:
        np = load("numpy")
        vectors = np.asarray(embedder([self.text]), dtype=float)
        if vectors.ndim != 2 or len(vectors) != 1 or not np.isfinite(vectors).all():
            raise UsageError(f"an embedder must return one finite vector for each text, not shape {vectors.shape}")
        return vectors[0]


class Bag:
    """One text, or a log's newest items taken together."""

    __slots__ = ("_pooled", "items")

    def __init__(self, items: list[Words]) -> None:
        self.items = items
        self._pooled: tuple[Any, float] | None = None

    def pooled(self, embedder: Embedder | None) -> tuple[Any, float]:
        """The vector and its length."""
        if self._pooled is None:
            total = self.items[0].vector(embedder)
            for item in self.items[1:]:
                total = total + item.vector(embedder)
            self._pooled = total, math.sqrt(total.dot(total)) or 1.0
        return self._pooled

    def is_sentence(self) -> bool:
        return len(self.items) > 1 or (bool(self.items) and " " in self.items[0].text)


class Tensor:
    __slots__ = ("sample", "size", "step")

    def __init__(self, array: Any) -> None:
        np = load("numpy")
        self.step = max(array.size // SAMPLE_ELEMENTS, 1) | 1
        sample = array.flat[:: self.step].astype(float)
        self.sample = np.clip(np.nan_to_num(sample), -1e100, 1e100)
        self.size = math.sqrt(self.sample.dot(self.sample))

    def patched(self, patches: Patches) -> Tensor:
        """That of the array with these patches. Only the sampled cells are looked up."""
        sample, frombuffer = self.sample.copy(), load("numpy").frombuffer
        for n in range(len(sample)):
            if value := patches.value_at(n * self.step):
                sample[n] = frombuffer(value, patches.layout[0])[0]
        new = Tensor(sample)  # which is too short to be sampled again
        new.step = self.step
        return new


# None is an absent value, a tuple of floats holds angles, and True is a dict or a set.
Feature = tuple[float, ...] | Bag | Tensor | bool | None


def _angle(number: Any) -> float:
    if type(number) is int and number.bit_length() > 1000:
        return TURN * math.log(abs(number)) * (1 if number > 0 else -1)
    angle = TURN * math.asinh(number)
    return angle if math.isfinite(angle) else 1e9 if angle > 0 else -1e9 if angle < 0 else 2e9


def _say(value: Any, out: list[str]) -> None:
    kind = type(value)
    if kind is str:
        out.append(value if len(value) <= SAMPLE_CHARS else f"{value[:SAMPLE_CHARS]} {value[-SAMPLE_CHARS:]}")
    elif kind is dict:
        for key, item in value.items():
            if len(out) >= 2 * SAMPLE_ITEMS:
                break
            if type(key) is not str or key[:1] != "_":
                if type(item) is str and len(item) <= SAMPLE_CHARS:
                    out.append(item)
                else:
                    _say(item, out)
    elif kind is list or kind is tuple:
        for item in value[:SAMPLE_ITEMS]:
            if len(out) < 2 * SAMPLE_ITEMS:
                _say(item, out)
    elif kind is TypedValue:
        _say(value.data, out)
    elif kind is bytes or kind in BUFFERS:
        out.append(f"bytes-{crc32(value)}")
    elif kind is set or kind is frozenset:
        out += nsmallest(SAMPLE_ITEMS, (words_of(item).text for item in value))
    elif getattr(value, "ndim", 0):
        out.append("tensor")
    else:
        out.append(hex(value) if kind is int and value.bit_length() > 1000 else str(value))


def is_bookkeeping(key: object) -> bool:
    return type(key) is str and key.startswith("_")


def words_of(value: Any, in_log: bool = False) -> Words:
    out: list[str] = []
    _say(value, out)
    return Words(" ".join(out), in_log)


def newest_words(items: Iterable[Any]) -> list[Words]:
    said = [item for item in items if not (type(item) is dict and item and all(map(is_bookkeeping, item)))]
    return [words_of(item, True) for item in said[-LOG_ITEMS:]]


def feature(value: Any, key: object) -> Feature:
    kind = type(value)
    if kind is str:
        return Bag([Words(value)])
    if kind is not float and kind is not int and kind.__module__ == "numpy":
        if value.size > SAMPLE_ITEMS and value.dtype.kind in "biuf":
            return Tensor(value)
        value = value.ravel()[:SAMPLE_ITEMS].tolist() if value.ndim else value.item()
        kind = type(value)
    if kind is float or (kind is int and not (type(key) is str and (key == "id" or key.endswith(("_id", "Id"))))):
        return (_angle(value),)
    if kind is Decimal and value.is_finite():
        return (_angle(float(value)),)
    if kind is timedelta:
        return (_angle(value.total_seconds()),)
    if kind is datetime:
        return (0.0,)
    if kind is list or kind is tuple:
        sample = value if len(value) <= SAMPLE_ITEMS else value[-SAMPLE_ITEMS:]
        if (kinds := set(map(type, sample))) == {float} and math.isfinite(sum(sample)):
            return tuple([TURN * angle for angle in map(math.asinh, sample)])  # a pose, at half the cost
        if value and kinds <= {int, float}:
            return tuple(map(_angle, sample))
        if len(value) > SAMPLE_ITEMS or not value:
            return Bag(newest_words(value[-LOG_WINDOW:]))
    return Bag([words_of(value)])


def _turned(angle: float) -> float:
    return math.cos(angle) if -math.pi / 2 < angle < math.pi / 2 else 0.0


def cosine(before: Feature, after: Feature, embedder: Embedder | None) -> float:
    """From 0, for values with nothing in common, to 1."""
    if isinstance(before, tuple) and isinstance(after, tuple):
        if len(before) == 1 == len(after):
            return _turned(before[0] - after[0])
        return _turned(max(map(abs, map(sub, reversed(before), reversed(after)))))
    if isinstance(before, Bag) and isinstance(after, Bag):
        return _shared(before, after, embedder)
    if isinstance(before, Tensor) and isinstance(after, Tensor):
        alike = _turned(_angle(before.size) - _angle(after.size))
        if len(before.sample) == len(after.sample) and before.size and after.size:
            alike *= max(float(before.sample.dot(after.sample)) / (before.size * after.size), 0.0)
        return alike
    return float(before is after)


def _shared(before: Bag, after: Bag, embedder: Embedder | None) -> float:
    if not before.items or not after.items:
        return float(not before.items and not after.items)
    if len(before.items) == 1 == len(after.items):
        one, other = before.items[0], after.items[0]
        if one.text == other.text:
            return 1.0
        if not embedder and one.text.isalnum() and other.text.isalnum() and not one.in_log:
            return 0.0  # two different words, which needs no vectors
    (first, first_length), (second, second_length) = before.pooled(embedder), after.pooled(embedder)
    return max(float(first.dot(second)) / (first_length * second_length), 0.0)
