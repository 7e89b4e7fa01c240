"""What a failure looks like: one line with the cause and the cure, and an exit status that says whose fault it is."""

from __future__ import annotations

import click
from click.core import ParameterSource

from ..proto import errors


class CommandError(errors.UsageError):
    """A command that cannot run as it was given: the cause, and what to do about it."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(f"{cause}; {cure}")


# The first match counts. The library names the cause; the cure is added here, in terms of commands.
_OUTCOMES: tuple[tuple[type[Exception], int, str], ...] = (
    (errors.UnknownFlow, 2, "`flowstate flows DIR` lists flows and branches"),
    (errors.UnknownState, 2, "`flowstate log DIR FLOW` lists the ids"),
    (errors.WrongSecret, 2, "check --secret-file, FLOWSTATE_SECRET_FILE and FLOWSTATE_SECRET"),
    (errors.Revoked, 2, "get a new invitation, and run `flowstate rekey DIR TOKEN`"),
    (errors.NotAllowed, 2, "the device needs an invitation whose --allow covers it"),
    (errors.UsageError, 2, ""),
    (errors.Evicted, 3, "try again when the aggregator is in reach"),
    (errors.NetworkError, 3, ""),
    (errors.DiskFull, 4, ""),
    (errors.UpgradeRequired, 4, ""),
    (errors.Corrupted, 4, "run `flowstate repair DIR` on a device; restore an aggregator from a backup"),
    (errors.StorageError, 4, ""),
    (errors.PeerError, 5, "the aggregator's log may say more"),
    (OSError, 4, ""),
)


def explain(error: Exception) -> tuple[str, int]:
    """The line to print, and the exit status."""
    if isinstance(error, click.UsageError):
        return _explain_usage(error), 2
    cause = str(error).replace("give its secret, or set", "give --secret-file FILE, or set")
    if isinstance(error, OSError) and error.strerror:
        cause = error.strerror if error.filename is None else f"cannot use {error.filename}: {error.strerror}"
    if isinstance(error, errors.Evicted) and "is revoked" in cause:  # waiting would not help
        error = errors.Revoked(cause)
    for kind, status, cure in _OUTCOMES:
        if isinstance(error, kind):
            has_cure = any(words in cause for words in ("`flowstate ", ": restore it", "FLOWSTATE_SECRET"))
            return f"{cause.rstrip('.')}; {cure}" if cure and not has_cure else cause, status
    return cause, 1


def _explain_usage(error: click.UsageError) -> str:
    context, parameter = error.ctx, getattr(error, "param", None)
    if context and parameter and context.get_parameter_source(parameter.name) is ParameterSource.ENVIRONMENT:
        return f"{parameter.envvar}: {error.message.rstrip('.')}; correct it, or unset it"
    cause = error.format_message().replace("\n\t", " ").rstrip(".")
    stop = "" if cause.endswith(("?", "?)")) else "."
    return f"{cause}{stop} See `{context.command_path if context else 'flowstate'} --help`."
