"""Bundles in memory, and taken apart and signed again as a dishonest exporter would."""

import io

from flowstate import audit
from flowstate.proto.bundles import FrameReader, FrameWriter


def exported(export, source, *arguments, **options):
    export(source, file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def history(holder, *arguments, **options):
    return io.BytesIO(exported(audit.export_history, holder, *arguments, **options))


def checked(data, fleet):
    return audit.check(io.BytesIO(data), fleet)


def taken_apart(data, fleet):
    """The manifest, and each item as a list that starts with its tag."""
    frames = FrameReader(io.BytesIO(data).read, bytes.fromhex(fleet))
    return frames.manifest, [[int(tag), *item] for tag, item in frames.items()]


def signed_again(manifest, items, signer):
    frames = FrameWriter((file := io.BytesIO()).write, signer, manifest, None)
    for item in items:
        frames.add(*item)
    frames.finish()
    return file.getvalue()


def plain(data, fleet):
    """All that a reader could find in it, decompressed."""
    return repr(taken_apart(data, fleet)[1]).encode()
