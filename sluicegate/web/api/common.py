"""What the API's routes share."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response, Security
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from sluicegate.client import Client, TenantClient
from sluicegate.web import paths  # noqa: F401  it registers `{id:segment}`
from sluicegate.web.auth import Anyone, identify
from sluicegate.web.errors import ErrorReply


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def identified_first(request: Request) -> Response:
            """FastAPI would read and parse a stranger's body before it ran any dependency."""
            await identify(request)
            return await handle(request)

        return identified_first


def new_router(tag: str) -> APIRouter:
    return APIRouter(
        route_class=_Route,
        tags=[tag],
        dependencies=[Security(HTTPBearer(auto_error=False))],  # only for the OpenAPI document
        responses={
            "4XX": {"model": ErrorReply, "description": "The request was refused"},
            "5XX": {"model": ErrorReply, "description": "The request could not be served"},
        },
    )


async def _client(request: Request) -> Client:
    client: Client = request.app.state.client
    return client


WholeClient = Annotated[Client, Depends(_client)]


async def _view(client: WholeClient, caller: Anyone) -> Client | TenantClient:
    return client.for_tenant(caller.name) if caller.role == "tenant" else client


View = Annotated[Client | TenantClient, Depends(_view)]
"""All that the caller may reach. A route that admits tenants uses nothing else."""
