"""Turns the import error of a missing framework into the line that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..edge import FlowStateError


class MissingExtra(FlowStateError, ImportError):
    """An integration was imported without the framework that it adapts."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap a framework's imports: `with needs_extra("langgraph"): import langgraph`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "flowstate":
            raise
        raise MissingExtra(
            f"{error}. This integration needs the {extra!r} extra. "
            f"In your clone of FlowState, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
