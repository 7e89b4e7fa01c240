"""What a device embeds.

`Replica` and `Flow` are the API, and `device.py` wires their parts to a `Host`. It may import `sync` and `proto`.
"""

from typing import TYPE_CHECKING

from ..proto.errors import (
    Claimed,
    Corrupted,
    DiskFull,
    Evicted,
    FlowStateError,
    ForgedMessage,
    InsufficientShare,
    InvalidToken,
    InvalidValue,
    LeaseLost,
    LimitExceeded,
    MalformedMessage,
    NetworkError,
    NotAllowed,
    PeerError,
    QueueFull,
    ReplayedMessage,
    Revoked,
    StorageError,
    UnknownFlow,
    UnknownState,
    UpgradeRequired,
    UsageError,
    WritesLost,
    WrongSecret,
)
from ..proto.importing import load as _load
from ..proto.value_types.typed_value import TypedValue
from ..proto.values import check_size
from ..sync.document.deltas import (
    DELETE,
    UNREADABLE,
    Add,
    Advance,
    Allot,
    Append,
    Atomic,
    Discard,
    Give,
    Increment,
    Insert,
    Max,
    Min,
    Move,
    Patch,
    Remove,
    Spend,
    Text,
)
from ..sync.flow.erase.plan import ErasedRecord, Erasure
from ..sync.flow.leases import Claim, Lease
from ..sync.flow.node import Node
from ..sync.flow.reader import Difference
from ..sync.flow.state import Candidate, StaleWrite, State
from ..sync.flow.watching import Change, Watch
from .compacting import Compaction
from .queued_write import QueuedWrite
from .redaction.policy import Redacted, Redaction
from .replica import Flow, Replica, Status
from .syncing import SyncReport
from .write_queue import WriteQueue

if TYPE_CHECKING:
    from .asynchronous import AsyncFlow, AsyncLease, AsyncReplica
else:

    def __getattr__(name: str) -> type:
        if name not in ("AsyncFlow", "AsyncLease", "AsyncReplica"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _load("asyncio")  # only now, since it takes a fifth of the time to start
        from . import asynchronous

        return getattr(asynchronous, name)


__all__ = [
    "DELETE",
    "UNREADABLE",
    "Add",
    "Advance",
    "Allot",
    "Append",
    "AsyncFlow",
    "AsyncLease",
    "AsyncReplica",
    "Atomic",
    "Candidate",
    "Change",
    "Claim",
    "Claimed",
    "Compaction",
    "Corrupted",
    "Difference",
    "Discard",
    "DiskFull",
    "ErasedRecord",
    "Erasure",
    "Evicted",
    "Flow",
    "FlowStateError",
    "ForgedMessage",
    "Give",
    "Increment",
    "Insert",
    "InsufficientShare",
    "InvalidToken",
    "InvalidValue",
    "Lease",
    "LeaseLost",
    "LimitExceeded",
    "MalformedMessage",
    "Max",
    "Min",
    "Move",
    "NetworkError",
    "Node",
    "NotAllowed",
    "Patch",
    "PeerError",
    "QueueFull",
    "QueuedWrite",
    "Redacted",
    "Redaction",
    "Remove",
    "ReplayedMessage",
    "Replica",
    "Revoked",
    "Spend",
    "StaleWrite",
    "State",
    "Status",
    "StorageError",
    "SyncReport",
    "Text",
    "TypedValue",
    "UnknownFlow",
    "UnknownState",
    "UpgradeRequired",
    "UsageError",
    "Watch",
    "WriteQueue",
    "WritesLost",
    "WrongSecret",
    "check_size",
]
