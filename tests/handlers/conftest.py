import os
import socket
import subprocess
from contextlib import ExitStack

import pytest

from sluicegate.handlers.connections import http_client
from sluicegate.handlers.contract import Context
from tests.handlers.stub import KEY, Stub


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda routes=(): stack.enter_context(Stub(routes))


@pytest.fixture
async def ctx():
    # These tests speak plain HTTP, and loading the certificates would be most of their time.
    async with http_client(verify=False, trust_env=False) as http:
        yield Context(task_id="t1", idempotency_key="once-1", http=http, api_key=KEY)


@pytest.fixture
def spawn_service():
    """Runs a command whose last argument becomes a listening socket, and gives its URL.

    The socket listens from the start, so early requests wait rather than fail.
    """
    with ExitStack() as stack:

        def spawn(command, **environment):
            with socket.create_server(("127.0.0.1", 0)) as listener:
                fd, port = listener.fileno(), listener.getsockname()[1]
                env = os.environ | environment | {"PORT": str(port)}
                process = subprocess.Popen([*command, str(fd)], pass_fds=[fd], env=env)
            stack.enter_context(process)
            stack.callback(process.kill)
            return f"http://127.0.0.1:{port}"

        yield spawn
