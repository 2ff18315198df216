"""`serve`, and the part of `dev` that does the same."""

import asyncio
import os
import secrets
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Annotated

import typer

from sluicegate.cli.common import command, log_to_stderr, note, on_stop, say
from sluicegate.cli.options import ConfigFile, Level, LogLevel
from sluicegate.client import Client
from sluicegate.model.errors import BadInput
from sluicegate.recovery.alarm import Watchdog

DEFAULT_PORT = 8240


class Site:
    """The tokens and the port, which are checked before anything slow is started."""

    def __init__(self, host: str, port: int, *, or_any_port: bool = False) -> None:
        """Raises `ImportError` without the extra `web`."""
        from sluicegate.web.auth import TOKEN, Tokens
        from sluicegate.web.server import listen

        self._made_up = None if os.environ.get(TOKEN, "").strip() else secrets.token_hex(24)
        self._tokens = Tokens.from_environment(otherwise=self._made_up)
        try:
            self._listener = listen(host, port)
        except BadInput as error:
            if not or_any_port:
                raise
            note(f"{error}, so the dashboard is on another port")
            self._listener = listen(host, 0)

    def close(self) -> None:
        self._listener.close()

    @asynccontextmanager
    async def serving(self, client: Client, banner: str = "") -> AsyncIterator[None]:
        from sluicegate.web import create_app
        from sluicegate.web.server import serving

        app = create_app(client, authenticate=self._tokens)
        app.state.banner = banner
        async with serving(app, self._listener) as url:
            link = f"{url}/sign-in?token={self._made_up}" if self._made_up else url
            say(f"Dashboard and API: {link}")
            if self._made_up:
                note("That token lasts until this command ends. Set SLUICEGATE_TOKEN to keep one.")
            yield


@command
async def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free one.")] = DEFAULT_PORT,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    log_level: LogLevel = Level.INFO,
    config: ConfigFile = None,
) -> None:
    log_to_stderr(log_level)
    try:
        site = Site(host, port)
    except ImportError as error:
        raise BadInput(str(error)) from None
    with closing(site):
        client, stop = await Client.connect(config=config), asyncio.Event()
        on_stop(stop.set)
        client.deployment.storage.check()
        watchdog = Watchdog(client.deployment, client.config)
        async with site.serving(client), asyncio.TaskGroup() as group:
            watching = group.create_task(watchdog.run())
            await stop.wait()
            watching.cancel()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
