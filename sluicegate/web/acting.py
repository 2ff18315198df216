"""An action on one task, as the API and the dashboard both ask for it."""

from dataclasses import dataclass
from typing import Self

from fastapi import Request

from sluicegate.client import Client, Outcome, Preview
from sluicegate.client.actions.applying import apply_to_one
from sluicegate.client.actions.base import Actor, TaskAction
from sluicegate.client.actions.preview import Confirmation, by_id
from sluicegate.model.errors import BadInput, ConfigError, MayPayTwice
from sluicegate.web.auth import identify
from sluicegate.web.caps import starting_task
from sluicegate.web.errors import Forbidden
from sluicegate.web.tenants import check_handler


@dataclass(frozen=True)
class Acting:
    """A caller who may take this kind of action on this task."""

    request: Request
    actor: Actor
    kind: type[TaskAction]
    id: str
    global_id: str
    """The client's id for the task. A tenant has ids of its own."""

    @classmethod
    async def begin(cls, request: Request, kind: type[TaskAction], id: str) -> Self:
        client: Client = request.app.state.client
        caller = await identify(request)
        if caller.role not in kind.roles:
            raise Forbidden(f"a {caller.role} may not do this")
        if caller.role != "tenant":
            return cls(request, Actor(client, caller.name), kind, id, id)
        view = client.for_tenant(caller.name)
        if kind.buys:
            check_handler(client, caller, (await view.get(id)).handler)
        # Files outlast their task's record, and can still be erased.
        global_id = await view._global_id(id, or_its_files=kind.forgets)
        return cls(request, Actor(client, caller.name, is_tenant=True), kind, id, global_id)

    async def preview(self) -> Preview:
        return await by_id(self.actor.client, self.kind, self.global_id)

    async def apply(self, action: TaskAction, confirmation: Confirmation | None = None) -> Outcome:
        """Without a confirmation, the task is changed as it is now. Raises if that is refused."""
        preview = Preview.of_ids(self.kind, [self.global_id])
        if confirmation:
            preview = await confirmation.preview(self.actor.client, self.kind, self.global_id)
            if not preview.tasks:
                return Outcome(self.id, False, "the task has moved on, so nothing was done")
        if not self.actor.is_tenant:
            return await apply_to_one(self.actor, action, preview)
        # An action's own words are for operators, and may name jobs, accounts or workflows.
        refusal = f"task {self.id!r} cannot be {self.kind.done} as it is now"
        try:
            changed = await self._apply_within_cap(action, preview)
        except ConfigError:
            raise
        except MayPayTwice:
            raise MayPayTwice(f"task {self.id!r} may have a job, and be paid for twice") from None
        except BadInput:
            raise BadInput(refusal) from None
        done = f"{self.kind.done.capitalize()} {self.id}"
        return Outcome(self.id, changed, done if changed else refusal)

    async def _apply_within_cap(self, action: TaskAction, preview: Preview) -> bool:
        """A task that is started again counts as a new one."""
        if not self.kind.buys:
            return (await apply_to_one(self.actor, action, preview)).changed
        async with starting_task(self.request) as untaken:
            if changed := (await apply_to_one(self.actor, action, preview)).changed:
                untaken.add(self.actor.client.task(self.global_id))
            return changed
