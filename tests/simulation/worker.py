"""Stands in for a task's activities and for its job workflow, which all do I/O."""

from dataclasses import replace
from decimal import Decimal

from sluicegate import Status, TaskError
from sluicegate.admission.messages import Outcome, Release, Sent, Settle
from sluicegate.store.job_record import Ending, NoReport, PollReport, Ruling, SubmitReport, Tracking

LONGEST_DELAY = 3.0
LONGEST_JOB = 5.0
MARGIN = 0.05
"""The longest that a request takes to arrive."""
FAILURES = (
    Outcome.THROTTLED,
    Outcome.ACCOUNT_REJECTED,
    Outcome.SERVER_ERROR,
    Outcome.UNREACHABLE,
    Outcome.NOT_SENT,
    Outcome.UNKNOWN,
)


class Submit:
    def __init__(self, life, order):
        self.life, self.order, self.grant = life, order, order.grant.id
        self.world, self.provider, self.random = life.world, life.provider, life.world.random
        self.withdrawn = False
        late = self.random.random() < self.world.lateness
        self.world.after(self.random.uniform(0, 4 if late else 0.02), self._guard, order.grant.term)
        if late:
            self.world.after(2, life.signal, "slow", True)

    def _guard(self, term):
        world = self.world
        if term is None or self.withdrawn:
            return self.life.finish(SubmitReport(settle=Settle(self.grant)))
        self.provider.last_use = max(self.provider.last_use, term.not_before)
        if world.now > term.not_after:
            world.counts["renewals"] += 1
            world.in_flight += 1
            return world.after(self.random.uniform(0, 0.1), self._renew)
        if world.now < term.not_before:
            return world.after(term.not_before - world.now + 1e-6, self._guard, term)
        if self.random.random() < world.failures / 10:  # the worker dies before its checkpoint
            return world.after(15, self.life.finish, NoReport([]))
        return self._send()

    def _renew(self):
        self.world.in_flight -= 1
        term = self.provider.renew(self.grant)
        if term:
            self.provider.last_use = max(self.provider.last_use, term.not_before)
        self.world.after(self.random.uniform(0, 0.1), self._guard, term)

    def _send(self):
        world, random, life = self.world, self.random, self.life
        outcome = random.choice(FAILURES) if random.random() < world.failures else Outcome.ANSWERED
        world.counts[f"submits {outcome}"] += 1
        if outcome in (Outcome.UNREACHABLE, Outcome.NOT_SENT):
            return life.finish(SubmitReport(settle=Settle(self.grant, outcome)))
        arrival = world.now + random.uniform(0, MARGIN)
        seconds = MARGIN + random.choice((0, 0.01, 0.3, 2))
        life.requests[self.grant] = self.provider.log.request(
            world.now, arrival, world.now + seconds, *self.provider.tokens[self.grant]
        )
        tracking, record = None, self.order.job
        if outcome is Outcome.ANSWERED or (outcome is Outcome.UNKNOWN and random.random() < 0.5):
            tracking = life.task.buy(record.call, arrival, resent=record.attempt != record.grant)
        if random.random() < 0.5:
            world.after(MARGIN, self.provider.post, Sent(self.grant, world.now + MARGIN))
        at = world.now + seconds if random.random() > 0.03 else None  # it lost track of the time
        retry_after = random.choice((None, 3)) if outcome is Outcome.THROTTLED else None
        report = SubmitReport(
            settle=Settle(self.grant, outcome, True, at, seconds, retry_after),
            tracking=tracking if outcome is Outcome.ANSWERED else None,
        )
        if random.random() > world.failures / 3:
            return world.after(seconds, self._answered, report)
        # The worker is cut off. It may have saved the job's id, and may come back with its report.
        saved = report.tracking if random.random() < 0.3 else None
        world.after(15, life.finish, NoReport([{"tracking": saved}]))
        if saved:
            world.after(15, life.post, replace(report.settle, at=None))  # as the audit does
        elif random.random() < 0.5:
            world.after(random.uniform(15, 35), life.late_report, report)
        return None

    def _answered(self, report):
        if report.tracking:
            self.life.post(report.settle)
            job = self.life.task.jobs[report.tracking.job_id]
            if job.end <= self.world.now:
                report.ending, report.released = ending_of(job), True
                record = self.order.job
                self.life.post(release(record.grant, record.call, report.ending))
        self.life.finish(report)


def find(life, order):
    """Look-ups find a job if there is one, unless they all fail."""
    world, job = life.world, order.job

    def answer(report):
        if life.lookups is order:
            life.finish(report)

    if order.named:
        own = life.task.by_key.get(job.call.idempotency_key)
        shown = own.model_copy() if own and own.job_id == order.named else None
        settle = Settle(job.grant, Outcome.UNUSED if shown else Outcome.UNKNOWN)
        return world.after(1, answer, SubmitReport(settle=settle, tracking=shown))
    if world.random.random() < 0.4:
        return world.after(60, answer, NoReport(None))
    found = life.task.by_key.get(job.call.idempotency_key)
    seconds = 1 if found else max(0, job.answer_by - world.now) + 3
    outcome = Outcome.UNUSED if found or order.believe_none else Outcome.UNKNOWN
    report = SubmitReport(settle=Settle(job.grant, outcome), tracking=found and found.model_copy())
    return world.after(seconds, answer, report)


def poll(life, order):
    world, job = life.world, life.task.job_for(order.call, order.tracking.job_id)
    end = max(world.now, min(job.end, order.deadline))
    report = PollReport(tracking=order.tracking.model_copy(update={"running": True}))

    def finish(result):
        if life.polls is order:  # or else a callback has replaced this activity
            life.finish(result)

    if world.random.random() < 0.02:  # no worker takes it, so it times out
        return world.after(max(0, min(order.deadline - world.now, 60)), finish, NoReport([]))
    if order.report_news and not order.tracking.running and end > world.now + 1:
        return world.after(1, finish, report)

    def last_poll():
        report.overdue = job.end > end
        if not report.overdue and not life.closed:
            report.ending, report.released = ending_of(job), world.random.random() < 0.9
            if report.released:
                life.post(release(order.grant, order.call, report.ending))
        finish(report)

    return world.after(end - world.now, last_poll)


def ruling(world):
    error = TaskError(code="policy", message="as the seed had it")
    rulings = Ruling(), Ruling(error=error, wait=4), Ruling(error=error)
    return world.random.choices(rulings, (10, 4, 1))[0]


def ending_of(job):
    ending = Ending(status=Status.SUCCEEDED)
    if job.fails:
        ending = Ending.because(Status.FAILED, "job_failed", "as the seed had it")
    if job.used != job.estimate:
        ending.usage = {"tasks": Decimal(1), "pages": Decimal(job.used)}
    return ending


def release(grant, call, ending):
    return Release(grant, tenant=False, used=call.used(call.usage(ending)))


def new_tracking(job_id, at):
    return Tracking(job_id=job_id, submitted=at)


class Watcher:
    """Holds the slot of a job that has outlived its task."""

    def __init__(self, life, job):
        self.life, self.job, self.over = life, job, False
        self.learn(job)

    def learn(self, job):
        world, self.job = self.life.world, job
        if job.tracking:
            seconds = max(0, self.life.task.jobs[job.tracking.job_id].end - world.now)
        else:
            seconds = 0 if job.ending else job.unknown_hold
        world.after(seconds, self._time_up, job)

    def dismiss(self):
        if not self.over:
            self.over = True
            self.life.post(Release(self.job.grant, tenant=False, used=self.job.used))

    def _time_up(self, job):
        if job is self.job:
            self.dismiss()
