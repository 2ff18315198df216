"""A service that reads and summarises documents.

The tenant is whoever the token belongs to, never a field.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import customers
import documents
from documents import READING, Document
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, HttpUrl

from sluicegate import (
    BadInput,
    Client,
    TaskConflict,
    TaskNotFound,
    TenantClient,
    Unavailable,
)


class NewDocument(BaseModel):
    model_config = ConfigDict(extra="forbid")

    url: HttpUrl
    pages: Annotated[int, Field(gt=0, le=1000)]
    """It is reserved from the plan, and then corrected to what the provider has counted."""


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.client = await Client.connect()
    yield


app = FastAPI(lifespan=lifespan)


def authenticate(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    if name := customers.find_by_token(bearer.credentials):
        return name
    raise HTTPException(401, "unknown token", {"WWW-Authenticate": "Bearer"})


Customer = Annotated[str, Depends(authenticate)]


def own_tasks(customer: Customer, request: Request) -> TenantClient:
    client: Client = request.app.state.client
    return client.for_tenant(customer)


Tasks = Annotated[TenantClient, Depends(own_tasks)]


@app.put("/documents/{id}", status_code=202)
async def submit(id: str, document: NewDocument, tasks: Tasks) -> Document:
    """The caller names the document, so a repeated request buys no second job."""
    await documents.start(tasks, id, str(document.url), document.pages)
    return await documents.get(tasks, id)


@app.get("/documents/{id}")
async def read(id: str, tasks: Tasks) -> Document:
    return await documents.get(tasks, id)


@app.get("/documents")
async def latest(tasks: Tasks) -> list[str]:
    found = tasks.list(id_prefix=READING, limit=100)
    return [task.id.removeprefix(READING) async for task in found]


@app.delete("/documents/{id}", status_code=202)
async def cancel(id: str, tasks: Tasks) -> None:
    await tasks.cancel(READING + id)


@app.get("/usage")
async def usage(tasks: Tasks) -> dict[str, int]:
    """The pages of this month, with those of the documents that are being read."""
    [budget] = await tasks.budgets()
    return {"pages": int(budget.used), "of": int(budget.limit)}


@app.exception_handler(BadInput)
def refuse(request: Request, error: BadInput) -> JSONResponse:
    status = {TaskNotFound: 404, TaskConflict: 409}.get(type(error), 422)
    return JSONResponse({"detail": str(error)}, status)


@app.exception_handler(Unavailable)
def unavailable(request: Request, error: Unavailable) -> JSONResponse:
    return JSONResponse({"detail": "try again shortly"}, 503)
