"""Starting the workflows of tasks."""

import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any

from temporalio.common import SearchAttributePair, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from sluicegate.client.connection import reaching_temporal
from sluicegate.client.task import Task
from sluicegate.model.errors import StorageError, TaskConflict, Unavailable, UnconfirmedSubmit
from sluicegate.model.files import by_content
from sluicegate.model.records import TaskSpec, TaskSummary
from sluicegate.store.deployment import Deployment
from sluicegate.store.names import ACCOUNT, FIRST_RUN, TASK_WORKFLOW, digest, search_attributes
from sluicegate.store.shapes import Inheritance, first_memo
from sluicegate.store.tasks import describe_task, read_details, read_request


async def start(deployment: Deployment, spec: TaskSpec, alike: Collection[str] = ()) -> Task:
    """Start a checked task, or return the first with its id. `alike` handlers count as the same."""
    id = spec.id or uuid.uuid4().hex
    with in_doubt(id, given=spec.id), reaching_temporal():
        try:
            await start_run(deployment, spec, id)
        except WorkflowAlreadyStartedError:
            first = await read_request(deployment, id)
            details = await read_details(await describe_task(deployment, id))
            differences = {
                "handler": {first.handler, details.first_handler}.isdisjoint(
                    (spec.handler, *alike)
                ),
                "tenant": first.tenant != spec.tenant,
                "set of parameters": by_content(first.params) != by_content(spec.params),
            }
            if different := [name for name, differs in differences.items() if differs]:
                raise TaskConflict(
                    f"the id {id!r} belongs to a task with another {' and '.join(different)}"
                ) from None
            return Task(deployment, id)
    return Task(deployment, id, created=True)


@contextmanager
def in_doubt(id: str, given: str | None) -> Iterator[None]:
    """Around a submit. Unless its caller has `given` the id, repeating it could pay twice."""
    try:
        yield
    except Unavailable as error:
        if given or isinstance(error, StorageError):  # That comes before anything is created.
            raise
        doubt = f"the task may have been created all the same, with the id {id!r}"
        unconfirmed = UnconfirmedSubmit(f"{error}; {doubt}")
        unconfirmed.doubt = doubt
        raise unconfirmed from error


async def start_run(
    deployment: Deployment,
    spec: TaskSpec,
    id: str,
    past: Inheritance | None = None,
    *,
    succeeded: bool = False,
) -> None:
    """A run with a `past` replaces a failed one only, unless that is known to have `succeeded`."""
    summary = TaskSummary.of(spec, id, datetime.now(UTC))
    policy = WorkflowIDReusePolicy
    again = policy.ALLOW_DUPLICATE if succeeded else policy.ALLOW_DUPLICATE_FAILED_ONLY
    call = partial(
        deployment.temporal.start_workflow,
        TASK_WORKFLOW,
        args=[spec.request(), past.carried] if past else [spec.request()],
        id=deployment.names.task(id),
        task_queue=deployment.names.task_queue,
        id_reuse_policy=again if past else policy.REJECT_DUPLICATE,
        memo=first_memo(summary, past.details if past else None),
        static_summary=spec.headline(),
    )
    attributes: list[SearchAttributePair[Any]] = [*search_attributes(summary)]
    if spec.account:
        attributes.append(SearchAttributePair(ACCOUNT, digest(spec.account)))
    if past is None:
        attributes.append(SearchAttributePair(FIRST_RUN, True))
    try:
        await call(search_attributes=TypedSearchAttributes(attributes))
    except RPCError as error:
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise
        await call()  # no worker has registered them yet; the task will set them itself
