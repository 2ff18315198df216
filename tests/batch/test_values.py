"""Unusual values keep their meaning on the way in and out."""

import csv
import json
from decimal import Decimal
from pathlib import Path

import numpy
import pandas
import pytest

from sluicegate import BadInput


async def test_map_sends_the_values_of_pandas_and_numpy_as_json(batch, deploy, make_provider):
    provider = make_provider(direct=True)
    client = await deploy({"handlers": {"ocr": provider.handler()}})
    row = {
        "missing": [pandas.NA, pandas.NaT, numpy.datetime64("NaT", "ns"), Decimal("NaN")],
        "at": numpy.datetime64("2024-05-06T07:08:09", "ns"),
        "nested": {1: {"count": numpy.int64(2), "place": Path("scans")}},
    }

    await client.map("ocr", [row])

    assert [job.params for job in provider.log.jobs] == [
        {
            "missing": [None] * 4,
            "at": "2024-05-06T07:08:09",
            "nested": {"1": {"count": 2, "place": "scans"}},
        }
    ]
    with pytest.raises(BadInput, match="row 1"):
        await client.map("ocr", [{"amount": Decimal("Infinity")}])
    assert len(provider.log.submits) == 1


def test_a_row_may_have_many_brackets_but_not_too_many_levels(read):
    [task] = read(json.dumps([{"wide": [[1]] * 200}]), "rows.json")
    assert task.params == {"wide": [[1]] * 200}
    with pytest.raises(BadInput, match="nested too deeply"):
        read('[{"deep": ' + "[" * 100 + "]" * 100 + "}]", "rows.json")


async def test_a_tsv_output_keeps_a_tab_inside_its_cell(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write("review", '"a,b\tc"')

    await batch.run(out="out.tsv")

    [row] = csv.DictReader(Path("out.tsv").read_text("utf-8-sig").splitlines(), delimiter="\t")
    assert (row["review"], row["about"], row["stars"]) == ("a,b\tc", "a,b\tc", "4")
