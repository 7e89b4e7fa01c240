"""The bundles that retention writes before it trims, and reading a flow's history back from those or from exports."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path

from ...proto.bundles import FrameReader, FrameWriter, InvalidBundle, Manifest, Tag
from ...proto.errors import PeerError
from ...proto.identity import read_certificate
from ...proto.packing import fields
from ...proto.parcels import Parcel, Piece
from ...proto.records import chunk_id
from ...proto.versions import BUNDLES
from ...sync.graph.ancestry import GENERATION, Spans
from ...sync.history.carrying import history_items
from ...sync.history.host import Host
from ...sync.history.lines import Line
from ...sync.history.open_flow import OpenFlow
from ...sync.storage.folder.bundle_files import reading, writing
from ...sync.storage.folder.files import disk_error, flush


def folder_of(archive: Path, flow: str) -> Path:
    """A flow's name is users' text and no path, so only its plain characters are kept, as a hint."""
    return archive / f"{re.sub('[^0-9A-Za-z]+', '-', flow)[:60].strip('-') or 'flow'}-{_short_hash(flow.encode())}"


def _short_hash(data: bytes) -> str:
    return sha256(data).hexdigest()[:16]


def write_part(host: Host, flow: OpenFlow, spans: Spans, archive: Path) -> None:
    """Durably, or not at all. Writing the same nodes again, as after a crash, replaces the file."""
    fleet, folder = host.signer.key, folder_of(archive, flow.name)
    with host.database.lock:
        ends = b"".join(flow.id_of(at) for span in sorted(spans.values()) for at in span)
    lowest = min(first & GENERATION for first, _ in spans.values())
    try:
        folder.mkdir(mode=0o700, exist_ok=True)  # not the archive itself, which may be a disk that is not mounted
        flush(archive)
    except OSError as error:
        raise disk_error(error, f"create {folder}") from error
    with writing(folder / f"{lowest:010}-{_short_hash(ends)}.fsb") as write:
        time_ms = max(int(host.environment.clock() * 1000), 0)
        frames = FrameWriter(write, host.signer, Manifest(BUNDLES.newest, fleet, fleet, b"", time_ms, False), None)
        frames.add(Tag.FLOW, flow.name, "part", None, [])
        written: set[bytes] = set()  # authors and chunks
        for run, chunks in history_items(host, flow, fleet, spans):
            for certificate in () if run.author in written else host.store.certificates(fleet, run.author):
                frames.add(Tag.CERTIFICATE, certificate.sealed)
            for chunk in sorted(set(chunks) - written):
                frames.add(Tag.CHUNK, flow.chunks.get(chunk))
            written.update(chunks, [run.author])
            frames.add(Tag.RUN, run)
        frames.finish()


def bundles_in(sources: Iterable[Path], flow: str) -> list[Path]:
    """Each source is a bundle, an archive, or a folder of bundles."""
    found = []
    for source in sources:
        folder = folder_of(source, flow) if folder_of(source, flow).is_dir() else source
        found += sorted(folder.glob("*.fsb")) if folder.is_dir() else [source]
    return found


def read_history(host: Host, flow: OpenFlow, bundles: list[Path]) -> Iterator[Parcel]:
    """The runs that the flow lacks, parents first. The caller admits each before it asks for the next."""
    kept: list[bytes] = []  # until the end, or an erase node would take the chunks of later nodes for unused
    while bundles:
        unfinished, progress = list[Path](), False
        for path in bundles:
            for parcel in _parcels(host, flow, path, kept):
                if not (parents := parcel.runs[0].parents):  # an earlier flow of this name may have been deleted
                    if host.trust.is_deleted(Line.of(flow.name, parcel.runs[0], flow.chunks.join).nodes[0].id):
                        continue
                elif not all(map(flow.position_of, parents)):
                    unfinished += [path] * (path not in unfinished[-1:])
                    continue
                before = flow.tips()
                yield parcel
                progress |= flow.tips() != before
        bundles = unfinished if progress else []
    flow.chunks.release(kept)


def _parcels(host: Host, flow: OpenFlow, path: Path, kept: list[bytes]) -> Iterator[Parcel]:
    """Certificates and chunks are stored on the way."""
    fleet, is_wanted = host.signer.key, False
    try:
        with reading(path) as read:
            for tag, item in FrameReader(read, fleet).items():
                if tag is Tag.FLOW:
                    is_wanted = item[:1] == [flow.name]
                elif tag is Tag.CERTIFICATE:
                    host.store.add_certificate(read_certificate(fleet, *fields(item, "a certificate", bytes)))
                elif tag is Tag.CHUNK and is_wanted:
                    (data,) = fields(item, "a chunk", bytes)
                    kept.append(chunk := chunk_id(data))
                    flow.chunks.receive(fleet, Piece(chunk, len(data), 0, data))
                    flow.chunks.use({chunk: True}, acknowledged=True)
                elif tag is Tag.RUN and is_wanted:
                    yield Parcel.read([[], [], item])
    except (PeerError, InvalidBundle) as error:
        raise InvalidBundle(f"{path} is refused: {error}") from None
