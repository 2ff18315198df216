"""Puts the app together."""

import asyncio
from collections.abc import Collection
from importlib import metadata

from fastapi import FastAPI

from sluicegate.client import Client
from sluicegate.web import api, callbacks, codec, errors
from sluicegate.web.auth import Authenticate, Tokens
from sluicegate.web.caps import CapTenants, TenantCaps
from sluicegate.web.dashboard import add_dashboard
from sluicegate.web.middleware import SafeHeaders, StreamLargeReplies
from sluicegate.web.paths import KeepEscapes
from sluicegate.web.sizes import SizeLimits
from sluicegate.web.watches import Watches


def create_app(
    client: Client,
    *,
    authenticate: Authenticate | None = None,
    trusted_origins: Collection[str] = (),
    tenant_caps: TenantCaps | None = None,
) -> FastAPI:
    """The app that `sluicegate serve` runs. It can be mounted under a prefix.

    `authenticate` takes a request and returns its `Caller`, or None to refuse it. By default the
    tokens in the environment decide. Pages of `trusted_origins`, such as "https://app.example",
    may make changes with a user's cookies, as the app's own pages may. `tenant_caps` says how
    much each tenant may ask of this app.
    """
    app = FastAPI(
        title="Sluicegate",
        version=metadata.version("sluicegate"),
        openapi_url=None,  # FastAPI's own route would need no token
        redirect_slashes=False,
    )
    app.state.client = client
    app.state.authenticate = authenticate or Tokens.from_environment()
    app.state.trusted_origins = frozenset(trusted_origins)
    app.state.closing = asyncio.Event()  # set when the server stops, to end long requests
    app.state.watches = Watches()
    # From the innermost to the outermost.
    app.add_middleware(KeepEscapes)
    app.add_middleware(SizeLimits)
    app.add_middleware(StreamLargeReplies)
    app.add_middleware(CapTenants, tenant_caps or TenantCaps())
    app.add_middleware(SafeHeaders)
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
