"""Puts the app together."""

import asyncio
from collections.abc import Collection
from importlib import metadata

from fastapi import FastAPI

from sluicegate.client import Client
from sluicegate.web import api, callbacks, codec, errors
from sluicegate.web.auth import Authenticate, Tokens
from sluicegate.web.dashboard import add_dashboard
from sluicegate.web.hiding import BudgetUnits
from sluicegate.web.middleware import BodyLimit, SafeHeaders
from sluicegate.web.paths import KeepEscapes


def create_app(
    client: Client,
    *,
    authenticate: Authenticate | None = None,
    trusted_origins: Collection[str] = (),
) -> FastAPI:
    """The app that `sluicegate serve` runs. It stores nothing, and can be mounted under a prefix.

    `authenticate` takes a request and returns its `Caller`, or None to refuse it. By default the
    tokens in the environment decide. Pages of `trusted_origins`, such as "https://app.example",
    may make changes with a user's cookies, as the app's own pages may.
    """
    app = FastAPI(
        title="Sluicegate",
        version=metadata.version("sluicegate"),
        openapi_url=None,  # FastAPI's own route would need no token
        redirect_slashes=False,
    )
    app.state.client = client
    app.state.budget_units = BudgetUnits(client)
    app.state.authenticate = authenticate or Tokens.from_environment()
    app.state.trusted_origins = frozenset(trusted_origins)
    app.state.closing = asyncio.Event()  # set when the server stops, to end long requests
    for middleware in (KeepEscapes, BodyLimit, SafeHeaders):
        app.add_middleware(middleware)
    errors.handle(app)
    app.router.routes += codec.routes(client.config.temporal_ui_url)
    app.include_router(api.router)
    add_dashboard(app)
    app.include_router(callbacks.router)

    @app.get("/healthz", include_in_schema=False)
    async def healthz() -> dict[str, str]:
        """Says that this process serves. Restarting it would not bring Temporal back."""
        return {"status": "ok"}

    return app
