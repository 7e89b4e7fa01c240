"""Which exceptions leave it open whether a call took effect.

Clients define their own classes, few of which derive from TimeoutError or ConnectionError, and importing them all
is out of the question. So a class is also known by the words in its name.
"""

import errno
import re
import socket
from collections.abc import Iterator

MAX_CAUSES = 64

_NO_ANSWER = re.compile(
    r"Time[dD]?[oO]ut|Deadline|Connection|Disconnect|Incomplete|EOF|ResponseStream"
    r"|^(Read|Write|Network|Transport|RemoteProtocol|Protocol|ChunkedEncoding|ClientPayload)Error$"
)
_WAS_SENT = re.compile(r"^(Read|Write)|Disconnect|Incomplete|Protocol|EOF")
_NEVER_SENT = re.compile(r"^(Connect(Error|Timeout|TimeoutError)|PoolTimeout|NewConnectionError|ClientConnectorError)$")
_LOST_ROUTE = (errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_GATEWAY_STATUSES = (502, 504)  # a proxy's own broken connection or time-out
# What gRPC and the database drivers say, which have one class for every failure.
_SAYS_SO = re.compile(
    r"DEADLINE_EXCEEDED|StatusCode\.UNAVAILABLE|server closed the connection|[Ll]ost connection|connection is lost"
)


def leaves_outcome_unknown(error: BaseException, handled: BaseException | None) -> bool:
    """Whether it, or what led to it, is a time-out or a broken connection.

    `handled` is what the caller was handling when it made the call. Python chains to it, but it is not this call's.
    """
    causes = list(_chain(error, handled))[::-1]
    for at, cause in enumerate(causes):
        if isinstance(members := getattr(cause, "exceptions", None), tuple):  # an exception group
            if any(leaves_outcome_unknown(member, handled) for member in members):
                return True
        elif _was_never_sent(cause):
            # A client wraps that in its general "connection error". A more exact one is a later attempt's.
            return any(_is_later_failure(later) for later in causes[at + 1 :])
        elif _is_named(cause, _NO_ANSWER) or _says_no_answer(cause):
            return True
    return False


def _is_named(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(kind.__name__) for kind in type(error).__mro__)


def _was_never_sent(error: BaseException) -> bool:
    return isinstance(error, ConnectionRefusedError | socket.gaierror) or _is_named(error, _NEVER_SENT)


def _is_later_failure(error: BaseException) -> bool:
    return (isinstance(error, TimeoutError | ConnectionError) or _is_named(error, _WAS_SENT)) and not _was_never_sent(
        error
    )


def _chain(error: BaseException | None, handled: BaseException | None) -> Iterator[BaseException]:
    for _ in range(MAX_CAUSES):
        if error is None or error is handled:
            return
        yield error
        error = error.__cause__ or error.__context__


def _says_no_answer(error: BaseException) -> bool:
    holders = (error, getattr(error, "response", None))
    statuses = [getattr(holder, name, None) for holder in holders for name in ("status_code", "status")]
    return (
        any(type(status) is int and status in _GATEWAY_STATUSES for status in statuses)
        or (isinstance(error, OSError) and error.errno in _LOST_ROUTE)
        or _SAYS_SO.search(str(error)) is not None
    )
