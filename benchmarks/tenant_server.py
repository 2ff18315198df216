"""The web app, served as by `sluicegate serve`, for callers with tokens such as `tenant:t1`."""

import asyncio
import sys
from typing import cast

from fastapi import Request

from sluicegate import Client
from sluicegate.web import Caller, create_app
from sluicegate.web.auth import Role
from sluicegate.web.server import listen, serving


async def by_role(request: Request) -> Caller | None:
    role, _, name = request.headers.get("authorization", "").removeprefix("Bearer ").partition(":")
    return Caller(cast(Role, role), name) if name else None


async def main(port: int) -> None:
    app = create_app(await Client.connect(), authenticate=by_role)
    async with serving(app, listen("127.0.0.1", port)) as url:
        print(url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
