"""What personal data and secrets look like in text.

Each search is linear: a repeat is bounded, or it is possessive and can start only where a run of its characters does.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

Span = tuple[int, int]
Find = Callable[[str], Iterable[Span]]


class Detector(NamedTuple):
    find: Find
    labelled: Callable[[str, str], bool] | None = None
    """Whether a key's name gives away a value that says too little by itself."""


def _lazy(pattern: str, flags: int = 0) -> Callable[[], re.Pattern[str]]:
    """Compiling them all takes longer than opening a replica, and many programs redact nothing."""
    return cache(partial(re.compile, pattern, flags))


# Scripts that are written without spaces are left out, or a whole sentence would pass for part of an address.
_LETTER = r"A-Za-z0-9\u00c0-\u024f\u0300-\u052f"
_APOSTROPHE = rf"(?<![{_LETTER}])[OoDd]'"  # as in O'Neil
_EMAIL = _lazy(
    rf"(?<![{_LETTER}._+-])(?<!{_APOSTROPHE})"
    rf"(?:[{_LETTER}._+-]|'(?<={_APOSTROPHE})|%2[Bb](?=[{_LETTER}]{{1,64}}+%40))++(?:@|%40)"
    rf"(?:[{_LETTER}-]{{1,63}}+\.){{1,8}}(?![0-9])[{_LETTER}]{{2,24}}+"
)
_FILE_ENDINGS = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".js", ".css", ".service")


def _emails(text: str) -> Iterator[Span]:
    if "@" in text or "%40" in text:
        for match in _EMAIL().finditer(text):
            if not match[0].endswith(_FILE_ENDINGS) and not match[0].startswith("git@"):
                yield match.span()


_NUMBER_START = r"(?<![A-Za-z0-9_])(?<![A-Za-z0-9]-)(?<![0-9]\.)"
_NUMBER_END = r"(?![A-Za-z0-9_]|[.-][0-9])"
_GAP = r"[ \u00a0.-]"
_PHONE = _lazy(
    rf"""(?=[+(0-9]){_NUMBER_START}(?:
        (?P<abroad>\+[1-9](?:{_GAP}?(?:\([0-9]{{1,4}}\){_GAP}?)?[0-9]){{6,14}})
      | (?:1{_GAP})?(?:\([2-9][0-9]{{2}}\){_GAP}?[0-9]{{3}}{_GAP}
          | [2-9][0-9]{{2}}(?P<a>{_GAP})[0-9]{{3}}(?P=a))[0-9]{{4}}
      | (?P<home>\(0[1-9][0-9]{{0,3}}\)\ ?[0-9]{{3,4}}{_GAP}?[0-9]{{3,4}}
          | 0[1-9][0-9]{{0,3}}(?P<b>{_GAP})[0-9]{{2,8}}(?:(?P=b)[0-9]{{2,4}}){{0,3}})
    ){_NUMBER_END}""",
    re.VERBOSE,
)
_PHONE_LABEL = r"(?<![a-z])(?:(?:tele|cell)?phone|mobile|tel|fax)(?:[ _-]?(?:number|no))?"
_PHONE_SHAPE = r"\+?\(?[0-9](?:[ ().-]{0,2}[0-9]){6,14}"
_LABELLED_PHONE = _lazy(rf"(?=[tcpmf]){_PHONE_LABEL}(?: is)?[\"' :=.]{{1,5}}({_PHONE_SHAPE})(?![0-9])", re.I)
_DIGITS = _lazy(r"[0-9]{3}|[0-9]{2}[ .-][0-9]{2}")


def _phones(text: str) -> Iterator[Span]:
    if not _DIGITS().search(text):
        return
    for match in _PHONE().finditer(text):
        digits = sum(map(str.isdigit, match[0]))
        is_decimal = match[0].count(".") == 1 and match[0].lstrip("+").replace(".", "").isdigit()
        if not is_decimal and digits >= 8 and (not match["home"] or 10 <= digits <= 12):
            yield match.span()
    for match in _LABELLED_PHONE().finditer(text):
        yield match.span(1)


# A lookahead, so that a candidate which fails its checksum does not hide one that overlaps it.
_CARD = _lazy(
    rf"""(?=[2-6][0-9]{{3}}){_NUMBER_START}(?=(
        [0-9]{{13,19}}
      | [0-9]{{4}}(?P<gap>[ \u00a0-])(?:[0-9]{{4}}(?P=gap)[0-9]{{4}}(?P=gap)[0-9]{{4}}|[0-9]{{6}}(?P=gap)[0-9]{{4,5}})
    ){_NUMBER_END})""",
    re.VERBOSE,
)
_ISSUED = _lazy(
    r"4(?:.{12}|.{15}|.{18})"  # Visa
    r"|(?:5[1-5]|2[2-7]).{14}"  # Mastercard, Mir
    r"|3[47].{13}"  # American Express
    r"|3[0689].{12}(?:..)?"  # Diners Club
    r"|(?:35|6[0245]).{14,17}"  # JCB, Discover, UnionPay, RuPay
)


def _cards(text: str) -> Iterator[Span]:
    for match in _CARD().finditer(text):
        digits = "".join(filter(str.isdigit, match[1]))
        luhn = sum(sum(divmod(int(digit) << (n & 1), 10)) for n, digit in enumerate(reversed(digits)))
        if luhn % 10 == 0 and _ISSUED().fullmatch(digits):
            yield match.span(1)


_KEY = _lazy(
    r"""(?<![A-Za-z0-9_-])(?:
        (?:sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|hf_|npm_|pypi-|gsk_|xai-|lsv2_|fs1_)
            (?P<random>[A-Za-z0-9_-]{20,}+)
      | (?:AKIA|ASIA)[A-Z0-9]{16}(?![A-Za-z0-9])
      | AIza[A-Za-z0-9_-]{35}
      | eyJ[A-Za-z0-9_-]{8,}+\.eyJ[A-Za-z0-9_-]{8,}+\.[A-Za-z0-9_-]*+
    )""",
    re.VERBOSE,
)
_PRIVATE_KEY = _lazy(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:[A-Za-z0-9+/=:,\s]|-(?!----))*+(?:-----END [A-Z ]{1,40}-----)?"
)
_KEY_LABEL = r"(?:api[_-]?key|(?:access|auth|refresh|api)[_-]?token|client[_-]?secret|secret(?:[_-]?access)?[_-]?key)"
_KEY_SHAPE = r"[A-Za-z0-9_+/.~-]{16,}+={0,2}"
_LABELLED_KEY = _lazy(rf"(?=[abcrs])(?:{_KEY_LABEL}[\"' ]{{0,2}}[:=][\"' ]{{0,3}}|bearer )({_KEY_SHAPE})", re.I)
_DIGIT = _lazy(r"[0-9]")
_MIXED_CASE = _lazy(r"[a-z][A-Z]")


def _keys(text: str) -> Iterator[Span]:
    if len(text) < 20:
        return
    for match in _KEY().finditer(text):
        tail = match["random"]
        if (
            tail is None or _MIXED_CASE().search(tail) or len(_DIGIT().findall(tail)) > 3
        ):  # not hf_hub_download_to_cache
            yield match.span()
    for match in _LABELLED_KEY().finditer(text):
        if _DIGIT().search(match[1]):  # not the name of a variable
            yield match.span(1)
    for match in _PRIVATE_KEY().finditer(text):
        yield match.span()


def _labelled(label: str, shape: str) -> Callable[[str, str], bool]:
    named, shaped = _lazy(label + r"s?\Z", re.I), _lazy(shape)
    return lambda key, value: bool(shaped().fullmatch(value) and named().search(key[-40:]))


_CARD_LABEL = _lazy(r"(?:card|(?<![a-z])(?:cc|pan))[ _-]?(?:number|num|no)?s?\Z", re.I)


def _labelled_card(key: str, value: str) -> bool:
    return value.isdigit() and (0, len(value)) in _cards(value) and bool(_CARD_LABEL().search(key[-40:]))


DETECTORS = {
    "email": Detector(_emails),
    "phone": Detector(_phones, _labelled(_PHONE_LABEL, _PHONE_SHAPE)),
    "card": Detector(_cards, _labelled_card),
    "api_key": Detector(_keys, _labelled(_KEY_LABEL, _KEY_SHAPE)),
}
