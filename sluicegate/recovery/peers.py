"""How many workers share the polls and the audits."""

from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import unless_unsupported
from sluicegate.store.roll_call import describe_queue


async def count_workers(deployment: Deployment, identity: str) -> int:
    """This worker, and those that Temporal has seen in the last five minutes."""
    with unless_unsupported():
        pollers = (
            await describe_queue(deployment, deployment.names.task_queue, stats=False)
        ).pollers
        return len({identity, *(poller.identity for poller in pollers)})
    return 1
