"""The execution-state tree, rebuilt from the path and from what its summaries cover."""

from dataclasses import dataclass, field
from typing import Any

from .log import Log
from .messages.steps import Step

MAX_DEPTH = 32  # of open subgoals


@dataclass
class Subgoal:
    """The root has no id. A finished subgoal has a summary, which stands for its children in the context."""

    id: str | None
    goal: str
    summary: Step | None = None
    children: list["Step | Subgoal"] = field(default_factory=list)

    @property
    def open(self) -> bool:
        return self.summary is None

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "kind": "subgoal",
            "goal": self.goal,
            "open": self.open,
            "summary": self.summary.to_dict() if self.summary else None,
            "children": [child.to_dict() for child in self.children],
        }


def build(log: Log) -> Subgoal:
    root, seen = Subgoal(None, ""), set[str]()
    work = [(root, log.path())]
    while work:
        parent, pending = work.pop()
        level = []
        while pending:  # automatic summaries are no part of the plan, so their steps take their place
            step = pending.pop()
            if step.id not in seen:
                seen.add(step.id)
                if step.kind == "summary" and "goal" not in step.details:
                    pending += log.covered(step)
                else:
                    level.append(step)
        for step in log.ordered(level):
            if step.kind == "summary":
                steps = log.covered(step)
                opening = steps.pop(0) if steps and steps[0].kind == "subgoal" else step
                parent.children.append(closed := Subgoal(opening.id, step.details["goal"], step))
                work.append((closed, steps))
            elif step.kind == "subgoal":
                parent.children.append(inner := Subgoal(step.id, step.note))
                parent = inner
            else:
                parent.children.append(step)
    return root
