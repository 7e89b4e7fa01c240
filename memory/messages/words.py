"""What counts as a word, an identifier, a number and a token."""

import re
from collections.abc import Callable
from decimal import Decimal

CountTokens = Callable[[str], int]

_CANDIDATE = re.compile(r"[^\W_](?:[\w./@-]*[^\W_])?")
_MARK = re.compile(r"[\d_/@]|^[A-Z]{5,8}$|[a-z][A-Z]|[a-z]{2}\.[a-z]{2}")
_WORD = re.compile(r"\w{3,}")
_NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?")
_TOKEN = re.compile(
    r" ?(?:[A-Z]?[a-z]{1,5}|[A-Z]{1,2}|[0-9]{1,2}|[!-~]|[\u0370-\u1cff]{1,2}|[\u3040-\ud7ff])|.", re.DOTALL
)
_ASTRAL = re.compile(r"[\U00010000-\U0010ffff]")


def identifiers(text: str) -> set[str]:
    """Words that cannot be guessed or paraphrased: codes, dates, paths, addresses, names in source code."""
    return {word for word in _CANDIDATE.findall(text) if 4 <= len(word) <= 200 and _MARK.search(word)}


def names(text: str) -> set[str]:
    """Every run of characters that could be an identifier."""
    return set(_CANDIDATE.findall(text))


def words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower()))


def numbers(text: str) -> dict[Decimal, str]:
    """Each number by value, with a spelling of it, so that 1,200.00 equals 1200."""
    return {Decimal(spelling.replace(",", "")): spelling for spelling in _NUMBER.findall(text)}


def estimate_tokens(text: str) -> int:
    """A count that needs no vocabulary, and errs on the high side of today's tokenizers.

    A Chinese, Japanese or Korean character is a token, as are two letters of another non-Latin script. An emoji is two.
    """
    return len(_TOKEN.findall(text)) + (0 if text.isascii() else len(_ASTRAL.findall(text)))


def shorten(text: str, limit_chars: int) -> str:
    """Cuts at a space, since half an identifier reads as another identifier."""
    if len(text) <= limit_chars:
        return text
    head = text[: limit_chars + 1]
    whole = re.sub(r"[\w./@-]{1,200}\Z", "", head[-201:])
    return (head[:-201] + whole)[:limit_chars].rstrip() + "…"


def fit(text: str, budget: int, count: CountTokens) -> str:
    """`text`, or its longest beginning that fits `budget`; empty if nothing does."""
    if len(text) <= budget * 64 and count(text) <= budget:
        return text
    best, low, high = "", 1, min(len(text) - 1, budget * 16)
    while low <= high:
        middle = (low + high) // 2
        attempt = shorten(text, middle)
        if count(attempt) <= budget:
            best, low = attempt, middle + 1
        else:
            high = middle - 1
    return best
