"""What the API and the dashboard both ask before an action: who calls, and whose task it is."""

from sluicegate.client import Client
from sluicegate.client.actions.base import Action, Actor, TaskAction
from sluicegate.web.auth import Caller
from sluicegate.web.errors import Forbidden


def actor_for(client: Client, caller: Caller, action: type[Action]) -> Actor:
    if caller.role not in action.roles:
        raise Forbidden(f"a {caller.role} may not do this")
    return Actor(client, caller.name, is_tenant=caller.role == "tenant")


async def global_id(actor: Actor, action: type[TaskAction], id: str) -> str:
    """The id by which the client knows the task that the caller has named."""
    if not actor.is_tenant:
        return id
    return await actor.client.for_tenant(actor.name)._global_id(id)
