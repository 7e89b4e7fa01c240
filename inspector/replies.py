"""Every failure is a Problem in JSON, with the HTTP status that fits its cause."""

from __future__ import annotations

import json
from http import HTTPStatus
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from ..proto.errors import Evicted, NetworkError, NotAllowed, UnknownFlow, UnknownState, UsageError
from .conflicts import ConflictChanged
from .previews import UnknownPath
from .text import clip

_STATUSES: list[tuple[Any, int]] = [
    ((UnknownFlow, UnknownState, UnknownPath), 404),
    (ConflictChanged, 409),
    (NotAllowed, 403),
    (UsageError, 400),
    (NetworkError, 503),
]


class ExactJSON(JSONResponse):
    """In ASCII, which can hold a lone surrogate."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False).encode()


async def explain(request: Request, error: Exception) -> JSONResponse:
    kind, message, headers = "Evicted" if isinstance(error, Evicted) else type(error).__name__, str(error), None
    status = next((status for kinds, status in _STATUSES if isinstance(error, kinds)), 500)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        status, kind, message = 400, "InvalidRequest", f"{first['loc'][-1]}: {first['msg']}"
    elif isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
        kind = HTTPStatus(status).phrase.replace(" ", "")
    return JSONResponse({"error": kind, "message": clip(message, 1000)}, status, headers)
