"""Turning what a bundle has left into its rows' outcomes, and the rows to send again."""

from dataclasses import dataclass, field
from enum import Enum, auto

from sluicegate.admission.messages import Outcome
from sluicegate.batch.bundles import Harvest
from sluicegate.batch.plan import Need, Plan, Step
from sluicegate.batch.state import OpenBundle, Settled, Stage, State
from sluicegate.batch.tries import Sending, Tries, Verdict, is_stubborn, judge, key_lasts
from sluicegate.handlers.configured import Configured
from sluicegate.handlers.result_files import links_in
from sluicegate.model.records import ErrorCode, Status, TaskSummary
from sluicegate.model.usage import Usage
from sluicegate.store.bundles import Answer
from sluicegate.store.job_record import Ending


class Setback(Enum):
    """Why a bundle as a whole has come back."""

    TOO_LARGE = auto()
    QUEUE_FULL = auto()
    LINE_FULL = auto()
    """`max_waiting` has refused it."""
    HOPELESS = auto()
    """Another bundle would fail in the same way."""


@dataclass
class Settlement:
    rows: list[Settled] = field(default_factory=list)
    ended: list[tuple[str, Ending]] = field(default_factory=list)
    again: list[tuple[Step, float]] = field(default_factory=list)
    """With the seconds for which each is to wait."""
    stubborn: list[Step] = field(default_factory=list)
    setback: Setback | None = None


@dataclass
class Settler:
    state: State
    plan: Plan
    handler: Configured

    def settle(self, bundle: OpenBundle, harvest: Harvest, *, was_stopped: bool) -> Settlement:
        """`was_stopped` says that the batch itself has cancelled the bundle, and not a person."""
        calls = self.state.calls_of(bundle.id)
        done = Settlement(setback=_setback(bundle, harvest, len(calls)))
        answers = {answer.call: answer for answer in harvest.answers}
        task, shared = harvest.task, None
        if task and task.error and harvest.others is Outcome.UNUSED and not done.setback:
            withdrawn = was_stopped and task.status is Status.CANCELED
            if not (withdrawn or task.error.code == ErrorCode.NO_JOB):
                shared = Ending(status=task.status, error=task.error)
        reason = task.error.message if task and task.error else ""
        for place, (key, estimate) in enumerate(calls):
            if (answer := answers.get(place)) is None:
                usage: Usage = estimate if harvest.others is Outcome.UNKNOWN else {}
                answer = Answer(
                    call=place, outcome=harvest.others, ending=shared, reason=reason, usage=usage
                )
            if done.setback is Setback.QUEUE_FULL:
                answer.outcome = Outcome.UNUSED
            self._settle_row(done, bundle, key, answer, task)
        return done

    def tries(self, key: str) -> Tries:
        stored = self.state.tries(key)
        return Tries.model_validate_json(stored) if stored else Tries()

    def _settle_row(
        self,
        done: Settlement,
        bundle: OpenBundle,
        key: str,
        answer: Answer,
        task: TaskSummary | None,
    ) -> None:
        tries, verdict = None, Verdict(answer.ending)
        if not (answer.ending and answer.ending.error is None):
            tries = self.tries(key)
            is_ours = task is not None and task.handler == self.handler.key
            had_keys = self.handler.idempotent and is_ours and not bundle.is_batch
            sent = Sending(bundle.intended_at, (task and task.account) or "", had_keys)
            verdict = judge(answer, tries, self.handler, sent)
            if bundle.is_batch and is_stubborn(tries):  # A task of its own would pay in full.
                verdict = Verdict(Ending.because(Status.FAILED, ErrorCode.REJECTED, answer.reason))
        ending, again_in = verdict
        status: Stage | Status | None = ending.status if ending else None
        if again_in is None:
            assert ending
            done.ended.append((key, ending))
        elif step := self.plan.sendable(key):
            assert tries
            step = step._replace(need=Need.UNFINISHED)
            if tries.resends:  # Only the same account knows the key, and only for so long.
                lane = step.lane._replace(
                    is_fresh=False, delay=0, account=tries.account, timeout=key_lasts(self.handler)
                )
                step = step._replace(lane=lane)
            if is_stubborn(tries):
                done.stubborn.append(step)
            else:
                done.again.append((step, again_in))
        if again_in is not None and status is Status.FAILED:
            status = Stage.WITHDRAWN  # The next run asks again, if this one does not get to it.
        outcome = None
        if ending:
            outcome = ending.model_dump(include={"job_id", "error"}) | {"result": ending.result}
            outcome |= {"handler": task.handler, "account": task.account} if task else {}
        keeps = status is Status.SUCCEEDED and self.handler.keep_files
        has_files = bool(keeps and ending and links_in(ending.result))
        counts = tries.model_dump_json(exclude_defaults=True) if tries else None
        done.rows.append(Settled(key, status, outcome, counts, answer.usage, has_files))


def _setback(bundle: OpenBundle, harvest: Harvest, calls: int) -> Setback | None:
    answers, task = harvest.answers, harvest.task
    if bundle.is_batch and answers and all(each.outcome is Outcome.THROTTLED for each in answers):
        return Setback.QUEUE_FULL
    if harvest.is_final or not (task and task.error and task.status is Status.FAILED):
        return None
    code = task.error.code
    if harvest.others is not Outcome.UNUSED or code == ErrorCode.NO_JOB:
        return None
    if code == ErrorCode.BACKLOG_FULL:
        return Setback.LINE_FULL
    if code in (ErrorCode.TOO_MANY_CALLS, ErrorCode.OVER_BUDGET):
        return Setback.TOO_LARGE if calls > 1 else None
    may_be_its_row = calls == 1 and code != ErrorCode.WORKERS_DIFFER
    return None if may_be_its_row and not bundle.is_batch else Setback.HOPELESS
