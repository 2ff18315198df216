from contextlib import AsyncExitStack

import pytest

from tests.web.support import served


@pytest.fixture
async def web(deploy):
    """`await web(await deploy(config))` serves the app until the test ends, and gives its `Site`.

    It takes the options of `served`.
    """
    async with AsyncExitStack() as stack:

        async def serve(client, **options):
            return await stack.enter_async_context(served(client, **options))

        yield serve
