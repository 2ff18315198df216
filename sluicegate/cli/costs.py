"""How `run` and `try` speak of what will be used and has been used."""

from collections.abc import Iterator

from sluicegate.batch.forecast import Forecast, Likely
from sluicegate.batch.progress import rounded
from sluicegate.batch.run import Run
from sluicegate.batch.spending import Spending
from sluicegate.model.units import counted, format_duration
from sluicegate.model.usage import TASKS, Usage, at_most, format_amount, format_usage

_WORTH_SAYING = 60
"""Seconds that a limit makes a run take."""


def describe(run: Run, forecast: Forecast, likely: Likely | None) -> Iterator[str]:
    maximum = run.options.maximum
    if usage := spoken(forecast.usage):
        yield f"Estimated usage{', at most' if likely else ''}: {usage}{_but_for_reasks(run)}."
    if likely:
        yield f"Expected: {expected(run, likely)}"
    if (slowest := run.slowest(forecast, likely)) and slowest[1] > _WORTH_SAYING:
        rate, seconds = slowest
        yield f"The rate of {rate} makes this take about {format_duration(round(seconds))}."
    if used := spoken(forecast.used):
        yield f"Earlier runs of this batch used {used}."
    if forecast.within < (rows := forecast.needs.total()):
        yield (
            f"By the estimates, {forecast.within:,} of the {rows:,} rows fit the "
            f"batch's maximum of {format_usage(maximum)}."
        )


def _but_for_reasks(run: Run) -> str:
    return " unless answers have to be asked for again" if run.handler.reasks else ""


def expected(run: Run, likely: Likely) -> str:
    basis = f"by the {counted(likely.measured, 'row')} of the batch that have ended"
    guess = "if answers are short; --sample 50 measures it"
    return f"about {_roughly(run, likely.usage)}, {basis if likely.measured else guess}."


def _roughly(run: Run, usage: Usage) -> str:
    """Money if there are prices, and otherwise the other units."""
    units = run.handler.estimator.prices or [unit for unit in usage if unit != TASKS]
    return ", ".join(f"{rounded(usage[unit])} {unit}" for unit in units if unit in usage)


def price_tag(run: Run, forecast: Forecast, likely: Likely | None) -> str:
    """What follows the number of rows in the question before a batch."""
    usage, maximum = spoken(forecast.usage), run.options.maximum
    if likely:
        usage = f"about {_roughly(run, likely.usage)} and at most {_roughly(run, forecast.usage)}"
        usage += _but_for_reasks(run)
    stop = f", stopping at {format_usage(maximum)}" if maximum else ""
    return (f", estimated at {usage}" if usage else "") + stop


def sum_up(spending: Spending) -> Iterator[str]:
    if used := spoken(spending.used):
        yield f"The batch has used {'' if spending.settled else 'or reserved '}{used}."
    if spending.stopped_at:
        needed = {unit: at_most(spending.stopped_at)[unit] for unit in spending.maximum}
        yield (
            f"Stopped at the maximum of {format_usage(spending.maximum)}, since the next row needs "
            f"{format_usage(needed)}. Raise --max-usage to go on."
        )


def as_json(usage: Usage) -> dict[str, str]:
    return {unit: format_amount(amount) for unit, amount in usage.items()}


def spoken(usage: Usage) -> str:
    """The tasks are left out, since the commands count those themselves."""
    return format_usage({unit: amount for unit, amount in usage.items() if unit != TASKS})
