"""`check`: validating a configuration, and the deployment that it belongs to."""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from temporalio.client import WorkflowUpdateFailedError
from temporalio.service import RPCError

from sluicegate.cli.common import command, complain, print_json, say
from sluicegate.cli.options import AsJson, ConfigFile
from sluicegate.client import Client
from sluicegate.client.connection import (
    WORKER_TIMEOUT,
    NoWorker,
    connection_settings,
    reaching_temporal,
)
from sluicegate.client.converters import configured_converter
from sluicegate.handlers.catalog import Catalog, provider_of
from sluicegate.model.config import DEFAULT_FILE, Config
from sluicegate.model.errors import ConfigError, SluicegateError, Unavailable
from sluicegate.model.limits import slots_in
from sluicegate.model.reports import ProviderStatus
from sluicegate.store.deployment import Deployment
from sluicegate.store.encryption import PLAIN, Encryption
from sluicegate.store.retries import cause
from sluicegate.worker import check_startable


@command
async def check(as_json: AsJson = False, config: ConfigFile = None) -> int:
    findings: dict[str, str] = {}
    status = 0
    try:
        async for subject, finding in _examine(config):
            findings[subject] = f"{findings.get(subject, '')}\n{finding}".lstrip()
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
    yield (
        "providers",
        ", ".join(_file_limits(name, catalog) for name in catalog.providers) or "none",
    )
    if budgets := list(_other_limits(catalog)):
        yield "usage", "; ".join(budgets)
    if uncounted := list(_uncounted(catalog)):
        yield (
            "not counted",
            f"{'; '.join(uncounted)}. If it is paid for, give it `prices` or `usage`",
        )
    if keyless := list(_handlers_without_keys(catalog)):
        yield (
            "pool",
            f"none for {', '.join(keyless)}, where only accounts have keys. A task that names no "
            "account is refused, and one that was accepted earlier waits. List your own accounts "
            "in the provider's `pool`, give the handler an `api_key_env`, or set `require_account`",
        )
    check_startable(catalog)
    yield "storage", str(catalog.storage.where)
    if config.webhooks:
        yield "webhooks", f"{', '.join(config.webhooks)}; none was called"
    yield "credentials", "every key variable is set; no provider was called"
    if converter := configured_converter(config):
        yield "encryption", _describe_codec(converter.payload_codec, config)
    try:
        client = await Client.connect(config=config)
    except Unavailable:
        if connection_settings():
            raise
        yield "temporal", "none is configured or running; `dev` and `run` bring their own"
        return
    address = client.temporal.service_client.config.target_host
    yield "temporal", f"connected to {address}, namespace {client.temporal.namespace}"
    try:
        status = await client.status()
    except NoWorker:
        yield "worker", "none answers, so tasks will wait; start `sluicegate worker`"
        return
    yield "worker", "running"
    yield "limits", "in force: " + ", ".join(map(_limits_in_force, status.providers))
    for alert in status.attention:
        yield "attention", str(alert)
    await _try_an_update(client.deployment)


async def _try_an_update(deployment: Deployment) -> None:
    """The ledger has no update of this name, so a worker rejects it and nothing is written."""
    with reaching_temporal(), suppress(WorkflowUpdateFailedError):
        try:
            await deployment.ledger.execute_update("check", rpc_timeout=WORKER_TIMEOUT)
        except RPCError as error:
            raise Unavailable(
                f"Temporal refuses workflow updates, which Sluicegate needs: {cause(error)}"
            ) from error


def _describe_codec(codec: object, config: Config) -> str:
    if not isinstance(codec, Encryption):
        return f"as {config.data_converter} does it" if codec else "none, by data_converter"
    writes = "writes plain text" if codec.writes == PLAIN else f"writes with key {codec.writes}"
    return f"{writes}, and reads with {', '.join(sorted(codec.reads))}"


def _file_limits(name: str, catalog: Catalog) -> str:
    settings = catalog.limits(name)
    own = [limit for owners in settings.limits.values() for limit in owners.get("", ())]
    others = (limit.name for limit in own if slots_in([limit]) is None)
    return _limits(name, others, slots_in(own), settings.pool or ())


def _handlers_without_keys(catalog: Catalog) -> Iterator[str]:
    """Those that refuse a task without an account, though the file does not ask for that."""
    for key, handler in catalog.handlers.items():
        provider = provider_of(handler)
        if catalog.lacks_key(key, provider) and not catalog.providers[provider].require_account:
            yield f"handler {key} at {provider}"


def _uncounted(catalog: Catalog) -> Iterator[str]:
    """The handlers that can spend without a budget of the file seeing it."""
    tenants = [tenant.budget for tenant in catalog.config.tenants.values()]
    for key, handler in catalog.handlers.items():
        table = catalog.providers[provider_of(handler)]
        budgets = [*tenants, table.budget, *(each.budget for each in table.accounts.values())]
        units = {limit.unit for limits in budgets for limit in limits or ()}
        if lacking := sorted(unit for unit in units if not handler.estimator.gives(unit)):
            yield f"handler {key} by budgets in {', '.join(lacking)}"


def _other_limits(catalog: Catalog) -> Iterator[str]:
    """The file's rates and budgets for accounts and tenants."""
    config = catalog.config
    rules: dict[str, Sequence[object]] = {
        f"tenant {name}": tenant.budget or () for name, tenant in config.tenants.items()
    }
    for provider, table in config.providers.items():
        for name, account in table.accounts.items():
            rules[f"account {provider}/{name}"] = [*(account.rate or ()), *(account.budget or ())]
    return (f"{owner}: {', '.join(map(str, each))}" for owner, each in rules.items() if each)


def _limits_in_force(provider: ProviderStatus) -> str:
    rules = [*(window.rate for window in provider.rate), *(each.name for each in provider.limits)]
    pool = [account.name for account in provider.accounts if account.pooled]
    return _limits(provider.name, rules, provider.concurrency, pool)


def _limits(name: str, rules: Iterable[str], concurrency: int | None, pool: Sequence[str]) -> str:
    limits = list(rules) or ["no rate limit"]
    if concurrency is not None:
        limits.append(f"{concurrency} at once")
    if pool:
        limits.append(f"a pool of {len(pool)}")
    return f"{name} ({', '.join(limits)})"
