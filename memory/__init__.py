"""An agent's memory on a flow: a small context that keeps the facts, recorded tool calls, and recall."""

from .context.builder import Context
from .errors import (
    BudgetTooSmall,
    InvalidTranscript,
    ModelError,
    OutcomeUnknown,
    OutputErased,
    OutputNotStored,
    SummaryRejected,
)
from .importing.transcripts import Transcript, read_transcripts
from .memory import Memory
from .messages.steps import ERASED, Step
from .recall.embedding import MiniLM
from .recall.index import Hit
from .recorder.tools import ToolCall
from .redacting import redact_call, redact_message
from .revision import Revision
from .summaries import OpenAISummariser, SummaryRequest
from .tree import Subgoal

__all__ = [
    "ERASED",
    "BudgetTooSmall",
    "Context",
    "Hit",
    "InvalidTranscript",
    "Memory",
    "MiniLM",
    "ModelError",
    "OpenAISummariser",
    "OutcomeUnknown",
    "OutputErased",
    "OutputNotStored",
    "Revision",
    "Step",
    "Subgoal",
    "SummaryRejected",
    "SummaryRequest",
    "ToolCall",
    "Transcript",
    "read_transcripts",
    "redact_call",
    "redact_message",
]
