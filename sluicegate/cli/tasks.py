"""`submit`, `get`, `list` and `why`: creating tasks and reading them."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sluicegate.cli import render
from sluicegate.cli.arguments import (
    TaskArgument,
    given,
    parse_json,
    parse_time,
)
from sluicegate.cli.batch import submit_file
from sluicegate.cli.common import AsJson, ConfigFile, command, note, print_json, say, show
from sluicegate.cli.filters import with_filters
from sluicegate.cli.rows import RowOptions, with_rows
from sluicegate.client import Client
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.folder import refuse_paths_as_text
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput
from sluicegate.model.records import Record, Status, TaskSpec

Wait = Annotated[
    bool, typer.Option("--wait", help="Wait for the end; exit with 1 unless it is a success.")
]


@command
@with_rows
async def submit(
    rows: RowOptions,
    handler: Annotated[str, typer.Argument(metavar="HANDLER", help="The handler's key.")],
    params: Annotated[
        str | None,
        typer.Argument(metavar="PARAMS_JSON", help="A JSON object, or - for standard input."),
    ] = None,
    id: Annotated[str | None, typer.Option(help="The same id again is the same task.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Whose quota the task uses.")] = None,
    account: Annotated[str | None, typer.Option(help="The account at the provider.")] = None,
    provider: Annotated[str | None, typer.Option(help="In place of the handler's own.")] = None,
    priority: Annotated[int | None, typer.Option(help="Larger goes first. Default: 0.")] = None,
    delay: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Start no sooner, such as 30s.")
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Start no sooner than this ISO 8601 time.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Give up this long after creation.")
    ] = None,
    metadata: Annotated[
        str | None, typer.Option(metavar="JSON", help="An object of your own, kept in the record.")
    ] = None,
    usage: Annotated[
        str | None, typer.Option(metavar="JSON", help='Your own estimate, such as {"pages": 7}.')
    ] = None,
    wait: Wait = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> int:
    """Create a task and print its id, or create many from a file or a folder."""
    settings = Config.load(config)
    options = given(
        tenant=tenant,
        account=account,
        provider=provider,
        priority=priority,
        delay=delay,
        at=None if at is None else parse_time("--at", at),
        timeout=timeout,
        metadata=None if metadata is None else parse_json("--metadata", metadata),
        usage=None if usage is None else parse_json("--usage", usage),
    )
    if rows.file or rows.dir:
        if params is not None or id is not None:
            raise BadInput("with --file or --dir, parameters and ids come from its rows")
        return await submit_file(
            settings, handler, rows, defaults=options, as_json=as_json, wait=wait
        )

    values = {} if params is None else parse_json("PARAMS_JSON", params)
    catalog = Catalog(settings)
    spec = TaskSpec.parse(handler=handler, params=values, id=id, **options)
    spec = catalog.check(catalog.attach(spec))
    refuse_paths_as_text(spec.params, catalog.handlers[handler], settings.files or Path())
    client = await Client.connect(config=settings)
    task = await client.submit(handler, spec.params, id=id, **options)
    if not task.created:
        note(f"Task {task.id} exists already, so nothing new was created.")
    if wait:
        note(f"Waiting for task {task.id}. It goes on if you press Ctrl-C.")
        return _outcome(await task.wait(), as_json)
    if as_json:
        print_json({**dict(await task.get()), "created": task.created})
    else:
        say(task.id)
    return 0


@command
async def get(
    id: TaskArgument, wait: Wait = False, as_json: AsJson = False, config: ConfigFile = None
) -> int:
    """Show a task's record, with its result."""
    task = (await Client.connect(config=config)).task(id)
    if wait:
        return _outcome(await task.wait(), as_json)
    _print_record(await task.get(), as_json)
    return 0


def _outcome(record: Record, as_json: bool) -> int:
    _print_record(record, as_json)
    return 0 if record.status is Status.SUCCEEDED else 1


def _print_record(record: Record, as_json: bool) -> None:
    if as_json:
        print_json(record)
    else:
        for line in render.record_lines(record):
            say(line)


@command
@with_filters
async def list_tasks(
    filters: dict[str, Any],
    limit: Annotated[
        int | None, typer.Option(min=1, help="At most this many. Default: 100; all with --json.")
    ] = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """List tasks: unfinished ones first, then the latest to end."""
    client = await Client.connect(config=config)
    if as_json:
        async for task in client.list(**filters, limit=limit):
            print_json(task)
        return
    limit = limit or 100
    tasks = [task async for task in client.list(**filters, limit=limit + 1)]
    if not tasks:
        note("No task matches.")
        return
    show(render.task_table(tasks[:limit]))
    if len(tasks) > limit:
        note(f"These are the first {limit}; --limit shows more.")


@command
async def why(id: TaskArgument, as_json: AsJson = False, config: ConfigFile = None) -> None:
    """Say what a task waits for, its place in line and its estimated start."""
    explanation = await (await Client.connect(config=config)).why(id)
    if as_json:
        print_json(explanation)
        return
    say(f"{explanation.id} is {explanation.status}: {explanation.message}")
    if explanation.place:
        say(f"Place in line: {explanation.place}")
    if start := explanation.estimated_start:
        say(f"Estimated start: {render.from_now(start)} ({render.timestamp(start)})")
    elif explanation.place:
        say("Estimated start: unknown")
