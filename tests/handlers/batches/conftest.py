import pytest

from tests.handlers.batches.rig import ANTHROPIC, OPENAI, Rig


@pytest.fixture
def make_rig(provider, ctx, tmp_path, task_queue):
    """`make_rig(preset, **table)` aims a batch handler at the simulated provider."""
    provider.chat.answer = lambda body: f"Re: {body['messages'][-1]['content']}"

    def make(preset, **table):
        table = provider.chat_handler(preset, find_wait=0) | table
        return Rig(table, tmp_path, ctx, task_queue)

    return make


@pytest.fixture(params=[OPENAI, ANTHROPIC])
def preset(request):
    return request.param


@pytest.fixture
def rig(make_rig, preset):
    return make_rig(preset)


@pytest.fixture
def openai(make_rig):
    return make_rig(OPENAI)


@pytest.fixture
def anthropic(make_rig):
    return make_rig(ANTHROPIC)
