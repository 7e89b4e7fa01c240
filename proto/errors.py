"""Every error of the library. The four families say whose fault it is."""


class FlowStateError(Exception):
    """The base of every error that FlowState raises."""


class UsageError(FlowStateError):
    """The caller asked for something impossible. Nothing was written."""


class InvalidValue(UsageError):
    """A value, name or operation that cannot be stored."""


class LimitExceeded(InvalidValue):
    """A size, depth or count above its stated limit."""


class InsufficientShare(InvalidValue):
    """A `Spend` or `Give` of more than this device's share of a stock."""


class UnknownState(UsageError):
    """A state id that this replica does not hold."""


class UnknownFlow(UsageError):
    """A flow or branch that this replica does not hold."""


class InvalidToken(UsageError):
    """An invitation that is damaged, expired, used up, or for another fleet."""


class NotAllowed(UsageError):
    """The device's certificate does not cover the flow."""


class Revoked(NotAllowed):
    """The fleet has revoked the device's key."""


class WrongSecret(UsageError):
    """The secret of an encrypted folder is missing or wrong, or one was given for a folder that has none."""


class PeerError(FlowStateError):
    """Another party broke the protocol or refused a request."""


class MalformedMessage(PeerError):
    """Bytes that do not follow the format: truncated, oversized or of the wrong shape."""


class ForgedMessage(PeerError):
    """A signature that does not verify, or a signer outside the fleet."""


class ReplayedMessage(PeerError):
    """A genuine message at the wrong time or place."""


class StorageError(FlowStateError):
    """The disk or the database failed. The transaction was rolled back."""


class DiskFull(StorageError):
    """There is no room left for the write."""


class Corrupted(StorageError):
    """Something stored was altered or removed."""


class UpgradeRequired(StorageError):
    """The data was written in a newer format than this release reads."""


class Claimed(FlowStateError):
    """The path, or one above or below it, is held by `holder`."""

    def __init__(self, text: str, holder: str = "") -> None:
        super().__init__(text)
        self.holder = holder


class LeaseLost(FlowStateError):
    """The lease has passed to another, or was broken. After an update, `node` is the stale write that was kept."""

    def __init__(self, text: str, node: str | None = None) -> None:
        super().__init__(text)
        self.node = node


class QueueFull(FlowStateError):
    """Writes come faster than the disk takes them. This one was not queued."""


class WritesLost(FlowStateError):
    """Queued writes have failed. The first one's error is the `__cause__`, and each write has its own."""


class NetworkError(FlowStateError):
    """The broker or the aggregator could not be reached in time. Local work is safe."""


class Evicted(NetworkError):
    """A tensor or flow is not on this device, and could not be fetched."""


class DamagedCache(Corrupted):
    """A cached state or page is missing or altered. The nodes can rebuild it."""
