"""Checks a model's arguments, and says what is wrong in words from which it can repair the call."""

import json
from collections.abc import Mapping
from typing import Any

from ...edge import InvalidValue, LimitExceeded, check_size
from .._extras import needs_extra
from .catalogue import Schema

with needs_extra("tools"):
    from jsonschema import Draft202012Validator, ValidationError

MAX_ARGUMENT_CHARS = 1 << 20
MAX_PROBLEMS = 5


def read_arguments(given: object, schema: Schema) -> dict[str, Any]:
    """Raises InvalidValue, or LimitExceeded, unless `given` is an object, or the JSON of one, that fits the schema."""
    arguments = _parse(given)
    # Models send null for an argument that they mean to leave out.
    arguments = {name: value for name, value in arguments.items() if value is not None}
    problems = [_describe(error) for error in Draft202012Validator(schema).iter_errors(arguments)]
    if problems:
        raise InvalidValue("; ".join(list(dict.fromkeys(problems))[:MAX_PROBLEMS]))
    for name, value in arguments.items():
        if schema["properties"][name].get("type") == "integer":
            arguments[name] = int(value)  # JSON Schema counts 5.0 as an integer
    return arguments


def _parse(given: object) -> dict[str, Any]:
    given = dict(given) if isinstance(given, Mapping) else given
    check_size(given)
    try:
        text = given if isinstance(given, str) else json.dumps(given)
        if len(text) > MAX_ARGUMENT_CHARS:
            raise LimitExceeded(f"the arguments are over {MAX_ARGUMENT_CHARS:,} characters; split the call")
        arguments = json.loads(text.strip() or "{}", parse_constant=_refuse, parse_float=_finite)
    except RecursionError:
        raise LimitExceeded("the arguments are nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise InvalidValue(f"the arguments are not valid JSON: {error}") from None
    if not isinstance(arguments, dict | None):
        raise InvalidValue(f"the arguments must be a JSON object, not {text:.60}")
    return arguments or {}


def _refuse(constant: str) -> float:
    raise ValueError(f"{constant:.30} is not a finite number")


def _finite(text: str) -> float:
    return _refuse(text) if abs(number := float(text)) == float("inf") else number


def _describe(error: ValidationError) -> str:
    where = error.json_path.removeprefix("$").removeprefix(".")
    schema: Any = error.schema
    rule: Any = error.validator_value
    given: Any = error.instance
    inside = f" in {where}" if where else ""
    match error.validator:
        case "required":
            missing = next(name for name in rule if name not in given)
            return f"{missing} is missing{inside} ({schema['properties'][missing]['description']})"
        case "additionalProperties":
            unknown = next(name for name in given if name not in schema["properties"])
            return f"there is no {unknown!r:.60}{inside}; use {', '.join(schema['properties'])}"
        case "type":
            wanted = f"of type {rule}"
        case "enum":
            wanted = f"one of {', '.join(rule)}"
        case "minimum" | "maximum":
            wanted = f"from {schema['minimum']} to {schema['maximum']}"
        case "minLength" | "minItems":
            return f"{where} must not be empty"
        case _:
            return f"{where} is too long: at most {rule} {'items' if isinstance(given, list) else 'characters'}"
    help = f" ({schema['description']})" if error.validator == "type" and "description" in schema else ""
    return f"{where} must be {wanted}, not {json.dumps(given):.60}{help}"
