"""The simulation passes, and names each promise whose mechanism is taken away."""

import pytest

from sluicegate.admission import ledger, provider
from sluicegate.admission.loans import Loans
from sluicegate.admission.messages import Outcome, Release, Settle
from sluicegate.admission.provider import Admission
from sluicegate.admission.rate import Sends
from sluicegate.store.job_record import Checkpoint, SubmitReport
from sluicegate.workflows.task import actions
from sluicegate.workflows.task.place import Place
from sluicegate.workflows.task.transitions import TABLE
from tests.simulation.episode import simulate
from tests.simulation.judge import Violation
from tests.simulation.task import name_of


def test_every_promise_holds_on_an_unruly_network():
    counts = simulate(100_000, seed=1)

    for happening in (
        "pages rewritten",
        "quiet moments",
        "renewals",
        "states carried over",
        "retries",
        *(f"submits {outcome}" for outcome in Outcome if outcome is not Outcome.UNUSED),
    ):
        assert counts[happening], f"the run had no {happening}"
    rows = {name_of(state, row) for state in TABLE for row in TABLE[state]}
    assert rows - counts.keys() == {
        # These need a real workflow's timing. tests/faults and tests/task have them.
        "CLOSING on job_learnt",
        "RESTARTING on cancelled",
        "RESTARTING on returned",
    }


def _after_deciding(effect, decide=Admission.decide):
    def broken(self, now):
        decide(self, now)
        effect(self)

    return broken


def _a_bit_more(self, account, limit=Admission.account_limit):
    return limit(self, account) and limit(self, account) + 1


def _count_at_grant_time(self, holder, at, now, spend=Admission._spend_token):
    spend(self, holder, holder.term.not_before - 0.5, now)


def _never_sent(cls, grant, heartbeat, *, sending):
    return SubmitReport(settle=Settle(grant, Outcome.UNREACHABLE, sent=bool(heartbeat)))


def _free_the_slot_too(m, hand_over=actions._hand_over):
    m.place.mail.append(Release(m.job.grant))
    hand_over(m)


BREAKAGES = [
    ("rate", Sends, "earliest", lambda self, rate, out: 0),
    ("rate", Admission, "_spend_token", _count_at_grant_time),
    ("account concurrency", Admission, "account_limit", _a_bit_more),
    ("provider concurrency", provider, "_exceeds", lambda count, limit: False),
    ("tenant quota", ledger, "_room", lambda use, quota: quota),
    ("pause", Admission, "pause", lambda self, now: None),
    ("pause", Admission, "quiet_in", lambda self, now: 0),
    ("one job per task", Checkpoint, "report_for", classmethod(_never_sent)),
    ("concurrency", actions, "_hand_over", _free_the_slot_too),
    ("idle capacity", Place, "_strays", lambda self: []),
    (
        "idle capacity",
        Admission,
        "_reconsider",
        lambda self, t: self.loans.state.changed.update({t: None}),
    ),
    ("idle capacity", Admission, "decide", _after_deciding(lambda a: setattr(a, "wake_at", None))),
    ("idle capacity", Loans, "return_credit", lambda self: self.state.credit.clear()),
    ("leak", Admission, "_forget_if_done", lambda self, grant, holder: None),
]


@pytest.mark.parametrize(
    ("promise", "owner", "name", "broken"),
    BREAKAGES,
    ids=[f"{promise}, {name}" for promise, _, name, _ in BREAKAGES],
)
def test_a_broken_mechanism_is_named(monkeypatch, promise, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)

    with pytest.raises(Violation) as caught:
        simulate(100_000, seed=1)

    assert caught.value.promise.endswith(promise)


def test_a_seed_repeats_its_run():
    assert simulate(2000, seed=7) == simulate(2000, seed=7) != simulate(2000, seed=8)
