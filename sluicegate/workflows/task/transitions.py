"""The table of a task's life.

In each state, the first row whose event has come about applies. If none has, the task waits.
The steps that a history records follow from these rows and their order, so a change here must
keep the recorded histories replaying.
"""

from collections.abc import Callable
from typing import NamedTuple

from sluicegate.workflows.task import events as on
from sluicegate.workflows.task.actions import confirming, ending, polling, submitting, waiting
from sluicegate.workflows.task.actions.common import flush, nothing, publish
from sluicegate.workflows.task.machine import Machine
from sluicegate.workflows.task.machine import State as S
from sluicegate.workflows.task.steps import Step


class Row(NamedTuple):
    event: Callable[[Machine], bool]
    action: Callable[[Machine], None]
    then: S


_INTERRUPTED = Row(on.interrupted, ending.interrupt, S.ENDING)
_CHANGED = Row(on.changed, flush, S.CONTINUING)
_JOB_NAMED = Row(on.job_named, confirming.confirm, S.CONFIRMING)
_CHECKED = [
    Row(on.invalid, waiting.reject, S.ENDING),
    Row(on.inherits_ending, waiting.take_ending, S.ENDING),
    Row(on.returned, waiting.accept, S.READY),
]
_SUBMIT_ENDED = [
    Row(on.cut_off, submitting.await_report, S.CUT_OFF),
    Row(on.returned, submitting.note_report, S.REPORTED),
]
_UNSETTLED = [
    Row(on.may_pay_twice, polling.buy_again, S.READY),
    Row(on.otherwise, ending.end_unknown, S.ENDING),
]
_WOKEN = [
    _INTERRUPTED,
    _CHANGED,
    Row(on.paused, nothing, S.READY),
    Row(on.time_up, nothing, S.READY),
]

RESET = Row(on.reset, ending.inherit, S.RESTARTING)
"""Comes before the rows of every state."""

TABLE: dict[S, list[Row]] = {
    S.NEW: [Row(on.otherwise, waiting.check, S.CHECKING)],
    S.CHECKING: [
        Row(on.earlier_job_polled, waiting.note_second_look, S.CHECKING),
        Row(on.resumes_job, waiting.resume_job, S.REPORTED),
        Row(on.no_handler, waiting.check_elsewhere, S.NO_WORKER),
        *_CHECKED,
    ],
    S.NO_WORKER: [_INTERRUPTED, _CHANGED, *_CHECKED],
    S.READY: [
        Row(on.in_line, nothing, S.IN_LINE),
        Row(on.job_turned_up, submitting.adopt, S.READY),
        _JOB_NAMED,
        _INTERRUPTED,
        _CHANGED,
        Row(on.paused, nothing, S.PAUSED),
        Row(on.not_due, waiting.wait_until_due, S.DELAYED),
        Row(on.backing_off, waiting.back_off, S.BACKING_OFF),
        Row(on.long_history, flush, S.CONTINUING),
        Row(on.needs_approval, waiting.ask_policy, S.ASKING_POLICY),
        Row(on.otherwise, waiting.ask, S.IN_LINE),
    ],
    S.PAUSED: [_INTERRUPTED, _CHANGED, Row(on.resumed, nothing, S.READY)],
    S.DELAYED: _WOKEN,
    S.BACKING_OFF: _WOKEN,
    S.ASKING_POLICY: [
        _INTERRUPTED,
        _CHANGED,
        Row(on.policy_rejects, waiting.end_rejected, S.ENDING),
        Row(on.returned, waiting.note_ruling, S.READY),
    ],
    S.CONTINUING: [
        Row(on.cancelled, ending.interrupt, S.ENDING),
        Row(on.otherwise, waiting.continue_as_new, S.CLOSED),
    ],
    S.IN_LINE: [
        Row(on.stopped, waiting.leave_line, S.READY),
        Row(on.job_named, waiting.leave_line, S.READY),
        Row(on.granted_slots, polling.take_back, S.TAKING_BACK),
        Row(on.granted, submitting.submit, S.SUBMITTING),
        Row(on.told_to_ask_again, waiting.ask_later, S.READY),
        Row(on.refused, waiting.give_up_line, S.ENDING),
    ],
    S.SUBMITTING: [
        *_SUBMIT_ENDED,
        Row(on.stopped, submitting.withdraw, S.WITHDRAWING),
        Row(on.slow, publish, S.SUBMITTING),
    ],
    S.WITHDRAWING: [*_SUBMIT_ENDED, Row(on.slow, publish, S.WITHDRAWING)],
    S.CUT_OFF: [
        Row(on.late_report, submitting.note_late_report, S.REPORTED),
        Row(on.job_named, submitting.note_late_report, S.REPORTED),
        Row(on.can_find, submitting.note_late_report, S.REPORTED),
        Row(on.time_up, submitting.note_late_report, S.REPORTED),
    ],
    S.REPORTED: [
        Row(on.no_job, publish, S.READY),
        Row(on.job_known, nothing, S.HAS_JOB),
        _JOB_NAMED,
        Row(on.can_find, submitting.find, S.FINDING),
        Row(on.may_resend, publish, S.READY),
        Row(on.otherwise, ending.end_unknown, S.ENDING),
    ],
    S.FINDING: [
        Row(on.job_named, confirming.confirm_instead, S.CONFIRMING),
        Row(on.returned, submitting.note_lookups, S.LOOKED_UP),
        Row(on.submit_answered, submitting.stop_lookups, S.LOOKED_UP),
    ],
    S.LOOKED_UP: [
        Row(on.no_job, publish, S.READY),
        Row(on.job_known, nothing, S.HAS_JOB),
        *_UNSETTLED,
    ],
    S.CONFIRMING: [Row(on.returned, confirming.note_confirmation, S.REPORTED)],
    S.TAKING_BACK: [
        Row(on.job_known, nothing, S.HAS_JOB),
        _JOB_NAMED,
        Row(on.can_find, submitting.find, S.FINDING),
        Row(on.sent_with_key, submitting.send_again, S.READY),
        *_UNSETTLED,
    ],
    S.HAS_JOB: [
        Row(on.may_buy_again, polling.buy_again, S.READY),
        Row(on.job_ended, ending.end_as_job, S.ENDING),
        Row(on.cancelled, ending.interrupt, S.ENDING),
        Row(on.otherwise, polling.poll, S.POLLING),
    ],
    S.POLLING: [
        Row(on.polls_over, ending.time_out, S.ENDING),
        Row(on.returned, polling.note_polls, S.HAS_JOB),
        Row(on.cancelled, ending.interrupt, S.ENDING),
        Row(on.called_back, polling.stop_polls, S.HAS_JOB),
    ],
    S.ENDING: [
        Row(on.job_may_live, ending.hand_over, S.HANDING_OVER),
        Row(on.earlier_job_unwanted, ending.cancel_earlier, S.CLOSING),
        Row(on.otherwise, ending.release, S.CLOSING),
    ],
    S.HANDING_OVER: [Row(on.otherwise, ending.release_tenant, S.CLOSING)],
    S.CLOSING: [
        Row(on.job_learnt, ending.hand_over_again, S.CLOSING),
        Row(on.named_at_last, confirming.reopen, S.READY),
        Row(on.otherwise, ending.close, S.CLOSED),
    ],
    S.RESTARTING: [
        Row(on.cancelled, ending.interrupt, S.ENDING),
        Row(on.returned, ending.restart, S.CLOSED),
    ],
    S.CLOSED: [],
}


def next_row(m: Machine) -> Row | None:
    if RESET.event(m):
        return RESET
    return next((row for row in TABLE[m.state] if row.event(m)), None)


def advance(m: Machine, row: Row) -> list[Step]:
    """Apply a row, and return the steps to take before looking for the next."""
    m.alarm = None
    row.action(m)
    m.state = row.then
    steps, m.steps = m.steps, []
    return steps


def wake_at(m: Machine) -> float | None:
    """When time alone will bring about one of the present state's events."""
    heeds_deadline = any(row.event in (on.interrupted, on.stopped) for row in TABLE[m.state])
    return min(filter(None, (m.alarm, heeds_deadline and m.deadline)), default=None)
