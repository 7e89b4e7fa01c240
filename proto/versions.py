"""The version of each thing that is stored or sent. They are apart so that one can change and the rest stay readable.

A database's version is the number of its migrations, in sync/storage/migrations.py.
"""

from typing import NamedTuple

from .errors import FlowStateError, UpgradeRequired


class Versions(NamedTuple):
    """Those that this release reads."""

    oldest: int
    newest: int

    def check(self, version: int, what: str, error: type[FlowStateError] = UpgradeRequired) -> None:
        if version > self.newest:
            raise error(f"{what} has format {version} and this release reads up to {self.newest}: upgrade FlowState")
        if version < self.oldest:
            raise error(f"{what} has format {version} and this release reads from {self.oldest}: upgrade its writer")


NODES = Versions(1, 2)
"""A node takes the lowest version that has all its kinds of record, so that older releases read as much as they can."""
MESSAGES = Versions(1, 1)
CERTIFICATES = Versions(1, 1)
TOKENS = Versions(1, 1)
BUNDLES = Versions(1, 1)
BASES = Versions(1, 1)
SETTINGS = Versions(1, 1)
"""Of a fleet's `fleet.json`."""
ROSTERS = Versions(1, 1)
"""Of a fleet's `broker.json`."""
