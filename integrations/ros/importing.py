"""An MCAP file or a ROS 2 bag becomes a flow.

The bag is read twice. The first reading decodes every message and writes nothing, so a bad bag leaves no flow. The
second counts each message in the node that holds it, so an import that was stopped can go on.
"""

from __future__ import annotations

import base64
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...edge import Atomic, Flow, Increment, InvalidValue, Replica, UsageError, check_size
from .._extras import needs_extra
from .messages import variable_of

if TYPE_CHECKING:
    from .bags import Message

IMPORTS = "_imports"
"""The variable that says, for each bag, how many of its messages the flow holds."""
_REPORT_EVERY, _QUEUED_BYTES = 256, 16 << 20
_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd", ".bag", "metadata.yaml")

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Imported:
    topics: dict[str, int]
    """How many of the bag's messages each variable has had."""
    added: int
    """By this call. An earlier one wrote the rest."""


def is_bag(path: FilePath) -> bool:
    """Whether `import_bag` is the one to read this, by its name."""
    return os.path.isdir(path) or os.fspath(path).lower().endswith(_SUFFIXES)


def import_bag(
    replica: Replica,
    flow: str,
    path: FilePath,
    *,
    topics: Iterable[str] = (),
    exclude: Iterable[str] = (),
    definitions: Iterable[FilePath] = (),
    distro: str | None = None,
    append: bool = False,
    progress: Callable[[str, int, int | None], object] | None = None,
) -> Imported:
    """Write each message as an update of its topic's variable, at its recorded time. A repeat adds what is missing.

    `topics` and `exclude` are globs. For a bag without definitions, `definitions` are folders of .msg files, and
    `distro` says whose standard messages it has. A flow that holds other data needs `append`. `progress` is called
    with "checking" or "importing", the messages done, and their total if it is known.
    Raises InvalidValue for a bad bag, and then has written nothing.
    """
    with needs_extra("ros"):
        from .bags import Bag, printable
        from .definitions import DISTROS, Definitions

    _check_names(flow, [])  # a bad one should not cost a reading of the bag
    bag, report = Bag(Path(path)), progress or (lambda *_: None)
    known = Definitions(map(Path, _listed(definitions)), distro or (bag.distro if bag.distro in DISTROS else None))
    choice = _Choice(_listed(topics), _listed(exclude))

    def check(message: Message) -> None:
        try:
            check_size(known.decode(message.channel, message.data))
        except Exception as error:  # the decoders raise whatever damaged bytes lead them to
            remedy = "To import the rest, exclude that topic"
            if not message.channel.definition:
                remedy = f"The bag has no definitions, so check the distro and the .msg files. {remedy}"
            raise InvalidValue(
                f"{path}: cannot import the message of {message.channel.topic!r:.200} at {message.time_ns} ns: "
                f"{printable(error).rstrip('.')}. {remedy}"
            ) from error

    counts, digest = Counter[str](), hashlib.sha256()
    for done, message in enumerate(bag.messages(), 1):
        if (variable := choice.variable(message.channel.topic)) is not None:
            check(message)
            counts[variable] += 1
            digest.update(b"%a %d %d " % (variable, message.time_ns, len(message.data)) + message.data)
        if done % _REPORT_EVERY == 0:
            report("checking", done, bag.count)
    choice.check(path, counts)
    _check_names(flow, list(counts))

    handle, total = replica.flow(flow), counts.total()
    source = base64.b32encode(digest.digest()[:10]).decode().lower()
    state = handle.get()
    if len(state) and source not in state.get(IMPORTS, {}) and not append:
        raise UsageError(f"the flow {flow!r} holds other data already: name another flow, or append")
    done = before = _done(handle, source)
    chosen = (one for one in bag.messages() if choice.variable(one.channel.topic) is not None)
    with handle.queue(max_writes=2 * _REPORT_EVERY, max_bytes=_QUEUED_BYTES) as queue:
        for done, message in enumerate(islice(chosen, before, total) if before < total else (), before + 1):
            value = known.decode(message.channel, message.data)
            delta: dict[Any, Any] = {variable_of(message.channel.topic): Atomic(value)}
            if done == 1:
                delta[IMPORTS, source, "of"] = total
            delta |= {(IMPORTS, source, "messages"): Increment(), (IMPORTS, source, "last"): done}
            meta = {"type": message.channel.type, "time_ns": message.time_ns}
            time_s = (message.time_ns // 10**6 + 0.5) / 1000  # a float of the nanoseconds may round to the next ms
            queue.put(delta, origin="tool", meta=meta, time=time_s, timeout=None)
            if done % _REPORT_EVERY == 0:
                report("importing", done - queue.pending, total)
    if (done := _done(handle, source)) < total:
        raise InvalidValue(f"{path} changed while it was read: {flow!r} has {done:,} of its {total:,} messages")
    report("importing", total, total)
    return Imported(dict(counts), total - before)


def _check_names(flow: str, variables: list[str]) -> None:
    with Replica(":memory:") as scratch:
        scratch.flow(flow).update(dict.fromkeys([IMPORTS, *variables]), checkpoint=False)


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def _done(flow: Flow, source: str) -> int:
    """A queue goes on after a write that failed, so the number of the last message alone could hide a gap."""
    so_far = flow.get().get(IMPORTS, {}).get(source, {})
    if so_far.get("messages") != so_far.get("last"):
        raise UsageError(
            f"the flow {flow.name!r} lacks some of the bag's messages or has them twice, after a failed write or two "
            "imports at once: import into another flow"
        )
    return int(so_far.get("last", 0))


class _Choice:
    """Which topics are imported. Their leading slash is optional in a glob."""

    def __init__(self, topics: list[str], exclude: list[str]) -> None:
        self._topics, self._exclude = topics, exclude
        self._seen: dict[str, str | None] = {}

    def variable(self, topic: str) -> str | None:
        if topic not in self._seen:
            name = variable_of(topic)
            wanted = _matches(name, self._topics or ["*"]) and not _matches(name, self._exclude)
            if wanted and (name == IMPORTS or name in self._seen.values()):
                raise InvalidValue(f"the topic {topic!r:.200} needs the variable {name!r:.200}, which is taken")
            self._seen[topic] = name if wanted else None
        return self._seen[topic]

    def check(self, path: FilePath, counts: Counter[str]) -> None:
        has = f"its topics are {sorted(self._seen)!r:.1000}" if self._seen else "it is empty"
        for glob in self._topics + self._exclude:
            if not any(_matches(variable_of(topic), [glob]) for topic in self._seen):
                raise InvalidValue(f"{path} has no messages on a topic like {glob!r}: {has}")
        if not counts:
            raise InvalidValue(f"{path} has no messages to import: {has}")


def _matches(variable: str, globs: list[str]) -> bool:
    return any(fnmatchcase(variable, variable_of(glob)) for glob in globs)
