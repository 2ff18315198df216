"""`init` and `check`: writing a configuration and validating it."""

import os
from collections.abc import AsyncIterator
from importlib.resources import files
from pathlib import Path

from sluicegate.batch.server import server_configured
from sluicegate.cli.common import AsJson, ConfigFile, command, complain, print_json, say
from sluicegate.client import Client
from sluicegate.handlers.catalog import Catalog
from sluicegate.model.config import DEFAULT_FILE, Config
from sluicegate.model.errors import BadInput, ConfigError, SluicegateError, Unavailable


@command
async def init(as_json: AsJson = False, config: ConfigFile = None) -> None:
    """Write a commented starter file. An existing file is never overwritten."""
    path = Path(config or os.environ.get("SLUICEGATE_CONFIG") or DEFAULT_FILE)
    try:
        with path.open("xb") as file:  # noqa: ASYNC230
            file.write(files("sluicegate.cli").joinpath("starter.toml").read_bytes())
    except OSError as error:
        raise BadInput(f"will not write {path}: {error.strerror}") from None
    if as_json:
        print_json({"file": str(path)})
    else:
        say(f"Wrote {path}. Describe your provider in it, then run `sluicegate check`.")


@command
async def check(as_json: AsJson = False, config: ConfigFile = None) -> int:
    """Validate the file, its credentials and the connection to Temporal."""
    findings: dict[str, str] = {}
    status = 0
    try:
        async for subject, finding in _examine(config):
            findings[subject] = finding
            if not as_json:
                say(f"{subject:<12} {finding}")
    except SluicegateError as error:
        findings["error"] = str(error)
        status = complain(error)
    if as_json:
        print_json({"ok": not status, **findings})
    return status


async def _examine(file: Path | None) -> AsyncIterator[tuple[str, str]]:
    """Yield what is found, up to the first fault."""
    config = Config.load(file)
    if not config.path:
        raise ConfigError(f"there is no {DEFAULT_FILE} here; `sluicegate init` writes one")
    catalog = Catalog(config)
    yield "file", str(config.path)
    yield "handlers", ", ".join(catalog.handlers) or "none"
    yield "providers", ", ".join(_limits(name, catalog) for name in catalog.providers) or "none"
    catalog.check_credentials()
    yield "credentials", "every key variable is set; no provider was called"
    try:
        client = await Client.connect(config=config)
    except Unavailable:
        if server_configured():
            raise
        yield "temporal", "none is configured or running; `dev` and `run` bring their own"
        return
    address = client.temporal.service_client.config.target_host
    yield "temporal", f"connected to {address}, namespace {client.temporal.namespace}"
    try:
        await client.status()
    except Unavailable:
        yield "worker", "none answers, so tasks will wait; start `sluicegate worker`"
    else:
        yield "worker", "running"


def _limits(name: str, catalog: Catalog) -> str:
    provider = catalog.limits(name)
    limits = [str(window) for window in provider.rate] or ["no rate limit"]
    if provider.concurrency is not None:
        limits.append(f"{provider.concurrency} at once")
    return f"{name} ({', '.join(limits)})"
