"""A summary of each flow of a store, and which of them hold conflicts."""

from __future__ import annotations

import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..proto.errors import FlowStateError
from ..proto.names import FLEET_FLOW, MAIN
from ..sync.flow.branch import state_id_of
from ..sync.graph.ancestry import GENERATION, size
from .models import Branch, Device, Flow, Page, Troubled, TroubledPage
from .nodes import claimed_time, set_aside
from .source import Source, version
from .text import path_text, visible

T = TypeVar("T")

_CHECKING_S = 0.3
_NAMED_PATHS = 5
_CACHED_FLOWS = 1024


def _page(items: Sequence[T], key: Callable[[T], str], after: str | None, limit: int) -> tuple[list[T], str | None]:
    """By key, so that a page neither repeats nor skips when items come and go before it."""
    ordered = sorted(items, key=key)
    start = 0 if after is None else bisect_right(ordered, after, key=key)
    return ordered[start : start + limit], key(ordered[start + limit - 1]) if start + limit < len(ordered) else None


def _device_sort_key(device: Device) -> str:
    rank = 3 if device.revoked else 0 if device.cloned else 1 if device.backlog else 2
    return f"{rank}{device.name or ''}\n{device.key}"


class Fleet:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._flows: dict[str, Flow] = {}
        self._checking = threading.Lock()
        self._checked: dict[str, tuple[object, list[Troubled]]] = {}

    def devices(self, search: str, after: str | None, limit: int) -> Page[Device]:
        wanted = search.casefold()
        found = [d for d in self._source.devices() if wanted in (d.name or "").casefold() or d.key.startswith(wanted)]
        items, following = _page(found, _device_sort_key, after, limit)
        return Page(items=items, total=len(found), next=following)

    def flows(self, search: str, after: str | None, limit: int) -> Page[Flow]:
        wanted = search.casefold()
        found = [name for name in self._source.holder.flows() if wanted in name.casefold()]
        names, following = _page(found, str, after, limit)
        deadline = time.monotonic() + _CHECKING_S
        items = [self.flow(name, check=time.monotonic() < deadline) for name in names]
        return Page(items=items, total=len(found), next=following)

    def flow(self, name: str, check: bool = True) -> Flow:
        flow = self._source.find(name)
        shown = Flow(name=name, nodes=0, set_aside=0, conflicts=None, branches=[], author=None, time=None, version="")
        try:
            with self._source.lock:
                shown.version, shown.revision = version(flow), flow.revision
                known = self._flows.get(name)
                if (
                    known
                    and known.version == shown.version
                    and (not check or (known.conflicts is not None and not known.problem))
                ):
                    return known
                if flow.evicted:
                    return shown.model_copy(update={"evicted": True})
                tips = list(flow.tips())
                shown.nodes, shown.set_aside = size(flow.held(flow.graph.unseen(tips))), size(set_aside(flow))
                for branch in flow.branches():
                    state = state_id_of(flow, flow.heads(branch))
                    shown.branches.append(Branch(name=branch, state=state, heads=state.split("+")))
                if tips:
                    newest = flow.header(max(tips, key=lambda tip: (tip & GENERATION, flow.id_of(tip))))
                    shown.author, shown.time = self._source.host.store.author_name(newest.author), claimed_time(newest)
                if check:
                    troubles = self._check(name) if len(flow.graph.unseen(tips)) > 1 else []
                    shown.conflicts = sum(one.conflicts for one in troubles)
                    for listed in shown.branches:
                        listed.conflicts = sum(one.conflicts for one in troubles if one.branch == listed.name)
                    shown.problem = next((one.problem for one in troubles if one.problem), None)
                if len(self._flows) >= _CACHED_FLOWS:
                    self._flows.clear()
                self._flows[name] = shown
        except FlowStateError as error:  # one damaged flow must not hide the rest
            shown.problem = visible(str(error))
        return shown

    def troubled(self, after: str | None, limit: int) -> TroubledPage:
        """A conflict is known only by merging, so each call checks the flows that changed, for a bounded time."""
        with self._checking:
            marks = self._forked()
            self._checked = {name: found for name, found in self._checked.items() if name in marks}
            stale = [name for name, mark in marks.items() if self._checked.get(name, (None,))[0] != mark]
            # Those checked longest ago go first, so that busy flows cannot starve the others.
            turn = {name: number for number, name in enumerate(self._checked)}
            stale.sort(key=lambda name: -turn.get(name, -1))
            deadline = time.monotonic() + _CHECKING_S
            while stale:
                self._checked.pop(name := stale.pop(), None)
                troubles = self._check(name)
                # A problem may pass with no new node, as when a tensor arrives.
                self._checked[name] = None if any(one.problem for one in troubles) else marks[name], troubles
                if time.monotonic() >= deadline:
                    break
            unchecked = sum(self._checked.get(name, ("new",))[0] is not None for name in stale)
            found = [one for _, troubles in self._checked.values() for one in troubles]
        items, following = _page(found, lambda one: f"{one.flow}\n{one.branch}", after, limit)
        conflicts = sum(one.conflicts for one in found)
        return TroubledPage(items=items, total=len(found), next=following, conflicts=conflicts, unchecked=unchecked)

    def _forked(self) -> dict[str, object]:
        """The flows that are more than one unbranched line, each with a version that changes when its states do."""
        sql = """SELECT name, revision, position, branch FROM flows JOIN heads ON flow = flows.id
                 WHERE flows.id IN (SELECT flow FROM segments GROUP BY flow HAVING count(*) > 1)
                 AND name != ? AND evicted IS NULL ORDER BY position"""
        marks: dict[str, list[object]] = {}
        for name, revision, *head in self._source.host.database.rows(sql, FLEET_FLOW):
            marks.setdefault(name, [revision]).append(head)
        return dict(marks)

    def _check(self, name: str) -> list[Troubled]:
        found = []
        try:
            branches = self._source.reader(name).branches()
        except FlowStateError:
            branches = [MAIN]  # reading it below names the cause
        for branch in branches:
            one = Troubled(flow=name, branch=branch, conflicts=0, paths=[], authors=[])
            try:
                conflicts = self._source.reader(name, branch).get().conflicts
                one.conflicts, one.paths = len(conflicts), [path_text(path) for path in list(conflicts)[:_NAMED_PATHS]]
                one.authors = sorted({side.author for sides in conflicts.values() for side in sides})
            except FlowStateError as error:
                one.problem = visible(str(error))
            if one.conflicts or one.problem:
                found.append(one)
        return found
