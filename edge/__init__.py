"""What a device embeds."""

from ..proto.errors import (
    Corrupted,
    DiskFull,
    FlowStateError,
    ForgedMessage,
    InvalidToken,
    InvalidValue,
    LimitExceeded,
    MalformedMessage,
    NetworkError,
    NotAllowed,
    PeerError,
    ReplayedMessage,
    StorageError,
    UnknownFlow,
    UnknownState,
    UpgradeRequired,
    UsageError,
)
from ..sync.deltas import DELETE, UNREADABLE, Add, Append, Atomic, Discard, Increment, Text
from ..sync.reader import Difference, Node
from ..sync.state import Candidate, State
from .asynchronous import AsyncFlow, AsyncReplica
from .flow import Flow
from .replica import Replica, Status
from .syncing import SyncReport
from .watching import Change, Watch

__all__ = [
    "DELETE",
    "UNREADABLE",
    "Add",
    "Append",
    "AsyncFlow",
    "AsyncReplica",
    "Atomic",
    "Candidate",
    "Change",
    "Corrupted",
    "Difference",
    "Discard",
    "DiskFull",
    "Flow",
    "FlowStateError",
    "ForgedMessage",
    "Increment",
    "InvalidToken",
    "InvalidValue",
    "LimitExceeded",
    "MalformedMessage",
    "NetworkError",
    "Node",
    "NotAllowed",
    "PeerError",
    "ReplayedMessage",
    "Replica",
    "State",
    "Status",
    "StorageError",
    "SyncReport",
    "Text",
    "UnknownFlow",
    "UnknownState",
    "UpgradeRequired",
    "UsageError",
    "Watch",
]
