"""A bundle's bytes: a manifest, then items in frames. docs/format.md describes them.

Each frame is signed together with all that came before it, so nothing unverified is decompressed, and no
byte can change unnoticed. The last item says that it is the last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import IntEnum
from hashlib import sha256
from typing import Any, NamedTuple

from .errors import LimitExceeded, MalformedMessage, UsageError
from .identity import SIGNATURE_BYTES, Signer, check_signature, read_certificate
from .packing import compress, decompress, fields, pack, unpack
from .versions import BUNDLES

MAGIC = b"flowstate bundle\x00"
"""A bundle's first bytes, and the domain of its signatures."""
MAX_FRAME_BYTES = 1 << 20
"""As stored, and again after decompression."""
MAX_CHOSEN_PATHS = 64
MAX_CHOSEN_NODES = 1000
_FULL_FRAME_BYTES = 256 << 10


class InvalidBundle(UsageError):
    """A bundle that is damaged, forged, or for another fleet. Nothing of it was shown or imported."""


class Tag(IntEnum):
    END = 0
    CERTIFICATE = 1
    FLOW = 2
    CHUNK = 3
    RUN = 4
    NODE = 5
    WELCOME = 6


class Manifest(NamedTuple):
    version: int
    fleet: bytes
    exporter: bytes
    certificate: bytes
    """The exporter's. Empty if it signs with the fleet key."""
    time_ms: int
    alone: bool
    """The exporter has joined no fleet, and its own key stands in for the fleet's."""


class FrameWriter:
    def __init__(
        self, write: Callable[[bytes], object], signer: Signer, manifest: Manifest, max_bytes: int | None
    ) -> None:
        self.size_bytes = 0
        self._write, self._signer, self._max_bytes = write, signer, max_bytes
        self._hash = sha256()
        self._items: list[list[Any]] = []
        self._waiting_bytes = 0
        self._put(MAGIC)
        self._frame(pack(manifest))

    def add(self, tag: Tag, *parts: Any) -> None:
        item = [int(tag), *parts]
        size_bytes = len(pack(item))
        if size_bytes > MAX_FRAME_BYTES - 16:
            raise LimitExceeded(f"one item of a bundle takes {size_bytes} bytes; the limit is {MAX_FRAME_BYTES}")
        if self._waiting_bytes + size_bytes > _FULL_FRAME_BYTES:
            self._flush()
        self._items.append(item)
        self._waiting_bytes += size_bytes

    def finish(self) -> None:
        self.add(Tag.END)
        self._flush()

    def _flush(self) -> None:
        if self._items:
            self._frame(compress(pack(self._items)))
        self._items, self._waiting_bytes = [], 0

    def _frame(self, data: bytes) -> None:
        self._put(len(data).to_bytes(4, "big") + data)
        self._put(self._signer.sign(MAGIC, self._hash.digest()))

    def _put(self, data: bytes) -> None:
        self.size_bytes += len(data)
        if self._max_bytes is not None and self.size_bytes > self._max_bytes:
            raise LimitExceeded(f"the bundle takes more than {self._max_bytes:,} bytes")
        self._hash.update(data)
        self._write(data)


class FrameReader:
    """Raises InvalidBundle, or a PeerError that names what is wrong."""

    def __init__(self, read: Callable[[int], bytes], fleet: bytes) -> None:
        self._read = read
        if read(len(MAGIC)) != MAGIC:
            raise InvalidBundle("it does not start like a bundle from `flowstate export`")
        self._hash = sha256(MAGIC)
        self._offset = len(MAGIC)
        data, digest, signature = self._frame()
        item = unpack(data, "the manifest")
        self.manifest = manifest = Manifest(*fields(item, "the manifest", int, bytes, bytes, bytes, int, bool))
        check_signature(manifest.exporter, signature, MAGIC, digest, "the manifest")
        if manifest.fleet != fleet:
            # Not the whole key: one that is pasted from here would make the check worthless.
            raise InvalidBundle(f"it is from the fleet {manifest.fleet.hex()[:12]}, not from {fleet.hex()[:12]}")
        self.certificate = None if manifest.exporter == fleet else read_certificate(fleet, manifest.certificate)
        if self.certificate and (self.certificate.key != manifest.exporter or manifest.alone):
            raise InvalidBundle("it was not signed by a member of the fleet")
        BUNDLES.check(manifest.version, "the bundle")

    def items(self) -> Iterator[tuple[Tag, list[Any]]]:
        while True:
            what = f"the frame at byte {self._offset:,}"
            data, digest, signature = self._frame()
            check_signature(self.manifest.exporter, signature, MAGIC, digest, what)
            items = unpack(decompress(data, MAX_FRAME_BYTES, what), what)
            if type(items) is not list:
                raise MalformedMessage(f"{what} is not an array")
            for number, item in enumerate(items, 1):
                if type(item) is not list or not item or type(item[0]) is not int or not 0 <= item[0] < len(Tag):
                    raise MalformedMessage(f"{what} holds an unknown item")
                if item[0] != Tag.END:
                    yield Tag(item[0]), item[1:]
                elif item[1:] or number < len(items) or self._read(1):
                    raise InvalidBundle("it goes on after its end")
                else:
                    return

    def _frame(self) -> tuple[bytes, bytes, bytes]:
        """Its content, the hash that it signs, and its signature."""
        size_bytes = int.from_bytes(self._take(4), "big")
        if size_bytes > MAX_FRAME_BYTES:
            raise InvalidBundle(f"the frame at byte {self._offset - 4:,} claims more than {MAX_FRAME_BYTES:,} bytes")
        data = self._take(size_bytes)
        return data, self._hash.digest(), self._take(SIGNATURE_BYTES)

    def _take(self, size_bytes: int) -> bytes:
        data = self._read(size_bytes)
        self._offset += len(data)
        if len(data) < size_bytes:
            raise InvalidBundle(f"it is cut short, after {self._offset:,} bytes")
        self._hash.update(data)
        return data
