"""Answers keep their values in a frame's columns."""

import pandas
import polars
import pytest

from sluicegate.batch.frames import Frame


@pytest.mark.parametrize("library", [pandas, polars])
@pytest.mark.parametrize(
    "answers",
    [
        [2**60 + 1, 2**60 + 2],
        [2**70 + 1, 1],
        [1, 2.5],
        [2**60 + 1, 2.5],
        [2**130, 1],
        [True, 2],
        [["a"], "b"],
        [[{"q": 1}], [{"q": "x"}]],
    ],
)
def test_answers_beside_a_missing_one_are_not_converted(library, answers):
    rows = library.DataFrame({"n": [1, 2, 3]})
    joined = Frame(rows).joined(["answer"], [[answers[0]], [None], [answers[1]]])
    first, _, last = joined["answer"].to_list()
    assert ([first, last], first is True) == (answers, answers[0] is True)
