"""Finds a file's format, and reads its runs. The whole file is read and checked before any run is returned."""

import os
from collections.abc import Callable
from typing import NamedTuple

from ..errors import InvalidTranscript
from . import (
    atif,
    chat,
    chatgpt,
    claude_code,
    codex,
    langchain,
    letta,
    llamaindex,
    openhands,
    responses,
    sharegpt,
    swe_agent,
)
from .conversation import Transcript
from .records import Record, parse

__all__ = ["FORMATS", "MAX_FILE_BYTES", "Transcript", "read_transcripts"]

MAX_FILE_BYTES = 512 << 20

_RUN_KEYS = ("messages", "traj", "history", "conversations", "conversation", "events", "items", "input")
_ANSWER_KEYS = ("response", "output", "completion", "answer", "chosen", "rejected")  # or labels that nobody said


class Format(NamedTuple):
    name: str
    recognises: Callable[[Record], bool]
    read: Callable[[list[Record]], list[Transcript]]


# The first that recognises any record reads them all, so the more general formats come last.
FORMATS = (
    Format("ChatGPT's conversations.json", chatgpt.recognises, chatgpt.read),
    Format("Claude Code logs", claude_code.recognises, claude_code.read),
    Format("Codex logs", codex.recognises, codex.read),
    Format("Letta agent files", letta.recognises, letta.read),
    Format("SWE-agent and mini-swe-agent trajectories", swe_agent.recognises, swe_agent.read),
    Format("ATIF", atif.recognises, atif.read),
    Format("OpenHands events", openhands.recognises, openhands.read),
    Format("LangChain messages", langchain.recognises, langchain.read),
    Format("LlamaIndex chat stores", llamaindex.recognises, llamaindex.read),
    Format("ShareGPT", sharegpt.recognises, sharegpt.read),
    Format("OpenAI Responses items", responses.recognises, responses.read),
    Format("OpenAI and Anthropic chat messages", chat.recognises, chat.read),
)


def read_transcripts(path: str | os.PathLike[str]) -> list[Transcript]:
    """The runs in a file, as OpenAI-style chat messages. Raises InvalidTranscript, which says where the file broke."""
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidTranscript(f"cannot read {path}: {error.strerror}") from None
    try:
        if len(raw) > MAX_FILE_BYTES:
            raise InvalidTranscript(f"it is larger than {MAX_FILE_BYTES >> 20} MB; split it")
        runs = _runs(parse(raw))
        if not any(run.messages for run in runs):
            raise InvalidTranscript("it holds no messages")
    except InvalidTranscript as error:
        raise InvalidTranscript(f"{path}: {error}") from None
    except RecursionError:
        raise InvalidTranscript(f"{path}: it is nested too deeply") from None
    return runs


def _runs(records: list[Record]) -> list[Transcript]:
    """Records are in one of the formats, or are API exchanges, or each holds a list that is."""
    if not records:
        return [Transcript(None, [])]
    for known in FORMATS:
        if any(map(known.recognises, records)):
            return known.read(records)
    if all(isinstance(record.get("request"), dict) for record in records):
        return _exchanges(records)
    return [run for record in records for run in _unwrap(record)]


def _unwrap(run: Record) -> list[Transcript]:
    if isinstance(run.value, list):
        return _runs(run.items("message"))
    runs = _runs(_messages(run))
    if len(runs) > 1:
        return runs
    name = next(
        (run.get(key) for key in ("id", "instance_id", "session_id") if isinstance(run.get(key), str | int)), None
    )
    system = []
    if (prompt := run.first("system", "instructions")) and isinstance(prompt, str | list):
        system = chat.read([Record(run.where, {"role": "system", "content": prompt})])[0].messages
    unread = [key for key in _ANSWER_KEYS if run.get(key) and not (key == "output" and _has_response(run))]
    notes = {f"run's field {key!r}, left out": 1 for key in unread}
    return [
        Transcript(one.name if name is None else str(name), system + one.messages, {**one.notes, **notes})
        for one in runs
    ]


def _has_response(run: Record) -> bool:
    return isinstance(run.get("input"), list) and isinstance(run.get("output"), list)


def _choices(run: Record) -> list[Record]:
    """Of a chat completion. In a data set they may be the options of a question."""
    listed = Record(run.where, run.get("choices")).items("choice") if isinstance(run.get("choices"), list) else []
    return [choice for choice in listed if choice.has("message")]


def _messages(run: Record) -> list[Record]:
    if _has_response(run):
        return Record(run.where, run.get("input") + run.get("output")).items("message")
    for key in _RUN_KEYS:
        if isinstance(run.get(key), list):
            reply = [choice.child("message") for choice in _choices(run)[:1]]
            return Record(run.where, run.get(key)).items("message") + reply
    formats = "; ".join(known.name for known in FORMATS)
    raise InvalidTranscript(f"{run.expected('a transcript')}. These formats are read: {formats}")


def _exchanges(exchanges: list[Record]) -> list[Transcript]:
    """Each request repeats the conversation so far, so one that does not begins another run."""
    runs: list[Transcript] = []
    asked: list[object] = []
    for exchange in exchanges:
        request, response = (
            exchange.child("request"),
            Record(f"{exchange.where}, response".lstrip(", "), exchange.get("response")),
        )
        if isinstance(request.get("input"), str):
            request = Record(
                request.where, {**request.value, "input": [{"role": "user", "content": request.get("input")}]}
            )
        messages = [message for run in _unwrap(request) for message in run.messages]
        if runs and messages[: len(asked)] == asked:
            runs.pop()
        asked = list(messages)
        if choices := response.children("choices", "choice"):
            response = choices[0].child("message")
        failed = response.value is None or (response.get("error") and not response.has("role"))
        said = [message.value for message in _messages(request)] + ([] if failed else [response.value])
        runs += _unwrap(Record(exchange.where, {"system": request.first("system", "instructions"), "messages": said}))
    return runs
