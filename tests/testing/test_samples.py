"""The simulated model's JSON fits the schema that it is asked for."""

import random
from typing import Annotated

import pytest
from pydantic import Field, TypeAdapter

from sluicegate.testing.samples import sample


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[float, Field(gt=0, lt=1)],
        Annotated[float, Field(ge=0.1, le=0.9)],
        Annotated[int, Field(gt=0, le=1)],
        Annotated[int, Field(ge=0, lt=1)],
        Annotated[int, Field(lt=-5)],
        Annotated[int, Field(gt=7)],
        Annotated[int, Field(ge=1, le=5, multiple_of=5)],
        Annotated[int, Field(ge=0, le=10, multiple_of=2)],
        Annotated[str, Field(min_length=20)],
        Annotated[str, Field(max_length=3)],
        tuple[int, bool],
    ],
)
def test_a_sample_fits(kind):
    adapter = TypeAdapter(kind)
    adapter.validate_python(sample(adapter.json_schema(), random.Random(1)))
