"""Faults that Temporal's interceptors put between a worker and its workflows."""

import asyncio

from temporalio import activity, client, worker, workflow

from sluicegate import Client, Worker
from sluicegate.store.names import SUBMIT_ACTIVITY


async def intercepted(deploy, config, interceptor, **options):
    """As `deploy`, on a connection that has the interceptor. Its worker then has it too."""
    plain = await deploy(config, worker=False)
    temporal = client.Client(**plain.temporal.config() | {"interceptors": [interceptor]})
    await deploy.workers.enter_async_context(
        Worker(own := Client(temporal, plain.config, **options))
    )
    return own


class Signals(client.Interceptor):
    """`await before(signal)` comes before each signal of this name. If it is true, that is lost."""

    def __init__(self, name, before):
        self.name, self.before = name, before

    def intercept_client(self, next):
        name, before = self.name, self.before

        class Outbound(client.OutboundInterceptor):
            async def signal_workflow(self, input):
                if not (input.signal == name and await before(input)):
                    await super().signal_workflow(input)

        return Outbound(next)


class _Fault(client.Interceptor, worker.Interceptor):
    """It is in force inside `with`."""

    on = False

    def __enter__(self):
        self.on = True

    def __exit__(self, *_):
        self.on = False

    def strike(self):
        if self.on:
            raise RuntimeError("a fault that the test has made")


class FailingUpdate(_Fault):
    """A workflow's step fails if it has an update of this name, and Temporal tries it again."""

    def __init__(self, name):
        self.name = name

    def workflow_interceptor_class(self, input):
        fault = self

        class Inbound(worker.WorkflowInboundInterceptor):
            async def handle_update_handler(self, input):
                if input.update == fault.name:
                    fault.strike()
                return await super().handle_update_handler(input)

        return Inbound


class UnheardSubmit(_Fault):
    """The step fails in which a task would hear how its submit went. The history has the answer."""

    def workflow_interceptor_class(self, input):
        fault = self

        class Outbound(worker.WorkflowOutboundInterceptor):
            def start_activity(self, input):
                handle = super().start_activity(input)
                if input.activity == SUBMIT_ACTIVITY:
                    heard = workflow.wait_condition(lambda: handle.done() and not fault.strike())
                    asyncio.create_task(heard)  # noqa: RUF006 (the SDK keeps it)
                return handle

        class Inbound(worker.WorkflowInboundInterceptor):
            def init(self, outbound):
                super().init(Outbound(outbound))

        return Inbound


class FailingActivity(_Fault):
    """An activity of this name fails for the one run that asks for it first."""

    def __init__(self, name):
        self.name, self.run_id = name, None

    def intercept_activity(self, next):
        fault = self

        class Inbound(worker.ActivityInboundInterceptor):
            async def execute_activity(self, input):
                info = activity.info()
                if fault.on and info.activity_type == fault.name:
                    fault.run_id = fault.run_id or info.workflow_run_id
                    if fault.run_id == info.workflow_run_id:
                        fault.strike()
                return await super().execute_activity(input)

        return Inbound(next)
