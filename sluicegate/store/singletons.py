"""The stored shapes of calls to admission and the ledger, beyond admission's own messages."""

from typing import Any, Literal

from pydantic import BaseModel
from temporalio.client import WorkflowExecution

from sluicegate.admission.messages import Grant, Slack, Term
from sluicegate.admission.terms import Layer, TenantTerms

DIRECTORY_MEMO = "sluicegate.directory"
FILES_MEMO = "sluicegate.files"


class AdmissionReply(BaseModel):
    now: float
    slack: Slack = Slack()
    awaits_polls: bool = False
    """A stop lasts until a poll shows a job, so each tenant's successes are news."""


class Renewed(AdmissionReply):
    terms: dict[str, Term | None]
    later: list[str] = []
    """The grants without a term that will get one once the rate has room."""


class Exchanged(AdmissionReply):
    grants: list[Grant]
    """For the batch's asks that fitted at once. The other asks are answered by signal."""
    to_pass_on: list[Grant] = []
    """For tasks that were waiting, which the worker is to signal."""
    waiting: int = 0
    """How many tasks stand in line."""


class Directory(BaseModel):
    """The names that workers have served."""

    providers: list[str] = []
    handlers: list[str] = []


async def read_directory(ledger: WorkflowExecution) -> Directory:
    return await ledger.memo_value(DIRECTORY_MEMO, Directory(), type_hint=Directory)


class LedgerSettings(Directory):
    tenants: dict[str, TenantTerms]
    digest: str


class FilesInForce(BaseModel):
    """The workers' files that a run of admission or the ledger applies."""

    digests: list[str]
    differ: bool


async def files_in_force(run: WorkflowExecution) -> FilesInForce | None:
    """None if the workflow has not begun yet."""
    files: FilesInForce | None = await run.memo_value(FILES_MEMO, None, type_hint=FilesInForce)
    return files


class TenantChanges(BaseModel):
    tenants: dict[str, dict[Literal["quota", "weight", "budget", "over_budget", "timezone"], Any]]
    replace: bool = False
    layer: Layer = "plan"
    keep_budgets: bool = False
    """An operator's budgets leave those of other units or periods in force."""
    by: str = ""


class Replaced(BaseModel):
    """The ledger's answer to `TenantChanges`."""

    count: int
    terms: dict[str, tuple[TenantTerms, TenantTerms]]
    """Before and after, unless there are many. For plans, the plan alone."""
