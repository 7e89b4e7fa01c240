"""Makes a text's splices cover whole words, so that two edits of one word meet and are never mixed.

Only writers use this. What a word is can therefore change without changing any state.
"""

from __future__ import annotations

import re
from unicodedata import category

from .diff import Splice

_WORD_CHARS = 128
"""How far a splice grows on each side, at most. A longer run is data, and streaming it must not be quadratic."""
_NUMERALS = frozenset("〇零一二两兩三四五六七八九十百千万萬亿億半点點壹贰叁肆伍陆柒捌玖拾佰仟")
# Scripts without spaces have no word ends to find. An edit there takes a margin of about half a word, so that edits
# close together conflict. Their commonest particles, which stand between words, stop the margin.
_UNSPACED = (
    ("\u3041", "\u309f", 1),  # hiragana
    ("\u30a1", "\u30ff", _WORD_CHARS),  # katakana, of which a run is a word
    ("\u3400", "\u9fff", 1),  # Han
    ("\U00020000", "\U0003ffff", 1),
    ("\u0e00", "\u109f", 4),  # Thai, Lao, Tibetan and Myanmar
    ("\u1780", "\u17ff", 4),  # Khmer
)
_PARTICLES = "[的了在是和与與及或到去从從把被给給はがをにへとでの]|ที่|และ|หรือ|กับ|ของ|ใน|ไป|จะ|เป็น"
_IN_WORDS = "'\u2019-.@/:+\u00b7\u2010\u2011"
_SIGNS = "-+.\u2212\uff0b\uff0d"
# Commas, points and colons in Latin, Arabic and full-width forms, the en dash, and the spaces that do not break a line.
_IN_NUMBERS = ",\u066b\u066c\uff0c\uff0e\uff0f\uff1a\u2013\u00a0\u2009\u202f"
_THOUSANDS = re.compile(r"(?<=\d) \d{3}(?!\d)")


def by_words(old: str, new: str, splices: list[Splice]) -> list[Splice]:
    """The same change, with splices that start and end between words of both texts."""
    spans: list[tuple[int, int, int, int]] = []  # start and stop in the old text, and in the new
    shift = 0
    for n, (at, removed, inserted) in enumerate(splices):
        low = spans[-1][1] if spans else 0
        high = splices[n + 1][0] if n + 1 < len(splices) else len(old)
        if at >= low and not (removed and inserted):
            holder, offset = (old, 0) if removed else (new, shift)
            at = _best_place(holder, at + offset, removed or len(inserted), at - low, high - at - removed) - offset
        stop, after = at + removed, shift + len(inserted) - removed
        start = at - _margin(old, new, at, shift, -1, max(at - low, 0))
        stop += _margin(old, new, stop, after, 1, high - stop)
        if spans and start <= low:
            start, _, new_start, _ = spans.pop()
        else:
            new_start = start + shift
        spans.append((start, stop, new_start, stop + after))
        shift = after
    return [(start, stop - start, new[new_start:new_stop]) for start, stop, new_start, new_stop in spans]


def _best_place(text: str, at: int, length: int, room_before: int, room_after: int) -> int:
    """Where a passage of `text` is best said to be, if it repeats its surroundings: on whole lines, or whole words."""
    first = last = at
    while at - first < min(room_before, _WORD_CHARS) and text[first - 1] == text[first + length - 1]:
        first -= 1
    while last - at < min(room_after, _WORD_CHARS) and text[last] == text[last + length]:
        last += 1

    def merit(start: int) -> tuple[bool, bool, bool, int]:
        stop = start + length
        return (
            text[stop - 1] == "\n" and text[max(start - 1, 0) : start] in ("", "\n"),
            text[start] in "\r\n" and text[stop : stop + 1] in "\r\n",
            not _reach(text, start) and not _reach(text, stop),
            start,
        )

    return max(range(first, last + 1), key=merit)


def _margin(old: str, new: str, at: int, shift: int, step: int, room: int) -> int:
    taken = 0
    while taken < room and taken < max(_reach(old, at + step * taken), _reach(new, at + shift + step * taken)):
        taken += 1
    return taken


def _reach(text: str, at: int) -> int:
    """0 if `at` lies between words. Otherwise, how far a splice may have grown and still cross it."""
    if not 0 < at < len(text):
        return 0
    left, right = text[at - 1], text[at]
    if left in _NUMERALS and right in _NUMERALS:
        return _WORD_CHARS
    script = _script(left)
    if script != _script(right):
        return 0
    if script is None:
        return _WORD_CHARS if _in_word(text, at - 1) and _in_word(text, at) else 0
    near = re.compile(_PARTICLES).finditer(text, max(at - 4, 0), at + 4)
    return 0 if any(at in found.span() for found in near) else script[2]


def _script(char: str) -> tuple[str, str, int] | None:
    return None if char.isascii() else next((one for one in _UNSPACED if one[0] <= char <= one[1]), None)


def _in_word(text: str, at: int) -> bool:
    """Punctuation is inside a word such as "don't", "a@b.org", "-10.5", "1,000" or "1 000"."""
    char, before, after = text[at], text[max(at - 1, 0) : at], text[at + 1 : at + 2]
    if char in _IN_WORDS and _is_letter(before) and _is_letter(after):
        return True
    if after.isdigit() and (char in _SIGNS or (char in _IN_NUMBERS and before.isdigit())):
        return True
    return _is_letter(char) or bool(_THOUSANDS.match(text, at))


def _is_letter(char: str) -> bool:
    """Or digit, accent, joiner or part of an emoji."""
    return bool(char) and (category(char)[0] in "LNM" or category(char) in ("Pc", "Cf", "So", "Sk"))
