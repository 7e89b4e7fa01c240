"""An agent's memory on a flow: a small context that keeps the facts, recorded tool calls, and recall."""

from .context import Context
from .embedding import MiniLM
from .errors import InvalidTranscript, ModelError, OutcomeUnknown, OutputErased, OutputNotStored, SummaryRejected
from .memory import Memory
from .recall import Hit
from .redacting import redact_call, redact_message
from .revision import Revision
from .steps import ERASED, Step
from .summaries import OpenAISummariser, SummaryRequest
from .tools import ToolCall
from .transcripts import Transcript, read_transcripts
from .tree import Subgoal

__all__ = [
    "ERASED",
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
