"""What calls cost in a batch."""

from collections.abc import Mapping
from copy import copy
from decimal import Decimal

from sluicegate.handlers.configured import Configured
from sluicegate.handlers.estimates import Estimator
from sluicegate.handlers.presets.chat import Chat
from sluicegate.model.usage import ZERO, Usage, parse_amount


def discounted(direct: Configured, usage: Usage) -> Usage:
    """The usage with its priced units at the batch's price."""
    share, priced = _share_paid(direct), usage.keys() & direct.estimator.prices
    return usage | {unit: parse_amount(usage[unit] * share) for unit in priced}


def discounting(direct: Configured) -> Estimator:
    """The handler's estimator, with the batch's prices."""
    share, estimator = _share_paid(direct), copy(direct.estimator)
    estimator.prices = {
        unit: {part: each * share for part, each in price.items()}
        for unit, price in estimator.prices.items()
    }
    return estimator


def _share_paid(direct: Configured) -> Decimal:
    return 1 - (direct.inner.table.batch_discount if isinstance(direct.inner, Chat) else ZERO)


class Totals(Estimator):
    """A batch reports the sum of its calls, which are priced already."""

    def used(self, reported: object, estimate: Usage) -> Usage:
        """A unit that no call has used counts for nothing."""
        assert isinstance(reported, Mapping)
        return dict.fromkeys(estimate, ZERO) | dict(reported)
