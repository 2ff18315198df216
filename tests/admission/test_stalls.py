"""Lost replies, a late ledger, slow submits and failing hooks."""

from sluicegate.admission.explain import standing
from sluicegate.admission.messages import Ask, Need, Outcome
from sluicegate.admission.status import provider_status
from tests.admission.rig import START, Rig, names


def test_asking_again_gives_the_same_grant_until_it_is_settled():
    rig = Rig()
    entry = rig.ask("a")
    [grant] = rig.grants()

    rig.tell(Ask(entry))
    assert rig.grants() == [grant]
    rig.settle(grant)
    rig.tell(Ask(entry))
    assert rig.grants() == []


def test_a_late_ledger_holds_up_only_tasks_with_a_tenant():
    rig = Rig()
    held, free = rig.ask("held", tenant="t"), rig.ask("free")
    rig.core.decide(rig.now)
    assert rig.core.awaiting_loan() == [held, free]

    rig.core.ledger_is_late()
    rig.core.decide(rig.now)

    assert rig.core.holder(free)
    assert rig.core.awaiting_loan() == []
    assert standing(rig.core, held, rig.now).reason == "no_ledger"
    assert names(rig.grants()) == ["free", "held"]


def test_unanswered_submits_are_bounded_by_an_explicit_concurrency_or_else_explained():
    explicit, unlimited = Rig(concurrency=300), Rig()
    explicit.ask_many("t", 400)
    last = unlimited.ask_many("t", 400)[-1]

    assert (len(explicit.grants()), len(unlimited.grants())) == (300, 50)
    assert standing(unlimited.core, last, START).reason == "unanswered_submits"


def fail_hooks(rig, seconds):
    """Fail every task named "bad" before it sends, and return all the grants made."""
    made, end = [], rig.now + seconds
    while rig.now < end:
        grants = rig.grants()
        for grant in grants:
            bad = grant.entry.ticket.task.startswith("bad")
            rig.finish(grant, Outcome.NOT_SENT if bad else Outcome.ANSWERED, reason="no such file")
        made += grants
        if not grants:
            rig.now = rig.core.wake_at or end
    return made


def test_failures_before_sending_never_hold_up_a_task_that_has_not_failed():
    rig = Rig(concurrency=1)
    rig.ask_many("bad", 100)
    rig.ask("good")

    last = fail_hooks(rig, 1)[-1]

    assert (names([last]), last.term.not_before) == (["good"], START)


def test_failures_before_sending_leave_the_list_although_nothing_follows_them():
    rig = Rig()
    for tenant in "ab":
        rig.ask_many(f"bad-{tenant}", 3, tenant=tenant)
    fail_hooks(rig, 1)

    def listed(after):
        return [alert.kind for alert in provider_status(rig.core, rig.now + after).attention]

    assert (listed(60), listed(130)) == (["stopped"], [])


def test_retries_are_paced_while_they_fail_and_all_go_once_one_succeeds():
    rig = Rig()
    rig.ask_many("bad", 5000, need=Need.SUSPECT)

    tried = len(fail_hooks(rig, 60))
    rig.carry_over()

    assert tried <= 50 + 32
    assert "no such file" in provider_status(rig.core, rig.now).stops[0].reason
    fixed = rig.now
    assert len(rig.serve()) == 5000 - tried
    assert rig.now <= fixed + 2
    assert not provider_status(rig.core, rig.now).stops


def test_a_passing_failure_gets_its_turn_behind_hopeless_ones():
    rig = Rig(concurrency=1)
    rig.ask_many("bad", 20, need=Need.SUSPECT)
    rig.ask("passing", need=Need.SUSPECT)

    assert "passing" in names(fail_hooks(rig, 60))
