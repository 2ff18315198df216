"""What follows a bundled call: its row's outcome, or another try.

These are the rules that a task's own workflow follows, for a row that has none.
"""

import time
from typing import NamedTuple

from pydantic import BaseModel

from sluicegate.admission.messages import Outcome
from sluicegate.handlers.configured import Configured
from sluicegate.model.backoff import MOST_RESENDS, MOST_SERVER_ERRORS, SUSPECT_AFTER, backoff
from sluicegate.model.records import ErrorCode, Status
from sluicegate.model.units import parse_duration
from sluicegate.store.bundles import Answer
from sluicegate.store.job_record import Ending


class Tries(BaseModel):
    """What has happened to a row's calls so far."""

    answers: int = 0
    """Those that the provider has given. Each calls for another idempotency key."""
    reasks: int = 0
    server_errors: int = 0
    setbacks: int = 0
    """Other failures that cost nothing."""
    paid_twice: bool = False
    resends: int = 0
    first_sent_at: float = 0
    account: str = ""
    """These three are set while the row is sent again under a key that the provider may know."""

    def key_has_lapsed(self, handler: Configured) -> bool:
        return time.time() >= self.first_sent_at + key_lasts(handler)


class Sending(NamedTuple):
    """How a bundle's calls went out."""

    at: float
    account: str
    had_keys: bool
    """They were direct calls by the batch's own handler, and that sends idempotency keys."""


class Verdict(NamedTuple):
    ending: Ending | None
    """What the row shows, at least until it has been sent again."""
    again_in: float | None = None
    """Seconds until it may be sent again. None if its ending stands."""


def judge(answer: Answer, tries: Tries, handler: Configured, sent: Sending) -> Verdict:
    """Count an answer in `tries`."""
    outcome, ending = answer.outcome, answer.ending
    if ending and not (tries.resends and not ending.was_billed):
        tries.answers, tries.resends = tries.answers + 1, 0
        is_invalid = ending.error is not None and ending.error.code == ErrorCode.INVALID_OUTPUT
        if is_invalid and tries.reasks < handler.reasks:
            tries.reasks += 1
            return Verdict(ending, 0)
        return Verdict(ending)
    if ending:  # A rejected resend says nothing about the request before it.
        return Verdict(unknown_ending(ending.error.message if ending.error else ""))
    if outcome is Outcome.UNKNOWN or tries.resends:
        return _after_unknown(answer, tries, handler, sent)
    if outcome is Outcome.UNUSED:
        return Verdict(None, 0)
    if outcome is not Outcome.SERVER_ERROR:
        tries.setbacks += 1
        return Verdict(None, backoff(tries.setbacks - 2) if tries.setbacks > 1 else 0)
    tries.server_errors += 1
    if tries.server_errors <= MOST_SERVER_ERRORS:
        return Verdict(None, max(backoff(tries.server_errors - 1), answer.retry_after or 0))
    message = f"{answer.reason} (it was sent {tries.server_errors} times, at no cost)"
    return Verdict(Ending.because(Status.FAILED, ErrorCode.SERVER_ERROR, message))


def is_stubborn(tries: Tries) -> bool:
    """The row may itself be why it is refused, which only a task of its own can show."""
    return tries.setbacks >= SUSPECT_AFTER and not tries.resends


def key_lasts(handler: Configured) -> float:
    """The time in which a resend is put into a bundle, and again that in which it is sent."""
    return parse_duration(handler.idempotent_for) / 2


def _after_unknown(answer: Answer, tries: Tries, handler: Configured, sent: Sending) -> Verdict:
    ending = unknown_ending(answer.reason)
    if not tries.resends:
        tries.first_sent_at, tries.account = sent.at, sent.account
    key_is_known = (sent.had_keys or tries.resends) and not tries.key_has_lapsed(handler)
    if key_is_known and tries.resends < MOST_RESENDS:
        tries.resends += answer.outcome is not Outcome.UNUSED
        return Verdict(ending, backoff(tries.resends - 1))
    tries.resends = 0
    if handler.on_unknown == "resend" and not tries.paid_twice:
        tries.paid_twice = True
        return Verdict(ending, 0)
    return Verdict(ending)


def unknown_ending(cause: str) -> Ending:
    message = f"the call may have been billed ({cause or 'it was cut off'})"
    return Ending.because(Status.SUBMIT_UNKNOWN, ErrorCode.SUBMIT_UNKNOWN, message)
