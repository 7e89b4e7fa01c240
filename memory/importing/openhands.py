"""OpenHands events: the actions and observations of its versions before 1.0, and the events of its SDK."""

from typing import Any

from ..messages.neutral import as_text
from .conversation import Conversation, Transcript, call
from .records import Record

_ROLES = {"user": "user", "agent": "assistant", "environment": "tool"}
_CONTROL = (
    *("null", "change_agent_state", "agent_state_changed", "initialize", "recall", "condensation_request"),
    *("ConversationStateUpdateEvent", "CondensationRequest", "PauseEvent", "InterruptEvent", "TokenEvent"),
    *("StreamingDeltaEvent", "LLMCompletionLogEvent"),
)


def recognises(record: Record) -> bool:
    if isinstance(record.value, list):  # the earliest histories pair each action with its observation
        return len(record.value) == 2 and record.items("event")[0].has("action", "args")
    is_event = record.has("action", "args") or record.has("observation", "extras")
    return is_event or (record.has("source") and str(record.get("kind")).endswith("Event"))


def read(records: list[Record]) -> list[Transcript]:
    conversation, calls, last_reply = Conversation(), dict[str, str](), None
    for event in (
        e for record in records for e in (record.items("event") if isinstance(record.value, list) else [record])
    ):
        reply = event.get("llm_response_id") or event.child("tool_call_metadata").child("model_response").get("id")
        continues, last_reply = reply is not None and reply == last_reply, reply
        if event.has("kind"):
            _add_sdk_event(conversation, event, continues)
        elif event.has("action"):
            _add_action(conversation, event, calls, continues)
        elif event.has("observation"):
            _add_observation(conversation, event, calls)
        else:
            raise event.expected("an OpenHands event")
    return [conversation.transcript()]


def _add_action(conversation: Conversation, event: Record, calls: dict[str, str], continues: bool) -> None:
    """`calls` gets the id of the call, under the id of its event."""
    action, args, about = event.text("action"), event.child("args"), event.child("tool_call_metadata")
    if action in ("message", "system"):
        if (source := event.text("source")) not in _ROLES:
            raise event.error(f"an event's source must be one of {', '.join(_ROLES)}, not {source!r:.40}")
        conversation.add(
            event, "system" if action == "system" else _ROLES[source], [args.text("content"), *_images(args)]
        )
    elif action == "condensation":
        if args.get("summary"):
            conversation.add(event, "assistant", args.text("summary"))
    elif action == "finish":  # no observation answers it
        said = [args.text("thought"), args.text("final_thought"), args.get("outputs") and as_text(args.get("outputs"))]
        if any(said):
            conversation.add(event, "assistant", list(filter(None, said)))
    elif action not in _CONTROL:
        made = call(about.get("tool_call_id"), about.get("function_name") or action, args.without("thought"))
        for choice in about.child("model_response").children("choices", "choice"):
            for stated in choice.child("message").children("tool_calls", "tool call"):
                if stated.get("id") == made["id"]:  # the model's own arguments, not the runtime's
                    made = call(made["id"], made["function"]["name"], stated.child("function").get("arguments"))
        conversation.add(event, "assistant", args.text("thought") or None, [made], join=continues)
        calls[str(event.get("id"))] = made["id"]


def _add_observation(conversation: Conversation, event: Record, calls: dict[str, str]) -> None:
    kind = event.text("observation")
    if kind == "recall":
        conversation.result(event, None, event.child("extras").without(), paired=False)
    elif kind not in _CONTROL:
        answers = event.child("tool_call_metadata").get("tool_call_id") or calls.get(str(event.get("cause")))
        output = event.get("content") or event.child("extras").get("outputs")  # a delegate's answer
        conversation.result(event, answers, output, failed=kind == "error", paired=bool(answers))


def _add_sdk_event(conversation: Conversation, event: Record, continues: bool) -> None:
    kind, call_id = event.text("kind"), event.get("tool_call_id")
    if kind == "SystemPromptEvent":
        conversation.add(
            event, "system", [event.child(key).text("text") for key in ("system_prompt", "dynamic_context")]
        )
    elif kind == "MessageEvent":
        message = event.child("llm_message")
        role = "tool" if event.get("source") == "environment" else message.text("role")
        conversation.add(event, role, _blocks(message, "content"), reasoning_content=message.get("reasoning_content"))
        if added := _blocks(event, "extended_content"):
            conversation.result(event, None, added, paired=False)
    elif kind == "ActionEvent":
        stated = event.child("tool_call")
        arguments = stated.get("arguments") or stated.child("function").get("arguments") or event.get("action")
        made, reasoning = call(call_id, event.get("tool_name"), arguments), event.get("reasoning_content")
        conversation.add(
            event, "assistant", _blocks(event, "thought"), [made], join=continues, reasoning_content=reasoning
        )
    elif kind == "ObservationEvent":
        seen = event.child("observation")
        output = _blocks(seen, "content") if isinstance(seen.get("content"), list) else None
        output = [*(output or [as_text(seen.without("kind"))]), *_blocks(event, "extended_content")]
        conversation.result(event, call_id, output, failed=bool(seen.get("is_error")))
    elif kind in ("AgentErrorEvent", "UserRejectObservation"):
        conversation.result(event, call_id, event.first("error", "rejection_reason"), failed=True)
    elif kind in ("Condensation", "CondensationSummaryEvent"):
        if event.get("summary"):
            conversation.add(event, "assistant", event.text("summary"))
    elif kind not in _CONTROL:
        conversation.result(event, None, conversation.unknown("event", kind, event.value), paired=False)


def _blocks(record: Record, key: str) -> list[Any]:
    blocks = record.children(key, "block")
    return [part for block in blocks for part in _images(block) or [{"type": "text", **block.value}]]


def _images(record: Record) -> list[dict[str, Any]]:
    urls = record.first("image_urls", "images_urls")
    return [{"type": "image_url", "image_url": {"url": url}} for url in urls] if isinstance(urls, list) else []
