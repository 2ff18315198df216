"""The HTTP API: a route for each of the client's methods, under that method's name."""

from typing import Any

from fastapi import APIRouter, Request

from sluicegate.web.api import actions, bulk, files, reports, tasks, tokens, waiting
from sluicegate.web.auth import Anyone

router = APIRouter(generate_unique_id_function=lambda route: route.name)
for part in (tasks, waiting, actions, bulk, reports, files, tokens):
    router.include_router(part.router, prefix="/v1")


@router.get("/openapi.json", include_in_schema=False)
async def openapi(request: Request, caller: Anyone) -> dict[str, Any]:
    return {**request.app.openapi(), "servers": [{"url": request.scope.get("root_path") or "/"}]}
