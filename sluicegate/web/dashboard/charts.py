"""The geometry of charts, in a box of 100 by 100 that the page stretches."""

from collections.abc import Sequence
from decimal import Decimal
from itertools import groupby
from typing import NamedTuple

from sluicegate.web.dashboard.monitor import KEPT, Sample

_SPANS = (120, 300, 900, 1800, KEPT)
_COLUMNS = 90
_GAP = 75
"""Samples that lie further apart are not joined, since nobody knows what happened between."""
_HEADROOM = 1.12


class Plot(NamedTuple):
    """Paths of SVG."""

    line: str
    area: str
    limit: str
    peak: float


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    height: float


def span_for(seconds: float) -> int:
    """The shortest axis of time that holds so much history."""
    return next((span for span in _SPANS if seconds <= span), KEPT)


def plot(samples: Sequence[Sample], now: float, span: float) -> Plot:
    """Each column shows its highest sample, so that no peak is lost."""
    shown = (sample for sample in samples if sample.at >= now - span)
    columns = groupby(shown, key=lambda sample: sample.at // (span / _COLUMNS))
    points = [max(column, key=lambda s: (s.used, s.at)) for _, column in columns]
    top = max((max(p.used, p.limit or 0) for p in points), default=0) * _HEADROOM or 1

    def xy(at: float, value: float) -> str:
        return f"{100 - (now - at) / span * 100:.1f},{100 - value / top * 100:.1f}"

    runs: list[list[Sample]] = []
    for point in points:
        if not runs or point.at - runs[-1][-1].at > _GAP + span / _COLUMNS:
            runs.append([])
        runs[-1].append(point)
    line = area = limit = ""
    for run in runs:
        path = " ".join(xy(point.at, point.used) for point in run)
        line += f"M{path}h0"  # The last step gives a lone sample its dot.
        area += f"M{xy(run[0].at, 0)} {path} {xy(run[-1].at, 0)}Z"
        for value, level in groupby(run, key=lambda point: point.limit):
            if value is not None:
                times = [point.at for point in level]
                limit += f"M{xy(times[0], value)} {xy(times[-1], value)}"
    return Plot(line, area, limit, max((point.used for point in points), default=0))


def stacked(columns: Sequence[Sequence[Decimal | int]]) -> list[list[Bar]]:
    """A bar for each value, on top of the earlier ones of its column."""
    top, step = max(map(sum, columns), default=0) or 1, 100 / (len(columns) or 1)
    stacks = []
    for index, values in enumerate(columns):
        y, bars = 100.0, []
        for value in values:
            y -= (height := float(value / top) * 100)
            measures = (index + 0.12) * step, y, 0.76 * step, height
            bars.append(Bar(*(round(measure, 2) for measure in measures)))
        stacks.append(bars)
    return stacks
