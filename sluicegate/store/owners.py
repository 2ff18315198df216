"""Finding out whether a job that somebody names is another task's."""

from sluicegate.model.records import Status
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import Call
from sluicegate.store.missing import describe
from sluicegate.store.names import PROVIDER, STATUS
from sluicegate.store.queries import NOT_CONTINUED, all_tasks, has_name, quoted, with_name
from sluicegate.store.tasks import read_details, read_life

_SEARCHED = 20_000


async def other_owner(deployment: Deployment, call: Call, job_id: str) -> str | None:
    """Another task that has or had this job, among the provider's latest tasks that were sent."""
    query = (
        f"{all_tasks(deployment.names)} AND {NOT_CONTINUED} AND "
        f"{with_name(PROVIDER, call.provider)} AND "
        f"{STATUS.name} != {quoted(Status.PENDING_SUBMIT)}"
    )
    async for run in deployment.temporal.list_workflows(query, limit=_SEARCHED):
        if not has_name(run.raw_info, PROVIDER, call.provider):
            continue
        task = await read_life(deployment, run)
        jobs = {task.job_id, *(job.id for job in (await read_details(run)).jobs)}
        if job_id in jobs and task.id != call.task_id:
            # The index lists every run, and an earlier one may have been resolved by mistake.
            latest = await describe(deployment.task(task.id))
            if latest and latest.run_id == run.run_id:
                return task.id
    return None
