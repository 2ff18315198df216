"""`run` and `submit --file`: the commands that take a task file."""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from temporalio.service import RPCError

from sluicegate.batch.downloads import Downloads
from sluicegate.batch.input.json_rows import parse_value
from sluicegate.batch.input.taskfile import Entry, TaskFile
from sluicegate.batch.output import NOT_STARTED, UNFINISHED, Output, Tally
from sluicegate.batch.plan import Need, Plan, make_plan
from sluicegate.batch.runner import WINDOW, Runner
from sluicegate.batch.server import DIRECTORY, Server, batch_server
from sluicegate.batch.spending import Forecast, Spending, forecast, parse_maximum
from sluicegate.batch.spool import Spool, spooled
from sluicegate.batch.state import Stage, open_state
from sluicegate.cli import costs
from sluicegate.cli.arguments import MayPayTwiceFlag
from sluicegate.cli.common import (
    AsJson,
    ConfigFile,
    Yes,
    command,
    confirm,
    err,
    log_to_stderr,
    note,
    print_json,
    say,
)
from sluicegate.cli.progress import progress
from sluicegate.client import Client
from sluicegate.handlers.catalog import Catalog
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput, SluicegateError, TaskConflict
from sluicegate.model.records import Status
from sluicegate.model.usage import Usage
from sluicegate.worker import Worker

LARGE_BATCH = 100

_PREVIEW_ROWS = 3
_EXPLAIN_SECONDS = 5
_UNREMARKABLE = ("ended", "running", "rate", "in_line")
_ADVICE: dict[str, str] = {
    Status.FAILED: "--retry-failed asks about their jobs again, and replaces those that failed",
    Status.SUBMIT_UNKNOWN: "they may have been billed; see `sluicegate resolve`",
    Stage.UNKNOWN: "Temporal has forgotten them, and they may have been billed",
    UNFINISHED: "the next run carries on",
}


def _default(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="For rows without their own")


@command
async def run(
    handler: Annotated[str, typer.Argument(help="The handler's key.")],
    file: Annotated[Path, typer.Option(help="The rows: CSV, JSON Lines or a JSON array.")],
    out: Annotated[Path, typer.Option(help="The .csv or .jsonl to write. It names the batch.")],
    columns: Annotated[
        str | None, typer.Option(metavar="A,B", help="The parameters. Others only pass through.")
    ] = None,
    constants: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=TEXT", help="Add a parameter; NAME:=JSON if no text."),
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="The file's, if it is not UTF-8.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the file and show what would start.")
    ] = False,
    limit: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Pay for at most N more rows.")
    ] = None,
    max_usage: Annotated[
        list[str] | None,
        typer.Option(metavar='"5 usd"', help="Stop before all runs of the batch have used more."),
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run the FAILED rows again.")
    ] = False,
    may_pay_twice: MayPayTwiceFlag = False,
    download: Annotated[bool, typer.Option(help="Save the files that results link to.")] = True,
    window: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="The most rows under way at once.")
    ] = WINDOW,
    tenant: Annotated[str | None, _default("NAME", "Whose tasks they are.")] = None,
    account: Annotated[str | None, _default("NAME", "The account at the provider.")] = None,
    priority: Annotated[int | None, _default("N", "The larger goes first.")] = None,
    timeout: Annotated[str | None, _default("DURATION", "Counts from the row's start.")] = None,
    yes: Yes = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> int:
    """Run a file of rows to the end. The same command carries on after an interruption."""
    if may_pay_twice and not retry_failed:
        raise BadInput("--may-pay-twice goes with --retry-failed")
    maximum = parse_maximum(max_usage or ())
    settings = Config.load(config)
    output = Output(out)
    output.check(file)
    catalog = Catalog(settings)
    source = TaskFile(
        _source(file),
        handler,
        catalog,
        note,
        encoding,
        defaults={"tenant": tenant, "account": account, "priority": priority, "timeout": timeout},
        columns=None if columns is None else [name.strip() for name in columns.split(",")],
        constants=dict(map(_parse_constant, constants or ())),
    )
    with spooled(_checking(source)) as rows, ExitStack() as stack:
        state = stack.enter_context(open_state(output.state)) if output.state.exists() else None
        plan = make_plan(rows, state.tasks() if state else {}, retry_failed=retry_failed)
        ahead = forecast(plan, limit, state, maximum)
        if dry_run:
            _preview(plan, rows, ahead, maximum, as_json)
            return 0
        note(_describe(plan))
        for line in costs.describe(ahead, maximum):
            note(line)
        _ask(ahead, maximum, yes)
        state = state or stack.enter_context(open_state(output.state))
        spending = Spending(plan, state, maximum)
        async with Downloads(output.files, catalog) as downloads, batch_server(settings) as server:
            runner = Runner(
                server,
                state,
                rows,
                spending,
                downloads if download else None,
                may_pay_twice=may_pay_twice,
            )
            try:
                await _carry_out(server, runner, plan, limit, window)
            except asyncio.CancelledError:
                _report(output.write(rows, state), plan, spending, output, as_json)
                raise
            except (SluicegateError, RPCError):
                if state.tasks():
                    output.write(rows, state)
                raise
        return _report(output.write(rows, state), plan, spending, output, as_json)


async def submit_file(
    config: Config,
    handler: str,
    file: Path,
    *,
    defaults: Mapping[str, Any],
    encoding: str | None,
    as_json: bool,
    wait: bool,
) -> int:
    """Create a task for each row, once all rows have been checked. Return the exit status."""
    source = TaskFile(_source(file), handler, Catalog(config), note, encoding, defaults)
    with spooled(_checking(source)) as rows:
        client = await Client.connect(config=config)
        ids, created = [], 0
        with progress("Submitting", len(rows)) as advance:
            try:
                async for task in client.submit_many(entry.spec for entry in rows):
                    ids.append(task.id)
                    created += task.created
                    advance()
                    if as_json and not wait:
                        print_json({"id": task.id, "created": task.created})
                    elif not wait:
                        say(task.id)
            except TaskConflict as error:
                raise TaskConflict(
                    f"{error}. The rows before it were submitted, and the file can be submitted"
                    " again without creating them twice"
                ) from None
    note(f"{_rows(len(ids))}: {created:,} created, {len(ids) - created:,} there already.")
    return await _wait_for_all(client, ids, as_json) if wait else 0


async def _wait_for_all(client: Client, ids: list[str], as_json: bool) -> int:
    statuses: Counter[str] = Counter()
    with progress("Waiting", len(ids)) as advance:
        for id in ids:
            record = await client.task(id).wait()
            statuses[record.status] += 1
            advance()
            if as_json:
                print_json(record)
            else:
                say(
                    f"{id}  {record.status}  {record.error.message if record.error else ''}".strip()
                )
    note(", ".join(f"{count:,} {status}" for status, count in statuses.most_common()))
    return int(statuses[Status.SUCCEEDED] < len(ids))


def _checking(source: TaskFile) -> Iterator[Entry]:
    with err.status("Checking the rows"):
        yield from source


def _source(file: Path) -> Path:
    return Path("/dev/stdin") if str(file) == "-" else file


def _parse_constant(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.removesuffix(":")):
        raise BadInput(f"--set {text}: write NAME=TEXT or NAME:=JSON")
    try:
        return (name[:-1], parse_value(value)) if name.endswith(":") else (name, value)
    except ValueError as error:
        raise BadInput(f"--set {name}=: not valid JSON: {error}") from None


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _describe(plan: Plan) -> str:
    counts = (
        f"{count:,} {'to retry' if need is Need.RETRY else need}"
        for need, count in plan.counts().items()
        if count or need in (Need.DONE, Need.NEW, Need.CHANGED)
    )
    removed = f" Left out, as no longer in the file: {_rows(plan.removed)}." if plan.removed else ""
    return f"{_rows(len(plan.steps))}: {', '.join(counts)}.{removed}"


def _preview(plan: Plan, rows: Spool, ahead: Forecast, maximum: Usage, as_json: bool) -> None:
    steps = ahead.steps
    shown = {"tenant", "account", "priority", "delay", "timeout", "params"}
    first = [
        rows[step.index].spec.model_dump(mode="json", include=shown, exclude_defaults=True)
        for step in steps[:_PREVIEW_ROWS]
    ]
    if as_json:
        usage = {"estimate": costs.as_json(ahead.usage), "used": costs.as_json(ahead.used)}
        print_json(_plan_json(plan) | {"would_start": ahead.within, **usage, "first": first})
        return
    say(_describe(plan))
    for line in costs.describe(ahead, maximum):
        say(line)
    say(f"This is a dry run. Without --dry-run, {_rows(ahead.within)} would run.")
    for task in first:
        say(f"  {json.dumps(task, ensure_ascii=False)[:400]}")


def _plan_json(plan: Plan) -> dict[str, Any]:
    counts = {str(need): count for need, count in plan.counts().items()}
    return {"rows": len(plan.steps), **counts, "removed": plan.removed}


def _ask(ahead: Forecast, maximum: Usage, yes: bool) -> None:
    steps = [step for step in ahead.steps if step.need is not Need.UNFINISHED]
    question = f"Pay for {_rows(len(steps))}"
    if resumed := len(ahead.steps) - len(steps):
        question += f" and {resumed:,} unfinished"
    question += costs.price_tag(ahead, maximum)
    if changed := sum(step.need is Need.CHANGED for step in steps):
        confirm(f"{question}, of which {changed:,} changed after being started?", yes=yes)
    elif len(steps) >= LARGE_BATCH and sys.stdin.isatty():
        confirm(f"{question}?", yes=yes)


async def _carry_out(
    server: Server, runner: Runner, plan: Plan, limit: int | None, window: int
) -> None:
    total = await runner.catch_up(plan, limit)
    if not total:
        return
    if not server.own:
        await server.client.status()  # Without a worker, this fails where the rows would hang.
    elif strangers := await runner.hold_other_batches():
        note(f"Tasks that were submitted to {DIRECTORY} earlier will run too: {strangers:,}.")
    async with AsyncExitStack() as stack:
        advance = stack.enter_context(progress("Running", total))
        log_to_stderr("warning")  # Set up inside the progress bar, it prints above it.
        stack.push_async_callback(runner.hold)  # It is quicker once the worker has stopped.
        if server.own:
            await stack.enter_async_context(Worker(server.client))
        stack.callback(asyncio.create_task(_explain_waits(server, runner)).cancel)
        try:
            await runner.run(window, advance)
        except asyncio.CancelledError:
            note("Stopping. Rows that still wait are held until the next run.")
            raise


async def _explain_waits(server: Server, runner: Runner) -> None:
    """Say what holds up the oldest row, once for each reason."""
    client, told = server.client, set[str](_UNREMARKABLE)
    if server.own:
        told.add("no_worker")  # Ours is only busy.
    while True:
        id = runner.oldest_open()
        await asyncio.sleep(_EXPLAIN_SECONDS)
        with suppress(SluicegateError, RPCError):
            if id and id == runner.oldest_open():
                why = await client.why(id)
                if (news := why.problem or why.reason) not in told:
                    told.add(news)
                    note(f"The oldest row: {why.message}", style="yellow")


def _report(tally: Tally, plan: Plan, spending: Spending, output: Output, as_json: bool) -> int:
    undownloaded = tally.download_errors.total()
    if as_json:
        closing = {"statuses": dict(tally.statuses), "download_errors": undownloaded}
        usage = {
            "used": costs.as_json(spending.used),
            "stopped_at_maximum": bool(spending.stopped_at),
        }
        print_json(_plan_json(plan) | closing | usage | {"out": str(output.path)})
    else:
        for status, count in tally.statuses.most_common():
            advice = f"  ({_ADVICE[status]})" if status in _ADVICE else ""
            say(f"{count:>8,}  {status}{advice}")
        for error, count in tally.download_errors.most_common(3):
            say(f"Files of {_rows(count)} are missing, and the next run tries again: {error}")
        for line in costs.sum_up(spending):
            say(line)
        files = f", with files in {output.files}" if output.files.exists() else ""
        say(f"Wrote {output.path}{files}.")
    unsuccessful = tally.statuses.keys() - {Status.SUCCEEDED, NOT_STARTED, UNFINISHED}
    return int(bool(unsuccessful or undownloaded))
