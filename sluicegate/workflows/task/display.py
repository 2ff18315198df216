"""What a task shows of itself: in its memo, its search attributes, the web UI and metrics."""

from temporalio import workflow
from temporalio.common import TypedSearchAttributes
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, CancelledError

from sluicegate.model.logs import log
from sluicegate.model.markdown import code
from sluicegate.model.records import ErrorCode, Status
from sluicegate.model.segments import segment
from sluicegate.model.units import utc
from sluicegate.store.job_record import Ending, JobRecord
from sluicegate.store.names import ACCOUNT, ADMISSION_WAIT, FIRST_RUN, digest, search_attributes
from sluicegate.store.shapes import DETAILS_MEMO, JOB_MEMO, SUMMARY_MEMO, TaskOutcome, Waiting
from sluicegate.workflows.task.life import Earlier, Held
from sluicegate.workflows.task.machine import Machine
from sluicegate.workflows.task.states import BackingOff, InLine
from sluicegate.workflows.task.steps import Count, CountSubmit, CountUsage


class Display:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._life = machine, machine.life
        self._purchases = list(machine.life.details.purchases)
        self._memo = dict(workflow.memo())
        if isinstance(self._memo.get(SUMMARY_MEMO), dict):
            # The starter's memo lacks only the time, which readers take from the run.
            created = {"created_at": machine.life.summary.for_memo()["created_at"]}
            self._memo[SUMMARY_MEMO] = created | self._memo[SUMMARY_MEMO]

    def waiting(self) -> Waiting:
        life, state = self._life, self._machine.state
        if life.summary.status.final:
            return Waiting(reason="ended", message="the task has ended")
        reason, message = state.why
        if isinstance(state, BackingOff) and life.setbacks.policy_waits:
            reason, message = "policy", "the policy holds it back"
        entry = life.place.entry if isinstance(state, InLine) else None
        return Waiting(reason=reason, message=message, until=state.until(life), entry=entry)

    def explain(self) -> None:
        """Tell the web UI what the task waits for. This adds nothing to history."""
        task, waiting = self._life.summary, self.waiting()
        facts = {
            "Handler": task.handler,
            "Provider": task.provider,
            "Account": task.account,
            "Tenant": task.tenant,
            "Priority": str(task.priority),
            "Job": task.job_id,
            "Last error": task.error and task.error.message,
        }
        when = f", until {utc(waiting.until):%Y-%m-%d %H:%M:%S} UTC" if waiting.until else ""
        why = " `sluicegate why` names the limit in its way." if waiting.entry else ""
        plan = getattr(self._life, "plan", None)  # there is none before the check
        if plan and plan.public_url:
            page = f"{plan.public_url}/tasks/{segment(task.id)}"
            why += f" [Open it in Sluicegate]({page})"
        lines = "\n".join(f"- {name}: {code(fact, 200)}" for name, fact in facts.items() if fact)
        workflow.set_current_details(f"**{task.status}**: {waiting.message}{when}.{why}\n\n{lines}")

    def publish(self) -> None:
        """Store what has changed of the record, so that it can be read without a worker."""
        life, job = self._life, self._machine.state.job
        shown = job.record if job and (isinstance(job, Earlier) or not job.record.ending) else None
        memo = {SUMMARY_MEMO: life.summary.for_memo(), JOB_MEMO: shown and shown.for_memo()}
        changed = {key: value for key, value in memo.items() if value != self._memo.get(key)}
        # A task that asks again at once shows as it did, but has bought an answer.
        if changed or life.details.purchases != self._purchases:
            self._memo, self._purchases = self._memo | changed, list(life.details.purchases)
            workflow.upsert_memo(changed | {DETAILS_MEMO: life.details})
        current = workflow.info().typed_search_attributes
        pairs = [p for p in search_attributes(life.summary) if current.get(p.key) != p.value]
        updates = [pair.key.value_set(pair.value) for pair in pairs]
        account = life.summary.account and digest(life.summary.account)
        if account != current.get(ACCOUNT):
            updates.append(ACCOUNT.value_set(account) if account else ACCOUNT.value_unset())
        if updates:
            workflow.upsert_search_attributes(updates)

    def for_next_run(self) -> TypedSearchAttributes:
        """The search attributes, less those that may be true of this run alone."""
        current = workflow.info().typed_search_attributes
        own = ACCOUNT.name, FIRST_RUN.name
        return TypedSearchAttributes([pair for pair in current if pair.key.name not in own])

    def count(self, step: Count) -> None:
        if isinstance(step, CountUsage):
            self._count_usage(step.job)
            return
        if isinstance(step, CountSubmit):
            self._add("sluicegate_submits", "By outcome", outcome=step.outcome.value)
            return
        self._add("sluicegate_grants", "Times that a task got its turn")
        waits = workflow.metric_meter().create_histogram_float(
            ADMISSION_WAIT, "From when a task was due until its turn"
        )
        waits.record(max(0, step.waited), self._labels())

    def outcome(self, ending: Ending) -> TaskOutcome:
        """Return or raise what makes the workflow's status match the task's."""
        life, task = self._life, self._life.summary
        self._add("sluicegate_tasks", "By final status", status=task.status.value)
        if isinstance(held := self._machine.state.job, Held):
            self._count_usage(held.record)
        if ending.error and ending.error.code == ErrorCode.OVER_BUDGET:
            self._add("sluicegate_over_budget", "Tasks that their tenant's budget refused")
        message = task.error.message if task.error else ""
        if not workflow.unsafe.is_replaying():
            why = f": {task.error.code!r}" if task.error else ""
            log.info("task %s: %s%s", task.id, task.status, why, extra={"task_id": task.id})
        fields = dict(task) | life.details.for_record()
        outcome = TaskOutcome(
            **fields, result=ending.result, result_pages=ending.result_pages, files=ending.files
        )
        if task.status is Status.SUCCEEDED:
            return outcome
        if task.status is Status.CANCELED:
            raise CancelledError(message)
        raise ApplicationError(
            message,
            outcome,
            type=task.status.value,
            non_retryable=True,
            category=ApplicationErrorCategory.BENIGN,
        )

    def _count_usage(self, job: JobRecord) -> None:
        if job.call.estimate and job.call.purchase == job.grant:
            # Temporal's counters take only whole numbers.
            used = workflow.metric_meter().create_histogram_float("sluicegate_usage", "By unit")
            for unit, amount in job.usage.items():
                used.record(float(amount), self._labels() | {"unit": unit})

    def _add(self, counter: str, description: str, **labels: str) -> None:
        workflow.metric_meter().create_counter(counter, description).add(1, self._labels() | labels)

    def _labels(self) -> dict[str, str]:
        """The provider that a worker has confirmed, since a typo must not add a series."""
        return {"provider": self._life.place.provider}
