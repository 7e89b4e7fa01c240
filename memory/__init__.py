"""An agent's memory on a flow: a small context that keeps the facts, recorded tool calls, and recall."""

from .asynchronous import AsyncMemory
from .context.builder import Context
from .errors import (
    AmbiguousCall,
    BudgetTooSmall,
    InvalidTranscript,
    KeyReused,
    ModelError,
    OutcomeUnknown,
    OutputErased,
    OutputNotStored,
    RepeatedCall,
    SummaryRejected,
)
from .importing.transcripts import Transcript, read_transcripts
from .memory import Memory
from .messages.neutral import ERASED
from .messages.steps import Step
from .recall.embedding import MiniLM
from .recall.index import Hit
from .recorder.calls import ToolCall
from .redacting import redact_call, redact_message
from .revision import Revision
from .summaries import OpenAISummariser, SummaryRequest
from .tree import Subgoal

__all__ = [
    "ERASED",
    "AmbiguousCall",
    "AsyncMemory",
    "BudgetTooSmall",
    "Context",
    "Hit",
    "InvalidTranscript",
    "KeyReused",
    "Memory",
    "MiniLM",
    "ModelError",
    "OpenAISummariser",
    "OutcomeUnknown",
    "OutputErased",
    "OutputNotStored",
    "RepeatedCall",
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
