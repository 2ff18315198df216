"""Drives the real state machine of each task, as its workflow does."""

from decimal import Decimal
from random import Random

from sluicegate import Status, TaskSpec
from sluicegate.admission.cost import decode
from sluicegate.admission.messages import Ask, Grant, Need, Release, Settle
from sluicegate.admission.provider import LONGEST_TERM
from sluicegate.store.job_record import Callback, PollReport
from sluicegate.store.shapes import (
    Carried,
    CheckOrder,
    Details,
    FindOrder,
    HandOver,
    Plan,
    PolicyOrder,
    Resumed,
    SubmitOrder,
    TrackOrder,
    Verdict,
)
from sluicegate.workflows.task.life import Held, Run
from sluicegate.workflows.task.machine import Machine
from sluicegate.workflows.task.states import Closed, Continuing, Finding, InLine, Polling
from sluicegate.workflows.task.steps import Activity, ContinueAsNew, CountGrant, Do, TakeBack
from tests.simulation import worker
from tests.simulation.judge import Violation
from tests.simulation.usage import ACCOUNTS, SIZES


class Task:
    """What lasts through a task's lives: its handler's traits, and its jobs at the provider."""

    def __init__(self, world, provider, tenant, name):
        random = world.random
        self.world, self.provider, self.name = world, provider, name
        self.spec = TaskSpec(
            handler=random.choice(("h", "h", "g")),
            tenant=tenant or None,
            account=random.choice((None, *ACCOUNTS)),
            priority=random.choice((0, 0, 0, 1, -5)),
            delay=random.uniform(0, 10) if random.random() < 0.1 else None,
            timeout=random.uniform(10, 40) if random.random() < 0.15 else None,
        )
        self.plan = Plan(
            provider=provider.name,
            submit_timeout=5,
            job_timeout=600,
            idempotent=random.random() < 0.4,
            can_find=random.random() < 0.4,
            max_waiting=None,
            policy=random.random() < 0.2,
        )
        if world.usage and random.random() < 0.9:
            self.plan.usage = {"tasks": Decimal(1), "pages": Decimal(random.choice(SIZES))}
            self.plan.pooled = not self.spec.account and random.random() < 0.7
        self.jobs, self.by_key, self.watchers = {}, {}, {}
        self.lives = 0
        self.begin(Carried())

    @property
    def ended(self):
        return self.life.closed

    def begin(self, carried):
        self.lives += 1
        self.life = Life(self, carried)

    def buy(self, call, at, *, resent):
        key = call.idempotency_key
        if not (self.plan.idempotent and key in self.by_key):
            random, id = self.world.random, f"job-{len(self.jobs)}"
            seconds, fails = random.uniform(0, worker.LONGEST_JOB), random.random() < 0.1
            job = self.jobs[id] = self.provider.log.job(self.name, call.account, at, seconds, fails)
            job.estimate, job.resent = int(call.estimate.get("pages", 0)), resent
            job.used = random.choice((job.estimate, job.estimate // 2))
            if self.world.usage:
                self.world.usage.bought(call, job, resent=resent)
            self.by_key[key] = worker.new_tracking(id, at)
            self._call_back(call, id, job.end)
        return self.by_key[key].model_copy()

    def _call_back(self, call, id, end):
        """Some providers do: late or twice, and now and then with the wrong job."""
        random = Random(f"{self.name} {id}")
        for _ in range(random.choice((0, 0, 1, 2))):
            callback = Callback(mark=call.mark, job_id=random.choice((id, id, None, "made-up")))
            delay = max(0, end - self.world.now + random.choice((-1, 0, 5, 25)) * random.random())
            self.world.after(delay, lambda each: self.life.call_back(each), callback)

    def job_for(self, call, job_id):
        """Only the account that a job was sent to knows it."""
        if (job := self.jobs[job_id]).account != call.account:
            raise Violation(
                "same account", f"{call.account} was asked about a job of {job.account}"
            )
        return job

    def retry(self, job):
        """Begin a new life that takes the old job back, as `retry` and a reset do."""
        self.world.counts["retries"] += 1
        job = self.watchers[job.grant].job if job.grant in self.watchers else job
        job = job.model_copy(deep=True)
        if self.world.random.random() < 0.2:
            return self.begin(Carried(earlier=job))
        failed = job.tracking and job.ending and job.ending.failed_for_good
        if job.tracking:
            job.tracking.earlier_ending, job.ending = job.ending, None
        # A second job after an unknown one is the user's choice, so it is left to tasks with none.
        buy_after = "anything" if failed or (job.unknown and not self.jobs) else "failure"
        key = job.call.idempotency_key if job.unknown else None
        return self.begin(Carried(earlier=job, buy_after=buy_after, idempotency_key=key))


class Life:
    def __init__(self, task, carried):
        world, random = task.world, task.world.random
        self.task, self.world, self.provider = task, world, task.provider
        self.closed, self.requests = False, {}
        self._seen, self._settled, self._tenant_slots = set(), set(), set()
        self._activity = self._submit = self._stint = self._alarm = self.lookups = self.polls = None
        self._start(carried)
        self.provider.lives[task.name, self.m.place.ticket.created] = self
        if random.random() < 0.2:
            world.after(random.expovariate(0.1), self.signal, "cancelled", True)
        if random.random() < 0.15:
            world.after(random.expovariate(0.2), self._pause, random.uniform(0, 8))
        if random.random() < 0.2:
            world.after(random.expovariate(0.3), self._change, random.choice((-1, 0, 2)))
        if random.random() < 0.1:
            world.after(random.expovariate(0.1), self._upgrade)
        world.after(0, self._drive)

    def _start(self, carried):
        run = Run(
            task_id=self.task.name,
            id=f"run-{self.task.lives}",
            started=self.world.now,
            inputs=(self.task.spec.request(), carried.model_dump()),
            prechecked=True,
            details=Details(),
        )
        self.machine = Machine(run, self.world.random)
        self.m = self.machine.life

    # What reaches the task.

    def signal(self, flag, value):
        setattr(self.m.inbox, flag, value)
        self._drive()

    def _pause(self, seconds):
        self.m.inbox.pause_unseen = True
        self.signal("paused", True)
        self.world.after(seconds, self.signal, "paused", False)

    def _change(self, priority):
        if self.machine.may_change(self.task.spec.handler, self.task.spec.account):
            self.signal("change", {"priority": priority})

    def _upgrade(self):
        """Start the run again with its job, as an upgrade does."""
        m, state = self.m, self.machine.state
        if not self.closed and isinstance(state, Polling | Finding):
            same_life = {
                "created": m.summary.created_at.timestamp(),
                "attempt": m.place.ticket.attempt + 1,
                "earlier": state.job.record,
                "resumed": Resumed(plan=m.plan, polls_end=state.job.polls_end),
                "cancelled": m.inbox.cancelled,
            }
            if state.job.unconfirmed:
                self.post(state.job.unconfirmed)
            self.lookups = self.polls = None
            self._start(m.carried.model_copy(update=same_life))
            self._drive()

    def finish(self, result, activity=None):
        (activity or self._activity).result = result
        self._drive()

    def call_back(self, callback):
        self.m.inbox.callbacks.append(callback)
        self._drive()

    def late_report(self, report):
        held = self.machine.state.job
        job = held.record if isinstance(held, Held) else None
        if not self.closed:
            self.m.inbox.late_reports[report.settle.grant] = report
            self._drive()
        elif job and job.unknown and (watcher := self.task.watchers.get(job.grant)):
            watcher.learn(job.after_end(report))

    def receive(self, notice):
        if isinstance(notice, Grant):
            if notice.id in self._seen:
                return
            self._seen.add(notice.id)
            if self.world.usage:
                self.world.usage.granted(self.provider.name, notice)
            self.provider.last_use = max(self.provider.last_use, notice.term.not_before)
            if self.closed:  # so the delivery fails, and the grant is reconciled
                self.post(Settle(notice.id), Release(notice.id))
            self.m.place.granted(notice, self.provider.name)
        else:
            self.m.place.refused(notice)
        self._drive()

    # What leaves it.

    def post(self, *messages):
        """Send messages, and note what the task no longer has in hand."""
        provider, usage = self.provider, self.world.usage
        for message in messages:
            if isinstance(message, Settle):
                provider.tokens.pop(message.grant, None)
                if usage and message.made_no_job and message.grant not in self._settled:
                    usage.used(message.grant, {})
                self._settled.add(message.grant)
                if message.at is None and (request := self.requests.get(message.grant)):
                    request.counted_by = self.world.now + worker.LONGEST_DELAY + LONGEST_TERM
            elif isinstance(message, Release):
                if usage and message.used:
                    usage.used(message.used.grant, message.used.amounts)
                if message.job:
                    provider.holding.pop(message.grant, None)
                if message.tenant and message.grant in self._tenant_slots:
                    self._tenant_slots.remove(message.grant)
                    self.world.active[self.task.spec.tenant] -= 1
        provider.post(*messages)

    def _drive(self):
        world = self.world
        while not self.closed:
            m, machine, before = self.m, self.machine, self.machine.state
            m.inbox.now = world.now
            m.inbox.history_is_long = m.place.ticket.attempt > m.carried.attempt + 1
            if (steps := machine.advance()) is not None:
                world.counts[type(before).__name__, type(machine.state).__name__] += 1
                for step in steps:
                    self._take(step)
                if isinstance(machine.state, Closed) and machine.state.ending:
                    self._close(machine.state.job)
                self._note_status(machine)
            elif m.place.has_mail:
                self._take(Do.FLUSH)
            else:
                if (alarm := machine.state.wake_at(m)) and alarm != self._alarm:
                    self._alarm = alarm
                    world.after(alarm - world.now + 1e-6, self._drive)
                return

    def _take(self, step):
        m, task, random = self.m, self.task, self.world.random
        if isinstance(step, Activity):
            self._activity, step = step, step.order
        match step:
            case Do.FLUSH:
                self.post(*m.place.take_mail()[1])
                if isinstance(self.machine.state, Continuing) and random.random() < 0.1:
                    m.inbox.cancelled = True  # a cancel that comes while the mail is on its way
            case CheckOrder():
                self._check(step)
            case CountGrant(grant) if grant.entry.lane.need is not Need.RESEND:
                self.provider.holding[grant.id] = m.summary.account or ""
                self.provider.tenant_of[grant.id] = task.spec.tenant
                self._tenant_slots.add(grant.id)
                self.world.active[task.spec.tenant] += 1
            case PolicyOrder():
                ruling = worker.ruling(self.world)
                self.world.after(random.uniform(0, 3), self.finish, ruling, self._activity)
            case SubmitOrder():
                cost = decode(step.grant.entry.ticket.cost)
                self.provider.tokens[step.grant.id] = step.job.call.account, cost
                self._submit = worker.Submit(self, step)
            case Do.STOP_SUBMIT:
                self._submit.withdrawn = True
            case FindOrder():
                self.lookups = step
                worker.find(self, step)
            case Do.STOP_ACTIVITY:
                self.lookups = self.polls = None
            case TrackOrder():
                self.polls = step
                worker.poll(self, step)
            case TakeBack(grant) if grant in task.watchers:
                task.watchers[grant].dismiss()
            case HandOver(replace=True):
                pass  # this provider cannot cancel, so the job's watcher goes on as it is
            case HandOver(job=job) if job.grant in task.watchers:
                task.watchers[job.grant].learn(job)
            case HandOver(job=job):
                task.watchers[job.grant] = worker.Watcher(self, job)
            case ContinueAsNew(request, carried):
                task.spec = TaskSpec(**request)
                self._start(carried)

    def _close(self, job):
        task, random, self.closed = self.task, self.world.random, True
        if job and task.lives < 4 and random.random() < (0.1 if job.record.ending else 0.6):
            self.world.after(random.uniform(0.1, 8), task.retry, job.record)

    def _check(self, order):
        random, plan, check = self.world.random, self.task.plan, self._activity
        verdict = Verdict(announce=[], plan=plan)
        if order.plan:
            check.result = verdict
            return
        if random.random() < 0.03:
            verdict = Verdict(announce=[], problem="the handler refuses it")
        if not order.opening:
            self.world.after(random.uniform(0, 20), self.finish, verdict, check)
            return
        check.result = verdict
        if random.random() < 0.2:
            check.result = Verdict(announce=[])
        elif order.entry and verdict.plan and not plan.policy:
            # Unless the job is polled, a workflow task that failed may still have asked.
            self.post(Ask(plan.complete(order.entry)))
        if order.failed and check.result.plan and random.random() < 0.8:
            job = self.task.job_for(order.failed.call, order.failed.tracking.job_id)
            verdict.polled = PollReport(
                tracking=order.failed.tracking, ending=worker.ending_of(job)
            )

    def _note_status(self, machine):
        """Keep the provider's view of who waits, and of how long the task counts for its tenant."""
        m = machine.life
        self.provider.waiting.pop(self.task.name, None)
        if isinstance(machine.state, InLine):
            self.provider.waiting[self.task.name] = m.place.entry
        active = m.summary.status is not Status.PENDING_SUBMIT and not m.summary.status.final
        if active and not self._stint:
            self._stint = self.provider.log.open_stint(self.task.spec.tenant, self.world.now)
        elif self._stint and not active:
            self._stint.end, self._stint = self.world.now, None
