"""`pause`, `resume` and `limit`, which steer admission at run time, and `changes`, their log."""

from typing import Annotated, Any

import typer

from sluicegate.cli import render
from sluicegate.cli.common import command, print_json, say, show
from sluicegate.cli.options import AsJson, ConfigFile
from sluicegate.client import Client
from sluicegate.model.errors import BadInput
from sluicegate.model.units import format_duration, parse_duration, parse_rate

Provider = Annotated[str, typer.Argument(metavar="PROVIDER", help="The provider's name.")]
Count = Annotated[int | None, typer.Argument(metavar="N", min=0, help="0 admits nothing.")]
Reset = Annotated[
    bool, typer.Option("--reset", help="Return to the file's value, or to a tenant's plan.")
]


@command
async def pause(
    provider: Provider,
    reason: Annotated[str, typer.Option(help="Shown by status, top and why.")] = "",
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Resume by itself after this.")
    ] = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    seconds = None if duration is None else parse_duration(duration)
    if seconds == 0:
        raise BadInput("--for must be longer than 0")
    await (await Client.connect(config=config)).pause(provider, reason=reason, duration=seconds)
    span = f"for {format_duration(seconds)}" if seconds else "until it is resumed"
    facts = {"provider": provider, "paused": True, "reason": reason, "seconds": seconds}
    report(f"Paused {provider} {span}.", facts, as_json)


@command
async def resume(
    provider: Provider,
    reason: Annotated[str, typer.Option(help="Shown by changes.")] = "",
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    await (await Client.connect(config=config)).resume(provider, reason=reason)
    report(f"Resumed {provider}.", {"provider": provider, "paused": False}, as_json)


@command
async def limit_rate(
    provider: Provider,
    rates: Annotated[
        list[str] | None, typer.Argument(metavar="RATE...", help='Such as 5/s "900 tokens/min".')
    ] = None,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    windows = [str(window) for window in parse_rate(rates)] if rates else None
    change = describe_change(windows and ", ".join(windows), reset)
    await (await Client.connect(config=config)).limit_rate(provider, windows)
    report(f"The rate of {provider} {change}.", {"provider": provider, "rate": windows}, as_json)


@command
async def limit_account(
    provider: Provider,
    account: Annotated[str, typer.Argument(metavar="ACCOUNT", help="The account's name.")],
    count: Count = None,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    change = describe_change(count, reset)
    await (await Client.connect(config=config)).limit_account(provider, account, count)
    facts = {"provider": provider, "account": account, "concurrency": count}
    report(f"The concurrency of account {account} at {provider} {change}.", facts, as_json)


@command
async def limit_tenant(
    tenant: Annotated[str, typer.Argument(metavar="TENANT", help="The tenant's name.")],
    count: Count = None,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    change = describe_change(count, reset, tenant=True)
    await (await Client.connect(config=config)).limit_tenant(tenant, count)
    report(f"The quota of tenant {tenant} {change}.", {"tenant": tenant, "quota": count}, as_json)


@command
async def changes(as_json: AsJson = False, config: ConfigFile = None) -> None:
    entries = await (await Client.connect(config=config)).changes()
    if as_json:
        for entry in entries:
            print_json(entry)
    elif entries:
        rows = (
            (render.timestamp(e.at), e.by, e.action, e.subject, e.before, e.after, e.reason or None)
            for e in entries
        )
        show(render.table(("WHEN", "WHO", "ACTION", "OF", "FROM", "TO", "REASON"), rows))
    else:
        say("Nothing has been changed at run time.")


def describe_change(value: object, reset: bool, *, tenant: bool = False) -> str:
    if reset == (value is not None):
        raise BadInput("give either the new limit, or --reset")
    below = "its plan or the file" if tenant else "the file"
    return f"follows {below} again" if reset else f"is now {value}"


def report(sentence: str, facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(facts)
    else:
        say(sentence)
