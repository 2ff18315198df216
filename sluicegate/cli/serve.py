"""`worker` and `dev`: the commands that run tasks until they are stopped."""

import asyncio
import gc
import logging
import signal
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import temporalio.client
import typer
from temporalio.runtime import (
    LogForwardingConfig,
    LoggingConfig,
    PrometheusConfig,
    Runtime,
    TelemetryConfig,
)

from sluicegate.batch.server import DIRECTORY
from sluicegate.cli.common import ConfigFile, command, log_to_stderr, note, say
from sluicegate.client import Client
from sluicegate.client.converters import configured_converter
from sluicegate.embedded import EmbeddedServer, embedded_server
from sluicegate.handlers.catalog import Catalog
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput, ConfigError
from sluicegate.recovery.gauges import BUCKETS
from sluicegate.worker import Worker

DEFAULT_PORT = 7233


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


LogLevel = Annotated[Level, typer.Option(case_sensitive=False, help="The least that is logged.")]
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
    """Run a worker on an existing Temporal."""
    log_to_stderr(log_level)
    settings = _load(config)
    runtime = _runtime(metrics_host, metrics_port)
    await _serve(await Client.connect(config=settings, runtime=runtime))


@command
async def dev(
    port: Annotated[int, typer.Option(help="Temporal's port.")] = DEFAULT_PORT,
    ui_port: Annotated[int, typer.Option(help="The web UI's port.")] = 8233,
    data: Annotated[Path, typer.Option(metavar="DIR", help="Where tasks are stored.")] = DIRECTORY,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_level: LogLevel = Level.INFO,
    config: ConfigFile = None,
) -> None:
    """Run an embedded Temporal, with its web UI, and a worker."""
    log_to_stderr(log_level)
    settings = _load(config)
    runtime = _runtime(metrics_host, metrics_port)
    async with embedded_server(data, port=port, ui_port=ui_port) as server:
        say(f"Temporal: {server.address}, stored in {data}")
        say(f"Web UI: {server.ui_url}")
        if port != DEFAULT_PORT:
            say(f"Other commands need: export TEMPORAL_ADDRESS={server.address}")
        await _serve(await connect_embedded(server, settings, runtime))


async def connect_embedded(
    server: EmbeddedServer, config: Config, runtime: Runtime | None = None
) -> Client:
    """Connect without the namespace, key and TLS that the environment holds for another server."""
    temporal = await temporalio.client.Client.connect(server.address, runtime=runtime)
    return Client(temporal, config=config)


def _load(file: Path | None) -> Config:
    """Find every fault of the configuration before a server is started or called."""
    config = Config.load(file)
    configured_converter(config)
    catalog = Catalog(config)
    catalog.check_credentials()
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
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    async with Worker(client):
        # From here on a signal drains the worker, where before it cancelled the start.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
        gc.freeze()  # or each full collection walks all that was imported, and sends leave late
        say(f"Worker ready. Handlers: {', '.join(client.catalog.handlers)}")
        await stop.wait()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        note("Stopping once the submits in flight have finished. Ctrl-C now abandons them.")
