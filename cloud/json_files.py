"""Reading the JSON files in a fleet's folder. They may hold passwords, so no error quotes a value.

The schemas are those of pydantic's core: importing its models would slow every command that opens the folder.
"""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import CoreSchema, SchemaValidator, ValidationError
from pydantic_core import core_schema as schema

from ..proto.errors import Corrupted, UsageError
from ..proto.versions import Versions
from ..sync.storage.folder.files import disk_error

_CAUSES = {"missing": "is missing", "extra_forbidden": "is not a key of this file"}


def checked_text(check: Callable[[str], object]) -> CoreSchema:
    """`check` raises UsageError."""

    def validate(text: str) -> str:
        try:
            check(text)
        except UsageError as error:
            raise ValueError(error) from None
        return text

    return schema.no_info_after_validator_function(validate, schema.str_schema())


def read_json(path: Path, keys: Mapping[str, CoreSchema], versions: Versions, remedy: str) -> Any:
    """The values of `keys`. The key "format" is checked first, since a newer one may have other keys."""
    try:
        found = _validator({"format": schema.int_schema()}).validate_python(
            json.loads(path.read_bytes()), extra="allow"
        )
        versions.check(found.pop("format"), str(path))
        return _validator(keys).validate_python(found, extra="forbid")
    except OSError as error:
        raise disk_error(error, f"read {path}") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = f'"{".".join(map(str, first["loc"])):.80}"' if first["loc"] else "it"
        message = re.sub(r"^\w+ should", "must", first["msg"]).replace("Value error, ", "is refused: ")
        cause = f"{place} {_CAUSES.get(first['type'], message)}"
    except UnicodeDecodeError:
        cause = "it must be saved as UTF-8"
    except (ValueError, RecursionError) as error:
        cause = f"it is not JSON: {error}"
    raise Corrupted(f"{path} is damaged: {cause}; {remedy}")


def _validator(keys: Mapping[str, CoreSchema]) -> SchemaValidator:
    return SchemaValidator(schema.typed_dict_schema({key: schema.typed_dict_field(one) for key, one in keys.items()}))
