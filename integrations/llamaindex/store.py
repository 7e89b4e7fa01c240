"""A chat store with one flow for each key.

Under `state["chat"]`, `log` is the appended list of `{id, message}`, and `active` and `deleted` are dicts of ids; a
message in neither is archived. A message is written once, and marks from two devices merge without conflicts.
Before each message comes an `{id, outline}`, which counts only once the message has been erased.
"""

import asyncio
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.storage.chat_store.base_db import AsyncDBChatStore, MessageStatus
from pydantic import PrivateAttr

from ...edge import DELETE, Append, InvalidValue, Redacted, Replica, State, UnknownFlow
from .messages import from_data, outline, redact, to_data, with_id

T = TypeVar("T")
Delta = dict[Any, Any]
Entry = dict[str, Any]

_KEY = "chat"
_PAGE = 64


class _Chat:
    """One key's messages at one state."""

    def __init__(self, state: State | None) -> None:
        chat: Any = state.view(_KEY) if state is not None and _KEY in state else {}
        if not isinstance(chat, Mapping):
            raise InvalidValue(f"the flow's key {_KEY!r} holds something other than a chat")
        view: Any = getattr(chat, "view", chat.get)
        self.log: Sequence[Entry] = view("log") if "log" in chat else ()
        self.active: Mapping[str, bool] = view("active") if "active" in chat else {}
        self.deleted: Mapping[str, bool] = view("deleted") if "deleted" in chat else {}

    def entries(self, status: MessageStatus | None) -> list[Entry]:
        if status != MessageStatus.ACTIVE:
            kept = [entry for entry in _newest(self.log) if entry["id"] not in self.deleted]
            return kept if status is None else [entry for entry in kept if entry["id"] not in self.active]
        # From the end, so that a turn does not pay for the archive.
        found: list[Entry] = []
        end = len(self.log)
        while end > 0 and len(found) < len(self.active):
            start = max(0, end - _PAGE)
            found = [entry for entry in _newest([*self.log[start:end], *found]) if entry["id"] in self.active]
            end = start
        # One device may have deleted a message while another made it active again.
        return [entry for entry in found if entry["id"] not in self.deleted]


def _newest(entries: Iterable[Any]) -> list[Entry]:
    """Each id's message, or else its outline. Other writers share the flow, so anything else is passed over."""
    sound = (entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str))
    return list({entry["id"]: entry for entry in sound if isinstance(_shown(entry), dict)}.values())


def _shown(entry: Entry) -> Any:
    return entry.get("message", entry.get("outline"))


def _in_place(old: list[Entry], new: list[Entry]) -> int:
    """How many leading messages are stored already. An erased one stays erased if the history goes on after it."""
    same = 0
    for count, (entry, given) in enumerate(zip(old, new, strict=False), 1):
        form = "message" if "message" in entry else "outline"
        if entry[form] != given[form]:
            break
        if form == "message" or count == len(old) < len(new):
            same = count
    return same


def _adding(messages: list[Entry], status: MessageStatus) -> Delta:
    named = [(secrets.token_hex(8), message) for message in messages]
    entries = [{"id": name, form: message[form]} for name, message in named for form in ("outline", "message")]
    marks = {(_KEY, "active", entry["id"]): True for entry in entries if status == MessageStatus.ACTIVE}
    return {(_KEY, "log"): Append(*entries), **marks} if entries else {}


def _archiving(entries: list[Entry]) -> Delta:
    return {(_KEY, "active", entry["id"]): DELETE for entry in entries}


def _deleting(chat: _Chat, entries: list[Entry]) -> Delta:
    marks = {(_KEY, "deleted", entry["id"]): True for entry in entries}
    return marks | _archiving([entry for entry in entries if entry["id"] in chat.active])


def _messages(entries: list[Entry]) -> list[ChatMessage]:
    return [with_id(from_data(_shown(entry)), entry["id"]) for entry in entries]


class FlowStateChatStore(AsyncDBChatStore):
    """For `Memory.from_defaults(chat_store=…)`. A key, which is the memory's `session_id`, names a flow."""

    _replica: Replica = PrivateAttr()
    _lock: threading.Lock = PrivateAttr(default_factory=threading.Lock)

    def __init__(self, replica: Replica) -> None:
        if not isinstance(replica, Replica):
            raise InvalidValue(f"a FlowStateChatStore needs a Replica, not {type(replica).__name__}")
        super().__init__()
        self._replica = replica

    @classmethod
    def class_name(cls) -> str:
        return "FlowStateChatStore"

    async def get_messages(
        self,
        key: str,
        status: MessageStatus | None = MessageStatus.ACTIVE,
        limit: int | None = None,
        offset: int | None = None,
    ) -> list[ChatMessage]:
        if (limit or 0) < 0 or (offset or 0) < 0:
            raise InvalidValue("limit and offset must not be negative")
        return await asyncio.to_thread(lambda: _messages(self._read(key).entries(status)[offset:][:limit]))

    async def count_messages(self, key: str, status: MessageStatus | None = MessageStatus.ACTIVE) -> int:
        return await asyncio.to_thread(lambda: len(self._read(key).entries(status)))

    async def add_message(self, key: str, message: ChatMessage, status: MessageStatus = MessageStatus.ACTIVE) -> None:
        await self.add_messages(key, [message], status)

    async def add_messages(
        self, key: str, messages: list[ChatMessage], status: MessageStatus = MessageStatus.ACTIVE
    ) -> None:
        await self._change(key, lambda chat: (_adding(self._stored(messages), status), None))

    async def set_messages(
        self, key: str, messages: list[ChatMessage], status: MessageStatus = MessageStatus.ACTIVE
    ) -> None:
        def change(chat: _Chat) -> tuple[Delta, None]:
            # Agents that are handed their history set all of it on every turn, so keep what is already in place.
            new, old = self._stored(messages), chat.entries(None)
            same = _in_place(old, new)
            if status == MessageStatus.ACTIVE:
                marks = {(_KEY, "active", entry["id"]): True for entry in old[:same] if entry["id"] not in chat.active}
            else:
                marks = _archiving([entry for entry in old[:same] if entry["id"] in chat.active])
            return marks | _deleting(chat, old[same:]) | _adding(new[same:], status), None

        await self._change(key, change)

    async def delete_message(self, key: str, idx: int) -> ChatMessage | None:
        """Delete the message at position `idx` among all of the key's messages, counted from 0."""

        def change(chat: _Chat) -> tuple[Delta, ChatMessage | None]:
            entries = chat.entries(None)[idx : idx + 1] if idx >= 0 else []
            return _deleting(chat, entries), next(iter(_messages(entries)), None)

        return await self._change(key, change)

    async def delete_messages(self, key: str, status: MessageStatus | None = None) -> None:
        def change(chat: _Chat) -> tuple[Delta, None]:
            if status is None and len(chat.log):
                return {(_KEY, "log"): []} | _archiving(chat.entries(MessageStatus.ACTIVE)), None
            return _deleting(chat, chat.entries(status)), None

        await self._change(key, change)

    async def delete_oldest_messages(self, key: str, n: int) -> list[ChatMessage]:
        def change(chat: _Chat) -> tuple[Delta, list[ChatMessage]]:
            entries = chat.entries(MessageStatus.ACTIVE)[: max(n, 0)]
            return _deleting(chat, entries), _messages(entries)

        return await self._change(key, change)

    async def archive_oldest_messages(self, key: str, n: int) -> list[ChatMessage]:
        def change(chat: _Chat) -> tuple[Delta, list[ChatMessage]]:
            entries = chat.entries(MessageStatus.ACTIVE)[: max(n, 0)]
            return _archiving(entries), _messages(entries)

        return await self._change(key, change)

    async def get_keys(self) -> list[str]:
        def has_messages(key: str) -> bool:
            try:
                chat = self._read(key)
            except InvalidValue:  # some other flow, with its own use for the key
                return False
            return bool(chat.entries(MessageStatus.ACTIVE) or chat.entries(None))

        return await asyncio.to_thread(lambda: [key for key in self._replica.flows() if has_messages(key)])

    def _stored(self, messages: list[ChatMessage]) -> list[Entry]:
        policy, stored = self._replica.redaction, []
        for message in messages:
            data = to_data(message)
            data = redact(policy, data, (_KEY, "log", "message")) if policy else data
            stored.append({"message": data, "outline": outline(message)})
        return stored

    def _state(self, key: str) -> State | None:
        try:
            return self._replica.flow(key, create=False).get()
        except UnknownFlow:
            return None

    def _read(self, key: str) -> _Chat:
        return _Chat(self._state(key))

    async def _change(self, key: str, change: Callable[[_Chat], tuple[Delta, T]]) -> T:
        def run() -> T:
            with self._lock:
                state = self._state(key)
                delta, result = change(_Chat(state))
                if delta:
                    flow = self._replica.flow(key)
                    flow.update(flow.base if state is None else state.id, Redacted(delta))
                return result

        return await asyncio.to_thread(run)
