"""The app on a real server, and HTTP clients for it."""

from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import httpx
from fastapi import FastAPI

from sluicegate import Client
from sluicegate.web import Caller, TenantCaps, Tokens, create_app
from sluicegate.web.server import listen, serving

TOKEN = "the-operators-token"
READ_TOKEN = "the-readers-token"
FOR_TENANTS = {
    *("submit", "page", "count", "get", "wait", "watch", "why", "cancel", "retry"),
    *("pause_task", "resume_task", "erase", "usage", "budgets", "openapi"),
    *("upload", "delete_uploads", "files", "open"),
}
"""The API's operations that a tenant may call."""
AMPLE = TenantCaps(1000, 1000, 1000, 1000, 1000)
"""Caps that no test meets unless it means to."""


@dataclass
class Site:
    url: str
    """With the prefix, and no slash at the end."""
    app: FastAPI
    client: Client
    stack: AsyncExitStack

    def __post_init__(self):
        self.operator = self.http(TOKEN)
        self.reader = self.http(READ_TOKEN)
        self.stranger = self.http()

    def http(self, token=None, **headers):
        if token is not None:
            headers["Authorization"] = f"Bearer {token}"
        # Without TLS there is no need to load certificates, which is slow.
        http = httpx.AsyncClient(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
        )
        self.stack.push_async_callback(http.aclose)
        return http

    async def tenant(self, name):
        """A client with a token from `POST /v1/tokens`."""
        made = ok(await self.operator.post("/v1/tokens", json={"tenant": name}), 201)
        return self.http(made["token"])


@asynccontextmanager
async def served(client, *, prefix="", listener=None, authenticate=None, **options):
    """With a `prefix`, the app is mounted in another. A `listener` has a port known beforehand."""
    authenticate = authenticate or Tokens(TOKEN, READ_TOKEN)
    outer = app = create_app(client, authenticate=authenticate, **{"tenant_caps": AMPLE} | options)
    if prefix:
        outer = FastAPI()
        outer.mount(prefix, app)
    listener = listener or listen("127.0.0.1", 0)
    async with serving(outer, listener) as url, AsyncExitStack() as stack:
        yield Site(url + prefix, app, client, stack)


def ok(reply, status=200):
    assert reply.status_code == status, reply.text
    return reply.json() if reply.content else None


def refusal(reply):
    """An error's status and code."""
    return reply.status_code, reply.json()["error"]["code"]


def events(text):
    """The server-sent events in a text, each as a dictionary of its fields."""
    blocks = [block for block in text.split("\n\n") if "data: " in block]
    return [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]


async def by_role(request):
    """An `authenticate` for tokens such as `tenant:t1`."""
    role, _, name = request.headers.get("authorization", "").removeprefix("Bearer ").partition(":")
    return Caller(role, name) if name else None


def open_to_tenants(*params, **handler):
    """A handler's table, with which tenants may use it and set these parameters."""
    return {"tenants": {"params": params}, **handler}


@asynccontextmanager
async def reachable(deploy, config, *handlers, **options):
    """A deployment whose `public_url` is served, so that providers can call it back."""
    with listen("127.0.0.1", 0) as listener:
        public = {"public_url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        client = await deploy(config | public, handlers, **options)
        async with served(client, listener=listener) as site:
            yield site
