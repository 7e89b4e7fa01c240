"""For the Makefile: `extras` prints the project's extras, `pins` the installed version of all that they need."""

import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def pins() -> list[str]:
    """Follows the requirements, so that whatever else is in the environment stays out."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    lists = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    pending = [(text, "") for texts in lists for text in texts]
    seen: set[tuple[str, str]] = set()
    while pending:
        text, parent_extra = pending.pop()
        requirement = Requirement(text)
        name = canonicalize_name(requirement.name)
        if name == PROJECT["name"] or (requirement.marker and not requirement.marker.evaluate({"extra": parent_extra})):
            continue
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                pending += [(child, extra) for child in distribution(name).requires or []]
    return [f"{name}=={distribution(name).version}" for name in sorted({name for name, _ in seen})]


if __name__ == "__main__":
    if sys.argv[1:] == ["extras"]:
        print(",".join(PROJECT["optional-dependencies"]))
    elif sys.argv[1:] == ["pins"]:
        print("# The versions that the tests passed with. `make constraints` writes this file.", *pins(), sep="\n")
    else:
        sys.exit(__doc__)
