"""Each check passes evidence that is just within its promise, and names what is just past it."""

from datetime import UTC, datetime

import pytest

from sluicegate import Record, Status, TaskSpec
from sluicegate.model.records import TaskError
from sluicegate.model.reports import (
    DeploymentStatus,
    LimitUse,
    ProviderStatus,
    TenantStatus,
    UsageRow,
)
from sluicegate.testing.log import JobEntry, Log, RequestEntry
from tests.chaos.evidence import Evidence, Span
from tests.chaos.judge import judge
from tests.chaos.plan import ACCOUNT, BUDGET, CONCURRENCY, COUNT, KEY, PAGE_RATE, RATE, TENANT

WALL_LEAD = 1_000_000


def wall(at):
    return datetime.fromtimestamp(WALL_LEAD + at, UTC)


@pytest.fixture
def run():
    """A faultless run without tasks."""
    limits = {(RATE, "p"): 2, (RATE, "q"): 2, (ACCOUNT, "p/a"): 1, (CONCURRENCY, "q"): 1}
    return Evidence(
        limits | {(TENANT, "t"): 1},
        specs=[],
        wall_lead=WALL_LEAD,
        logs={"p": Log(), "q": Log()},
        status=DeploymentStatus(providers=[], tenants=[]),
        bursts={name: Log([RequestEntry(100), RequestEntry(100.5)]) for name in "pq"},
    )


def add_task(run, at, seconds=0.01, provider="p", key="awake", **labels):
    """A task that succeeds. Returns its record."""
    name = f"task-{len(run.specs)}"
    params, job = {"name": name, **labels}, f"job-of-{name}"
    run.specs.append(
        TaskSpec(handler=provider, id=name, params=params, tenant=labels.get("tenant"))
    )
    run.logs[provider].submits.append(RequestEntry(at, key, job_id=job, params=params))
    run.logs[provider].jobs.append(JobEntry(job, at, at + seconds, params=params))
    run.records[name] = Record(
        id=name,
        handler=provider,
        status=Status.SUCCEEDED,
        job_id=job,
        created_at=wall(0),
        ended_at=wall(at + seconds),
        result=params,
    )
    run.finals |= {(name, status) for status in Status}
    return run.records[name]


def failed(run):
    return [violation.check for violation in judge(run)]


@pytest.mark.parametrize(("third", "checks"), [(1.5, []), (1.499, [RATE])])
def test_rate_is_judged_in_sliding_seconds(run, third, checks):
    for at in (0.5, 0.9, third):
        add_task(run, at)
    assert failed(run) == checks


@pytest.mark.parametrize(
    ("check", "first", "second"),
    [
        (ACCOUNT, {"account": "a"}, {"account": "a"}),
        (CONCURRENCY, {"provider": "q"}, {"provider": "q"}),
        (TENANT, {"tenant": "t"}, {"tenant": "t", "provider": "q"}),
    ],
)
def test_overlapping_jobs_pass_their_limit(run, check, first, second):
    add_task(run, 0, 2, **first)
    add_task(run, 2, 2, **second)
    assert failed(run) == []
    add_task(run, 3.9, 2, **first)
    [violation] = judge(run)
    assert violation.check == check
    assert "had 2 against 1 at 3.90 s, with task-2" in violation.message


def test_a_job_that_outlives_its_task_counts_for_its_account_but_not_its_tenant(run):
    add_task(run, 0, 9, tenant="t", account="a").ended_at = wall(1)
    add_task(run, 2, tenant="t", account="a")
    assert failed(run) == [ACCOUNT]


@pytest.mark.parametrize(
    ("span", "checks"),
    [(Span(2, 0, 2), []), (Span(2, 0, 1), [ACCOUNT]), (Span(0, 0, 1), [ACCOUNT, ACCOUNT])],
)
def test_a_changed_limit_applies_while_it_lasts(run, span, checks):
    add_task(run, 0, 5, account="a")
    add_task(run, 1, 5, account="a")
    run.changes[ACCOUNT, "p/a"].append(span)
    assert failed(run) == checks


@pytest.mark.parametrize(
    ("thaw", "apart"), [(("frozen", 5), True), (("frozen", 3), False), (("other", 5), False)]
)
def test_only_requests_of_a_worker_just_thawed_are_set_apart(run, thaw, apart):
    add_task(run, 5, 1, account="a")
    add_task(run, 5.1)
    add_task(run, 5.2, account="a", key="issued")
    run.key_owners["issued"] = "frozen", "a"
    run.thaws.append(thaw)
    assert failed(run) == ([] if apart else [RATE, ACCOUNT])
    assert len(run.thawed()) == apart


@pytest.mark.parametrize(("provider", "checks"), [("p", ["pause"]), ("q", [])])
def test_a_submit_during_a_pause(run, provider, checks):
    add_task(run, 2)
    run.pauses[provider].append((1, 3))
    assert failed(run) == checks


@pytest.mark.parametrize(("delay", "checks"), [(2, []), (2.01, ["delay"])])
def test_a_submit_before_its_time(run, delay, checks):
    add_task(run, 2)
    run.specs[0].delay = delay
    assert failed(run) == checks


def test_a_second_job_is_not_excused_by_a_thaw(run):
    add_task(run, 0).job_id = None
    params = run.specs[0].params
    run.logs["p"].submits.append(RequestEntry(5, "frozen", job_id="again", params=params))
    run.logs["p"].jobs.append(JobEntry("again", 5, 6, params=params))
    run.thaws.append(("frozen", 5))
    assert failed(run) == ["second job"]


def test_a_task_that_is_stuck_or_lost(run):
    add_task(run, 0).status = Status.RUNNING
    del run.records[add_task(run, 2).id]
    assert judge(run) == [("unfinished", "task-0 is RUNNING"), ("unfinished", "task-1 is missing")]


@pytest.mark.parametrize("status", [Status.FAILED, Status.CANCELED, Status.TRACKING_TIMED_OUT])
def test_an_ending_without_a_cause(run, status):
    add_task(run, 0).status = status
    assert failed(run) == ["outcome"]


@pytest.mark.parametrize(("find", "checks"), [(True, ["outcome", "result"]), (False, [])])
def test_an_unknown_outcome_is_excused_only_without_find(run, find, checks):
    record = add_task(run, 0)
    record.status, record.result, run.find = Status.SUBMIT_UNKNOWN, None, find
    assert failed(run) == checks


@pytest.mark.parametrize("result", [None, {"name": "another task"}])
def test_a_success_without_its_result(run, result):
    add_task(run, 0).result = result
    assert failed(run) == ["result"]


def test_a_stop_excuses_a_missing_result_until_the_task_is_retried(run):
    record = add_task(run, 0)
    record.status, record.result = Status.CANCELED, None
    run.stopped.add(record.id)
    assert failed(run) == []
    run.revived.add(record.id)
    assert failed(run) == ["outcome", "result"]


def test_a_job_that_was_cancelled_though_nobody_stopped_its_task(run):
    record = add_task(run, 0)
    record.status, run.logs["p"].jobs[0].error = Status.FAILED, "canceled"
    assert failed(run) == ["outcome"]
    run.stopped.add(record.id)
    assert failed(run) == []


@pytest.mark.parametrize(
    ("error", "end", "retries", "checks"),
    [
        ("failed", 1, 1, []),
        ("failed", 1, 0, ["second job"]),
        ("failed", 6, 1, ["second job"]),
        (None, 1, 1, ["second job"]),
    ],
)
def test_only_a_retry_replaces_a_job_and_only_one_that_has_failed(run, error, end, retries, checks):
    record = add_task(run, 5)
    run.logs["p"].jobs.append(JobEntry("old", 0, end, error, params=record.result))
    run.retries[record.id] = retries
    assert failed(run) == checks


@pytest.mark.parametrize(("life_end", "checks"), [(11, []), (13, [TENANT]), (1, [TENANT])])
def test_a_job_counts_for_its_tenant_until_the_life_that_bought_it_ends(run, life_end, checks):
    run.life_ends[add_task(run, 10, 9, tenant="t").id].append(life_end)
    add_task(run, 12, tenant="t")
    assert failed(run) == checks


def test_an_ending_that_on_final_never_took(run):
    record = add_task(run, 0)
    run.finals.remove((record.id, Status.SUCCEEDED))
    assert failed(run) == ["on_final"]
    run.finals.clear()
    run.stopped.add(record.id)
    record.status, record.error = Status.CANCELED, TaskError(code="terminated", message="")
    assert failed(run) == []


def test_a_success_without_a_job(run):
    add_task(run, 0).job_id = None
    run.logs["p"].jobs.clear()
    assert failed(run) == ["outcome"]


def test_a_record_with_another_tasks_job(run):
    add_task(run, 0).job_id = add_task(run, 2).job_id
    assert failed(run) == ["outcome"]


def test_slots_that_stay_held(run):
    run.status.providers.append(ProviderStatus.model_construct(name="p", running=1))
    run.status.tenants.append(TenantStatus.model_construct(name="t", active=1))
    assert failed(run) == ["held slot", "held slot"]


def test_no_status_is_no_proof_of_free_slots(run):
    run.status = None
    assert failed(run) == ["held slot"]


def test_a_rate_that_does_not_come_back(run):
    run.bursts["q"].submits.pop()
    assert judge(run) == [("rate afterwards", "q reached only 1 of 2/s")]


@pytest.mark.parametrize(
    ("at", "pages", "checks"), [(0.9, 3, []), (0.9, 4, [PAGE_RATE]), (1, 10, [])]
)
def test_a_rate_in_pages_is_judged_by_the_estimates(run, at, pages, checks):
    run.limits[PAGE_RATE, "p"] = 10
    add_task(run, 0, pages=7, used=1)
    add_task(run, at, pages=pages)
    assert failed(run) == checks


@pytest.mark.parametrize(("account", "checks"), [("k", [KEY]), ("other", [])])
def test_a_pooled_job_counts_for_the_account_whose_key_bought_it(run, account, checks):
    run.limits[KEY, "p/k"] = 1
    run.key_owners = {"first": ("worker", "k"), "second": ("worker", account)}
    add_task(run, 0, 5, key="first")
    add_task(run, 2, 5, key="second")
    assert failed(run) == checks


def give_budget(run, used, reserved=0, estimated=0):
    """The tenant "b" has 10 pages, and the deployment has counted these."""
    run.limits[BUDGET, "b"] = 10
    budget = LimitUse(name="", kind="budget", unit="pages", limit=10, used=used, reserved=reserved)
    run.status.tenants = [TenantStatus.model_construct(name="b", active=0, limits=[budget])]
    amounts = {"usage": {"pages": used}, "estimated": {"pages": estimated}}
    run.usage = [UsageRow(group={"tenant": "b"}, **amounts)]


@pytest.mark.parametrize(("start", "checks"), [(3, []), (1, [BUDGET])])
def test_a_budget_counts_an_estimate_until_its_job_has_ended(run, start, checks):
    add_task(run, 0, 2, tenant="b", pages=7, used=3)
    add_task(run, start, provider="q", tenant="b", pages=7, used=3)
    give_budget(run, 6)
    assert failed(run) == checks


@pytest.mark.parametrize(
    ("used", "reserved", "checks"),
    [(3, 0, []), (2, 0, [COUNT]), (4, 0, [COUNT, COUNT]), (3, 1, ["held slot"])],
)
def test_what_is_counted_is_what_was_reported(run, used, reserved, checks):
    add_task(run, 0, tenant="b", pages=7, used=3)
    give_budget(run, used, reserved)
    assert failed(run) == checks


@pytest.mark.parametrize(("used", "checks"), [(7, []), (8, [COUNT])])
def test_an_unknown_outcome_may_count_as_its_estimate(run, used, checks):
    add_task(run, 0, tenant="b", pages=7, used=3).status, run.find = Status.SUBMIT_UNKNOWN, False
    give_budget(run, used, estimated=used)
    assert failed(run) == checks


@pytest.mark.parametrize(("pages", "checks"), [(8, []), (7, ["outcome"])])
def test_a_task_is_over_budget_only_if_it_does_not_fit(run, pages, checks):
    add_task(run, 0, tenant="b", pages=3)
    record = add_task(run, 2, tenant="b", pages=pages)
    record.status, record.job_id = Status.FAILED, None
    record.error = TaskError(code="over_budget", message="")
    run.logs["p"].jobs.pop()
    give_budget(run, 3)
    assert failed(run) == checks


@pytest.mark.parametrize(("journal", "checks"), [(2, [COUNT]), (3, []), (4, [COUNT])])
def test_the_journal_equals_the_bill_even_after_a_rebuild(run, journal, checks):
    add_task(run, 0, tenant="b", pages=7, used=3)
    run.limits[TENANT, "b"], run.faults["ledger reset"] = 1, 1
    give_budget(run, 3)
    run.usage[0].usage["pages"] = journal
    assert failed(run) == checks
