"""A flow's graph as JSON, for other tools. It carries no proofs."""

from __future__ import annotations

import json
from functools import partial
from importlib.resources import files
from typing import Any

from ..proto.errors import StorageError
from ..sync.flow.reader import FlowReader
from ..sync.storage.folder.bundle_files import File, writing
from .exporting import open_state
from .signed_nodes import describe, node_to_json, read_records


def graph_schema() -> dict[str, Any]:
    """The JSON Schema of what `export_json` writes."""
    schema: dict[str, Any] = json.loads(files(__package__).joinpath("graph.schema.json").read_bytes())
    return schema


def export_json(flow: FlowReader, file: File, state_id: str | None = None) -> int:
    """Every kept node of every branch, or those of one state: parents first, one to a line. Returns their number."""
    host, stored, heads = open_state(flow, state_id)
    lock, revision, count = host.database.lock, stored.revision, 0
    with lock:
        named = {one: stored.heads(one) for one in stored.branches()} if state_id is None else {flow.branch_name: heads}
        spans = stored.graph.in_order(stored.held(stored.graph.unseen(stored.tips() if state_id is None else heads)))
        ids = {branch: sorted(stored.id_of(head).hex() for head in some) for branch, some in named.items()}

    def large(reference: bytes, unreadable: Any) -> Any:
        return flow.internal.fetching(partial(stored.large, reference, unreadable))

    with writing(file) as write:
        start = {"format": "flowstate-graph", "version": 1, "flow": flow.name, "heads": ids}
        write(_dumps(start)[:-1] + b', "nodes": [')
        for position in (at for first, last in spans for at in range(first, last + 1)):
            with lock:
                node = stored.node(position)
                body, key = stored.readable(node)[0], node.header.author
                author, revoked = host.store.author_name(key), not host.trust.covers(stored, position, key)
            shown = describe(node.id, node.header, author, revoked, read_records(body, large))
            write((b",\n" if count else b"\n") + _dumps(node_to_json(shown)))
            count += 1
        write(b"\n]}\n")
        with lock:
            host.refresh(stored)
        if stored.revision != revision:
            raise StorageError(f"an erasure changed flow {flow.name!r} while it was exported: try again")
    return count


def _dumps(document: Any) -> bytes:
    return json.dumps(document, allow_nan=False).replace("\x7f", "\\u007f").encode()
