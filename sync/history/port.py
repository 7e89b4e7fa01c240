"""`SyncPort`: all that the protocol may ask of a replica's storage.

Every call takes the lock and opens the transactions that it needs. Flows go by name and nodes by id, so what the
protocol holds between two calls stays valid, whatever is written, erased or evicted meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ...proto.errors import Corrupted, Evicted, FlowStateError, PeerError, UsageError
from ...proto.identity import RECEIPT, Certificate, check_signature, flow_digest
from ...proto.limits import MAX_SYNC_TIPS
from ...proto.message_bodies import DeviceReport, FlowRequest, Page
from ...proto.names import FLEET_FLOW, matches
from ...proto.parcels import Want
from ..graph.ancestry import GENERATION, sample, spans_after
from ..storage import relayed, sync_state
from . import device_report
from .admission import Arrival, accept
from .bases.port import BasePort, Wish
from .chunk_port import ChunkPort
from .host import Host
from .open_flow import OpenFlow
from .parcels import (
    NODE_OVERHEAD_BYTES,
    PACKED_NODES,
    WHOLE_MESSAGE_BYTES,
    Offer,
    Packer,
    offer_nodes,
    offer_pieces,
    page_of,
)
from .shrinking.eviction import drop_relayed
from .shrinking.removal import kept_error

__all__ = [
    "NODE_OVERHEAD_BYTES",
    "PACKED_NODES",
    "WHOLE_MESSAGE_BYTES",
    "Arrival",
    "Confirmation",
    "FlowOffer",
    "Offer",
    "SyncPort",
    "Wish",
]

_FEW_NODES = 16
"""Up to so many are looked up one by one. More are mostly tips, which one query gives."""


class Confirmation(NamedTuple):
    """What a reply showed about one flow."""

    flow: str
    nodes: list[bytes]
    """The other side holds these and their ancestors."""
    witnesses: list[bytes]
    """Nodes that were here during the exchange. If one is gone, the flow was evicted since."""
    lost: bool
    """Whether the other side lacks nodes that it had confirmed."""
    receipt: bytes
    receipt_in_doubt: bool
    """Whether it may cover nodes that did not arrive, and so must be checked before it is kept."""
    adds: bool = False
    """Whether what other replies showed still holds."""


class FlowOffer(NamedTuple):
    """What an asker lacks of one flow."""

    known: list[bool]
    offer: Offer
    lacking: int = 0
    tips: Collection[bytes] = ()
    """The flow's, if the offer reaches them all."""
    withheld: bool = False
    rest: Page | None = None
    """What follows the offer, if a page was asked for."""


class SyncPort:
    """For one conversation. On a device that is with the aggregator, unless it is `with_peer`."""

    def __init__(self, host: Host, fleet: bytes, with_peer: bool = False) -> None:
        self._host, self._database = host, host.database
        self._other = sync_state.PeerState(host.store) if with_peer else sync_state.AggregatorState(host.store)
        self._packer = Packer(host, fleet)
        self.signer, self.fleet = host.signer, fleet
        self.confirms = not with_peer
        """Whether the other side's word that it holds something lets this side drop it."""
        self.chunks = ChunkPort(host, self._other, self.confirms)
        self.bases = BasePort(host)
        self.follows = sync_state.FollowTables(host.database)

    def for_peer(self) -> SyncPort:
        return SyncPort(self._host, self.fleet, with_peer=True)

    # The replica as a whole.

    def refresh(self) -> None:
        """Notice the revocations that other processes have stored."""
        with self._database.lock:
            self._host.refresh()

    def foreign_commits(self) -> object:
        """It changes when another process commits."""
        return self._database.foreign_commits()

    @property
    def revocations(self) -> bytes:
        """Their digest."""
        return self._host.trust.digest

    def is_revoked(self, key: bytes) -> bool:
        return key in self._host.trust.revoked

    def add_certificate(self, certificate: Certificate) -> None:
        self._host.store.add_certificate(certificate)

    def finish_erasure(self) -> None:
        """Must follow `admit`."""
        self._host.cleanup.finish()

    def known_scope(self) -> tuple[bytes, int]:
        """The scope that the other side knows, and the number of the last follow in it."""
        scope, last_follow, *removals = (self._host.store.setting("scope") if self.confirms else None) or (b"", 0)
        return (scope, last_follow) if sum(removals) == self.follows.removals() else (b"", 0)

    def note_scope(self, scope: bytes, last_follow: int, removals: int) -> None:
        if self.confirms:
            self._host.store.set_setting("scope", (scope, last_follow, removals), durable=False)

    def report(self, has_sent: bool, random: Callable[[int], bytes]) -> DeviceReport:
        return device_report.make_report(self._host, has_sent, random)

    def report_seen(self, report: DeviceReport, cloned: bool) -> None:
        device_report.report_seen(self._host, report, cloned)

    # Which flows there are, and which differ.

    def exists(self, name: str) -> bool:
        return self._host.find(name) is not None

    def is_wanted(self, name: str) -> bool:
        """Whether this side syncs the flow. A device's sessions may still hear of one that it has left."""
        if flow := self._host.find(name):
            return not flow.deleted
        return self._host.is_aggregator or self.is_followed(name)

    def why_kept(self, name: str) -> FlowStateError | None:
        """For a deleted flow that stays for its unacknowledged work."""
        return kept_error(name) if (flow := self._host.find(name)) and flow.deleted else None

    def has_nodes(self, name: str) -> bool:
        with self._database.lock:
            return bool((flow := self._host.find(name)) and flow.tips())

    def is_evicted(self, name: str) -> bool:
        """True until all of it is back."""
        return bool((flow := self._host.find(name)) and flow.evicted)

    def summaries(self, names: Collection[str], prefixes: Iterable[str]) -> dict[str, tuple[bytes, int]]:
        """For each flow with such a name or prefix: the digest of its tips, and the hash of its missing chunks."""
        return {name: (one.digest, one.lacking) for name, one in self._host.store.summaries(names, prefixes).items()}

    def expected_summaries(self) -> dict[str, tuple[bytes, int]]:
        """What the other side's `summaries` would be if nothing were left to move."""
        found = {
            name: (one.digest, self._other.audited(name, one)) for name, one in self._host.store.summaries().items()
        }
        for name, eviction in sync_state.evictions(self._database).items() if self.confirms else ():
            if eviction.digest:
                found.setdefault(name, (eviction.digest, 0))
        hidden = relayed.relayed_names(self._database)  # they are in no scope, and so would always differ
        found = {name: summary for name, summary in found.items() if name not in hidden}
        for name, dropped in sync_state.dropped_flows(self._database).items() if self.confirms else ():
            if dropped.digest:
                found.setdefault(name, (dropped.digest, 0))
        return found

    def note_digests(self, theirs: dict[str, bytes]) -> None:
        """An evicted or dropped flow stays away however it changes, and must not look different in every round."""
        evictions = sync_state.evictions(self._database) if theirs and self.confirms else {}
        if changed := [name for name in evictions if name in theirs]:
            with self._database.write(durable=False):
                for name in changed:
                    sync_state.update_eviction(self._database, name, evictions[name]._replace(digest=theirs[name]))
        if theirs and self.confirms and any(sync_state.is_dropped(self._database, name) for name in theirs):
            with self._database.write(durable=False):
                for name, dropped in sync_state.dropped_flows(self._database).items():
                    if name in theirs:
                        sync_state.note_dropped(self._database, name, dropped._replace(digest=theirs[name]))

    def unsent(self) -> list[str]:
        """The flows with a node that the other side is not known to hold."""
        return self._other.unsent()

    def unacknowledged_tips(self) -> set[tuple[str, bytes]]:
        """By the aggregator, each with its flow."""
        return {(name, node) for name, _, node in sync_state.unsent_tips(self._database)}

    # Asking.

    def shared(self, name: str) -> list[bytes] | None:
        """The tips of what both sides are believed to hold. None if there is no such flow here."""
        with self._database.lock:
            if (flow := self._host.find(name)) is None:
                return None
            shared = sorted(self._other.shared(flow))
            tips = flow.tips() if len(shared) > _FEW_NODES else {}
            return [tips.get(position) or flow.id_of(position) for position in shared]

    def sample(self, name: str) -> list[bytes]:
        """Nodes at growing distances below the tips, by which to find a common past."""
        with self._database.lock:
            flow = self._host.existing(name)
            graph, base = flow.graph, flow.base
            found = [at for at in sample(graph, tuple(flow.tips())) if not flow.is_trimmed(at)]
            ends = graph.reduce(base.lasts.values())[:_FEW_NODES] if base else ()
            return list(map(flow.id_of, [*ends, *found]))[:MAX_SYNC_TIPS]

    def lacks_trimmed(self, name: str) -> bool:
        """Whether the other side is believed to lack nodes that are no longer here."""
        with self._database.lock:
            flow = self._host.find(name)
            return bool(
                flow
                and flow.trims
                and flow.graph.is_contracted(flow.graph.unseen(flow.tips(), self._other.shared(flow)))
            )

    def newest(self, name: str, nodes: Collection[bytes], most: int) -> list[bytes]:
        with self._database.lock:
            held = _locate(self._host.existing(name), nodes)
            return [held[position] for position in sorted(sorted(held, key=GENERATION.__and__)[-most:])]

    def includes(self, name: str, nodes: Collection[bytes], others: Collection[bytes]) -> bool:
        """Whether all of `others` are among `nodes` and their ancestors."""
        with self._database.lock:
            flow = self._host.existing(name)
            return flow.graph.includes(_locate(flow, nodes), _locate(flow, others))

    def unshared(self, name: str, nodes: Collection[bytes]) -> list[bytes]:
        """Those of `nodes` that one of the two sides is not known to hold."""
        with self._database.lock:
            if (flow := self._host.find(name)) is None:
                return list(nodes)
            shared = self._other.shared(flow)
            held = {node for at, node in _locate(flow, nodes).items() if flow.graph.includes(shared, [at])}
            return [node for node in nodes if node not in held]

    def tips(self, name: str) -> list[bytes]:
        with self._database.lock:
            return list(flow.tips().values()) if (flow := self._host.find(name)) else []

    def tips_among(self, name: str, nodes: list[bytes]) -> list[bytes]:
        """Those of `nodes` that are no ancestor of another."""
        if len(nodes) == 1:
            return nodes
        with self._database.lock:
            held = _locate(flow := self._host.existing(name), nodes)
            return [held[position] for position in flow.graph.reduce(held, flow.tips())]

    def offer_unshared(self, name: str, room_bytes: int, sent: Collection[bytes] = ()) -> Offer:
        """The first nodes that fit, beyond `shared` and beyond those `sent`."""
        with self._database.lock:
            flow = self._host.existing(name)
            spans = flow.graph.unseen(flow.tips(), [*self._other.shared(flow), *_locate(flow, sent)])
            if flow.graph.is_contracted(spans):
                raise _unsendable(name, self.confirms)
            return self._packer.offer(flow, spans, room_bytes)

    def offer_pieces(self, name: str, wants: Sequence[Want], room_bytes: int) -> Offer:
        with self._database.lock:
            return offer_pieces(self._host.existing(name), wants, room_bytes)

    def admit(self, sender: bytes, arrivals: Sequence[Arrival]) -> None:
        """Commit what is sound, and note in each arrival what came of it."""
        accept(self._host, self.fleet, sender, arrivals, self.is_wanted)
        for one in () if self.confirms else arrivals:
            is_left_out = len(one.ends) < len(one.parcel.runs) and not one.wants
            if is_left_out and isinstance(one.error, Evicted | None) and self.bases.has_base(one.flow):
                self.bases.wish(one.flow, Wish(is_held_back=True, is_optional=True))  # a peer has no base to give

    def confirm(self, confirmations: Iterable[Confirmation]) -> dict[str, FlowStateError | None]:
        """In one commit. Returns the flows for which nothing was noted: with the error, or None if it was evicted."""
        skipped: dict[str, FlowStateError | None] = {}
        with self._database.write(durable=False):
            for one in confirmations:
                try:
                    if (flow := self._host.find(one.flow)) and not self._confirm(flow, one):
                        skipped[one.flow] = None
                except (PeerError, UsageError, Corrupted) as error:
                    skipped[one.flow] = error
        return skipped

    def _confirm(self, flow: OpenFlow, one: Confirmation) -> bool:
        # An eviction raises the revision, but so does an erasure.
        if flow.revision and len(_locate(flow, one.witnesses)) < len(set(one.witnesses)):
            return False
        tips, receipt = flow.tips(), one.receipt
        before = self._other.shared(flow) if one.adds else ()
        shared = flow.graph.reduce([*before, *_locate(flow, one.nodes, tips)], tips)
        if receipt and one.receipt_in_doubt:
            try:
                digest = flow_digest(flow.name, map(flow.id_of, shared))
                check_signature(self.fleet, receipt, RECEIPT, digest, "a receipt")
            except PeerError:
                receipt = b""
        self._other.note_shared(flow, shared, receipt)
        if one.lost and self.confirms:
            flow.chunks.doubt()
        return True

    def set_shared(self, name: str, nodes: Collection[bytes], *, add: bool = False) -> int:
        """The other side holds these nodes, and unless they `add`, perhaps no more. Returns the number of tips."""
        with self._database.write(durable=False):
            flow = self._host.existing(name)
            tips = flow.tips()
            if not (add and flow.evicted):
                positions = [*(self._other.shared(flow) if add else ()), *_locate(flow, nodes, tips)]
                self._other.note_shared(flow, flow.graph.reduce(positions, tips))
            return len(tips)

    # Answering.

    def offer(self, request: FlowRequest, arrival: Arrival, room_bytes: int, withhold: bool) -> FlowOffer:
        """The pieces that the asker wants, or else the first nodes that it lacks. `arrival` is what it has sent."""
        named = request.shared + request.hints
        with self._database.lock:
            if (flow := self._host.find(request.flow)) is None or flow.deleted:
                return FlowOffer([False] * len(named), Offer())
            positions = list(map(flow.position_of, named))
            nothing = FlowOffer([at is not None for at in positions], Offer(more=True), flow.chunks.lacking())
            if not request.pulls or not all(positions[: len(request.shared)]) or room_bytes <= 0:
                return nothing
            if not withhold and (pieces := offer_pieces(flow, request.wants, room_bytes)).size_bytes:
                return nothing._replace(offer=pieces)
            tips = flow.tips()
            spans = flow.graph.unseen(tips, [*filter(None, positions), *_locate(flow, arrival.ends, tips)])
            if request.after and (reached := flow.position_of(request.after)):
                spans = spans_after(flow.graph, spans, reached)
            if withhold and spans:
                return nothing._replace(withheld=True)
            if request.page:
                part, before = page_of(flow, spans, request.page)
                offer = self._packer.offer(flow, part, room_bytes)
                reached = before + sum(len(run.steps) for run in offer.parcel.runs)
                rest = Page(reached, sum(last - first + 1 for first, last in spans.values()))
                offer.more = reached < rest.end
                return nothing._replace(offer=offer, tips=() if offer.more else tips.values(), rest=rest)
            offer = self._packer.offer(flow, spans, room_bytes)
            return nothing._replace(offer=offer, tips=() if offer.more else tips.values())

    def offer_arrived(self, arrival: Arrival, room_bytes: int) -> Offer | None:
        """Its nodes as they are stored, since an erasure may have overtaken what was sent."""
        with self._database.lock, suppress(FlowStateError):  # whoever asks for them is told of the error
            flow = self._host.existing(arrival.flow)
            spans = flow.graph.unseen(_locate(flow, arrival.ends), _locate(flow, arrival.parcel.runs[0].parents))
            return offer_nodes(self._host, flow, self.fleet, spans, room_bytes)
        return None

    # The flows that a hub holds only for its guests.

    def is_relayed(self, name: str) -> bool:
        return relayed.is_relayed(self._database, name)

    def relayed_flows(self) -> list[str]:
        return relayed.held_for_others(self._database)

    def is_followed(self, name: str) -> bool:
        if self.exists(name):
            return name == FLEET_FLOW or not self.is_relayed(name)
        if name == FLEET_FLOW:
            return True
        return matches(name, self.follows.own_patterns()) and not sync_state.is_dropped(self._database, name)

    def start_relaying(self, name: str) -> None:
        if not self.exists(name):
            with self._database.write(durable=False):
                if not self.is_followed(name):  # another process may just have opened it
                    relayed.mark_relayed(self._database, name)
                    self._host.ensure(name)

    def drop_relayed(self, name: str) -> None:
        drop_relayed(self._host, name)

    def is_short_of_space(self) -> bool:
        return bool((space := self._database.space()) and space.is_crowded)


def _unsendable(name: str, to_aggregator: bool) -> Evicted:
    if not to_aggregator:
        return Evicted(f"the peer lacks history of flow {name!r} that is no longer kept here")
    return Evicted(
        f"the aggregator has lost history of flow {name!r} that this device has trimmed, and refuses what follows: "
        "sync a device that has it, or copy the present to a new flow and `flowstate drop --discard` this one"
    )


def _locate(flow: OpenFlow, nodes: Collection[bytes], tips: dict[int, bytes] | None = None) -> dict[int, bytes]:
    """The position and id of each of `nodes` that is here."""
    if tips is None:
        tips = flow.tips() if len(nodes) > _FEW_NODES else {}
    if flow.evicted and not flow.tips():
        return {}  # its rows are deleted a few at a time, and those that are left are in no graph
    tip_at = {node: position for position, node in tips.items()}
    return {position: node for node in nodes if (position := tip_at.get(node) or flow.position_of(node))}
