"""`submit`: creating a task, or one for each row of a file."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from sluicegate.batch.spool import spooled
from sluicegate.batch.state import Stage
from sluicegate.batch.submitted import submit_rows
from sluicegate.cli.arguments import given, naming, parse_json, typed_duration
from sluicegate.cli.common import command, note, print_json, say
from sluicegate.cli.options import AsJson, ConfigFile
from sluicegate.cli.progress import progress
from sluicegate.cli.rows import RowOptions, checking, with_rows
from sluicegate.cli.tasks import Wait, report_outcome
from sluicegate.client import Client
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.folder import refuse_paths_as_text
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput, TaskConflict, TaskNotFound
from sluicegate.model.records import Status, TaskSpec
from sluicegate.model.times import parse_time
from sluicegate.model.units import counted
from sluicegate.model.usage import parse_quantities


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
        str | None,
        typer.Option(metavar="AMOUNTS", help='Your own estimate: "7 pages", or {"pages": 7}.'),
    ] = None,
    may_pay_twice: Annotated[
        bool, typer.Option("--may-pay-twice", help="Also create rows that Temporal has forgotten.")
    ] = False,
    wait: Wait = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> int:
    settings = Config.load(config)
    with naming("--at"):
        start = None if at is None else parse_time(at, settings.timezone)
    options = given(
        tenant=tenant,
        account=account,
        provider=provider,
        priority=priority,
        delay=None if delay is None else typed_duration("--delay", delay),
        at=start,
        timeout=None if timeout is None else typed_duration("--timeout", timeout),
        metadata=None if metadata is None else parse_json("--metadata", metadata),
        usage=None if usage is None else _estimate(usage),
    )
    if rows.file or rows.dir:
        if params is not None or id is not None:
            raise BadInput("with --file or --dir, parameters and ids come from its rows")
        return await _submit_file(
            settings,
            handler,
            rows,
            defaults=options,
            as_json=as_json,
            wait=wait,
            may_pay_twice=may_pay_twice,
        )
    if may_pay_twice:
        raise BadInput("--may-pay-twice needs --file or --dir")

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
        return report_outcome(await task.wait(), as_json)
    if as_json:
        print_json({**dict(await task.get()), "created": task.created})
    else:
        say(task.id)
    return 0


def _estimate(text: str) -> object:
    if not text.lstrip(" .")[:1].isdigit():
        return parse_json("--usage", text)
    with naming("--usage"):
        return parse_quantities(text)


async def _submit_file(
    config: Config,
    handler: str,
    options: RowOptions,
    *,
    defaults: Mapping[str, Any],
    as_json: bool,
    wait: bool,
    may_pay_twice: bool,
) -> int:
    """Create a task for each row, once all rows have been checked. Return the exit status."""
    source = options.source(handler, Catalog(config), defaults=defaults)
    with spooled(checking(source)) as rows:
        source.refuse_unsure_ids()
        client = await Client.connect(config=config)
        ids, created = [], 0
        skipped = sum(bool(row.skipped) for row in rows)
        with progress("Submitting", len(rows) - skipped) as advance:
            try:
                async for task in submit_rows(client, rows, note, may_pay_twice=may_pay_twice):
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
    counts = f"{created:,} created, {len(ids) - created:,} there already"
    counts += f", {skipped:,} skipped" if skipped else ""
    note(f"{counted(len(ids) + skipped, 'row')}: {counts}.")
    return await _wait_for_all(client, ids, as_json) if wait else 0


async def _wait_for_all(client: Client, ids: list[str], as_json: bool) -> int:
    statuses: Counter[str] = Counter()
    with progress("Waiting", len(ids)) as advance:
        for id in ids:
            try:
                record = await client.task(id).wait()
            except TaskNotFound:
                record = None
            status = record.status if record else Stage.UNKNOWN
            statuses[status] += 1
            advance()
            if as_json:
                print_json(record or {"id": id, "status": status})
            else:
                why = record.error.message if record and record.error else ""
                say(f"{id}  {status}  {why}".strip())
    note(", ".join(f"{count:,} {status}" for status, count in statuses.most_common()))
    return int(statuses[Status.SUCCEEDED] < len(ids))
