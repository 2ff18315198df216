"""Routes that create or change many tasks, at the pace at which workers take them up."""

from typing import Annotated, Any

from fastapi import Depends, Request
from pydantic import BaseModel, Field

from sluicegate.client.actions import tasks
from sluicegate.client.actions.applying import apply
from sluicegate.client.actions.base import Actor, TaskAction
from sluicegate.client.actions.preview import Confirmation, by_filter
from sluicegate.model.errors import BadInput
from sluicegate.model.records import Status, TaskSpec
from sluicegate.model.times import parse_time
from sluicegate.model.usage import Amount
from sluicegate.web.api.actions import add_route, body_of, given
from sluicegate.web.api.common import WholeClient, new_router
from sluicegate.web.api.queries import Filter
from sluicegate.web.api.shapes import Given, NewTask
from sluicegate.web.auth import Operator, one_of

router = new_router("many tasks")


class SubmitMany(Given):
    tasks: Annotated[list[NewTask], Field(max_length=1000)]


class ToPreview(Given):
    filter: Filter


class Previewed(BaseModel):
    count: int
    counts: dict[Status, int]
    price: dict[str, Amount] | None
    """The estimated usage if each task buys a job. Null if none will, or nobody can tell."""
    confirmation: str
    """Send this in place of the filter, to change these tasks and no others."""


class Done(BaseModel):
    ids: list[str]
    left_alone: int = 0
    """How many of the tasks had moved on, or were refused."""
    refused: dict[str, str] = {}
    """By id, why."""


@router.post("/bulk/submit")
async def submit_many(
    body: SubmitMany, request: Request, client: WholeClient, caller: Operator
) -> Done:
    """Create tasks in order, up to the first that is refused."""
    for given_task in body.tasks:
        given_task.at = given_task.at and parse_time(given_task.at, client.config.timezone)
    done = _begin(request)
    async for task in client.submit_many(TaskSpec.parse(**t.arguments()) for t in body.tasks):
        done.ids.append(task.id)
    return done


def _begin(request: Request) -> Done:
    done = Done(ids=[])
    request.state.sluicegate_done = done.ids  # for the reply to an error part of the way through
    return done


def _add(kind: type[TaskAction]) -> None:
    async def preview(body: ToPreview, client: WholeClient, caller: Operator) -> Previewed:
        """Fix the set of tasks that the action would change. Nothing is changed yet."""
        found = await client.preview(kind.name, **body.filter.arguments())
        return Previewed(
            count=len(found.tasks),
            counts=found.counts,
            price=found.price,
            confirmation=found.confirmation,
        )

    async def handle(request: Request, client: WholeClient, caller: Operator, body: Any) -> Done:
        arguments = given(body)
        filter, text = arguments.pop("filter", None), arguments.pop("confirmation", None)
        if (filter is None) == (text is None):
            raise BadInput("give either a filter, or the confirmation from a preview")
        action = kind.parse(given(arguments.pop("to", None)) | arguments | implied)
        if text is None:
            found = await by_filter(client, kind, filter.arguments())
            count = len(found.tasks)
        else:
            confirmation = Confirmation.parse(kind, text)
            found, count = await confirmation.preview(client, kind), len(confirmation.digests)
        done = _begin(request)
        async for outcome in apply(Actor(client, caller.name), action, found):
            if outcome.changed:
                done.ids.append(outcome.id)
            elif outcome.error:
                done.refused[outcome.id] = outcome.message
        done.left_alone = count - len(done.ids)
        return done

    # These follow the client's methods: `resolve_many` takes no answer, and `change_many` a `to`.
    implied = {"no_job": True} if kind is tasks.Resolve else {}
    name = f"{kind.name.capitalize()}Many"
    which: dict[str, Any] = {"filter": (Filter | None, None), "confirmation": (str | None, None)}
    without = [*kind.single, *implied]
    if kind is tasks.ChangeTask:
        without, which["to"] = list(kind.model_fields), (body_of(kind, "NewTerms"), ...)
    path, usual = f"/bulk/{kind.name}", " or ".join(kind.usual)
    router.post(f"{path}/preview", name=f"preview_{kind.name}")(preview)
    add_route(
        router,
        path,
        kind,
        handle,
        body_of(kind, name, without, **which),
        name=f"{kind.name}_many",
        description=f"By filter or confirmation. Without a status, a filter takes {usual}.",
        dependencies=[Depends(one_of("operator"))],
    )


for _action in tasks.TASK_ACTIONS.values():
    if _action.usual:
        _add(_action)
