from contextlib import AsyncExitStack

import pytest
from temporalio.worker import Replayer

from sluicegate.worker import RUNNER, TASK_WORKFLOWS
from tests.tasks import acme
from tests.web.support import reachable


@pytest.fixture
def provider(make_provider):
    """Its jobs run until they are finished, and it calls back when they are."""
    return make_provider(callbacks=True, job_seconds=None)


@pytest.fixture
async def serve(deploy):
    """`await serve(provider)` gives a `Site` that polls hourly, so only callbacks end tasks.

    Afterwards the histories of its tasks and jobs must replay.
    """
    sites = []
    async with AsyncExitStack() as stack:

        async def start(provider, handler=None, **limits):
            config = acme(provider, {"poll_interval": "1h"} | (handler or {}), **limits)
            sites.append(await stack.enter_async_context(reachable(deploy, config)))
            return sites[-1]

        yield start
    for site in sites:
        temporal, queue = site.client.deployment.temporal, site.client.config.task_queue
        replayer = Replayer(
            workflows=TASK_WORKFLOWS,
            workflow_runner=RUNNER,
            data_converter=temporal.data_converter,
            build_id="tests",
        )
        runs = temporal.list_workflows(f"TaskQueue = '{queue}'")
        await replayer.replay_workflows(runs.map_histories())
