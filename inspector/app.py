"""The ASGI app: the API, the page's files, and the guard around both."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from ..cloud import Aggregator
from ..edge import Replica
from ..proto.errors import FlowStateError
from .access import Guard, check_token
from .api import routes
from .models import Problem
from .replies import explain
from .source import Source

_STATIC = Path(__file__).with_name("static")


def create_app(holder: Replica | Aggregator, token: str, *, hosts: Iterable[str] = ()) -> FastAPI:
    """The inspector of an open replica or aggregator, which stays the caller's to close.

    `hosts` are the names, besides localhost, under which a proxy on this machine may reach it.
    """
    source = Source(holder)
    app = FastAPI(
        title="FlowState inspector",
        version="1",
        openapi_url="/api/openapi.json",
        docs_url=None,  # those pages load their scripts from the network
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(Guard, token=check_token(token, "the token"), hosts=list(hosts))
    for kind in (FlowStateError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, explain)
    app.include_router(
        routes(source),
        prefix="/api",
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # for the description; the guard does the checking
        responses={"default": {"model": Problem, "description": "What went wrong"}},
    )
    app.mount("/static", StaticFiles(directory=_STATIC))

    @app.get("/", include_in_schema=False)
    def page() -> FileResponse:
        return FileResponse(_STATIC / "index.html")

    @app.get("/healthz", tags=["fleet"])
    def get_health() -> dict[str, str]:
        """Needs no token."""
        try:
            source.host.database.value("SELECT 1 FROM flows LIMIT 1")
        except FlowStateError:
            raise HTTPException(503, "the database cannot be read") from None
        return {"status": "ok"}

    return app
