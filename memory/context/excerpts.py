"""Splits a text into pieces, any choice of which can be written out again as something readable.

Prose splits into sentences, and program output into lines. For JSON see records.py.
"""

import re
from collections.abc import Collection, Iterator
from typing import Protocol

from ..messages.words import shorten

MAX_CHARS = 60_000  # of one text; beyond it the middle is left to `recall`
MAX_PIECES = 600
PIECE_CHARS = 240
GROUP_CHARS = 70
GAP = " … "

_SENTENCE_END = re.compile(r"((?<!\s)\s*\n\s*|(?<=[a-z)\"'][.!?]) +(?=[A-Z])|(?<=[。\uff01\uff1f]))")
_SUMMARY_PART = re.compile(r"( … | \| |(?<=[a-z)][.!?]) (?=[A-Z]))")
_SUBPOINT = re.compile(r"(:?) {0,4}\n {2,16}[-*] +")
_DECORATION = re.compile(r"\*\*(?=\w)|(?<=[\w:)])\*\*(?!\w)|^[ \t]{0,16}(?:[-*]|#{2,}) +", re.MULTILINE)


class Excerpt(Protocol):
    pieces: list[str]

    def write(self, chosen: Collection[int]) -> str: ...


def one_line(text: str) -> str:
    return " ".join(text.split())


def _clip(text: str) -> str:
    if len(text) <= MAX_CHARS:
        return text
    return shorten(text, MAX_CHARS * 3 // 4) + "\n" + text[-MAX_CHARS // 4 :].partition(" ")[2]


class Passage:
    """Pieces in a row. A gap is shown where some were left out."""

    def __init__(self, parts: list[tuple[str, str]]) -> None:
        split = [pair for joint, text in parts for pair in self._wrap(joint, text)]
        if len(split) > MAX_PIECES:
            split = [*split[: MAX_PIECES * 3 // 4], (GAP, "…"), *split[-MAX_PIECES // 4 :]]
        self._joints = [joint for joint, _ in split]
        self.pieces = [text for _, text in split]

    @staticmethod
    def _wrap(joint: str, text: str) -> Iterator[tuple[str, str]]:
        while len(text) > PIECE_CHARS:
            at = text.rfind(" ", PIECE_CHARS // 2, PIECE_CHARS)
            if at < 0:
                at = len(shorten(text, PIECE_CHARS)) - 1
                at = at if at > 20 else PIECE_CHARS
            yield joint, text[:at]
            joint, text = " " if text[at] == " " else "", text[at:].lstrip()
        if text:
            yield joint, text

    def write(self, chosen: Collection[int]) -> str:
        out, last = [], -1
        for index in sorted(chosen):
            out += [GAP if index != last + 1 else self._joints[index] if index else "", self.pieces[index]]
            last = index
        return ("".join(out) + (GAP if last + 1 < len(self.pieces) else "")).strip()


def _split(pattern: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    parts = ["", *pattern.split(_clip(text).strip())]
    return list(zip(parts[::2], parts[1::2], strict=True))


def request(text: str) -> Passage:
    """Sentences that keep their line breaks and indentation, since a user's text may hold code."""
    parts = _split(_SENTENCE_END, "\n".join(_clip(text).splitlines()))
    return Passage([(joint[joint.rfind("\n") :][:17] if "\n" in joint else joint[:1], part) for joint, part in parts])


def prose(text: str) -> Passage:
    """Sentences. The points under an item of a list stay with it: a price means nothing apart from its option."""
    joined = _SUBPOINT.sub(lambda match: match.group(1) + (" " if match.group(1) else ", "), _clip(text))
    parts = _split(_SENTENCE_END, _DECORATION.sub("", joined).replace(":,", ":"))
    return Passage([(" ", one_line(part)) for _, part in parts])


def summary_line(text: str) -> Passage:
    return Passage([(joint, one_line(part)) for joint, part in _split(_SUMMARY_PART, text)])


def listing(text: str) -> Passage:
    return Passage([(", ", one_line(name)) for name in _clip(text).split(", ")])


def output_lines(text: str) -> Passage:
    """Short lines go together, or an excerpt of source code is confetti."""
    groups: list[str] = []
    for line in filter(None, map(one_line, _clip(text).splitlines())):
        if groups and len(groups[-1]) + len(line) < GROUP_CHARS:
            groups[-1] += " | " + line
        else:
            groups.append(line)
    return Passage([(" | ", group) for group in groups])
