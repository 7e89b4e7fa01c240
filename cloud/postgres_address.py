"""PostgreSQL URLs. No error quotes one: a mistyped URL may still hold a password."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from types import ModuleType

from ..proto.errors import UsageError

MAX_URL_CHARS = 8192
_FORM = "write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, and percent-encode any @, /, % or space in a part"


def load_driver() -> ModuleType:
    try:
        import psycopg
    except ImportError:
        raise UsageError("PostgreSQL needs its driver: install FlowState with the extra `postgres`") from None
    return psycopg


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
    except (psycopg.Error, UnicodeError):
        raise invalid from None
    if not all(re.fullmatch(r"[0-9]{0,5}", port) for port in options.get("port", "").split(",")):
        raise invalid
    port = f":{options['port']}" if options.get("port") else ""
    return PostgresAddress(f"postgresql://{options.get('host', '')}{port}/{options.get('dbname', '')}", options)
