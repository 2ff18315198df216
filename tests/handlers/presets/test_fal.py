"""What is particular to fal."""

import pytest

from sluicegate.handlers.contract import Failed, NoResult
from sluicegate.model.errors import InvalidTask
from tests.handlers.presets.peer import Peer
from tests.handlers.stub import Answer, load


async def polled_with_result(serve, ctx, result):
    peer = Peer("fal", serve)
    peer.on(f"GET /{peer.job.id}", result)
    return await peer.poll(ctx)


@pytest.mark.parametrize(
    "result",
    [
        Answer({"detail": [{"msg": "it broke"}]}, 422),
        Answer({"detail": "it broke"}, 500),
        Answer(b"", 504, {"X-Fal-Error-Type": "it broke"}),
    ],
)
async def test_the_models_own_error_in_the_result_is_a_failed_job(serve, ctx, result):
    answer = await polled_with_result(serve, ctx, result)
    assert (type(answer), answer.code, "it broke" in answer.message) == (Failed, None, True)


@pytest.mark.parametrize("result", [Answer(b"oops", 500), Answer({"error_type": "busy"}, 429)])
async def test_the_gateways_error_passes(serve, ctx, result):
    answer = await polled_with_result(serve, ctx, result)
    assert isinstance(answer, NoResult)
    assert answer.cause


@pytest.mark.parametrize(
    ("params", "complaint"),
    [
        ({"input": {}}, "needs a model"),
        ({"model": "a/b"}, "input must be an object"),
        ({"model": "a/b", "prompt": "p"}, "put prompt inside input"),
        ({"model": "a/../b", "input": {}}, "cannot be part of a path"),
    ],
)
def test_parameters_of_another_shape_are_refused(params, complaint):
    handler = load({"preset": "fal"})
    with pytest.raises(InvalidTask, match=complaint):
        handler.check(handler.params_model(**params))
