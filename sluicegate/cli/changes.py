"""`cancel`, `change`, `retry`, `resolve` and `erase`: changing tasks that exist."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Annotated, Any

import typer

from sluicegate.cli.arguments import (
    MayPayTwiceFlag,
    given,
)
from sluicegate.cli.common import command, complain, confirm, note, print_json, say
from sluicegate.cli.filters import with_filters
from sluicegate.cli.options import AsJson, ConfigFile, Yes
from sluicegate.cli.progress import progress
from sluicegate.client import Client, actions, erasing
from sluicegate.client.changing import Changes
from sluicegate.model.errors import BadInput
from sluicegate.model.records import Status

Ids = Annotated[
    list[str] | None, typer.Argument(metavar="ID...", help="Tasks by id, in place of filters.")
]
_ID_IS_FREE = "Submitting an erased id again buys a new job."


@command
@with_filters
async def cancel(
    filters: dict[str, Any],
    ids: Ids = None,
    yes: Yes = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> int:
    _ids_or_filters(ids, filters, example=Status.PENDING_SUBMIT)
    filters["status"] = actions.CANCEL.statuses(filters.get("status", ()))
    client = await Client.connect(config=config)
    if ids:
        return await _by_id("canceled", client.cancel, ids, as_json)
    if total := await _agreed("Cancel {}?", client, filters, yes):
        await _by_filter("canceled", client.cancel_many(**filters), total, as_json)
    return 0


@command
@with_filters
async def change(
    filters: dict[str, Any],
    ids: Ids = None,
    priority: Annotated[int | None, typer.Option(help="The new priority.")] = None,
    account: Annotated[str | None, typer.Option(help="The new account.")] = None,
    handler: Annotated[str | None, typer.Option(help="The new handler.")] = None,
    yes: Yes = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> int:
    to = Changes(priority=priority, account=account, handler=handler)
    if not given(**to):
        raise BadInput("give what is to change: --priority, --account or --handler")
    _ids_or_filters(ids, filters, example=Status.PENDING_SUBMIT)
    filters["status"] = actions.CHANGE.statuses(filters.get("status", ()))
    client = await Client.connect(config=config)
    if ids:
        return await _by_id("changed", partial(client.change, **to), ids, as_json)
    if total := await _agreed("Change {}?", client, filters, yes):
        await _by_filter("changed", client.change_many(to, **filters), total, as_json)
    return 0


@command
@with_filters
async def retry(
    filters: dict[str, Any],
    ids: Ids = None,
    may_pay_twice: MayPayTwiceFlag = False,
    yes: Yes = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> int:
    _ids_or_filters(ids, filters, example=Status.FAILED)
    wanted = filters.get("status", ())
    filters["status"] = actions.RETRY.statuses(wanted, may_pay_twice=may_pay_twice)
    client = await Client.connect(config=config)
    if ids:
        again = partial(client.retry, may_pay_twice=may_pay_twice)
        return await _by_id("retried", again, ids, as_json)
    cost = "be paid for twice" if may_pay_twice else "buy a new job"
    if total := await _agreed(f"Retry {{}}? Each may {cost}.", client, filters, yes):
        retried = client.retry_many(may_pay_twice=may_pay_twice, **filters)
        await _by_filter("retried", (task.id async for task in retried), total, as_json)
    return 0


@command
@with_filters
async def resolve(
    filters: dict[str, Any],
    id: Annotated[str | None, typer.Argument(help="The task, in place of filters.")] = None,
    job_id: Annotated[
        str | None,
        typer.Option(help="The job that the submit created; it is polled, then tracked."),
    ] = None,
    no_job: Annotated[
        bool, typer.Option("--no-job", help="The submit created no job; its slot is freed.")
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    if no_job == (job_id is not None) or job_id == "":
        raise BadInput("give either --job-id with the provider's id of the job, or --no-job")
    _ids_or_filters([id] if id else None, filters, example=Status.SUBMIT_UNKNOWN)
    if job_id and not id:
        raise BadInput("--job-id needs the id of one task, and filters go with --no-job")
    filters["status"] = actions.RESOLVE.statuses(filters.get("status", ()))
    client = await Client.connect(config=config)
    if not id:
        if total := await _agreed("Declare that {} created no job?", client, filters, yes):
            resolved = (task.id async for task in client.resolve_many(**filters))
            await _by_filter("resolved", resolved, total, as_json)
        return
    await client.resolve(id, job_id=job_id)
    if as_json:
        print_json({"id": id, "resolved": True, "job_id": job_id})
    elif job_id:
        say(f"{id} now tracks job {job_id}.")
    else:
        say(f"{id} has failed with no job, and its slot is free. `sluicegate retry` runs it again.")


@command
@with_filters
async def erase(
    filters: dict[str, Any],
    ids: Ids = None,
    yes: Yes = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> int:
    _ids_or_filters(ids, filters, example=Status.SUCCEEDED)
    filters["status"] = actions.ERASE.statuses(filters.get("status", ()))
    client = await Client.connect(config=config)
    if not ids:
        if not await _agreed(f"Erase {{}}, for good? {_ID_IS_FREE}", client, filters, yes):
            return 0
        ids = [task.id async for task in client.list(**filters)]
    status = erased = 0
    with progress("Erased", len(ids)) as advance:
        async for id, refusal in erasing.erase(client.deployment, ids):
            advance()
            erased += not refusal
            if refusal:
                status = complain(refusal)
            elif as_json:
                print_json({"id": id, "erased": True})
    if not as_json:
        say(f"Erased {_tasks(erased)}.")
    if erased:
        note(f"Budgets still count what was spent. {_ID_IS_FREE}")
    return status


def _ids_or_filters(ids: list[str] | None, filters: dict[str, Any], example: Status) -> None:
    if bool(ids) == bool(filters):
        raise BadInput(f"give either the ids of tasks, or filters such as --status {example}")


async def _by_id(
    done: str, change: Callable[[str], Awaitable[object]], ids: list[str], as_json: bool
) -> int:
    """Change every task that can be changed, so that one wrong id does not hide the rest."""
    status = 0
    for id in dict.fromkeys(ids):
        try:
            changed = await change(id) is not False
        except BadInput as error:
            status = complain(error)
            continue
        if as_json:
            print_json({"id": id, done: changed})
        else:
            say(f"{done.capitalize()} {id}." if changed else f"{id} had ended already.")
    return status


async def _agreed(question: str, client: Client, filters: dict[str, Any], yes: bool) -> int:
    """Return the number of matching tasks, once the user has agreed to change them."""
    total = await client.count(**filters)
    tasks = f"{_tasks(total)} with status {' or '.join(filters['status'])}"
    if total:
        confirm(question.format(tasks), yes=yes)
    else:
        note(f"Found {tasks}.")
    return total


async def _by_filter(done: str, changed: AsyncIterator[str], total: int, as_json: bool) -> None:
    count = 0
    with progress(done.capitalize(), total) as advance:
        async for id in changed:
            count += 1
            advance()
            if as_json:
                print_json({"id": id, done: True})
    if not as_json:
        say(f"{done.capitalize()} {_tasks(count)}.")


def _tasks(count: int) -> str:
    return "1 task" if count == 1 else f"{count:,} tasks"
