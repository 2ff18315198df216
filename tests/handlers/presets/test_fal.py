"""What is particular to fal."""

import pytest

from sluicegate.handlers.contract import NoResult
from sluicegate.model.errors import InvalidTask
from tests.handlers.presets.peer import Peer
from tests.handlers.stub import Answer, load


async def test_a_failure_that_shows_only_in_the_result_gives_the_providers_words(serve, ctx):
    peer = Peer("fal", serve)
    peer.on(f"GET /{peer.job.id}", Answer({"detail": [{"msg": "flagged by a filter"}]}, 422))
    answer = await peer.poll(ctx)
    assert isinstance(answer, NoResult)
    assert answer.cause is None
    assert "flagged by a filter" in answer.message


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
