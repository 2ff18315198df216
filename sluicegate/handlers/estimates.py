"""What a task is expected to use, and what its job has used."""

import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from jmespath.exceptions import JMESPathError
from jmespath.parser import ParsedResult
from pydantic import BaseModel

from sluicegate.handlers.contract import Handler
from sluicegate.handlers.http.billed import TableHandler
from sluicegate.handlers.http.expressions import search
from sluicegate.model.errors import BadInput, InvalidTask, unknown_name
from sluicegate.model.usage import (
    MOST_UNITS,
    TASKS,
    Usage,
    at_most,
    parse_amount,
    parse_usage,
    priced,
    unit_prices,
)


class Estimate(NamedTuple):
    usage: Usage
    lacking: dict[str, str]
    """Each unit that cannot be foreseen, and the one whose estimate it lacks, or itself."""

    @property
    def caveats(self) -> list[str]:
        """Say which of the estimate's prices leave a unit out."""
        return [
            f"The estimate of {unit} leaves out {part}, which has a price but no estimate; "
            "give it one in the handler's `usage`"
            for unit, part in self.lacking.items()
            if unit in self.usage
        ]


_MOST_RECALLED = 4096
_ONE_TASK = Estimate({TASKS: Decimal(1)}, {})


class Estimator:
    """A handler's own `usage`, under the `usage` and `prices` of its table."""

    def __init__(
        self,
        handler: Handler[Any],
        table: Mapping[str, Decimal | ParsedResult],
        prices: Mapping[str, Mapping[str, Any]],
        units: Collection[str],
    ) -> None:
        self._handler = handler
        self._table = table
        self._parts = handler.unit_parts
        self.prices = {unit: unit_prices(price, self._parts) for unit, price in prices.items()}
        self.units = {TASKS, *units, *handler.units, *self._parts, *table, *self.prices}
        """The units that the handler is known to give."""
        self.open = type(handler).usage is not Handler.usage and not (units or handler.units)
        """Its code may give others, since it lists none."""
        self._counts_only_tasks = len(self.units) == 1 and type(handler).usage is Handler.usage
        self._recalled = lru_cache(_MOST_RECALLED)(lambda own: self._priced(parse_usage(dict(own))))
        if len(self.units) > MOST_UNITS + 1:
            raise BadInput(f"a handler can have at most {MOST_UNITS} units")
        if TASKS in table:
            raise BadInput(f"usage.{TASKS} is always 1; count anything else in a unit of its own")
        for unit, price in self.prices.items():
            if unit == TASKS or not price or price.keys() & self.prices.keys():
                raise BadInput(f"prices.{unit}: a price derives a new unit from underived ones")
            self.check_gives(f"prices.{unit}", price)

    def check_gives(self, key: str, units: Iterable[str]) -> None:
        """Raise `BadInput` if the setting with this key names a unit that is never counted."""
        if unknown := [unit for unit in units if not self.gives(unit)]:
            raise BadInput(
                f"{key}: {unknown_name('unit', unknown[0], self.units)}; "
                "estimate it in `usage`, or list it in `units`"
            )

    @property
    def counted_params(self) -> list[str]:
        """The parameters that the table's expressions read amounts from."""
        sources = (
            each.expression for each in self._table.values() if not isinstance(each, Decimal)
        )
        return re.findall(r"params\.(\w+)", " ".join(sources))

    def gives(self, unit: str) -> bool:
        return self.open or unit in self.units

    def estimate(self, params: BaseModel, given: Usage) -> Estimate:
        """Raises `InvalidTask`."""
        if self._counts_only_tasks and not given:
            return _ONE_TASK
        key = self._handler.key
        if len(self.units) > 1 and (unknown := [u for u in given if not self.gives(u)]):
            raise InvalidTask(f"usage: {unknown_name('unit', unknown[0], self.units)}")
        try:
            own = self._handler.usage(params)
            # The rows of a file have the same few counts again and again.
            counts = type(own) is dict and {int}.issuperset(map(type, own.values()))
            if counts and not (given or self._table):
                usage, lacking = self._recalled(tuple(own.items()))
                return Estimate(dict(usage), dict(lacking))
            known = parse_usage(own)
            for unit, source in self._table.items():
                if unit not in given:
                    known[unit] = self._evaluate(unit, source, params)
            return self._priced(known | given)
        except Exception as error:  # The handler's code may raise anything.
            cause = error if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
            raise InvalidTask(f"handler {key!r} cannot estimate the usage: {cause}") from None

    def _priced(self, known: Usage) -> Estimate:
        usage = parse_usage(priced(dict(at_most(known)), self.prices) | known | {TASKS: 1})
        return Estimate(usage, self.lacking(usage, known))

    def lacking(self, usage: Usage, known: Collection[str] = ()) -> dict[str, str]:
        """As in `Estimate`. The `known` units were not derived from a price."""
        return {
            unit: part
            for unit in self.units.difference(known)
            for part in self.prices.get(unit, [unit])
            # Until it is reported, a part has the price of its whole.
            if part not in usage and (part == unit or part not in self._parts)
        }

    def used(self, reported: object, estimate: Usage) -> Usage:
        """A unit that was not reported keeps its estimate. Raises `BadInput`."""
        known = parse_usage(reported)
        # The report of a whole says that a part which it leaves out was not used.
        estimate = {u: amount for u, amount in estimate.items() if self._parts.get(u) not in known}
        return parse_usage(priced(known, self.prices, estimate))

    def _values(self, params: BaseModel) -> dict[str, Any]:
        """A table's defaults are sent too, so an expression sees them."""
        if isinstance(self._handler, TableHandler):
            return self._handler.stored(params)
        return params.model_dump(mode="json")

    def _evaluate(self, unit: str, source: Decimal | ParsedResult, params: BaseModel) -> Decimal:
        if isinstance(source, Decimal):
            return source
        try:
            value = search(source, {"params": self._values(params)})
            if value is None:
                raise BadInput("it finds nothing in the parameters")
            return parse_amount(value)
        except JMESPathError:
            problem = "a function is given a value of the wrong type"
        except BadInput as error:
            problem = str(error)
        raise BadInput(f"{unit} = {source.expression!r}: {problem}")
