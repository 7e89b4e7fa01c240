"""The ASGI app."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from fastapi import FastAPI

from .access import Guard, check_token

if TYPE_CHECKING:
    from ..cloud.aggregator import Aggregator
    from ..edge import Replica


def create_app(holder: Replica | Aggregator, token: str, *, hosts: Iterable[str] = ()) -> FastAPI:
    """The inspector of an open replica or aggregator, which stays the caller's to close."""
    app = FastAPI(docs_url=None, redoc_url=None, openapi_url="/api/openapi.json")
    app.add_middleware(Guard, token=check_token(token, "the token"), hosts=list(hosts))

    @app.get("/api/flows")
    def flows() -> dict[str, object]:
        return {"items": [{"name": name} for name in holder.flows()], "next": None}

    return app
