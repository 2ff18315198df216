"""A route for each action on one task, and for each on a provider or a limit."""

import inspect
import re
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel

from sluicegate.client.actions import tasks
from sluicegate.client.actions.base import Action, Control, TaskAction
from sluicegate.client.actions.controls import CONTROLS
from sluicegate.model.errors import Unavailable, Unconfirmed
from sluicegate.model.records import Record
from sluicegate.model.reports import Change
from sluicegate.web.acting import Acting
from sluicegate.web.api.common import View, WholeClient, new_router
from sluicegate.web.api.shapes import derived
from sluicegate.web.auth import Anyone, one_of
from sluicegate.web.hiding import seen_by

router = new_router("actions")


class Said(BaseModel):
    message: str
    """What has changed, for a person to read."""


class Canceled(BaseModel):
    canceled: bool
    """False if the task had ended already, or its status was not one of `only`."""


class Changed(Said):
    changes: list[Change]
    """Its entries in the log of changes."""


_REPLIES: dict[type[TaskAction], type[BaseModel] | None] = {
    tasks.Cancel: Canceled,
    tasks.Retry: Record,
    tasks.Resolve: Record,
    tasks.PauseTask: None,
    tasks.ResumeTask: None,
    tasks.Erase: None,
}
"""Any other action replies with `Said`."""


def body_of(action: type[Action], name: str, without: Collection[str] = (), **more: Any) -> Any:
    """The model of a request that has an action's arguments."""
    own: dict[str, Any] = {
        n: (f.annotation, f) for n, f in action.model_fields.items() if n not in without
    }
    return derived(name, **own, **more)


def given(body: BaseModel | None) -> dict[str, Any]:
    """The keys that a request has, those with null too."""
    return {name: getattr(body, name) for name in body.model_fields_set} if body else {}


def add_route(
    router: APIRouter,
    path: str,
    action: type[Action],
    handle: Callable[..., Awaitable[object]],
    body: type[BaseModel],
    **options: Any,
) -> None:
    """`handle` gets the request's `body`, and as `**path` the parts that it does not name."""
    signature = inspect.signature(handle)
    in_path = re.findall(r"{(\w+)", path)
    parameters = [p for p in signature.parameters.values() if p.name not in ("body", "path")]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=str)
        for name in in_path
        if name not in signature.parameters
    ]
    if body.model_fields:
        parameter = inspect.Parameter("body", inspect.Parameter.KEYWORD_ONLY, annotation=body)
        if not any(field.is_required() for field in body.model_fields.values()):
            parameter = parameter.replace(annotation=body | None, default=None)
        parameters.append(parameter)
    handle.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    options = {
        "description": inspect.getdoc(action),
        "dependencies": [Depends(one_of(*action.roles))],
    } | options
    router.add_api_route(path, handle, methods=["POST"], **options)


def _add_for_one_task(kind: type[TaskAction]) -> None:
    reply = _REPLIES.get(kind, Said)

    async def handle(id: str, request: Request, view: View, body: Any = None) -> object:
        action = kind.parse(given(body))
        outcome = await (await Acting.begin(request, kind, id)).apply(action)
        if reply is Record:
            try:
                return await seen_by(request, await view.get(id))
            except Unavailable as error:  # That would say that nothing has changed.
                raise Unconfirmed(f"{outcome.message}, but cannot be read: {error}") from error
        return reply and {"message": outcome.message, kind.done: outcome.changed}

    taken = any(kind.name == control.name for control in CONTROLS)
    add_route(
        router,
        f"/tasks/{{id:segment}}/{kind.name}",
        kind,
        handle,
        body_of(kind, kind.__name__),
        name=f"{kind.name}_task" if taken else kind.name,
        response_model=reply,
        status_code=200 if reply else 204,
    )


def _add_control(kind: type[Control]) -> None:
    async def handle(
        response: Response, client: WholeClient, caller: Anyone, body: Any = None, **path: str
    ) -> Changed:
        action = kind.parse(given(body) | path)
        changes = await client.control(action, caller.name)
        response.status_code = 202 if any(change.pending for change in changes) else 200
        return Changed(message="; ".join(map(str, changes)) or "Nothing changed", changes=changes)

    in_path = [name for name in kind.model_fields if f"{{{name}}}" in kind.path]
    add_route(
        router,
        "/" + kind.path.replace("}", ":segment}"),
        kind,
        handle,
        body_of(kind, kind.__name__, without=in_path),
        name=kind.name,
        responses={202: {"model": Changed, "description": "It holds once a worker runs"}},
    )


for _action in tasks.TASK_ACTIONS.values():
    _add_for_one_task(_action)
for _control in CONTROLS:
    _add_control(_control)
