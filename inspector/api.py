"""The routes under /api. A flow's name is a query parameter, since it may hold slashes and dots."""

from collections.abc import Iterator
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any, BinaryIO, cast

from fastapi import APIRouter, Depends, Query
from fastapi.responses import Response, StreamingResponse

from ..audit import export_state
from ..memory.context.builder import MIN_BUDGET
from ..sync.document.json_form import to_json
from ..sync.flow.reader import FlowReader
from ..sync.flow.threads.view import open_state, root_for
from ..sync.graph.ancestry import GENERATION
from . import conflicts, differences, history, models, nodes, threads
from .fleet import Fleet
from .memories import Memories
from .previews import PAGE_ENTRIES, Previewer, descend, exact
from .replies import ExactJSON
from .source import Source
from .text import read_path

MAX_PAGE = 500
MAX_SNAPSHOT_BYTES = 1 << 30
_SNAPSHOT_IN_MEMORY_BYTES = 64 << 20
_BINARY = "application/octet-stream"

Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Start = Annotated[int, Query(ge=0, le=1 << 40, description="How many to skip: an earlier page's `next`")]
After = Annotated[str | None, Query(description="An earlier page's `next`")]
Search = Annotated[str, Query(max_length=256, description="Part of a name, in any case")]
StateId = Annotated[str | None, Query(description="By default the branch's present")]
At = Annotated[str, Query(description='`hotel.id`, or a JSON array such as `["poses", 3]`. By default the whole')]
Generation = Annotated[int, Query(ge=0, le=GENERATION)]


def routes(source: Source) -> APIRouter:
    api, fleet, memories = APIRouter(), Fleet(source), Memories()

    def open_flow(flow: str, branch: str = "main") -> FlowReader:
        return source.reader(flow, branch)

    flow_parameter = Depends(open_flow)

    @api.get("/fleet", tags=["fleet"])
    def get_fleet() -> models.Overview:
        """Whose folder this is."""
        return source.overview()

    @api.get("/devices", tags=["fleet"])
    def list_devices(search: Search = "", after: After = None, limit: Limit = 100) -> models.Page[models.Device]:
        """Cloned devices first, then those with a backlog, and revoked ones last. A device lists only itself."""
        return fleet.devices(search, after, limit)

    @api.get("/flows", tags=["fleet"])
    def list_flows(search: Search = "", after: After = None, limit: Limit = 100) -> models.Page[models.Flow]:
        """By name."""
        return fleet.flows(search, after, limit)

    @api.get("/fleet/conflicts", tags=["fleet"])
    def list_troubled_flows(after: After = None, limit: Limit = 100) -> models.TroubledPage:
        """The branches, of all flows, that hold conflicts. Ask again until `unchecked` is 0."""
        return fleet.troubled(after, limit)

    @api.get("/flow", tags=["history"])
    def get_flow(flow: str) -> models.Flow:
        """One flow's branches and heads."""
        return fleet.flow(flow)

    @api.get("/graph", tags=["history"])
    def get_graph(
        flow: str,
        start: Start = 0,
        limit: Limit = 100,
        find: Annotated[str | None, Query(description="Return the page that has this node")] = None,
        fold: Annotated[bool, Query(description="Leave out the plain steps between checkpoints")] = False,
        unfold: Annotated[tuple[str, ...], Query(max_length=64, description="But not those around these nodes")] = (),
    ) -> models.Graph:
        """The nodes of all branches by generation, newest first, with their lanes and the lines between them."""
        return history.graph(source, source.reader(flow), start, limit, find, unfold if fold else None)

    @api.get("/nodes/{node}", tags=["history"])
    def get_node(flow: str, node: str) -> models.NodeDetail:
        """One node, with its signature checked now. Six digits of its id are enough while they are unique."""
        return nodes.detail(source, source.reader(flow), node)

    @api.get("/nodes/{node}/records", tags=["history"])
    def list_records(flow: str, node: str, start: Start = 0, limit: Limit = nodes.PAGE_RECORDS) -> models.Records:
        """What a node wrote."""
        return nodes.records(source.reader(flow), node, start, limit)

    @api.get("/nodes/{node}/value", tags=["history"])
    def get_record_value(
        flow: str, node: str, record: Annotated[int | None, Query(ge=0)] = None, path: At = "", start: Start = 0
    ) -> models.Value:
        """Part of one record's value, or without `record` of the node's metadata."""
        return _part(nodes.record_value(source.reader(flow), node, record), path, start)

    @api.get("/state", tags=["states"])
    def get_state(
        reader: FlowReader = flow_parameter,
        state: StateId = None,
        path: At = "",
        start: Start = 0,
        limit: Limit = PAGE_ENTRIES,
    ) -> models.Value:
        """A preview of a state, or of part of it."""
        (found, thread), keys = open_state(reader, state), read_path(path)
        value = descend(root_for(keys, found, thread), keys)
        return Previewer(set(found.internal.conflicts(fetch=False))).page(value, keys, start, limit)

    @api.get("/state/exact", tags=["states"])
    def get_exact_value(reader: FlowReader = flow_parameter, state: StateId = None, path: At = "") -> ExactJSON:
        """A state, or part of it, whole and exact, as `flowstate show --json` writes values."""
        keys = read_path(path)
        value = descend(root_for(keys, *open_state(reader, state)), keys)
        return ExactJSON(to_json(exact(value)))

    @api.get("/diff", tags=["states"])
    def get_diff(
        before: str, reader: FlowReader = flow_parameter, after: StateId = None, start: Start = 0, limit: Limit = 50
    ) -> models.Diff:
        """The paths whose values differ between two states."""
        return differences.diff(reader, before, after, start, limit)

    @api.get("/series", tags=["states"])
    def get_series(
        flow: str, path: At, first: Generation = 0, last: Generation = GENERATION, limit: Limit = 150
    ) -> models.Series:
        """A number after each node of the generations from `first` to `last`, or after an even sample of them."""
        return history.series(source, source.reader(flow), path, first, last, limit)

    @api.get("/memory", tags=["states"])
    def get_memory_tree(
        reader: FlowReader = flow_parameter,
        state: StateId = None,
        key: str | None = None,
        start: Annotated[int | None, Query(ge=0, description="By default the last page")] = None,
        limit: Limit = 100,
    ) -> models.MemoryTree:
        """The steps of an agent's memory under their subgoals, or the messages of a LangGraph thread, oldest first."""
        found, thread = open_state(reader, state)
        if thread:
            return threads.conversation(thread, key, start, limit)
        return memories.tree(reader, found, key, start, limit)

    @api.get("/context", tags=["states"])
    def get_context(
        reader: FlowReader = flow_parameter,
        state: StateId = None,
        key: str | None = None,
        budget: Annotated[int, Query(ge=MIN_BUDGET, le=1_000_000)] = 2000,
    ) -> models.Context:
        """What `Memory.context(budget)` gives at a state, with the default estimate of tokens."""
        return memories.context(reader, reader.get(state), key, budget)

    @api.get("/snapshot", tags=["states"], response_class=Response, responses={200: {"content": {_BINARY: {}}}})
    def download_snapshot(reader: FlowReader = flow_parameter, state: StateId = None) -> Response:
        """A state with the signed nodes that prove it, for `flowstate check`."""
        return _snapshot(reader, state)

    @api.get("/conflicts", tags=["conflicts"])
    def list_conflicts(reader: FlowReader = flow_parameter, start: Start = 0, limit: Limit = 20) -> models.Conflicts:
        """A branch's open conflicts."""
        return conflicts.listed(source, reader, start, limit)

    @api.get("/conflicts/value", tags=["conflicts"])
    def get_candidate_value(
        flow: str, state: str, conflict: str, candidate: Annotated[int, Query(ge=0)], path: At = "", start: Start = 0
    ) -> models.Value:
        """Part of one candidate of the conflict at the path `conflict`."""
        return _part(conflicts.candidate_value(source.reader(flow).get(state), conflict, candidate), path, start)

    @api.post("/resolutions", tags=["conflicts"], status_code=201)
    def resolve_conflict(resolution: models.Resolution) -> models.Node:
        """Write a signed node that ends a conflict. It is refused with 409 if the conflict has changed meanwhile."""
        return conflicts.resolve(source, resolution)

    return api


def _part(value: Any, path: str, start: int) -> models.Value:
    keys = read_path(path)
    return Previewer().page(descend(value, keys), keys, start)


def _snapshot(reader: FlowReader, state: str | None) -> Response:
    """It is written whole before the reply starts, so that a failure is an error and never half a file."""
    with ExitStack() as stack:
        file = stack.enter_context(SpooledTemporaryFile(_SNAPSHOT_IN_MEMORY_BYTES))
        exported = export_state(reader, cast(BinaryIO, file), state, max_bytes=MAX_SNAPSHOT_BYTES)
        closing = stack.pop_all()

    def parts() -> Iterator[bytes]:
        with closing:
            file.seek(0)
            yield from iter(lambda: file.read(1 << 20), b"")

    headers = {"Content-Length": str(exported.size_bytes), "Content-Disposition": 'attachment; filename="snapshot.fsb"'}
    return StreamingResponse(parts(), media_type=_BINARY, headers=headers)
