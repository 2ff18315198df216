"""`cancel`, `change`, `retry`, `resolve` and `erase`: the commands that act on tasks."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from sluicegate.cli.common import command, complain, confirm, note, print_json, say, set_parameters
from sluicegate.cli.filters import with_filters
from sluicegate.cli.options import AsJson, ConfigFile, Yes
from sluicegate.cli.progress import progress
from sluicegate.client import Client, Preview
from sluicegate.client.actions import tasks
from sluicegate.client.actions.base import Argument, TaskAction
from sluicegate.model.errors import BadInput
from sluicegate.model.units import counted
from sluicegate.model.usage import TASKS, format_usage

Ids = Annotated[
    list[str] | None, typer.Argument(metavar="ID...", help="Tasks by id, in place of filters.")
]


def _command(kind: type[TaskAction]) -> Callable[..., None]:
    async def run(
        filters: dict[str, Any],
        ids: Ids = None,
        yes: Yes = False,
        as_json: AsJson = False,
        config: ConfigFile = None,
        **options: Any,
    ) -> int:
        if bool(ids) == bool(filters):
            raise BadInput(
                f"give either the ids of tasks, or filters such as --status {kind.usual[0]}"
            )
        action = kind.parse({k: v for k, v in options.items() if v is not None}, typed=True)
        if filters or len(set(ids or ())) > 1:
            action.check_many(kind.statuses(filters.get("status", ())) if filters else ())
        client = await Client.connect(config=config)
        if ids:
            return await _apply(client, action, Preview.of_ids(kind, ids), as_json)
        preview = await client.preview(kind.name, **filters)
        if not preview.tasks:
            note(f"Found 0 tasks with status {' or '.join(preview.statuses)}.")
            return 0
        confirm(question := _question(action, preview), yes=yes)
        if yes:
            note(f"{question} Yes.")
        status = await _apply(client, action, preview, as_json)
        # A script that erases must hear of any data that is left.
        return status if kind.forgets else 0

    *shared, _ = inspect.signature(run).parameters.values()
    set_parameters(run, [*shared, *map(_option, kind.arguments())])
    return command(with_filters(run))


def _option(argument: Argument) -> inspect.Parameter:
    option = typer.Option("--" + argument.name.replace("_", "-"), help=argument.help)
    return inspect.Parameter(
        argument.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if argument.is_flag else None,
        annotation=Annotated[bool if argument.is_flag else str | None, option],
    )


def _question(action: TaskAction, preview: Preview) -> str:
    known = [(count, str(status)) for status, count in preview.counts.items()]
    rest = len(preview.tasks) - sum(preview.counts.values()), "past retention"
    counts = ", ".join(f"{count:,} {what}" for count, what in (*known, rest) if count)
    what = "" if action.describe() == action.done else f" to {action.describe()}"
    question = f"{action.name.capitalize()} {counted(len(preview.tasks), 'task')} ({counts}){what}?"
    if price := {unit: amount for unit, amount in (preview.price or {}).items() if unit != TASKS}:
        question += f" New jobs for all would use about {format_usage(price)}."
    return f"{question} {action.caution()}"


async def _apply(client: Client, action: TaskAction, preview: Preview, as_json: bool) -> int:
    """Change every task that can be changed, so that one that is refused does not hide the rest."""
    by_id, status, changed = preview.filters is None, 0, 0
    with progress(action.done.capitalize(), len(preview.tasks)) as advance:
        async for outcome in client.apply(preview, **action.model_dump(exclude_unset=True)):
            advance()
            changed += outcome.changed
            if outcome.error:
                status = complain(outcome.error)
            elif as_json and (by_id or outcome.changed):
                print_json({"id": outcome.id, action.done: outcome.changed})
            elif by_id:
                say(f"{outcome.message}.")
    if not (by_id or as_json):
        say(f"{action.done.capitalize()} {counted(changed, 'task')}.")
    if by_id and changed and action.forgets:
        note(action.warning)
    if not by_id and (left := len(preview.tasks) - changed):
        note(f"Left {counted(left, 'task')} alone that had moved on or could not be {action.done}.")
    return status


cancel = _command(tasks.Cancel)
change = _command(tasks.ChangeTask)
retry = _command(tasks.Retry)
resolve = _command(tasks.Resolve)
erase = _command(tasks.Erase)
