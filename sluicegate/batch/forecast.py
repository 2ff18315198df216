"""What a run will cost at most, what it is likely to cost, and how long it will take."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain

from sluicegate.admission.cost import add
from sluicegate.batch.plan import Need, Plan
from sluicegate.batch.spending import Spending, fits
from sluicegate.batch.state import State
from sluicegate.handlers.configured import Configured
from sluicegate.model.errors import BadInput, unknown_name
from sluicegate.model.limits import Limit
from sluicegate.model.records import Status
from sluicegate.model.usage import TASKS, Usage, total

_MOST_MEASURED = 2000


@dataclass
class Forecast:
    """What a run would do if every row used just its estimate."""

    used: Usage
    """By earlier runs, without the rows that they left unfinished."""
    needs: Counter[Need]
    """Counts the rows that the run may pay for."""
    usage: Usage
    within: int
    """How many of them fit the maximum."""


@dataclass
class Likely:
    """What the rows of a forecast are likely to use, where that is less than their estimates."""

    rows: int
    usage: Usage
    measured: int
    """How many rows of the batch it is taken from. With none, it is the handler's guess."""


def forecast(
    plan: Plan, state: State | None, maximum: Usage, priced: Callable[[Usage], Usage], reasks: int
) -> Forecast:
    """Of the rows that the plan has chosen. Raises `BadInput` if the maximum cannot count one.

    A row fits the maximum only with room for so many `reasks`.
    """
    used: Usage = {}
    if state:
        spending = Spending(plan, state, maximum)
        again = {step.key for step in plan.chosen(Need.UNFINISHED)}
        bundles = {each.id for each in state.open_bundles()}
        own = (each for each in spending.charges.items() if each[0] not in bundles)
        charges = chain(own, *map(state.calls_of, bundles))
        kept = (usage for key, usage in charges if key not in again)
        used = total([spending.bundled, *kept])
    needs: Counter[Need] = Counter()
    usage: Usage = {}
    within = 0
    for step in plan.chosen(in_turn=bool(maximum)):
        needs[step.need] += 1
        if missing := maximum.keys() - step.estimate.keys():
            unknown = unknown_name("unit", min(missing), step.estimate)
            raise BadInput(
                f"--max-usage: row {step.place + 1} has no estimate in that unit ({unknown}); "
                "give the handler `usage` or `prices`"
            )
        usage = total([usage, step.estimate])
        within += not maximum or fits(
            total([used, priced(usage), *[step.estimate] * reasks]), maximum
        )
    return Forecast(used, needs, priced(usage), within)


def likely(
    plan: Plan, state: State | None, handler: Configured, ahead: Forecast, least: int
) -> Likely | None:
    """At the price of direct calls. None if nothing is known beyond the estimates.

    It goes by the rows that have ended, if there are at `least` so many.
    """
    if not (rows := ahead.needs.total()) or not (least == 1 or handler.typical(ahead.usage)):
        return None
    measured, used = _measured(plan, state) if state else (0, {})
    if measured < least:
        measured, used = 0, {}
    each = {unit: amount / (measured or rows) for unit, amount in (used or ahead.usage).items()}
    calls = each.pop(TASKS, Decimal(1))
    counts = {unit: n for unit, n in each.items() if unit not in handler.estimator.prices}
    if not (counts := counts if measured else handler.typical(counts)):
        return None
    usage = {u: amount * rows for u, amount in handler.estimator.used(counts, {}).items()}
    return Likely(rows, usage | {TASKS: calls * rows}, measured)


def slowest(limits: list[Limit], usage: Usage) -> tuple[Limit, float] | None:
    """The rate that takes longest to let this usage through, with its seconds."""
    rates = (each for each in limits if each.kind == "rate" and each.amount and each.unit in usage)
    times = ((each, (float(usage[each.unit] / each.amount) - 1) * each.seconds) for each in rates)
    return max(times, key=lambda pair: pair[1], default=None)


def _measured(plan: Plan, state: State) -> tuple[int, Usage]:
    """How many of the file's rows were looked at, and what they have used with all their tries."""
    keys: set[str] = set()
    used: Usage = {}
    for key, usage in chain(state.usage().items(), state.charges()):
        if key not in keys and len(keys) < _MOST_MEASURED and plan.step(key):
            stored = state.stored(key)
            if usage and stored and stored.status in (Status.SUCCEEDED, Status.FAILED):
                keys.add(key)
        if key in keys:
            add(used, usage)
    return len(keys), used
