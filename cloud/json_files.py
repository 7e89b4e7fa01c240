"""Reading the JSON files in a fleet's folder. They may hold passwords, so no error quotes a value."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import AfterValidator, BaseModel, TypeAdapter, ValidationError

from ..proto.errors import Corrupted, UsageError
from ..proto.versions import Versions
from ..sync.storage.files import disk_error

Content = TypeVar("Content")
_CAUSES = {
    "missing": "is missing",
    "model_type": "must be a JSON object",
    "unexpected_keyword_argument": "is not a key of this file",
}


class _Versioned(BaseModel, extra="allow"):
    format: int


def checked_by(check: Callable[[str], object]) -> AfterValidator:
    """A validator from one of our functions that raise UsageError."""

    def validate(text: str) -> str:
        try:
            check(text)
        except UsageError as error:
            raise ValueError(error) from None
        return text

    return AfterValidator(validate)


def read_json(path: Path, schema: type[Content], versions: Versions, remedy: str) -> Content:
    try:
        found = _Versioned.model_validate(json.loads(path.read_bytes()))
        versions.check(found.format, str(path))  # first, since a newer format may have other keys
        return TypeAdapter(schema).validate_python(found.model_extra)
    except OSError as error:
        raise disk_error(error, f"read {path}") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = f'"{".".join(map(str, first["loc"])):.80}"' if first["loc"] else "it"
        message = first["msg"].replace("Input should", "must").replace("Value error, ", "is refused: ")
        cause = f"{place} {_CAUSES.get(first['type'], message)}"
    except UnicodeDecodeError:
        cause = "it must be saved as UTF-8"
    except (ValueError, RecursionError) as error:
        cause = f"it is not JSON: {error}"
    raise Corrupted(f"{path} is damaged: {cause}; {remedy}")
