"""What needs attention at a provider, and the outcomes and waits that go to its journal."""

import math

from sluicegate.admission.cost import add
from sluicegate.admission.journal import HEALTH, task_key
from sluicegate.admission.messages import Observed, Outcome, Release, Settle, Symptom, Used
from sluicegate.admission.status import provider_status
from sluicegate.admission.terms import TenantTerms
from sluicegate.model.limits import parse_budget
from sluicegate.store.journal import Journal
from tests.admission.rig import Rig, set_slots


def kinds(rig):
    rig.grants()
    return [alert.kind for alert in provider_status(rig.core, rig.now).attention]


def run(rig, outcome, times=1, seconds=0, **options):
    for _ in range(times):
        rig.ask(f"task-{rig.core.state.grants}", **options)
        [grant] = rig.grants()
        ended = Release(
            grant.id, job_seconds=1, used=Used(grant.id, {"tasks": 1}, (), {outcome: 1})
        )
        rig.tell(Settle(grant.id, Outcome.ANSWERED, True, seconds=seconds), ended, ended)


def test_most_jobs_failing_is_named_until_they_succeed_again():
    rig = Rig()
    run(rig, "succeeded", 30)
    run(rig, "job_failed", 4)
    assert kinds(rig) == []
    run(rig, "job_failed", 96)
    assert kinds(rig) == ["failing"]
    run(rig, "succeeded", 5)
    assert kinds(rig) == []


def test_jobs_that_outlast_their_deadlines_count_as_failing():
    rig = Rig()
    rig.ask_many("t", 3)
    for grant in rig.grants():
        gave_up = Release(grant.id, job=False, timed_out=True)
        rig.tell(Settle(grant.id, Outcome.ANSWERED, True), gave_up, gave_up)
    [alert] = provider_status(rig.core, rig.now).attention
    assert alert.text == "3 of the last 3 jobs of handler h have failed, most recently as deadline"


def test_the_journal_counts_each_outcome_and_wait_once_and_apart_from_usage():
    rig = Rig()
    rig.now += 7
    run(rig, "succeeded", 2, due=int(rig.now - 7) * 1000)
    run(rig, "refused", due=int(rig.now) * 1000)
    rig.now += 10
    rig.grants()

    journal, health = Journal(rig.book, {}), {}
    for amounts in rig.book.spent[f"{HEALTH}\th"].values():
        add(health, amounts)
    assert health == {"succeeded": 2, "refused": 1, "started": 3, "waited": 14}
    assert [amounts for _, _, amounts in journal.spent(0, math.inf)] == [{"tasks": 3}]


def test_a_job_with_files_is_counted_once_and_only_when_they_are_saved_or_missing():
    rig = Rig()
    rig.ask_many("t", 3)
    for grant, outcome in zip(rig.grants(), ["succeeded", "no_result", None], strict=True):
        saving = Release(grant.id, used=Used(grant.id, {"tasks": 1}, saving=True))
        rig.tell(Settle(grant.id, Outcome.ANSWERED, True), saving, saving)
        rig.carry_over()
        if outcome:
            last = Release(grant.id, used=Used(grant.id, {"tasks": 1}, (), {outcome: 1}))
            rig.tell(last, saving, last)

    assert rig.core.state.health.outcomes["h"].marks == "+-"
    gave_up = Release(grant.id, job=False, timed_out=True)
    rig.tell(Release(grant.id, used=Used(grant.id, {"tasks": 1})), gave_up, gave_up)
    assert rig.core.state.health.outcomes["h"][:2] == ("+--", "deadline")


def test_a_line_that_cannot_move_is_named_and_a_full_one_is_not():
    rig = Rig(concurrency=1)
    run(rig, "succeeded")
    rig.ask_many("t", 40)
    assert kinds(rig) == []
    rig.now += 601
    assert "stuck" in kinds(rig)  # Its job is far older than any that has ended.

    rig = Rig(concurrency=0)
    rig.ask_many("t", 40)
    assert kinds(rig) == ["stuck"]
    rig.tell(set_slots("", 1))
    assert kinds(rig) == []


def test_submits_hang_once_they_are_far_slower_than_their_handlers_usual():
    for slowest, named_after in [(0.1, 31), (100, 301)]:
        rig = Rig()
        run(rig, "succeeded", seconds=slowest)
        rig.ask_many("t", 30)
        grants = rig.grants()
        rig.now += named_after - 2
        assert kinds(rig) == []
        rig.now += 2
        assert kinds(rig) == ["hanging"]
        rig.tell(*(Settle(grant.id, Outcome.ANSWERED, True) for grant in grants))
        assert kinds(rig) == []


def test_a_tenant_on_the_defaults_that_is_refused_is_named_until_it_gets_through():
    rig = Rig(tenants={"*": TenantTerms(budget=parse_budget("5 pages/day"))})
    rig.ask("large", tenant="acme", cost="pages=6")
    assert kinds(rig) == ["refused"]
    run(rig, "succeeded", tenant="acme", cost="pages=1")
    assert kinds(rig) == []


def test_an_idle_tenant_whose_usual_budget_is_nearly_spent_stays_listed():
    rig = Rig(tenants={"*": TenantTerms(budget=parse_budget("10 tasks/day"))})
    run(rig, "succeeded", 9, tenant="nearly")
    run(rig, "succeeded", 8, tenant="not yet")
    rig.grants()
    assert [tenant.name for tenant in rig.ledger.statuses((), rig.now)] == ["*", "nearly"]


def test_a_failing_policy_is_named_until_the_task_that_it_failed_for_passes_it():
    rig = Rig()
    rig.tell(Observed("", "", "", Symptom.POLICY_FAILED, task=task_key("unlucky")))
    run(rig, "succeeded")
    assert kinds(rig) == ["policy"]
    rig.ask("unlucky")
    assert kinds(rig) == []
