"""A model manages its own state through plain function calling: it errs, repairs the call, and later rewinds.

Needs the `tools` extra. In place of `scripted_model`, call any chat API with `messages` and `toolbox.schemas()`.
"""

import json

from flowstate.edge import Replica
from flowstate.integrations.tools import Toolbox


def scripted_model(messages, tools):
    answers = [json.loads(message["content"]) for message in messages if message["role"] == "tool"]

    def calling(name, **arguments):
        call = {"name": f"flowstate_{name}", "arguments": json.dumps(arguments)}
        return {"role": "assistant", "tool_calls": [{"id": str(len(answers)), "type": "function", "function": call}]}

    def booking(key, value, price):
        changes = [{"op": "set", "path": [key], "value": value}, {"op": "increment", "path": ["spent"], "value": price}]
        return calling("update", changes=changes)

    match answers:
        case []:
            return calling("update", hotel="H-17")
        case [_]:
            return booking("hotel", "H-17", 120)
        case [_, _]:
            return booking("flight", "F-3", 300)
        case [_, hotel, _]:
            return calling("rewind", state_id=hotel["state_id"])
    return {"role": "assistant", "content": "The flight broke the budget, so I kept only the hotel."}


def main():
    with Replica(":memory:") as replica:
        flow = replica.flow("trip/42")
        toolbox = Toolbox(flow)
        messages = [{"role": "user", "content": "Plan a trip to Rome for at most 400."}]
        while calls := (reply := scripted_model(messages, toolbox.schemas())).get("tool_calls"):
            messages.append(reply)
            for call in calls:
                messages.append(toolbox.dispatch(call))
                print(f"{call['function']['name']}: {messages[-1]['content']}")
        print(reply["content"])
        print("variables:", flow.get().to_dict())


if __name__ == "__main__":
    main()
