"""What the API takes and returns. The OpenAPI description is made from these."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

T = TypeVar("T")


class Model(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, extra="forbid")


class Problem(Model):
    error: str
    """The kind, such as UnknownFlow."""
    message: str


class Page(Model, Generic[T]):
    items: list[T]
    total: int
    next: str | None
    """Pass it as `after` for the next page. Null on the last."""


class Overview(Model):
    role: Literal["aggregator", "device"]
    name: str | None
    """The device's name, once it has joined."""
    fleet: str | None
    """The fleet's public key."""
    live: bool
    """Whether this device is syncing in the background, in this process."""
    time: datetime
    """By the server's clock."""


class Device(Model):
    name: str | None
    key: str
    allow: list[str]
    revoked: bool
    cloned: bool
    last_contact: datetime | None
    backlog: int | None
    """Unacknowledged nodes, as the device last reported."""
    problem: str | None = None
    """Why a device's own sync fails."""
    peers: list[str] = []
    """Whom it syncs with while the aggregator is away."""


class Branch(Model):
    name: str
    state: str
    heads: list[str]
    conflicts: int | None = None


class Flow(Model):
    name: str
    nodes: int
    set_aside: int
    """Nodes of revoked keys that are stored, and part of no state."""
    conflicts: int | None
    """Over all branches. Null until the flow has been checked."""
    branches: list[Branch]
    author: str | None
    """Of the newest node."""
    time: datetime | None
    version: str
    """It changes whenever anything in the flow does."""
    revision: int = 0
    """It changes when past states may read differently, as after an erasure."""
    evicted: bool = False
    """Whether compaction has left it to the aggregator."""
    problem: str | None = None


class Troubled(Model):
    """A branch with open conflicts, or one that cannot be read."""

    flow: str
    branch: str
    conflicts: int
    paths: list[str]
    """The first few."""
    authors: list[str]
    problem: str | None = None


class TroubledPage(Page[Troubled]):
    conflicts: int
    unchecked: int
    """Flows that are still to be checked. Each request checks more."""


class Tensor(Model):
    dtype: str
    shape: list[int]
    statistics: dict[str, str]
    corner: list[list[str]]
    """The first few elements."""
    picture: Literal["line", "points", "heat", "image"] | None = None
    samples: list[list[float | None]] = []
    """Scaled from 0 to 1: a row of a line, the x and y of points, rows of a heat map, or rows of an image's RGB."""


class Value(Model):
    """A bounded description of a stored value, for people. Control characters in text are shown as escapes."""

    path: str
    type: str
    text: str
    """Of a string, the part from `start`. Otherwise a one-line preview."""
    size: int | None = None
    """Characters, bytes or entries."""
    start: int = 0
    next: int | None = None
    """The `start` of the next part."""
    entries: list[Entry] | None = None
    tensor: Tensor | None = None
    number: bool = False
    conflict: bool = False


class Entry(Model):
    key: str
    value: Value


class Node(Model):
    id: str
    parents: list[str]
    generation: int
    author: str
    author_key: str
    time: datetime | None
    """By the author's clock."""
    kind: str
    branch: str
    target: str | None = None
    checkpoint: bool = False
    non_deterministic: bool = False
    origin: str | None = None
    undone: bool = False
    """Abandoned by a rewind, in the present of its own branch."""
    revoked: bool = False
    set_aside: bool = False
    erased: int = 0
    """How many of its records were erased."""
    skipped: list[str] = []
    summary: str
    problem: str | None = None
    """Why its records cannot be read."""


class Lane(Model):
    author: str
    author_key: str
    branch: str
    nodes: int


class Row(Model):
    node: Node
    lane: int
    column: int
    folded: int
    """How many plain steps follow it before the next checkpoint, fork or merge."""
    unfolded: bool
    """Whether those steps have rows."""


class Edge(Model):
    child: int
    """A row's number, as `parent` is."""
    parent: int
    lane: int
    child_column: int
    parent_column: int
    via: Literal["child", "parent", "beside"]
    """Whose column it can run along without crossing a node."""
    kind: Literal["step", "folded", "restore"]
    undone: bool


class Graph(Model):
    total: int
    start: int
    """The number of the first row here. Row 0 is the newest."""
    found: int | None
    """The row of the node named in `find`."""
    version: str
    lanes: list[Lane]
    columns: int
    rows: list[Row]
    edges: list[Edge]
    """Those that touch or pass these rows."""


class Signature(Model):
    status: Literal["valid", "invalid"]
    signed_node: str | None
    """The node whose signature covers this one: itself, or a later one of the same run."""
    certified: bool
    """Whether the fleet's key vouches that the author may write this flow."""
    detail: str


class Step(Model):
    """One step of an agent's memory, or a subgoal."""

    id: str
    kind: str
    role: str | None = None
    origin: str | None = None
    text: str
    cut: int = 0
    """How many characters were left out."""
    calls: list[Call] = []
    erased: bool = False
    result_of: str | None = None
    """The tool's name, or else the call's id."""
    depth: int = 0
    open: bool = False
    compressed: bool = False
    """Whether a summary stands for it in the context."""


class Call(Model):
    name: str
    arguments: str


class Record(Model):
    number: int
    kind: str
    path: str
    value: Value | None


class Records(Model):
    total: int
    next: int | None
    items: list[Record]


class NodeDetail(Model):
    node: Node
    signature: Signature
    meta: Value | None
    tool: dict[str, str] | None
    """The tool call that it starts or ends."""
    steps: list[Step]
    """What it adds to a memory."""
    records: Records


class Line(Model):
    kind: Literal["same", "removed", "added", "gap"]
    text: str


class Change(Model):
    path: str
    before: Value | None
    after: Value | None
    """Null where the path has no value. Lists and texts start near their first difference."""
    lines: list[Line] | None = None


class Diff(Model):
    before: str
    after: str
    total: int
    next: int | None
    items: list[Change]


class Point(Model):
    node: str
    generation: int
    lane: int
    author: str
    undone: bool
    value: float | None


class Series(Model):
    path: str
    nodes: int
    """In the range. If there are fewer points, they are an even sample of each lane."""
    points: list[Point]


class MemoryTree(Model):
    keys: list[str]
    """The keys of the state that hold a memory."""
    key: str | None
    total: int
    start: int
    steps: list[Step]


class Context(Model):
    tokens: int
    budget: int
    text: str
    messages: list[Step]


class Candidate(Model):
    node: Node
    value: Value


class Conflict(Model):
    path: str
    candidates: list[Candidate]
    """The first is the one that the state shows."""


class Conflicts(Model):
    state: str
    revision: int
    total: int
    next: int | None
    items: list[Conflict]


class Resolution(Model):
    """Give one of `take`, `value` and `delete`."""

    flow: str
    branch: str = "main"
    state: str
    """The state in which you read the conflict."""
    revision: int | None = Field(None, strict=True)
    """As it came with that state. Give it with `take`, since an erasure renumbers the candidates."""
    path: str
    take: int | None = Field(None, ge=0, strict=True)
    """The number of a candidate, from 0."""
    value: Any = None
    """A new value, written as `flowstate show --json` would."""
    delete: bool = Field(False, strict=True)

    @model_validator(mode="after")
    def _one_choice(self) -> Self:
        if (self.take is not None) + ("value" in self.model_fields_set) + self.delete != 1:
            raise ValueError("give exactly one of take, value and delete")
        return self
