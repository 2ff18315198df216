import pytest

from tests.handlers.presets.peer import Peer
from tests.handlers.stub import load, submit


@pytest.fixture
def ask(serve, ctx):
    """Submits to a preset whose server gives this reply. `ask.sent` is then the request."""

    async def call(preset, reply, params=None, **table):
        peer = Peer(preset, serve)
        peer.on_submit(reply)
        answer = await submit(load(peer.table | table), params or peer.speaks.params, ctx)
        [call.sent] = peer.api.requests
        return answer

    return call
