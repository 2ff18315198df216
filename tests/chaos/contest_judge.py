"""The checks on the contest: a badly behaved tenant gets its turns and its slots, and no more."""

from collections import Counter

from tests.chaos.contest import POLITE_TASKS
from tests.chaos.evidence import Violation
from tests.chaos.plan import CONCURRENCY, CONTEST_QUOTAS, CONTESTED, POLITE, TURNS


def fairness(evidence):
    if log := evidence.logs.get(CONTESTED):
        yield from _held_up(log, evidence.contest_ended)
        yield from _stops(evidence.polite_stops)
        yield from _turns(log, evidence.limits[CONCURRENCY, CONTESTED])
        yield from _slots(log)


def _held_up(log, ended):
    served = sum(job.tenant == POLITE and job.start < ended for job in log.jobs)
    if served < POLITE_TASKS:
        problem = f"only {served} of {POLITE_TASKS} jobs while the others misbehaved"
        yield Violation("held up", f"{POLITE} got {problem}")


def _stops(stops):
    """The first refusals may stop everyone, but not once the polite tenant is seen to pass."""
    for served, message in stops.items():
        if served >= POLITE_TASKS // 2:
            yield Violation("held up", f"after {served} jobs of {POLITE}, {message}")


def _turns(log, slots):
    """Grants alternate, so another tenant is at most one grant ahead while the polite one waits.

    The log has only arrivals, and any grant may be slow to arrive. But each holds a slot on its
    way, so the polite tenant has had at most `slots` more grants than the log shows.
    """
    sent, ahead = Counter(), {}
    for submit in sorted(log.submits, key=lambda submit: submit.at):
        sent[tenant := submit.tenant] += 1
        if (granted := sent[POLITE] + slots) < POLITE_TASKS and sent[tenant] > granted + 1:
            ahead[tenant] = f"{tenant} had {sent[tenant]} submits when {POLITE} had {sent[POLITE]}"
    return [Violation(TURNS, problem) for problem in ahead.values()]


def _slots(log):
    for tenant, quota in CONTEST_QUOTAS.items():
        if (peak := log.peak_running(tenant=tenant)) > quota:
            yield Violation("share", f"{tenant} had {peak} jobs against a quota of {quota}")
