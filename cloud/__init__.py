"""The aggregator: a fleet's members and its copy of every flow.

`Aggregator` is the operator's API, and `core.py` answers devices from a `Host`. It may import `sync` and `proto`.
"""

from typing import TYPE_CHECKING

from ..proto.importing import load as _load
from .aggregator import Aggregator
from .copying import Copied, backup, migrate
from .feed import Committed
from .flow import CloudFlow
from .membership import Device
from .restores import Restore
from .retention import Retained, Retention
from .trimmed.late_work import LateWork

if TYPE_CHECKING:
    from .service import Service
else:

    def __getattr__(name: str) -> type:
        # Opening a fleet's folder should not load the network's libraries.
        if name != "Service":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _load("nats")
        from .service import Service

        return Service


__all__ = [
    "Aggregator",
    "CloudFlow",
    "Committed",
    "Copied",
    "Device",
    "LateWork",
    "Restore",
    "Retained",
    "Retention",
    "Service",
    "backup",
    "migrate",
]
