"""A content: text, or a list of typed parts. All three formats write one in much the same way."""

from collections.abc import Iterator, Mapping
from typing import Any

from .attachments import ATTACHMENTS, attachment_tokens, encrypted_tokens
from .neutral import as_text

TEXTS = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
THINKING = ("thinking", "redacted_thinking", "reasoning")
CALLS = ("tool_use", "tool_call", "function_call")
_UNSAID = ("type", "id", "tool_use_id", "cache_control", "encrypted_content", "encrypted_index")
MAX_DEPTH = 8  # of parts inside parts


def typed(content: object) -> list[Mapping[str, Any]]:
    return [part for part in content if isinstance(part, Mapping)] if isinstance(content, list) else []


def content_text(content: object) -> str:
    """The words. An attachment is named; thinking, calls and results are left out."""
    return "\n".join(_texts(content, 0))


def _texts(content: object, depth: int) -> Iterator[str]:
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        if not isinstance(part, Mapping) or not isinstance(kind := part.get("type"), str) or depth > MAX_DEPTH:
            yield as_text(part)
        elif kind in TEXTS:
            yield as_text(part.get("text") or part.get("refusal") or "")
        elif kind in ATTACHMENTS:
            yield f"[{kind}]"
            yield from _texts(_plain_document(part), depth + 1)
        elif kind not in (*THINKING, *CALLS, "tool_result"):  # such as a search that the provider ran
            yield written_out(part, depth)


def thought_text(part: Mapping[str, Any]) -> str:
    """Anthropic, LangChain, OpenAI and OpenRouter each have another field for it."""
    fields = ("thinking", "reasoning", "text", "summary", "content")
    return "\n".join(content_text(part[name]) for name in fields if part.get(name))


def written_out(part: Mapping[str, Any], depth: int = 0) -> str:
    """Anything of a type that is not known here, as words, so that it is counted and can be recalled."""
    fields = {name: value for name, value in part.items() if name not in _UNSAID and value not in (None, [])}
    inner = list(_texts(fields.pop("content", None), depth + 1))
    return " ".join([f"[{part.get('type')}]", *([as_text(fields)] if fields else []), *inner])


def _plain_document(part: Mapping[str, Any]) -> object:
    match part.get("source"):
        case {"type": "text", "data": text} | {"type": "content", "content": text}:
            return text
    return None


def attached_tokens(content: object, depth: int = 0) -> int:
    total = 0
    for part in typed(content if isinstance(content, list) else [content]) if depth <= MAX_DEPTH else ():
        if part.get("type") not in ATTACHMENTS:
            total += attached_tokens(part.get("content"), depth + 1) + encrypted_tokens(part.get("encrypted_content"))
        elif (inner := _plain_document(part)) is not None:
            total += attached_tokens(inner, depth + 1)
        else:
            total += attachment_tokens(part)
    return total


def with_mark(content: object, mark: str, text_type: str) -> object:
    if isinstance(content, list) and content:
        at = sum(part.get("type") in THINKING for part in typed(content))  # thinking has to come first
        return [*content[:at], {"type": text_type, "text": mark}, *content[at:]]
    return f"{mark} {content_text(content)}".rstrip()
