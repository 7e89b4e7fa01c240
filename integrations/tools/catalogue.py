"""The tools as a model sees them: names, descriptions and the schemas of their arguments."""

from dataclasses import dataclass
from typing import Any

from .._chat import MIN_BUDGET

Schema = dict[str, Any]

PREFIX = "flowstate_"
MAX_CHANGES = 1000
MAX_KEY_CHARS = 200


@dataclass(frozen=True)
class Tool:
    description: str
    properties: dict[str, Schema]
    required: tuple[str, ...] = ()
    writes: bool = False


def _text(description: str, **more: Any) -> Schema:
    return {"type": "string", "minLength": 1, "description": description, **more}


def _number(description: str, minimum: int, maximum: int) -> Schema:
    return {"type": "integer", "minimum": minimum, "maximum": maximum, "description": description}


def _path(description: str, **more: Any) -> Schema:
    return {"type": "array", "items": {"type": "string"}, "maxItems": 32, "description": description, **more}


def object_of(properties: dict[str, Schema], required: tuple[str, ...]) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


FLOW = _text("The name of the flow, one for each task, such as trip/42. The first write creates it.")
IDEMPOTENCY_KEY = _text(
    "A string that you have not used before, such as book-hotel-7f3a. A repeated call with the same key is applied "
    "only once.",
    maxLength=MAX_KEY_CHARS,
)
_OFFSET = _number("Where to go on in a long answer: the next_offset of the last one.", 0, 2**31)

_CHANGE = object_of(
    {
        "op": {
            "type": "string",
            "enum": ["set", "delete", "increment", "append", "add", "discard"],
            "description": "set or delete a value, increment a number, append one item to a list, or add or discard "
            "one member of a set. Prefer increment and append for totals and logs: they merge across devices.",
        },
        "path": _path('The keys that lead to the value, such as ["hotel", "id"].', minItems=1),
        "value": {"description": "Any JSON value. Leave it out for delete."},
    },
    ("op", "path"),
)

TOOLS = {
    "get": Tool(
        "Read the task's variables, as they are now or at an earlier state, with the conflicts left by devices that "
        "wrote different values. To settle a conflict, set its path.",
        {
            "path": _path('Read only the value under these keys, such as ["hotel"]. Default: everything.'),
            "state_id": _text("An earlier state. Default: the present."),
            "offset": _OFFSET,
        },
    ),
    "update": Tool(
        "Change the task's variables, all or nothing. Keep exact ids, amounts and decisions here. Returns a "
        "state_id to which you can rewind later.",
        {
            "changes": {
                "type": "array",
                "items": _CHANGE,
                "minItems": 1,
                "maxItems": MAX_CHANGES,
                "description": 'For example [{"op": "set", "path": ["hotel", "id"], "value": "H-17"}].',
            },
            "state_id": _text(
                "The state on which you decided. What others wrote since is kept, as a conflict if need be. "
                "Default: the last state that these tools read or wrote."
            ),
            "label": _text("A few words by which to find this state in the history.", maxLength=200),
        },
        ("changes",),
        writes=True,
    ),
    "history": Tool(
        "List the latest changes to the variables, oldest first, each with its state_id.",
        {"limit": _number("How many. Default: 20.", 1, 100)},
    ),
    "rewind": Tool(
        "Go back to an earlier state: later changes and steps are undone, and the user's messages are kept. Actions "
        "in the outside world are not undone; the recorded ones are listed.",
        {"state_id": _text(f"From {PREFIX}update or {PREFIX}history.")},
        ("state_id",),
        writes=True,
    ),
    "begin": Tool(
        "Open a subgoal. Subgoals nest. Compress it when it is done, or revise it if it went wrong.",
        {"goal": _text("What the subgoal is to achieve.")},
        ("goal",),
        writes=True,
    ),
    "grow": Tool(
        "Record an action that you took and what you observed, so that it can be recalled later.",
        {
            "action": _text("What you did."),
            "observation": {"type": "string", "description": "What came back, with ids and numbers word for word."},
            "untrusted": {"type": "boolean", "description": "True for text from the web, mail or other strangers."},
        },
        ("action", "observation"),
        writes=True,
    ),
    "compress": Tool(
        "Close the open subgoal, or the steps since the last one: a summary takes their place in the context. The "
        "steps can still be recalled.",
        {"summary": _text("Your summary. Each id and number in it must occur in the steps. Default: one is made.")},
        writes=True,
    ),
    "revise": Tool(
        "Abandon a subgoal that went wrong: steps and variables go back to just before it, and your hint stays. "
        "Actions in the outside world are not undone; the recorded ones are listed.",
        {
            "hint": _text("What was tried and why it failed."),
            "to": _text("The step_id of a subgoal, summary or step. Default: the open subgoal, else the last one."),
        },
        ("hint",),
        writes=True,
    ),
    "recall": Tool(
        "Find past steps that are no longer in your context: search with query, or read one in full with step_id.",
        {
            "query": _text("Words or an exact id to search for.", maxLength=1000),
            "step_id": _text("The step to read in full."),
            "limit": _number("How many matches. Default: 5.", 1, 20),
            "abandoned": {"type": "boolean", "description": "Search abandoned steps too."},
            "offset": _OFFSET,
        },
    ),
    "context": Tool(
        "Read where the task stands: summaries, hints and recent steps. Call it when you take a task over.",
        {"budget": _number("The most tokens to return. Default: 2000.", MIN_BUDGET, 100_000)},
    ),
    "snapshot": Tool(
        "Get signed proof of stored values, or of one step with its tool call and result, which anyone can check "
        "offline. Use it when the user asks for the exact payload behind an action. Give the user the file or the "
        "bundle, unchanged.",
        {
            "path": _path('Prove only the value under these keys, such as ["order"]. Default: every variable.'),
            "state_id": _text(f"An earlier state, from {PREFIX}history. Default: the present."),
            "step_id": _text(f"Prove this step, from {PREFIX}recall, in place of variables."),
        },
    ),
}
FLOWS = Tool("List the flows on this device.", {"offset": _OFFSET})
