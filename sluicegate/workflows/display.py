"""What a task shows of itself: in its memo, its search attributes, the web UI and metrics."""

from datetime import UTC, datetime
from typing import NoReturn

from temporalio import workflow
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, CancelledError

from sluicegate.admission.messages import Entry, Outcome
from sluicegate.model.logs import log
from sluicegate.model.markdown import code
from sluicegate.model.records import Status, TaskSummary
from sluicegate.model.reports import Reason
from sluicegate.store.names import ADMISSION_WAIT, search_attributes
from sluicegate.store.shapes import JOB_MEMO, SUMMARY_MEMO, Ending, JobRecord, TaskOutcome, Waiting


class Display:
    def __init__(self, summary: TaskSummary, earlier: JobRecord | None) -> None:
        self.summary = summary
        self.earlier = earlier
        """Kept on record until it is taken back, or the next retry would buy another job."""
        self.waiting = Waiting(reason="in_line", message="the task is starting")
        self.provider = ""
        """Once a worker has confirmed it: a typo must not add a series to the metrics."""
        self._memo = dict(workflow.memo())
        if SUMMARY_MEMO in self._memo:
            # The client's memo lacks only the time, which readers take from the run.
            self._memo[SUMMARY_MEMO] = {
                "created_at": summary.for_memo()["created_at"]
            } | self._memo[SUMMARY_MEMO]

    def say(
        self, reason: Reason, message: str, until: float | None = None, entry: Entry | None = None
    ) -> None:
        """Tell the web UI and `why` what the task waits for. This adds nothing to history."""
        self.waiting = Waiting(reason=reason, message=message, until=until, entry=entry)
        task = self.summary
        facts = {
            "Handler": task.handler,
            "Provider": task.provider,
            "Account": task.account,
            "Tenant": task.tenant,
            "Priority": str(task.priority),
            "Job": task.job_id,
            "Last error": task.error and task.error.message,
        }
        when = f", until {utc(until):%Y-%m-%d %H:%M:%S} UTC" if until else ""
        why = " `sluicegate why` names the limit in its way." if entry else ""
        lines = "\n".join(f"- {name}: {code(fact, 200)}" for name, fact in facts.items() if fact)
        workflow.set_current_details(f"**{task.status}**: {message}{when}.{why}\n\n{lines}")

    def publish(self, custody: JobRecord | None) -> None:
        """Store what has changed of the record, so that it can be read without a worker."""
        custody = custody or self.earlier
        memo = {SUMMARY_MEMO: self.summary.for_memo(), JOB_MEMO: custody and custody.for_memo()}
        if changed := {key: value for key, value in memo.items() if value != self._memo.get(key)}:
            self._memo |= changed
            workflow.upsert_memo(changed)
        current = workflow.info().typed_search_attributes
        pairs = [p for p in search_attributes(self.summary) if current.get(p.key) != p.value]
        if pairs:
            workflow.upsert_search_attributes([pair.key.value_set(pair.value) for pair in pairs])

    def count_grant(self, waited: float) -> None:
        meter, labels = workflow.metric_meter(), self._labels()
        meter.create_counter("sluicegate_grants", "Grants that tasks took").add(1, labels)
        meter.create_histogram_float(ADMISSION_WAIT, "From due to granted").record(
            max(0, waited), labels
        )

    def count_submit(self, outcome: Outcome) -> None:
        counter = workflow.metric_meter().create_counter("sluicegate_submits", "By outcome")
        counter.add(1, self._labels() | {"outcome": outcome.value})

    def end(self, ending: Ending, custody: JobRecord | None) -> None:
        task = self.summary
        task.status, task.error, task.ended_at = ending.status, ending.error, workflow.now()
        task.job_id = task.job_id or ending.job_id
        task.provider_status = ending.provider_status or task.provider_status
        self.publish(custody)
        self.say("ended", "the task has ended")
        counter = workflow.metric_meter().create_counter("sluicegate_tasks", "By final status")
        counter.add(1, self._labels() | {"status": task.status.value})
        if not workflow.unsafe.is_replaying():
            why = f": {task.error.message!r}" if task.error else ""
            log.info("task %s: %s%s", task.id, task.status, why, extra={"task_id": task.id})

    def close(self, ending: Ending) -> TaskOutcome:
        """Return or raise what makes the workflow's status match the task's."""
        task = self.summary
        outcome = TaskOutcome(**dict(task), result=ending.result, result_pages=ending.result_pages)
        if task.status is not Status.SUCCEEDED:
            _fail(outcome)
        return outcome

    def _labels(self) -> dict[str, str]:
        return {"provider": self.provider}


def _fail(outcome: TaskOutcome) -> NoReturn:
    message = outcome.error.message if outcome.error else ""
    if outcome.status is Status.CANCELED:
        raise CancelledError(message)
    raise ApplicationError(
        message,
        outcome,
        type=outcome.status.value,
        non_retryable=True,
        category=ApplicationErrorCategory.BENIGN,
    )


def utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
