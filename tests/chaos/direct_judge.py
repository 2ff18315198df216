"""When a direct call may end as unknown. It has no job to look up, so a lost answer stays lost."""

from sluicegate.admission.provider import LONGEST_TERM
from tests.chaos.plan import CALL_TIMEOUT, DIRECT


def may_be_unknown(evidence, spec):
    if spec.handler != DIRECT:
        return False
    calls = [call for call in evidence.logs[DIRECT].submits if call.name == spec.id]
    last = max(calls, key=lambda call: call.at, default=None)
    if spec.id in evidence.stopped or (last and _spoilt(last)):
        return True
    record = evidence.records[spec.id]
    ended = evidence.monotonic(record.ended_at)
    if last and last.job_id and not evidence.retries[spec.id]:
        since, victims = last.at - LONGEST_TERM, (last.api_key, DIRECT)
        cuts = (cut for cut in evidence.cuts if cut.victim in victims)
    else:  # Any worker may have been cut off just before it sent.
        since, cuts = evidence.began, evidence.cuts
    return any(cut.start < ended and since < cut.end for cut in cuts)


def _spoilt(call):
    """Whether the provider neither refused the call nor answered it well and in time."""
    return call.status not in (200, 429) or call.params.get("seconds", 0) >= CALL_TIMEOUT
