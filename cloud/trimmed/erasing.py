"""What the operator's erasure does in a trimmed flow, beside taking the records out of its nodes and its base."""

from __future__ import annotations

import pathlib
from contextlib import suppress

from ...proto.errors import UsageError
from ...proto.names import matches
from ...proto.values import Path
from ...sync.flow.erase.plan import ErasedRecord, sign_warrants
from ...sync.history.bases.trimming import sweep
from ...sync.history.host import Host
from ...sync.history.open_flow import OpenFlow
from ...sync.history.values import Values
from ..feed import FEED_LOCK
from ..retention import policies
from .archive import bundles_in
from .bringing_in import NoHistory, with_history
from .late_work import LateNodes


def load_archive(host: Host, flow: OpenFlow) -> None:
    """If it is complete. The erasure is then exact, and the archive can still be brought in afterwards."""
    with host.database.lock:
        host.refresh(flow)
        policy = next((one for one in policies(host) if flow.trims and matches(flow.name, [one.pattern])), None)
    sweep(host)  # a crash may have left the rows of trimmed nodes
    if policy and policy.archive:
        if not (archive := pathlib.Path(policy.archive)).is_dir():
            raise UsageError(f"the archive {archive} is not there: mount it, or end the retention")
        with suppress(NoHistory), host.database.write(flows=[FEED_LOCK, flow.name]):
            host.refresh(flow)
            with_history(host, flow, bundles_in([archive], flow.name))


def erase_from_late_work(
    host: Host, source: Values, text: str | None, paths: set[Path] | None, dry_run: bool
) -> tuple[ErasedRecord, ...]:
    """In the caller's transaction."""
    from ...sync.flow.erase.based import Selection
    from ...sync.flow.erase.stored import records_of

    flow, selection = source.flow, Selection(source, text, paths)
    late, found, targets = LateNodes(host, flow), [], dict[bytes, set[int]]()
    for node in late.nodes():
        for one in records_of(flow, 0, node):
            takes_key = selection.takes_key(one.path)
            if takes_key or (one.operation and selection.takes_value(*one.operation)):
                targets.setdefault(node.id, set()).update(range(2 * one.number + (not takes_key), 2 * one.number + 2))
                found.append(ErasedRecord(node.id.hex(), one.path, host.store.author_name(one.author)))
    for warrant in () if dry_run else sign_warrants(host, flow, targets):
        late.strike(flow.chunks.add([warrant])[0])
    return tuple(found)
