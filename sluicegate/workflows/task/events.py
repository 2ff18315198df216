"""The events of the table. Each looks at the machine and says whether it has come about."""

from sluicegate.admission.messages import Grant, Refusal
from sluicegate.model.records import Status
from sluicegate.store.job_record import Checkpoint, NoReport
from sluicegate.store.shapes import Verdict
from sluicegate.workflows.task.machine import Machine

_MOST_RESENDS = 10


def otherwise(m: Machine) -> bool:
    return True


def reset(m: Machine) -> bool:
    return m.inbox.reset


def cancelled(m: Machine) -> bool:
    return m.inbox.cancelled


def interrupted(m: Machine) -> bool:
    """The task was cancelled, or its deadline has passed."""
    return m.inbox.cancelled or (m.deadline is not None and m.inbox.now >= m.deadline)


def stopped(m: Machine) -> bool:
    """The task was interrupted, paused or changed, or has a job after all, so it must not send."""
    overdue = m.deadline is not None and m.inbox.clock >= m.deadline
    return m.inbox.cancelled or overdue or m.inbox.pause_unseen or changed(m) or job_turned_up(m)


def changed(m: Machine) -> bool:
    return bool(m.inbox.change)


def time_up(m: Machine) -> bool:
    return m.alarm is not None and m.inbox.now >= m.alarm


def returned(m: Machine) -> bool:
    """The activity that the task waits for has ended."""
    return m.inbox.result is not None


# The check.


def earlier_job_failed(m: Machine) -> bool:
    """`retry` has passed on a job that had failed for good, and allows another if it still has."""
    if not (m.earlier and m.earlier.running and m.carried.buy_after == "anything"):
        return False
    ending = m.earlier.tracking.earlier_ending if m.earlier.tracking else None
    return ending is not None and ending.failed_for_good


def earlier_job_polled(m: Machine) -> bool:
    return m.inbox.polled is not None


def no_handler(m: Machine) -> bool:
    verdict = m.inbox.result
    return isinstance(verdict, Verdict) and not (m.problem or verdict.problem or verdict.plan)


def invalid(m: Machine) -> bool:
    return isinstance(m.inbox.result, Verdict) and m.inbox.result.plan is None


def resumes_job(m: Machine) -> bool:
    """The run takes over a job of this very life, from a run that an upgrade has ended."""
    return returned(m) and m.carried.resumed is not None


def inherits_ending(m: Machine) -> bool:
    return returned(m) and m.earlier is not None and m.earlier.ending is not None


# The way to a grant.


def in_line(m: Machine) -> bool:
    """The check has put the task in line already."""
    return m.place.entry is not None


def job_turned_up(m: Machine) -> bool:
    """A late report shows that the look-ups which found no job were wrong."""
    report = m.inbox.late_reports.get(m.denied.attempt) if m.denied else None
    return report is not None and bool(report.tracking or report.ending)


def paused(m: Machine) -> bool:
    return m.inbox.paused


def resumed(m: Machine) -> bool:
    return not m.inbox.paused


def not_due(m: Machine) -> bool:
    return m.inbox.now < m.due


def backing_off(m: Machine) -> bool:
    return m.inbox.now < m.ask_after


def long_history(m: Machine) -> bool:
    return m.inbox.history_is_long and m.job is None


def needs_approval(m: Machine) -> bool:
    return m.plan.policy and not (m.approved or m.job or m.earlier)


def policy_rejects(m: Machine) -> bool:
    return returned(m) and m.inbox.result.error is not None and m.inbox.result.wait is None


def granted(m: Machine) -> bool:
    return isinstance(m.place.answer, Grant)


def granted_slots(m: Machine) -> bool:
    """The grant is for the job of an earlier life."""
    return granted(m) and m.earlier is not None


def refused(m: Machine) -> bool:
    return isinstance(m.place.answer, Refusal)


def told_to_ask_again(m: Machine) -> bool:
    return isinstance(answer := m.place.answer, Refusal) and answer.ask_again


# The submit.


def slow(m: Machine) -> bool:
    return m.inbox.slow


def cut_off(m: Machine) -> bool:
    """The submit's worker was lost after it began to send, and before it saved a job's id."""
    if not isinstance(result := m.inbox.result, NoReport):
        return False
    sending = m.grant.id in m.inbox.sending
    return not Checkpoint.report_for(m.grant.id, result.heartbeat, sending=sending).certain


def late_report(m: Machine) -> bool:
    return m.grant.id in m.inbox.late_reports


def submit_answered(m: Machine) -> bool:
    """A late report has settled what the look-ups are asking about."""
    report = m.inbox.late_reports.get(m.job.attempt) if m.job else None
    return report is not None and report.certain


def job_named(m: Machine) -> bool:
    return m.named_job is not None


def no_job(m: Machine) -> bool:
    return m.job is None


def job_known(m: Machine) -> bool:
    return m.job is not None and not m.job.unknown


def can_find(m: Machine) -> bool:
    """The submit carried a reference, and the handler can still look that up."""
    return m.job is not None and m.job.settled_by == "find" and m.plan.can_find


def may_pay_twice(m: Machine) -> bool:
    """Nobody can settle the unknown job of an earlier life, and `retry` allows a second."""
    return m.carried.buy_after == "anything"


def may_resend(m: Machine) -> bool:
    again = 0 < m.resends <= _MOST_RESENDS and m.report.ending is None
    return again and key_is_known(m)


def key_is_known(m: Machine) -> bool:
    """The provider would answer another submit with the job that the first has made, if any."""
    return m.plan.idempotent and m.job is not None and m.inbox.now < m.job.key_expires


def sent_with_key(m: Machine) -> bool:
    """An earlier life's submit carried a key, so sending it again is the same purchase."""
    return m.job is not None and m.job.settled_by == "resend" and key_is_known(m)


# The job.


def job_ended(m: Machine) -> bool:
    return m.job is not None and m.job.ending is not None


def may_buy_again(m: Machine) -> bool:
    """The job of an earlier life has ended in a way that lets `retry` buy another."""
    if m.job is None or m.job.ending is None or m.job.ending.error is None:
        return False
    allowed = m.carried.buy_after
    return allowed == "anything" or (allowed == "failure" and m.job.ending.failed_for_good)


def polls_over(m: Machine) -> bool:
    """The last poll before the deadline was made, or no worker was there to make it."""
    result = m.inbox.result
    if isinstance(result, NoReport):
        return m.last_round
    return returned(m) and result.overdue


def called_back(m: Machine) -> bool:
    return bool(m.callbacks_for(m.job)) and not m.last_round


def job_may_live(m: Machine) -> bool:
    return m.job is not None and m.job.ending is None


def earlier_job_unwanted(m: Machine) -> bool:
    """The task was interrupted while it waited to take a job back."""
    stopped = m.ending.status in (Status.CANCELED, Status.TRACKING_TIMED_OUT)
    return stopped and m.earlier is not None and m.earlier.running


def job_learnt(m: Machine) -> bool:
    """A late report has come while the task was handing over a job that it knew nothing of."""
    return m.job is not None and m.job.unknown and bool(m.inbox.late_reports)


def named_at_last(m: Machine) -> bool:
    """A callback has named the job while the task was ending as unknown."""
    unknown = m.ending.status is Status.SUBMIT_UNKNOWN
    return unknown and m.job is not None and job_named(m) and not interrupted(m)
