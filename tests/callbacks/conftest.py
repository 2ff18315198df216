from contextlib import AsyncExitStack

import pytest

from tests.tasks import acme
from tests.web.support import reachable


@pytest.fixture
def provider(make_provider):
    """Its jobs run until they are finished, and it calls back when they are."""
    return make_provider(callbacks=True, job_seconds=None)


@pytest.fixture
async def serve(deploy):
    """`await serve(provider)` gives a `Site` that polls hourly, so only callbacks end tasks."""
    async with AsyncExitStack() as stack:

        async def start(provider, handler=None, **limits):
            config = acme(provider, {"poll_interval": "1h"} | (handler or {}), **limits)
            return await stack.enter_async_context(reachable(deploy, config))

        yield start
