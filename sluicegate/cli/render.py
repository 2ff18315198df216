"""How records and reports look to a person."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from itertools import islice

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from sluicegate.cli.common import safe
from sluicegate.model.records import Record, Status, TaskSummary
from sluicegate.model.reports import DeploymentStatus, LimitUse, ProviderStatus, Source
from sluicegate.model.units import format_duration
from sluicegate.model.usage import format_amount, format_usage

_GAUGE = 10


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Lay out rows whose cells may hold users' text. An empty cell is a dash."""
    columns = (Column(header, overflow="fold") for header in headers)
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else _cell(cell) for cell in row))
    return grid


def _cell(value: object) -> Text:
    return Text("-" if value is None else safe(value))


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def from_now(moment: datetime) -> str:
    seconds = round((moment - datetime.now(UTC)).total_seconds())
    return f"in {format_duration(seconds)}" if seconds > 0 else "now"


def record_lines(record: Record) -> Iterator[str]:
    """Yield a line for each field that has a value."""
    for name, value in record:
        if value is None or value == {} or (name in ("jobs", "polls", "files") and not value):
            continue
        if name in ("params", "metadata", "result"):
            value = json.dumps(value, ensure_ascii=False)
        elif isinstance(value, datetime):
            value = timestamp(value)
        elif name == "jobs":
            value = ", ".join(job.id for job in value)
        elif name == "files":
            value = ", ".join(f"{file.name} ({file.size:,} bytes)" for file in value)
        elif name == "usage":
            value = format_usage(value)
        elif name == "error":
            value = f"{value.code}: {value.message}"
        yield f"{name:<16} {value}"


def task_table(tasks: Iterable[TaskSummary]) -> Table:
    rows = (
        (
            task.id,
            Text(task.status, _status_style(task.status)),
            task.handler,
            task.tenant,
            timestamp(task.created_at),
            task.error and task.error.code,
        )
        for task in tasks
    )
    return table(("ID", "STATUS", "HANDLER", "TENANT", "CREATED", "ERROR"), rows)


def _status_style(status: Status) -> str:
    if status is Status.SUCCEEDED:
        return "green"
    return "red" if status.final else ""


def deployment(status: DeploymentStatus, *, rows: int | None = None) -> Group:
    """Show use against every limit. With `rows`, only the busiest accounts and tenants."""
    providers = [
        (
            provider.name,
            _state(provider),
            _rate(provider),
            _use(provider.running, provider.concurrency, provider.concurrency_source),
            provider.waiting,
            None if provider.oldest_wait is None else format_duration(provider.oldest_wait),
        )
        for provider in status.providers
    ]
    accounts = [
        (account, provider) for provider in status.providers for account in provider.accounts
    ]
    accounts.sort(key=lambda pair: (-pair[0].waiting, -pair[0].running))
    account_rows = [
        (
            a.name + " (in the pool)" * a.pooled,
            provider.name,
            _use(a.running, a.concurrency, a.concurrency_source),
            a.waiting,
        )
        for a, provider in accounts
    ]
    tenant_rows = [
        (t.name, f"{t.weight:g}", _use(t.active, t.quota, t.quota_source), t.waiting)
        for t in sorted(status.tenants, key=lambda tenant: (-tenant.waiting, -tenant.active))
    ]
    return Group(
        table(("PROVIDER", "STATE", "RATE", "RUNNING", "WAITING", "OLDEST"), providers),
        *(Text(safe(line), "yellow") for line in notes(status)),
        *(Text(safe(line)) for line in forecasts(status)),
        *(Text(safe(line), "dim") for line in islice(_set_by_operators(status), rows)),
        *_busiest(("ACCOUNT", "PROVIDER", "RUNNING", "WAITING"), account_rows, rows),
        *_busiest(("TENANT", "WEIGHT", "ACTIVE", "WAITING"), tenant_rows, rows),
        *_busiest(("LIMIT OF", "LIMIT", "USED", "BEGINS AGAIN"), _limit_rows(status), rows),
    )


def limit_uses(status: DeploymentStatus) -> list[tuple[str, LimitUse]]:
    """Every limit that has no column of its own, with whose it is."""
    owners = [(f"provider {p.name}", p.limits) for p in status.providers]
    owners += [
        (f"account {p.name}/{a.name}", a.limits) for p in status.providers for a in p.accounts
    ]
    owners += [(f"tenant {t.name}", t.limits) for t in status.tenants]
    return [(owner, limit) for owner, limits in owners for limit in limits]


def _limit_rows(status: DeploymentStatus) -> list[tuple[str, str, Text, object]]:
    """The fullest first."""
    uses = sorted(limit_uses(status), key=lambda pair: -pair[1].used / (pair[1].limit or 1))
    rows: list[tuple[str, str, Text, object]] = []
    for owner, each in uses:
        reserved = f" ({format_amount(each.reserved)} reserved)" if each.reserved else ""
        used = Text.assemble(
            _gauge(each.used, each.limit), f" {format_amount(each.used)}{reserved}"
        )
        source = "" if each.source.origin in ("file", "*") else f" ({each.source})"
        again = each.resets_at and from_now(each.resets_at)
        rows.append((owner, each.name + source, used, again))
    return rows


def _busiest(
    headers: Sequence[str], rows: Sequence[tuple[str, str, Text, object]], most: int | None
) -> Iterator[RenderableType]:
    """Show the first rows in the order of their names, so that a live view keeps still."""
    if shown := sorted(rows[:most], key=lambda row: row[:2]):
        yield ""
        yield table(headers, shown)
    if len(shown) < len(rows):
        yield Text(f"and {len(rows) - len(shown)} more; `sluicegate status` lists all", "dim")


def _state(provider: ProviderStatus) -> Text:
    if provider.pause:
        return Text("paused", "yellow")
    return Text("held back", "red") if provider.stops else Text("open", "green")


def _rate(provider: ProviderStatus) -> str:
    windows = ", ".join(f"{w.used} of {w.rate}{_origin(w.source)}" for w in provider.rate)
    weighted = any(limit.kind == "rate" for limit in provider.limits)
    lifted = " (set at run time)" if provider.rate_overridden else ""
    return windows or ("see below" if weighted else f"no limit{lifted}")


def _use(used: int, limit: int | None, source: Source | None) -> Text:
    if limit is None:
        return Text(f"{used}{_origin(source)}")
    return Text.assemble(_gauge(used, limit), f" {used} of {limit}{_origin(source)}")


def _gauge(used: Decimal | int, limit: Decimal | int) -> Text:
    filled = _GAUGE if used >= limit else int(used * _GAUGE // limit)
    return Text("|" * filled + "." * (_GAUGE - filled), "yellow" if used >= limit else "green")


def _origin(source: Source | None) -> str:
    """Short, for a column. The file and the row of "*" are where a reader would look anyway."""
    return {"operator": " (set at run time)", "plan": " (plan)"}.get(
        source.origin if source else "", ""
    )


def _set_by_operators(status: DeploymentStatus) -> Iterator[str]:
    """Who has set the limits that have columns, and what lies beneath."""
    limits: list[tuple[str, Source | None]] = []
    for provider in status.providers:
        name = provider.name
        limits += ((f"{name}: rate {each.rate}", each.source) for each in provider.rate)
        limits.append((f"{name}: concurrency {provider.concurrency}", provider.concurrency_source))
        for each in provider.accounts:
            limits.append(
                (f"{name}/{each.name}: concurrency {each.concurrency}", each.concurrency_source)
            )
    limits += ((f"{each.name}: quota {each.quota}", each.quota_source) for each in status.tenants)
    return (
        f"{what} was {source}." for what, source in limits if source and source.origin == "operator"
    )


def notes(status: DeploymentStatus) -> Iterator[str]:
    """Yield a line for each thing that an operator should know of."""
    yield from map(str, status.attention)
    if count := status.waiting_for_worker:
        yield f"The workers are behind. Tasks that none has taken up yet: about {count:,}"


def forecasts(status: DeploymentStatus) -> Iterator[str]:
    """Yield a line for each backlog: what most of it waits for, and how long it will last."""
    for provider in status.providers:
        for first in provider.bottlenecks[:1]:
            when = provider.drained_at and from_now(provider.drained_at)
            drains = f"; the last should start {when}" if when else ""
            share = f"{first.waiting:,} of {provider.waiting:,}"
            yield f"{provider.name}: {share} wait because {first.message}{drains}"
