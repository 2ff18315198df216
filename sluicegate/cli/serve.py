"""`worker` and `dev`: the commands that run tasks until they are stopped."""

import asyncio
import gc
import logging
import signal
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Annotated

import typer
from temporalio.runtime import (
    LogForwardingConfig,
    LoggingConfig,
    PrometheusConfig,
    Runtime,
    TelemetryConfig,
)

from sluicegate.cli import web
from sluicegate.cli.common import command, log_to_stderr, note, on_stop, say
from sluicegate.cli.options import ConfigFile, Level, LogLevel
from sluicegate.client import Client
from sluicegate.client.connection import connect_local
from sluicegate.client.converters import configured_converter
from sluicegate.embedded import embedded_server
from sluicegate.handlers.catalog import Catalog
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput, ConfigError
from sluicegate.recovery.gauges import BUCKETS
from sluicegate.store.disk import DEFAULT_DIRECTORY
from sluicegate.worker import Worker, check_startable

DEFAULT_PORT = 7233

MetricsPort = Annotated[
    int | None, typer.Option(min=1, max=65535, help="Serve Prometheus metrics on this port.")
]
MetricsHost = Annotated[str, typer.Option(help="The IP address that metrics are served on.")]


@command
async def worker(
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_level: LogLevel = Level.INFO,
    config: ConfigFile = None,
) -> None:
    log_to_stderr(log_level)
    settings = _load(config)
    runtime = _runtime(metrics_host, metrics_port)
    await _serve(await Client.connect(config=settings, runtime=runtime))


@command
async def dev(
    port: Annotated[int, typer.Option(help="Temporal's port.")] = DEFAULT_PORT,
    ui_port: Annotated[int, typer.Option(help="The port of Temporal's web UI.")] = 8233,
    web_port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port of the dashboard and the API.")
    ] = web.DEFAULT_PORT,
    data: Annotated[
        Path, typer.Option(metavar="DIR", help="Where tasks are stored.")
    ] = DEFAULT_DIRECTORY,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_level: LogLevel = Level.INFO,
    config: ConfigFile = None,
) -> None:
    log_to_stderr(log_level)
    settings = _load(config)
    runtime = _runtime(metrics_host, metrics_port)
    async with AsyncExitStack() as stack:
        try:
            site = stack.enter_context(closing(web.Site("127.0.0.1", web_port, or_any_port=True)))
        except ImportError as error:
            site = None
            note(f"No dashboard: {error}")
        server = await stack.enter_async_context(embedded_server(data, port=port, ui_port=ui_port))
        say(f"Temporal: {server.address}, stored in {data}")
        say(f"Web UI: {server.ui_url}")
        if port != DEFAULT_PORT:
            say(f"Other commands need: export TEMPORAL_ADDRESS={server.address}")
        settings = settings.model_copy(update={"temporal_ui_url": server.ui_url})
        client = Client(await connect_local(server.address, runtime), config=settings)
        if site:
            await stack.enter_async_context(site.serving(client))
        await _serve(client)


def _load(file: Path | None) -> Config:
    """Find every fault of the configuration before a server is started or called."""
    config = Config.load(file)
    configured_converter(config)
    catalog = Catalog(config)
    check_startable(catalog)
    if not catalog.handlers:
        raise ConfigError("no handler is configured; `sluicegate init` writes a starter file")
    return config


def _runtime(host: str, port: int | None) -> Runtime:
    """Pass the SDK core's warnings to our log, and serve metrics if there is a port for them."""
    forwarding = LogForwardingConfig(logging.getLogger("temporalio.core"))
    logs = LoggingConfig(LoggingConfig.default.filter, forwarding)
    if port is None:
        return Runtime(telemetry=TelemetryConfig(logs))
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    metrics = PrometheusConfig(
        address,
        counters_total_suffix=True,
        durations_as_seconds=True,
        histogram_bucket_overrides=BUCKETS,
    )
    try:
        runtime = Runtime(telemetry=TelemetryConfig(logs, metrics))
    except (ValueError, RuntimeError) as error:
        raise BadInput(f"cannot serve metrics on {address}: {error}") from None
    say(f"Metrics: http://{address}/metrics")
    return runtime


async def _serve(client: Client) -> None:
    stop = asyncio.Event()
    async with Worker(client):
        # From here on a signal drains the worker, where before it cancelled the start.
        on_stop(stop.set)
        gc.freeze()  # or each full collection walks all that was imported, and sends leave late
        say(f"Worker ready. Handlers: {', '.join(client.catalog.handlers)}")
        await stop.wait()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        note("Stopping once the submits in flight have finished. Ctrl-C now abandons them.")
