"""A scope is the list of flows and patterns that a device follows.

It only grows, and each addition is named by a hash over the one before. So a request names any scope in 16 bytes, and
clones or restored copies of a device never mistake one another's.
"""

from __future__ import annotations

from hashlib import sha256
from typing import Any

from ...proto.packing import pack


def extend_scope(scope: bytes, added: list[list[Any]]) -> bytes:
    return sha256(pack([scope, added])).digest()[:16]
