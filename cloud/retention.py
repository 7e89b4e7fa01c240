"""Trimming flows on the aggregator by the operator's policies.

A node's age counts from when the aggregator had it, since a device's clock may be wrong and old work may come late.
So each pass leaves a mark: the time and the flow's tips. Only what is older than the first mark goes by its own time.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

from ..proto.errors import FlowStateError, InvalidValue, LimitExceeded, UsageError
from ..proto.identity import Certificate
from ..proto.names import check_name, matches
from ..proto.nodes import SealedNode
from ..proto.packing import pack, unpack
from ..sync.graph.ancestry import Spans, size, within
from ..sync.history.bases.cuts import Cut, Plan, plan
from ..sync.history.bases.trimming import replay, sweep, trim
from ..sync.history.host import Host
from ..sync.history.open_flow import OpenFlow
from ..sync.storage.chunks import Held, Trimmed
from ..sync.storage.flow_log import chunks_of
from ..sync.storage.folder.files import disk_error
from .device_status import DeviceStatuses
from .feed import FEED_LOCK, skipping_trimmed
from .trimmed.archive import write_part
from .trimmed.late_work import LateNodes

log = logging.getLogger("flowstate.cloud")

MARKS_TABLE = """CREATE TABLE marks (
    flow INTEGER, time_s INTEGER, tips BLOB NOT NULL, PRIMARY KEY (flow, time_s)) WITHOUT ROWID"""
MAX_POLICIES = 256
LEAST_PASS_GAP_S = 10.0
_SETTING = "retention"
_MARKS_PER_KEEP = 16
_NODES_AT_ONCE = 2048


@dataclass(frozen=True)
class Retention:
    pattern: str
    keep_s: float
    wait_s: float
    """How much longer history stays for a member that has not synced."""
    archive: str | None


@dataclass(frozen=True)
class Retained:
    """What a pass did to one flow, or would do."""

    flow: str
    nodes: int
    waits_for: tuple[str, ...]
    """The members for which it keeps more than its policy asks."""
    error: str | None = None


def policies(host: Host) -> list[Retention]:
    """The newest first. A flow goes by the first that matches."""
    return [Retention(*one) for one in host.store.setting(_SETTING) or ()]


def new_policy(pattern: str, keep_s: float, wait_s: float | None, archive: Path | None) -> Retention:
    wait_s = keep_s if wait_s is None else wait_s
    if not all(type(one) in (int, float) and 0 <= one < 1 << 40 for one in (keep_s, wait_s)):
        raise InvalidValue("keep_s and wait_s are finite numbers of seconds, 0 or more")
    return Retention(check_name(pattern, "pattern"), keep_s, wait_s, str(archive.resolve()) if archive else None)


def set_policy(host: Host, pattern: str, policy: Retention | None) -> None:
    if policy and policy.archive:
        try:
            Path(policy.archive).mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise disk_error(error, f"create {policy.archive}") from error
    with host.database.write(flows=["\0retention"]):
        old = policies(host)
        new = [policy] * bool(policy) + [one for one in old if one.pattern != pattern]
        if len(new) == len(old) and not policy:
            raise UsageError(f"there is no retention for {pattern!r}: the patterns are {[one.pattern for one in old]}")
        archives = [one.archive for one in old if one.pattern == pattern and one.archive]
        if policy and archives and not policy.archive:
            raise UsageError(
                f"{pattern!r} is archived in {archives[0]}: give an archive again, or first end its retention"
            )
        if len(new) > MAX_POLICIES:
            raise LimitExceeded(f"a fleet has at most {MAX_POLICIES} patterns of retention")
        host.store.set_setting(_SETTING, [list(vars(one).values()) for one in new])


def pass_gap_s(listed: list[Retention]) -> float:
    return min([3600.0, *(one.keep_s / _MARKS_PER_KEEP for one in listed)]) if listed else 0


def apply_retention(
    host: Host, listed: list[Retention], dry_run: bool, hindrance: str | None, stopped: Callable[[], bool]
) -> list[Retained]:
    """One pass. It holds the lock for short steps, and one flow's failure does not hold up the others."""
    now, done = host.environment.clock(), []
    with host.database.lock:
        host.refresh()
        last_synced = DeviceStatuses(host.database).last_synced() if listed else {}
        members = [
            (certificate, time_s)
            for key, time_s in last_synced.items()
            if key not in host.trust.revoked
            for certificate in host.store.certificates(host.signer.key, key)[:1]
        ]
    for name in host.store.names() if listed else ():
        policy = next((one for one in listed if matches(name, [one.pattern])), None)
        if policy and hindrance:
            done.append(Retained(name, 0, (), hindrance))
        elif policy and not stopped() and (flow := host.find(name)):
            due_s, behind = _due(policy, name, members, now)
            try:
                done.append(Retained(name, _retain(host, flow, policy, due_s, dry_run), behind))
            except FlowStateError as error:
                log.warning("cannot trim flow %r: %s", name, error)
                done.append(Retained(name, 0, behind, str(error)))
    if not dry_run:
        sweep(host)
    return done


def _due(
    policy: Retention, flow: str, members: list[tuple[Certificate, int]], now: float
) -> tuple[float, tuple[str, ...]]:
    """What the aggregator had by this time may go. Also the members that make it earlier than the policy does."""
    due_s = now - policy.keep_s
    behind = {one.name: at for one, at in members if due_s - policy.wait_s <= at < int(due_s) and one.may_read(flow)}
    return min([due_s, *behind.values()]), tuple(sorted(behind))


def _retain(host: Host, flow: OpenFlow, policy: Retention, due_s: float, dry_run: bool) -> int:
    database = host.database
    if not dry_run:
        _leave_mark(host, flow, policy.keep_s / _MARKS_PER_KEEP, due_s)
    with database.lock:
        host.refresh(flow)
        if (cut := _cut(flow, due_s)) is None:
            return 0
    replay(host, flow, cut)  # the aggregator may never have read the flow
    with database.lock:
        host.refresh(flow)
        version, found = (flow.revision, flow.trims), _plan(host, flow, cut)
        if found and policy.archive and (awaited := _awaited(flow, found.spans, due_s - policy.wait_s)):
            found = _plan(host, flow, cut := cut._replace(outside=awaited))
        going = flow.held(found.spans) if found else {}
    if dry_run or not going:
        return size(going)
    if policy.archive:
        write_part(host, flow, going, Path(policy.archive))
    cut = cut._replace(named=_note_ids(host, flow, going))
    with database.write(flows=[FEED_LOCK, flow.name]):
        host.refresh(flow)
        if (flow.revision, flow.trims) != version or (found := _plan(host, flow, cut)) is None:
            return 0  # the archive may hold what was erased meanwhile, and the next pass replaces that file
        if not all(within(going, last) for _, last in flow.held(found.spans).values()):
            return 0
        with skipping_trimmed(host, flow, found.cut):
            count = trim(host, flow, cut)
    if count:
        log.info("trimmed %d nodes of flow %r", count, flow.name, extra={"flow": flow.name, "nodes": count})
    return count


def _awaited(flow: OpenFlow, spans: Spans, since_s: float) -> list[int]:
    """The first node of each line whose tensors are still on their way, and which the archive would lack."""

    def waits(node: SealedNode) -> bool:
        chunks = chunks_of(node.body, flow.body(node)[0]) if node.header.time_ms >= since_s * 1000 else {}
        return not all(map(flow.chunks.has, chunks))

    lines = flow.held(spans).values() if flow.chunks.listed(Held.WANTED, 0, 1) else ()
    return [at for line in lines for at in islice((at for at, node in flow.sealed(*line) if waits(node)), 1)]


def _plan(host: Host, flow: OpenFlow, cut: Cut) -> Plan | None:
    try:
        return plan(host, flow, cut)
    except Trimmed:  # this cut would need an older past, and a later one may not
        return None


def _leave_mark(host: Host, flow: OpenFlow, gap_s: float, due_s: float) -> None:
    database, now_s = host.database, int(host.environment.clock())
    with database.write(durable=False, flows=[flow.name]):
        host.refresh(flow)
        database.run("DELETE FROM marks WHERE flow = ? AND time_s > ?", flow.number, now_s)  # the clock was set back
        sql = "SELECT max(time_s) FROM marks WHERE flow = ? AND time_s <= ?"
        database.run(
            "DELETE FROM marks WHERE flow = ? AND time_s < ?",
            flow.number,
            database.value(sql, flow.number, int(due_s)) or 0,
        )
        sql = "SELECT time_s, tips FROM marks WHERE flow = ? ORDER BY time_s DESC LIMIT 1"
        tips = pack(sorted(flow.tips().values()))
        if all(now_s - time_s >= gap_s and tips != marked for time_s, marked in database.rows(sql, flow.number)):
            sql = "INSERT INTO marks VALUES (?, ?, ?) ON CONFLICT (flow, time_s) DO UPDATE SET tips = excluded.tips"
            database.run(sql, flow.number, now_s, tips)


def _cut(flow: OpenFlow, due_s: float) -> Cut | None:
    """None if plainly nothing is due. A line that starts from nothing, as a new device's may, must still merge."""
    marks = flow.database.rows("SELECT time_s, tips FROM marks WHERE flow = ? ORDER BY time_s", flow.number)
    old = [tips for time_s, tips in marks if time_s <= due_s]
    ids = unpack(old[-1] if old else marks[0][1], "a mark") if marks else flow.tips().values()
    tips = list(filter(None, map(flow.position_of, ids)))
    cut = Cut(None if old else due_s * 1000, within=[tips], writes=[()])
    firsts = (first for first, _ in flow.held(flow.graph.unseen(tips)).values())
    return cut if any(old or flow.header(first).time_ms <= due_s * 1000 for first in firsts) else None


def _note_ids(host: Host, flow: OpenFlow, spans: Spans) -> list[int]:
    """Returns each author's newest nodes among these and the trimmed, which a revocation must be able to name."""
    newest: defaultdict[bytes, dict[int, int]] = defaultdict(dict)  # by author and by segment
    with host.database.lock:
        for position in sorted(flow.base.named) if flow.base else ():
            newest[flow.header(position).author][position >> 32] = position
    positions = (at for first, last in spans.values() for at in range(first, last + 1))
    while some := list(islice(positions, _NODES_AT_ONCE)):
        with host.database.write(durable=False, flows=[flow.name]):
            host.refresh(flow)
            lines = (list(line) for _, line in groupby(some, lambda at: at >> 32))
            nodes = [one for line in lines for one in flow.sealed(line[0], line[-1])]
            LateNodes(host, flow).note_trimmed(node.id for _, node in nodes)
        for position, node in nodes:
            newest[node.header.author][position >> 32] = position
    with host.database.lock:
        return [position for own in newest.values() for position in flow.graph.reduce(own.values())]
