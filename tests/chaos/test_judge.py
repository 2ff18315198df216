"""Each check passes evidence that is just within its promise, and names what is just past it."""

import base64
import hashlib
import math
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook

from sluicegate import Record, Status, TaskSpec
from sluicegate.model.alerts import Alert
from sluicegate.model.records import StoredFile, TaskError
from sluicegate.model.reports import (
    DeploymentStatus,
    LimitUse,
    ProviderStatus,
    TenantStatus,
    UsageRow,
)
from sluicegate.testing.log import JobEntry, Log, RequestEntry
from tests.chaos import plan
from tests.chaos.backend import content_of, is_signed, result_of
from tests.chaos.contest import POLITE_TASKS
from tests.chaos.evidence import Cut, Delivery, Evidence, Lasting, Look, Span
from tests.chaos.judge import judge
from tests.chaos.plan import ACCOUNT, BUDGET, CONCURRENCY, COUNT, KEY, PAGE_RATE, RATE, TENANT
from tests.chaos.usage_judge import could_not_fit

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
        vanished={"forgotten": 0},
    )


def journal_row(provider, tenant, tasks, pages, estimated=0):
    amounts = {"usage": {"tasks": tasks, "pages": pages}, "estimated": {"pages": estimated}}
    return UsageRow(group={"provider": provider, "tenant": tenant}, **amounts)


def add_job(run, provider, job):
    """The provider bills it, and the journal has it."""
    run.logs[provider].jobs.append(job)
    pages = job.params.get("used", job.params.get("pages", 0))
    run.usage.append(journal_row(provider, job.tenant, 1, pages))


def drop_last_job(run, provider="p"):
    run.logs[provider].jobs.pop()
    run.usage.pop()


def add_task(run, at, seconds=0.01, provider="p", key="awake", **labels):
    """A task that succeeds. Returns its record."""
    name = f"task-{len(run.specs)}"
    params, job = {"name": name, **labels}, f"job-of-{name}"
    run.specs.append(
        TaskSpec(handler=provider, id=name, params=params, tenant=labels.get("tenant"))
    )
    run.logs[provider].submits.append(RequestEntry(at, key, job_id=job, status=200, params=params))
    add_job(run, provider, JobEntry(job, at, at + seconds, params=params))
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
    run.deliveries |= {Delivery(name, status, True) for status in Status}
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
    add_job(run, "p", JobEntry("again", 5, 6, params=params))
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
    add_job(run, "p", JobEntry("old", 0, end, error, params=record.result))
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
    drop_last_job(run)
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


def give_budget(run, used, reserved=0):
    """The tenant "b" has 10 pages, and the deployment has counted these."""
    run.limits[BUDGET, "b"] = 10
    budget = LimitUse(name="", kind="budget", unit="pages", limit=10, used=used, reserved=reserved)
    run.status.tenants = [TenantStatus.model_construct(name="b", active=0, limits=[budget])]


@pytest.mark.parametrize(("start", "checks"), [(3, []), (1, [BUDGET])])
def test_a_budget_counts_an_estimate_until_its_job_has_ended(run, start, checks):
    add_task(run, 0, 2, tenant="b", pages=7, used=3)
    add_task(run, start, provider="q", tenant="b", pages=7, used=3)
    give_budget(run, 6)
    assert failed(run) == checks


@pytest.mark.parametrize(
    ("used", "reserved", "checks"),
    [(3, 0, []), (2, 0, [COUNT]), (4, 0, [COUNT]), (3, 1, ["held slot"])],
)
def test_what_is_counted_is_what_was_reported(run, used, reserved, checks):
    add_task(run, 0, tenant="b", pages=7, used=3)
    give_budget(run, used, reserved)
    assert failed(run) == checks


@pytest.mark.parametrize(
    ("made_job", "journal", "checks"),
    [
        (True, (1, 3, 0), []),
        (True, (1, 7, 7), []),
        (True, (1, 7, 0), [COUNT]),
        (True, (1, 5, 5), [COUNT]),
        (True, (2, 10, 7), [COUNT]),
        (True, (0, 0, 0), [COUNT]),
        (False, (0, 0, 0), []),
        (False, (1, 7, 7), []),
        (False, (1, 3, 3), [COUNT]),
    ],
)
def test_an_unknown_outcome_counts_as_its_bill_or_as_its_estimate(run, made_job, journal, checks):
    record = add_task(run, 0, tenant="b", pages=7, used=3)
    record.status, record.job_id, run.find = Status.SUBMIT_UNKNOWN, None, False
    if not made_job:
        drop_last_job(run)
    run.usage = [journal_row("p", "b", *journal)]
    assert failed(run) == checks


@pytest.mark.parametrize(("pages", "checks"), [(8, []), (7, ["outcome"])])
def test_a_task_is_over_budget_only_if_it_does_not_fit(run, pages, checks):
    add_task(run, 0, tenant="b", pages=3)
    record = add_task(run, 2, tenant="b", pages=pages)
    record.status, record.job_id = Status.FAILED, None
    record.error = TaskError(code="over_budget", message="")
    drop_last_job(run)
    give_budget(run, 3)
    assert failed(run) == checks


@pytest.mark.parametrize(
    ("cancelled", "at", "may_be_refused"), [(True, 2, True), (True, 20, False), (False, 2, False)]
)
def test_a_cancelled_job_counts_as_its_estimate_only_until_it_reports(
    run, cancelled, at, may_be_refused
):
    first = add_task(run, 0, seconds=4, tenant="b", pages=8, used=3)
    run.stopped = {first.id} if cancelled else set()
    add_task(run, at, tenant="b", pages=7)
    drop_last_job(run)
    give_budget(run, 3)
    assert could_not_fit(run, run.specs[-1]) == may_be_refused


@pytest.mark.parametrize(
    ("row", "checks"),
    [
        (("p", "b", 1, 3), []),
        (("p", "b", 1, 2), [COUNT]),
        (("p", "b", 1, 4), [COUNT]),
        (("p", "b", 2, 3), [COUNT]),
        (("p", "b", 1, 7, 7), [COUNT]),
        (("p", "other", 1, 3), [COUNT, COUNT]),
        (("q", "b", 1, 3), [COUNT, COUNT]),
    ],
)
def test_the_journal_equals_the_bill_of_each_provider_for_each_tenant(run, row, checks):
    add_task(run, 0, tenant="b", pages=7, used=3)
    run.usage = [journal_row(*row)]
    assert failed(run) == checks


def test_the_journal_has_the_job_of_a_task_that_has_vanished(run):
    add_job(run, "p", JobEntry("j", 0, 1, params={"name": "forgotten", "pages": 3}))
    assert failed(run) == []
    run.usage.clear()
    assert failed(run) == [COUNT]


@pytest.mark.parametrize(("vanished", "checks"), [(5, []), (6, ["retention"])])
def test_some_task_has_vanished_before_the_faults(run, vanished, checks):
    run.vanished, run.storm_began = {"forgotten": vanished}, 5
    assert failed(run) == checks


@pytest.mark.parametrize(
    ("status", "checks"),
    [(200, []), (503, []), (None, []), (404, ["callback"]), (500, ["callback"])],
)
def test_a_callback_is_taken_unless_a_server_is_away(run, status, checks):
    run.logs["p"].callbacks.append(RequestEntry(1, status=status))
    assert failed(run) == checks


@pytest.mark.parametrize(("polled", "checks"), [(3, []), (2.9, ["callback"])])
def test_a_callback_has_the_job_polled_that_nothing_else_would(run, polled, checks):
    add_job(run, "p", JobEntry("j", 0, 3, params=(params := {"name": plan.UNPOLLED})))
    run.logs["p"].polls.append(RequestEntry(polled, params=params))
    assert failed(run) == checks


@pytest.mark.parametrize("encrypted", [True, False])
def test_the_database_shows_parameters_only_without_encryption(run, encrypted):
    run.encrypted, run.readable = encrypted, not encrypted
    assert failed(run) == []
    run.readable = encrypted
    assert failed(run) == ["encryption"]


@pytest.fixture
def call(run):
    """A direct call that was open from 10 s to 12 s, and whose task ended as unknown at 40 s."""
    run.logs[plan.DIRECT], run.bursts[plan.DIRECT] = Log(), run.bursts["p"]
    run.limits[RATE, plan.DIRECT] = 2
    record = add_task(run, 10, 2, provider=plan.DIRECT, key="caller")
    record.status, record.ended_at, record.result = Status.SUBMIT_UNKNOWN, wall(40), None
    return run.logs[plan.DIRECT].submits[0]


@pytest.mark.parametrize(
    ("cut", "excused"),
    [
        (Cut("caller", 11, math.inf), True),
        (Cut(plan.DIRECT, 11, 12), True),
        (Cut("other worker", 11, math.inf), False),
        (Cut("caller", 0, 2), False),
        (Cut("caller", 41, math.inf), False),
    ],
)
def test_a_direct_call_loses_its_answer_only_if_it_is_cut_off(run, call, cut, excused):
    run.cuts.append(cut)
    assert failed(run) == ([] if excused else ["outcome", "result"])


@pytest.mark.parametrize(
    ("status", "seconds", "excused"),
    [(200, 2, False), (None, 2, True), (500, 2, True), (200, plan.CALL_TIMEOUT, True)],
)
def test_a_bad_or_late_answer_leaves_a_direct_call_unknown(run, call, status, seconds, excused):
    call.status, call.params["seconds"] = status, seconds
    assert failed(run) == ([] if excused else ["outcome", "result"])


def test_a_direct_call_that_never_arrived_is_unknown_only_after_a_cut(run, call):
    run.records[call.name].job_id = None
    run.logs[plan.DIRECT].submits.clear()
    drop_last_job(run, plan.DIRECT)
    assert failed(run) == ["outcome"]
    run.cuts.append(Cut("any worker", 11, math.inf))
    assert failed(run) == []


SLOTS = 5


def contend(run, *tenants, refused=()):
    """Their submits arrive a second apart, and then those that the polite tenant has left."""
    log = run.logs[plan.CONTESTED] = Log()
    run.limits |= {(RATE, plan.CONTESTED): 1, (CONCURRENCY, plan.CONTESTED): SLOTS}
    rest = [plan.POLITE] * (POLITE_TASKS - tenants.count(plan.POLITE))
    for at, tenant in enumerate([*tenants, *rest]):
        params = {"name": f"{tenant}-{at}", "tenant": tenant}
        log.submits.append(RequestEntry(at, params=params))
        if tenant not in refused:
            add_job(run, plan.CONTESTED, JobEntry(f"j{at}", at, at + 0.1, params=params))
    return log


@pytest.mark.parametrize("refused", [[], ["rude"]])
@pytest.mark.parametrize(("lead", "checks"), [(SLOTS + 1, []), (SLOTS + 2, [plan.TURNS])])
def test_a_tenant_leads_by_no_more_than_the_grants_on_their_way(run, refused, lead, checks):
    contend(run, *[plan.POLITE, "rude"] * 3, *["rude"] * lead, refused=refused)
    assert failed(run) == checks


def test_a_flood_has_every_turn_once_nobody_else_may_be_waiting(run):
    contend(run, *[plan.POLITE] * (POLITE_TASKS - SLOTS), *[plan.FLOODING] * 50)
    assert failed(run) == []


@pytest.mark.parametrize(("later", "checks"), [(0.5, []), (-0.5, ["held up"])])
def test_the_polite_tenant_is_served_while_the_others_misbehave(run, later, checks):
    run.contest_ended = contend(run).jobs[-1].start + later
    assert failed(run) == checks


@pytest.mark.parametrize(("served", "checks"), [(1, []), (POLITE_TASKS // 2, ["held up"])])
def test_refusals_of_others_stop_the_polite_tenant_only_at_first(run, served, checks):
    contend(run)
    run.polite_stops[served] = "the handler is stopped"
    assert failed(run) == checks


@pytest.mark.parametrize(("end", "checks"), [(1, []), (1.1, ["share"])])
def test_jobs_that_outlive_their_tasks_take_no_more_slots_than_a_quota(run, end, checks):
    contend(run, plan.HASTY, plan.HASTY).jobs[0].end = end
    assert failed(run) == checks


def test_every_end_must_reach_the_webhook_with_a_valid_signature(run):
    record = add_task(run, 0)
    run.deliveries = {Delivery(record.id, "FAILED", True)}
    assert judge(run) == [("webhook", "it never took task-0 as SUCCEEDED")]
    run.deliveries = {Delivery(record.id, "SUCCEEDED", True)}
    assert failed(run) == []
    run.deliveries.add(Delivery(record.id, "SUCCEEDED", False))
    assert judge(run) == [("webhook", "that of task-0 as SUCCEEDED had no valid signature")]


def test_a_signature_covers_the_secret_the_id_the_time_and_the_body():
    secret, other = (base64.b64encode(byte * 32).decode() for byte in (b"a", b"b"))
    headers = {"webhook-id": "id", "webhook-timestamp": str(WALL_LEAD)}
    headers["webhook-signature"] = Webhook(secret).sign("id", wall(0), "{}")
    assert is_signed(headers, b"{}", secret)
    assert not is_signed(headers, b"{}", other)
    assert not is_signed(headers, b"[]", secret)
    assert not any(is_signed(headers | {name: "1"}, b"{}", secret) for name in headers)


def test_a_file_must_be_whole_in_the_record_and_when_it_is_read(run):
    record = add_task(run, 0, file=True)
    record.result = result_of(run.logs["p"].jobs[0], run.files_url)
    whole, cut = (
        (len(content), hashlib.sha256(content).hexdigest())
        for content in (content_of(record.id), content_of(record.id)[:-1])
    )
    for listed, read, checks in [
        ([whole], [whole], []),
        ([], [], ["file"]),
        ([cut], [cut], ["file"]),
        ([whole], [cut], ["file"]),
        ([whole], "an error", ["file"]),
    ]:
        record.files = [
            StoredFile(name="f", size=size, media_type="a/b", sha256=digest, id="0")
            for size, digest in listed
        ]
        run.files[record.id] = read
        assert failed(run) == checks


def test_a_store_that_cannot_be_written_loses_no_task(run):
    record = add_task(run, 0).model_copy(update={"status": Status.FAILED})
    run.late_records[record.id] = record.model_copy(update={"params": {}})
    assert failed(run) == []
    run.late_records[record.id].params["file"] = True
    assert failed(run) == ["file"]


NAMED = [Alert.of("stopped", "gamma is held back")]
NO_ANSWER = [Alert.of("no_worker", "No worker is running")]


@pytest.mark.parametrize(
    ("looks", "problem"),
    [
        ([Look(70, []), Look(71, NAMED)], None),
        ([Look(70.1, []), Look(71, NAMED)], "not named after 60 s"),
        ([Look(80, NO_ANSWER, False), Look(90, NAMED), Look(91, NO_ANSWER, False)], None),
        ([Look(80, NO_ANSWER, False)], "never named"),
        ([Look(71, [Alert.of("stopped", "beta is held back")])], "not named"),
        ([Look(71, [Alert.of("paused", "gamma was paused")])], "not named"),
        ([Look(11, NAMED), Look(12, []), Look(13, NAMED)], "no longer named after 2 s"),
    ],
)
def test_a_lasting_fault_is_named_within_a_minute_and_while_it_lasts(run, looks, problem):
    run.lasting.append(Lasting("key refused", "stopped", "gamma", 10, looks))
    found = [(check, problem in message) for check, message in judge(run)]
    assert found == ([("attention", True)] if problem else [])


def test_the_list_is_empty_afterwards(run):
    run.all_clears["after the storm"] = Look(0, [])
    assert failed(run) == []
    run.all_clears["after the lasting faults"] = Look(1, NAMED)
    run.stalled = True
    assert failed(run) == ["all clear", "unfinished"]
