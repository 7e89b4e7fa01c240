"""How likely each identifier is to be needed again."""

import re
from collections import defaultdict
from collections.abc import Mapping

from .lines import WORTH, Line

FADE_TURNS = 12  # after which a mention counts half
LOOKUP_FADE_TURNS = 48  # for a record that was fetched by its id, unlike the hits of a search
LISTING_FACTS = 50  # one name in a longer listing is seldom the one
LOOKUP = 1.5  # for what such a record holds
ASKED_FOR = 2.5  # instead, if the user named it
DEALT_WITH = 0.4  # instead, if the agent has changed it since
NESTED = 0.4
WORKED_THROUGH = 1.0  # added for the rest of a list of which some have been used
SAME_SHAPE = 1.3  # as an identifier that has been used
_TIMESTAMP, _AMOUNT = re.compile(r"[\d-]+T\d+"), re.compile(r"\d{1,6}|\d*\.\d+")
_DATE = re.compile(r"[\d]+[-/]\d+[-/]\d+")
_ZEROS = str.maketrans("123456789", "0" * 9)


def weigh(ages: Mapping[Line, float]) -> dict[str, float]:
    """`ages` has the lines in their order. Each mention by the user or the agent adds; of outputs, the best counts."""
    parts = [part for line in ages for part in line.parts]
    named = set[str]().union(*(part.all_facts for part in parts if part.kind == "user"))
    used = named.union(*(part.all_facts for part in parts if part.kind == "call"))
    spoken, returned, changed = defaultdict[str, float](float), defaultdict[str, float](float), set[str]()
    for line, age in reversed(list(ages.items())):
        if is_done := line.is_effect and line.verdict is None:
            changed |= line.subject
        for part in line.parts:
            if part.kind != "output":
                for fact in part.all_facts:
                    spoken[fact] += WORTH[part.kind][1] * (DEALT_WITH if is_done else 1) / (1 + age / FADE_TURNS)
                continue
            is_lookup = any(not _DATE.fullmatch(fact) for fact in line.subject) if line.tool else False
            weight = WORTH["output"][1] / (1 + age / (LOOKUP_FADE_TURNS if is_lookup else FADE_TURNS))
            weight *= min(1, LISTING_FACTS / (len(part.all_facts) or 1))
            if is_lookup:
                weight *= DEALT_WITH if changed & line.subject else ASKED_FOR if named & line.subject else LOOKUP
            depth = min((key.count(".") for key in part.keys), default=0)
            for key, value, facts in zip(part.keys, part.values, part.facts, strict=True):
                own = weight * (NESTED if key.count(".") > depth else 1)
                if len(facts) > 1 and not used.isdisjoint(facts) and (value.startswith("[") or not key):
                    own += WORKED_THROUGH / (1 + age / FADE_TURNS)
                for fact in facts:
                    returned[fact] = max(returned[fact], own)
    shapes = {fact.translate(_ZEROS) for fact in used}
    return {fact: (spoken[fact] + returned[fact]) * _by_form(fact, shapes) for fact in spoken.keys() | returned.keys()}


def _by_form(fact: str, shapes: set[str]) -> float:
    if _TIMESTAMP.fullmatch(fact):
        return 0.15
    return 0.5 if _AMOUNT.fullmatch(fact) else SAME_SHAPE if fact.translate(_ZEROS) in shapes else 1
