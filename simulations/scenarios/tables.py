"""Typed access to the tables of a scenario file, with errors that name the line."""

from __future__ import annotations

import math
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from ..files import InvalidScenario, read_text, suggest

MAX_DURATION_S = 366 * 86400.0
_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "y": 365 * 86400}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|min|s|m|h|d|y)\s*")


class Table:
    def __init__(self, path: Path, lines: list[str], items: dict[str, Any], section: str = "", number: int = 0) -> None:
        self.path, self.items = path, items
        self._lines, self._section, self._number = lines, section, number

    @classmethod
    def read(cls, path: Path) -> Table:
        text = read_text(path)
        try:
            return cls(path, text.split("\n"), tomllib.loads(text))
        except RecursionError:
            raise InvalidScenario(f"{path}: is nested too deeply") from None
        except ValueError as error:
            place = re.search(r"line (\d+)", str(error))
            line = text.split("\n")[int(place[1]) - 1] if place else ""
            hint = ""
            if re.search("[\u201c\u201d\u2018\u2019\u00a0]", line):
                hint = "; the line has curly quotes or a no-break space, which TOML does not take"
            elif "\\" in line:
                hint = "; write a Windows path in single quotes, or with /"
            elif re.search(r"=\s*[\d.]+\s*[a-z%]+\s*$", line):
                hint = '; a number with a unit goes in quotes, as in "5m"'
            raise InvalidScenario(f"{path}: is not valid TOML: {error}{hint}") from error

    def fail(self, key: str | None, cause: str) -> NoReturn:
        line = self._line(key)
        section = f"[[{self._section}]] {self._number}" if self._number else self._section and f"[{self._section}]"
        place = ", ".join(filter(None, [str(self.path), f"line {line}" if line else "", section, key]))
        raise InvalidScenario(f"{place}: {cause}")

    def allow(self, *keys: str) -> None:
        for key in self.items:
            if key not in keys:
                self.fail(key, f"is not a key here; {suggest(key, keys)}")

    def table(self, key: str) -> Table:
        return Table(self.path, self._lines, self.get(key, dict, "a table", {}), key)

    def tables(self, key: str) -> list[Table]:
        wanted = f"a list of tables, each headed [[{key}]]"
        items = self.get(key, list, wanted, [])
        if not all(isinstance(item, dict) for item in items):
            self.fail(key, f"must be {wanted}")
        return [Table(self.path, self._lines, item, key, n) for n, item in enumerate(items, 1)]

    def get(self, key: str, kind: type | tuple[type, ...], wanted: str, default: Any = None) -> Any:
        """Without a default, the key is required."""
        if key not in self.items:
            if default is None:
                self.fail(None, f"needs the key {key!r}: {wanted}")
            return default
        value = self.items[key]
        if type(value) not in (kind if isinstance(kind, tuple) else (kind,)):
            self.fail(key, f"must be {wanted}, not {value!r:.60}")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        return str(self.get(key, str, "text in quotes", default))

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        value = self.get(key, (str, list), "a name or a list of names", default)
        if not all(isinstance(item, str) for item in value):
            self.fail(key, "must hold only names in quotes")
        return [value] if isinstance(value, str) else list(value)

    def choice(self, key: str, choices: Iterable[str], default: str | None = None) -> str:
        value = self.text(key, default)
        if value not in choices:
            self.fail(key, f"{value!r} is not known; {suggest(value, choices)}")
        return value

    def whole(self, key: str, least: int, most: int, default: int | None = None) -> int:
        value: int = self.get(key, int, "a whole number", default)
        if not least <= value <= most:
            self.fail(key, f"must be from {least} to {most}, not {value}")
        return value

    def number(self, key: str, least: float, most: float, default: float | None = None) -> float:
        value = self.get(key, (int, float, str), "a number", default)
        if isinstance(value, str):
            match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(%?)", value)
            if not match or (match[2] and most != 1):
                self.fail(key, f"must be a number, not {value!r:.60}")
            value = float(match[1]) / (100 if match[2] else 1)
        if not least <= value <= most:
            self.fail(key, f"must be from {least} to {most}, not {value}" + ('; write 0.3 or "30%"' * (most == 1)))
        return float(value)

    def seconds(self, key: str, default: float | None = None, least: float = 0, most: float = MAX_DURATION_S) -> float:
        wanted = 'a time such as "90s", "1h30m" or 2.5 (seconds)'
        value = self.get(key, (int, float, str), wanted, default)
        if isinstance(value, str):
            text = value.strip().lower()
            parts = text[text.startswith(("-", "+")) :]
            if not parts or _PART.sub("", parts):
                self.fail(key, f"must be {wanted}, not {value!r:.60}")
            total = math.fsum(float(amount) * _UNITS_S[unit] for amount, unit in _PART.findall(parts))
            value = -total if text.startswith("-") else total
        if key in self.items and not least <= value <= most:
            self.fail(key, f"must be from {least:g} to {most:g} seconds, not {value:g}")
        return float(value)

    def _line(self, key: str | None) -> int | None:
        """tomllib keeps no positions, so look for the table's header and then for the key."""
        start = 0
        if self._section:
            header = re.compile(rf"\s*\[\[?\s*{self._section}\s*\]")
            headers = [n for n, line in enumerate(self._lines, 1) if header.match(line)]
            if len(headers) < max(self._number, 1):
                return None
            start = headers[max(self._number, 1) - 1]
        if key is not None:
            setting = re.compile(rf"\s*(\[\[?\s*({self._section}\.)?)?[\"']?{re.escape(key)}[\"']?\s*[=.\]]")
            for n, line in enumerate(self._lines[start:], start + 1):
                if setting.match(line):
                    return n
        return start or None
