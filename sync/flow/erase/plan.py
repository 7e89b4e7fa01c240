"""From a wish to erase, to the warrants that do it and a report of what they cover."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ....proto.values import Path
from ....proto.warrants import write_warrants
from ...history.host import Host
from ...history.open_flow import OpenFlow
from ...history.recovery import missing_parts
from ...history.values import IfAbsent, Values


@dataclass(frozen=True)
class ErasedRecord:
    node: str
    path: Path
    """Empty for a node's metadata, and for a record that a revoked key had erased here."""
    author: str


@dataclass(frozen=True)
class Erasure:
    """What `erase` removed, or with `dry_run` would remove."""

    records: tuple[ErasedRecord, ...]
    refused: tuple[ErasedRecord, ...]
    """Records that match, but that others wrote and this device may not erase."""
    traces: bool = False
    """Whether this folder's files may still hold old copies: a reader was in the way, or it must be compacted."""
    unsearched: int = 0
    """Large values and records that are not here and could not be fetched. They may hold the text."""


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
    host: Host, source: Values, text: str | None, path: Path | set[Path] | None, only_missing: bool = False
) -> tuple[Erasure, list[bytes]]:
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
    found = [] if only_missing else locate(source, text=text, path=path, may_erase=may_erase)
    for position, parts in () if selective else missing_parts(host, flow, flow.incomplete):
        found.append(Target(position, parts, [()] * len({part // 2 for part in parts})))
    for position, parts, paths in found:
        node = flow.node(position)
        author = node.header.author
        if author not in names:
            names[author] = host.store.author_name(author)
        (allowed if may_erase(author) else refused).extend(
            ErasedRecord(node.id.hex(), at, names[author]) for at in paths
        )
        if may_erase(author):
            targets.setdefault(node.id, set()).update(parts)
    erasure = Erasure(tuple(allowed), tuple(refused), unsearched=len(source.absent) + selective * len(flow.incomplete))
    return erasure, sign_warrants(host, flow, targets)
