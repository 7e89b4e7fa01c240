"""The operator's deletion of whole flows. sync/history/shrinking/removal.py is what each replica then does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

from ..proto.names import FLEET_FLOW, MAIN, matches
from ..proto.values import Path
from ..sync.document.deltas import Add
from ..sync.flow.branch import Branch
from ..sync.flow.erase.plan import sign_warrants
from ..sync.flow.erase.stored import records
from ..sync.flow.reader import FlowReader
from ..sync.flow.state import State
from ..sync.flow.writable import WritableBranch, WritePolicy
from ..sync.flow.writer import FlowWriter
from ..sync.graph.ancestry import size
from ..sync.history.authoring import Author
from ..sync.history.erasing.erasure import apply_revocations
from ..sync.history.host import Host
from ..sync.history.revocations import DELETED_FLOWS, deleted_path, heads_path
from ..sync.history.shrinking.removal import remove_flow

_IDS_AT_ONCE = 500


def delete_flows(
    host: Host, names: Collection[str], patterns: Collection[str], where: Callable[[State], bool] | None, dry_run: bool
) -> dict[str, int]:
    """In one transaction. Returns how many nodes each flow had."""
    with host.database.write(flows=[FLEET_FLOW]):
        host.refresh()
        chosen = {*names, *(name for name in host.store.names() if matches(name, patterns))}
        if where is not None:
            chosen = {name for name in chosen if where(FlowReader(Branch(host, host.existing(name), MAIN)).get())}
        counts, ids = {}, {node for name, node in host.store.first_nodes() if name in chosen}
        for name in sorted(chosen):
            flow = host.existing(name)
            counts[name] = size(flow.held(flow.graph.unseen(flow.tips())))
            ids.update(flow.tips().values())
        if dry_run or not counts:
            return counts
        for name in counts:
            remove_flow(host, host.existing(name))
        for some in _in_parts(ids):
            _write(host, dict.fromkeys(map(deleted_path, some), True))
        _erase_hashes(host, counts)
        apply_revocations(host)
        host.cleanup.schedule()
    return counts


def _erase_hashes(host: Host, names: Collection[str]) -> None:
    """A revocation holds the hash of each flow that its key wrote to, which would confirm a guess at the name."""
    trust = host.trust
    if paths := {heads_path(key, name) for key in trust.revoked for name in names if trust.named(key, name)}:
        for key in sorted(trust.revoked):  # a device that keeps a deleted flow must go on admitting the same nodes
            for some in _in_parts({node for name in names for node in trust.named(key, name)}):
                _write(host, {heads_path(key, DELETED_FLOWS): Add(*some)})
        flow, targets = host.existing(FLEET_FLOW), dict[bytes, set[int]]()
        for record in records(flow):
            if record.path in paths:
                key_and_value = 2 * record.number, 2 * record.number + 1
                targets.setdefault(flow.id_of(record.position), set()).update(key_and_value)
        Author(host).erase(flow, MAIN, flow.heads(MAIN), sign_warrants(host, flow, targets))


def _in_parts(ids: set[bytes]) -> Iterator[list[bytes]]:
    listed = sorted(ids)
    return (listed[start : start + _IDS_AT_ONCE] for start in range(0, len(listed), _IDS_AT_ONCE))


def _write(host: Host, delta: dict[Path, Any]) -> None:
    FlowWriter(WritableBranch(host, host.ensure(FLEET_FLOW), MAIN, WritePolicy())).update(delta)
