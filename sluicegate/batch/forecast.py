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
from sluicegate.model.usage import TASKS, Usage, at_most, total

_MOST_MEASURED = 2000


@dataclass
class Forecast:
    """What a run would do if every row used just its estimate."""

    used: Usage
    """By earlier runs, without the rows that they left unfinished."""
    needs: Counter[Need]
    """Counts the rows that the run may pay for."""
    usage: Usage
    """The most that they can use."""
    estimates: Usage
    """As direct calls, and as a rate counts them."""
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
    plan: Plan,
    state: State | None,
    maximum: Usage,
    priced: Callable[[Usage], Usage],
    *,
    direct_rows: float,
    reasks: int,
) -> Forecast:
    """Of the rows that the plan has chosen. Raises `BadInput` if the maximum cannot count one.

    All but the first `direct_rows` are `priced`.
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
    direct: Usage = {}
    rest: Usage = {}
    within = 0
    for step in plan.chosen(in_turn=bool(maximum)):
        needs[step.need] += 1
        if missing := maximum.keys() - step.estimate.keys():
            unknown = unknown_name("unit", min(missing), step.estimate)
            raise BadInput(
                f"--max-usage: row {step.place + 1} has no estimate in that unit ({unknown}); "
                "give the handler `usage` or `prices`"
            )
        if needs.total() <= direct_rows:
            direct = total([direct, step.estimate])
        else:
            rest = total([rest, step.estimate])
        within += not maximum or fits(
            total([used, direct, priced(rest), *[step.estimate] * reasks]), maximum
        )
    most = dict(at_most(total([direct, priced(rest)])))
    return Forecast(used, needs, most, total([direct, rest]), within)


def likely(
    plan: Plan, state: State | None, handler: Configured, ahead: Forecast, least: int
) -> Likely | None:
    """At the price of direct calls. None if nothing is known beyond the estimates.

    It goes by the rows that have ended, if there are at `least` so many.
    """
    if not (rows := ahead.needs.total()) or not (least == 1 or handler.typical(ahead.estimates)):
        return None
    measured, used, estimated = _measured(plan, state) if state else (0, {}, {})
    estimator, each = handler.estimator, _mean(ahead.estimates, rows)
    if measured >= least:
        counts = _projected(handler, _mean(used, measured), _mean(estimated, measured), each)
    elif guess := handler.typical(each):
        parts, measured = handler.inner.unit_parts, 0
        counts = {unit: n for unit, n in (each | guess).items() if unit not in parts}
    else:
        return None
    # A price is worked out again, unless the provider has reported it.
    calls, reported = counts.pop(TASKS, Decimal(1)), handler.inner.units if measured else ()
    call = {u: n / calls for u, n in counts.items() if u in reported or u not in estimator.prices}
    usage = {unit: amount * calls * rows for unit, amount in estimator.used(call, {}).items()}
    return Likely(rows, usage, measured) if len(usage) > 1 else None


def _projected(handler: Configured, used: Usage, before: Usage, after: Usage) -> Usage:
    """What a row with the estimate `after` will use, if one with `before` has `used` this."""
    guess, earlier = handler.typical(after), handler.typical(before)

    def of(unit: str) -> Decimal:
        whole = handler.inner.unit_parts.get(unit, unit)
        known = before.get(whole) and after.get(whole)
        in_proportion = used[unit] * after[whole] / before[whole] if known else used[unit]
        if whole not in guess:
            return in_proportion
        # A model's calls share a prompt, also in its cache, so only the difference is guessed.
        if whole != unit:
            return min(used[unit], of(whole)) if whole in used else used[unit]
        return max(used[unit] + guess[unit] - earlier[unit], min(used[unit], in_proportion))

    return {unit: of(unit) for unit in used}


def _mean(usage: Usage, rows: int) -> Usage:
    return {unit: amount / rows for unit, amount in usage.items()}


def slowest(limits: list[Limit], usage: Usage) -> tuple[Limit, float] | None:
    """The rate that takes longest to let this usage through, with its seconds."""
    rates = (each for each in limits if each.kind == "rate" and each.amount and each.unit in usage)
    times = ((each, (float(usage[each.unit] / each.amount) - 1) * each.seconds) for each in rates)
    return max(times, key=lambda pair: pair[1], default=None)


def _measured(plan: Plan, state: State) -> tuple[int, Usage, Usage]:
    """How many rows were looked at, what all their tries used, and what one each was to use."""
    keys: set[str] = set()
    used: Usage = {}
    estimated: Usage = {}
    for key, usage in chain(state.usage().items(), state.charges()):
        if key not in keys and len(keys) < _MOST_MEASURED and (step := plan.step(key)):
            stored = state.stored(key)
            if usage and stored and stored.status in (Status.SUCCEEDED, Status.FAILED):
                keys.add(key)
                estimated = total([estimated, step.estimate])
        if key in keys:
            add(used, usage)
    return len(keys), used, estimated
