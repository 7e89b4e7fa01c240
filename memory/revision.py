"""Goes back to a boundary, and carries over what must outlive the abandoned steps. Each way is one transaction."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..edge import Evicted, Flow, Node, Redacted, State, UsageError
from .context.digest import Digest
from .context.lines import lines_of
from .entries import decode
from .log import Draft, Log
from .messages.steps import Step, Turn, is_request, is_system, least_trusted, pair
from .messages.words import CountTokens
from .recorder.calls import ToolCall, describe, recorded
from .recorder.filing import filed_since

TRIED_TOKENS = 100
EFFECT_TOKENS = 80  # for each call that cannot be undone
MAX_EFFECTS = 12  # in the hint; the caller gets them all


@dataclass(frozen=True)
class Revision:
    """The state that work resumes on, the hint left in the context, and the calls whose effects remain."""

    state_id: str
    hint: str
    abandoned: list[ToolCall]
    undone: list[Any] = field(default_factory=list)
    """The flow's keys, other than the memory's, at or below which updates were undone."""


def boundary(log: Log, to: str | None, device: str) -> Step:
    """The first step to abandon."""
    if to is None:
        path = log.path()
        opened, closed = [s for s in path if s.kind == "subgoal"], [s for s in path if "goal" in s.details]
        own = [s for s in opened if s.device == device] or opened or [s for s in closed if s.device == device]
        if not (choices := own or closed):
            raise UsageError("there is no subgoal to revise; give the id of the first step to abandon")
        to = choices[-1].id
    step = log.get(to)
    if step and step.kind == "summary":
        step = log.get(step.details.get("at"))
    elif step and "outcome" in step.details:
        step = log.get(step.details["outcome"].get("of"))
    if step is None or log.is_removed(step.id):
        raise UsageError(f"{to!r} is not a step on the active path")
    if step.device != device and not (step.kind == "subgoal" and step.id in log.path_ids()):
        raise UsageError(
            f"{to!r} is another device's work, and revise undoes only this one's; "
            f"memory.rewind({step.details.get('base')!r}) takes everybody's back"
        )
    return step


def revise(flow: Flow, log: Log, target: Step, reason: str, count: CountTokens) -> Revision:
    """Undoes what this agent has written since `target` began. What others wrote stands, whenever it arrived."""
    present, began = Log(log.key).at(log.state), target.details.get("base", "")
    steps, own = list(present.newest_first())[::-1], _own_nodes(flow, present, began)
    with flow.transaction():
        flow.undo(node.id for node in own)
        draft = Draft(flow, log)
        lost, effects = _lost(steps, log)
        lost = [step for step in lost if not present.is_removed(step.id)]
        before = itertools.takewhile(lambda step: step.id != target.id, lost)
        kept = [step for step in before if (step.details.get("base"), step.device) == (began, target.device)]
        flawed = [step for step in lost if step not in kept]
        _open_summaries(draft, present, {step.id for step in flawed})
        for step in kept + [s for s in flawed if s.kind == "hint" or (s.id == target.id and s.kind == "subgoal")]:
            draft.carry(step)
        hint = _leave_hint(draft, reason, flawed, effects, count)
        for step in flawed:
            if step.kind != "hint" and _outlives(step):
                draft.carry(step)
        draft.delta |= filed_since(present, log)
        undone = list(dict.fromkeys(path[0] for node in own for path in node.paths if path[0] != log.key))
        return Revision(draft.commit(checkpoint=True), hint.note, [describe(*call) for call in effects], undone)


def rewind(flow: Flow, key: str, state_id: str) -> list[ToolCall]:
    """Undoes all that anybody has written since a state, and returns the abandoned calls with side effects."""
    past = Log(key).at(flow.get(state_id))
    present = Log(key).at(flow.get())  # a rewind undoes only what its handle has read
    _, effects = _lost(list(present.newest_first())[::-1], past)
    filed = filed_since(present, past)
    with flow.transaction():
        rewound = flow.rewind(state_id)
        if filed:
            flow.update(rewound, Redacted(filed), checkpoint=False)
    return [describe(*call) for call in effects]


def _own_nodes(flow: Flow, log: Log, since: str) -> list[Node]:
    """This device's updates that are in effect, less those of another memory in the same flow, and the user's own."""
    others = {key for key in log.state if key != log.key and _is_memory(log.state, key)}

    def is_the_agents(node: Node) -> bool:
        keys = {path[0] for path in node.paths}
        return others.isdisjoint(keys) and (node.origin != "user" or log.key in keys)

    nodes = flow.history(log.state.id, since=since)
    own = [node for node in nodes if node.author_key == flow.replica.key and node.kind == "update" and not node.undone]
    return list(filter(is_the_agents, own))


def _is_memory(state: State, key: object) -> bool:
    try:
        entries = state.view(key, "log") if isinstance(held := state.view(key), Mapping) and "log" in held else None
    except Evicted:  # a tensor
        return False
    return isinstance(entries, Sequence) and any(map(decode, entries[:1]))


def _open_summaries(draft: Draft, present: Log, flawed: set[str]) -> None:
    """Another device's automatic summary may quote flawed steps. It gives way to those of its steps that stand."""
    pending = list(draft.path)
    while pending:
        step = pending.pop()
        is_automatic = step.kind == "summary" and "goal" not in step.details
        if is_automatic and not flawed.isdisjoint(leaf.id for leaf in present.leaves([step])):
            covered = [one for one in draft.log.covered(step) if one not in draft.path]
            pending += covered
            draft.swap([step], covered)
            draft.remove(step)


def _lost(steps: Sequence[Step], past: Log) -> tuple[list[Step], list[tuple[Step, Step | None]]]:
    """The steps that going back drops, oldest first, and the calls with side effects among them."""
    kept = {step.id for step in past.newest_first()}
    effects = [
        (start, end)
        for start, end in recorded(steps)
        if start.details["call"].get("side_effects") and (end or start).id not in kept
    ]
    return [step for step in steps if step.id not in kept], effects


def _outlives(step: Step) -> bool:
    """What the user said stays said, and a lesson stays learnt."""
    return step.kind == "hint" or is_system(step) or is_request(step)


def _leave_hint(
    draft: Draft, reason: str, lost: Sequence[Step], effects: Sequence[tuple[Step, Step | None]], count: CountTokens
) -> Step:
    def tell(turns: Sequence[Turn], budget: int) -> str:
        lines = [lines_of(turn, count) for turn in turns]
        return Digest(lines, range(len(lines), 0, -1), count).write(budget).replace("\n", "; ")

    lasting = [
        Turn([start, end] if end else [start]) for start, end in effects if describe(start, end).status != "error"
    ]
    listed = {turn.step.id for turn in lasting}
    tried = [
        turn
        for turn in pair(step for step in lost if step.role and not _outlives(step) and "hidden" not in step.details)
        if turn.step.id not in listed and all(step.origin != "untrusted" for step in turn.steps)
    ][-32:]
    told = [reason] if reason else []
    if lasting:
        more = f"; and {len(lasting) - MAX_EFFECTS} earlier calls" if len(lasting) > MAX_EFFECTS else ""
        lasting = lasting[-MAX_EFFECTS:]
        told.append("Still in effect: " + ";\n".join(tell([turn], EFFECT_TOKENS) for turn in lasting) + more)
    if tried and (text := tell(tried, TRIED_TOKENS)):
        told.append(f"Tried: {text}")
    quoted = [step for turn in (*lasting, *tried) for step in turn.steps]
    origin = least_trusted(["agent", *(step.origin for step in quoted)])
    flagged = any(step.non_deterministic for step in quoted)
    return draft.step("hint", origin, "\n".join(told) or "An earlier attempt.", non_deterministic=flagged)
