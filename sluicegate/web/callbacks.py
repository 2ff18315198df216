"""Where providers call back. The address is its own proof, so these requests need no token."""

from contextlib import suppress

from fastapi import APIRouter, Request
from starlette.requests import ClientDisconnect

from sluicegate.client import Client
from sluicegate.handlers.http.callbacks import LARGEST_CALLBACK
from sluicegate.web.sizes import leave_unchecked

router = APIRouter(include_in_schema=False)


@router.api_route("/callbacks/{token}", methods=["POST", "PUT", "GET"])
async def callback(token: str, request: Request) -> dict[str, bool]:
    """The reply says nothing of the task. Some providers count only 200 as received."""
    client: Client = request.app.state.client
    await client.callbacks.address(token)  # before a stranger's body is read
    await client.callback(token, await _body(request), request.headers)
    return {"received": True}


async def _body(request: Request) -> bytes:
    """Empty if it is too large, as one that holds the job's whole result may well be."""
    leave_unchecked(request)
    body = bytearray()
    with suppress(ClientDisconnect):
        async for piece in request.stream():
            body += piece
            if len(body) > LARGEST_CALLBACK:
                return b""
        return bytes(body)
    return b""
