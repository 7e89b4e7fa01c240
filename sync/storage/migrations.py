"""A schema is a list of migrations, and a database's version is how many of them it has had.

Each migration is a list of statements in SQLite's dialect. One that a release has shipped never changes. Opening a
database runs those that it lacks in one transaction, so a crash leaves it as it was.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...proto.versions import Versions

Migrations = Sequence[tuple[str, ...]]


def check_version(migrations: Migrations, version: int, what: str) -> None:
    Versions(0, len(migrations)).check(version, what)


def statements_since(migrations: Migrations, version: int) -> list[str]:
    return [statement for migration in migrations[version:] for statement in migration]
