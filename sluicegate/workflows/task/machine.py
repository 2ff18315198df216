"""A task's life and its present state, as the driver sees them."""

from random import Random

from sluicegate.workflows.task.life import Earlier, Held, Job, Life, Run
from sluicegate.workflows.task.states import Closed, New, Restarting, State
from sluicegate.workflows.task.steps import Step


class Machine:
    def __init__(self, run: Run, random: Random) -> None:
        self.life = life = Life(run, random)
        record, resumed = life.carried.earlier, life.carried.resumed
        job: Job = Earlier(record) if record else None
        if record and resumed:
            job = Held(record, sends=1, polls_end=resumed.polls_end)
            life.place.has_taken(record.grant, record.attempt, provider=record.call.provider)
        self.state: State = New(job)

    def advance(self) -> list[Step] | None:
        """Go on to the next state, and return the steps to take first. None if the task waits."""
        life = self.life
        state: State | None = self.state
        if life.inbox.reset:
            state = Restarting.begin(life)
        elif not life.drop_spare_job(self.state.job):
            state = self.state.next(life)
        if state is None:
            return None
        self.state, steps, life.steps = state, life.steps, []
        return steps

    def may_change(self, handler: str, account: str | None) -> bool:
        """Whether the task has this handler and account, and certainly waits with no job."""
        life = self.life
        has = life.spec.model_copy(update=life.inbox.change)
        leaving = isinstance(self.state, Restarting | Closed) or life.summary.status.final
        may_have_job = self.state.job or life.turned_up or life.carried.key_in_doubt
        same = (has.handler, has.account) == (handler, account)
        return same and not (life.problem or may_have_job or leaving or life.inbox.reset)
