"""The figures of a chart, in the form in which `static/charts.js` draws them."""

import json
from collections.abc import Mapping, Sequence
from decimal import Decimal

from sluicegate.web.dashboard.formats import unit_name


def bars(
    labels: Sequence[str],
    series: Mapping[str, Sequence[Decimal | float | None]],
    unit: str = "",
    tones: Sequence[str] = (),
) -> str:
    """A bar for each label, with each series on top of those before it."""
    tones = tones or [f"series-{number + 1}" for number in range(len(series))]
    drawn = [
        {"name": name, "tone": tone, "values": values}
        for (name, values), tone in zip(series.items(), tones, strict=True)
    ]
    return json.dumps({"labels": labels, "unit": unit_name(unit), "series": drawn}, default=float)
