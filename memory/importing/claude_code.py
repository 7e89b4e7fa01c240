"""Claude Code's session logs: a tree of entries, with one for each block of a message.

Each root begins a run, so a subagent's conversation is a run of its own. Of each run we take the newest branch.
"""

from .conversation import Conversation, Transcript
from .records import Record

_INSERTED = (
    *("<system-reminder>", "<local-command-", "<bash-stdout>", "<bash-stderr>", "<task-notification>", "<ide_"),
    *("<teammate-message", "<user-prompt-submit-hook>", "[Request interrupted by user"),
)


def recognises(record: Record) -> bool:
    return record.get("type") in ("user", "assistant") and isinstance(record.get("message"), dict)


def read(records: list[Record]) -> list[Transcript]:
    parents: dict[str, str | None] = {}
    trees: dict[str, dict[str, Record]] = {}  # for each entry, all that share its root
    roots, newest = [], dict[str, str]()
    for record in records:
        if not record.has("type"):
            raise record.expected("an entry of a Claude Code log")
        if (
            isinstance(record.get("message"), dict)
            and record.child("message").has("content")
            and not recognises(record)
        ):
            raise record.error(
                f"the type of a message's entry must be user or assistant, not {record.get('type')!r:.40}"
            )
        entry_id = record.text("uuid") or (record.where if recognises(record) else "")
        if not entry_id or entry_id in parents:
            continue
        speaker = repr([bool(record.get("isSidechain")), record.first("agentId", "parent_tool_use_id")])
        parent: str | None = record.text("parentUuid") or record.text("logicalParentUuid")
        if parent not in parents:  # where the file lacks the parent, the entry follows the one before it
            parent = newest.get(speaker) if parent or not record.has("parentUuid") else None
        if parent is None:
            roots.append(entry_id)
        parents[entry_id], newest[speaker] = parent, entry_id
        trees[entry_id] = {} if parent is None else trees[parent]
        trees[entry_id][entry_id] = record
    return [run for root in roots if (run := _run(trees[root], parents)).messages]


def _run(entries: dict[str, Record], parents: dict[str, str | None]) -> Transcript:
    spoken = [entry_id for entry_id, entry in entries.items() if recognises(entry)]
    branch, at = set(), spoken[-1] if spoken else None
    while at is not None:
        branch.add(at)
        at = parents[at]
    # Calls that ran at once, and their results, hang beside the branch.
    replies = {_reply_id(entries[entry_id]) for entry_id in branch} - {""}
    conversation, calls, last_reply = Conversation(), set[str](), ""
    for entry_id, entry in entries.items():
        reply = _reply_id(entry)
        if entry_id in branch or reply in replies or calls.intersection(_ids(entry, "tool_result", "tool_use_id")):
            calls.difference_update(_ids(entry, "tool_result", "tool_use_id"))
            calls.update(_ids(entry, "tool_use", "id"))
            conversation.name = entry.first("agentId", "sessionId", "session_id") or conversation.name
            _add(conversation, entry, continues=bool(reply) and reply == last_reply)
            last_reply = reply or last_reply
        elif recognises(entry):
            conversation.leave_out("message on another branch")
    return conversation.transcript()


def _reply_id(entry: Record) -> str:
    return entry.child("message").text("id") if entry.get("type") == "assistant" else ""


def _ids(entry: Record, kind: str, key: str) -> list[str]:
    content = entry.child("message").get("content") if recognises(entry) else None
    blocks = Record(entry.where, content if isinstance(content, list) else []).items("block")
    return [block.text(key) for block in blocks if block.get("type") == kind]


def _add(conversation: Conversation, entry: Record, continues: bool) -> None:
    if entry.get("type") == "attachment":
        attachment = entry.child("attachment")
        if attachment.get("type") == "queued_command":  # typed while the agent was working
            conversation.user_turn(entry, attachment.get("prompt"), _INSERTED)
        else:
            conversation.leave_out(f"attachment of type {attachment.text('type')[:40]!r}")
    elif recognises(entry):
        content = entry.child("message").get("content")
        if entry.get("isMeta") or entry.get("isApiErrorMessage"):
            conversation.result(entry, None, content, paired=False)
        elif entry.get("type") == "assistant" or entry.get("isCompactSummary"):
            conversation.add(entry, "assistant", content, join=continues)
        elif entry.first("isSidechain", "parent_tool_use_id") and not _ids(entry, "tool_result", "tool_use_id"):
            conversation.result(entry, None, content, paired=False)  # an agent wrote its subagent's task
        else:
            conversation.user_turn(entry, content, _INSERTED)
