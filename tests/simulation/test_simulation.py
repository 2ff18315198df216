"""The simulation passes, and names each promise whose mechanism is taken away."""

import pytest

from sluicegate.admission import ledger
from sluicegate.admission.holders import Holders
from sluicegate.admission.journal import Book
from sluicegate.admission.limits import InForce
from sluicegate.admission.loans import Loans
from sluicegate.admission.messages import Outcome, Settle
from sluicegate.admission.meters import Meters
from sluicegate.admission.parking import Parking
from sluicegate.admission.provider import Admission
from sluicegate.admission.rate import Sends
from sluicegate.admission.spending import Spending
from sluicegate.admission.state import AdmissionState
from sluicegate.admission.tenant_budgets import TenantBudgets
from sluicegate.store.job_record import Checkpoint, JobRecord, SubmitReport
from sluicegate.workflows.task.life import Life
from tests.simulation.episode import simulate
from tests.simulation.judge import Violation
from tests.task.test_manual import state_names


@pytest.mark.slow
def test_every_promise_holds_on_an_unruly_network():
    counts = simulate(150_000, seed=1)

    for happening in (
        "pages rewritten",
        "quiet moments",
        "renewals",
        "states carried over",
        "retries",
        *(f"submits {outcome}" for outcome in Outcome if outcome is not Outcome.UNUSED),
    ):
        assert counts[happening], f"the run had no {happening}"
    steps = {step for step in counts if isinstance(step, tuple)}
    # A reset needs a real workflow. The tests on Temporal have it.
    assert {name for step in steps for name in step} == set(state_names()) - {"Restarting"}
    assert steps >= {
        ("CutOff", "Confirming"),
        ("CutOff", "Finding"),
        ("CutOff", "HandedOver"),
        ("Finding", "Confirming"),
        ("Finding", "Ready"),
        ("TakenBack", "Finding"),
        ("TakenBack", "Ready"),
        ("Checking", "Polling"),
        ("Continuing", "Closing"),
        ("NoWorker", "Continuing"),
        ("Polling", "HandedOver"),
    }


def _after_deciding(effect, decide=Admission.decide):
    def broken(self, now):
        decide(self, now)
        effect(self)

    return broken


def _one_more_at(owners, opens=Meters.opens):
    def broken(self, rule, amount, at):
        spare = rule.limit.span is None and rule.owner in owners
        return opens(self, rule, amount - spare, at)

    return broken


def _only_tasks(self, account, handler, cost, sign, take=Meters.take_token):
    take(self, account, handler, {"tasks": cost["tasks"]}, sign)


def _count_at_grant_time(self, holder, at, now, *_, spend=Holders.spend_token):
    spend(self, holder, holder.term.not_before - 0.5, now)


def _never_sent(cls, grant, heartbeat, *, sending):
    return SubmitReport(settle=Settle(grant, Outcome.UNREACHABLE, sent=bool(heartbeat)))


def _one_more_slot(self, tenant, terms=ledger.Ledger.terms):
    given = terms(self, tenant)
    return given._replace(quota=given.quota + 1) if given.quota else given


def _without_reservations(self, tenant, terms, quarter):
    return [self.spending.balance(tenant, budget, None, quarter) for budget in terms.budget]


def _forget_the_month(self, quarter):
    self.periods = {name: each for name, each in self.periods.items() if "month" not in name}


def _with_any_account(self, earlier=None, take=Life.take_grant):
    grant, job = take(self, earlier)
    job.call.account = "a" if earlier and self.plan.pooled else job.call.account
    return grant, job


def _unless_unknown(self, used=JobRecord.used.fget):
    return self.call.used({}) if self.unknown else used(self)


def _never_reported(self, tenant, quarter, cost, sign, reserve=Loans.reserve):
    if sign > 0 or cost.get("pages") != 1:
        reserve(self, tenant, quarter, cost, sign)


def _twice_if_sent_twice(self, batch, add=Book.add):
    self.batches[batch.epoch] = batch.number - 1
    add(self, batch)


BREAKAGES = [
    ("weighted window", Meters, "fill_windows", lambda self, account, handler, cost, at: None),
    ("weighted window", Meters, "take_token", _only_tasks),
    ("provider budget", Meters, "reserve", lambda self, account, quarter, cost, sign=1: None),
    ("tenant budget", TenantBudgets, "balances", _without_reservations),
    ("returned", JobRecord, "used", property(_unless_unknown)),
    ("count", Spending, "forget_before", _forget_the_month),
    ("count", Spending, "note", lambda self, name, quarter, cost, epoch, number: None),
    (("journal", "count"), Book, "add", _twice_if_sent_twice),
    ("reservation", Loans, "reserve", _never_reported),
    ("pool", InForce, "choices", lambda self, account: (account.strip("*"),)),
    ("same account", Life, "take_grant", _with_any_account),
    ("idle capacity", Parking, "free_from_provider", lambda self: []),
    ("rate", Sends, "earliest", lambda self, rate, out, amount=1: 0),
    ("rate", Holders, "spend_token", _count_at_grant_time),
    ("account concurrency", Meters, "opens", _one_more_at(("a", "b"))),
    ("provider concurrency", Meters, "opens", _one_more_at([""])),
    ("tenant quota", ledger.Ledger, "terms", _one_more_slot),
    ("pause", AdmissionState, "pause", lambda self, now: None),
    ("pause", Admission, "quiet_in", lambda self, now: 0),
    ("one job per task", Checkpoint, "report_for", classmethod(_never_sent)),
    ("idle capacity", Admission, "decide", _after_deciding(lambda a: setattr(a, "wake_at", None))),
    (
        ("idle capacity", "leak"),
        Loans,
        "return_credit",
        lambda self: self.state.credit.clear() or [],
    ),
    ("leak", Holders, "forget_if_done", lambda self, grant, holder: None),
]
ALSO_SPOIL_USAGE = {"earliest", "spend_token", "report_for", "decide"}
"""Where usage is counted, these break a promise about that first."""


@pytest.mark.parametrize(
    ("promise", "owner", "name", "broken"),
    BREAKAGES,
    ids=[f"{promise}, {name}" for promise, _, name, _ in BREAKAGES],
)
@pytest.mark.slow
def test_a_broken_mechanism_is_named(monkeypatch, promise, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    metered = 0 if name in ALSO_SPOIL_USAGE else 0.8  # The rarest faults are those of budgets.

    with pytest.raises(Violation) as caught:
        simulate(200_000, seed=1, metered=metered)

    assert caught.value.promise.endswith(promise)


@pytest.mark.slow
def test_a_seed_repeats_its_run():
    assert simulate(2000, seed=7) == simulate(2000, seed=7) != simulate(2000, seed=8)
