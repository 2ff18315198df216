"""What things are called in Temporal."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from temporalio.common import SearchAttributeKey, SearchAttributePair

from sluicegate.model.records import TaskSummary

FORMAT = 3
"""Of all that workflows store. `upgrade/` starts the runs of earlier formats again in this one."""

TASK_WORKFLOW = "SluicegateTask"
ADMISSION_WORKFLOW = "SluicegateAdmission"
LEDGER_WORKFLOW = "SluicegateLedger"
CONTROLS_WORKFLOW = "SluicegateControls"
CHANGES_WORKFLOW = "SluicegateChanges"
JOURNAL_WORKFLOW = "SluicegateJournal"
UPGRADE_WORKFLOW = "SluicegateUpgrade"
JOB_WORKFLOW = "SluicegateJob"
PAGE_WORKFLOW = "SluicegatePage"
CONFIRM_WORKFLOW = "SluicegateConfirm"
EVENT_WORKFLOW = "SluicegateEvent"
FINAL_BATCH_WORKFLOW = "SluicegateOnFinalBatch"

CHECK_ACTIVITY = "sluicegate.check"
SUBMIT_ACTIVITY = "sluicegate.submit"
FIND_ACTIVITY = "sluicegate.find"
TRACK_ACTIVITY = "sluicegate.track"
ANNOUNCE_ACTIVITY = "sluicegate.announce"
RECEIVERS_ACTIVITY = "sluicegate.receivers"

ADMISSION_WAIT = "sluicegate_admission_wait_seconds"
"""The one metric that a worker's runtime has to know by name, to give it buckets."""

STATUS = SearchAttributeKey.for_keyword("SluicegateStatus")
HANDLER = SearchAttributeKey.for_keyword("SluicegateHandler")
PROVIDER = SearchAttributeKey.for_keyword("SluicegateProvider")
TENANT = SearchAttributeKey.for_keyword("SluicegateTenant")
ACCOUNT = SearchAttributeKey.for_keyword("SluicegateAccount")
"""It holds a `digest`, since encryption hides accounts' names. Format 1 has none."""
FIRST_RUN = SearchAttributeKey.for_bool("SluicegateFirstRun")
"""Set by a client that creates a task. Such a run follows no other, it started when its task was
created, and it has an `ACCOUNT` unless the task has none. Any other run has to be read to know."""
SEARCH_ATTRIBUTES = (STATUS, HANDLER, PROVIDER, TENANT, ACCOUNT, FIRST_RUN)


def search_attributes(task: TaskSummary) -> list[SearchAttributePair[str]]:
    values = (task.status.value, task.handler, task.provider, task.tenant)
    pairs = zip((STATUS, HANDLER, PROVIDER, TENANT), values, strict=True)
    return [SearchAttributePair(key, keyword(value)) for key, value in pairs if value]


def type_name(key: SearchAttributeKey[Any]) -> str:
    """As Temporal's commands write it."""
    return key.indexed_value_type.name.capitalize()


def keyword(name: str) -> str:
    """A name as a search attribute. Workflows write it, so a change here would break replay."""
    return digest(name) if re.search(r'["\\]', name) else name


def digest(name: str) -> str:
    return hashlib.sha512(name.encode()).hexdigest()


def short(name: str | None) -> str:
    """In place of a name within an id or a key, where it may be too long, unsafe or private."""
    return hashlib.sha256((name or "").encode(errors="replace")).hexdigest()[:32]


@dataclass(frozen=True)
class Names:
    """The workflow ids and task queues of one deployment."""

    task_queue: str

    @property
    def work_queue(self) -> str:
        """For all but tasks' own workflows and pages. Workers of other formats do not serve it."""
        return f"{self.task_queue}/{FORMAT}"

    @property
    def admission_queue(self) -> str:
        """Apart, so that a flood of tasks can neither evict nor delay admission."""
        return f"{self.work_queue}/admission"

    def handler_queue(self, handler: str) -> str:
        """One each, so that a call waits for a worker that has its handler."""
        return f"{self.work_queue}/handler/{handler}"

    @property
    def ledger(self) -> str:
        return f"{self.task_queue}/ledger"

    @property
    def changes(self) -> str:
        return f"{self.task_queue}/changes"

    @property
    def upgrade(self) -> str:
        return f"{self.task_queue}/upgrade"

    @property
    def keys(self) -> str:
        return f"{self.task_queue}/keys"

    @property
    def roll_call(self) -> str:
        return f"{self.task_queue}/roll-call"

    def task(self, id: str) -> str:
        return f"{self.task_queue}/task/{id}"

    def task_id(self, workflow_id: str) -> str:
        return workflow_id.removeprefix(self.task(""))

    def admission(self, provider: str) -> str:
        return f"{self.task_queue}/admission/{provider}"

    def provider(self, workflow_id: str) -> str:
        return workflow_id.removeprefix(self.admission(""))

    def controls(self, owner: str) -> str:
        """`owner` is the workflow id of a provider's admission, or of the ledger."""
        return f"{self.task_queue}/controls{owner.removeprefix(self.task_queue)}"

    def journal(self, provider: str) -> str:
        return f"{self.task_queue}/journal/{provider}"

    def job(self, grant: str) -> str:
        return f"{self.task_queue}/job/{grant}"

    def confirmation(self, task_id: str) -> str:
        return f"{self.task_queue}/confirm/{task_id}"

    def page(self, name: str) -> str:
        return f"{self.task_queue}/page/{name}"

    def result_prefix(self, task_id: str) -> str:
        """How the names of a task's pages begin."""
        return f"result/{short(task_id)}/"

    def events_of(self, task_id: str | None) -> str:
        """How the ids begin of the workflows that owe webhooks a task's end, or other events."""
        return f"{self.task_queue}/webhook/{short(task_id)}/"

    def receipt(self, run_id: str) -> str:
        return f"{self.task_queue}/receipt/{run_id}"

    def beacon(self, digest: str) -> str:
        """A workflow, and its task queue, that only the workers with this file serve."""
        return f"{self.task_queue}/file/{digest}"

    def ends(self, name: str) -> str:
        """A workflow that tells of some tasks' ends."""
        return self.on_final(f"batch/{name}")

    def on_final(self, run_id: str) -> str:
        return f"{self.task_queue}/on-final/{run_id}"
