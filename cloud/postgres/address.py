"""PostgreSQL URLs. No error quotes one: a mistyped URL may still hold a password."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from itertools import cycle
from types import ModuleType

from ...proto.errors import UsageError
from ...proto.importing import load

MAX_URL_CHARS = 8192
_FORM = "write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, and percent-encode any @, /, % or space in a part"


def load_driver() -> ModuleType:
    try:
        return load("psycopg")
    except ImportError:
        raise UsageError("PostgreSQL needs its driver: install FlowState with the extra `postgres`") from None


@dataclass(frozen=True)
class PostgresAddress:
    label: str
    """Fit to print."""
    options: dict[str, str] = field(repr=False)


def parse_database_url(url: str) -> PostgresAddress:
    psycopg = load_driver()
    invalid = UsageError(f"the database URL is not valid: {_FORM}")
    # A stray @ or / would make libpq read part of the password as a host or a database, and quote that.
    shape = r"postgres(?:ql)?://(?:[^@/\s\0]*@)?[^@\s\0]*"
    if not isinstance(url, str) or len(url) > MAX_URL_CHARS or not re.fullmatch(shape, url := url.strip()):
        raise invalid
    try:
        options = {name: str(value) for name, value in psycopg.conninfo.conninfo_to_dict(url).items()}
        hosts, ports = options.get("host", "").split(","), options.get("port", "").split(",")
        for host in hosts:
            if not host.startswith(("/", "@")):  # a socket's folder is not looked up
                host.encode("idna")  # or the driver's look-up would fail with an error that is not its own
    except (psycopg.Error, UnicodeError):
        raise invalid from None
    if not all(re.fullmatch(r"[0-9]{0,5}", port) and int(port or 0) <= 65535 for port in ports):
        raise invalid
    places = (
        (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
        for host, port in zip(hosts, cycle(ports))  # one port stands for every host
    )
    return PostgresAddress(f"postgresql://{','.join(places)}/{options.get('dbname', '')}", options)
