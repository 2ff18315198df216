"""The set of tasks that an action is to change, each with the state that it was seen in."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import time
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import TypeAdapter
from pydantic_core import to_json
from temporalio.client import WorkflowExecution

from sluicegate.client.connection import reaching_temporal
from sluicegate.client.listing import Search, searching
from sluicegate.model.errors import BadInput, ConfigError, InvalidTask
from sluicegate.model.filters import Filters, check_filters, describes, statuses_of
from sluicegate.model.groups import batched
from sluicegate.model.records import Status
from sluicegate.model.usage import Usage, total
from sluicegate.store.deployment import Deployment, start_of
from sluicegate.store.files import manifests
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.queries import all_tasks, at, in_groups
from sluicegate.store.tasks import describe_task, read_request, read_summary

if TYPE_CHECKING:
    from sluicegate.client.actions.base import TaskAction
    from sluicegate.client.client import Client

MOST_CONFIRMED = 300_000
"""The confirmation of more tasks would not fit a request."""

FORGOTTEN = "forgotten"
"""In place of a run's id, for a task that Temporal no longer has."""

_AT_ONCE = 16
_INDEX_LAG = 10
"""The seconds for which the index may still lack a run that has begun."""
_DIGEST_BYTES = 8
_LONGEST_HEADER = 8192
_HEADER: TypeAdapter[tuple[str, dict[str, Any] | None]] = TypeAdapter(
    tuple[str, dict[str, Any] | None]
)


class Seen(NamedTuple):
    """A task, and its state. Without a state, the task is meant as it is when its turn comes."""

    id: str
    run_id: str | None = None
    status: Status | None = None

    @property
    def digest(self) -> bytes:
        state = f"{self.id} {self.run_id} {self.status and stage(self.status)}"
        return hashlib.blake2b(state.encode(), digest_size=_DIGEST_BYTES).digest()

    async def is_among(
        self,
        digests: Container[bytes],
        deployment: Deployment,
        action: TaskAction | type[TaskAction],
    ) -> bool:
        """Whether the task was seen in this state before, by the digests of those that were."""
        state = self
        while state.digest not in digests:
            if not (action.follows_changes and self.status is Status.PENDING_SUBMIT):
                return False
            # A waiting task goes on in a new run when it is changed.
            earlier = ""
            with unless_missing():
                start = await start_of(deployment.task(self.id, state.run_id))
                earlier = start.continued_execution_run_id
            if not earlier:
                return False
            state = state._replace(run_id=earlier)
        return True


def stage(status: Status) -> Status:
    """From its submit to its job a task does not move on, since it may be paid for in both."""
    return Status.RUNNING if status in (Status.SUBMITTING, Status.SUBMITTED) else status


@dataclass(frozen=True)
class Preview:
    """What an action would change. Applying it touches these tasks and no others."""

    action: type[TaskAction]
    tasks: list[Seen]
    """Oldest first, since those are the next to be billed."""
    filters: Filters | None = None
    """Those that found the tasks, with their times fixed."""
    price: Usage | None = None
    """The estimated usage if each task buys a job. None if none will, or nobody can tell."""

    @classmethod
    def of_ids(cls, action: type[TaskAction], ids: Iterable[str]) -> Self:
        return cls(action, [Seen(id) for id in dict.fromkeys(ids)])

    @property
    def statuses(self) -> list[Status]:
        """Those that the filters take."""
        return statuses_of(self.filters or {})

    @property
    def counts(self) -> dict[Status, int]:
        """How many of the tasks have each status."""
        counts = Counter(task.status for task in self.tasks)
        return {status: counts[status] for status in Status if counts[status]}

    @property
    def confirmation(self) -> str:
        """The set as text, for a caller over HTTP to send back, so that no server stores it."""
        if len(self.tasks) > MOST_CONFIRMED:
            raise BadInput(
                f"{len(self.tasks):,} tasks match, and at most {MOST_CONFIRMED:,} can be confirmed "
                "here; narrow the filters, or use the command line"
            )
        parts = to_json([self.action.name, self.filters]), b"".join(t.digest for t in self.tasks)
        return ".".join(base64.urlsafe_b64encode(part).decode() for part in parts)


class Confirmation(NamedTuple):
    """A preview's `confirmation`, read back."""

    filters: dict[str, Any] | None
    digests: frozenset[bytes]

    @classmethod
    def parse(cls, action: type[TaskAction], text: str) -> Self:
        with suppress(ValueError):
            header, digests = map(base64.urlsafe_b64decode, text.split(".", 1))
            name, filters = _HEADER.validate_json(header[:_LONGEST_HEADER])
            if name == action.name and len(digests) % _DIGEST_BYTES == 0:
                starts = range(0, len(digests), _DIGEST_BYTES)
                return cls(filters, frozenset(digests[n : n + _DIGEST_BYTES] for n in starts))
        raise BadInput(f"the confirmation is not one that a preview of {action.name} gave")

    async def preview(
        self, client: Client, action: type[TaskAction], id: str | None = None
    ) -> Preview:
        """Those of the confirmed tasks that are still in the state that they were seen in."""
        if (id is None) == (self.filters is None):
            raise BadInput("the confirmation is for other tasks")
        if id is None:
            now = await by_filter(client, action, self.filters or {})
        else:
            now = await by_id(client, action, id)
        return await self.narrowed(client.deployment, now)

    async def narrowed(self, deployment: Deployment, now: Preview) -> Preview:
        with reaching_temporal():
            kept = [t for t in now.tasks if await t.is_among(self.digests, deployment, now.action)]
        return replace(now, tasks=kept)


async def by_id(client: Client, action: type[TaskAction], id: str) -> Preview:
    with reaching_temporal():
        run = await describe_task(client.deployment, id)
        task = await read_summary(client.deployment, run)
    return Preview(action, [Seen(id, run.run_id, task.status)])


async def by_filter(client: Client, action: type[TaskAction], given: Mapping[str, Any]) -> Preview:
    """All tasks are read before any is changed, since changes reorder the pages of a list."""
    for name, value in given.items():
        if isinstance(value, Sized) and not value:  # It must not widen a change to every task.
            raise BadInput(f"{name}: it is empty")
    filters = check_filters(given, client.config.timezone)
    filters["status"] = statuses = action.statuses(statuses_of(filters))
    deployment, began, found = client.deployment, time.time(), dict[str, Seen]()

    async def note(run: WorkflowExecution) -> Seen | None:
        task = await search.match(run)
        return Seen(task.id, run.run_id, task.status) if task else None

    async def note_next(run: WorkflowExecution) -> Seen | None:
        if latest := await describe(deployment.task(deployment.names.task_id(run.id))):
            task = await read_summary(deployment, latest)
            return Seen(task.id, latest.run_id, task.status) if describes(filters, task) else None
        return None

    with searching():
        search = await Search.begin(deployment, filters)
        steps = [(search.query, note)]
        if not all(status.final for status in statuses):
            # The index lacks a task for a moment as it continues as new, and a miss may be billed.
            continued = (
                f"ExecutionStatus = 'ContinuedAsNew' AND CloseTime > {at(began - _INDEX_LAG)}"
            )
            steps.append((f"{all_tasks(deployment.names)} AND {continued}", note_next))
        for query, read in steps:
            async for runs in in_groups(deployment.temporal.list_workflows(query)):
                found |= {task.id: task for task in await asyncio.gather(*map(read, runs)) if task}
        if action.forgets:  # Some tasks are left only as their files.
            # Nobody knows how a task ended that is left only as its uploads.
            unknown = [Status.PENDING_SUBMIT] if set(statuses) == set(action.takes) else []
            wider = filters | {"status": [*statuses, *unknown]}
            async for manifest in manifests(deployment.storage, filters.get("tenant")):
                task = manifest.task
                wanted = task.id not in found and describes(wider, task)
                if wanted and not await describe(deployment.task(task.id)):
                    status = task.status if task.status.final else None
                    found[task.id] = Seen(task.id, FORGOTTEN, status)
    return Preview(action, list(reversed(found.values())), filters)


async def with_price(client: Client, preview: Preview) -> Preview:
    """Add the price, which takes a reading of each task."""

    async def estimate(task: Seen) -> Usage:
        with unless_missing():
            spec = await read_request(client.deployment, task.id, task.run_id)
            return client.catalog.estimate(spec.model_copy(update={"delay": None, "at": None}))
        return {}

    if not preview.action.buys:
        return preview
    price: Usage = {}
    # The workers may accept a task that this process cannot estimate. A price without it would be
    # too low, so there is none.
    with reaching_temporal(), suppress(ConfigError, InvalidTask):
        for tasks in batched(preview.tasks, _AT_ONCE):
            price = total([price, *await asyncio.gather(*map(estimate, tasks))])
        return replace(preview, price=price)
    return preview
