"""`run`: a task file, from its rows to an output file."""

import asyncio
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from temporalio.service import RPCError

from sluicegate.batch.downloads import Downloads
from sluicegate.batch.forecast import Forecast, Likely
from sluicegate.batch.output import NOT_STARTED, OUTDATED, SKIPPED, UNFINISHED, Output, Tally
from sluicegate.batch.plan import Choice, Need, Plan
from sluicegate.batch.progress import Standing
from sluicegate.batch.run import Options, Run
from sluicegate.batch.server import batch_server
from sluicegate.batch.spool import spooled
from sluicegate.batch.state import Stage, open_state
from sluicegate.cli import costs
from sluicegate.cli.arguments import naming, typed_duration
from sluicegate.cli.common import (
    command,
    confirm,
    err,
    log_to_stderr,
    note,
    print_json,
    read_answer,
    say,
)
from sluicegate.cli.options import AsJson, ConfigFile, Yes
from sluicegate.cli.progress import progress_line
from sluicegate.cli.rows import RowOptions, checking, with_rows
from sluicegate.handlers.catalog import Catalog
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput, SluicegateError
from sluicegate.model.records import Status
from sluicegate.model.units import counted
from sluicegate.model.usage import Usage, parse_quantities
from sluicegate.worker import Worker

LARGE_BATCH = 100

_PREVIEW_ROWS = 3
_WORDS = {Need.RETRY: "to retry", Need.DUPLICATE: "equal to others"}
_ADVICE: dict[str, str] = {
    Status.FAILED: "--retry-failed asks about their jobs again, and replaces those that failed",
    Status.SUBMIT_UNKNOWN: (
        "they may have been billed; see `sluicegate resolve`, or add --retry-failed --may-pay-twice"
    ),
    Stage.UNKNOWN: "Temporal has forgotten them, and they may have been billed",
    UNFINISHED: "the next run carries on",
    OUTDATED: "they have changed, and show their earlier results",
}
_BUNDLED_ADVICE = _ADVICE | {
    Status.FAILED: "--retry-failed sends them again",
    Status.CANCELED: "--retry-failed sends them",
    Status.TRACKING_TIMED_OUT: "--retry-failed sends them",
    Status.SUBMIT_UNKNOWN: "they may have been billed; --may-pay-twice sends them again",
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
    sample: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Pay for N rows from all over, and price the rest."),
    ] = None,
    batch_api: Annotated[
        bool,
        typer.Option("--batch-api", help="Use the vendor's batch API: half price, within a day."),
    ] = False,
    finish_within: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="With that, send the rest directly in time for this."
        ),
    ] = None,
    dedupe: Annotated[bool, typer.Option("--dedupe", help="Pay once for equal rows.")] = False,
    task_per_row: Annotated[
        bool, typer.Option("--task-per-row", help="Give each row a task, and make no bundles.")
    ] = False,
    max_usage: Annotated[
        list[str] | None,
        typer.Option(metavar='"5 usd"', help="Stop before all runs of the batch have used more."),
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run the FAILED rows again.")
    ] = False,
    may_pay_twice: Annotated[
        bool, typer.Option("--may-pay-twice", help="Send again what may have been billed already.")
    ] = False,
    download: Annotated[bool, typer.Option(help="Save the files that results link to.")] = True,
    window: Annotated[
        int | None,
        typer.Option(min=1, max=50_000, metavar="N", help="The most rows under way at once."),
    ] = None,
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
    if sample and limit is not None:
        raise BadInput("give --sample or --limit, not both")
    with naming("--max-usage"):
        maximum = parse_quantities(", ".join(max_usage)) if max_usage else {}
    within = None if finish_within is None else typed_duration("--finish-within", finish_within)
    options = Options(
        Choice(sample or limit, sample=bool(sample)),
        maximum,
        retry_failed=retry_failed,
        may_pay_twice=may_pay_twice,
        dedupe=dedupe or None,
        task_per_row=task_per_row,
        batch_api=batch_api,
        finish_within=within,
        window=window,
        download=download,
    )
    configured = Config.load(config)
    settings = configured.with_files(rows.folder)
    output = Output(out, text_dir)
    output.check(origin)
    catalog = Catalog(settings)
    if may_pay_twice and not (retry_failed or catalog.handler(handler).direct):
        raise BadInput("--may-pay-twice goes with --retry-failed")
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
            leave_out=[*output.own_paths, *map(Path, state.texts() if state else ())],
            legacy=bool(state and state.began_in == 1),
        )
        spool = stack.enter_context(spooled(checking(source)))
        output.check_room(len(spool))
        batch = Run(catalog, handler, spool, state, options)
        plan, ahead = stack.enter_context(closing(batch.plan)), batch.forecast()
        likely = batch.likely(ahead)
        if dry_run:
            _preview(batch, ahead, likely, as_json)
            return 0
        note(_describe(plan))
        for line in costs.describe(batch, ahead, likely):
            note(line)
        _ask(batch, ahead, likely, yes)
        state = state or stack.enter_context(open_state(output.state))
        write = partial(output.write, plan, state, source.separator)
        async with Downloads(output.files, catalog) as downloads, batch_server(settings) as server:
            if source.has_files and not (server.own or configured.files):
                raise BadInput(
                    "the workers of a shared server find local files only in the folder that they"
                    f' are given; set files = "{rows.folder.resolve()}" at the top of their'
                    " configuration and yours, and restart them"
                )
            try:
                with ExitStack() as showing:
                    host = _Terminal(batch, showing, yes)
                    await batch.carry_out(server, state, downloads if download else None, host)
            except asyncio.CancelledError:
                _report(write(), batch, output, as_json)
                raise
            except (SluicegateError, RPCError):
                if batch.spending and not state.is_empty:
                    write()
                raise
        return _report(write(), batch, output, as_json)


class _Terminal:
    """What a run has of the person who has started it."""

    worker = Worker

    def __init__(self, batch: Run, stack: ExitStack, yes: bool) -> None:
        self._priced_units = list(batch.handler.estimator.prices)
        self._stack = stack
        self._yes = yes
        self._show: Callable[[str], None] | None = None
        log_to_stderr("warning")

    def note(self, text: str) -> None:
        note(text)

    def show(self, standing: Standing) -> None:
        if self._show is None:
            self._show = self._stack.enter_context(progress_line())
            log_to_stderr("warning")  # Set up inside the progress line, it prints above it.
        self._show(standing.line(self._priced_units))

    def sends_again(self, calls: int, usage: Usage) -> bool:
        price = f", estimated at {amounts}" if (amounts := costs.spoken(usage)) else ""
        note(f"Cut off, and perhaps billed: {counted(calls, 'call')}{price}.")
        if self._yes:  # That agrees to the first bill only.
            return False
        err.print("Send them again? [y/N] ", end="")
        if not (answer := read_answer()):
            err.print()
        return answer.strip().lower() in ("y", "yes")


def _describe(plan: Plan) -> str:
    counts = (
        f"{count:,} {_WORDS.get(need, need)}"
        for need, count in plan.counts.items()
        if count or need in (Need.DONE, Need.NEW, Need.CHANGED)
    )
    removed = (
        f" Left out, as no longer in the file: {counted(plan.removed, 'row')}."
        if plan.removed
        else ""
    )
    return f"{counted(len(plan.spool), 'row')}: {', '.join(counts)}.{removed}"


def _preview(batch: Run, ahead: Forecast, likely: Likely | None, as_json: bool) -> None:
    plan, shown = batch.plan, {"tenant", "account", "priority", "delay", "timeout", "params"}
    first = [
        plan.spool[step.place].spec.model_dump(mode="json", include=shown, exclude_defaults=True)
        for step in islice(plan.chosen(), _PREVIEW_ROWS)
    ]
    if as_json:
        usage = {"estimate": ahead.usage, "used": ahead.used}
        usage["expected"] = likely.usage if likely else ahead.usage
        counts = {"would_start": ahead.within, "repeats": plan.repeats}
        amounts = {name: costs.as_json(each) for name, each in usage.items()}
        print_json(_plan_json(plan) | counts | amounts | {"first": first})
        return
    say(_describe(plan))
    if repeats := plan.repeats:
        say(f"Equal to another row: {counted(repeats, 'row')}. --dedupe pays only once for those.")
    for line in costs.describe(batch, ahead, likely):
        say(line)
    at_least = "at least " * (ahead.within < ahead.needs.total())  # Rows may use less.
    say(
        f"This is a dry run. Without --dry-run, {at_least}{counted(ahead.within, 'row')} would run."
    )
    for task in first:
        say(f"  {json.dumps(task, ensure_ascii=False)[:400]}")


def _plan_json(plan: Plan) -> dict[str, Any]:
    counts = {str(need): count for need, count in plan.counts.items()}
    return {"rows": len(plan.spool), **counts, "removed": plan.removed}


def _ask(batch: Run, ahead: Forecast, likely: Likely | None, yes: bool) -> None:
    resumed = ahead.needs[Need.UNFINISHED]
    fresh = ahead.needs.total() - resumed
    question = f"Pay for {counted(fresh, 'row')}"
    if resumed:
        question += f" and {resumed:,} unfinished"
    question += costs.price_tag(batch, ahead, likely)
    if changed := ahead.needs[Need.CHANGED]:
        confirm(f"{question}, of which {changed:,} changed after being started?", yes=yes)
    elif fresh >= LARGE_BATCH and sys.stdin.isatty():
        confirm(f"{question}?", yes=yes)


def _report(tally: Tally, batch: Run, output: Output, as_json: bool) -> int:
    plan, spending = batch.plan, batch.spending
    assert spending
    rest = batch.rest() if batch.options.choice.sample else None
    undownloaded = tally.download_errors.total()
    if as_json:
        closing = {"statuses": dict(tally.statuses), "download_errors": undownloaded}
        usage = {
            "used": costs.as_json(spending.used),
            "stopped_at_maximum": bool(spending.stopped_at),
        }
        projected = {"expected": costs.as_json(rest.usage)} if rest else {}
        print_json(_plan_json(plan) | closing | usage | projected | {"out": str(output.path)})
    else:
        advices = _BUNDLED_ADVICE if batch.bundles else _ADVICE
        for status, count in tally.statuses.most_common():
            advice = f"  ({advices[status]})" if status in advices else ""
            say(f"{count:>8,}  {status}{advice}")
        for code, count in tally.errors.most_common(3):
            message = tally.first_message[code][:400]
            say(f"{counted(count, 'row')} had the error {code}, such as: {message}")
        for error, count in tally.download_errors.most_common(3):
            rows = counted(count, "row")
            say(f"Files of {rows} are missing, and the next run tries again: {error}")
        for line in costs.sum_up(spending):
            say(line)
        if rest:
            say(f"For the other {counted(rest.rows, 'row')}: {costs.expected(batch, rest)}")
        files = f", with files in {output.files}" if output.files.exists() else ""
        say(f"Wrote {output.path}{files}.")
        if output.text_dir:
            say(f"{output.text_dir} has the text of {counted(tally.texts, 'row')}.")
    unsuccessful = tally.statuses.keys() - {
        Status.SUCCEEDED,
        NOT_STARTED,
        UNFINISHED,
        OUTDATED,
        SKIPPED,
    }
    return int(bool(unsuccessful or undownloaded))
