"""What a scenario plays on: a deployment of its own, whose provider and delays it directs.

Every version must be able to record itself, so this uses only the public API, `sluicegate.store`
and the names that Temporal stores.
"""

import asyncio
import uuid
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress

import temporalio.client
import temporalio.worker
from pydantic import BaseModel
from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.service import RPCError, RPCStatusCode

from sluicegate import (
    Client,
    Config,
    Failed,
    Handler,
    InvalidTask,
    Running,
    Submitted,
    Succeeded,
    Unavailable,
    Worker,
)
from sluicegate.store.jobs import find_job
from sluicegate.store.missing import describe, unless_missing
from sluicegate.testing import until

PATIENCE = 180


class Gate:
    """Whoever comes to it waits until the scenario opens it."""

    def __init__(self):
        self.reached, self._opened = asyncio.Event(), asyncio.Event()

    def open(self):
        self._opened.set()

    async def pass_through(self):
        self.reached.set()
        await self._opened.wait()


class NoParams(BaseModel):
    pass


class Scripted(Handler[NoParams]):
    """Takes a task's steps in turn: a gate to wait at, an error to raise or an answer to give."""

    provider = "acme"
    poll_interval = "200ms"
    submit_timeout = "2s"

    def __init__(self, key):
        self.key = key
        self.steps = defaultdict(list)
        self.lasting = set()
        """The tasks whose jobs run on when their steps are used up. Any other job succeeds."""
        self.cancellable = True
        self.accepts = True

    def check(self, params):
        if not self.accepts:
            raise InvalidTask("this worker does not accept the parameters")

    async def prepare(self, params, ctx):
        return await self._next("prepare", ctx) or params

    async def submit(self, params, ctx):
        self.callback_url = ctx.callback_url
        return await self._next("submit", ctx) or Submitted(f"job-{ctx.task_id}")

    async def poll(self, job, ctx):
        answer = await self._next("poll", ctx)
        return answer or (Running() if ctx.task_id in self.lasting else Succeeded({"job": job.id}))

    async def cancel(self, job, ctx):
        if self.cancellable:
            self.steps["poll", ctx.task_id] = [Failed("the job was cancelled")]

    async def _next(self, call, ctx):
        steps = self.steps[call, ctx.task_id]
        while steps:
            step = steps.pop(0)
            if isinstance(step, Exception):
                raise step
            if not isinstance(step, Gate):
                return step
            await step.pass_through()
        return None


class Findable(Scripted):
    """A look-up finds no job once the task's steps are used up."""

    find_wait = "1s"

    async def find(self, params, ctx):
        return await self._next("find", ctx)


class Direct(Scripted):
    """Answers in one request, and has no job to poll."""

    poll = Handler.poll
    submit_timeout = "2min"


class Network(temporalio.client.Interceptor, temporalio.worker.Interceptor):
    """Delays what a worker does for a workflow. The timeouts that follow are the server's own."""

    def __init__(self):
        self.cuts = {}
        """By workflow id. Until the gate opens, heartbeats are lost and answers wait."""
        self.holds = {}
        """By workflow id and activity name. The activity starts once the gate opens."""
        self.loses_marks = False
        """Whether a cut also loses the heartbeat that a submit sends just before its request."""
        self.loses_jobs = True
        """Whether it loses the heartbeat in which a submit saves its job's id."""

    def cut(self):
        return self.cuts.get(activity.info().workflow_id)

    def intercept_client(self, next):
        network = self

        class Calls(temporalio.client.OutboundInterceptor):
            async def heartbeat_async_activity(self, input):
                has_job = any(getattr(each, "tracking", None) for each in input.details)
                if has_job and network.loses_jobs and network.cut():
                    raise RPCError("cut off", RPCStatusCode.UNAVAILABLE, b"")
                if not (network.loses_marks and network.cut()):
                    await super().heartbeat_async_activity(input)

            async def complete_async_activity(self, input):
                if gate := network.cut():
                    await gate.pass_through()
                await super().complete_async_activity(input)

        return Calls(next)

    def intercept_activity(self, next):
        network = self

        class Heartbeats(temporalio.worker.ActivityOutboundInterceptor):
            def heartbeat(self, *details):
                if not network.cut():
                    super().heartbeat(*details)

        class Activities(temporalio.worker.ActivityInboundInterceptor):
            def init(self, outbound):
                super().init(Heartbeats(outbound))

            async def execute_activity(self, input):
                info = activity.info()
                if gate := network.holds.get((info.workflow_id, info.activity_type)):
                    await gate.pass_through()
                return await super().execute_activity(input)

        return Activities(next)


class Stage:
    def __init__(self, address, queue):
        self.address, self.queue = address, queue
        self.work, self.other = Scripted("work"), Scripted("other")
        self.network = Network()
        self.settings = {}
        """Keys for the top of the configuration, from the next `configure` on."""
        self._gates, self._calls = [], []
        self._worker = AsyncExitStack()
        self._tables = {}

    async def __aenter__(self):
        await self.configure()
        return self

    async def __aexit__(self, *_):
        for call in self._calls:
            call.cancel()
        for gate in self._gates:
            gate.open()
        await self.stop()

    # The deployment.

    async def configure(self, tenants=None, on_final=None, public_url=None, **limits):
        self._tables = {"providers": {"acme": limits}, "tenants": tenants or {}}
        self._tables |= {"task_queue": self.queue, "on_final": on_final}
        self._tables |= {"public_url": public_url} if public_url else {}
        self._tables |= self.settings
        self.client = await self._connect([self.work, self.other])
        self.temporal = self.client.temporal

    async def serve(self, *handlers):
        """Replace the worker. Unless told otherwise, the new one has only the handler `work`."""
        await self.stop()
        await self._worker.enter_async_context(Worker(await self._connect(handlers or [self.work])))

    async def start(self, *handlers, **settings):
        await self.configure(**settings)
        await self.serve(*handlers)

    async def stop(self):
        await self._worker.aclose()

    async def _connect(self, handlers):
        # The default identity would put the machine's name into every history.
        temporal = await temporalio.client.Client.connect(
            self.address, identity="recorder", interceptors=[self.network]
        )
        return Client(temporal, Config.parse(self._tables), handlers=handlers)

    def handle(self, name):
        return self.temporal.get_workflow_handle(f"{self.queue}/{name}")

    def workflow(self, task):
        return self.handle(f"task/{task.id}")

    async def pause(self, **options):
        await self.client.pause("acme", by="recorder", **options)

    async def tell(self, *messages):
        await self.handle("admission/acme").signal("receive", list(messages))

    async def end_run(self, *names):
        """Have workflows pack their states, as the inputs of their next runs."""
        for handle in map(self.handle, names or ("admission/acme", "ledger")):
            before = (await handle.describe()).run_id
            await handle.signal("end_run")

            async def continued(handle=handle, before=before):
                return (await handle.describe()).run_id != before

            await self.until(continued)

    async def delete(self, *names):
        """Delete the current runs, while no worker is there to bring them back."""
        for handle in map(self.handle, names):
            await self.client.deployment.delete(handle.id, (await handle.describe()).run_id)

        async def gone():
            return not any([await describe(self.handle(name)) for name in names])

        await self.until(gone)

    # Directing.

    def gate(self):
        self._gates.append(Gate())
        return self._gates[-1]

    def cut_off(self, id):
        gate = self.network.cuts[f"{self.queue}/task/{id}"] = self.gate()
        return gate

    def reconnect(self, id):
        self.network.cuts.pop(f"{self.queue}/task/{id}").open()

    def hold(self, id, activity_name):
        gate = self.gate()
        self.network.holds[f"{self.queue}/task/{id}", f"sluicegate.{activity_name}"] = gate
        return gate

    async def submit(self, id="x", *, lasts=False, **options):
        """The options named after the handler's calls give the steps that each takes."""
        for call in ("prepare", "submit", "poll", "find"):
            self.work.steps[call, id] = list(options.pop(call, ()))
        if lasts:
            self.work.lasting.add(id)
        return await self.client.submit(options.pop("handler", "work"), {}, id=id, **options)

    async def running(self, id="x", **options):
        task = await self.submit(id, lasts=True, **options)
        await self.reaches(task, "RUNNING")
        return task

    async def in_line(self, id="x", **options):
        task = await self.submit(id, **options)
        await self.waits(task, "in_line")
        return task

    def finish(self, task):
        self.work.lasting.discard(task.id)

    async def start_plainly(self, id, *args):
        """Start a task as a client without Sluicegate would."""
        await self.temporal.start_workflow(
            "SluicegateTask", args=args, id=f"{self.queue}/task/{id}", task_queue=self.queue
        )
        return self.client.task(id)

    async def entry(self, task, attempt=0, earlier_by=0):
        """The place in line of a task without a tenant, an account, a priority or a delay."""
        record = await task.get()
        created = round(record.created_at.timestamp() * 1000) - earlier_by
        return [["", "", record.handler, "submit"], [0, created, created, task.id, attempt]]

    async def grant(self, task, id, **entry):
        """Signal a grant that admission has forgotten, as a repeated delivery does."""
        grant = {"id": id, "entry": await self.entry(task, **entry), "term": [0, 0]}
        await self.workflow(task).signal("grant", args=[grant | {"unknown_hold": 1}, "acme"])

    async def refuse(self, task):
        """Signal what admission says to a task when megabytes of others are waiting."""
        refusal = {"ticket": (await self.entry(task))[1], "reason": "the line has no room"}
        await self.workflow(task).signal("refusal", refusal | {"ask_again": True})

    async def name_job(self, task, job_id):
        """Signal what a client passes on when a provider's callback names a job."""
        mark = (await self.job_record(task)).call.mark
        await self.workflow(task).signal("callback", {"mark": mark, "job_id": job_id})

    async def job_record(self, task):
        return await find_job(self.client.deployment, await self.workflow(task).describe())

    def begin(self, call):
        """Make a call that is still waiting when the scenario is recorded."""
        self._calls.append(asyncio.create_task(call))

    async def reset(self, handle, event):
        run = WorkflowExecution(workflow_id=handle.id, run_id=(await handle.describe()).run_id)
        await self.temporal.workflow_service.reset_workflow_execution(
            ResetWorkflowExecutionRequest(
                namespace=self.temporal.namespace,
                workflow_execution=run,
                workflow_task_finish_event_id=event,
                reason="recording",
                request_id=str(uuid.uuid4()),
            )
        )

    # Waiting.

    async def until(self, condition):
        return await until(condition, timeout=PATIENCE, interval=0.2)

    async def reaches(self, task, status):
        async def reached():
            return (await task.get()).status == status

        await self.until(reached)

    async def ends(self, task, status="SUCCEEDED", code=None):
        record = await task.wait()
        assert record.status == status, record
        assert code is None or record.error.code == code, record
        return record

    async def held_by(self, task, reason):
        """Wait until admission names this as what is in the task's way."""

        async def said():
            with suppress(Unavailable):
                return (await self.client.why(task.id)).reason == reason

        await self.until(said)

    async def starts(self, task, activity_name):
        async def scheduled():
            events = await self.so_far(self.workflow(task), "activity_task_scheduled")
            kinds = (each.activity_task_scheduled_event_attributes.activity_type for each in events)
            return any(kind.name == f"sluicegate.{activity_name}" for kind in kinds)

        await self.until(scheduled)

    async def waits(self, task, reason):
        """Wait for the task's own account, which is `in_line` whichever limit is in its way."""

        async def said():
            waiting = await self.workflow(task).query("waiting")
            return waiting["reason"] == reason and (reason != "in_line" or waiting["entry"])

        await self.until(said)

    async def so_far(self, handle, kind):
        events = (await handle.fetch_history()).events
        return [event for event in events if event.HasField(f"{kind}_event_attributes")]

    async def events(self, handle, kind, times=1):
        """Wait until the current run has so many events of this kind, and return them all."""

        async def found():
            matching = await self.so_far(handle, kind)
            return len(matching) >= times and matching

        return await self.until(found)

    async def sees(self, task, kind, times=1):
        return await self.events(self.workflow(task), kind, times)

    async def hears(self, task, name):
        async def heard():
            signals = await self.so_far(self.workflow(task), "workflow_execution_signaled")
            details = (each.workflow_execution_signaled_event_attributes for each in signals)
            return any(each.signal_name == name for each in details)

        await self.until(heard)

    async def newest(self, kind):
        """The newest workflow of a type, such as "Job", once it has run."""

        async def started():
            return [run for run in await self._runs() if run.workflow_type == f"Sluicegate{kind}"]

        handle = self.temporal.get_workflow_handle((await self.until(started))[-1].id)
        await self.events(handle, "workflow_task_completed")
        return handle

    async def job(self):
        return await self.newest("Job")

    async def settles(self, **expected):
        async def matches():
            with suppress(Unavailable):  # as during a rebuild
                providers = {each.name: each for each in (await self.client.status()).providers}
                status = providers.get("acme")
                return status and all(getattr(status, k) == v for k, v in expected.items())

        await self.until(matches)

    async def counts(self, used, reserved=0):
        """Wait until the budgets of the provider and of all named tenants show these amounts."""

        async def matches():
            with suppress(Unavailable):
                status = await self.client.status()
                owners = [*status.providers, *(t for t in status.tenants if t.name != "*")]
                budgets = [each for o in owners for each in o.limits if each.kind == "budget"]
                return {(each.used, each.reserved) for each in budgets} == {(used, reserved)}

        await self.until(matches)

    # The recording.

    async def _runs(self):
        runs = self.temporal.list_workflows(f"WorkflowId STARTS_WITH '{self.queue}/'")
        return sorted([run async for run in runs], key=lambda run: (run.start_time, run.run_id))

    async def recording(self):
        """Yield a name, the history and the memo of each run, whether or not it has closed."""
        # Lists lag behind the workflows, and nothing tells when they have caught up.
        before, runs = None, []
        while before != (before := [(run.run_id, run.status) for run in runs]):
            await asyncio.sleep(2)
            runs = await self._runs()
        numbers = Counter()
        for run in runs:
            _, kind, *rest = run.id.split("/")
            name = "-".join([kind, *rest]) if kind in ("task", "controls") else kind
            numbers[name] += 1
            handle = self.temporal.get_workflow_handle(run.id, run_id=run.run_id)
            with unless_missing():  # Temporal takes a while to carry out a deletion.
                memo = await (await handle.describe()).memo()
                yield f"{self.queue}.{name}.{numbers[name]}", await handle.fetch_history(), memo
