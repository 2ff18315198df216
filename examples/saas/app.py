"""A service that reads a document, summarises it, and makes a video of the summary."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

import documents
from customers import authenticate
from fastapi import Depends, FastAPI, HTTPException, Path, Query, Request
from fastapi.responses import JSONResponse
from standardwebhooks import Webhook, WebhookVerificationError

from sluicegate import BadInput, Client, File, TaskNotFound, TenantClient, Unavailable
from sluicegate.web import Caller, create_app

WEBHOOK = Webhook(os.environ["HOOK_SECRET"])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """Sluicegate's own API takes customers' uploads, and gives them their files and budgets."""
    app.state.client = await Client.connect()
    app.mount("/gate", create_app(app.state.client, authenticate=authenticate))
    yield


app = FastAPI(lifespan=lifespan)


def own_tasks(caller: Annotated[Caller | None, Depends(authenticate)]) -> TenantClient:
    if caller is None:
        raise HTTPException(401, "unknown token", {"WWW-Authenticate": "Bearer"})
    client: Client = app.state.client
    return client.for_tenant(caller.name)


Tasks = Annotated[TenantClient, Depends(own_tasks)]
Id = Annotated[str, Path(pattern=r"^[\w-]{1,60}$")]


@app.put("/documents/{id}", status_code=202)
async def submit(id: Id, upload: File, tasks: Tasks) -> documents.Document:
    """A document that is known stays as it is, so a repeat buys nothing, even years later."""
    with suppress(TaskNotFound):
        return await documents.get(tasks, id)
    await tasks.submit("ocr", {"file": upload}, id=id)
    return await documents.get(tasks, id)


@app.get("/documents/{id}")
async def read(id: Id, tasks: Tasks) -> documents.Document:
    return await documents.get(tasks, id)


@app.get("/invoice")
async def invoice(tasks: Tasks, months_ago: Annotated[int, Query(ge=0, le=12)] = 1) -> object:
    since, until = datetime.now(UTC).date().replace(day=1), None
    for _ in range(months_ago):
        since, until = (since - timedelta(days=1)).replace(day=1), str(since)
    rows = await tasks.usage(by="handler", since=str(since), until=until)
    credits = {row.group["handler"]: row.usage["credits"] for row in rows}
    return {"month": f"{since:%Y-%m}", "credits": credits}


@app.post("/hooks", status_code=204)
async def task_ended(request: Request) -> None:
    """Here you would mail the customer. A repeat of an event has the same `webhook-id`."""
    try:
        task = WEBHOOK.verify(await request.body(), dict(request.headers))["data"]
    except (WebhookVerificationError, ValueError):
        raise HTTPException(401, "wrong signature") from None
    print(f"To {task['tenant']}: {task['id']} is {task['status']}", flush=True)


@app.exception_handler(BadInput)
def refuse(request: Request, error: BadInput) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, TaskNotFound) else 422)


@app.exception_handler(Unavailable)
def unavailable(request: Request, error: Unavailable) -> JSONResponse:
    return JSONResponse({"detail": "try again shortly"}, 503)
