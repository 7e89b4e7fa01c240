"""From a wish to erase, to the warrants that do it and a report of what they cover."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ....proto.values import Path
from ....proto.warrants import TRIMMED_PAST, write_warrants
from ...history.erasing.recovery import missing_parts
from ...history.host import Host
from ...history.open_flow import OpenFlow
from ...history.values import IfAbsent, Values
from ...storage.chunks import Trimmed


@dataclass(frozen=True)
class ErasedRecord:
    node: str
    """Empty, like the author, for a trimmed node that the base does not name."""
    path: Path
    """Empty for a node's metadata, and for a record that a revoked key had erased here."""
    author: str


@dataclass(frozen=True)
class Erasure:
    """What `erase` removed, or with `dry_run` would remove."""

    records: tuple[ErasedRecord, ...]
    refused: tuple[ErasedRecord, ...]
    """Records that match, but stay: others' that this device may not erase, and its own that take from those."""
    traces: bool = False
    """Whether this folder's files may still hold old copies: a reader was in the way, or it must be compacted."""
    unsearched: int = 0
    """Large values and records that could not be fetched, and a trimmed history as one. They may hold the text."""


def erasable_authors(host: Host, flow: OpenFlow) -> Callable[[bytes], bool]:
    """Tells by an author's key whether this store may erase its records."""
    certificate, own = host.store.own_certificate(), host.signer.key
    any_author = own == host.fleet or bool(certificate and certificate.may_erase(flow.name))
    return lambda author: any_author or author == own


def sign_warrants(host: Host, flow: OpenFlow, targets: Mapping[bytes, set[int]]) -> list[bytes]:
    """For these parts of these nodes."""
    certificate = host.store.own_certificate()
    shown = certificate.sealed if certificate and certificate.may_erase(flow.name) else b""
    return list(write_warrants(host.signer, shown, flow.name, targets.items()))


def plan_erasure(
    host: Host,
    source: Values,
    text: str | None,
    path: Path | set[Path] | None,
    only_missing: bool = False,
    changes_base: bool = False,
) -> tuple[Erasure, list[bytes]]:
    """With `changes_base` an aggregator's base is erased from at once, and the erase node must follow."""
    from .based import BaseErasure, Selection
    from .search import Target, locate

    flow, fetch = source.flow, source.if_absent is IfAbsent.FETCH
    may_erase = erasable_authors(host, flow)
    allowed: list[ErasedRecord] = []
    refused: list[ErasedRecord] = []
    targets: dict[bytes, set[int]] = {}
    names: dict[bytes, str] = {}
    selective = text is not None or path is not None
    if flow.incomplete and selective and fetch:
        raise flow.lacks_records(min(flow.incomplete))  # what comes back later must not escape the search
    if flow.trims and fetch and not host.is_aggregator:
        raise flow.trimmed()  # the aggregator's copy of what is trimmed here may hold it
    found = [] if only_missing else locate(source, text=text, path=path, may_erase=may_erase)
    paths = {path} if isinstance(path, tuple) else path
    base = None
    if flow.trims and not only_missing:
        base = BaseErasure(Selection(source, text, paths), [one.position for one in found])
        if host.is_aggregator:
            targets[TRIMMED_PAST] = set()  # even if the base lacks it: devices may have what was overwritten
            taken = {(one.position, part) for one in found for part in one.parts}
            edits = (one for one in base.edits if (one.position, 2 * one.number + 1) not in taken)
            found += [Target(one.position, {2 * one.number + 1}, [one.path]) for one in edits]
            allowed += (ErasedRecord(node, at, author) for node, at, author in base.records(host))
        elif base.found:
            raise Trimmed(
                f"what is to be erased lies in the trimmed history of flow {flow.name!r}. "
                "If the aggregator has trimmed it too, the operator must erase it there"
            )
    for position, parts in () if selective else missing_parts(host, flow, flow.incomplete):
        found.append(Target(position, parts, [()] * len({part // 2 for part in parts})))
    for position, parts, places, kept in found:
        node = flow.node(position)
        author = node.header.author
        if author not in names:
            names[author] = host.store.author_name(author)
        (allowed if may_erase(author) else refused).extend(
            ErasedRecord(node.id.hex(), at, names[author]) for at in places
        )
        refused += (ErasedRecord(node.id.hex(), at, names[author]) for at in kept)
        if parts and may_erase(author):
            targets.setdefault(node.id, set()).update(parts)
    unsearched = len(source.absent) + selective * len(flow.incomplete) + bool(flow.trims and not host.is_aggregator)
    erasure = Erasure(tuple(allowed), tuple(refused), unsearched=unsearched)
    warrants = sign_warrants(host, flow, targets)
    if base and changes_base and host.is_aggregator:
        base.apply(host, warrants)
    return erasure, warrants
