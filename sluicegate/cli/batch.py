"""`run`: a task file, from its rows to an output file."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from temporalio.service import RPCError

from sluicegate.batch.downloads import Downloads
from sluicegate.batch.output import NOT_STARTED, UNFINISHED, Output, Tally
from sluicegate.batch.plan import Need, Plan, retried
from sluicegate.batch.runner import WINDOW, Runner
from sluicegate.batch.server import Server, batch_server
from sluicegate.batch.spending import Forecast, Spending, forecast
from sluicegate.batch.spool import Spool, spooled
from sluicegate.batch.state import Stage, State, open_state
from sluicegate.cli import costs
from sluicegate.cli.arguments import MayPayTwiceFlag, naming, typed_duration
from sluicegate.cli.common import command, confirm, log_to_stderr, note, print_json, say
from sluicegate.cli.options import AsJson, ConfigFile, Yes
from sluicegate.cli.progress import progress
from sluicegate.cli.rows import RowOptions, checking, with_rows
from sluicegate.handlers.catalog import Catalog
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput, SluicegateError
from sluicegate.model.records import Status
from sluicegate.model.units import counted
from sluicegate.model.usage import Usage, parse_quantities
from sluicegate.store.disk import DEFAULT_DIRECTORY
from sluicegate.worker import Worker

LARGE_BATCH = 100

_PREVIEW_ROWS = 3
_EXPLAIN_SECONDS = 5
_UNREMARKABLE = ("ended", "running", "rate", "in_line")
_ADVICE: dict[str, str] = {
    Status.FAILED: "--retry-failed asks about their jobs again, and replaces those that failed",
    Status.SUBMIT_UNKNOWN: (
        "they may have been billed; see `sluicegate resolve`, or add --retry-failed --may-pay-twice"
    ),
    Stage.UNKNOWN: "Temporal has forgotten them, and they may have been billed",
    UNFINISHED: "the next run carries on",
}


def _default(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="For rows without their own")


@command
@with_rows
async def run(
    rows: RowOptions,
    handler: Annotated[str, typer.Argument(help="The handler's key.")],
    out: Annotated[
        Path, typer.Option(help="The .xlsx, .csv, .tsv or .jsonl to write. It names the batch.")
    ],
    text_dir: Annotated[
        Path | None, typer.Option(help="Also save each result's text here, named after its input.")
    ] = None,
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
    if not (origin := rows.file or rows.dir):
        raise BadInput("give the rows with --file, or a folder with --dir")
    if may_pay_twice and not retry_failed:
        raise BadInput("--may-pay-twice goes with --retry-failed")
    with naming("--max-usage"):
        maximum = parse_quantities(", ".join(max_usage)) if max_usage else {}
    configured = Config.load(config)
    settings = configured.with_files(rows.folder)
    output = Output(out, text_dir)
    output.check(origin)
    catalog = Catalog(settings)
    with ExitStack() as stack:
        state = stack.enter_context(open_state(output.state)) if output.state.exists() else None
        source = rows.source(
            handler,
            catalog,
            defaults={
                "tenant": tenant,
                "account": account,
                "priority": priority,
                "timeout": None if timeout is None else typed_duration("--timeout", timeout),
            },
            leave_out=_no_input(output, state, settings),
            legacy=bool(state and state.format == 1),
        )
        spool = stack.enter_context(spooled(checking(source)))
        output.check_room(len(spool))
        retry = retried(may_pay_twice=may_pay_twice) if retry_failed else ()
        plan = Plan(spool, state.tasks() if state else {}, retry)
        ahead = forecast(plan, limit, state, maximum)
        if dry_run:
            _preview(plan, spool, limit, ahead, maximum, as_json)
            return 0
        note(_describe(plan))
        for line in costs.describe(ahead, maximum):
            note(line)
        _ask(ahead, maximum, yes)
        state = state or stack.enter_context(open_state(output.state))
        spending = Spending(plan, state, maximum)
        write = partial(output.write, spool, state, source.separator)
        async with Downloads(output.files, catalog) as downloads, batch_server(settings) as server:
            if source.has_files and not (server.own or configured.files):
                raise BadInput(
                    "the workers of a shared server find local files only in the folder that they"
                    f' are given; set files = "{rows.folder.resolve()}" at the top of their'
                    " configuration and yours, and restart them"
                )
            runner = Runner(
                server,
                state,
                spool,
                spending,
                downloads if download else None,
                may_pay_twice=may_pay_twice,
            )
            try:
                await _carry_out(server, runner, plan, limit, window)
            except asyncio.CancelledError:
                _report(write(), plan, spending, output, as_json)
                raise
            except (SluicegateError, RPCError):
                if state.tasks():
                    write()
                raise
        return _report(write(), plan, spending, output, as_json)


def _no_input(output: Output, state: State | None, config: Config) -> list[Path]:
    """What is never a row of --dir. That includes the texts of earlier runs."""
    texts = map(Path, state.texts() if state else ())
    return [*output.own_paths, *texts, *filter(None, [config.path])]


def _describe(plan: Plan) -> str:
    counts = (
        f"{count:,} {'to retry' if need is Need.RETRY else need}"
        for need, count in plan.counts.items()
        if count or need in (Need.DONE, Need.NEW, Need.CHANGED)
    )
    removed = (
        f" Left out, as no longer in the file: {counted(plan.removed, 'row')}."
        if plan.removed
        else ""
    )
    return f"{counted(plan.rows, 'row')}: {', '.join(counts)}.{removed}"


def _preview(
    plan: Plan, rows: Spool, limit: int | None, ahead: Forecast, maximum: Usage, as_json: bool
) -> None:
    shown = {"tenant", "account", "priority", "delay", "timeout", "params"}
    first = [
        rows[step.index].spec.model_dump(mode="json", include=shown, exclude_defaults=True)
        for step in islice(plan.to_start(limit), _PREVIEW_ROWS)
    ]
    if as_json:
        usage = {"estimate": costs.as_json(ahead.usage), "used": costs.as_json(ahead.used)}
        print_json(_plan_json(plan) | {"would_start": ahead.within, **usage, "first": first})
        return
    say(_describe(plan))
    for line in costs.describe(ahead, maximum):
        say(line)
    say(f"This is a dry run. Without --dry-run, {counted(ahead.within, 'row')} would run.")
    for task in first:
        say(f"  {json.dumps(task, ensure_ascii=False)[:400]}")


def _plan_json(plan: Plan) -> dict[str, Any]:
    counts = {str(need): count for need, count in plan.counts.items()}
    return {"rows": plan.rows, **counts, "removed": plan.removed}


def _ask(ahead: Forecast, maximum: Usage, yes: bool) -> None:
    resumed = ahead.needs[Need.UNFINISHED]
    fresh = ahead.needs.total() - resumed
    question = f"Pay for {counted(fresh, 'row')}"
    if resumed:
        question += f" and {resumed:,} unfinished"
    question += costs.price_tag(ahead, maximum)
    if changed := ahead.needs[Need.CHANGED]:
        confirm(f"{question}, of which {changed:,} changed after being started?", yes=yes)
    elif fresh >= LARGE_BATCH and sys.stdin.isatty():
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
        note(
            f"Tasks that were submitted to {DEFAULT_DIRECTORY} earlier will run too: {strangers:,}."
        )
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
            rows = counted(count, "row")
            say(f"Files of {rows} are missing, and the next run tries again: {error}")
        for line in costs.sum_up(spending):
            say(line)
        files = f", with files in {output.files}" if output.files.exists() else ""
        say(f"Wrote {output.path}{files}.")
        if output.text_dir:
            say(f"{output.text_dir} has the text of {counted(tally.texts, 'row')}.")
    unsuccessful = tally.statuses.keys() - {Status.SUCCEEDED, NOT_STARTED, UNFINISHED}
    return int(bool(unsuccessful or undownloaded))
