"""What things are called in Temporal."""

import hashlib
import re
from dataclasses import dataclass

from temporalio.common import SearchAttributeKey, SearchAttributePair

from sluicegate.model.records import TaskSummary

TASK_WORKFLOW = "SluicegateTask"
ADMISSION_WORKFLOW = "SluicegateAdmission"
LEDGER_WORKFLOW = "SluicegateLedger"
CONTROLS_WORKFLOW = "SluicegateControls"
CHANGES_WORKFLOW = "SluicegateChanges"
JOB_WORKFLOW = "SluicegateJob"
PAGE_WORKFLOW = "SluicegatePage"
CONFIRM_WORKFLOW = "SluicegateConfirm"
FINAL_WORKFLOW = "SluicegateOnFinal"

SUBMIT_ACTIVITY = "sluicegate.submit"
FIND_ACTIVITY = "sluicegate.find"
TRACK_ACTIVITY = "sluicegate.track"

ADMISSION_WAIT = "sluicegate_admission_wait_seconds"
"""The one metric that a worker's runtime has to know by name, to give it buckets."""

STATUS = SearchAttributeKey.for_keyword("SluicegateStatus")
HANDLER = SearchAttributeKey.for_keyword("SluicegateHandler")
PROVIDER = SearchAttributeKey.for_keyword("SluicegateProvider")
TENANT = SearchAttributeKey.for_keyword("SluicegateTenant")
SEARCH_ATTRIBUTES = (STATUS, HANDLER, PROVIDER, TENANT)


def search_attributes(task: TaskSummary) -> list[SearchAttributePair[str]]:
    values = (task.status.value, task.handler, task.provider, task.tenant)
    pairs = zip(SEARCH_ATTRIBUTES, values, strict=True)
    return [SearchAttributePair(key, keyword(value)) for key, value in pairs if value]


def keyword(name: str) -> str:
    """A name as a search attribute. Temporal's SQL stores cannot match these two characters."""
    return hashlib.sha512(name.encode()).hexdigest() if {'"', "\\"} & set(name) else name


def quoted(text: str) -> str:
    """A string literal of Temporal's list queries."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def with_id(workflow_id: str) -> str:
    """A list query for a workflow's runs. Where `keyword` would be needed, it finds others too."""
    start = re.split(r'["\\]', workflow_id)[0]
    return f"WorkflowId {'=' if start == workflow_id else 'STARTS_WITH'} {quoted(start)}"


@dataclass(frozen=True)
class Names:
    """The workflow ids and task queues of one deployment."""

    task_queue: str

    @property
    def admission_queue(self) -> str:
        """Apart, so that a flood of tasks can neither evict nor delay admission."""
        return f"{self.task_queue}/admission"

    def handler_queue(self, handler: str) -> str:
        """One each, so that a call waits for a worker that has its handler."""
        return f"{self.task_queue}/handler/{handler}"

    @property
    def ledger(self) -> str:
        return f"{self.task_queue}/ledger"

    @property
    def changes(self) -> str:
        return f"{self.task_queue}/changes"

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

    def job(self, grant: str) -> str:
        return f"{self.task_queue}/job/{grant}"

    def confirmation(self, task_id: str) -> str:
        return f"{self.task_queue}/confirm/{task_id}"

    def page(self, name: str) -> str:
        return f"{self.task_queue}/page/{name}"

    def result_prefix(self, task_id: str) -> str:
        """How the names of a task's pages begin. An id may be too long to be part of another."""
        return f"result/{hashlib.sha256(task_id.encode()).hexdigest()[:32]}/"

    def receipt(self, run_id: str) -> str:
        return f"{self.task_queue}/receipt/{run_id}"

    def beacon(self, digest: str) -> str:
        """A workflow, and its task queue, that only the workers with this file serve."""
        return f"{self.task_queue}/file/{digest}"

    def on_final(self, run_id: str) -> str:
        return f"{self.task_queue}/on-final/{run_id}"
