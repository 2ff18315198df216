"""`get`, `list` and `why`: reading tasks."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sluicegate.cli import render
from sluicegate.cli.arguments import TaskArgument
from sluicegate.cli.common import command, note, print_json, say, show
from sluicegate.cli.filters import with_filters
from sluicegate.cli.options import AsJson, ConfigFile
from sluicegate.client import Client
from sluicegate.model.errors import TaskNotFound
from sluicegate.model.records import Record, Status

Wait = Annotated[
    bool, typer.Option("--wait", help="Wait for the end; exit with 1 unless it is a success.")
]

_NO_FILES = "The task has no files."


@command
async def get(
    id: TaskArgument,
    wait: Wait = False,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy the result's files into this folder.")
    ] = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> int:
    task, status = (await Client.connect(config=config)).task(id), 0
    try:
        failed = report_outcome(await (task.wait() if wait else task.get()), as_json)
        status = failed if wait else 0
    except TaskNotFound:
        if save is None or not await task.files():
            raise
        note("The task's record is past retention, and its files are still kept.")
    if save is not None:
        for line in [f"Saved {path}" for path in await task.save(save)] or [_NO_FILES]:
            note(line)
    return status


def report_outcome(record: Record, as_json: bool) -> int:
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
