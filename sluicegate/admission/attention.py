"""What needs a person at one provider. `client/attention.py` adds what no admission can see."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from sluicegate.admission.breaker import Cause, Stop
from sluicegate.admission.health import Answers, Problem
from sluicegate.admission.provider import Admission
from sluicegate.model.alerts import Alert, budget_alerts
from sluicegate.model.records import ErrorCode
from sluicegate.model.reports import ProviderStatus, StopStatus
from sluicegate.model.units import counted, format_duration

_NEWS_FOR = 3600.0
"""How long failures and refusals are listed, if nothing follows them."""
MISSING_FOR = 86400.0
"""Few links outlast this, so a missing result is not listed for longer."""
_REPEATED_WITHIN = 150.0
"""Polls and the policy report a lasting problem again within this time."""
_ROUTINE_THROTTLE = 30.0
_HANGING, _HANGING_AT_FIRST = 30.0, 45.0
"""An unanswered submit hangs after this long, and after three times its handler's slowest."""
_LEAST_STANDSTILL = 600.0
_AT_ONCE = ("account_concurrency", "provider_concurrency")


def alerts_at(
    admission: Admission, status: ProviderStatus, stops: list[tuple[Stop, StopStatus]], now: float
) -> Iterator[Alert]:
    name, health = status.name, admission.state.health
    alert = partial(Alert.of, provider=name)
    for stop, shown in stops:
        if stop.reach.cause is not Cause.THROTTLED or _is_lasting(stop):
            yield _stopped(name, shown)
    for handler, latest in health.outcomes.items():
        if latest.mostly_fail and now < latest.at + _NEWS_FOR:
            share = f"{latest.failures} of the last {len(latest.marks)} jobs"
            text = f"{share} of handler {handler} have failed, most recently as {latest.code}"
            yield alert("failing", text, handler=handler)
    yield from _hanging(admission, now)
    yield from _stuck(admission, status, now)
    if problems := current_problems(admission, now):
        task, reason, _ = problems[0]
        more = " and others" * (len(problems) > 1)
        text = f"Polls of {name} for task {task}{more} keep running into a problem"
        yield alert("polls", text, task=task, detail=reason, about=())
    for task, at in health.missing.items():
        if now < at + MISSING_FOR:
            yield missing_result(name, task)
    if any(now < at + _REPEATED_WITHIN for at in health.policy_failures.values()):
        yield alert("policy", f"The policy fails, so tasks for {name} wait; see the workers' log")
    for tenant, (tasks, code, at) in health.refused.items():
        if now < at + _NEWS_FOR:
            why = "its budget is spent" if code == ErrorCode.OVER_BUDGET else "the line is full"
            whose = f"Tenant {tenant}" if tenant else f"Provider {name}"
            text = f"{whose} has had {counted(tasks, 'task')} refused, since {why}"
            yield alert("refused", text, tenant=tenant or None)
    if pause := status.pause:
        end = f"until {pause.until:%Y-%m-%d %H:%M:%S} UTC" if pause.until else "until resumed"
        why = f": {pause.reason}" if pause.reason else ""
        yield alert("paused", f"{name} was paused by {pause.by}, {end}{why}")
    yield from budget_alerts(f"Provider {name}", status.limits, provider=name)
    for account in status.accounts:
        whose = f"Account {account.name} at {name}"
        yield from budget_alerts(whose, account.limits, provider=name, account=account.name)
    if status.files_differ:
        text = f"Workers' files differ on provider {name}; the strictest of each limit holds"
        yield alert("files_differ", text)


def missing_result(provider: str, task: str) -> Alert:
    text = f"Task {task} was paid for and has no result"
    return Alert.of("missing_result", text, provider=provider, task=task)


def current_problems(admission: Admission, now: float) -> list[Problem]:
    """A job whose result is being fetched holds no slot, so its polls repeat their problem."""
    state = admission.state
    return [
        problem
        for grant, problem in state.health.problems.items()
        if grant in state.holders or now < problem.at + _REPEATED_WITHIN
    ]


def _is_lasting(throttle: Stop) -> bool:
    return throttle.until - throttle.since >= _ROUTINE_THROTTLE


def _stopped(provider: str, stop: StopStatus) -> Alert:
    part = "" if stop.scope == "provider" else f" ({stop.scope} {stop.name})"
    part += f" for tenant {stop.tenant}" if stop.tenant else ""
    text = f"{provider}{part} is held back, next try at {stop.next_try:%H:%M:%S} UTC"
    names = {"provider": provider, stop.scope: stop.name, "tenant": stop.tenant}
    return Alert.of("stopped", text, detail=stop.reason, about=names.values(), **names)


def _hanging(admission: Admission, now: float) -> Iterator[Alert]:
    state, ages = admission.state, defaultdict[str, list[float]](list)
    for holder in admission.holders.unsettled.values():
        ages[holder.lane.handler].append(now - holder.term.not_before)
    for handler, its in ages.items():
        slowest, last_at = state.health.answers.get(handler, Answers())
        patience = max(_HANGING, 3 * slowest) if last_at else _HANGING_AT_FIRST
        hanging = sum(age > patience for age in its)
        # One slow answer that holds up nothing is left to its timeout.
        if hanging >= (1 if admission.backlog.total else 3) and now > last_at + _HANGING / 2:
            text = (
                f"Handler {handler} has had no answer to {counted(hanging, 'submit')} "
                f"for up to {format_duration(round(max(its)))}"
            )
            yield Alert.of("hanging", text, provider=state.provider, handler=handler)


def _stuck(admission: Admission, status: ProviderStatus, now: float) -> Iterator[Alert]:
    state = admission.state
    still = now - state.last_turnover
    # Jobs that never end hold their slots as surely as a limit of 0 does.
    stands = state.job_seconds and still > max(_LEAST_STANDSTILL, 10 * max(state.job_seconds))
    for each in status.bottlenecks:
        if each.stuck or (stands and each.reason in _AT_ONCE):
            ends = "" if each.stuck else f", and none has ended for {format_duration(round(still))}"
            tasks = counted(each.waiting, "task")
            text = f"{tasks} at {state.provider} cannot start, because {each.message}{ends}"
            yield Alert.of("stuck", text, provider=state.provider, about=[each.reason])
