"""How `run` and `try` speak of what will be used and has been used."""

from collections.abc import Iterator

from sluicegate.batch.spending import Forecast, Spending
from sluicegate.model.usage import TASKS, Usage, format_amount, format_usage


def describe(forecast: Forecast, maximum: Usage) -> Iterator[str]:
    if usage := spoken(forecast.usage):
        yield f"Estimated usage: {usage}."
    if used := spoken(forecast.used):
        yield f"Earlier runs of this batch used {used}."
    if forecast.within < (rows := forecast.needs.total()):
        yield (
            f"By the estimates, {forecast.within:,} of the {rows:,} rows fit the "
            f"batch's maximum of {format_usage(maximum)}."
        )


def price_tag(forecast: Forecast, maximum: Usage) -> str:
    """What follows the number of rows in the question before a batch."""
    usage = spoken(forecast.usage)
    stop = f", stopping at {format_usage(maximum)}" if maximum else ""
    return (f", estimated at {usage}" if usage else "") + stop


def sum_up(spending: Spending) -> Iterator[str]:
    if used := spoken(spending.used):
        yield f"The batch has used {'' if spending.settled else 'or reserved '}{used}."
    if spending.stopped_at:
        needed = {unit: spending.stopped_at[unit] for unit in spending.maximum}
        yield (
            f"Stopped at the maximum of {format_usage(spending.maximum)}, since the next row needs "
            f"{format_usage(needed)}. Raise --max-usage to go on."
        )


def as_json(usage: Usage) -> dict[str, str]:
    return {unit: format_amount(amount) for unit, amount in usage.items()}


def spoken(usage: Usage) -> str:
    """The tasks are left out, since the commands count those themselves."""
    return format_usage({unit: amount for unit, amount in usage.items() if unit != TASKS})
