"""The tables of a scenario file as pydantic models, the types of their values, and errors that name the line."""

from __future__ import annotations

import math
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from ..files import InvalidScenario, read_text, suggest

MAX_DURATION_S = 366 * 86400
_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "y": 365 * 86400}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|min|s|m|h|d|y)\s*")
_TOML_HINTS = {
    "[\u201c\u201d\u2018\u2019\u00a0]": "the line has curly quotes or a no-break space, which TOML does not take",
    r"\\": "write a Windows path in single quotes, or with /",
    r"=\s*[\d.]+\s*[a-z%]+\s*$": 'a number with a unit goes in quotes, as in "5m"',
}


def _number(value: object) -> object:
    return str(value) if isinstance(value, bool) else value  # or pydantic would take true for 1


def _time(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(rf"[+-]?({_PART.pattern})+", text := value.strip().lower()):
        total = math.fsum(float(amount) * _UNITS_S[unit] for amount, unit in _PART.findall(text))
        return -total if text.startswith("-") else total
    return _number(value)


def _percentage(value: object) -> object:
    match = isinstance(value, str) and re.fullmatch(r"(\d+(?:\.\d+)?)\s*%", value)
    return float(match[1]) / 100 if match else _number(value)


def one_of(choices: Collection[str]) -> AfterValidator:
    def validate(word: str) -> str:
        if word not in choices:
            raise ValueError(f"{word!r:.60} is not known; {suggest(word, choices)}")
        return word

    return AfterValidator(validate)


# A number may also stand in quotes. A type's description is the hint at the end of its errors.
Whole = Annotated[int, BeforeValidator(_number), Field(ge=0)]
Number = Annotated[float, BeforeValidator(_number)]
Chance = Annotated[float, Field(ge=0, le=1, description='write 0.3 or "30%"'), BeforeValidator(_percentage)]
Offset = Annotated[float, Field(description='a time is seconds, or text such as "1h30m"'), BeforeValidator(_time)]
Seconds = Annotated[Offset, Field(ge=0, le=MAX_DURATION_S)]
Texts = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class Table(BaseModel, extra="forbid", defer_build=True):
    def has(self, field: str) -> bool:
        return field in self.model_fields_set


Model = TypeVar("Model", bound=Table)


@dataclass(frozen=True)
class Place:
    """Where a table is: at the top of the file, under `[section]`, or under the `number`th `[[section]]`."""

    path: Path
    lines: list[str]
    section: str = ""
    number: int = 0

    def read(self, model: type[Model], items: object) -> Model:
        try:
            return model.model_validate(items)
        except ValidationError as error:
            # A misspelt key is also a missing one, and the spelling is the better clue.
            first = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
        key, fields = str(first["loc"][0]), {field.alias or name: field for name, field in model.model_fields.items()}
        if key not in fields:
            self.fail(key, f"is not a key here; {suggest(key, fields)}")
        if first["type"] == "value_error":
            self.fail(key, str(first["ctx"]["error"]))
        hint = f"; {fields[key].description}" if fields[key].description else ""
        if first["type"] == "missing":
            self.fail(None, f"needs the key {key!r}{hint}")
        rule = first["msg"].replace("Input should", "must").split(", unable to")[0]
        self.fail(key, f"{rule.replace('a valid string', 'text in quotes')}, not {first['input']!r:.60}{hint}")

    def read_each(self, section: str, model: type[Model], tables: list[dict[str, Any]]) -> list[tuple[Place, Model]]:
        places = (replace(self, section=section, number=n + 1) for n in range(len(tables)))
        return [(place, place.read(model, items)) for place, items in zip(places, tables, strict=True)]

    def fail(self, key: str | None, cause: str) -> NoReturn:
        line = self._line(key)
        section = f"[[{self.section}]] {self.number}" if self.number else self.section and f"[{self.section}]"
        place = ", ".join(filter(None, [str(self.path), f"line {line}" if line else "", section, key]))
        raise InvalidScenario(f"{place}: {cause}")

    def _line(self, key: str | None) -> int | None:
        """tomllib keeps no positions, so look for the table's header and then for the key."""
        start = 0
        if self.section:
            header = re.compile(rf"\s*\[\[?\s*{self.section}\s*\]")
            headers = [n for n, line in enumerate(self.lines, 1) if header.match(line)]
            if len(headers) < max(self.number, 1):
                return None
            start = headers[max(self.number, 1) - 1]
        if key is not None:
            setting = re.compile(rf"\s*(\[\[?\s*({self.section}\.)?)?[\"']?{re.escape(key)}[\"']?\s*[=.\]]")
            for n, line in enumerate(self.lines[start:], start + 1):
                if start and re.match(r"\s*\[\[\w+\]\]", line):
                    break
                if setting.match(line):
                    return n
        return start or None


def read_toml(path: Path) -> tuple[Place, dict[str, Any]]:
    text = read_text(path)
    try:
        return Place(path, text.split("\n")), tomllib.loads(text)
    except RecursionError:
        raise InvalidScenario(f"{path}: is nested too deeply") from None
    except ValueError as error:
        found = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1] if found else ""
        hint = next((f"; {hint}" for sign, hint in _TOML_HINTS.items() if re.search(sign, line)), "")
        raise InvalidScenario(f"{path}: is not valid TOML: {error}{hint}") from error
