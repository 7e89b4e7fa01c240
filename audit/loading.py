"""Importing a bundle, and enrolling a device that no network reaches."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ..edge import Replica
from ..proto.bundles import Tag
from ..proto.errors import InvalidValue, PeerError, Revoked, UsageError
from ..proto.identity import Certificate, public_key
from ..proto.invitations import check_rights
from ..proto.limits import MAX_WANTS
from ..proto.names import FLEET_FLOW
from ..proto.parcels import Parcel
from ..sync.graph.ancestry import Spans
from ..sync.history.carrying import deliver, deliver_tensors, runs_of
from ..sync.history.erasing import recovery
from ..sync.history.host import Host
from ..sync.history.open_flow import OpenFlow
from ..sync.history.shrinking.eviction import first_nodes
from ..sync.nats.address import check_url
from ..sync.storage.chunks import Held
from ..sync.storage.folder.bundle_files import File, describe
from ..sync.storage.sync_state import AggregatorState
from .checking import Bundle, check, naming_in_errors, read_key
from .exporting import Exported, Writer, store_of, write_bundle

if TYPE_CHECKING:
    from ..cloud import Aggregator


@dataclass(frozen=True)
class Loaded:
    nodes: dict[str, int]
    """For each flow of the bundle that was taken, how many of its nodes were new."""
    skipped: tuple[str, ...]
    """The flows that this device may not read, and those that the operator has deleted."""
    joined: str | None
    """The device's name, if the bundle enrolled it."""


def load(holder: Replica | Aggregator, file: File, *, fleet: str | bytes | None = None) -> Loaded:
    """Import a bundle of histories as a sync with its exporter would: all of it, or nothing.

    A device that has not joined takes only the bundle from `certify`, and must be told the `fleet`'s key.
    """
    host = store_of(holder)
    own = host.store.own_certificate()
    key = host.fleet if fleet is None else read_key(fleet, "the fleet's key")
    if key is None:
        raise UsageError("this replica has not joined a fleet: join it, or give the fleet's key with its welcome")
    if host.fleet not in (None, key):
        raise UsageError(f"this folder belongs to another fleet than {key.hex()[:12]}")
    with check(file, key) as bundle:
        if bundle.internal.welcome:
            return _join(holder, key, *bundle.internal.welcome)
        if host.fleet is None:
            raise UsageError(
                "this replica has not joined a fleet: load its welcome from `flowstate cloud certify` first"
            )
        if bundle.internal.disclosed:
            raise UsageError(f"{describe(file)} is a snapshot, which leaves history out: export it with its history")
        taken = [name for name in bundle.flows if own is None or own.may_read(name)]
        with naming_in_errors(file), host.database.write(flows=[FLEET_FLOW, *taken]):
            if FLEET_FLOW in bundle.internal.sections:
                _load_flow(bundle, host, FLEET_FLOW)
            host.refresh()
            if bundle.internal.manifest.exporter in host.trust.revoked:
                raise Revoked(f"its exporter {bundle.exporter!r} is revoked")
            taken = [name for name in taken if not _is_deleted(bundle, host, name)]
            nodes = {name: _load_flow(bundle, host, name) for name in taken}
            for name, new_nodes in nodes.items():
                if own and bundle.internal.certificate is None:
                    _acknowledge(host, bundle.internal.host.ensure(name))
                elif new_nodes and not isinstance(holder, Replica):
                    host.listener.writing(name)  # so that a running service tells the live devices
        skipped = tuple(name for name in bundle.flows if name not in nodes)
    host.cleanup.finish()
    if isinstance(holder, Replica):
        holder.internal.wrote()
    return Loaded(nodes, skipped, None)


def _is_deleted(bundle: Bundle, host: Host, name: str) -> bool:
    held = host.find(name)
    return bool(held and held.deleted) or any(
        map(host.trust.is_deleted, first_nodes(bundle.internal.host.ensure(name)))
    )


def _load_flow(bundle: Bundle, host: Host, name: str) -> int:
    source, fleet = bundle.internal.host.ensure(name), bundle.internal.manifest.fleet
    if not source.tips() and name not in bundle.internal.parts:
        return 0
    supply = partial(recovery.supply, source)
    target = host.ensure(name)
    if part := bundle.internal.parts.get(name):
        certificates = bundle.internal.host.store.certificates
        parcels = (Parcel([one.sealed for one in certificates(fleet, run.author)], [], [run]) for run in part.runs())
    else:
        parcels = (one for one in runs_of(bundle.internal.host, source, fleet, _lacking(source, target)))
    new_nodes = sum(deliver(host, fleet, name, one.runs, one.certificates, supply) for one in parcels)
    deliver_tensors(host, target, supply)
    return new_nodes


def _lacking(source: OpenFlow, target: OpenFlow) -> Spans:
    def lacks(position: int) -> bool:
        return target.position_of(source.id_of(position)) is None

    trimmed = [source.position_of(target.id_of(last)) for last in target.base.lasts.values()] if target.base else []
    return {
        number: (first + bisect_left(range(first, last), True, key=lacks), last)
        for number, (first, last) in source.graph.unseen(source.tips(), filter(None, trimmed)).items()
        if lacks(last)
    }


def _acknowledge(host: Host, exported: OpenFlow) -> None:
    """What the aggregator itself has exported, it holds."""
    if flow := host.find(exported.name):
        state, theirs = AggregatorState(host.store), filter(None, map(flow.position_of, exported.tips().values()))
        state.note_shared(flow, flow.graph.reduce([*state.shared(flow), *theirs], flow.tips()))
        after = 0
        while unsent := flow.chunks.listed(Held.UNSENT, after, MAX_WANTS):
            for _, chunk in unsent:
                if exported.chunks.has(chunk):
                    flow.chunks.move(chunk, Held.UNSENT, Held.SENT)
            after = unsent[-1][0]


def _join(holder: Replica | Aggregator, fleet: bytes, certificate: Certificate, nats: str) -> Loaded:
    if not isinstance(holder, Replica) or certificate.key != holder.host.signer.key:
        raise UsageError(f"that is the welcome of {certificate.name!r}, whose key is not this folder's")
    check_url(nats)
    own = holder.host.store.own_certificate()
    if own is None or own.serial < certificate.serial:
        holder.internal.syncer.adopt(fleet, nats, certificate)
    return Loaded({}, (), holder.name)


def certify(
    aggregator: Aggregator,
    key: str | bytes,
    name: str,
    file: File,
    *,
    allow: Iterable[str] | None = None,
    read: Iterable[str] = (),
    may_erase: bool = False,
) -> Exported:
    """Enrol the device with this public key, and write the welcome that `load` gives to it."""
    host, device = store_of(aggregator), read_key(key, "a device's key")
    if isinstance(aggregator, Replica):
        raise UsageError("only the aggregator can certify a device")
    patterns, readable = check_rights(allow, read, may_erase)
    try:
        public_key(device)
    except PeerError as error:
        raise InvalidValue(str(error)) from None
    if device == host.fleet:
        raise InvalidValue("that is the fleet's key, not a device's")

    def fill(writer: Writer) -> None:
        certificate = aggregator.internal.membership.certify(device, name, patterns, bool(may_erase), readable)
        writer.frames.add(Tag.WELCOME, certificate.sealed, aggregator.nats)

    return write_bundle(host, file, None, fill)
