"""The connection to Redis, whose password appears in no error."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import redis

from ...edge import InvalidValue, NetworkError, UsageError

T = TypeVar("T")
PASSWORD_VARIABLE = "FLOWSTATE_REDIS_PASSWORD"
TIMEOUT_S = 10


class Server:
    def __init__(self, url: str) -> None:
        client = _client(url)
        if client is None:  # with no word of the URL, since any part of a broken one may be its password
            raise InvalidValue(
                "the address of Redis must be redis://[USER:PASSWORD@]HOST[:PORT][/DB], rediss://… or unix://PATH, "
                f"with only redis-py's options. Percent-encode a password, or put it in {PASSWORD_VARIABLE}"
            )
        self._client, options = client, client.connection_pool.connection_kwargs
        self._password = options.get("password")
        self.address = options.get("path") or f"{options['host']}:{options.get('port', 6379)}"

    def call(self, work: Callable[[Any], T]) -> T:
        """Run `work` on a pipeline. A WatchError comes through as it is."""
        try:
            with self._client.pipeline() as pipeline:
                return work(pipeline)
        except redis.WatchError:
            raise
        except (redis.RedisError, OSError) as error:
            # A server can quote the login, and redis-py quotes the command with the flow's values.
            cause = str(error).rpartition("caused error: ")[2].partition(", with args")[0]
            cause = cause.replace(self._password, "…") if self._password else cause
            is_login = isinstance(error, redis.AuthenticationError | redis.exceptions.NoPermissionError)
        if is_login:  # outside the handler, so that the original is not even its context
            raise UsageError(f"Redis at {self.address} refused the login: {cause:.200}")
        raise NetworkError(f"cannot write to Redis at {self.address}: {cause:.200}")

    def close(self) -> None:
        self._client.connection_pool.disconnect()


def _client(url: str) -> redis.Redis | None:
    try:
        parts = urlsplit(url)
        is_tcp, database = parts.scheme != "unix", parts.path.strip("/") or "0"
        if "@" in parts.query or parts.fragment or (is_tcp and not (parts.hostname and database.isdecimal())):
            return None
        client = redis.Redis.from_url(
            url,
            password=os.environ.get(PASSWORD_VARIABLE) or None,
            protocol=2,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
        )
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # which checks the options, and does not connect
    except (AttributeError, TypeError, ValueError, redis.RedisError):
        return None
    return client
